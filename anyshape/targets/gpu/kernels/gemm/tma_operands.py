"""How TMA reads the operands of a product or a convolution."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.targets.codegen.problems import Matmul, MatrixBatch
from anyshape.targets.gpu.codegen.source import INT_MAX, Source
from anyshape.targets.gpu.nvidia.tensor_map import TensorMap

T = TypeVar("T")

STEP_BYTES = 128  # of K in one stage: the widest swizzle
INSTRUCTION_BYTES = 32  # of K in one wgmma
_REACH = {3: 256, 4: 256, 5: 32}  # the count of offsets that a tap may have along an axis, by the input's rank


@dataclass(frozen=True)
class TmaMatrices:
    """An operand that TMA can read: K is innermost, and every other stride is a multiple of 16 bytes.

    Where a batch does not lie evenly, as heads within rows do not, the map's outer axis steps through the input by 16
    bytes, and so reaches any matrix.
    """

    operand: MatrixBatch
    input: int
    offset: Dim
    row_stride: Dim
    batch_stride: Dim
    is_even: bool = True

    @staticmethod
    def of(x: MatrixBatch) -> TmaMatrices | None:
        batch = Symbol("batch'", extent=x.batch)
        if not (layout := x.layout) or layout.column_stride != 1:
            return None
        start, row_stride = layout.start(0 if x.batch == 1 else batch), x.columns if x.rows == 1 else layout.row_stride
        if row_stride == 0 or not is_aligned(x.dtype, row_stride, start):
            return None
        if line := sym.linear_in(start, batch):
            return TmaMatrices(x, layout.input, line[1], row_stride, line[0])
        return TmaMatrices.uneven(x, row_stride)

    @staticmethod
    def uneven(x: MatrixBatch, row_stride: Dim) -> TmaMatrices:
        assert x.layout
        return TmaMatrices(x, x.layout.input, 0, row_stride, 16 // x.dtype.size, is_even=False)

    @property
    def last_coordinate(self) -> Dim:
        """A bound on those along the outer axis."""
        whole = self.operand.group.body.parameters[self.input]
        last = whole.shape.address([dim - 1 for dim in whole.dims])
        return self.operand.batch if self.is_even else last // self.batch_stride

    def add_coordinate(self, source: Source, name: str) -> None:
        """The hook `int name(batch)`, which gives a matrix's place along the outer axis."""
        batch, layout = Symbol("batch'", 0, INT_MAX, extent=self.operand.batch), self.operand.layout
        assert layout
        place: Dim = batch if self.batch_stride != 0 else 0
        if not self.is_even:
            place = layout.start(batch) // self.batch_stride
        printer = source.printer
        source.member(f"DEVICE int {name}({printer.declaration(batch)}) const {{ return {printer.dim(place)}; }}")

    def tiled(self, rows: Dim, row_bytes: int = STEP_BYTES) -> TensorMap:
        x, batched = self.operand, self.batch_stride != 0
        dims = (x.columns, x.rows, (x.batch if self.is_even else INT_MAX) if batched else 1)
        strides = (self.row_stride, self.batch_stride if batched else self.row_stride * x.rows)
        return TensorMap(self.input, x.dtype, self.offset, dims, strides, (row_bytes // x.dtype.size, rows, 1))

    @property
    def batch_rows(self) -> int | None:
        """The rows from one matrix to the next, if a shuffled map can take the batch as one matrix."""
        rows = self.operand.rows
        if self.batch_stride == 0:
            return 0
        return (
            rows if isinstance(rows, int) and rows % 32 == 0 and self.batch_stride == rows * self.row_stride else None
        )

    def shuffled(self, rows: int, row_bytes: int = STEP_BYTES) -> TensorMap:
        """Row `8q + 2j + e` of each 32 lands at `8j + 2q + e`. It reads the last 32 whole, as `overreach` tells."""
        x, box = self.operand, (row_bytes // self.operand.dtype.size, 2, 4, 4, rows // 32)
        strides = tuple(self.row_stride * step for step in (1, 8, 2, 32))
        groups = sym.ceildiv(x.rows, 32) * (x.batch if self.batch_rows else 1)
        return TensorMap(self.input, x.dtype, self.offset, (x.columns, 2, 4, 4, groups), strides, box)

    def can_shuffle(self) -> bool:
        """Only weights have memory after them that may be read."""
        x = self.operand
        is_weight = x.group.constant[self.input] and isinstance(x.rows * self.row_stride, int)
        return self.batch_rows is not None and sym.divides(8 if is_weight else 32, x.rows)

    @property
    def overreach(self) -> int:
        """The bytes past the operand's end that its shuffled map reads, if it can have one."""
        x = self.operand
        if sym.divides(32, x.rows) or not self.can_shuffle():
            return 0
        return int(sym.upper(-x.rows % 32 * self.row_stride)) * x.dtype.size


@dataclass(frozen=True)
class TmaWindows:
    """A convolution that TMA can unfold. Values for each spatial axis are (x, y) or (x, y, z)."""

    input: int
    dtype: DType
    offset: Dim
    channels: int  # of a group
    dims: Dims  # the channels, the spatial axes and the images
    strides: Dims
    positions: Dims
    taps: tuple[int, ...]
    steps: tuple[int, ...]
    dilations: tuple[int, ...]
    corners: tuple[Dims, Dims]

    @staticmethod
    def of(problem: Matmul) -> TmaWindows | None:
        ins, body = problem.group.anchor, problem.group.body
        conv, (x, w) = ins.op, ins.inputs
        if not (isinstance(conv, ops.Conv) and x in body.parameters and x.shape.rank in _REACH):
            return None
        *taps, channels = (dim for dim in w.dims[1:] if isinstance(dim, int))
        reaches = [(tap - 1) * dilation for tap, dilation in zip(taps, conv.dilations)]
        lower, upper = [-pad for pad in conv.before], [pad - reach for pad, reach in zip(conv.after, reaches)]
        limit, size = _REACH[x.shape.rank], channels * x.dtype.size
        if len(taps) != len(conv.strides) or max(conv.strides) > 8 or max(reaches) >= limit:
            return None
        if not all(isinstance(corner, int) and -limit <= 2 * corner < limit for corner in lower + upper):
            return None
        if conv.groups > 1 and size % (STEP_BYTES if size > STEP_BYTES else INSTRUCTION_BYTES):
            return None  # it would multiply the next group's channels

        def inside_out(values: Sequence[T], missing: T) -> tuple[T, ...]:
            return (*values[::-1], *[missing] * (len(values) == 1))

        dims = (x.dims[-1], *inside_out(x.dims[1:-1], 1), x.dims[0])
        strides = [x.shape.strides[-1], *inside_out(x.shape.strides[1:-1], 0), x.shape.strides[0]]
        for axis in range(1, len(dims)):
            strides[axis] = strides[axis - 1] * dims[axis - 1] if dims[axis] == 1 else strides[axis]
        if strides[0] != 1 or 0 in strides or not is_aligned(x.dtype, x.shape.offset, channels, *strides[1:]):
            return None
        return TmaWindows(
            body.parameters.index(x),
            x.dtype,
            x.shape.offset,
            channels,
            dims,
            tuple(strides[1:]),
            inside_out(ins.dims[1:-1], 1),
            inside_out(taps, 1),
            inside_out(conv.strides, 1),
            inside_out(conv.dilations, 1),
            corners=(inside_out(lower, 0), inside_out(upper, 0)),
        )

    def tiled(self, rows: Dim, row_bytes: int = STEP_BYTES) -> TensorMap:
        box = (row_bytes // self.dtype.size, rows)
        return TensorMap(
            self.input, self.dtype, self.offset, self.dims, self.strides, box, (1, *self.steps, 1), self.corners
        )


def is_aligned(dtype: DType, *amounts: Dim) -> bool:
    return all(sym.divides(16, amount * dtype.size) for amount in amounts)


def swizzle_bytes(size: int) -> int:
    """The bytes of a row in shared memory, for rows of `size` in memory. TMA is slow to fill the rest with zeros."""
    return min(max(1 << (size - 1).bit_length(), INSTRUCTION_BYTES), STEP_BYTES)
