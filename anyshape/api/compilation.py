"""From a model file to a compiled model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from anyshape.api import caching
from anyshape.api.model import Model, Values
from anyshape.api.recipe import Recipe
from anyshape.compiler.ir import Program
from anyshape.errors import InputError
from anyshape.targets.forking import no_fork

if TYPE_CHECKING:
    import onnx

OnnxSource: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"
DimBounds: TypeAlias = "Mapping[str, int | tuple[int, int]] | None"
InputDims: TypeAlias = "Mapping[str, Sequence[int | str]] | None"


@no_fork()
def parse_onnx(source: OnnxSource, *, dims: DimBounds = None, input_dims: InputDims = None) -> Program:
    """Import an ONNX model as IR, without optimising it. The arguments are those of `compile`."""
    from anyshape.frontend import import_model  # not at the top, since running a saved model must not import onnx

    return import_model(source, dims=dims, input_dims=input_dims)


@no_fork()
def compile(
    source: OnnxSource | Program,
    target: str = "auto",
    *,
    dims: DimBounds = None,
    input_dims: InputDims = None,
    precision: str | None = None,
    keep_io_types: bool = True,
    threads: int | None = None,
    device: int = 0,
    seed: int | None = None,
    state: str | Mapping[str, str] | None = None,
    skip_padding: str | None = None,
    calibration: Iterable[Values] | None = None,
) -> Model:
    """Compile a model once, to run at any shape.

    source: an ONNX file's path or bytes, an `onnx.ModelProto` or a `Program`.
    target: "auto", "ref", "cpu" or "gpu". "gpu:gfx942" and "gpu:sm_90" compile with no card present, and
        "emu:gfx942" runs that card's HIP source on the host.
    dims: bounds or fixed values for symbols, such as `{"batch": (1, 64), "seq": 128}`.
    input_dims: other dims for inputs, such as `{"x": ["batch", 3, "h", "w"]}`.
    precision: None for the model's own types, or "tf32", "fp16" or "bf16".
    keep_io_types: False makes float inputs and outputs 16-bit too.
    threads: how many threads the CPU target uses; by default, as many as the process may.
    device: which GPU to use.
    seed: of the random ops that have none of their own. With it, the nth run always draws the same numbers.
    state: `{output name: input name}` for the tensors that one run hands to the next, such as a key-value cache, or
        "auto" to pair `present.*` with `past*.*`. They then live in what `Model.new_state` gives.
    skip_padding: the input whose zeros mark padding. Only the other tokens are computed, and outputs are zero at the
        padded places.
    calibration: typical inputs, each as `Model.run` takes them, with those of a state among them. Under a 16-bit
        precision, what they show to overflow, to flush or to spoil the outputs stays in fp32.
    """
    recipe = Recipe.of(target, precision, keep_io_types, threads, device, skip_padding).seeded(seed).with_state(state)
    recipe = recipe.with_calibration(calibration)
    if not isinstance(source, Program):
        return caching.compile_source(recipe, source, dims, input_dims)
    if dims or input_dims:
        raise InputError("a Program has its dims already: give dims and input_dims to parse_onnx")
    return caching.compile_program(recipe, source)
