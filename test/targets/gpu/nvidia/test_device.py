"""The CUDA driver's own logic, over bindings that only record their calls."""

import threading
from unittest.mock import MagicMock

import pytest

from anyshape.errors import TargetError
from anyshape.targets.gpu.nvidia.device import CudaDevice


def bindings(version=13_000, capability=9):
    cuda = MagicMock()
    for name in ["cuInit", "cuCtxSetCurrent", "cuMemFree"]:
        getattr(cuda, name).return_value = (0,)
    for name in ["cuDeviceGetCount", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuStreamCreate"]:
        getattr(cuda, name).return_value = (0, 9)
    cuda.cuDriverGetVersion.return_value, cuda.cuCtxGetCurrent.return_value = (0, version), (0, None)
    cuda.cuDeviceGetAttribute.side_effect = [(0, capability), (0, 0), (0, 100), (0, 228 << 10)]
    return cuda


def test_an_old_driver_or_card_is_told_so():
    with pytest.raises(TargetError, match=r"too old: it has CUDA 12\.4, and 13\.0"):
        CudaDevice(bindings(version=12_040), None, 0)
    with pytest.raises(TargetError, match="too old: it is sm_70"):
        CudaDevice(bindings(capability=7), None, 0)


def test_a_thread_with_no_context_is_left_with_none():
    CudaDevice(cuda := bindings(), None, 0)
    assert [call.args for call in cuda.cuCtxSetCurrent.call_args_list] == [(9,), (0,)]


def test_a_collection_may_free_memory_during_a_free():
    driver, garbage = CudaDevice(cuda := bindings(), None, 0), [2]

    def collect():
        while garbage:
            driver.free(garbage.pop())
        return (0,)

    cuda.cuCtxSynchronize.side_effect = collect
    (thread := threading.Thread(target=driver.free, args=[1], daemon=True)).start()
    thread.join(30)
    assert [call.args for call in cuda.cuMemFree.call_args_list] == [(2,), (1,)]
