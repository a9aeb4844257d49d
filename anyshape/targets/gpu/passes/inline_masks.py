"""Attention computes a mask for itself where that is made of positions and of values for each key or each query.

A causal mask is then a comparison, and a padding mask one load for each key. Stored whole, either takes a scattered
load for each score, which costs a GPU more than the score's share of both products.
"""

from __future__ import annotations

from anyshape.compiler.builder import Builder
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.rewrite import transform
from anyshape.compiler.shape import Shape
from anyshape.ops import Attention, Cast, Pointwise
from anyshape.ops.folding import uniform_value
from anyshape.ops.views import view_chain
from anyshape.passes.shared.outline import is_free, with_views

_CHEAP = ("where", "and", "or", "xor", "not", "eq", "lt", "le", "add", "sub", "mul", "neg", "abs", "min", "max")
_MOST_OPS = 16


def _is_cheap(ins: Instruction) -> bool:
    return isinstance(ins.op, Cast) or (isinstance(ins.op, Pointwise) and ins.op.name in _CHEAP)


def _varies_both_ways(x: Instruction) -> bool:
    return all(dim != 1 and stride != 0 for dim, stride in zip(x.dims[-2:], x.shape.strides[-2:]))


def _is_shared(x: Instruction) -> bool:
    return any(dim != 1 and stride == 0 for dim, stride in zip(x.dims[:-2], x.shape.strides))


def _is_positional(x: Instruction, depth: int = 4) -> bool:
    base = view_chain(x)[0]
    return is_free(base) or (depth > 0 and _is_cheap(base) and all(_is_positional(y, depth - 1) for y in base.inputs))


def _parts(build: Builder, mask: Instruction) -> dict[Instruction, list[Instruction]] | None:
    """The values to compute, with their operands, all of the scores' dims.

    None if a stored matrix would remain, unless the batch shares it where the whole would be as large as the scores.
    """
    found: dict[Instruction, list[Instruction]] = {}

    def visit(x: Instruction) -> bool:
        base, views = view_chain(x)
        if _varies_both_ways(x) and _is_shared(x) and not _is_shared(mask) and not _is_positional(x):
            return True
        if x in found or not (_is_cheap(base) and (_varies_both_ways(x) or _is_positional(x))):
            return x in found or is_free(base) or not _varies_both_ways(x)
        found[x] = [with_views(build, y, views) for y in base.inputs]
        return len(found) <= _MOST_OPS and all(map(visit, found[x]))

    return found if _varies_both_ways(mask) and visit(mask) else None


def _inlined(op: Attention, inputs: list[Instruction], build: Builder) -> Instruction | None:
    given, key_range = op.split(inputs[3:])
    parts = {x: operands for mask in given for x, operands in (_parts(build, mask) or {}).items()}
    if not parts:
        return None
    score, extras = Builder(), dict[Instruction, Instruction]()
    product = score.parameter("score", op.score.parameters[0].shape)

    def value(x: Instruction) -> Instruction:
        if (number := uniform_value(x)) is not None:
            return score.constant(number, x.dtype)
        if x in parts:
            return score(view_chain(x)[0].op, *map(value, parts[x]))
        if x not in extras:
            extras[x] = score.parameter(f"extra{len(extras)}", Shape.dense(x.dtype, ()))
        return extras[x]

    arguments = [product, *map(value, given)]
    op = op.mapped(Module, lambda function: score.finish(score.inline(function, arguments)))
    return build(op, *inputs[:3], *extras, *key_range)


def inline_masks(module: Module) -> Module:
    return transform(
        module, lambda ins, xs, build: _inlined(ins.op, xs, build) if isinstance(ins.op, Attention) else None
    )
