"""Copies between a caller's arrays and the buffers that kernels use. Host arrays go through pinned memory."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from anyshape.compiler.dtype import Array
from anyshape.targets.gpu.runtime import copiers
from anyshape.targets.gpu.runtime.graphs import Queue
from anyshape.targets.gpu.runtime.memory import Lease, PinnedMemory, Pool
from anyshape.targets.gpu.runtime.ports import Ports
from anyshape.targets.plan.abi import ALIGNMENT

_LARGEST_PINNED = 1 << 28  # beyond this, host arrays are copied from where they are
_PIECE = 2 << 20  # bytes. A larger array is cut up, so that threads copy some pieces while others cross the bus


def end_to_end(sizes: Iterable[int]) -> list[int]:
    """Where aligned buffers of these sizes start when laid end to end, and then where the last one ends."""
    return list(accumulate([size + -size % ALIGNMENT for size in sizes], initial=0))


def _bytes(x: Array) -> Array:
    return x.reshape(-1).view(np.uint8)


def _pieces(size: int) -> list[slice]:
    return [slice(start, min(start + _PIECE, size)) for start in range(0, size, _PIECE)]


@dataclass(slots=True)
class Crossing:
    """The host arrays of one side of a run, if they all cross the bus in one `copy` and so may cross again."""

    views: list[Array]  # their places in pinned memory, in the ports' order
    copy: tuple[int, int, int]  # its target, its source and its bytes
    owner: PinnedMemory | None


class Transfers:
    """The `stream` that each method takes is the queue's."""

    def __init__(self, queue: Queue) -> None:
        self.device, self.pool, self._queue = queue.device, Pool(queue.device, queue.fence), queue
        self._pinned: PinnedMemory | None = None

    def lease(self, sizes: Sequence[int], stream: int) -> tuple[Lease, array[int]]:
        """One allocation for buffers of these sizes, and an array of their addresses."""
        padded = [size + -size % ALIGNMENT for size in sizes]
        lease = self.pool.lease(sum(padded), stream)
        return lease, array("q", accumulate(padded, initial=lease.memory.address))[:-1]

    def _bounce(self, size: int, stream: int) -> PinnedMemory | None:
        if not 0 < size <= _LARGEST_PINNED:
            return None
        if self._pinned is None or self._pinned.size < size:
            self.device.synchronize(stream)  # inputs may still be on their way out of the old buffer
            self._pinned = PinnedMemory(self.device, size + size // 4)
        return self._pinned

    def stage(self, inputs: Ports, stream: int) -> tuple[Lease, Crossing | None]:
        """Copy the inputs that kernels cannot use where they lie, and give them the copies' addresses.

        Small host arrays come first, since they cross the bus together.
        """
        staged, sizes = inputs.staged, inputs.sizes(bytes(inputs.dims))
        places, end, on_host, together = [], 0, 0, 0
        for on_device, _, at in sorted([(isinstance(x, int), sizes[at] > _PIECE, at) for at, x in staged.items()]):
            places.append((at, end, size := sizes[at]))
            end += size + -size % ALIGNMENT
            on_host = on_host if on_device else end
        lease, pinned, views = self.pool.lease(end, stream), self._bounce(on_host, stream), []
        for at, offset, size in places:
            source, address = staged[at], lease.memory.address + offset
            inputs.addresses[at] = address
            if not pinned or isinstance(source, int):
                self._copy(address, source if isinstance(source, int) else source.ctypes.data, size)
            elif size > _PIECE:
                self._send(address, _bytes(source), pinned.bytes[offset : offset + size], stream)
            else:
                views.append(view := pinned.view(source, offset))
                view[...] = source
                together = offset + size
        self._copy(*(copy := (lease.memory.address, pinned.address if pinned else 0, together)))
        return lease, Crossing(views, copy, pinned) if len(views) == len(sizes) else None

    def _copy(self, to: int, source: int, size: int) -> None:
        self._queue.check(self._queue.copy(to, source, size))

    def _send(self, address: int, source: Array, bounce: Array, stream: int) -> None:
        pieces, start = _pieces(source.size), bounce.ctypes.data
        with copiers.Copies() as copies:
            for piece, copied in zip(pieces, [copies.start(bounce[piece], source[piece]) for piece in pieces]):
                copied.result()
                self.device.copy(address + piece.start, start + piece.start, piece.stop - piece.start, stream)

    def _receive(self, target: Array, address: int, bounce: Array, stream: int) -> None:
        with copiers.Copies() as copies:
            for piece in _pieces(target.size):
                self.device.copy(bounce[piece].ctypes.data, address + piece.start, piece.stop - piece.start, stream)
                self.device.synchronize(stream)
                copies.start(target[piece], bounce[piece])

    def deliver(
        self, targets: Sequence[Array | int], sources: Sequence[int], sizes: Sequence[int], stream: int, wait: bool
    ) -> Crossing | None:
        """Copy device buffers to host arrays, for which it must `wait`, or to other device addresses.

        Small host arrays cross the bus together where their sources lie end to end.
        """
        offsets = end_to_end([0 if isinstance(target, int) else size for target, size in zip(targets, sizes)])
        pinned, small = self._bounce(offsets[-1], stream), []
        start, first, end, is_whole = sources[0] if sources else 0, 0, 0, True  # of the copy that is being put together
        for target, source, offset, size in zip(targets, sources, offsets, sizes):
            if not pinned or isinstance(target, int):
                self._copy(target if isinstance(target, int) else target.ctypes.data, source, size)
            elif size > _PIECE:
                self._receive(_bytes(target), source, pinned.bytes[offset : offset + size], stream)
            else:
                if size and (source - start != offset - first or offset - end >= ALIGNMENT):
                    self._copy(pinned.address + first, start, end - first)
                    start, first, is_whole = source, offset, False
                small.append((target, pinned.view(target, offset)))
                end = offset + size if size else end
        copy = pinned.address + first if pinned else 0, start, end - first
        self._queue.check((self._queue.read if wait else self._queue.copy)(*copy))
        for target, view in small:
            target[...] = view
        return Crossing([view for _, view in small], copy, pinned) if is_whole and len(small) == len(sizes) else None
