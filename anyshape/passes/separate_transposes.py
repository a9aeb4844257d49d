"""Give a transposition a kernel of its own, where another kernel would have to move its vectors a lane at a time.

The copy transposes whole squares, in registers or in shared memory, which costs a fraction of that.
"""

from __future__ import annotations

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.rewrite import transform
from anyshape.passes.lower_contiguous import dense_copy
from anyshape.passes.shared.outline import Body, with_views
from anyshape.passes.shared.stores import WIDE, scattering_views

_TAPS = 4  # gathers from one table, as in an interpolation, which pay for a copy of it


def _strided_tables(body: Module) -> set[Instruction]:
    """The operands from which many gathers take rows that do not lie side by side, as from a channels-first image."""

    def takes_rows(user: Instruction, x: Instruction) -> bool:
        data, *indices = user.inputs
        return isinstance(user.op, ops.Gather) and data is x and user.op.axis + len(indices) < x.shape.rank

    def taps(x: Instruction) -> int:
        return sum(taps(user) if isinstance(user.op, ops.Cast) else takes_rows(user, x) for user in body.users[x])

    return {
        x
        for x in body.parameters
        if taps(x) >= _TAPS
        and sym.lower(x.dims[-1]) >= WIDE
        and x.shape.strides[-1] != 1
        and all(stride != 0 or dim == 1 for dim, stride in zip(x.dims, x.shape.strides))
    }


def _joins_rows(op: ops.Fused) -> bool:
    """Whether it concatenates along the last axis, so that no one operand has the shape of its result."""
    return op.kind == "pointwise" and any(x.op == ops.Concat(x.shape.rank - 1) for x in op.body.instructions)


def separate_transposes(module: Module, after_products: bool = True) -> Module:
    """Without `after_products`, a product or a join stores its own result transposed, as a GPU's kernels can."""

    def replace(ins: Instruction, inputs: list[Instruction], build: Builder) -> list[Instruction] | None:
        if not isinstance(op := ins.op, ops.Fused) or op.kind not in ("dot", "conv", "pointwise", "reduce"):
            return None
        tables, is_cut = _strided_tables(op.body), after_products and (op.kind in ("dot", "conv") or _joins_rows(op))
        cuts = [scattering_views(x) if tables or is_cut else [] for x in op.body.outputs]
        if not (tables or any(cuts)):
            return None
        body = Body()
        new = {x: body.operand(dense_copy(build, y) if x in tables else y) for x, y in zip(op.body.parameters, inputs)}
        for inner in op.body.instructions:
            new[inner] = body.copy(inner, [new[x] for x in inner.inputs])
        stored = [new[views[0].inputs[0] if views else x] for x, views in zip(op.body.outputs, cuts)]
        results = body.close(build, op.kind, stored)
        return [dense_copy(build, with_views(build, y, views)) if views else y for y, views in zip(results, cuts)]

    return transform(module, replace)
