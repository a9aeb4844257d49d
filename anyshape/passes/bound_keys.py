"""Give attention the range of keys that its mask leaves each query, so that a kernel can skip the rest.

The range is a reduction over the mask's own values, so it serves a causal, windowed or padding mask however it is
spelled or supplied. It is the same for every head and every layer, so a model works it out once. A mask that is made
of positions alone needs no reduction, since its bounds can be read off.

A mask is seen through its bias: what it makes of a score of zero. A key is hidden where that is very low. A row with
no key of bias zero, such as a fully masked one, gets no range, since hidden ones may then have weight.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.rewrite import Rewriter, rewrite, rule
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim
from anyshape.ops import Attention, Broadcast, Cast, Iota, Pointwise, Reduce, Reshape, Sizes
from anyshape.ops.folding import uniform_value
from anyshape.ops.views import replaced
from anyshape.passes.rules.algebra import splat
from anyshape.passes.shared.mask_bounds import Line, key_bounds
from anyshape.passes.simplify import RULES as SIMPLIFICATIONS

_FEW_KEYS = 128  # up to which there is no tile to skip
# Exporters hide keys with -10000 or less. That leaves no weight in fp32 while a row's own scores lie within 8,800.
_HIDDEN = -9000.0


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
            case Pointwise("where") if masks and carried != [0] and number is not None and number <= _HIDDEN:
                pass
            case Pointwise("max") if number is not None and number <= _HIDDEN:
                pass
            case Pointwise("mul") if number is not None and 0 < number < math.inf:
                pass
            case Cast(dtype) if dtype.is_float and ins.inputs[0].dtype.is_float:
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


def _apply(build: Builder, name: str, *operands: Instruction | float) -> Instruction:
    """A number takes the type of the last instruction among the operands."""
    like = [x for x in operands if isinstance(x, Instruction)][-1]
    values = (x if isinstance(x, Instruction) else splat(build, x, like.dtype, like.dims) for x in operands)
    return build(Pointwise(name), *values)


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
            line = _apply(build, "mul", queries, _filled(build, slope, rows))
            found = _apply(build, combiner, found, _apply(build, "add", line, _filled(build, intercept, rows)))
        return build(Cast(DType.i32), _apply(build, "min", _apply(build, "max", found, 0), _filled(build, keys, rows)))

    return [bound("max", lower, 0), bound("min", upper, keys), splat(build, True, DType.bool, rows)]


def _range_by_values(build: Builder, bias: Instruction, hidden_from: float) -> list[Instruction]:
    last, hidden = bias.shape.rank - 1, _apply(build, "le", bias, hidden_from)
    key = _positions(build, bias.dims, last)

    def extreme(combiner: str, nothing: int) -> Instruction:
        return build(Reduce(combiner, (last,)), build(Cast(DType.i32), _apply(build, "where", hidden, nothing, key)))

    first, final = extreme("min", int(DType.i32.highest)), extreme("max", -1)
    plain = build(Reduce("add", (last,)), build(Cast(DType.i32), _apply(build, "eq", bias, 0)))
    stop = _apply(build, "where", _apply(build, "lt", 0, plain), _apply(build, "add", final, 1), 0)
    return [first, stop, _apply(build, "eq", plain, _apply(build, "sub", stop, first))]


def _key_range(build: Builder, bias: Instruction, hidden_from: float) -> list[Instruction]:
    """`first`, `stop` and `solid`, for each row of the bias."""
    bounds = key_bounds(bias, hidden_from)
    return _range_by_bounds(build, bias.dims, *bounds) if bounds else _range_by_values(build, bias, hidden_from)


@rule(Attention)
def add_key_range(ins: Instruction, build: Rewriter) -> Instruction | None:
    op = ins.op
    assert isinstance(op, Attention)
    if op.unmasked or len(ins.inputs) == 3 or sym.upper(ins.inputs[1].dims[-2]) <= _FEW_KEYS:
        return None
    extras = dict(zip(op.score.parameters[1:], ins.inputs[3:]))
    steps = _last_steps(op.score, extras)
    masks = [_source(extras[x]) for step in steps if step.masks for x in step.ins.inputs if x in extras]
    if not masks:
        return None
    full, unmasked = ins.inputs[3].dims, _without_masks(op.score, steps)
    dims = tuple(1 if all(x.dims[axis] == 1 for x in masks) else dim for axis, dim in enumerate(full))
    biased = any(map(unmasked.uses, extras))  # another term may sink every key that the masks leave
    key_range = _key_range(build, _bias(build, steps, extras, dims), -math.inf if biased else _HIDDEN)
    return build(replace(op, unmasked=unmasked), *ins.inputs, *(build(Broadcast(full), x) for x in key_range))


def bound_keys(module: Module) -> Module:
    if not any(isinstance(ins.op, Attention) and len(ins.inputs) > 3 for ins in module.instructions):
        return module
    return rewrite(module, [*SIMPLIFICATIONS, add_key_range])
