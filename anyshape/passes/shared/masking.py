"""The masks in an attention's score function, and the range of keys that they leave.

A mask is seen through its bias: what it makes of a score of zero. A key is hidden where that is very low. A row with
no key of bias zero, such as a fully masked one, gets no range, since hidden ones may then have weight.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.shape import Dims
from anyshape.ops import Broadcast, Cast, Pointwise, Reduce
from anyshape.ops.folding import uniform_value
from anyshape.passes.rules.algebra import splat

# Exporters hide keys with -10000 or less. That leaves no weight in fp32 while a row's own scores lie within 8,800.
HIDDEN = -9000.0


def _source(x: Instruction) -> Instruction:
    return x.inputs[0] if isinstance(x.op, Broadcast) else x


def _is_bias(x: Instruction) -> bool:
    """Whether it differs between heads, other than by choosing among values that do not."""
    source = _source(x)
    if source.op == Pointwise("where"):
        return any(map(_is_bias, source.inputs[1:]))
    return source.dtype != DType.bool and source.dims[-3:-2] not in ((), (1,))


def _may_be_mask(x: Instruction) -> bool:
    return _source(x).dims[-1] != 1 and not _is_bias(x)


@dataclass(frozen=True)
class _Step:
    """One of the last instructions of a score function, through whose operand `carried` the score passes."""

    ins: Instruction
    carried: int
    masks: bool


def _last_steps(score: Module, extras: dict[Instruction, Instruction]) -> list[_Step]:
    """From the output back, the run of instructions that apply masks or that keep a low score low."""

    def is_fixed(x: Instruction) -> bool:
        return x in extras or uniform_value(x) is not None

    steps, ins = list[_Step](), score.outputs[0]
    while len(carried := [at for at, x in enumerate(ins.inputs) if not is_fixed(x)]) == 1:
        others = [x for x in ins.inputs if is_fixed(x)]
        number = uniform_value(others[-1]) if others else None
        masks = bool(others) and others[0] in extras and _may_be_mask(extras[others[0]])
        match ins.op:
            case Pointwise("add") if others[0] in extras:
                pass
            case Pointwise("where") if masks and carried != [0] and number is not None and number <= HIDDEN:
                pass
            case Pointwise("max") if number is not None and number <= HIDDEN:
                pass
            case Pointwise("mul") if number is not None and 0 < number < math.inf:
                pass
            case Cast(dtype) if dtype.is_float and not dtype.is_fp8 and ins.inputs[0].dtype.is_float:
                pass
            case _:
                break
        steps.append(_Step(ins, carried[0], masks))
        ins = ins.inputs[carried[0]]
    return steps


def _without_masks(score: Module, steps: list[_Step]) -> Module:
    build, skipped = Builder(), {step.ins: step.carried for step in steps if step.masks}
    build.parameters = list(score.parameters)
    new = {x: x for x in score.parameters}
    for ins in score.instructions:
        inputs = [new[x] for x in ins.inputs]
        new[ins] = inputs[skipped[ins]] if ins in skipped else build.copy(ins, inputs)
    return build.finish([new[score.outputs[0]]])


def _bias(build: Builder, steps: list[_Step], extras: dict[Instruction, Instruction], dims: Dims) -> Instruction:
    """What the steps make of a score of zero, in fp32."""

    def operand(x: Instruction) -> Instruction:
        if x not in extras:
            return splat(build, uniform_value(x) or 0, DType.f32, dims)
        wide = build(Broadcast(dims), _source(extras[x]))
        return wide if x.dtype == DType.bool else build(Cast(DType.f32), wide)

    first_mask = max(at for at, step in enumerate(steps) if step.masks)
    bias = splat(build, -0.0, DType.f32, dims)
    for step in steps[first_mask::-1]:
        if step.masks or step.ins.op in (Pointwise("max"), Pointwise("mul")):
            bias = build(
                step.ins.op, *(bias if at == step.carried else operand(x) for at, x in enumerate(step.ins.inputs))
            )
    return bias


def apply(build: Builder, name: str, *operands: Instruction | float) -> Instruction:
    """A number takes the type of the last instruction among the operands."""
    like = [x for x in operands if isinstance(x, Instruction)][-1]
    values = (x if isinstance(x, Instruction) else splat(build, x, like.dtype, like.dims) for x in operands)
    return build(Pointwise(name), *values)


def range_by_values(build: Builder, bias: Instruction, hidden_from: float, key: Instruction) -> list[Instruction]:
    """`first`, `stop` and `solid` for each row of the bias, in terms of `key`, which numbers its columns."""
    last, hidden = bias.shape.rank - 1, apply(build, "le", bias, hidden_from)

    def extreme(combiner: str, nothing: int) -> Instruction:
        return build(Reduce(combiner, (last,)), build(Cast(DType.i32), apply(build, "where", hidden, nothing, key)))

    first, final = extreme("min", int(DType.i32.highest)), extreme("max", -1)
    plain = build(Reduce("add", (last,)), build(Cast(DType.i32), apply(build, "eq", bias, 0)))
    stop = apply(build, "where", apply(build, "lt", 0, plain), apply(build, "add", final, 1), 0)
    return [first, stop, apply(build, "eq", plain, apply(build, "sub", stop, first))]


@dataclass(frozen=True)
class Masking:
    """A score function, taken apart."""

    unmasked: Module
    bias: Instruction  # of size 1 along the axes where no mask varies
    hidden_from: float  # a key with this bias or less has no weight


def find_masking(build: Builder, score: Module, operands: Sequence[Instruction]) -> Masking | None:
    """`operands` are the attention's extras. None if no mask is among them."""
    extras = dict(zip(score.parameters[1:], operands))
    steps = _last_steps(score, extras)
    masks = [_source(extras[x]) for step in steps if step.masks for x in step.ins.inputs if x in extras]
    if not masks:
        return None
    unmasked = _without_masks(score, steps)
    dims = tuple(1 if all(x.dims[axis] == 1 for x in masks) else dim for axis, dim in enumerate(operands[0].dims))
    biased = any(map(unmasked.uses, extras))  # another term may sink every key that the masks leave
    return Masking(unmasked, _bias(build, steps, extras, dims), -math.inf if biased else HIDDEN)
