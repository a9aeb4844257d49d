"""The emulator's runtime as a device."""

from __future__ import annotations

import ctypes
import tempfile
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache

from anyshape.errors import TargetError
from anyshape.targets.base import Kernel
from anyshape.targets.gpu.amd.dialect import COPY_DEFAULT, HIP, OUT_OF_MEMORY
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.emulator.compiler import runtime_library
from anyshape.targets.gpu.runtime.device import Captured, Device, OutOfMemoryError

_CAPTURE_STREAM, _THREAD_LOCAL = 1 << 12, 1


@cache
def _runtime() -> ctypes.CDLL:
    binary = runtime_library()
    with tempfile.NamedTemporaryFile(prefix="anyshape-", suffix=".so") as file:
        file.write(binary)
        file.flush()
        try:
            library = ctypes.CDLL(file.name)
        except OSError as error:
            raise TargetError(f"cannot load the emulator's runtime: {error}") from None
    return library


@cache
def open_device(index: int, card: Card | None) -> Device:
    if index != 0 or card is None:
        raise TargetError(f"the emulator has only device 0, and needs a card to stand in for; got device {index}")
    return EmulatedDevice(card, _runtime())


class EmulatedDevice(Device):
    index = context = 0
    units = 64
    dlpack_type = 12  # "extension device": to claim to be ROCm would invite pointers that the host cannot follow
    dlpack_default_stream = 0
    dialect = HIP

    def __init__(self, card: Card, library: ctypes.CDLL) -> None:
        self.card, self._library = card.name, library
        library.hipGetErrorString.restype = c_char_p

    def _call(self, name: str, *arguments: object) -> None:
        code = getattr(self._library, name)(*(c_void_p(x) if isinstance(x, int) else x for x in arguments))
        if code:
            raise (OutOfMemoryError if code == OUT_OF_MEMORY else TargetError)(f"{name} failed: {self.explain(code)}")

    def _make(self, name: str, *arguments: object) -> int:
        """Call a function whose first parameter receives a handle."""
        self._call(name, byref(handle := c_void_p()), *arguments)
        return handle.value or 0

    def current(self) -> int:
        return self._make("hipGetDevice")

    def make_current(self, context: int) -> None:
        self._call("hipSetDevice", context)

    def function_address(self, name: str) -> int:
        return ctypes.cast(getattr(self._library, name), c_void_p).value or 0

    def explain(self, code: int) -> str:
        return str(self._library.hipGetErrorString(code).decode())

    def load(self, kernels: Sequence[Kernel]) -> tuple[list[int], Callable[[], None]]:
        modules = {binary: self._make("hipModuleLoadData", binary) for binary in {kernel.binary for kernel in kernels}}

        def unload() -> None:
            while modules:
                self._call("hipModuleUnload", modules.popitem()[1])

        return [self._make("hipModuleGetFunction", modules[x.binary], x.name.encode()) for x in kernels], unload

    def allocate(self, size: int) -> int:
        return self._make("hipMalloc", size)

    def free(self, address: int) -> None:
        self._call("hipFree", address)

    def allocate_pinned(self, size: int) -> int:
        return self._make("hipHostMalloc", size, 0)

    def free_pinned(self, address: int) -> None:
        self._call("hipHostFree", address)

    def copy(self, to: int, source: int, size: int, stream: int) -> None:
        self._call("hipMemcpyAsync", to, source, size, COPY_DEFAULT, stream)

    def synchronize(self, stream: int | None) -> None:
        self._call("hipStreamSynchronize", stream or 0)

    def create_event(self) -> int:
        return self._make("hipEventCreateWithFlags", 0)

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
        graph, last, nodes = c_void_p(), POINTER(c_void_p)(), []
        self._call("hipStreamBeginCapture", _CAPTURE_STREAM, _THREAD_LOCAL)
        try:
            for launch in launches:
                launch(_CAPTURE_STREAM)
                status, count = byref(c_int()), byref(c_size_t())
                self._call("hipStreamGetCaptureInfo_v2", _CAPTURE_STREAM, status, None, None, byref(last), count)
                nodes.append(last[0])
        finally:
            self._call("hipStreamEndCapture", _CAPTURE_STREAM, byref(graph))
        return Captured(graph.value or 0, self._make("hipGraphInstantiateWithFlags", graph, 0), tuple(nodes))

    def destroy(self, captured: Captured) -> None:
        self._call("hipGraphExecDestroy", captured.executable)
        self._call("hipGraphDestroy", captured.graph)
