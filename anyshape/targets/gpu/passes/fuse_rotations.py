"""Put a rotary embedding in the epilogue of the product that makes its queries and keys.

A rotation is any elementwise function of a head's two halves, and of tables that all heads share. The weights' columns
are reordered so that each element lies beside its partner, as a gate does beside its value, and the epilogue stores
both where they belong. The product's other heads, such as the values, pass through.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, reduce
from typing import TypeAlias

import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.ir import Instruction, Module, Op, Result, merged_nodes
from anyshape.compiler.rewrite import transform
from anyshape.compiler.shape import Dims, Index, flatten
from anyshape.compiler.symbolic import Symbol
from anyshape.ops import Broadcast, Concat, Dot, Elementwise, Pointwise, Reshape, Slice, Transpose, View
from anyshape.ops.views import replaced, source_index, view_chain
from anyshape.passes.shared.outline import Cluster, outline
from anyshape.passes.shared.projections import Projection

_DEEPEST = 8  # instructions between the product and a rotation's result
_HALF_UNIT = 4  # elements, which an epilogue stores together


class _NoRotation(Exception):
    pass


@dataclass(frozen=True)
class _Table:
    element: Hashable  # what it holds, by which equal tables are known
    base: Instruction = field(compare=False)
    views: tuple[Op, ...] = field(compare=False)  # which give it a half's dims, with one head


@dataclass(frozen=True)
class _Applied:
    op: Op
    operands: tuple[_Term, ...]


_Term: TypeAlias = int | _Table | _Applied  # an int is the low or the high half of the head


@dataclass(frozen=True)
class _Formula:
    """Each half of a result, for heads of twice `half` in rows of these dims."""

    rows: Dims
    half: int
    terms: tuple[_Term, ...]


@dataclass(frozen=True)
class _Rotation:
    members: frozenset[Instruction]
    result: Instruction
    axis: int  # of the result's heads
    columns: range  # of the product
    formula: _Formula


def _element(x: Instruction, index: Index) -> Index:
    return source_index(view_chain(x)[1], index)


def _spelling(x: Instruction, index: Index, depth: int = 0) -> Hashable:
    """An element, traced back far enough to see that the halves of `cos(concat(angles, angles))` are equal."""
    x, index = view_chain(x)[0], _element(x, index)
    if isinstance(x.op, Elementwise) and depth < _DEEPEST // 2:
        return x.op, *(_spelling(operand, index, depth + 1) for operand in x.inputs)
    if isinstance(x.op, Concat):
        at = index[axis := x.op.axis]
        for part in x.inputs:
            if sym.provably_within(at, part.dims[axis]):
                return _spelling(part, replaced(index, axis, at), depth)
            at -= part.dims[axis]
    return x, index


class _Matcher:
    """Reads `y` as a rotation of `source`, with its heads along `axis`. `after` is all that depends on the source."""

    def __init__(self, y: Instruction, axis: int, source: Instruction, after: set[Instruction]) -> None:
        width, heads = y.dims[-1], y.dims[axis]
        if not (isinstance(width, int) and isinstance(heads, int) and width and heads and y.dtype == source.dtype):
            raise _NoRotation
        if width % (2 * _HALF_UNIT) or not sym.divides(width, source.dims[-1]):
            raise _NoRotation
        self.y, self.axis, self.source, self.after, self.half, self.heads = y, axis, source, after, width // 2, heads
        self.rows = y.dims[:axis] + y.dims[axis + 1 : -1]
        self.row = tuple(Symbol(f"row{at}'", extent=dim) for at, dim in enumerate(self.rows))
        self.head, self.place = Symbol("head'", extent=heads) if heads > 1 else 0, Symbol("place'", extent=self.half)
        self.cuts = [(Slice.along(y.dims, y.shape.rank - 1, at, self.half),) for at in (0, self.half)]
        self.members: set[Instruction] = set()
        self.starts: set[int] = set()

    def rotation(self) -> _Rotation:
        terms = tuple(self._term(self.y, cut, 0) for cut in self.cuts)
        if len(self.starts) != 1 or any(isinstance(term, _Table) for term in terms):
            raise _NoRotation
        columns = range(start := self.starts.pop(), start + self.heads * 2 * self.half)
        return _Rotation(frozenset(self.members), self.y, self.axis, columns, _Formula(self.rows, self.half, terms))

    def _term(self, x: Instruction, views: tuple[Op, ...], depth: int) -> _Term:
        """Of `x` under views that give it a half's dims."""
        if isinstance(x.op, View):
            return self._term(x.inputs[0], (x.op, *views), depth)
        viewed = reduce(lambda y, op: Instruction(op, (y,)), views, x)
        index = _element(viewed, (*self.row[: self.axis], self.head, *self.row[self.axis :], self.place))
        if x is self.source:
            return self._side(index)
        if x not in self.after and self.head not in sym.symbols(*index):
            return _Table(_spelling(x, index), x, (*views, Slice.along(viewed.dims, self.axis, 0, 1)))
        self.members.add(x)
        if x in self.after and depth < _DEEPEST:
            if isinstance(x.op, Elementwise):
                return _Applied(x.op, tuple(self._term(operand, views, depth + 1) for operand in x.inputs))
            if isinstance(x.op, Concat) and views in self.cuts and [y.dims for y in x.inputs] == [viewed.dims] * 2:
                return self._term(x.inputs[self.cuts.index(views)], (), depth + 1)
        raise _NoRotation

    def _side(self, index: Index) -> int:
        start = index[-1] - 2 * self.half * self.head - self.place
        same_row = flatten(index[:-1], self.source.dims[:-1]) == flatten(self.row, self.rows)
        if not (same_row and isinstance(start, int) and start % self.half == 0):
            raise _NoRotation
        self.starts.add(start - start % (2 * self.half))
        return start // self.half % 2


def _readers(module: Module, x: Instruction) -> Iterator[tuple[Instruction | None, Instruction]]:
    """What reads `x` or a view of it, which is None for an output, with that view."""
    if x in module.returned:
        yield None, x
    for user in module.users[x]:
        yield from _readers(module, user) if isinstance(user.op, View) else [(user, x)]


def _is_closed(module: Module, rotation: _Rotation, source: Instruction) -> bool:
    """Whether nothing else needs its columns as they were, or a value on its way."""

    def misses(x: Instruction) -> bool:
        column = _element(x, tuple(Symbol(f"i{at}'", extent=dim) for at, dim in enumerate(x.dims)))[-1]
        return sym.upper(column) < rotation.columns.start or sym.lower(column) >= rotation.columns.stop

    inner = (reader for x in rotation.members - {rotation.result} for reader, _ in _readers(module, x))
    outer = (x for reader, x in _readers(module, source) if reader not in rotation.members)
    return rotation.members.issuperset(inner) and all(map(misses, outer))


def _descendants(module: Module, source: Instruction) -> set[Instruction]:
    found = {source}
    for ins in module.instructions:
        if not found.isdisjoint(ins.inputs):
            found.add(ins)
    return found


def _rotations(module: Module, source: Instruction) -> list[_Rotation]:
    """Those that have the formula of the first. Each is the shortest run of instructions that ends past a concat."""
    near, found = [source], list[_Rotation]()
    for _ in range(_DEEPEST):
        readers = (reader for x in near for reader, _ in _readers(module, x))
        near = list(dict.fromkeys([*near, *(x for x in readers if x and isinstance(x.op, Elementwise | Concat))]))
    if not any(isinstance(x.op, Concat) for x in near):
        return []
    after = _descendants(module, source)
    for y, axis in [(x, at) for x in near[1:] for at in reversed(range(x.shape.rank - 1))]:
        try:
            rotation = _Matcher(y, axis, source, after).rotation()
        except _NoRotation:
            continue
        is_new = all(x.members.isdisjoint(rotation.members) and x.formula == rotation.formula for x in found)
        if is_new and any(isinstance(x.op, Concat) for x in rotation.members) and _is_closed(module, rotation, source):
            found.append(rotation)
    return found


def _tables(terms: Sequence[_Term]) -> Iterator[_Table]:
    for term in terms:
        if isinstance(term, _Table):
            yield term
        elif isinstance(term, _Applied):
            yield from _tables(term.operands)


def _with_tables_first(module: Module, dot: Instruction, formula: _Formula) -> Module:
    """The product and what follows from it wait for the tables, unless a size would then be bound too late."""
    needed, after = {dot, *(x.base for x in _tables(formula.terms))}, _descendants(module, dot)
    end = max(at for at, ins in enumerate(module.instructions, 1) if ins in needed)
    if any(ins.op.binds for ins in module.instructions[:end] if ins in after):
        return module
    early = sorted(module.instructions[:end], key=after.__contains__)
    return replace(module, instructions=(*early, *module.instructions[end:]))


def _packed(build: Builder, new: Callable[[Instruction], Instruction], formula: _Formula) -> dict[_Table, Instruction]:
    """Each table as `[*rows, 1, half]`. Those of a type lie side by side in a copy, so that loads are vectors."""
    dims, last, found = (*formula.rows, 1, formula.half), len(formula.rows) + 1, dict[_Table, Instruction]()
    for table in _tables(formula.terms):
        if table not in found:
            found[table] = build(Reshape(dims), reduce(lambda x, op: build(op, x), table.views, new(table.base)))
    large = [table for table in found if table.base.shape.elements != 1]
    for dtype in dict.fromkeys(table.base.dtype for table in large):
        if len(own := [table for table in large if table.base.dtype == dtype]) > 1:
            whole = build(Concat(last), *map(found.__getitem__, own))
            cuts = (Slice.along(whole.dims, last, at * formula.half, formula.half) for at in range(len(own)))
            found.update(zip(own, (build(cut, whole) for cut in cuts)))
    return found


def _rotated(
    build: Builder, new: Callable[[Instruction], Instruction], part: Projection, rotations: Sequence[_Rotation]
) -> tuple[Instruction, Instruction]:
    """The reordered product, and the projection's result as `[*rows, heads, width]` with the rotations applied."""
    formula, (dot, *_), count = rotations[0].formula, part.chain, part.weights.columns
    dims = (*formula.rows, count // (2 * formula.half), formula.half)
    order = np.arange(count).reshape(-1, 2, formula.half).transpose(0, 2, 1).ravel()
    weights = replace(part.weights, arrays=tuple(x[order] for x in part.weights.arrays))
    product = build(Dot(), new(dot.inputs[0]), weights.operand(build, dot.dims[:-2]))
    cuts = [Slice.along(dot.dims, dot.shape.rank - 1, side, count // 2, 2) for side in (0, 1)]
    halves = [part.finished(build, build(cut, product), order[side::2]) for side, cut in enumerate(cuts)]
    tables = _packed(build, new, formula)

    @cache
    def value(term: _Term) -> Instruction:
        if isinstance(term, _Applied):
            return build(term.op, *map(value, term.operands))
        if isinstance(term, int):
            return build(Reshape(dims), halves[term])
        return build(Broadcast(dims), tables[term])

    results = [value(term) for term in formula.terms]
    turns = [any(at in x.columns for x in rotations) for at in range(0, count, 2 * formula.half)]
    if not all(turns):
        mask = build(Broadcast(dims), build.constant(np.reshape(turns, (*(1,) * len(formula.rows), -1, 1))))
        results = [build(Pointwise("where"), mask, x, value(side)) for side, x in enumerate(results)]
    return product, build(Concat(len(dims) - 1), *results)


def _as_result(build: Builder, whole: Instruction, rotation: _Rotation) -> Instruction:
    (*order, heads, last), width = range(whole.shape.rank), 2 * rotation.formula.half
    order.insert(rotation.axis, heads)
    cut = Slice.along(whole.dims, heads, rotation.columns.start // width, len(rotation.columns) // width)
    return build(Transpose((*order, last)), build(cut, whole))


def fuse_rotations(module: Module) -> Module:
    parts = filter(None, (Projection.of(module, ins) for ins in module.instructions))
    found = {x.chain[-1]: (x, own) for x in parts if (own := _rotations(module, x.chain[-1]))}
    for part, rotations in found.values():
        module = _with_tables_first(module, part.chain[0], rotations[0].formula)
    position = {ins: number for number, ins in enumerate(module)}
    renamed = {x: x for x in module.parameters}
    products: dict[Instruction, Instruction] = {}  # by the concat that ends each one's group
    results: dict[Instruction, Instruction] = {}

    def rewrite(ins: Instruction, inputs: list[Instruction], build: Builder) -> Instruction:
        def new(x: Instruction) -> Instruction:
            return build(x.op, renamed[x.inputs[0]]) if isinstance(x.op, Result) else renamed[x]

        part, rotations = found.get(ins, (None, []))
        if part and all(position[x.base] < position[ins] for x in _tables(rotations[0].formula.terms)):
            members = sorted((x for own in rotations for x in own.members), key=position.__getitem__)
            build.nodes = merged_nodes([*part.chain, *members])
            product, whole = _rotated(build, new, part, rotations)
            products[whole], results[ins] = product, build(Reshape(ins.dims), whole)
            results.update({x.result: _as_result(build, whole, x) for x in rotations})
        return renamed.setdefault(ins, results.get(ins) or build.copy(ins, inputs))

    if not found:
        return module
    module = transform(module, rewrite)
    groups = (_descendants(module, x) - _descendants(module, whole) | {whole} for whole, x in products.items())
    return outline(module, [Cluster([x for x in own if not isinstance(x.op, View)], "dot") for own in groups])
