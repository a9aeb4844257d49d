"""Compiling a graph's program, and whatever else its executions may need, so that none of them compiles."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from anyshape.api.recipe import Recipe
from anyshape.compiler.ir import Program
from anyshape.compiler.pipeline import run_passes
from anyshape.graph.description import Description
from anyshape.graph.lowering import port_name
from anyshape.graph.plans import Compiled
from anyshape.graph.repacking import mover_name, mover_program
from anyshape.passes import everywhere
from anyshape.passes.lower_contiguous import lower_contiguous
from anyshape.targets.base import Build
from anyshape.targets.gpu.target import GpuTarget


def compile_graph(graph: Description, program: Program, target: str, device: int) -> Compiled:
    recipe = Recipe.of(target, device=device)
    # The caller chose each layout, and counts on a convolution being one launch in any of them.
    in_place = everywhere(partial(lower_contiguous, relay_inputs=False), "lower_contiguous")
    recipe = replace(recipe, passes=tuple(in_place if x.name == in_place.name else x for x in recipe.passes))

    def build(source: Program) -> Build:
        return recipe.target.build(run_passes(source, recipe.passes), recipe.options)

    needs, rank = set(), 1
    for written, ports in ((False, program.inputs), (True, program.outputs)):
        for known in (x._known for x in graph._tensors if port_name(x) in {port.name for port in ports}):
            if graph.is_override_shape_enabled() or known.ragged_offset or (written and not known.layout.is_packed):
                needs.add((known.dtype, written))
                rank = max(rank, len(known.dim))
    movers = {
        mover_name(dtype, rank, written): build(mover_program(dtype, rank, written))
        for dtype, written in sorted(needs, key=str)
        if isinstance(recipe.target, GpuTarget)
    }
    return Compiled(recipe.target, build(program), movers, rank)
