"""Quantising a float model."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from anyshape.api.compilation import DimBounds, InputDims, OnnxSource, parse_onnx
from anyshape.api.recipe import Recipe
from anyshape.compiler.ir import Instruction, Program
from anyshape.errors import InputError, ModelError

if TYPE_CHECKING:
    from anyshape.passes.quantize.layers import Channels, Layer, Loss

Samples = Iterable[Mapping[str, Any] | Sequence[Any]]
FORMATS = ("int8", "fp8", "int4")
log = logging.getLogger("anyshape")


def quantize(
    source: OnnxSource | Program,
    calibration: Samples | None = None,
    to: str = "int8",
    *,
    dims: DimBounds = None,
    input_dims: InputDims = None,
) -> Program:
    """A program for `compile`, in which the layers with constant float weights are quantised.

    calibration: typical inputs, each as `Model.run` takes them. For int8 and fp8, the ranges that they reach set the
        scales, and a later value outside its range is clipped. Only int8 needs them.
    to: "int8" or "fp8" for products and convolutions of bytes; "int4", or "fp8" with no calibration, for the weights of
        products and lookups alone.

    A layer that would lose too much stays in floats, and each one's loss is logged. The rest is as for `compile`.
    """
    if isinstance(source, Program) and (dims or input_dims):
        raise InputError("a Program has its dims already: give dims and input_dims to parse_onnx")
    if isinstance(calibration, str):
        raise InputError(f"the second argument is the calibration: name a format as to={calibration!r}")
    if to not in FORMATS:
        raise InputError(f"to must be one of {', '.join(map(repr, FORMATS))}, not {to!r}")
    program = source if isinstance(source, Program) else parse_onnx(source, dims=dims, input_dims=input_dims)
    program, losses = quantized(program, calibration, to)
    for line in report(losses, to):
        log.info("%s", line)
    return program


def quantized(program: Program, calibration: Samples | None, to: str) -> tuple[Program, list[Loss]]:
    from anyshape import passes  # not at the top, so that loading a saved model stays quick
    from anyshape.passes.quantize.layers import Layer
    from anyshape.passes.quantize.products import quantize_products
    from anyshape.passes.quantize.weights import WeightQuantizer

    if isinstance(calibration, Mapping):
        raise InputError("calibration is a list of inputs, so put a single set of them in a list")
    program = passes.everywhere(passes.simplify)(program)
    layers, samples = list(filter(None, map(Layer.of, program.main.instructions))), list(calibration or ())
    seen = _calibrated(program, layers, samples) if layers and (samples or to == "int8") else {}
    weights, losses = None if to == "int8" else WeightQuantizer(to, program.main, seen), list["Loss"]()
    if seen and to != "int4":
        untied = [x for x in layers if not (weights and weights.is_tied(x))]  # so that a table is stored once
        main, losses = quantize_products(program.main, untied, seen, to)
        program = program.with_main(main)
    if weights:
        program = passes.everywhere(weights, "quantize")(program)
        retried = {x.layer for x in weights.losses}
        losses = [x for x in losses if x.is_quantized or x.layer not in retried] + weights.losses
    if not losses:
        kinds = "product or convolution" if to == "int8" else "product or lookup"
        raise ModelError(f"there is nothing to quantise: no {kinds} has constant float weights")
    return program, losses


def _calibrated(program: Program, layers: Sequence[Layer], samples: Sequence[Any]) -> dict[Instruction, Channels]:
    """What each layer's input holds, from runs on the CPU that return nothing else."""
    from anyshape.passes.quantize.layers import probe, read_probe

    readers, seen = {layer.input: layer for layer in reversed(layers)}, dict[Instruction, "Channels"]()
    model = Recipe.of("cpu").seeded(0).compile(probe(program, list(readers))) if samples else None
    for outputs in map(model.run, samples) if model else ():
        for (x, layer), channels in reversed(list(zip(readers.items(), read_probe(outputs)))):
            if not np.isfinite([channels.low, channels.high, channels.squares]).all():
                raise InputError(f"calibration gives node '{layer.name}' a NaN, an infinity or a number beyond 1e19")
            seen[x] = channels.merged(seen[x]) if x in seen else channels
    if not seen or not all(channels.count for channels in seen.values()):
        raise InputError("calibration needs at least one set of inputs that is not empty")
    return seen


def report(losses: Sequence[Loss], to: str) -> list[str]:
    """A line for each layer, the worst first, and then their count."""
    ranked = sorted(losses, key=lambda loss: -loss.error)
    lines = [f"{x.error:6.1%}  {x.layer}{'' if x.is_quantized else ' (left in floats)'}" for x in ranked]
    count = sum(loss.is_quantized for loss in losses)
    return [f"the estimated loss of each layer in {to}:", *lines, f"{count} of {len(losses)} layers are quantised"]
