"""Weights that stay compressed. A kernel that reads them decodes each element as part of its load."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Constant, Instruction, Op
from anyshape.compiler.shape import Index, Shape
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.ops.storage import STORAGE, Storage, unpack
from anyshape.ops.views import Broadcast, View, view_chain

WHOLE_CELLS = 16  # codes. A block that is a multiple of this starts at a 32-bit cell, whatever the storage type
_ROWS_AT_ONCE = 1 << 20  # elements; the reference decodes so many at a time, which keeps its steps in the cache


@dataclass(frozen=True)
class Dequantize(Op):
    """The matrix `(code - zero) * scale`, computed in fp32 and given as `dtype`.

    Each row of `cells` holds at least `columns` codes of a storage type. `scales` and `zeros` have an element for each
    `block` of a row. With `rounds_rows`, a product may round its other operand to 8 bits, in the same blocks.
    """

    storage: str
    columns: int
    block: int
    dtype: DType
    rounds_rows: bool = False

    @property
    def type(self) -> Storage:
        return STORAGE[self.storage]

    @property
    def blocks(self) -> int:
        return -(-self.columns // self.block)

    def block_of(self, column: Dim) -> Dim:
        return column // self.block if self.blocks > 1 else 0

    def shape(self, cells: Shape, scales: Shape, zeros: Shape) -> Shape:
        self.require(self.storage in STORAGE, "there is no storage type '{}'", self.storage)
        self.require(self.columns >= 0 < self.block and self.dtype.arithmetic == DType.f32, "bad attributes")
        holds = cells.rank == 2 and cells.dtype in (DType.u8, DType.i8, DType.u32)
        holds = holds and sym.lower(cells.dims[1]) * cells.dtype.size * 8 >= self.columns * self.type.bits
        self.require(holds, "the rows of {} do not hold {} codes of {}", cells, self.columns, self.storage)
        wanted = (cells.dims[0], self.blocks)
        self.require(scales.dims == zeros.dims == wanted, "{} and {} must have the dims {}", scales, zeros, wanted)
        return Shape.dense(self.dtype, (cells.dims[0], self.columns))

    def codes(self, cells: Array) -> Array:
        return unpack(cells, self.type.bits)[:, : self.columns]

    def evaluate(self, cells: Array, scales: Array, zeros: Array) -> Array:
        result = np.empty((len(cells), self.columns), self.dtype.numpy)
        step = _ROWS_AT_ONCE // (self.columns + 1) + 1
        for rows in (slice(first, first + step) for first in range(0, len(cells), step)):
            scale, zero = (
                x[rows].astype(np.float32).repeat(min(self.block, self.columns), 1)[:, : self.columns]
                for x in (scales, zeros)
            )
            result[rows] = (self.type.values[self.codes(cells[rows])] - zero) * scale
        return result


def repeated(build: Builder, value: Array) -> Instruction:
    """A constant, as a broadcast of one number if all its elements are that."""
    corner = value[(slice(1),) * value.ndim]
    if value.size > 1 and (value == corner).all():
        return build(Broadcast(value.shape), build.constant(corner.copy()))
    return build.constant(value)


def of_arrays(build: Builder, op: Dequantize, cells: Array, scales: Array, zeros: Array) -> Instruction:
    return build(op, build.constant(cells), repeated(build, scales), repeated(build, zeros))


def compressed(x: Instruction) -> Instruction | None:
    """The `Dequantize` of which `x` is a view."""
    base = view_chain(x)[0]
    return base if isinstance(base.op, Dequantize) else None


def is_compressed_weight(ins: Instruction) -> bool:
    return isinstance(ins.op, Dequantize) and all(isinstance(view_chain(x)[0].op, Constant) for x in ins.inputs)


def along_depth(weights: Instruction) -> tuple[Dequantize, Instruction] | None:
    """The `Dequantize` that is a product's weights, with its op first, if whole cells of it run along K."""
    source = view_chain(weights)[0]
    if isinstance(source.op, Dequantize) and source.op.block % WHOLE_CELLS == 0 and is_whole(weights, transposed=True):
        return source.op, source
    return None


def traced_index(x: Instruction) -> tuple[Index, Index]:
    """An index of `x` in new symbols, and the index beneath its views that stands there."""
    index: Index = tuple(0 if dim == 1 else Symbol(f"axis{at}'", extent=dim) for at, dim in enumerate(x.dims))
    source = index
    for view in reversed(view_chain(x)[1]):
        assert isinstance(view.op, View)
        source = view.op.source_index(source, view.inputs[0].dims)
    return index, source


def is_whole(x: Instruction, *, transposed: bool) -> bool:
    """Whether each matrix in `x` is all of one `Dequantize`, or of its transpose.

    The weights of a product are `transposed` where their codes and blocks run along K.
    """
    if not (base := compressed(x)) or x.shape.rank < 2:
        return False
    (index, source), step = traced_index(x), -1 if transposed else 1
    return x.dims[-2:][::step] == base.dims and index[-2:][::step] == source
