"""Rules about values. Each keeps NaNs, infinities and the sign of zero."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction
from anyshape.compiler.rewrite import Rewriter, rule
from anyshape.compiler.shape import Dims
from anyshape.ops import Broadcast, Cast, Elementwise, Gather, Iota, Pointwise, Reduce, Reshape, Slice
from anyshape.ops.folding import uniform_value
from anyshape.ops.views import view_chain

_RIGHT_IDENTITY = {"mul": 1, "div": 1, "pow": 1, "sub": 0, "add": 0, "or": 0, "xor": 0, "shl": 0, "shr": 0}
_COMMUTATIVE = ("add", "mul", "and", "or", "xor")


def splat(build: Builder, number: float, dtype: DType, dims: Dims) -> Instruction:
    return build(Broadcast(dims), build.constant(np.full((1,) * len(dims), number), dtype))


@rule(Pointwise)
def drop_neutral_operand(ins: Instruction, build: Rewriter) -> Instruction | None:
    """`x * 1`, `x and true` and their like are `x`."""
    assert isinstance(ins.op, Pointwise)
    name = ins.op.name
    if name == "where":
        condition, a, b = ins.inputs
        chosen = uniform_value(condition)
        return a if chosen or a is b else None if chosen is None else b
    neutral = 1 if (name, ins.dtype) == ("and", DType.bool) else _RIGHT_IDENTITY.get(name)
    if neutral is None:
        return None
    for x, other in [ins.inputs, ins.inputs[::-1]][: 1 + (name in _COMMUTATIVE)]:
        if (number := uniform_value(other)) == neutral:
            negative = math.copysign(1, number) < 0
            if not ins.dtype.is_float or neutral == 1 or negative == (name == "add"):
                return x
    return None


@rule(Pointwise)
def compare_positions(ins: Instruction, build: Rewriter) -> Instruction | None:
    """No position is negative."""
    match ins:
        case Instruction(Pointwise("le"), [zero, x]) if uniform_value(zero) == 0:
            if isinstance(view_chain(x)[0].op, Iota):
                return splat(build, True, DType.bool, ins.dims)
    return None


@rule(Pointwise)
def multiply_by_reciprocal(ins: Instruction, build: Rewriter) -> Instruction | None:
    """Divide by multiplying where that is exact, or where `erf` smooths the last bit away, as in GELU."""
    smooth = ins.op == Pointwise("erf") and build.uses(ins.inputs[0]) == 1
    match ins.inputs[0] if smooth else ins:
        case Instruction(Pointwise("div"), [x, divisor]) if x.dtype in (DType.f32, DType.f64):
            number = uniform_value(divisor) or 0
            if 2**-60 < abs(number) < 2**60 and (smooth or abs(math.frexp(number)[0]) == 0.5):
                product = build(Pointwise("mul"), x, splat(build, 1 / number, x.dtype, x.dims))
                return build(ins.op, product) if smooth else product
    return None


def _holds_exactly(wide: DType, narrow: DType) -> bool:
    if narrow == DType.bool or (wide.is_float and narrow.is_float):
        return narrow == DType.bool or wide.size > narrow.size
    return wide.is_integer and narrow.is_integer and wide.lowest <= narrow.lowest and narrow.highest <= wide.highest


@rule(Cast)
def drop_cast(ins: Instruction, build: Rewriter) -> Instruction | None:
    """A cast to the same type does nothing, and one that loses nothing need not come before another."""
    (x,) = ins.inputs
    if x.dtype == ins.dtype:
        return x
    if isinstance(x.op, Cast) and _holds_exactly(x.dtype, x.inputs[0].dtype):
        return build(ins.op, *x.inputs)
    return None


def _unrepeated(build: Builder, operands: Sequence[Instruction]) -> list[Instruction] | None:
    """Operands of equal dims without the axes along which all of them repeat."""
    if not all(isinstance(x.op, Broadcast) for x in operands):
        return None
    sources = [x.inputs[0] for x in operands]
    dims = tuple(1 if all(x.dims[axis] == 1 for x in sources) else dim for axis, dim in enumerate(operands[0].dims))
    return None if dims == operands[0].dims else [build(Broadcast(dims), x) for x in sources]


@rule(Elementwise)
def compute_before_broadcast(ins: Instruction, build: Rewriter) -> Instruction | None:
    """Compute each distinct element once."""
    may_fail = ins.dtype.is_integer and ins.op in (Pointwise("div"), Pointwise("rem"))  # but not on an empty tensor
    if not may_fail and (operands := _unrepeated(build, ins.inputs)):
        return build(Broadcast(ins.dims), build(ins.op, *operands))
    return None


@rule(Gather)
def gather_at_constant(ins: Instruction, build: Rewriter) -> Instruction | None:
    """One known index that is surely in range is a slice."""
    match ins:
        case Instruction(Gather(axis), [x, index]) if index.shape.elements == 1:
            if (number := uniform_value(index)) is not None:
                start = int(number) + x.dims[axis] * (number < 0)
                if sym.provably_within(start, x.dims[axis]):
                    return build(Reshape(ins.dims), build(Slice.along(x.dims, axis, start, 1), x))
    return None


@rule(Reduce)
def drop_unit_axes(ins: Instruction, build: Rewriter) -> Instruction | None:
    """There is nothing to combine along an axis of size 1."""
    assert isinstance(ins.op, Reduce)
    (x,) = ins.inputs
    axes = tuple(axis for axis in ins.op.axes if x.dims[axis] != 1)
    return x if not axes else build(Reduce(ins.op.combiner, axes), x) if axes != ins.op.axes else None


RULES = [
    drop_neutral_operand,
    compare_positions,
    drop_cast,
    compute_before_broadcast,
    multiply_by_reciprocal,
    gather_at_constant,
    drop_unit_axes,
]
