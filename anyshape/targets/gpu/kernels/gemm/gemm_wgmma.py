"""The variants of GEMM and convolution on Hopper's warpgroup matrix instructions. See gemm_wgmma.hpp."""

from __future__ import annotations

from dataclasses import dataclass, replace

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.problems import Matmul, MatrixBatch
from anyshape.targets.gpu.codegen import costs, hooks
from anyshape.targets.gpu.codegen.source import Grid, Source
from anyshape.targets.gpu.kernels.families import Declined, Request, Tier, family
from anyshape.targets.gpu.kernels.gemm.wgmma_tiles import TILES, GemmWork, shortlist
from anyshape.targets.gpu.nvidia import instructions
from anyshape.targets.gpu.nvidia.tensor_map import TensorMap

_STEP_BYTES = 128  # of K in one stage: the width of the swizzle
_CACHED_BYTES = 16 << 20  # the largest B that stays in the L2 cache while A streams past
_BAND_ROWS = 1024


@dataclass(frozen=True)
class _TmaMatrices:
    """An operand that TMA can read: K is innermost, and every other stride is a multiple of 16 bytes."""

    operand: MatrixBatch
    input: int
    offset: Dim
    row_stride: Dim
    batch_stride: Dim

    @staticmethod
    def of(x: MatrixBatch) -> _TmaMatrices | None:
        batch = Symbol("batch'", extent=x.batch)
        if not (layout := x.layout) or layout.column_stride != 1:
            return None
        if not (line := sym.linear_in(layout.start(0 if x.batch == 1 else batch), batch)):
            return None
        row_stride = x.columns if x.rows == 1 else layout.row_stride
        if row_stride == 0 or not _aligned(x.dtype, row_stride, *line):
            return None
        return _TmaMatrices(x, layout.input, line[1], row_stride, line[0])

    def tiled(self, rows: int) -> TensorMap:
        x, batched = self.operand, self.batch_stride != 0
        dims = (x.columns, x.rows, x.batch if batched else 1)
        strides = (self.row_stride, self.batch_stride if batched else self.row_stride * x.rows)
        return TensorMap(self.input, x.dtype, self.offset, dims, strides, (_STEP_BYTES // x.dtype.size, rows, 1))

    def shuffled(self, rows: int) -> TensorMap:
        """Row `8q + 2j + e` of each 32 lands at `8j + 2q + e`."""
        x, box = self.operand, (_STEP_BYTES // self.operand.dtype.size, 2, 4, 4, rows // 32)
        strides = tuple(self.row_stride * step for step in (1, 8, 2, 32))
        return TensorMap(self.input, x.dtype, self.offset, (x.columns, 2, 4, 4, x.rows // 32), strides, box)


@dataclass(frozen=True)
class _TmaWindows:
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
    def of(problem: Matmul) -> _TmaWindows | None:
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
        if 0 in strides or not _aligned(x.dtype, x.shape.offset, dims[0], *strides[1:]):
            return None

        def pair(values: tuple[int, ...]) -> tuple[int, ...]:
            return (*values[::-1], 1)[:2]

        return _TmaWindows(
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
        box = (_STEP_BYTES // self.dtype.size, rows)
        return TensorMap(
            self.input, self.dtype, self.offset, self.dims, self.strides, box, (1, *self.steps, 1), self.corners
        )


def _aligned(dtype: DType, *amounts: Dim) -> bool:
    return all(sym.divides(16, amount * dtype.size) for amount in amounts)


def _operands(problem: Matmul) -> tuple[_TmaMatrices | _TmaWindows, _TmaMatrices]:
    a = _TmaWindows.of(problem) if problem.group.kind == "conv" else _TmaMatrices.of(problem.a)
    if not (a and (b := _TmaMatrices.of(problem.b))):
        raise Declined("needs operands that TMA can read: K innermost, and strides of whole 16 bytes")
    return a, b


def _must_be_positive(problem: Matmul) -> Dims:
    """A tensor map has no zero size or stride."""
    a, b = _operands(problem)
    return (*a.tiled(64).strides, *b.tiled(64).strides, *(a.dims if isinstance(a, _TmaWindows) else ()))


def _is_total(request: Request) -> bool:
    """Whether a tensor map is impossible only where the result is empty."""
    problem = Matmul.of(request.group)
    elements, amounts = sym.product(problem.sizes[:3]), _must_be_positive(problem)
    implied = all(sym.divides(atom, elements) for x in amounts for atom in sym.atoms(x))
    return implied and all(c > 0 for x in amounts for c in sym.terms(x).values())


def _describe_windows(source: Source, a: _TmaWindows) -> None:
    values = {"TAPS": a.taps, "STRIDE": a.steps, "DILATION": a.dilations, "PAD": [-c for c in a.corners[0]]}
    for at, axis in enumerate("XY"):
        source.define(**{f"{key}_{axis}": value[at] for key, value in values.items()})
    source.sizes(width=a.positions[0], height=a.positions[1])


@family("dot", "conv", tier=Tier.ASYNCHRONOUS, is_total=_is_total)
def gemm_wgmma(request: Request) -> list[Kernel]:
    problem, card = Matmul.of(request.group), request.card
    (batch, m, n, k), dtype = problem.sizes, problem.a.dtype
    if not (card.wgmma and (dtype.is_half or (dtype == DType.f32 and request.options.precision == "tf32"))):
        raise Declined(f"needs wgmma for {dtype}")
    if not (isinstance(k, int) and k > 0):
        raise Declined("needs a static K")
    a, b = _operands(problem)
    channels = int(sym.upper(a.dims[0])) if isinstance(a, _TmaWindows) else k
    step = _STEP_BYTES // dtype.size
    tap_steps = -(-channels // step)
    wide = b.batch_stride == 0 and sym.divides(32, n)
    work = GemmWork.of(problem, steps=k // channels * tap_steps, wide=wide)
    valid = sym.minimum(hooks.fit(batch, m, n), *(x - 1 for x in _must_be_positive(problem)))
    large, drafts = sym.upper(n) * k * dtype.size > _CACHED_BYTES, []
    for tile in [x for x in TILES if x.suits(work)] if request.options.all_variants else shortlist(work, card):
        source = request.source(str(tile), "kernels/gemm/gemm_wgmma")
        source.define(ROWS=tile.rows, COLUMNS=tile.columns, GROUPS=tile.groups, PING_PONG=tile.ping_pong)
        source.define(STAGES=tile.stages(work, card), SPLIT=tile.split, PAIRED=tile.paired, LANES_N=8 if wide else 2)
        source.define(MOVES_REGISTERS=tile.moves_registers, SPARE_BYTES=4 * tile.spare_registers)
        source.define(STEPS=work.steps, STEP_K=step, TAP_STEPS=tap_steps, CHANNELS=channels)
        source.define(BATCHED=batch != 1, B_BATCHED=b.batch_stride != 0, B_IS_WEIGHT=problem.group.constant[b.input])
        source.define(WINDOWS=isinstance(a, _TmaWindows), WHOLE_TILES_N=sym.divides(tile.columns, n))
        source.define(BAND=max(_BAND_ROWS // (tile.height * (1 + tile.paired)), 1) if large else 1)
        source.sizes(batches=batch, m=m, n=n)
        if isinstance(a, _TmaWindows):
            _describe_windows(source, a)
        else:
            source.define(A_BATCHED=a.batch_stride != 0)
        source.member(instructions.from_shared("multiply", dtype, tile.columns))
        hooks.add_product_epilogue(source, problem, 8 if wide else 2)
        b_map = b.shuffled(tile.columns // (1 + tile.paired)) if wide else b.tiled(tile.columns)
        grid = Grid(
            tile.blocks(work, UNITS),
            tile.threads,
            shared=tile.shared_bytes(work, card),
            cluster=tile.cluster,
            resident=tile.resident,
            maps={"a": a.tiled(tile.height).words, "b": b_map.words},
        )
        cost = costs.cost(tile, work, UNITS)
        if isinstance(a, _TmaWindows) and 4 * channels <= 3 * step:  # short rows copy slowly
            cost = replace(cost, counts=tuple(3 * count // 2 for count in cost.counts))
        drafts.append(source.draft("gemm_wgmma", grid, valid=valid, cost=cost))
    return drafts
