"""A bias that depends only on how far a key lies from its query is stored as one number for each diagonal.

T5's relative positions are such a bias. Stored whole, it is more memory traffic than all the rest of attention.
"""

from __future__ import annotations

from functools import cache

from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.rewrite import transform
from anyshape.compiler.shape import Index
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.ops import Attention, Broadcast, Elementwise, Gather, View, Window
from anyshape.ops.folding import uniform_value
from anyshape.ops.positions import symbolic_element
from anyshape.ops.tracing import Tensor, Tracer

_MOST_STEPS = 200  # a formula of positions is short


class _NotDiagonal(Exception):
    """The bias may vary along a diagonal."""


class _Diagonals:
    """Computes a bias along a line, on which place 0 is the last query's first key."""

    def __init__(self, tracer: Tracer, bias: Instruction) -> None:
        *lead, queries, keys = bias.dims
        dims = (*lead, sym.maximum(sym.minimum(queries + keys - 1, queries * keys), 0))
        self._axes = {
            Symbol(f"axis{axis}'", extent=dim): tracer.iota(dim, axis, len(dims)) for axis, dim in enumerate(dims)
        }
        *outer, place = self._axes
        self._query, key = Symbol("query'", extent=queries), Symbol("key'", extent=keys)
        self._tracer, self._shifted, self._seen = (
            tracer,
            {key: place + self._query - (queries - 1)},
            dict[object, Tensor](),
        )

        @cache
        def element(x: Instruction, index: Index) -> Dim | None:
            return symbolic_element(x, index, element)

        self._element = element
        self.line = self._value(bias, (*outer, self._query, key)).broadcast(dims)

    def _position(self, position: Dim) -> Tensor:
        rest, total = sym.substitute(position, self._shifted), self._tracer.constant(0, DType.i64)
        for axis, numbers in self._axes.items():
            if not (line := sym.linear_in(rest, axis)) or sym.symbols(line[0]) & {self._query, *self._axes}:
                raise _NotDiagonal
            total, rest = total if line[0] == 0 else total + numbers * line[0], line[1]
        if self._query in sym.symbols(rest):
            raise _NotDiagonal
        return total + rest

    def _value(self, x: Instruction, index: Index) -> Tensor:
        if (x, index) not in self._seen:
            if len(self._seen) > _MOST_STEPS:
                raise _NotDiagonal
            self._seen[x, index] = self._computed(x, index)
        return self._seen[x, index]

    def _computed(self, x: Instruction, index: Index) -> Tensor:
        tracer = self._tracer
        if (position := self._element(x, index)) is not None:
            return self._position(position)
        if x.dtype.is_float and (number := uniform_value(x)) is not None:
            return tracer.constant(number, x.dtype)
        match x:
            case Instruction(View() as view, [source]):
                return self._value(source, view.source_index(index, source.dims))
            case Instruction(Elementwise() as op, inputs):
                operands = [self._value(y, index) for y in inputs]
                dims = tracer.broadcast_dims(*(y.dims for y in operands))
                return tracer(op, *(y.broadcast(dims) for y in operands))
            case Instruction(Gather(axis), [table, *indices]):
                end = axis + indices[0].shape.rank
                chosen = [self._value(y, index[axis:end]) for y in indices]
                before, after = (map(self._position, part) for part in (index[:axis], index[end:]))
                return Tensor(tracer, table).gather(0, *before, *chosen, *after)
        return Tensor(tracer, x).gather(0, *map(self._position, index)) if index else Tensor(tracer, x)


def _by_diagonals(extra: Instruction, tracer: Tracer) -> Instruction:
    bias = extra.inputs[0] if isinstance(extra.op, Broadcast) else extra
    (queries, keys), strides = bias.dims[-2:], bias.shape.strides[-2:]
    if 1 in (queries, keys) or 0 in strides or not bias.dtype.is_float:
        return extra
    try:
        line = _Diagonals(tracer, bias).line
    except _NotDiagonal:
        return extra
    rows = tracer(Window(line.rank - 1, queries, keys), line).slice(-2, queries - 1, queries, -1)
    return tracer.build(Broadcast(extra.dims), rows.ins)


def store_diagonals(module: Module) -> Module:
    def replace(ins: Instruction, inputs: list[Instruction], build: Builder) -> Instruction | None:
        if not isinstance(ins.op, Attention):
            return None
        extras, key_range = ins.op.split(inputs[3:])
        return build(ins.op, *inputs[:3], *(_by_diagonals(x, Tracer.on(build)) for x in extras), *key_range)

    return transform(module, replace)
