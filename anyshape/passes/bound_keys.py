"""Give attention the range of keys that its mask leaves each query, so that a kernel can skip the rest.

The range is a reduction over the mask's own values, so it serves a causal, windowed or padding mask however it is
spelled or supplied. It is the same for every head and every layer, so a model works it out once. A mask that is made
of positions alone needs no reduction, since its bounds can be read off. With padding, one row of keys is reduced.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache, reduce

from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.rewrite import Rewriter, rewrite, rule
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim
from anyshape.ops import Attention, Broadcast
from anyshape.ops.tracing import Tensor, Tracer
from anyshape.passes.shared.mask_bounds import KeyBounds, KeyMask, Line, key_bounds
from anyshape.passes.shared.masking import find_masking, range_by_values
from anyshape.passes.shared.outline import Body
from anyshape.passes.simplify import RULES as SIMPLIFICATIONS

_FEW_KEYS = 128  # up to which there is no tile to skip


_Range = tuple[Tensor, Tensor, Tensor]  # `first`, `stop` and `solid`


def _range_by_values(bias: Tensor, hidden_from: float) -> _Range:
    tracer = bias.tracer
    keys = tracer.iota(bias.dims[-1]).broadcast(bias.dims)
    first, stop, solid = (Tensor(tracer, x) for x in range_by_values(tracer.build, bias.ins, hidden_from, keys.ins))
    return first, stop, solid


def _range_by_bounds(tracer: Tracer, dims: Dims, bounds: KeyBounds) -> _Range:
    queries, keys = tracer.iota(dims[-2], len(dims) - 2, len(dims)), dims[-1]

    def bound(combiner: str, lines: list[Line], start: Dim) -> Tensor:
        found = tracer.full((1,) * len(dims), start, DType.i64)
        for slope, intercept in lines:
            found = found.apply(combiner, queries * slope + intercept if slope != 0 else intercept)
        return found.apply("max", 0).apply("min", keys).cast(DType.i32)

    solid = tracer.full((1,) * len(dims), True, DType.bool)
    return bound("max", bounds.lower, 0), bound("min", bounds.upper, keys), solid


def _range_of_key_masks(tracer: Tracer, masks: list[KeyMask], keys: Dim, hidden_from: float) -> _Range:
    """It is empty if some key is only dimmed or lifted, since that may outweigh what the bounds do."""
    given = [(Tensor(tracer, mask.values).reshape(mask.dims), mask.live) for mask in masks]
    live = reduce(Tensor.__and__, (x.apply("eq", 0) if x.dtype.is_float else x if live else ~x for x, live in given))
    live = live.broadcast((*live.dims[:-1], keys))
    for x in (x.widen().broadcast(live.dims) for x, _ in given if x.dtype.is_float):
        live &= (x.apply("eq", 0) | (x <= hidden_from)).cast(DType.i32).reduce("min", [-1]) > 0
    return _range_by_values(live.where(tracer.constant(0, DType.f32), -math.inf), hidden_from)


def _intersection(build: Builder, dims: Dims, bounds: KeyBounds, live: _Range) -> list[Instruction]:
    """Of the bounds with the range of the live keys. It is made a group here, since fusion would find three."""
    body, rows = Body(), (*dims[:-1], 1)
    tracer = Tracer.on(body)
    first_live, stop_live, solid = (Tensor(tracer, body.operand(x.ins)).broadcast(rows) for x in live)
    first, stop, _ = _range_by_bounds(tracer, dims, bounds)
    first, stop = first.apply("max", first_live), stop.apply("min", stop_live)
    solid &= first < stop
    if bounds.is_absolute:  # to a row that sees nothing, one hidden key is as good as all
        first = first.apply("min", dims[-1] - 1)
        stop = stop.apply("max", first + 1)
    return body.close(build, "pointwise", [first.ins, stop.ins, solid.ins])


def _key_range(build: Builder, bias: Instruction, hidden_from: float, bounds: KeyBounds | None) -> list[Instruction]:
    """A row's hidden keys have no weight if their bias is minus infinity, or if some key of the row has none.

    Between two bounds, that key may fall into a hole of the padding, which only the whole mask shows.
    """
    tracer, (queries, keys) = Tracer.on(build), bias.dims[-2:]
    if not bounds or (bounds.key_masks and (queries == 1 or (bounds.lower and not bounds.is_absolute))):
        return [x.ins for x in _range_by_values(Tensor(tracer, bias), hidden_from)]
    if not bounds.key_masks:
        return [x.ins for x in _range_by_bounds(tracer, bias.dims, bounds)]
    return _intersection(build, bias.dims, bounds, _range_of_key_masks(tracer, bounds.key_masks, keys, hidden_from))


def bound_keys(module: Module) -> Module:
    if not any(isinstance(ins.op, Attention) and len(ins.inputs) > 3 for ins in module.instructions):
        return module
    bounds_of, key_range_of = cache(key_bounds), cache(_key_range)  # the rewriter does not merge equal groups

    @rule(Attention)
    def add_key_range(ins: Instruction, build: Rewriter) -> Instruction | None:
        op = ins.op
        assert isinstance(op, Attention)
        if op.unmasked or len(ins.inputs) == 3 or sym.upper(ins.inputs[1].dims[-2]) <= _FEW_KEYS:
            return None
        if not (masking := find_masking(build, op.score, ins.inputs[3:])):
            return None
        bounds = bounds_of(masking.bias, masking.hidden_from)
        key_range = key_range_of(build, masking.bias, masking.hidden_from, bounds)
        key_range = [build(Broadcast(ins.inputs[3].dims), x) for x in key_range]
        window = bounds.window if bounds else None
        return build(replace(op, unmasked=masking.unmasked, window=window), *ins.inputs, *key_range)

    return rewrite(module, [*SIMPLIFICATIONS, add_key_range])
