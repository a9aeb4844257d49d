"""The variants of GEMM and convolution on Hopper's warpgroup matrix instructions. See gemm_wgmma.hpp."""

from __future__ import annotations

from dataclasses import replace

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Dims
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.group import UNITS, holds_unless_empty
from anyshape.targets.codegen.problems import Matmul
from anyshape.targets.gpu.codegen import costs, hooks
from anyshape.targets.gpu.codegen.source import Grid, Source
from anyshape.targets.gpu.kernels.families import Declined, Foreign, Request, Tier, family
from anyshape.targets.gpu.kernels.gemm.tma_operands import STEP_BYTES, TmaMatrices, TmaWindows
from anyshape.targets.gpu.kernels.gemm.wgmma_tiles import TILES, GemmWork, shortlist
from anyshape.targets.gpu.nvidia import instructions

_CACHED_BYTES = 16 << 20  # the largest B that stays in the L2 cache while A streams past
_BAND_ROWS = 1024


def _operands(problem: Matmul) -> tuple[TmaMatrices | TmaWindows, TmaMatrices]:
    a = TmaWindows.of(problem) if problem.group.kind == "conv" else TmaMatrices.of(problem.a)
    if not (a and (b := TmaMatrices.of(problem.b))):
        raise Declined("needs operands that TMA can read: K innermost, and strides of whole 16 bytes")
    return a, b


def _must_be_positive(problem: Matmul) -> Dims:
    """A tensor map has no zero size or stride."""
    a, b = _operands(problem)
    return (*a.tiled(64).strides, *b.tiled(64).strides, *(a.dims if isinstance(a, TmaWindows) else ()))


def _is_total(request: Request) -> bool:
    """Whether a tensor map is impossible only where the result is empty."""
    problem = Matmul.of(request.group)
    return all(holds_unless_empty(x - 1, sym.product(problem.sizes[:3])) for x in _must_be_positive(problem))


def _describe_windows(source: Source, a: TmaWindows) -> None:
    values = {"TAPS": a.taps, "STRIDE": a.steps, "DILATION": a.dilations, "PAD": [-c for c in a.corners[0]]}
    for at, axis in enumerate("XY"):
        source.define(**{f"{key}_{axis}": value[at] for key, value in values.items()})
    source.sizes(width=a.positions[0], height=a.positions[1])


@family("dot", "conv", tier=Tier.ASYNCHRONOUS, is_total=_is_total)
def gemm_wgmma(request: Request) -> list[Kernel]:
    problem, card = Matmul.of(request.group), request.card
    (batch, m, n, k), dtype = problem.sizes, problem.a.dtype
    as_tf32 = dtype == DType.f32 and request.options.precision == "tf32"
    if not (card.wgmma and (dtype.is_half or dtype.is_byte or as_tf32)):
        raise Foreign(f"needs wgmma for {dtype}")
    if not (isinstance(k, int) and k > 0):
        raise Declined("needs a static K")
    a, b = _operands(problem)
    channels = int(sym.upper(a.dims[0])) if isinstance(a, TmaWindows) else k
    step = STEP_BYTES // dtype.size
    tap_steps = -(-channels // step)
    wide = b.batch_stride == 0 and sym.divides(32, n)
    work = GemmWork.of(problem, steps=k // channels * tap_steps, wide=wide)
    valid = sym.minimum(hooks.fit(batch, m, n), *(x - 1 for x in _must_be_positive(problem)))
    large, drafts = sym.upper(n) * k * dtype.size > _CACHED_BYTES, []
    for tile in [x for x in TILES if x.suits(work)] if request.options.all_variants else shortlist(work, card):
        source = request.source(str(tile), "kernels/gemm/gemm_wgmma")
        source.define(Sum=dtype.accumulator)
        source.define(ROWS=tile.rows, COLUMNS=tile.columns, GROUPS=tile.groups, PING_PONG=tile.ping_pong)
        source.define(STAGES=tile.stages(work, card), SPLIT=tile.split, PAIRED=tile.paired, LANES_N=8 if wide else 2)
        source.define(MOVES_REGISTERS=tile.moves_registers, SPARE_BYTES=tile.prefetch_bytes(work))
        source.define(STEPS=work.steps, SPAN=tile.span(work), STEP_K=step, TAP_STEPS=tap_steps, CHANNELS=channels)
        source.define(BATCHED=batch != 1, B_BATCHED=b.batch_stride != 0, B_IS_WEIGHT=problem.group.constant[b.input])
        source.define(WINDOWS=isinstance(a, TmaWindows), WHOLE_TILES_N=sym.divides(tile.columns, n))
        source.define(BAND=max(_BAND_ROWS // (tile.height * (1 + tile.paired)), 1) if large else 1)
        source.sizes(batches=batch, m=m, n=n)
        if isinstance(a, TmaWindows):
            _describe_windows(source, a)
        else:
            source.define(A_BATCHED=a.batch_stride != 0)
        source.member(instructions.from_shared("multiply", dtype, tile.columns, problem.b.dtype))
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
        if isinstance(a, TmaWindows) and 4 * channels <= 3 * step:  # short rows copy slowly
            cost = replace(cost, counts=tuple(3 * count // 2 for count in cost.counts))
        drafts.append(source.draft("gemm_wgmma", grid, valid=valid, cost=cost))
    return drafts
