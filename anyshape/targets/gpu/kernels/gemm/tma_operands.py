"""How TMA reads the operands of a product or a convolution."""

from __future__ import annotations

from dataclasses import dataclass

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.targets.codegen.problems import Matmul, MatrixBatch
from anyshape.targets.gpu.nvidia.tensor_map import TensorMap

STEP_BYTES = 128  # of K in one stage: the width of the swizzle


@dataclass(frozen=True)
class TmaMatrices:
    """An operand that TMA can read: K is innermost, and every other stride is a multiple of 16 bytes."""

    operand: MatrixBatch
    input: int
    offset: Dim
    row_stride: Dim
    batch_stride: Dim

    @staticmethod
    def of(x: MatrixBatch) -> TmaMatrices | None:
        batch = Symbol("batch'", extent=x.batch)
        if not (layout := x.layout) or layout.column_stride != 1:
            return None
        if not (line := sym.linear_in(layout.start(0 if x.batch == 1 else batch), batch)):
            return None
        row_stride = x.columns if x.rows == 1 else layout.row_stride
        if row_stride == 0 or not is_aligned(x.dtype, row_stride, *line):
            return None
        return TmaMatrices(x, layout.input, line[1], row_stride, line[0])

    def tiled(self, rows: int) -> TensorMap:
        x, batched = self.operand, self.batch_stride != 0
        dims = (x.columns, x.rows, x.batch if batched else 1)
        strides = (self.row_stride, self.batch_stride if batched else self.row_stride * x.rows)
        return TensorMap(self.input, x.dtype, self.offset, dims, strides, (STEP_BYTES // x.dtype.size, rows, 1))

    def shuffled(self, rows: int) -> TensorMap:
        """Row `8q + 2j + e` of each 32 lands at `8j + 2q + e`."""
        x, box = self.operand, (STEP_BYTES // self.operand.dtype.size, 2, 4, 4, rows // 32)
        strides = tuple(self.row_stride * step for step in (1, 8, 2, 32))
        return TensorMap(self.input, x.dtype, self.offset, (x.columns, 2, 4, 4, x.rows // 32), strides, box)


@dataclass(frozen=True)
class TmaWindows:
    """A convolution in one or two dims that TMA can unfold. Pairs are (x, y)."""

    input: int
    dtype: DType
    offset: Dim
    dims: Dims  # channels, width, height, images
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
        if not (isinstance(conv, ops.Conv) and conv.groups == 1 and x in body.parameters and x.shape.rank in (3, 4)):
            return None
        taps = tuple(tap for tap in w.dims[1:-1] if isinstance(tap, int))
        upper = tuple(after - (tap - 1) * dilation for after, tap, dilation in zip(conv.after, taps, conv.dilations))
        corners = (*(-pad for pad in conv.before), *upper)
        if len(taps) != len(conv.strides) or not all(isinstance(c, int) and -128 <= c < 128 for c in corners):
            return None
        reach = max((tap - 1) * dilation for tap, dilation in zip(taps, conv.dilations))
        if max(conv.strides) > 8 or reach > 255 or x.shape.strides[-1] != 1 or not isinstance(x.dims[-1], int):
            return None
        dims, strides = list(x.dims[::-1]), list(x.shape.strides[::-1])
        if x.shape.rank == 3:
            dims.insert(2, 1)
            strides.insert(2, 0)
        for axis in range(1, 4):
            strides[axis] = strides[axis - 1] * dims[axis - 1] if dims[axis] == 1 else strides[axis]
        if 0 in strides or not is_aligned(x.dtype, x.shape.offset, dims[0], *strides[1:]):
            return None

        def pair(values: tuple[int, ...]) -> tuple[int, ...]:
            return (*values[::-1], 1)[:2]

        return TmaWindows(
            body.parameters.index(x),
            x.dtype,
            x.shape.offset,
            tuple(dims),
            tuple(strides[1:]),
            (*ins.dims[1:-1][::-1], 1)[:2],
            pair(taps),
            pair(conv.strides),
            pair(conv.dilations),
            corners=((*corners[: len(taps)][::-1], 0)[:2], (*upper[::-1], 0)[:2]),
        )

    def tiled(self, rows: int) -> TensorMap:
        box = (STEP_BYTES // self.dtype.size, rows)
        return TensorMap(
            self.input, self.dtype, self.offset, self.dims, self.strides, box, (1, *self.steps, 1), self.corners
        )


def is_aligned(dtype: DType, *amounts: Dim) -> bool:
    return all(sym.divides(16, amount * dtype.size) for amount in amounts)
