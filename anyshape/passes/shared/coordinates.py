"""Finding the floats that become indices, such as a sampling grid or the corners of a region.

Their error counts in pixels and not as a fraction of their size: at 1024, fp16 has no fraction left to interpolate by.
"""

from __future__ import annotations

from collections.abc import Collection

from anyshape import ops
from anyshape.compiler.ir import Instruction, Module
from anyshape.ops.control import Control
from anyshape.ops.region import producer

_CARRYING = (ops.Elementwise, ops.View, ops.Concat, ops.Pad, ops.Gather)  # and no product or reduction


def coordinates(module: Module, outputs: Collection[int] = ()) -> set[tuple[Instruction, int]]:
    """Each as an instruction and a position among its results. `outputs` are the module's known ones."""
    found = {producer(module.outputs[at]) for at in outputs}
    for ins in reversed(module.instructions):
        operands: list[Instruction] = []
        match ins.op:
            case ops.Cast(dtype) if dtype.is_integer and dtype.size >= 4:  # the narrower ones are quantised values
                operands += ins.inputs
            case ops.Fused() | Control():
                results = [at for at in range(len(ins.shapes)) if (ins, at) in found]
                for inner in ins.op.modules:
                    within = coordinates(inner, [at for at in results if at < len(inner.outputs)])
                    operands += [x for x, parameter in zip(ins.inputs, inner.parameters) if (parameter, 0) in within]
            case op if isinstance(op, _CARRYING) and (ins, 0) in found:
                operands += ins.inputs
        found.update(producer(x) for x in operands if x.dtype.is_float)
    return found
