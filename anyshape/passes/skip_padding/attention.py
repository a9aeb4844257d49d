"""Attention over the packed tokens of a whole batch, as one long sequence in which each query sees only its own row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from anyshape.compiler.builder import Builder
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.shape import Shape
from anyshape.ops import Attention, Elementwise, Pointwise
from anyshape.ops.folding import uniform_value
from anyshape.ops.tracing import Tensor
from anyshape.ops.views import view_chain
from anyshape.passes.shared.masking import find_masking, range_by_values
from anyshape.passes.shared.outline import with_views
from anyshape.passes.skip_padding.axes import Digit, Tokens, repeated_axes
from anyshape.passes.skip_padding.packing import Packing, laid_over

_MOST_OPS = 16  # that a score may take over from its masks


def _is_matrix(x: Instruction) -> bool:
    return repeated_axes(x).isdisjoint({x.shape.rank - 2, x.shape.rank - 1})


def _formulas(build: Builder, extras: Sequence[Instruction]) -> dict[Instruction, list[Instruction]] | None:
    """The operands of each matrix among the extras, down to values for each query or each key.

    None if some matrix has no such formula: packed, it would be as large as the square of all the tokens.
    """
    found: dict[Instruction, list[Instruction]] = {}

    def visit(x: Instruction) -> bool:
        base, views = view_chain(x)
        if x in found or not _is_matrix(x):
            return True
        if not isinstance(base.op, Elementwise) or (isinstance(base.op, Pointwise) and base.op.scalar.is_costly):
            return False
        found[x] = [with_views(build, y, views) for y in base.inputs]
        return len(found) <= _MOST_OPS and all(map(visit, found[x]))

    return found if all(map(visit, extras)) else None


def _key_range(packing: Packing, bias: Tensor, hidden_from: float, keys: Tokens) -> list[Tensor]:
    """The range that the masks leave, counted in packed tokens. So it is solid even across a hole."""
    slots = laid_over(packing.slots, bias.dims, keys)
    bias = laid_over(packing.live, bias.dims, keys).where(bias, -math.inf)
    return [Tensor(bias.tracer, x) for x in range_by_values(bias.tracer.build, bias.ins, hidden_from, slots.ins)]


def packed_attention(
    op: Attention, qkv: Sequence[Tensor], extras: Sequence[Instruction], queries: Tokens, packing: Packing
) -> Tensor | None:
    """`qkv` are packed, and the extras are not. None if the score reads a stored matrix, such as a relative bias."""
    tracer, dims = packing.live.tracer, extras[0].dims
    formulas, masking = _formulas(tracer.build, extras), find_masking(tracer.build, op.score, extras)
    if formulas is None or masking is None:
        return None
    last = len(dims) - 1
    keys = Tokens(queries.batch, frozenset([Digit(last, dims[last])]))
    bias = Tensor(tracer, masking.bias)
    bias = bias.broadcast([dims[axis] if axis in keys.axes else dim for axis, dim in enumerate(bias.dims)])
    packed_dims = (*qkv[0].dims[:-1], packing.count)
    score, operands = Builder(), dict[Instruction, Instruction]()
    product = score.parameter("score", op.score.parameters[0].shape)

    def widened(x: Tensor, side: Tokens) -> Tensor:
        """A value for each query or for each key, with the dims of the packed scores."""
        return packing.gathered(x, side).broadcast(packed_dims)

    def parameter(x: Tensor) -> Instruction:
        if x.ins not in operands:
            operands[x.ins] = score.parameter(f"extra{len(operands)}", Shape.dense(x.dtype, ()))
        return operands[x.ins]

    def value(x: Instruction) -> Instruction:
        if (number := uniform_value(x)) is not None:
            return score.constant(number, x.dtype)
        if x in formulas:
            return score(view_chain(x)[0].op, *map(value, formulas[x]))
        return parameter(widened(Tensor(tracer, x), queries if last in repeated_axes(x) else keys))

    arguments, rows = [product, *map(value, extras)], packing.narrow_rows
    own, other = (rows.reshape(shape).broadcast(packed_dims) for shape in ((packing.count, 1), (1, packing.count)))
    same_row = score(Pointwise("eq"), parameter(own), parameter(other))

    def applied(function: Module) -> Instruction:
        return score.inline(function, arguments)[0]

    masked = score(Pointwise("where"), same_row, applied(op.score), score.constant(-math.inf, product.dtype))
    op = replace(op, score=score.finish([masked]), unmasked=score.finish([applied(masking.unmasked)]))
    key_range = [widened(x.broadcast(dims), queries) for x in _key_range(packing, bias, masking.hidden_from, keys)]
    return tracer(op, *qkv, *(Tensor(tracer, x) for x in operands), *key_range)
