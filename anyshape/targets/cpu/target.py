"""The CPU's pipeline, and how its programs are built and loaded."""

from __future__ import annotations

from functools import partial

from anyshape.compiler.ir import Program
from anyshape.compiler.pipeline import Pass
from anyshape.errors import TargetError
from anyshape.targets.base import Build, Executable, Options, Target
from anyshape.targets.codegen.native import Machine, host


class CpuTarget(Target):
    """What only compiling needs is imported late, so that loading a saved model is quick."""

    name = "cpu"

    def __init__(self, machine: Machine | None = None) -> None:
        self.machine = machine or host()

    def passes(self, options: Options) -> list[Pass]:
        from anyshape import passes
        from anyshape.targets.cpu.passes.pack_weights import pack_weights

        steps: list[passes.Step] = [
            passes.simplify,
            passes.byte_products,
            passes.widen_weights,
            passes.everywhere(partial(passes.flip_signs, mixed=self.machine.is_x86), "flip_signs"),
            passes.fuse_attention,
            passes.skip_padding_pass(options.skip_padding),
            passes.bound_keys,
            passes.layout,
            passes.fold_scales,
            passes.fuse_horizontal,
            passes.fuse_gemm_pointwise,
            passes.fuse_reduce,
            passes.fuse_pointwise,
            passes.precision_pass(options.precision, options.keep_io_types, options.wide),
            passes.watch_overflow if options.precision == "fp16" else None,
            passes.join_in_place,
            passes.scan_in_place,
            passes.lower_contiguous,
            passes.separate_transposes,
            passes.reduce_dims,
            passes.everywhere(partial(pack_weights, machine=self.machine), "pack_weights"),
            Pass("share_weights", passes.share_weights),
            passes.plan_memory,
        ]
        return passes.pipeline(steps)

    def build(self, program: Program, options: Options) -> Build:
        from anyshape.targets.building import build_program
        from anyshape.targets.cpu.workers import generate

        return build_program(self.name, program, options, alignment=1, generate=partial(generate, machine=self.machine))

    def load(self, build: Build, *, threads: int | None, device: int) -> Executable:
        from anyshape.targets.cpu.runtime.executable import CpuExecutable

        if self.machine.triple != host().triple or not self.machine.features <= host().features:
            raise TargetError(f"code for {self.machine} cannot run on {host()}")
        return CpuExecutable(build, threads)
