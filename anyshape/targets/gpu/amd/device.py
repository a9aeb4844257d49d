"""The HIP runtime, through hip-python."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from anyshape.errors import TargetError
from anyshape.targets.base import Kernel
from anyshape.targets.gpu.amd.dialect import HIP, OUT_OF_MEMORY
from anyshape.targets.gpu.amd.libraries import OLDEST, load_runtime
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.runtime.device import Captured, Device, OutOfMemoryError, collection_paused


def open_device(index: int, card: Card | None) -> Device:
    return _open(index)


@cache
def _open(index: int) -> Device:
    return HipDevice(*load_runtime(), index)


class HipDevice(Device):
    dlpack_type = 10
    dlpack_default_stream = 0
    dialect = HIP
    most_patches = 1 << 14  # HIP takes new memory for the arguments of each patch, and frees it only with the graph

    def __init__(self, hip: Any, library: ctypes.CDLL, index: int) -> None:
        self._hip, self._library = hip, library
        self.index = self.context = index
        try:
            count, version = self._count(), self._call("hipRuntimeGetVersion")
        except TargetError as error:
            raise TargetError(f"for AMD, {error}") from None
        if (found := divmod(version // 100_000, 100)) < OLDEST:
            raise TargetError("for AMD, ROCm {}.{} is too old: {}.{} or later is needed".format(*found, *OLDEST))
        if not 0 <= index < count:
            raise TargetError(f"there is no AMD device {index}: this machine has {count}")
        properties = self._call("hipGetDeviceProperties", index)
        # The name may go on, as in gfx942:sramecc+:xnack-. Code that is compiled without such features suits them all.
        self.card = properties.gcnArchName.partition(":")[0]
        is_rdna = len(self.card) > len("gfx942")  # there HIP counts workgroup processors, of two compute units each
        self.units = properties.multiProcessorCount * (2 if is_rdna else 1)
        with self.entered():
            self._capturing = int(self._call("hipStreamCreateWithFlags", hip.hipStreamNonBlocking))
        self._capture_lock = threading.RLock()

    def _count(self) -> int:
        if self._hip.hipGetDeviceCount()[0] == self._hip.hipError_t.hipErrorNoDevice:
            raise TargetError("no device is present")
        return int(self._call("hipGetDeviceCount"))

    def _call(self, name: str, *arguments: Any) -> Any:
        try:
            code, *results = getattr(self._hip, name)(*arguments)
        except (RuntimeError, ValueError) as error:  # the library lacks the function, or the bindings lack its code
            raise TargetError(f"{name}: {error}") from None
        if int(code):
            raise (OutOfMemoryError if int(code) == OUT_OF_MEMORY else TargetError)(
                f"{name}: {self.explain(int(code))}"
            )
        return results[0] if len(results) == 1 else results

    def explain(self, code: int) -> str:
        try:
            return f"HIP error {code} ({self._hip.hipGetErrorString(self._hip.hipError_t(code))[1]})"
        except ValueError:
            return f"HIP error {code}"

    def current(self) -> int:
        return int(self._call("hipGetDevice"))

    def make_current(self, context: int) -> None:
        self._call("hipSetDevice", context)

    def function_address(self, name: str) -> int:
        try:
            return ctypes.cast(getattr(self._library, name), ctypes.c_void_p).value or 0
        except AttributeError:
            raise TargetError(f"this ROCm lacks {name}") from None

    def load(self, kernels: Sequence[Kernel]) -> tuple[list[int], Callable[[], None]]:
        modules: dict[bytes, Any] = {}  # HIP may read an image again later, so each is kept as long as its module

        def unload() -> None:
            self.synchronize(None)
            while modules:
                self._call("hipModuleUnload", modules.popitem()[1])

        functions = []
        try:
            for kernel in kernels:
                if kernel.binary not in modules:
                    modules[kernel.binary] = self._call("hipModuleLoadData", kernel.binary)
                functions.append(int(self._call("hipModuleGetFunction", modules[kernel.binary], kernel.name.encode())))
        except TargetError:
            unload()
            raise
        return functions, unload

    def allocate(self, size: int) -> int:
        return int(self._call("hipMalloc", size)) if size else 0

    def free(self, address: int) -> None:
        with self._capture_lock:  # hipFree waits for the whole device, which is not allowed while a stream captures
            self._call("hipFree", address)

    def allocate_pinned(self, size: int) -> int:
        """Coherent, so that the host sees a kernel's fault word as soon as the stream is done."""
        flags = self._hip.hipHostMallocMapped | self._hip.hipHostMallocCoherent
        return int(self._call("hipHostMalloc", size, flags)) if size else 0

    def free_pinned(self, address: int) -> None:
        with self._capture_lock:
            self._call("hipHostFree", address)

    def copy(self, to: int, source: int, size: int, stream: int) -> None:
        self._call("hipMemcpyAsync", to, source, size, self._hip.hipMemcpyKind.hipMemcpyDefault, stream)

    def synchronize(self, stream: int | None) -> None:
        if stream is not None:
            self._call("hipStreamSynchronize", stream)
            return
        with self._capture_lock:
            self._call("hipDeviceSynchronize")

    def create_event(self) -> int:
        return int(self._call("hipEventCreateWithFlags", self._hip.hipEventDisableTiming))

    def destroy_event(self, event: int) -> None:
        self._call("hipEventDestroy", event)

    def record(self, event: int, stream: int) -> None:
        self._call("hipEventRecord", event, stream)

    def wait(self, event: int, stream: int | None) -> None:
        if stream is None:
            self._call("hipEventSynchronize", event)
        else:
            self._call("hipStreamWaitEvent", stream, event, 0)

    def capture(self, launches: Sequence[Callable[[int], None]]) -> Captured:
        stream, nodes = self._capturing, []
        last = ctypes.POINTER(ctypes.c_void_p)()  # the nodes that the next would depend on: just the latest
        with self._capture_lock, collection_paused():
            self._call("hipStreamBeginCapture", stream, self._hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed)
            try:
                for launch in launches:
                    launch(stream)
                    if self._call("hipStreamGetCaptureInfo_v2", stream, ctypes.addressof(last))[-1] != 1:
                        raise TargetError("HIP did not capture a launch as one node of a graph")
                    nodes.append(last[0])
            except BaseException:
                if partial := self._hip.hipStreamEndCapture(stream)[1]:
                    self._hip.hipGraphDestroy(partial)
                raise
            graph = self._call("hipStreamEndCapture", stream)
        return Captured(int(graph), int(self._call("hipGraphInstantiateWithFlags", graph, 0)), tuple(nodes))

    def destroy(self, captured: Captured) -> None:
        self.synchronize(None)  # a launch of the graph may still be reading its arguments
        self._call("hipGraphExecDestroy", captured.executable)
        self._call("hipGraphDestroy", captured.graph)
