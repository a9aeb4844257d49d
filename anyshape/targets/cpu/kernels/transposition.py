"""Pointwise groups that read an input across the way it lies. They transpose squares of it in registers."""

from __future__ import annotations

from functools import partial

from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Instruction
from anyshape.compiler.shape import Index, unflatten
from anyshape.compiler.symbolic import Dim
from anyshape.ops.views import replaced
from anyshape.targets.codegen.domain import Domain
from anyshape.targets.codegen.emitter import Mask
from anyshape.targets.codegen.ir import Pointer, lane
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.cpu.codegen import intrinsics
from anyshape.targets.cpu.codegen.prefetch import fetch_for
from anyshape.targets.cpu.codegen.schedule import Phase, Schedule
from anyshape.targets.cpu.codegen.vectors import CACHE_LINE, Registers, Sweep, named
from anyshape.targets.cpu.kernels.loops import duration, is_read_in_step

_SIDE = CACHE_LINE // 4  # so that each line is visited once, whatever the strides do to the cache
_SQUARES = 16  # in a task
_SHORT = 2048  # elements along the input, such as the channels of an image


def transposition(domain: Domain, inner: int, registers: Registers) -> Schedule | None:
    """The schedule, if some input of four-byte elements is contiguous along another axis than the vectors' `inner`."""
    dims, body = domain.dims, domain.group.body
    for x in body.parameters:
        if x.dims == dims and x.dtype.size == 4 and 1 in x.shape.strides and x.shape.strides[inner] not in (0, 1):
            axis = x.shape.strides.index(1)
            if min(sym.upper(dims[axis]), sym.upper(dims[inner])) >= _SIDE // 2 and is_read_in_step(body, x):
                return _squares(domain, x, axis, inner, registers.lanes())
    return None


def _squares(domain: Domain, x: Instruction, axis: int, inner: int, lanes: int) -> Schedule:
    dims, sweep = domain.dims, Sweep(domain.dims[inner], _SIDE)
    grid = replaced(replaced(dims, axis, sym.ceildiv(dims[axis], _SIDE)), inner, sym.ceildiv(sweep.steps, _SQUARES))
    order = list(range(len(dims)))
    if sym.upper(dims[axis]) <= _SHORT:  # so the input is read straight through, and only once
        order.append(order.pop(axis))

    def transpose(lower: Lowering, corner: Index, square: Pointer) -> None:
        """Fill `square` so that its rows run along `inner`. Past an edge it gets the last row again, or zeros."""
        emit, block = lower.emit, lower.emit.allocate("block", x.dtype, lanes * lanes)
        source = lower.group.inputs[lower.group.body.parameters.index(x)]
        with emit.loop(_SIDE // lanes) as i, emit.loop(_SIDE // lanes) as j:
            along = corner[axis] + j * lanes + lane(lanes)
            for row in range(lanes):
                across = sym.minimum(corner[inner] + i * lanes + row, dims[inner] - 1)
                offset = x.shape.address(replaced(replaced(corner, axis, along), inner, across))
                mask = None if sym.divides(_SIDE, dims[axis]) else emit.below(along, dims[axis])
                emit.store(block, row * lanes + lane(lanes), emit.load(source, offset, mask))
                ahead = sym.minimum(corner[axis] + 2 * _SIDE, dims[axis] - 1)
                emit.do(
                    "prefetch",
                    emit.address(source, x.shape.address(replaced(replaced(corner, axis, ahead), inner, across))),
                )
            emit.do("transpose", block, emit.address(square, (j * _SIDE + i) * lanes), _SIDE)

    def write(lower: Lowering, task: Dim) -> None:
        emit, square = lower.emit, lower.emit.allocate("square", x.dtype, _SIDE * _SIDE)
        found = dict(zip(order, unflatten(task, tuple(grid[at] for at in order))))
        place = tuple(named(emit, "at", found[at], extent) for at, extent in enumerate(grid))
        top = place[axis] * _SIDE

        def visit(column: Dim, mask: Mask) -> None:
            transpose(lower, replaced(replaced(place, axis, top), inner, column - lane(_SIDE)), square)
            with emit.loop(sym.minimum(dims[axis], top + _SIDE), top, hint="row") as row:
                ahead = replaced(replaced(place, axis, row), inner, column - lane(_SIDE) + 4 * _SIDE)
                fetch_for(lower, partial(domain.store_row, row=ahead, mask=None), row, stores_only=True)
                lower.given[x] = emit.load(square, (row - top) * _SIDE + lane(_SIDE))
                domain.store_row(lower, replaced(replaced(place, axis, row), inner, column), mask)

        sweep.each(emit, visit, place[inner] * _SQUARES, (place[inner] + 1) * _SQUARES)

    prelude = "\n".join([intrinsics.transpose(lanes, x.dtype), intrinsics.PREFETCH])
    return Schedule([Phase(sym.product(grid), 2 * duration(domain), write)], prelude=prelude)
