"""Compiling a graph's program, and whatever else its executions may need, so that none of them compiles."""

from __future__ import annotations

from anyshape import targets
from anyshape.api.options import RecipeOptions
from anyshape.api.recipe import Recipe
from anyshape.compiler.ir import Program
from anyshape.graph.description import Description
from anyshape.graph.lowering import port_name
from anyshape.graph.plans import Compiled
from anyshape.graph.repacking import mover_name, mover_program
from anyshape.targets.gpu.target import GpuTarget


def compile_graph(graph: Description, program: Program, target: str, device: int) -> Compiled:
    # The caller chose each layout, and counts on a convolution being one launch in any of them.
    recipe = Recipe.with_options(targets.resolve(target, device), RecipeOptions(relay_inputs=False), device=device)
    needs, rank = set(), 1
    for written, ports in ((False, program.inputs), (True, program.outputs)):
        for known in (x._known for x in graph._tensors if port_name(x) in {port.name for port in ports}):
            if graph.is_override_shape_enabled() or known.ragged_offset or (written and not known.layout.is_packed):
                needs.add((known.dtype, written))
                rank = max(rank, len(known.dim))
    movers = {
        mover_name(dtype, rank, written): recipe.make(mover_program(dtype, rank, written))
        for dtype, written in sorted(needs, key=str)
        if isinstance(recipe.target, GpuTarget)
    }
    return Compiled(recipe.target, recipe.make(program), movers, rank)
