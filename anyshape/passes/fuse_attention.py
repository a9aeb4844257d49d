"""Find attention by its meaning: a product, pointwise ops on the scores, a softmax, and a product with the values."""

from __future__ import annotations

import math
from typing import NamedTuple

from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction, Module, merged_nodes
from anyshape.compiler.rewrite import Rewriter, rewrite, rule
from anyshape.compiler.shape import Dims, Shape
from anyshape.ops import Attention, Broadcast, Cast, Dot, Elementwise, Pointwise, Reduce, Reshape, Transpose
from anyshape.ops.folding import uniform_value
from anyshape.ops.scalar import FLOATS
from anyshape.ops.views import view_chain
from anyshape.passes.shared.outline import unscaled_product, with_views
from anyshape.passes.simplify import RULES as SIMPLIFICATIONS

_WIDEST_HEAD = 256  # a row of the output stays in registers
_LONGEST_SCORE = 24  # instructions between the product and the softmax


def _keeps_matrices(x: Instruction) -> bool:
    return isinstance(x.op, Reshape) and x.inputs[0].dims[-2:] == x.dims[-2:]


def _beneath_casts(x: Instruction, build: Rewriter) -> Instruction:
    while (_keeps_matrices(x) or (isinstance(x.op, Cast) and {x.dtype, x.inputs[0].dtype} <= FLOATS)) and build.uses(
        x
    ) == 1:
        x = x.inputs[0]
    return x


def _is_row_reduction(x: Instruction, combiner: str, of: Instruction) -> bool:
    match x:
        case Instruction(Broadcast(), [Instruction(op, [source])]):
            return source is of and op == Reduce(combiner, (of.shape.rank - 1,))
    return False


class _Softmax(NamedTuple):
    """The last two are as in `Attention`."""

    scores: Instruction
    zero_nan_rows: bool
    zero_masked_rows: bool


def _hides_whole_row(condition: Instruction, row_max: Instruction) -> bool:
    match condition:
        case Instruction(Broadcast(), [Instruction(Pointwise("eq"), [x, lowest])]):
            return x is row_max.inputs[0] and uniform_value(lowest) == -math.inf
    return False


def _softmax(p: Instruction, build: Rewriter) -> _Softmax | None:
    """The softmax that `p` is, perhaps with zeros in place of its NaNs or of its fully masked rows."""
    guard: Instruction | None = None
    p, of_nans = _beneath_casts(p, build), False
    match p:
        case Instruction(Pointwise("where"), [guard, zero, x]):
            of_nans = guard.op == Pointwise("isnan") and guard.inputs[0] is x
            if uniform_value(zero) != 0 or build.uses(p) > 1 or build.uses(x) > 1 + of_nans:
                return None
            p = _beneath_casts(x.inputs[0], build) if isinstance(x.op, Cast) else x
    match p:
        case Instruction(Pointwise("div"), [Instruction(Pointwise("exp"), [shifted]) as weights, total]):
            match shifted:
                case Instruction(Pointwise("sub"), [scores, row_max]) if build.uses(p) <= 1 + of_nans:
                    if _is_row_reduction(total, "add", weights) and _is_row_reduction(row_max, "max", scores):
                        of_masked = guard is not None and _hides_whole_row(guard, row_max)
                        return _Softmax(scores, of_nans, of_masked) if not guard or of_nans or of_masked else None
    return None


def _path_from_product(scores: Instruction) -> list[Instruction] | None:
    """The product beneath the scores, then the instructions between, in an order in which they can run."""
    found: dict[Instruction, bool] = {}
    product: list[Instruction] = []

    def reaches(x: Instruction, depth: int) -> bool:
        if x not in found:
            if isinstance(x.op, Dot) and not product:
                product.append(x)
            between = depth < _LONGEST_SCORE and (isinstance(x.op, Elementwise) or _keeps_matrices(x))
            found[x] = x in product or (between and sum(reaches(y, depth + 1) for y in x.inputs) > 0)
        return found[x]

    return [x for x, on_path in found.items() if on_path] if reaches(scores, 0) else None


def _unscaled(x: Instruction, build: Rewriter, most: int = 3) -> tuple[Instruction, float]:
    """A matrix without the few constant factors that exporters put on it, and their product.

    The sums of a product of bytes keep their scale, without which they would not fit 16 bits.
    """
    base, views = view_chain(x)
    if most and base.op in (Pointwise("mul"), Pointwise("div")) and build.uses(base) == 1:
        divides = base.op == Pointwise("div")
        for value, factor in [base.inputs] if divides else [base.inputs, base.inputs[::-1]]:
            if 1e-6 < abs(number := uniform_value(factor) or 0) < 1e6 and not unscaled_product(value):
                inner, scale = _unscaled(with_views(build, value, views), build, most - 1)
                return inner, scale / number if divides else scale * number
    return x, 1.0


def _score_function(path: list[Instruction], scale: float) -> tuple[Module, list[Instruction]]:
    """The path as a function of one product, and the tensors that are its other arguments."""
    build, extras, dtype = Builder(), list[Instruction](), path[0].dtype
    value = build.parameter("score", Shape.dense(dtype, ()))
    new = {path[0]: value if scale == 1 else build(Pointwise("mul"), value, build.constant(scale, dtype))}
    for ins in path[1:]:
        if (
            ins.dtype == dtype
            and ins.op == Pointwise("div")
            and 1e-6 < abs(divisor := uniform_value(ins.inputs[1]) or 0) < 1e6
        ):
            new[ins] = build(Pointwise("mul"), new[ins.inputs[0]], build.constant(1 / divisor, ins.dtype))
            continue
        for x in ins.inputs:
            if x not in new and (number := uniform_value(x)) is not None:
                new[x] = build.constant(number, x.dtype)
            elif x not in new:
                new[x] = build.parameter(f"extra{len(extras)}", Shape.dense(x.dtype, ()))
                extras.append(x)
        operands = [new[x] for x in ins.inputs]
        new[ins] = operands[0] if isinstance(ins.op, Reshape) else build(ins.op, *operands)
    result = new[path[-1]]
    return build.finish([result if result.dtype == dtype else build(Cast(dtype), result)]), extras


@rule(Dot)
def attention(ins: Instruction, build: Rewriter) -> Instruction | None:
    p, v = ins.inputs
    if ins.dtype != DType.f32 or not (found := _softmax(p, build)) or not (path := _path_from_product(found.scores)):
        return None
    inside = {x: sum(x in user.inputs for user in path) for x in path[:-1]}
    if any(build.uses(x) > count for x, count in inside.items()) or build.uses(path[-1]) > 2:
        return None  # the scores are wanted elsewhere, so they must be stored anyway
    (q, q_scale), (k, k_scale) = (_unscaled(x, build) for x in path[0].inputs)
    if q.dtype != v.dtype or not all(isinstance(x.dims[-1], int) and 0 < x.dims[-1] <= _WIDEST_HEAD for x in (q, v)):
        return None
    score, extras = _score_function(path, q_scale * k_scale)
    build.nodes = merged_nodes([*path, view_chain(p)[0], ins])
    rank = k.shape.rank
    k = build(Transpose((*range(rank - 2), rank - 1, rank - 2)), k)
    batch: Dims = max((x.dims[:-2] for x in (q, v, *extras)), key=len)
    operands = [build(Reshape(batch + x.dims[-2:]), x) for x in (q, k, v, *extras)]
    return build(Reshape(ins.dims), build(Attention(score, found.zero_nan_rows, found.zero_masked_rows), *operands))


def fuse_attention(module: Module) -> Module:
    return rewrite(module, [*SIMPLIFICATIONS, attention])
