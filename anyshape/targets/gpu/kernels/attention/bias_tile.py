"""Choosing the operand of a score that goes through shared memory. See bias_tile.hpp."""

from __future__ import annotations

from dataclasses import dataclass

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Instruction
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.targets.codegen.problems import Attention
from anyshape.targets.gpu.codegen.source import INT_MAX, Source

_FEW_KEYS = 64  # a matrix of such short rows stays in the L1 cache


@dataclass(frozen=True)
class StoredBias:
    """A parameter of the group with a value for each query and key. `start` is in terms of `batch` and `row`."""

    parameter: Instruction
    batch: Symbol
    row: Symbol
    start: Dim

    def add_hooks(self, source: Source) -> None:
        printer, group = source.printer, source.group
        pointer = printer.name(group.inputs[group.body.parameters.index(self.parameter)])
        arguments = f"{printer.declaration(self.batch)}, {printer.declaration(self.row)}"
        source.define(Bias=self.parameter.dtype)
        source.member(f"DEVICE const Bias* bias() const {{ return {pointer}; }}")
        source.member(f"DEVICE i64 bias_start({arguments}) const {{ return {printer.dim(self.start)}; }}")


def stored_bias(problem: Attention) -> StoredBias | None:
    """The first whose keys are adjacent, and whose rows do not overlap."""
    body, (batches, m, n, _, _) = problem.group.body, problem.sizes
    batch, row = Symbol("batch'", 0, INT_MAX, extent=batches), Symbol("row'", 0, INT_MAX, extent=m)
    key = Symbol("key'", extent=n)
    for x in problem.op.split(problem.group.anchor.inputs[3:])[0] if sym.upper(n) > _FEW_KEYS else ():
        index = problem.q.place(batch, row, key)
        while isinstance(x.op, ops.View | ops.Cast) and len(body.users[x]) == 1:
            index = x.op.source_index(index, x.inputs[0].dims) if isinstance(x.op, ops.View) else index
            x = x.inputs[0]
        if isinstance(x.op, ops.Parameter) and len(body.users[x]) == 1 and x.dtype.size <= 4:
            slope, start = sym.linear_in(x.shape.address(index), key) or (0, 0)
            if slope == 1 and x.shape.rank > 1 and x.dims[-2] != 1 and x.shape.strides[-2] not in (0, -1):
                return StoredBias(x, batch, row, start)
    return None
