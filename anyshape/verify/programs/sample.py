"""What a built-in verify program is, and how one is registered."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import onnx

from anyshape.api.compilation import parse_onnx
from anyshape.api.recipe import Recipe
from anyshape.compiler.dtype import DType
from anyshape.verify.harness import SHAPES, Harness, Report
from anyshape.verify.sketch import Sketch, Term

_EFFORT = 5 * 10**7  # for one shape, in the reference's nanoseconds

Outputs: TypeAlias = Term | Sequence[Term]
Draw: TypeAlias = Callable[..., Any]


@dataclass(frozen=True)
class Sample:
    """A small ONNX model with symbolic dims. `launches` is how many it must compile to, where that is its point."""

    name: str
    draw: Callable[[Sketch], Outputs]
    dtype: DType = DType.f32
    precision: str | None = None
    launches: int | None = None

    def onnx(self) -> onnx.ModelProto:
        outputs = self.draw(sketch := Sketch(dtype=self.dtype))
        return sketch.model([outputs] if isinstance(outputs, Term) else outputs)

    def harness(self, precision: str | None, effort: int = _EFFORT) -> Harness:
        return replace(Harness.of(parse_onnx(self.onnx()), precision), effort=effort)

    def verify(self, target: str, shapes: int = SHAPES, precision: str | None = None, effort: int = _EFFORT) -> Report:
        """Compile it once, and compare it with the reference at up to so many shapes."""
        harness = self.harness(precision := precision or self.precision, effort)
        return harness.sweep(Recipe.of(target, precision).compile(harness.program), shapes)


PROGRAMS: dict[str, Sample] = {}


def sample(*forms: str, launches: int | None = None, **arguments: Any) -> Callable[[Draw], Draw]:
    """Register a function of a sketch and `arguments`, once for each form. It may be applied several times.

    A form is the type of the inputs and weights, such as "f16", or a precision for an fp32 model, such as "to_fp16".
    """

    def register(draw: Draw) -> Draw:
        words = [
            key if value is True else value if isinstance(value, str) else f"{key}{value}"
            for key, value in arguments.items()
        ]
        for form in forms or ["f32"]:
            name = "_".join([draw.__name__.rstrip("_"), *words, form]).lower()
            dtype, precision = (DType.f32, form[3:]) if form.startswith("to_") else (DType[form], None)
            assert name not in PROGRAMS, f"{name} is registered twice"
            PROGRAMS[name] = Sample(name, lambda sketch: draw(sketch, **arguments), dtype, precision, launches)
        return draw

    return register
