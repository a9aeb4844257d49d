"""The CUDA driver, through cuda-bindings."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from anyshape.compiler import symbolic as sym
from anyshape.errors import TargetError
from anyshape.targets.base import Kernel
from anyshape.targets.gpu import abi
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.nvidia.dialect import CudaDialect
from anyshape.targets.gpu.nvidia.spreading import Spreading
from anyshape.targets.gpu.runtime.device import Captured, Device, OutOfMemoryError, collection_paused

_OUT_OF_MEMORY = 2
_OLDEST_DRIVER, _OLDEST_CARD = 13_000, (7, 5)  # for the code that NVRTC 13 makes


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
        if (version := self._call("cuDriverGetVersion")) < _OLDEST_DRIVER:
            found = f"{version // 1000}.{version % 1000 // 10}"
            raise TargetError(f"for NVIDIA, the driver is too old: it has CUDA {found}, and 13.0 or later is needed")
        self._call("cuInit", 0)
        if not 0 <= index < (count := self._call("cuDeviceGetCount")):
            raise TargetError(f"there is no NVIDIA device {index}: this machine has {count}")
        handle = self._call("cuDeviceGet", index)
        major, minor, self.units, unit_bytes = (
            self._call("cuDeviceGetAttribute", getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)
            for name in (
                "COMPUTE_CAPABILITY_MAJOR",
                "COMPUTE_CAPABILITY_MINOR",
                "MULTIPROCESSOR_COUNT",
                "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR",
            )
        )
        if (major, minor) < _OLDEST_CARD:
            raise TargetError(f"NVIDIA device {index} is too old: it is sm_{major}{minor}, and CUDA 13 starts at sm_75")
        self._spreading = Spreading(self.units, unit_bytes) if major >= 9 else None
        self.card, self.dialect = f"sm_{major}{minor}", CudaDialect(overlap=self._spreading)
        self.context = int(self._call("cuDevicePrimaryCtxRetain", handle))  # the one that PyTorch and its like use too
        with self.entered():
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

    def current(self) -> int:
        return int(self._cuda.cuCtxGetCurrent()[1] or 0)  # if the driver has failed, the next call says so

    def make_current(self, context: int) -> None:
        self._call("cuCtxSetCurrent", context)

    def function_address(self, name: str) -> int:
        return ctypes.cast(getattr(self._library, name), ctypes.c_void_p).value or 0

    def load(self, kernels: Sequence[Kernel]) -> tuple[list[int], Callable[[], None]]:
        attribute = self._cuda.CUfunction_attribute
        modules = [self._call("cuModuleLoadData", kernel.binary) for kernel in kernels]
        functions = [self._call("cuModuleGetFunction", m, kernel.name.encode()) for m, kernel in zip(modules, kernels)]
        for function, kernel in zip(functions, kernels):
            shared = max(sym.upper(phase[abi.SHARED]) for phase in kernel.phases)
            if shared and self._spreading:
                shared = max(shared, self._spreading.most_bytes)
            self._call(
                "cuFuncSetAttribute", function, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared
            )

        def unload() -> None:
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

    def create_event(self) -> int:
        return int(self._call("cuEventCreate", self._cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING.value))

    def destroy_event(self, event: int) -> None:
        self._call("cuEventDestroy", event)

    def record(self, event: int, stream: int) -> None:
        self._call("cuEventRecord", event, stream)

    def wait(self, event: int, stream: int | None) -> None:
        if stream is None:
            self._call("cuEventSynchronize", event)
        else:
            self._call("cuStreamWaitEvent", stream, event, 0)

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
