"""Copies between a caller's arrays and the buffers that kernels use. Host arrays go through pinned memory."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np

from anyshape.compiler.dtype import Array
from anyshape.targets.gpu.runtime import copiers
from anyshape.targets.gpu.runtime.device import Device
from anyshape.targets.gpu.runtime.memory import Fence, Lease, PinnedMemory, Pool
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


class Transfers:
    def __init__(self, device: Device, fence: Fence) -> None:
        self.device, self.pool = device, Pool(device, fence)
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

    def stage(self, inputs: Ports, stream: int) -> Lease:
        """Copy the inputs that kernels cannot use where they lie, and give them the copies' addresses.

        Small host arrays come first, since they cross the bus together.
        """
        staged, every = inputs.staged, inputs.sizes(bytes(inputs.dims))
        order = sorted(staged, key=lambda at: (isinstance(staged[at], int), every[at] > _PIECE))
        sizes = [every[at] for at in order]
        lease, addresses = self.lease(sizes, stream)
        on_host = end_to_end(size for at, size in zip(order, sizes) if not isinstance(staged[at], int))[-1]
        pinned, together = self._bounce(on_host, stream), 0
        for at, address, size in zip(order, addresses, sizes):
            inputs.addresses[at], source, offset = address, staged[at], address - lease.memory.address
            if not pinned or isinstance(source, int):
                if size:
                    self.device.copy(address, source if isinstance(source, int) else source.ctypes.data, size, stream)
            elif size > _PIECE:
                self._send(address, _bytes(source), pinned.bytes[offset : offset + size], stream)
            else:
                pinned.bytes[offset : (together := offset + size)] = _bytes(source)
        if pinned and together:
            self.device.copy(lease.memory.address, pinned.address, together, stream)
        return lease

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
    ) -> None:
        """Copy device buffers to host arrays, for which it must `wait`, or to other device addresses."""
        offsets = end_to_end(0 if isinstance(target, int) else size for target, size in zip(targets, sizes))
        pinned, small = self._bounce(offsets[-1], stream), []
        for target, source, offset, size in zip(targets, sources, offsets, sizes):
            if not size:
                continue
            if not pinned or isinstance(target, int):
                self.device.copy(target if isinstance(target, int) else target.ctypes.data, source, size, stream)
            elif size > _PIECE:
                self._receive(_bytes(target), source, pinned.bytes[offset : offset + size], stream)
            else:
                self.device.copy(pinned.address + offset, source, size, stream)
                small.append((target, pinned.bytes[offset : offset + size]))
        if wait:
            self.device.synchronize(stream)
        for target, bounce in small:
            _bytes(target)[:] = bounce
