"""Give attention the range of keys that its mask leaves each query, so that a kernel can skip the rest.

The range is a reduction over the mask's own values, so it serves a causal, windowed or padding mask however it is
spelled or supplied. It is the same for every head and every layer, so a model works it out once. A mask that is made
of positions alone needs no reduction, since its bounds can be read off.
"""

from __future__ import annotations

from dataclasses import replace

from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.rewrite import Rewriter, rewrite, rule
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim
from anyshape.ops import Attention, Broadcast, Cast, Iota, Reshape, Sizes
from anyshape.ops.views import replaced
from anyshape.passes.rules.algebra import splat
from anyshape.passes.shared.mask_bounds import Line, key_bounds
from anyshape.passes.shared.masking import apply, find_masking, range_by_values
from anyshape.passes.simplify import RULES as SIMPLIFICATIONS

_FEW_KEYS = 128  # up to which there is no tile to skip


def _filled(build: Builder, size: Dim, dims: Dims) -> Instruction:
    return build(Broadcast(dims), build(Sizes((size,), (1,) * len(dims))))


def _positions(build: Builder, dims: Dims, axis: int) -> Instruction:
    along = replaced((1,) * len(dims), axis, dims[axis])
    return build(Broadcast(dims), build(Reshape(along), build(Iota(dims[axis]))))


def _range_by_bounds(build: Builder, dims: Dims, lower: list[Line], upper: list[Line]) -> list[Instruction]:
    rows, keys = (*(1,) * (len(dims) - 2), dims[-2], 1), dims[-1]
    queries = _positions(build, rows, len(rows) - 2)

    def bound(combiner: str, lines: list[Line], start: Dim) -> Instruction:
        found = _filled(build, start, rows)
        for slope, intercept in lines:
            line = apply(build, "mul", queries, _filled(build, slope, rows))
            found = apply(build, combiner, found, apply(build, "add", line, _filled(build, intercept, rows)))
        return build(Cast(DType.i32), apply(build, "min", apply(build, "max", found, 0), _filled(build, keys, rows)))

    return [bound("max", lower, 0), bound("min", upper, keys), splat(build, True, DType.bool, rows)]


def _key_range(build: Builder, bias: Instruction, hidden_from: float) -> list[Instruction]:
    """`first`, `stop` and `solid`, for each row of the bias."""
    if bounds := key_bounds(bias, hidden_from):
        return _range_by_bounds(build, bias.dims, *bounds)
    return range_by_values(build, bias, hidden_from, _positions(build, bias.dims, bias.shape.rank - 1))


@rule(Attention)
def add_key_range(ins: Instruction, build: Rewriter) -> Instruction | None:
    op = ins.op
    assert isinstance(op, Attention)
    if op.unmasked or len(ins.inputs) == 3 or sym.upper(ins.inputs[1].dims[-2]) <= _FEW_KEYS:
        return None
    if not (masking := find_masking(build, op.score, ins.inputs[3:])):
        return None
    key_range = [build(Broadcast(ins.inputs[3].dims), x) for x in _key_range(build, masking.bias, masking.hidden_from)]
    return build(replace(op, unmasked=masking.unmasked), *ins.inputs, *key_range)


def bound_keys(module: Module) -> Module:
    if not any(isinstance(ins.op, Attention) and len(ins.inputs) > 3 for ins in module.instructions):
        return module
    return rewrite(module, [*SIMPLIFICATIONS, add_key_range])
