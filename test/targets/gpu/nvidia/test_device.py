"""The CUDA driver's own logic, over bindings that only record their calls."""

import threading
from unittest.mock import MagicMock

from anyshape.targets.gpu.nvidia.device import CudaDevice


def test_a_collection_may_free_memory_during_a_free():
    cuda = MagicMock()
    for name in ["cuInit", "cuCtxSetCurrent", "cuMemFree"]:
        getattr(cuda, name).return_value = (0,)
    for name in [
        "cuDeviceGetCount",
        "cuDeviceGet",
        "cuDeviceGetAttribute",
        "cuDevicePrimaryCtxRetain",
        "cuStreamCreate",
    ]:
        getattr(cuda, name).return_value = (0, 9)
    driver, garbage = CudaDevice(cuda, None, 0), [2]

    def collect():
        while garbage:
            driver.free(garbage.pop())
        return (0,)

    cuda.cuCtxSynchronize.side_effect = collect
    (thread := threading.Thread(target=driver.free, args=[1], daemon=True)).start()
    thread.join(30)
    assert [call.args for call in cuda.cuMemFree.call_args_list] == [(2,), (1,)]
