"""The passes that serve every target, and the two pipelines from which a target makes its own."""

from __future__ import annotations

from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.pipeline import ModulePass, Pass
from anyshape.compiler.rewrite import transform
from anyshape.ops.control import Control
from anyshape.passes.fuse_attention import fuse_attention
from anyshape.passes.fuse_gemm_pointwise import fuse_gemm_pointwise
from anyshape.passes.fuse_horizontal import fuse_horizontal
from anyshape.passes.fuse_pointwise import fuse_pointwise, fuse_reduce
from anyshape.passes.layout import layout
from anyshape.passes.lower_contiguous import lower_contiguous
from anyshape.passes.plan_memory import plan_memory
from anyshape.passes.precision import narrow
from anyshape.passes.reduce_dims import reduce_dims
from anyshape.passes.simplify import simplify

_HALVES = {"fp16": DType.f16, "bf16": DType.bf16}


def everywhere(function: ModulePass, name: str | None = None) -> Pass:
    """A pass that applies `function` to the branches and loop bodies, and then to the main module."""

    def is_control(ins: Instruction) -> bool:
        return isinstance(ins.op, Control)

    def visit(module: Module) -> Module:
        if any(map(is_control, module.instructions)):
            module = transform(
                module, lambda ins, xs, build: build(ins.op.mapped(Module, visit), *xs) if is_control(ins) else None
            )
        return function(module)

    return Pass(name or function.__name__, lambda program: program.with_main(visit(program.main)))


def fusion_pipeline(precision: str | None = None, keep_io_types: bool = True) -> list[Pass]:
    """From an imported graph to fused groups."""
    fusions = [fuse_attention, layout, fuse_horizontal, fuse_gemm_pointwise, fuse_reduce, fuse_pointwise]
    passes = [everywhere(step) for step in (simplify, *fusions)]
    if precision in _HALVES:
        half = _HALVES[precision]
        passes.append(Pass("precision", lambda program: program.with_main(narrow(program.main, half, keep_io_types))))
    return passes


def lowering_pipeline() -> list[Pass]:
    """From fused groups to launches with places in memory."""
    return [everywhere(lower_contiguous), everywhere(reduce_dims), everywhere(plan_memory)]
