"""The reference target: the ops' NumPy meanings, on the graph as it was imported. It shares no kernel code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from anyshape.compiler.ir import Program
from anyshape.compiler.pipeline import Pass
from anyshape.errors import InputError
from anyshape.ops.interpreter import evaluate_module
from anyshape.targets import signature
from anyshape.targets.base import Build, Executable, Options, Target


class RefTarget(Target):
    name = "ref"

    def passes(self, options: Options) -> list[Pass]:
        """None, but for the options that change the result. What a precision narrows depends on how the graph fuses."""
        if not (options.precision or options.skip_padding is not None):
            return []
        from anyshape import passes

        steps: list[passes.Step] = [
            passes.simplify,
            passes.widen_weights,
            passes.fuse_attention,
            passes.skip_padding_pass(options.skip_padding),
            passes.layout,
            passes.fuse_horizontal,
            passes.fuse_gemm_pointwise,
            passes.fuse_reduce,
            passes.fuse_pointwise,
            passes.precision_pass(options.precision, options.keep_io_types, options.wide),
        ]
        return passes.pipeline(steps)

    def build(self, program: Program, options: Options) -> Build:
        return Build(self.name, options, program)

    def load(self, build: Build, *, threads: int | None, device: int) -> Executable:
        return RefExecutable(build.program)


class RefExecutable(Executable):
    def __init__(self, program: Program) -> None:
        self.program = program

    def run(self, inputs: Sequence[Any], out: Sequence[Any] | None, stream: Any) -> list[Any]:
        if stream is not None:
            raise InputError("the ref target has no streams")
        ports = self.program.inputs
        arrays = [signature.host_array(port, x) for port, x in zip(ports, inputs)]
        sizes = signature.bind(ports, [x.shape for x in arrays])
        try:
            results = [np.array(x, order="C") for x in evaluate_module(self.program.main, arrays, sizes)]
        except MemoryError as error:
            raise InputError(f"out of memory at these sizes: {error}") from None
        if out is None:
            return results
        buffers = [signature.output_array(port, x, y.shape) for port, x, y in zip(self.program.outputs, out, results)]
        for buffer, result in zip(buffers, results):
            buffer[...] = result
        return list(out)
