"""Copies between a caller's arrays and the buffers that kernels use. Host arrays go through pinned memory."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np

from anyshape.compiler.dtype import Array
from anyshape.targets.gpu.runtime.device import Device
from anyshape.targets.gpu.runtime.memory import Lease, PinnedMemory, Pool
from anyshape.targets.gpu.runtime.ports import Ports
from anyshape.targets.plan.abi import ALIGNMENT

_LARGEST_PINNED = 1 << 28  # beyond this, host arrays are copied from where they are


def end_to_end(sizes: Iterable[int]) -> list[int]:
    """Where aligned buffers of these sizes start when laid end to end, and then where the last one ends."""
    return list(accumulate([size + -size % ALIGNMENT for size in sizes], initial=0))


def _bytes(x: Array) -> Array:
    return x.reshape(-1).view(np.uint8)


class Transfers:
    def __init__(self, device: Device) -> None:
        self.device, self.pool = device, Pool(device)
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
        """Copy the inputs that kernels cannot use where they lie, and give them the copies' addresses."""
        self.device.enter()
        order = sorted(inputs.staged, key=lambda at: isinstance(inputs.staged[at], int))
        every = inputs.sizes(bytes(inputs.dims))
        sizes = [every[at] for at in order]
        lease, addresses = self.lease(sizes, stream)
        together = end_to_end(size for at, size in zip(order, sizes) if not isinstance(inputs.staged[at], int))[-1]
        pinned = self._bounce(together, stream)
        for at, address, size in zip(order, addresses, sizes):
            inputs.addresses[at], source, offset = address, inputs.staged[at], address - lease.memory.address
            if pinned and not isinstance(source, int):
                pinned.bytes[offset : offset + size] = _bytes(source)
            elif size:
                self.device.copy(address, source if isinstance(source, int) else source.ctypes.data, size, stream)
        if pinned:
            self.device.copy(lease.memory.address, pinned.address, together, stream)
        return lease

    def deliver(
        self, targets: Sequence[Array | int], sources: Sequence[int], sizes: Sequence[int], stream: int, wait: bool
    ) -> None:
        """Copy device buffers to host arrays, for which it must `wait`, or to other device addresses."""
        self.device.enter()
        offsets = end_to_end(0 if isinstance(target, int) else size for target, size in zip(targets, sizes))
        pinned = self._bounce(offsets[-1], stream)
        for target, source, offset, size in zip(targets, sources, offsets, sizes):
            if size:
                place = target if isinstance(target, int) else pinned.address + offset if pinned else target.ctypes.data
                self.device.copy(place, source, size, stream)
        if wait:
            self.device.synchronize(stream)
        for target, offset, size in zip(targets, offsets, sizes):
            if pinned and not isinstance(target, int):
                _bytes(target)[:] = pinned.bytes[offset : offset + size]
