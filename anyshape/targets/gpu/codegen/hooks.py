"""Writing the hooks through which templates load operands, score products and store results.

Every hook takes `(batch, row, vector)` first. The last counts vectors, so that the code knows its alignment.

- A load hook takes any index, and gives zeros where there is no element.
- A score or an epilogue hook takes only indices that are in range, and comes in three parts, so that a template can
  start the loads long before it has the accumulators. hooks.hpp calls the parts together for those that do not.

    fetch_key(batch, vector, PerKey&)              fetch_column(batch, vector, PerColumn&)     the same in every row
    fetch_pair(batch, row, vector, PerPair&)       fetch_element(batch, row, vector, PerElement&)   the other loads
    score(batch, row, vector, acc, key, pair)      finish(batch, row, vector, acc, live, column, element)

`finish` stores nothing unless it is `live`, so a template may clamp an index instead of branching on it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction
from anyshape.compiler.shape import Index, unflatten
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter, Mask
from anyshape.targets.codegen.ir import Value
from anyshape.targets.codegen.lowering import Lowering, output_offset
from anyshape.targets.codegen.problems import Attention, Matmul, MatrixBatch
from anyshape.targets.gpu.codegen.hoisting import fetch_hook
from anyshape.targets.gpu.codegen.source import INT_MAX, Source

LARGEST_SIZE = INT_MAX - (1 << 16)  # of a template's sizes, so that an index past the last tile is still an int


class Hook(Emitter):
    """An emitter for a hook over `sizes`, with `lanes` columns to a vector. `mask` hides what is no element."""

    def __init__(self, source: Source, sizes: tuple[Dim, Dim, Dim], lanes: int, *, in_range: bool) -> None:
        super().__init__()
        self.lower, self.lanes = Lowering(self, source.group), lanes
        batches, rows, columns = sizes
        self.batch = Symbol("batch'", 0, INT_MAX, extent=batches)
        self.row = Symbol("row'", 0, INT_MAX, extent=rows if in_range else None)
        self.vector = Symbol(
            "vector'", 0, INT_MAX // lanes - 1, extent=sym.ceildiv(columns, lanes) if in_range else None
        )
        self.parameters = [self.batch, self.row, self.vector]
        row, column = 0 if in_range and rows == 1 else self.row, self.vector * lanes + ir.lane(lanes)
        self.index = (0 if batches == 1 else self.batch, row, column)
        whole = in_range and sym.divides(lanes, columns)
        self.mask: Mask = self.both(
            None if in_range else self.below(row, rows), None if whole else self.below(column, columns)
        )

    def returned(self, x: Value) -> Value:
        result = self.read(self.variable(x, self.lanes, "result")) if x.lanes < self.lanes else x
        self.leave(result)
        return result


def _load(source: Source, name: str, operand: MatrixBatch, lanes: int, transposed: bool = False) -> ir.Function:
    step = -1 if transposed else 1
    rows, columns = (operand.rows, operand.columns)[::step]
    emit = Hook(source, (operand.batch, rows, columns), lanes, in_range=False)
    row, column = emit.index[1:][::step]
    result = emit.returned(operand.load(emit.lower, emit.index[0], row, column, emit.mask))
    return emit.function(name, emit.parameters, result)


def add_load(source: Source, name: str, operand: MatrixBatch, lanes: int, transposed: bool = False) -> None:
    """`Vec name(batch, row, vector)`. If `transposed`, it reads the operand with its rows and columns exchanged."""
    source.hook(_load(source, name, operand, lanes, transposed))


def add_load_in_parts(source: Source, name: str, word: str, operand: MatrixBatch, lanes: int) -> None:
    """`fetch_<word>(batch, row, vector, Per<Word>&)` starts the loads, and `name` takes those as a fourth argument."""
    whole = _load(source, name, operand, lanes)
    body, _ = fetch_hook(source, whole.body, word, [x for x in whole.parameters if isinstance(x, Symbol)], ())
    source.hook(ir.Function(name, whole.parameters, body, whole.returns), f"const Per{word.title()}& {word}")


class Fetched(NamedTuple):
    """Bounds on the bytes that a hook's two fetches hold."""

    per_column: int
    per_element: int


def _add_in_parts(source: Source, emit: Hook, function: ir.Function, column: str, element: str) -> Fetched:
    late = set[object](function.parameters[3:])
    body, per_column = fetch_hook(source, function.body, column, [emit.batch, emit.vector], {emit.row, *late})
    body, per_element = fetch_hook(source, body, element, emit.parameters, late)
    fetched = (f"const Per{name.title()}& {name}" for name in (column, element))
    source.hook(ir.Function(function.name, function.parameters, body, function.returns), *fetched)
    if "codegen/hooks" not in source.headers:
        source.headers.insert(0, "codegen/hooks")
    return Fetched(per_column, per_element)


def add_score(source: Source, problem: Attention, lanes: int, may_be_solid: bool = False) -> Fetched:
    """The lanes past the last key get minus infinity. With `may_be_solid`, a flag after `acc` leaves out the masks."""
    emit, acc = Hook(source, problem.sizes[:3], lanes, in_range=True), Value(DType.f32, lanes, "acc")
    if lanes == 1:  # as an i64, a key's constant offset from the first of its tile folds into each load
        emit.vector = emit.parameters[2] = Symbol("vector'")
        emit.index = (*emit.index[:2], emit.vector)
    solid = [Value(DType.bool, 1, "solid")] * may_be_solid
    result = emit.returned(problem.score(emit.lower, *emit.index, acc, emit.mask, *solid))
    function = emit.function("score", [*emit.parameters, acc, *solid], result)
    return _add_in_parts(source, emit, function, "key", "pair")


def add_finish(
    source: Source,
    sizes: tuple[Dim, Dim, Dim],
    place: Callable[[Dim, Dim, Dim], Index],
    accumulators: dict[Instruction, Value],
    prepare: Callable[[Hook], object] = id,
) -> None:
    """The epilogue from these instructions on, whose values the template supplies."""
    lanes = next(iter(accumulators.values())).lanes
    emit, live = Hook(source, sizes, lanes, in_range=True), Value(DType.bool, 1, "live")
    emit.lower.live = live
    prepare(emit)
    for position, index, value in emit.lower.pushed(accumulators, place(*emit.index), emit.mask):
        emit.lower.store(position, index, value, emit.both(live, emit.mask))
    source.sizes(result_rows=sizes[1], result_vectors=sym.ceildiv(sizes[2], lanes))
    function = emit.function("finish", [*emit.parameters, *accumulators.values(), live])
    _add_in_parts(source, emit, function, "column", "element")


def add_epilogue(
    source: Source, sizes: tuple[Dim, Dim, Dim], place: Callable[[Dim, Dim, Dim], Index], dtype: DType, lanes: int
) -> None:
    """For a result of these `sizes` and `dtype`, where `place` gives an element's index in the anchor's dims."""
    add_finish(source, sizes, place, {source.group.anchor: Value(dtype, lanes, "acc")})


def add_product_epilogue(source: Source, problem: Matmul, lanes: int, prepare: Callable[[Hook], object] = id) -> None:
    """A gated product needs an even count of lanes, and stores half as many. `prepare` gets the emitter first."""
    (batch, m, n, _), dtype = problem.sizes, problem.a.dtype.accumulator
    if not problem.gates:
        return add_finish(
            source, (batch, m, n), problem.place, {source.group.anchor: Value(dtype, lanes, "acc")}, prepare
        )
    outer = problem.gates[0].dims[:-1]
    halves = {x: Value(dtype, lanes // 2, hint) for x, hint in zip(problem.gates, ("even", "odd"), strict=True)}
    add_finish(source, (batch, m, n // 2), lambda b, i, j: (*unflatten(b * m + i, outer), j), halves, prepare)
    source.member(f"GATED_FINISH(Vec<{dtype}, {lanes}>)")


def stores_along_rows(problem: Matmul) -> bool:
    """Whether a product's adjacent columns are adjacent in all of its outputs."""
    if problem.gates:
        return True
    group, lower = problem.group, Lowering(Emitter(), problem.group)
    batch, m, n = (Symbol(f"{name}'", extent=size) for name, size in zip(("batch", "m", "n"), problem.sizes))
    stores = lower.pushed({group.anchor: Value(group.anchor.dtype)}, problem.place(batch, m, n), None)
    offsets = (output_offset(group, position, index) for position, index, _ in stores)
    return all(sym.substitute(x, {n: 1}) - sym.substitute(x, {n: 0}) == 1 for x in offsets)


def fit(*sizes: Dim) -> Dim:
    """Nonnegative where a template can index these sizes."""
    return sym.minimum(0, *(LARGEST_SIZE - size for size in sizes))


def lies_along_rows(operand: MatrixBatch) -> bool:
    """Whether adjacent rows, and not adjacent columns, are adjacent in memory: then load it transposed."""
    return operand.layout is not None and operand.layout.column_stride != 1 and operand.layout.row_stride == 1
