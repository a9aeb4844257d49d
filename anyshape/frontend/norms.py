"""Recognising a norm that a 16-bit model spells out, to compute it in fp32: in fp16, 256² is already infinite."""

from __future__ import annotations

from functools import cache

from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction
from anyshape.ops import Cast, Pointwise, Reduce, View
from anyshape.ops.tracing import Tensor, Tracer

_LONGEST = 24  # instructions from a sum to the op that scales by it


def widened_norm(name: str, a: Tensor, b: Tensor) -> Tensor | None:
    """`a * b` or `a / b` with no rounding on the way, if one of them is a root of a 16-bit sum of squares."""
    if not (a.dtype.is_half and a.dtype == b.dtype and (_is_spread(b.ins) or _is_spread(a.ins))):
        return None
    wide = _Widening(a.tracer)
    x, y = (Tensor(a.tracer, wide.statistic(t.ins) if _is_spread(t.ins) else wide.summand(t.ins)) for t in (a, b))
    return x.apply(name, y).cast(a.dtype)


def _statistics(ins: Instruction) -> list[Instruction]:
    """The instructions by which a value follows from sums, with one element for each sum. Empty if it does not."""
    seen: dict[Instruction, bool] = {}

    def follows(x: Instruction, reach: int) -> bool:
        if x not in seen:
            passes = isinstance(x.op, View | Cast | Pointwise) and x.dtype.is_float and reach > 0
            seen[x] = _is_sum(x) or (passes and any([follows(y, reach - 1) for y in x.inputs]))  # noqa: C419 - all are visited
        return seen[x]

    follows(ins, _LONGEST)
    found = [x for x, is_found in seen.items() if is_found]
    return found if len({x.shape.elements for x in found if not isinstance(x.op, View)}) == 1 else []


def _is_sum(ins: Instruction) -> bool:
    return isinstance(ins.op, Reduce) and ins.op.combiner == "add" and ins.dtype.is_float


def _uncast(ins: Instruction) -> list[Instruction]:
    """A value, and those that it is made of by reshaping and by casts between floats."""
    passes = isinstance(ins.op, Cast | View) and ins.inputs[0].dtype.is_float
    return [ins, *_uncast(ins.inputs[0])] if passes else [ins]


def _is_square(ins: Instruction) -> bool:
    return ins.op == Pointwise("mul") and ins.inputs[0] is ins.inputs[1]


def _is_spread(ins: Instruction) -> bool:
    """Whether it is a standard deviation, an RMS or the inverse of one, whose squares were rounded to 16 bits."""
    steps = _statistics(ins)
    summands = [_uncast(x.inputs[0]) for x in steps if _is_sum(x)]
    rounded = any(_is_square(forms[-1]) and any(x.dtype.is_half for x in forms) for forms in summands)
    return rounded and any(x.op in (Pointwise("sqrt"), Pointwise("pow")) for x in steps)


class _Widening:
    """Makes values again in fp32, from the norm's own input on."""

    def __init__(self, tracer: Tracer) -> None:
        self._build = tracer.build
        self.statistic = cache(self._statistic)

    def _cast(self, ins: Instruction) -> Instruction:
        return ins if ins.dtype == DType.f32 else self._build(Cast(DType.f32), ins)

    def _again(self, ins: Instruction, inputs: list[Instruction]) -> Instruction:
        return inputs[0] if isinstance(ins.op, Cast) else self._build.copy(ins, inputs)

    def _statistic(self, ins: Instruction) -> Instruction:
        if _is_sum(ins):
            return self._again(ins, [self.summand(ins.inputs[0])])
        if not _statistics(ins):
            return self._cast(ins) if ins.dtype.is_float else ins
        return self._again(ins, list(map(self.statistic, ins.inputs)))

    def summand(self, ins: Instruction) -> Instruction:
        """The input, its distance from its mean, or the square of either."""
        *forms, base = _uncast(ins)
        if _is_square(base):
            wide = self._again(base, [self.summand(base.inputs[0])] * 2)
        elif base.op == Pointwise("sub") and _statistics(base.inputs[1]):
            wide = self._again(base, [self._cast(base.inputs[0]), self.statistic(base.inputs[1])])
        else:
            return self._cast(ins)
        for form in reversed(forms):
            wide = self._again(form, [wide])
        return wide
