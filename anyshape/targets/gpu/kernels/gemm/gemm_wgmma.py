"""The variants of GEMM and convolution on Hopper's warpgroup matrix instructions. See gemm_wgmma.hpp."""

from __future__ import annotations

import math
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
from anyshape.targets.gpu.kernels.gemm import row_sums
from anyshape.targets.gpu.kernels.gemm.tma_operands import INSTRUCTION_BYTES, TmaMatrices, TmaWindows, swizzle_bytes
from anyshape.targets.gpu.kernels.gemm.wgmma_tiles import TILES, GemmWork, shortlist
from anyshape.targets.gpu.nvidia import instructions

_CACHED_BYTES = 16 << 20  # the largest B that stays in the L2 cache while A streams past
_BAND_ROWS = 1024
SHORTEST_TF32X3 = 128  # K. The error of FMA grows with it, and that of three products of tf32 hardly does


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
    pads = [-corner for corner in a.corners[0]]
    values = {"TAPS": (*a.taps, 1), "STRIDE": (*a.steps, 1), "DILATION": (*a.dilations, 1), "PAD": (*pads, 0)}
    source.define(**{f"{key}_{axis}": value for key, own in values.items() for axis, value in zip("XYZ", own)})
    source.sizes(**dict(zip(("width", "height", "depth"), (*a.positions, 1))))


@family("dot", "conv", row_sums.SUMMING, row_sums.NORMED, tier=Tier.ASYNCHRONOUS, is_total=_is_total)
def gemm_wgmma(request: Request) -> list[Kernel]:
    problem, card = Matmul.of(request.group), request.card
    (batch, m, n, k), dtype = problem.sizes, problem.a.dtype
    as_tf32 = dtype == DType.f32 and request.options.precision == "tf32"
    tf32x3 = dtype == DType.f32 and not as_tf32
    if not (card.wgmma and (dtype.is_half or dtype.is_byte or dtype == DType.f32)):
        raise Foreign(f"needs wgmma for {dtype}")
    if not (isinstance(k, int) and k > 0):
        raise Declined("needs a static K")
    if tf32x3 and k < SHORTEST_TF32X3:
        raise Declined(f"needs a K of {SHORTEST_TF32X3} to be as exact as FMA in fp32")
    a, b = _operands(problem)
    channels = a.channels if isinstance(a, TmaWindows) else k
    row_bytes = swizzle_bytes(channels * dtype.size)
    step = row_bytes // dtype.size
    tap_steps = -(-channels // step)
    work = GemmWork.of(
        problem, steps=k // channels * tap_steps, wide=b.can_shuffle(), tf32x3=tf32x3, row_bytes=row_bytes
    )
    is_folded = problem.group.kind in (row_sums.SUMMING, row_sums.NORMED)
    if is_folded and not work.wide:
        raise Declined("needs vectors of eight columns to fold a norm")
    most_rows = row_sums.MOST_ROWS if is_folded else hooks.LARGEST_SIZE
    coordinates = (x.last_coordinate for x in (a, b) if isinstance(x, TmaMatrices))
    valid = sym.minimum(hooks.fit(batch, n, *coordinates), most_rows - m, *(x - 1 for x in _must_be_positive(problem)))
    large, lanes, drafts = sym.upper(n) * k * dtype.size > _CACHED_BYTES, 8 if work.wide else 2, []
    spreads = not work.wide and hooks.stores_along_rows(problem)
    for tile in (
        [x for x in TILES if x.suits(work)] if request.options.all_variants else shortlist(work, card, most_rows)
    ):
        source = request.source(str(tile), "kernels/gemm/gemm_wgmma")
        source.define(Sum=dtype.accumulator, TF32X3=tf32x3, ROW_BYTES=row_bytes)
        source.define(ROWS=tile.rows, COLUMNS=tile.columns, GROUPS=tile.groups, PING_PONG=tile.ping_pong)
        source.define(STAGES=tile.stages(work, card), SPLIT=tile.split, PAIRED=tile.paired, LANES_N=lanes)
        source.define(SPREAD=math.gcd(tile.columns // 8, 8) if spreads else 1)
        source.define(MOVES_REGISTERS=tile.moves_registers, SPARE_BYTES=tile.prefetch_bytes(work))
        source.define(STEPS=work.steps, SPAN=tile.span(work), STEP_K=step, TAP_STEPS=tap_steps, CHANNELS=channels)
        source.define(DEPTH=-(-min(channels, step) * dtype.size // INSTRUCTION_BYTES), B_BATCH_ROWS=b.batch_rows or 0)
        source.define(BATCHED=batch != 1, B_IS_WEIGHT=problem.group.constant[b.input])
        source.define(WINDOWS=len(a.taps) if isinstance(a, TmaWindows) else 0)
        source.define(WHOLE_TILES_N=sym.divides(tile.columns, n), KEEPS_B=tile.keeps_b(work, card))
        source.define(
            BAND=max(_BAND_ROWS // (tile.height * (1 + tile.paired)), 1)
            if large and not tile.keeps_b(work, card)
            else 1
        )
        source.sizes(batches=batch, m=m, n=n)
        if isinstance(a, TmaWindows):
            _describe_windows(source, a)
        else:
            a.add_coordinate(source, "matrix_of_a")
        b.add_coordinate(source, "matrix_of_b")
        source.member(instructions.from_shared("multiply", dtype, tile.columns, problem.b.dtype))
        source.add_look_ahead()
        row_sums.add_hooks(source, problem)
        hooks.add_product_epilogue(source, problem, lanes, row_sums.prepare)
        b_map = (b.shuffled if work.wide else b.tiled)(tile.columns // (1 + tile.paired), row_bytes)
        a_map = a.tiled(sym.minimum(tile.height, m), row_bytes)
        grid = Grid(
            tile.blocks(work, card, UNITS),
            tile.threads,
            shared=tile.shared_bytes(work, card),
            cluster=tile.cluster,
            resident=tile.resident,
            maps={name: replace(x, as_tf32=as_tf32).words for name, x in (("a", a_map), ("b", b_map))},
        )
        cost = costs.cost(tile, work, UNITS)
        drafts.append(source.draft("gemm_wgmma", grid, valid=valid, cost=cost, overreach=b.overreach))
    return drafts
