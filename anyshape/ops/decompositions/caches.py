"""`WriteCache` in other ops."""

from __future__ import annotations

from dataclasses import dataclass

from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.ir import Instruction
from anyshape.compiler.rewrite import rule
from anyshape.compiler.symbolic import Dim
from anyshape.ops.decompositions.elements import clamp
from anyshape.ops.sequential import Scatter
from anyshape.ops.tracing import Tensor, Tracer
from anyshape.ops.update import WriteCache


def written_rows(op: WriteCache, starts: Tensor, count: Dim) -> Tensor:
    """Where the new rows go, as `[batch, count]`. Those that do not fit get an index that is out of range."""
    starts, steps = starts.unsqueeze(1), starts.tracer.iota(count, 1, 2)
    if op.mode == "circular":
        size = sym.maximum(op.size, 1)
        return (starts.apply("rem", size) + size + steps).apply("rem", size)
    return ((starts >= 0) & (starts <= op.size - count)).where(starts + steps, -1 - op.size)


def row_indices(x: Tensor, axis: int, rows: Tensor) -> list[Tensor]:
    """The indices with which a gather or a scatter addresses `rows[batch, count]` along an axis of `x`."""
    leading = [x.tracer.iota(dim, at, axis + 1) for at, dim in enumerate(x.dims[:axis])]
    return [*leading, rows.reshape([rows.dims[0], *[1] * (axis - 1), rows.dims[1]])]


def with_last_rows(cache: Tensor | None, new: Tensor, starts: Tensor, axis: int, size: Dim) -> Tensor:
    """The mode "last", as one pointwise kernel. With no cache, the first new row stands in for the earlier ones."""
    tracer, count, trailing = new.tracer, new.dims[axis], (1,) * (new.rank - axis - 1)
    fitting = sym.maximum(size - count, 0) + 1
    starts = tracer.iota(fitting).gather(0, (starts < 0).where(fitting, starts))  # which refuses any other start
    *leading, rows = row_indices(new, axis, tracer.iota(size, 1, 2) - starts.unsqueeze(1))
    fresh = new.gather(0, *leading, clamp(rows, 0, count - 1))
    rows = rows.reshape((*rows.dims, *trailing))
    result = (rows < count).where(fresh, 0)
    return result if cache is None else (rows < 0).where(_lengthened(cache, axis, size), result)


def _lengthened(cache: Tensor, axis: int, size: Dim) -> Tensor:
    return cache.pad([0] * cache.rank, [size - dim if at == axis else 0 for at, dim in enumerate(cache.dims)])


@rule(WriteCache)
def decompose_cache_write(ins: Instruction, build: Builder) -> Instruction:
    op, tracer = ins.op, Tracer.on(build)
    assert isinstance(op, WriteCache)
    cache, new, starts = (Tensor(tracer, x) for x in ins.inputs)
    if op.mode == "last":
        return with_last_rows(cache, new, starts, op.axis, op.size).ins
    indices = row_indices(new, op.axis, written_rows(op, starts, new.dims[op.axis]))
    indices = [x.broadcast(new.dims[: op.axis + 1]) for x in indices]
    return tracer(Scatter(0), _lengthened(cache, op.axis, op.size), new, *indices).ins


@dataclass(frozen=True)
class WindowedCache:
    """A step on a cache `[batch, heads, capacity, width]` that holds each sequence's latest tokens, from row 0 on.

    When it is full, it drops as many as leave one window. `starts` and `ends` are `[batch, 1]`: each sequence's
    length before and after the step.
    """

    capacity: Dim
    window: int
    starts: Tensor
    ends: Tensor

    def _dropped(self, lengths: Tensor) -> Tensor:
        at_once = sym.maximum(self.capacity - self.window + 1, 1)
        return ((lengths - self.capacity).apply("max", 0) + (at_once - 1)) / at_once * at_once

    def _held(self, lengths: Tensor) -> Tensor:
        """The position of each row's token. A row is in use if that is below the length."""
        return self._dropped(lengths) + lengths.tracer.iota(self.capacity, 1, 2)

    def joined(self, past: Tensor, new: Tensor) -> Tensor:
        """The cache and then the new rows. Its unused rows may hold anything, so they become zeros."""
        past.tracer.require(self.window, "<=", self.capacity, "the window, which must fit the cache")
        is_used = (self._held(self.starts) < self.starts).unsqueeze(1).unsqueeze(3)
        return past.tracer.concat([is_used.where(past, 0), new], 2)

    def positions(self, count: Dim) -> Tensor:
        """Those of the joined rows, as `[batch, 1, 1, rows]`. An unused row lies at the end of its sequence."""
        tracer, old = self.starts.tracer, self._held(self.starts)
        parts = [(old < self.starts).where(old, self.ends), self.starts + tracer.iota(count, 1, 2)]
        return tracer.concat(parts, 1).unsqueeze(1).unsqueeze(1)

    def kept(self, joined: Tensor) -> Tensor:
        """The cache after the step."""
        tracer, held = joined.tracer, self._held(self.ends)
        rows = (held < self.starts).where(held - self._dropped(self.starts), held - self.starts + self.capacity)
        is_used, (batch, heads) = (held < self.ends).unsqueeze(1), joined.dims[:2]
        y = joined.gather(0, tracer.iota(batch, 0, 3), tracer.iota(heads, 1, 3), is_used.where(rows.unsqueeze(1), 0))
        return is_used.unsqueeze(3).where(y, 0)
