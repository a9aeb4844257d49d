"""The sources of expected results. None shares a pass or a kernel with the targets."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from anyshape import ops
from anyshape.api.recipe import Recipe
from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Instruction, Module, Program, parameter_name
from anyshape.compiler.shape import Shape
from anyshape.errors import InputError, TargetError

if TYPE_CHECKING:
    from anyshape.api.compilation import OnnxSource

REFERENCES = ("ref", "float64", "onnxruntime")


@dataclass(frozen=True)
class Reference:
    name: str
    run: Callable[[Sequence[Array]], list[Array]]  # raises InputError for inputs that the model does not allow
    # Given inputs and outputs, it puts zeros where `run` has them in place of the model's own results.
    blanked: Callable[[Sequence[Array], list[Array]], list[Array]] = lambda inputs, outputs: outputs

    @staticmethod
    def named(name: str, program: Program, onnx_source: OnnxSource | None = None) -> Reference:
        if name not in REFERENCES:
            raise InputError(f"unknown reference '{name}': use {', '.join(REFERENCES)}")
        if name != "onnxruntime":
            return Reference(
                name, interpreted(program.with_main(_in_float64(program.main)) if name != "ref" else program)
            )
        if onnx_source is None:
            raise InputError("onnxruntime needs the model as an ONNX file")
        return Reference(name, onnxruntime_runner(onnx_source, [port.name for port in program.inputs]))


def interpreted(program: Program) -> Callable[[Sequence[Array]], list[Array]]:
    """Run a program by its ops' NumPy meanings, converting the inputs to the types that it takes."""
    model = Recipe.of("ref").build(program)
    return lambda inputs: model.run([x.astype(port.dtype, copy=False) for x, port in zip(inputs, program.inputs)])


def _in_float64(module: Module) -> Module:
    def wide(dtype: DType) -> DType:
        return DType.f64 if dtype.is_float and not dtype.is_fp8 else dtype

    build, new = Builder(module.guards), dict[Instruction, Instruction]()
    for x in module.parameters:
        new[x] = build.parameter(parameter_name(x), Shape(wide(x.dtype), x.dims, x.shape.strides, x.shape.offset))
    for ins in module.instructions:
        inputs, build.nodes = [new[x] for x in ins.inputs], ins.nodes
        if isinstance(ins.op, ops.Constant | ops.Bitcast | ops.Suppress):  # these keep the types that they have
            inputs = [build(ops.Cast(old.dtype), x) for old, x in zip(ins.inputs, inputs)]
            exact = build(ins.op, *inputs)
            new[ins] = build(ops.Cast(DType.f64), exact) if wide(ins.dtype) == DType.f64 else exact
        elif isinstance(ins.op, ops.Dot | ops.Conv) and inputs[0].dtype.is_fp8:
            new[ins] = build(ins.op, *(build(ops.Cast(DType.f64), x) for x in inputs))
        else:
            new[ins] = build(ins.op.mapped(DType, wide).mapped(Module, _in_float64), *inputs)
    return build.finish(new[x] for x in module.outputs)


def onnxruntime_runner(
    source: OnnxSource, names: Sequence[str], threads: int | None = None, optimise: bool = False
) -> Callable[[Sequence[Array]], list[Array]]:
    """Run a model on onnxruntime's CPU provider. As a reference it goes without its own optimiser."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError:
        raise TargetError("onnxruntime is not installed: pip install onnxruntime") from None
    from anyshape.frontend.loading import load_model

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads or 0
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads take the cores between runs
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    file = load_model(source)
    model = str(file.path) if file.path and file.path.suffix.lower() == ".onnx" else file.proto.SerializeToString()
    try:
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its error types share no other base
        raise TargetError(f"onnxruntime cannot load the model: {error}") from None
    if any("seq(" in x.type for x in (*session.get_inputs(), *session.get_outputs())):
        raise InputError("a model that takes or gives a sequence can be compared with ref, but not with onnxruntime")
    types = [x.type for x in session.get_inputs()]

    def run(inputs: Sequence[Array]) -> list[Array]:
        given = [x.astype(np.float32, copy=False) if kind == "tensor(float)" else x for x, kind in zip(inputs, types)]
        try:
            return [np.asarray(y) for y in session.run(None, dict(zip(names, given)))]
        except Exception as error:
            raise InputError(re.sub(r"^.* while running |Status Message: (/\S+ )?", "", str(error).strip())) from None

    return run
