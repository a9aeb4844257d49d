"""Writing the hooks through which device templates load operands and store results.

A hook's last index counts vectors, so that the code knows its alignment. Indices may be out of range: the hook masks.
"""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter, Mask
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.ir import Value
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.problems import Attention, Matmul, MatrixBatch
from anyshape.targets.gpu.codegen.source import INT_MAX

LARGEST_SIZE = INT_MAX - (1 << 16)  # of a template's sizes, so that an index past the last tile is still an int


class Hook(Emitter):
    """An emitter for a hook whose first parameters are (batch, row, vector), with `lanes` columns to a vector."""

    def __init__(self, group: Group, sizes: tuple[Dim, Dim, Dim], lanes: int) -> None:
        super().__init__()
        self.lower, self.lanes = Lowering(self, group), lanes
        batch, rows, columns = sizes
        self.parameters = [
            Symbol("batch'", 0, INT_MAX, extent=batch),
            Symbol("row'", 0, INT_MAX),
            Symbol("vector'", 0, INT_MAX // lanes - 1),
        ]
        self.index = (
            0 if batch == 1 else self.parameters[0],
            self.parameters[1],
            self.parameters[2] * lanes + ir.lane(lanes),
        )
        self.mask: Mask = self.both(self.below(self.index[1], rows), self.below(self.index[2], columns))

    def returning(self, name: str, x: Value, *more: Value) -> ir.Function:
        result = self.read(self.variable(x, self.lanes, "result")) if x.lanes < self.lanes else x
        self.leave(result)
        return self.function(name, [*self.parameters, *more], result)


def load(name: str, operand: MatrixBatch, lanes: int, transposed: bool = False) -> ir.Function:
    """`Vec name(batch, row, vector)`. If `transposed`, it reads the operand with its rows and columns exchanged."""
    step = -1 if transposed else 1
    rows, columns = (operand.rows, operand.columns)[::step]
    emit = Hook(operand.group, (operand.batch, rows, columns), lanes)
    row, column = emit.index[1:][::step]
    return emit.returning(name, operand.load(emit.lower, emit.index[0], row, column, emit.mask))


def finish_matmul(problem: Matmul, lanes: int) -> ir.Function:
    """`void finish(batch, m, vector, Vec acc)`: the epilogue and the stores."""
    emit = Hook(problem.group, problem.sizes[:3], lanes)
    acc = Value(problem.a.dtype.accumulator, lanes, "acc")
    problem.finish(emit.lower, *emit.index, acc, emit.mask)
    return emit.function("finish", [*emit.parameters, acc])


def score(problem: Attention, lanes: int) -> ir.Function:
    """`Vec score(batch, m, vector, Vec products)`, which is minus infinity past the last key or query."""
    emit = Hook(problem.group, problem.sizes[:3], lanes)
    products = Value(DType.f32, lanes, "products")
    return emit.returning("score", problem.score(emit.lower, *emit.index, products, emit.mask), products)


def finish_attention(problem: Attention, lanes: int) -> ir.Function:
    """`void finish(batch, m, vector, Vec weighted, float weight)`: the division, the epilogue and the stores."""
    emit = Hook(problem.group, (problem.q.batch, problem.q.rows, problem.v.columns), lanes)
    weighted, weight = Value(DType.f32, lanes, "weighted"), Value(DType.f32, 1, "weight")
    problem.finish(emit.lower, *emit.index, weighted, weight, emit.mask)
    return emit.function("finish", [*emit.parameters, weighted, weight])


def fit(*sizes: Dim) -> Dim:
    """Nonnegative where a template can index these sizes."""
    return sym.minimum(0, *(LARGEST_SIZE - size for size in sizes))


def lies_along_rows(operand: MatrixBatch) -> bool:
    """Whether adjacent rows, and not adjacent columns, are adjacent in memory: then load it transposed."""
    return operand.layout is not None and operand.layout.column_stride != 1 and operand.layout.row_stride == 1
