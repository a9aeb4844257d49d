"""`WriteCache` in other ops."""

from __future__ import annotations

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
