"""Device memory, pinned memory and events that are freed with their Python objects."""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from anyshape.compiler.dtype import Array
from anyshape.errors import TargetError
from anyshape.targets.gpu.runtime.device import Device

_POOL_BYTES = 1 << 28  # the most memory that a model keeps for outputs after their owners have let go
_POOL_KINDS = 1024  # of sizes and streams, which a caller who makes a stream for each run would add without end
_SMALL = 1 << 24  # below this, saving an allocation is worth more than the bytes that it wastes


def on_release(owner: object, device: Device, release: Callable[[], None]) -> None:
    """Run `release` when `owner` is collected. At exit, or on a failed device, there is nothing to give back."""

    def guarded() -> None:
        with suppress(TargetError), device.entered():
            release()

    weakref.finalize(owner, guarded).atexit = False


class DeviceMemory:
    def __init__(self, device: Device, size: int) -> None:
        self.size = size
        self.address = address = device.allocate(max(size, 1))
        on_release(self, device, lambda: device.free(address))


class PinnedMemory:
    def __init__(self, device: Device, size: int) -> None:
        self.size = size
        self.address = address = device.allocate_pinned(max(size, 1))
        self.bytes = np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), np.uint8)
        on_release(self, device, lambda: device.free_pinned(address))

    def view(self, like: Array, offset: int) -> Array:
        return np.ndarray(like.shape, like.dtype, self.bytes.data, offset)


class Event:
    def __init__(self, device: Device) -> None:
        self.device, self.handle = device, (handle := device.create_event())
        on_release(self, device, lambda: device.destroy_event(handle))


class Fence(Event):
    """The end of a model's last run, and so of all its runs. The stream's owner may destroy it, so this stands in.

    `stream` is that run's, or None once the run is known to be over. It is only ever compared.
    """

    stream: int | None = None

    def hold(self, stream: int | None) -> None:
        """Make a stream's later work wait, or make the host wait."""
        if self.stream is not None and self.stream != stream:
            self.device.wait(self.handle, stream)


class Pool:
    """Memory for outputs, which the caller owns. What comes back is used again, since allocating is slow.

    Work that reads it may still be queued on the stream that wrote it, so only that stream gets it again.
    """

    def __init__(self, device: Device, fence: Fence | None = None) -> None:
        self.device, self.fence = device, fence
        self._spare: dict[tuple[int, int], list[DeviceMemory]] = defaultdict(list)  # by size and stream
        self._spare_bytes = 0

    def lease(self, size: int, stream: int) -> Lease:
        step = max(1 << size.bit_length() >> (1 if size < _SMALL else 3), 512)  # one size to each doubling, or four
        size = -(-size // step) * step
        if alike := self._spare[size, stream]:
            self._spare_bytes -= size
            return Lease(self, alike.pop(), stream)
        with self.device.entered():
            try:
                return Lease(self, DeviceMemory(self.device, size), stream)
            except MemoryError:
                self._drain()
                return Lease(self, DeviceMemory(self.device, size), stream)

    def hold(self, stream: int) -> None:
        """Make a stream wait until all that was leased has been written."""
        if self.fence:
            self.fence.hold(stream)

    @property
    def spares(self) -> list[DeviceMemory]:
        return [memory for alike in self._spare.values() for memory in alike]

    def give_back(self, memory: DeviceMemory, stream: int) -> None:
        if self._spare_bytes > max(_POOL_BYTES, memory.size) or len(self._spare) > _POOL_KINDS:
            self._drain()
        self._spare_bytes += memory.size
        self._spare[memory.size, stream].append(memory)

    def _drain(self) -> None:
        self._spare, self._spare_bytes = defaultdict(list), 0


class Lease:
    """Memory from a pool, last written on `stream`. `readers` says whether other streams have been handed it."""

    __slots__ = ("memory", "pool", "readers", "stream")

    def __init__(self, pool: Pool, memory: DeviceMemory, stream: int) -> None:
        self.pool, self.memory, self.stream, self.readers = pool, memory, stream, False

    def __del__(self, at_exit: Callable[[], bool] = sys.is_finalizing) -> None:
        if not self.readers and not at_exit():  # otherwise it is freed, which waits for them
            self.pool.give_back(self.memory, self.stream)
