"""A scatter that adds, multiplies or keeps an extreme, by sorting its updates. See scatter_sort.hpp."""

from __future__ import annotations

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction
from anyshape.compiler.shape import Index, flatten, unflatten
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.gpu.codegen import hooks
from anyshape.targets.gpu.codegen.source import INT_MAX, Source
from anyshape.targets.gpu.kernels.families import Foreign, Request, Tier, family
from anyshape.targets.gpu.kernels.scan.sort import SORT_PHASES, THREADS, Sort, exceeds, phase_grids

_IN_ORDER, _RADIX, _LEVELS = 512, 32, 3  # as in the template
_KEY_BYTES = 8


def _add_place_of(source: Source, op: ops.Scatter) -> None:
    """An update with a bad index reports the fault, and goes to a place that exists."""
    data, _, *indices = source.group.anchor.inputs
    emit, dims = Emitter(), indices[0].dims
    update = Symbol("update'", 0, INT_MAX, extent=sym.product(dims))
    index = (*(0,) * op.axis, *unflatten(update, dims))
    found, _ = Lowering(emit, source.group).indexed(op.axis, data, indices, index, None)
    emit.leave(place := emit.value(flatten(found[op.axis :], data.dims[op.axis : op.axis + len(indices)]), DType.u32))
    source.hook(emit.function("place_of", [update], place))


@family("scatter", tier=Tier.TUNED)
def scatter_sort(request: Request) -> list[Kernel]:
    op, (data, updates, *indices) = request.group.anchor.op, request.group.anchor.inputs
    assert isinstance(op, ops.Scatter)
    if not op.combiner:
        raise Foreign("is for a scatter that combines")
    end, dtype = op.axis + len(indices), data.dtype.arithmetic
    outer, inner = data.dims[: op.axis], data.dims[end:]
    batches, places, slab = sym.product(outer), sym.product(data.dims[op.axis : end]), sym.product(inner)
    count, lanes = indices[0].shape.elements, 1 if sym.upper(slab) < 4 else min(16 // dtype.size, 4)
    vectors, sort = sym.ceildiv(slab, lanes), Sort(1, count, count, _KEY_BYTES)
    copy, first_level, apply = SORT_PHASES, SORT_PHASES + 1, SORT_PHASES + 1 + _LEVELS

    source = request.source("sorted", "kernels/scan/scatter_sort")
    source.define(T=dtype, WIDTH=lanes, Combine=op.combiner.title(), COPY=copy, FIRST_LEVEL=first_level, APPLY=apply)
    source.sizes(batches=batches, places=places, updates=count, vectors=vectors)
    source.member(f"DEVICE i64 sort_bytes() const {{ return {source.printer.dim(sort.workspace)}; }}")
    _add_place_of(source, op)

    def element(x: Instruction, batch: Dim, row: Dim, column: Dim) -> Index:
        middle = x.dims[op.axis : x.shape.rank - len(inner)]
        return (*unflatten(batch, outer), *unflatten(row, middle), *unflatten(column, inner))

    for name, x, rows in (("load_data", data, places), ("load_update", updates, count)):
        emit = hooks.Hook(source, (batches, rows, slab), lanes, in_range=True)
        value = emit.cast(emit.lower.value(x, element(x, *emit.index), emit.mask), dtype)
        source.hook(emit.function(name, emit.parameters, emit.returned(value)))
    hooks.add_epilogue(source, (batches, places, slab), lambda *index: element(data, *index), dtype, lanes)

    partials = [exceeds(count, _IN_ORDER) * (count // _RADIX**level) for level in range(1, _LEVELS + 1)]
    threads = [batches * vectors * rows for rows in (places, *partials, count)]
    blocks = [sym.ceildiv(x, THREADS) for x in threads]
    held = sym.total(partials) * batches * vectors * lanes * dtype.size
    workspace = sort.workspace + _KEY_BYTES * sym.round_up(count, 2) + held
    valid = sym.minimum(sort.valid, hooks.fit(threads[0], threads[-1], slab))
    cost = sort.cost + 3000 + sym.total(threads) // UNITS
    grids = phase_grids(sort.blocks | dict(enumerate(blocks, copy)))
    return [source.draft("scatter_sort", *grids, valid=valid, cost=cost, workspace=workspace)]
