"""Calibrated 8-bit quantisation."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from anyshape.api.compilation import DimBounds, InputDims, OnnxSource, parse_onnx
from anyshape.api.model import with_draws
from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Instruction, Program
from anyshape.errors import InputError, ModelError
from anyshape.targets import signature


def quantize(
    source: OnnxSource | Program,
    calibration: Iterable[Mapping[str, Any] | Sequence[Any]],
    *,
    dims: DimBounds = None,
    input_dims: InputDims = None,
) -> Program:
    """A program for `compile`, in which the products and convolutions with constant fp32 weights are 8-bit.

    calibration: typical inputs, each as `Model.run` takes them. The ranges that they reach set the scales, and a
        later value outside its range is clipped. The other arguments are those of `compile`.
    """
    from anyshape.ops.interpreter import evaluate_module  # not at the top, so that loading a saved model stays quick
    from anyshape.passes import quantize as rewriting
    from anyshape.passes.simplify import simplify

    if isinstance(source, Program) and (dims or input_dims):
        raise InputError("a Program has its dims already: give dims and input_dims to parse_onnx")
    if isinstance(calibration, Mapping):
        raise InputError("calibration is a list of inputs, so put a single set of them in a list")
    program = source if isinstance(source, Program) else parse_onnx(source, dims=dims, input_dims=input_dims)
    main, ports = simplify(program.main), program.inputs
    if not (chosen := {ins for ins in main.instructions if rewriting.weights_of(ins) is not None}):
        raise ModelError("there is nothing to quantise: no product or convolution has constant fp32 weights")
    ranges: dict[Instruction, tuple[float, float]] = {}

    def observe(ins: Instruction, operands: list[Array], results: list[Array]) -> None:
        if ins in chosen and operands[0].size:
            low, high = ranges.get(ins, (0.0, 0.0))
            if not np.isfinite(ends := [operands[0].min(), operands[0].max()]).all():
                raise InputError(f"calibration gives node '{next(iter(ins.nodes), ins)}' a NaN or an infinity")
            ranges[ins] = min(low, float(ends[0])), max(high, float(ends[1]))

    for run, inputs in enumerate(calibration):
        arrays = list(map(signature.host_array, ports, with_draws([port.name for port in ports], inputs, run)))
        evaluate_module(main, arrays, signature.bind(ports, [x.shape for x in arrays]), observe)
    if chosen - ranges.keys():
        raise InputError("calibration needs at least one set of inputs that is not empty")
    return program.with_main(rewriting.quantize(main, ranges))
