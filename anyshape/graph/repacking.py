"""Moving a tensor between a caller's layout and the packed one that a plan's port has.

NumPy moves what is on the host. On a device it is a gather or a scatter, whose dims and strides are data, so that one
compile serves every layout.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from anyshape.api.model import Model
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Program
from anyshape.compiler.symbolic import Symbol
from anyshape.graph.buffers import Buffer, host_buffer
from anyshape.graph.placement import Layout
from anyshape.ops.sequential import Scatter
from anyshape.ops.tracing import Tracer
from anyshape.targets.gpu.runtime.device import Device
from anyshape.targets.gpu.runtime.memory import Pool


@dataclass(frozen=True)
class Placement:
    """A tensor in its buffer, and the order in which its port has the axes."""

    buffer: Buffer
    layout: Layout
    order: tuple[int, ...]
    sequences: list[tuple[int, int]] | None = None  # if it is ragged, the start and the length of each

    @property
    def port_dims(self) -> tuple[int, ...]:
        return tuple(self.layout.dims[axis] for axis in self.order)

    @property
    def is_direct(self) -> bool:
        return self.sequences is None and self.layout.steps_like(Layout.packed(self.layout.dims, self.order).strides)

    def pieces(self, packed: Buffer) -> Iterator[tuple[Array, Array]]:
        """Views of the same elements in the caller's host buffer and in a packed one."""
        flat, whole = self.buffer.host_array(), packed.host_array().transpose(np.argsort(self.order))
        strides = [stride * flat.itemsize for stride in self.layout.strides]
        parts = [(start, whole[at : at + 1, :, :length]) for at, (start, length) in enumerate(self.sequences or ())]
        for start, part in parts or [(0, whole)]:
            yield np.lib.stride_tricks.as_strided(flat[start:], part.shape, strides), part

    def tables(self, rank: int) -> list[Array]:
        """The description that a mover of this rank reads."""
        dims, strides = self.layout.dims, self.layout.strides
        zeros = [0] * len(dims)
        ragged = self.sequences is not None
        marks = ([1, 0, 0, 0], [0, 0, 1, 0]) if ragged else (zeros, zeros)
        axes = np.array([dims, (0, *strides[1:]) if ragged else strides, *marks], np.int64).T[list(self.order)]
        unused = np.tile(np.array([1, 0, 0, 0], np.int64), (rank - len(dims), 1))
        return [np.concatenate([unused, axes]), np.array(self.sequences or [(0, 1)], np.int64)]


def mover_name(dtype: DType, rank: int, scatter: bool) -> str:
    return f"{'scatter' if scatter else 'gather'} {dtype} {rank}"


def mover_program(dtype: DType, rank: int, scatter: bool) -> Program:
    """A row of `axes` has a size, a stride, and flags for the axis that picks a sequence and the one along it."""
    tracer, span, count = Tracer(), Symbol("span", 1), Symbol("count", 1)
    buffer = tracer.parameter("buffer", dtype, [span])
    packed = tracer.parameter("packed", dtype, [count] if scatter else [count, 0])
    axes = tracer.parameter("axes", DType.i64, [rank, 4])
    sequences = tracer.parameter("sequences", DType.i64, [Symbol("batch", 1), 2])
    rest, sums = tracer.iota(count), [tracer.constant(0, DType.i64)] * 3
    for axis in reversed(range(rank)):
        size, *weights = (axes.slice(0, axis, 1).slice(1, column, 1).reshape([]) for column in range(4))
        rest, index = rest / size, rest.apply("rem", size)
        sums = [total + index * weight for total, weight in zip(sums, weights)]
    address, which, position = sums
    start, length = (sequences.slice(1, column, 1).squeeze(1).gather(0, which) for column in range(2))
    present = position < length
    if scatter:  # what is absent goes to a spare place after the end
        moved = tracer(Scatter(0), buffer.pad([0], [1]), packed, present.where(start + address, span)).slice(0, 0, span)
    else:
        moved = present.where(buffer.gather(0, present.where(start + address, 0)), 0)
    return tracer.program([("moved", moved)])


class Repacker:
    def __init__(self, gpu: Device | None, movers: Mapping[str, Model], rank: int) -> None:
        self.gpu, self.movers, self.rank = gpu, movers, rank
        self._local = threading.local()  # a pool serves one thread

    def blank(self, place: Placement) -> Buffer:
        """Memory for the port, on the same side as the caller's."""
        buffer = place.buffer
        if not (buffer.device and self.gpu):
            return host_buffer(np.zeros(place.port_dims, buffer.dtype.numpy))
        pool: Pool = vars(self._local).setdefault("pool", Pool(self.gpu))
        lease = pool.lease(math.prod(place.port_dims) * buffer.dtype.size, 0)
        return Buffer(lease, lease.memory.address, buffer.dtype, buffer.device, place.port_dims)

    def gather(self, place: Placement) -> Buffer:
        packed = self.blank(place)
        if packed.device and place.buffer.shape != (0,):
            count = math.prod(packed.shape)
            carrier = np.empty((count, 0), packed.dtype.numpy)
            self._move(place, carrier, packed.shaped(count), scatter=False)
        elif packed.device:  # every sequence is empty
            return host_buffer(np.zeros(packed.shape, packed.dtype.numpy))
        else:
            for source, destination in place.pieces(packed):
                destination[...] = source
        return packed

    def scatter(self, packed: Buffer, place: Placement) -> None:
        if not packed.device:
            for destination, source in place.pieces(packed):
                destination[...] = source
        elif place.buffer.shape != (0,):
            self._move(place, packed.shaped(math.prod(packed.shape)), place.buffer, scatter=True)

    def _move(self, place: Placement, packed: object, out: Buffer, scatter: bool) -> None:
        mover = self.movers[mover_name(out.dtype, self.rank, scatter)]
        mover.run([place.buffer, packed, *place.tables(self.rank)], out=[out])

    def read(self, place: Placement) -> Array:
        """The elements of a small tensor, on the host and in row-major order."""
        buffer = place.buffer
        if buffer.device and self.gpu:
            copy = host_buffer(np.empty(buffer.shape, buffer.dtype.numpy))
            with self.gpu.entered():
                self.gpu.copy(copy.address, buffer.address, math.prod(buffer.shape) * buffer.dtype.size, 0)
                self.gpu.synchronize(0)
            buffer = copy
        packed = self.gather(Placement(buffer, place.layout, tuple(range(len(place.order)))))
        return packed.host_array().flatten()
