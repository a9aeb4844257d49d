"""A GEMM's epilogue as three hooks, so that a template can start its loads long before it has the acc.

    fetch_column(batch, vector, PerColumn&)    the loads that are the same in every row, such as a bias
    fetch_element(batch, row, vector, PerElement&)    the others that do not depend on the acc, such as a residual
    finish(batch, row, vector, acc, live, const PerColumn&, const PerElement&)

The template keeps `row` and `vector` in range by clamping them, and `live` says that it did not have to.
"""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Symbol
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.problems import Matmul
from anyshape.targets.gpu.codegen.hoisting import fetch_hook
from anyshape.targets.gpu.codegen.source import INT_MAX, Source


def add_hooks(source: Source, problem: Matmul, lanes: int) -> None:
    emit, (batches, m, n, _) = Emitter(), problem.sizes
    batch, row = Symbol("batch'", 0, INT_MAX, extent=batches), Symbol("row'", 0, INT_MAX, extent=m)
    vector = Symbol("vector'", 0, INT_MAX // lanes - 1, extent=sym.ceildiv(n, lanes))
    acc, live = ir.Value(problem.a.dtype.accumulator, lanes, "acc"), ir.Value(DType.bool, 1, "live")
    lower, column = Lowering(emit, problem.group), vector * lanes + ir.lane(lanes)
    tail = None if sym.divides(lanes, n) else emit.below(column, n)
    index = problem.place(0 if batches == 1 else batch, 0 if m == 1 else row, column)
    for position, (place, value) in lower.pushed(problem.group.anchor, index, acc, tail).items():
        lower.store(position, place, value, emit.both(live, tail))
    body, _ = fetch_hook(source, emit.body, "column", [batch, vector], {row, acc, live})
    body, _ = fetch_hook(source, body, "element", [batch, row, vector], {acc, live})
    function = ir.Function("finish", [batch, row, vector, acc, live], body)
    source.hook(function, "const PerColumn& column", "const PerElement& element")
