"""The CUDA driver, through cuda-bindings."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from anyshape.errors import TargetError
from anyshape.targets.base import Kernel
from anyshape.targets.gpu import abi
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.nvidia.dialect import CudaDialect
from anyshape.targets.gpu.runtime.device import Captured, Device, OutOfMemoryError, collection_paused

_OUT_OF_MEMORY = 2


def open_device(index: int, card: Card | None) -> Device:
    return _open(index)


@cache
def _open(index: int) -> Device:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise TargetError("for NVIDIA, cuda-bindings is missing (install anyshape's 'nvidia' extra)") from None
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise TargetError("for NVIDIA, the driver's libcuda.so.1 is missing") from None
    return CudaDevice(driver, library, index)


class CudaDevice(Device):
    dlpack_type = 2
    dlpack_default_stream = 1

    def __init__(self, cuda: Any, library: ctypes.CDLL, index: int) -> None:
        self._cuda, self._library, self.index = cuda, library, index
        self._call("cuInit", 0)
        if not 0 <= index < (count := self._call("cuDeviceGetCount")):
            raise TargetError(f"there is no NVIDIA device {index}: this machine has {count}")
        handle = self._call("cuDeviceGet", index)
        major, minor, self.units = (
            self._call("cuDeviceGetAttribute", getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)
            for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
        )
        self.card, self.dialect = f"sm_{major}{minor}", CudaDialect(overlap=major >= 9)
        self._context = self._call("cuDevicePrimaryCtxRetain", handle)  # the one that PyTorch and its like use too
        self.context = int(self._context)
        self.enter()
        self._capturing = self._call("cuStreamCreate", cuda.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        self._capture_lock = threading.RLock()  # a collection may free memory while this thread is freeing some

    def _call(self, name: str, *arguments: Any) -> Any:
        code, *results = getattr(self._cuda, name)(*arguments)
        if int(code):
            raise (OutOfMemoryError if int(code) == _OUT_OF_MEMORY else TargetError)(
                f"{name}: {self.explain(int(code))}"
            )
        return results[0] if len(results) == 1 else results

    def explain(self, code: int) -> str:
        status, text = self._cuda.cuGetErrorString(self._cuda.CUresult(code))
        return f"CUDA error {code}" + ("" if int(status) else f" ({text.decode()})")

    def enter(self) -> None:
        self._call("cuCtxSetCurrent", self._context)

    def function_address(self, name: str) -> int:
        return ctypes.cast(getattr(self._library, name), ctypes.c_void_p).value or 0

    def load(self, kernels: Sequence[Kernel]) -> tuple[list[int], Callable[[], None]]:
        attribute = self._cuda.CUfunction_attribute
        modules = [self._call("cuModuleLoadData", kernel.binary) for kernel in kernels]
        functions = [self._call("cuModuleGetFunction", m, kernel.name.encode()) for m, kernel in zip(modules, kernels)]
        for function, kernel in zip(functions, kernels):
            shared = kernel.geometry[abi.SHARED]
            self._call(
                "cuFuncSetAttribute", function, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared
            )

        def unload() -> None:
            self.enter()
            for module in modules:
                self._call("cuModuleUnload", module)

        return list(map(int, functions)), unload

    def allocate(self, size: int) -> int:
        return int(self._call("cuMemAlloc", size))

    def free(self, address: int) -> None:
        self.synchronize(None)
        self._call("cuMemFree", address)

    def allocate_pinned(self, size: int) -> int:
        return int(self._call("cuMemHostAlloc", size, self._cuda.CU_MEMHOSTALLOC_DEVICEMAP))

    def free_pinned(self, address: int) -> None:
        self._call("cuMemFreeHost", address)

    def copy(self, to: int, source: int, size: int, stream: int) -> None:
        self._call("cuMemcpyAsync", to, source, size, stream)

    def synchronize(self, stream: int | None) -> None:
        if stream is not None:
            self._call("cuStreamSynchronize", stream)
            return
        with self._capture_lock:  # waiting for the whole device is not allowed while a stream captures
            self._call("cuCtxSynchronize")

    def order(self, first: int, then: int) -> None:
        event = self._call("cuEventCreate", self._cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING.value)
        try:
            self._call("cuEventRecord", event, first)
            self._call("cuStreamWaitEvent", then, event, 0)
        finally:
            self._call("cuEventDestroy", event)

    def capture(self, launches: Sequence[Callable[[int], None]]) -> Captured:
        stream, nodes = self._capturing, []
        with self._capture_lock, collection_paused():
            self._call("cuStreamBeginCapture", stream, self._cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                for launch in launches:
                    launch(int(stream))
                    nodes.append(int(self._call("cuStreamGetCaptureInfo", stream)[3][0]))
            finally:
                graph = self._call("cuStreamEndCapture", stream)
        return Captured(int(graph), int(self._call("cuGraphInstantiate", graph, 0)), tuple(nodes))

    def destroy(self, captured: Captured) -> None:
        self._call("cuGraphExecDestroy", captured.executable)
        self._call("cuGraphDestroy", captured.graph)
