"""Dot, conv and attention groups as the problems that templates solve, with their load, score and epilogue hooks.

A hook takes flat indices, any one of which may hold a lane, and a mask that is false where they are out of range.
Loads give the operand's own type, and zero under a false mask.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.shape import Dims, Index, unflatten
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.ops.views import view_chain
from anyshape.targets.codegen.emitter import Emitter, Mask
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.ir import Value
from anyshape.targets.codegen.lowering import Lowering, located


def loaded(lower: Lowering, ins: Instruction, index: Index, mask: Mask) -> Value:
    """An element in its own type, and zero under a false mask."""
    value = lower.emit.cast(lower.value(ins, index, mask), ins.dtype)
    zeroed = mask is None or (located(lower.group, ins, index) and value.lanes >= mask.lanes)
    return value if zeroed else lower.emit.masked(mask, value, 0)


@dataclass(frozen=True)
class Layout:
    """Where a batch of matrices lies in one of the group's inputs, in elements."""

    input: int
    start: Callable[[Dim], Dim]  # of the matrix with a given batch index
    row_stride: Dim
    column_stride: Dim


@dataclass(frozen=True)
class MatrixBatch:
    """A batch of matrices. `place` maps (batch, row, column) to an index of `ins`, which may lie in padding."""

    group: Group
    ins: Instruction
    batch: Dim
    rows: Dim
    columns: Dim
    place: Callable[[Dim, Dim, Dim], Index]
    padding: tuple[Dims, Dims] | None = None

    @property
    def dtype(self) -> DType:
        return self.ins.dtype

    def present(self, lower: Lowering, batch: Dim, row: Dim, column: Dim) -> Mask:
        """The mask that is false in the padding."""
        return lower.within(self.place(batch, row, column), self.ins, *self.padding) if self.padding else None

    def load(self, lower: Lowering, batch: Dim, row: Dim, column: Dim, mask: Mask = None) -> Value:
        mask = lower.emit.both(mask, self.present(lower, batch, row, column))
        return loaded(lower, self.ins, self.place(batch, row, column), mask)

    def offset(self, batch: Dim, row: Dim, column: Dim) -> tuple[int, Dim] | None:
        """The input and offset of an element that is not in the padding, if it lies in memory as it is."""
        return located(self.group, self.ins, self.place(batch, row, column))

    @cached_property
    def layout(self) -> Layout | None:
        """The strides of the matrices, if they lie in memory, unpadded, with a fixed step along rows and columns."""
        batch, row, column = (
            Symbol(f"{name}'", extent=extent)
            for name, extent in (("batch", self.batch), ("row", self.rows), ("column", self.columns))
        )
        if self.padding or not (found := self.offset(batch, row, column)):
            return None
        if not (by_row := sym.linear_in(found[1], row)) or not (by_column := sym.linear_in(by_row[1], column)):
            return None
        if sym.symbols(by_row[0], by_column[0]) & {batch, column}:
            return None
        start = by_column[1]
        return Layout(found[0], lambda b: sym.substitute(start, {batch: b}), by_row[0], by_column[0])


def matrices(group: Group, ins: Instruction, transposed: bool = False) -> MatrixBatch:
    lead, step = ins.dims[:-2], -1 if transposed else 1
    rows, columns = ins.dims[-2:][::step]
    return MatrixBatch(
        group, ins, sym.product(lead), rows, columns, lambda b, i, j: (*unflatten(b, lead), *(i, j)[::step])
    )


@dataclass(frozen=True)
class Matmul:
    """`out[batch, m, n] = Σₖ a[batch, m, k] * b[batch, n, k]`. A convolution is one, with its groups as the batch."""

    group: Group
    a: MatrixBatch
    b: MatrixBatch
    place: Callable[[Dim, Dim, Dim], Index]  # of an output element, in the anchor's dims

    @staticmethod
    def of(group: Group) -> Matmul:
        ins = group.anchor
        if isinstance(ins.op, ops.Conv):
            return _convolution(group, ins, ins.op)
        out = matrices(group, ins)
        return Matmul(group, matrices(group, ins.inputs[0]), matrices(group, ins.inputs[1], True), out.place)

    @property
    def sizes(self) -> tuple[Dim, Dim, Dim, Dim]:
        """(batch, M, N, K)."""
        return self.a.batch, self.a.rows, self.b.rows, self.a.columns

    @cached_property
    def gates(self) -> list[Instruction]:
        """The product's even and odd columns, if its epilogue takes them in pairs, and otherwise nothing."""
        slices = [x for x in self.group.body if isinstance(x.op, ops.Slice) and view_chain(x)[0] is self.group.anchor]
        return sorted(slices, key=lambda x: x.shape.offset != 0)

    def finish(self, lower: Lowering, batch: Dim, m: Dim, n: Dim, total: Value, mask: Mask = None) -> None:
        """Run the epilogue on finished sums, and store."""
        lower.push(self.group.anchor, self.place(batch, m, n), total, mask)


def _convolution(group: Group, ins: Instruction, conv: ops.Conv) -> Matmul:
    x, w = ins.inputs
    pixels, taps, outs = ins.dims[:-1], w.dims[1:], w.dims[0] // conv.groups

    def window(g: Dim, m: Dim, k: Dim) -> Index:
        (image, *position), (*tap, channel) = unflatten(m, pixels), unflatten(k, taps)
        spatial = [conv.source(axis, p, t) for axis, (p, t) in enumerate(zip(position, tap))]
        return (image, *spatial, _grouped(g, conv.groups, taps[-1]) + channel)

    def channel(g: Dim, n: Dim) -> Dim:
        return _grouped(g, conv.groups, outs) + n

    padded = any(amount != 0 for amount in conv.before + conv.after)
    padding = ((0, *conv.before, 0), (0, *conv.after, 0)) if padded else None
    a = MatrixBatch(group, x, conv.groups, sym.product(pixels), sym.product(taps), window, padding)
    b = MatrixBatch(group, w, conv.groups, outs, a.columns, lambda g, n, k: (channel(g, n), *unflatten(k, taps)))
    return Matmul(group, a, b, lambda g, m, n: (*unflatten(m, pixels), channel(g, n)))


def _grouped(g: Dim, groups: int, size: Dim) -> Dim:
    return g * size if groups > 1 else 0


@dataclass(frozen=True)
class Attention:
    """`q[batch, M, D]`, `k[batch, N, D]` and `v[batch, N, E]`, where `batch` runs over the heads too.

    A kernel keeps a running maximum and sum for each row. To be right for every mask: subtract 0 while the maximum
    is still minus infinity, let NaN reach the sum, and leave the division to `normalized`.
    """

    group: Group
    folded: int = 1  # how many adjacent heads, which share their keys and values, count as one with all their queries

    @cached_property
    def op(self) -> ops.Attention:
        assert isinstance(self.group.anchor.op, ops.Attention)
        return self.group.anchor.op

    def _operand(self, position: int) -> MatrixBatch:
        x, count = self.group.anchor.inputs[position], self.folded
        if count == 1:
            return matrices(self.group, x)
        *outer, heads, rows, columns = x.dims
        lead, each = (*outer, heads // count), 1 if position else count

        def place(batch: Dim, row: Dim, column: Dim) -> Index:
            *before, head = unflatten(batch, lead)
            return (*before, head * count + row % each, row // each, column)

        return MatrixBatch(self.group, x, sym.product(lead), rows * each, columns, place)

    @cached_property
    def q(self) -> MatrixBatch:
        return self._operand(0)

    @cached_property
    def k(self) -> MatrixBatch:
        return self._operand(1)

    @cached_property
    def v(self) -> MatrixBatch:
        return self._operand(2)

    def with_heads_folded(self) -> Attention:
        """The same problem for a kernel that is to read the keys and values of grouped heads only once."""
        _, k, v = self.group.anchor.inputs[:3]
        heads = k.dims[-3] if k.shape.rank > 2 else 1

        def repeats(x: Instruction, count: int) -> bool:
            index = [Symbol(f"axis{axis}'", extent=dim) for axis, dim in enumerate(x.dims)]
            member, head = Symbol("member'", extent=count), Symbol("head'", extent=heads // count)
            found = located(self.group, x, (*index[:-3], head * count + member, *index[-2:]))
            return found is not None and member not in sym.symbols(found[1])

        counts = [n for n in range(heads, 1, -1) if heads % n == 0] if isinstance(heads, int) else []
        return Attention(self.group, next((n for n in counts if repeats(k, n) and repeats(v, n)), 1))

    @property
    def sizes(self) -> tuple[Dim, Dim, Dim, Dim, Dim]:
        """(batch, M, N, D, E)."""
        return self.q.batch, self.q.rows, self.k.rows, self.q.columns, self.v.columns

    @property
    def is_ranged(self) -> bool:
        return self.op.unmasked is not None

    @property
    def is_sloped(self) -> bool:
        """Whether the range of keys differs from query to query, as under a causal mask."""
        return self.is_ranged and any(x.shape.strides[-2] != 0 for x in self.group.anchor.inputs[-3:-1])

    @property
    def unmasked(self) -> Module:
        """The score function of the keys in a solid row's range."""
        return self.op.unmasked or self.op.score

    def key_range(self, lower: Lowering, batch: Dim, m: Dim) -> tuple[Value, Value, Value]:
        """A query's `first`, `stop` and `solid`, if the problem is ranged and has a key. The range holds a key."""
        emit, index = lower.emit, self.q.place(batch, m, 0)
        first, stop, solid = (lower.value(x, index) for x in self.group.anchor.inputs[-3:])
        keys = emit.cast(emit.value(sym.minimum(self.k.rows, int(DType.i32.highest))), DType.i32)
        first, stop = emit("max", first, 0), emit("min", stop, keys)
        holds = emit("lt", first, stop)
        first, stop = (
            emit.cast(x, DType.i64) for x in (emit("where", holds, first, 0), emit("where", holds, stop, keys))
        )
        return first, stop, emit("and", holds, solid)

    def score(
        self, lower: Lowering, batch: Dim, m: Dim, n: Dim, product: Value, mask: Mask = None, solid: Value | None = None
    ) -> Value:
        """The score that goes into the softmax, given `q · k`. Minus infinity under a false mask.

        Where `solid` is true, it is that of a key in a solid row's range.
        """
        index = self.q.place(batch, m, n)
        extras = [lower.value(x, index, mask) for x in self.op.split(self.group.anchor.inputs[3:])[0]]

        def applied(function: Module) -> Value:
            return lower.emit.cast(lower.apply(function, [product, *extras], mask), product.dtype)

        score = applied(self.op.score)
        if solid and self.op.unmasked:
            score = lower.emit("where", solid, applied(self.op.unmasked), score)
        return lower.emit.masked(mask, score, -float("inf"))

    def normalized(self, emit: Emitter, weighted: Value, weight: Value) -> Value:
        """Divide a weighted sum of values by its row's sum of weights."""
        if self.op.zero_nan_rows:
            counts: Mask = emit("lt", 0, weight)
        elif self.op.zero_masked_rows:
            counts = emit("not", emit("eq", weight, 0))
        else:
            counts = emit.below(0, self.k.rows)
        return emit.masked(counts, emit("mul", weighted, emit("div", 1, weight)), 0)

    def finish(self, lower: Lowering, batch: Dim, m: Dim, e: Dim, weighted: Value, weight: Value, mask: Mask) -> None:
        """Normalise, run the epilogue and store."""
        lower.push(self.group.anchor, self.q.place(batch, m, e), self.normalized(lower.emit, weighted, weight), mask)
