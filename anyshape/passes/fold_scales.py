"""Requantise with one factor for each term, and no division.

Between products of bytes, a QDQ graph scales some codes or sums, adds them up, divides by the next scale and rounds.
Folding those constants together is what makes an epilogue cheap. A value within a rounding error of a tie may then land
on the neighbouring code, as it does in other runtimes, so a module with no product of bytes is left alone.
"""

from __future__ import annotations

from dataclasses import dataclass

from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Constant, Instruction, Module
from anyshape.compiler.rewrite import Rewriter, rewrite, rule
from anyshape.ops import Cast, Conv, Dot, Pointwise
from anyshape.ops.decompositions.elements import clamp
from anyshape.ops.folding import uniform_value
from anyshape.ops.tracing import Tensor, Tracer
from anyshape.ops.views import view_chain
from anyshape.passes.shared.outline import is_byte_product, rounds_to_codes
from anyshape.passes.simplify import RULES

_DEEPEST = 8  # instructions between a term and the rounding


@dataclass(frozen=True)
class _Linear:
    """The sum of each term times its factor, and an offset. The factors and the offset are constants."""

    terms: list[tuple[Tensor, Tensor]]
    offset: Tensor | None = None

    def times(self, factor: Tensor | float) -> _Linear:
        return _Linear([(x, own * factor) for x, own in self.terms], self.offset and self.offset * factor)

    def plus(self, other: _Linear) -> _Linear:
        both = self.offset and other.offset and self.offset + other.offset
        return _Linear(self.terms + other.terms, both or self.offset or other.offset)

    def built(self) -> Tensor:
        total = self.offset
        for x, factor in self.terms:
            total = x.apply("fma", factor, total) if total else x * factor
        assert total
        return total


def _is_constant(x: Instruction) -> bool:
    return isinstance(view_chain(x)[0].op, Constant)


def _never_stored(build: Rewriter, codes: Instruction) -> _Linear | None:
    """Codes that are only dequantised again, as before a residual add, need not leave the floats."""
    if not (isinstance(codes.op, Cast) and codes.dtype.is_byte and build.uses(codes) == 1):
        return None
    tracer, (rounded,), zero = Tracer.on(build), codes.inputs, 0.0
    if rounded.op == Pointwise("add") and (number := uniform_value(rounded.inputs[1])) is not None:
        rounded, zero = rounded.inputs[0], number
    if not (rounded.op == Pointwise("round") and rounded.inputs[0].op == Pointwise("fma") and zero % 1 == 0):
        return None
    held = clamp(Tensor(tracer, rounded), codes.dtype.lowest - zero, codes.dtype.highest - zero)
    return _Linear([(held, tracer.constant(1, held.dtype))], tracer.constant(zero, held.dtype))


def _linear(build: Rewriter, x: Instruction, depth: int = 0) -> _Linear | None:
    """`x` in terms of integers, of fp8, and of products of fp8."""
    tracer = Tracer.on(build)
    if _is_constant(x):
        return _Linear([], Tensor(tracer, x))
    match x if depth < _DEEPEST else None:
        case Instruction(Cast(), [source]) if source.dtype.is_integer:
            return _never_stored(build, source) or _Linear([(Tensor(tracer, x), tracer.constant(1, x.dtype))])
        case Instruction(Cast() | Dot() | Conv(), [source, *_]) if source.dtype.is_fp8:
            return _Linear([(Tensor(tracer, x), tracer.constant(1, x.dtype))])
        case Instruction(Pointwise("mul"), [y, factor]) if _is_constant(factor):
            found = _linear(build, y, depth + 1)
            return found and found.times(Tensor(tracer, factor))
        case Instruction(Pointwise("add" | "sub" as name), [a, b]):
            left = _linear(build, a, depth + 1)
            right = left and _linear(build, b, depth + 1)
            return left and right and left.plus(right if name == "add" else right.times(-1))
    return None


def _scaled(build: Rewriter, x: Instruction, factor: float) -> Tensor | None:
    """`x` times a positive number, which passes through the limits of an activation."""
    match x:
        case Instruction(Pointwise("relu" | "min" | "max" as name), [y, *limits]) if all(map(_is_constant, limits)):
            inner = _scaled(build, y, factor)
            return inner and inner.apply(name, *(Tensor(inner.tracer, limit) * factor for limit in limits))
    found = _linear(build, x)
    return found.times(factor).built() if found and found.terms else None


@rule(Pointwise, Cast)
def _fold_before_rounding(ins: Instruction, build: Rewriter) -> Instruction | None:
    match ins.inputs[0] if rounds_to_codes(ins) else None:
        case Instruction(Pointwise("div" | "mul" as name), [x, scale]):
            number, is_folded = uniform_value(scale) or 0, name == "mul" and isinstance(x.op, Cast | Dot | Conv)
            if x.dtype == DType.f32 and 1e-30 < number < 1e30 and not is_folded:
                scaled = _scaled(build, x, 1 / number if name == "div" else number)
                return build(ins.op, scaled.ins) if scaled else None
    return None


def fold_scales(module: Module) -> Module:
    if not any(map(is_byte_product, module.instructions)):
        return module
    return rewrite(module, [*RULES, _fold_before_rounding])
