"""Checking a compiled model against a reference at many shapes, and finding what is at fault when it differs."""

from __future__ import annotations

from collections.abc import Mapping

from anyshape.api.calls import Call
from anyshape.api.compilation import DimBounds, InputDims, OnnxSource
from anyshape.api.recipe import Recipe
from anyshape.api.specialise import import_for
from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Program
from anyshape.errors import InputError
from anyshape.verify.comparison import Tolerance
from anyshape.verify.harness import SHAPES, Harness, Report
from anyshape.verify.inputs import Feeds
from anyshape.verify.references import Reference
from anyshape.verify.sizes import SizeSpace
from anyshape.verify.steps import for_recipe

__all__ = ["verify"]


def verify(
    source: OnnxSource | Program,
    target: str = "auto",
    *,
    dims: DimBounds = None,
    input_dims: InputDims = None,
    precision: str | None = None,
    state: str | Mapping[str, str] | None = None,
    skip_padding: str | None = None,
    against: str = "ref",
    inputs: Mapping[str, Array] | None = None,
    shapes: int = SHAPES,
    atol: float | None = None,
    rtol: float | None = None,
    rms_tol: float | None = None,
) -> Report:
    """Compile a model once, and compare it with a reference at up to `shapes` shapes.

    The report has `passed`, and prints a line for each shape. `against` is "ref", "float64" or "onnxruntime".
    `inputs` takes the place of generated ones, and fixes the sizes that it has. The rest is as for `compile`.
    With `state`, each shape is the first of several steps.
    """
    if isinstance(source, Program) and (dims or input_dims):
        raise InputError("a Program has its dims already: give dims and input_dims to parse_onnx")
    program = source if isinstance(source, Program) else _parsed_for(source, inputs or {}, dims, input_dims)
    reference = Reference.named(against, program, None if isinstance(source, Program) else source)
    feeds, tolerance = Feeds(program, inputs or {}), Tolerance(atol, rtol, rms_tol).within(program, precision)
    harness = Harness(program, reference, tolerance, feeds, SizeSpace(program, feeds.sizes))
    recipe = Recipe.of(target, precision, skip_padding=skip_padding).with_state(state)
    return for_recipe(harness, recipe).sweep(recipe.compile(program), shapes)


def _parsed_for(source: OnnxSource, inputs: Mapping[str, Array], dims: DimBounds, input_dims: InputDims) -> Program:
    """The program for the kind of the inputs that are given."""
    from anyshape.frontend.loading import load_model
    from anyshape.frontend.signature import declared_inputs

    file = load_model(source, weights_in_place=True)
    return import_for(file, Call(declared_inputs(file.proto, dims or {}, input_dims or {}), inputs, {})).program
