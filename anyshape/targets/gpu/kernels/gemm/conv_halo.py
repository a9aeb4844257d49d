"""Convolution of stride 1 with few outputs, from a tile and its halo in shared memory. See conv_halo.hpp."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.shape import Dims
from anyshape.targets.base import Cost, Kernel
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.problems import Matmul
from anyshape.targets.gpu.codegen import hooks
from anyshape.targets.gpu.codegen.source import Grid
from anyshape.targets.gpu.kernels.families import Declined, Request, Tier, family
from anyshape.targets.gpu.kernels.gemm.tma_operands import STEP_BYTES, TmaMatrices, is_aligned
from anyshape.targets.gpu.nvidia import instructions
from anyshape.targets.gpu.nvidia.rates import RATES
from anyshape.targets.gpu.nvidia.tensor_map import TensorMap

T = TypeVar("T")

_MOST_OUTPUTS = 128  # beyond which unfolded windows have arithmetic enough
_UNROLLED_TAPS = 25  # of one plane, or of one line of a larger one
_LARGEST_BOX = 256  # along any axis of a tensor map
_THREADS, _MOST_STAGES, _MBARRIER_BYTES = 320, 4, 256


def _xyz(values: tuple[T, ...], missing: T) -> tuple[T, ...]:
    """A value for each spatial axis, innermost first."""
    return (*values[::-1], missing, missing)[:3]


@dataclass(frozen=True)
class _Halo:
    """A convolution's geometry, along X, Y and Z."""

    channels: int
    taps: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]
    tile: tuple[int, int]

    @staticmethod
    def of(problem: Matmul) -> _Halo:
        conv, (x, w) = problem.group.anchor.op, problem.group.anchor.inputs
        assert isinstance(conv, ops.Conv)
        *taps, channels = (dim for dim in w.dims[1:] if isinstance(dim, int))
        pads = tuple(pad for pad in conv.before if isinstance(pad, int))
        if not (len(taps) == len(pads) == len(conv.strides) <= 3 and {*conv.strides} == {1}):
            raise Declined("needs static windows of stride 1, in up to three dims")
        if channels * x.dtype.size % 32 or x not in problem.group.body.parameters or x.shape.strides[-1] != 1:
            raise Declined("needs stored pixels of a multiple of 32 bytes")
        tile = (128, 1) if len(taps) == 1 or x.dims[-3] == 1 else (16, 8)
        halo = _Halo(channels, _xyz(tuple(taps), 1), _xyz(conv.dilations, 1), _xyz(pads, 0), tile)
        if halo.taps[0] * halo.taps[1] == 1 or halo.taps[0] > _UNROLLED_TAPS or max(halo.patch) > _LARGEST_BOX:
            raise Declined("needs a small window")
        return halo

    @property
    def patch(self) -> tuple[int, ...]:
        return tuple(side + (taps - 1) * dilation for side, taps, dilation in zip(self.tile, self.taps, self.dilations))

    @property
    def stage_bytes(self) -> int:
        return -(-self.patch[0] * self.patch[1] * STEP_BYTES // 1024) * 1024


def _pixel_map(problem: Matmul, halo: _Halo) -> TensorMap:
    x = problem.group.anchor.inputs[0]
    dims: Dims = (x.dims[-1], *_xyz(x.dims[1:-1], 1), x.dims[0])
    strides = [1, *_xyz(x.shape.strides[1:-1], 0), x.shape.strides[0]]
    for axis in range(1, 5):
        strides[axis] = strides[axis - 1] * dims[axis - 1] if dims[axis] == 1 else strides[axis]
    if 0 in strides or not is_aligned(x.dtype, x.shape.offset, *strides[1:]):
        raise Declined("needs strides of whole 16 bytes")
    position = problem.group.body.parameters.index(x)
    box = (STEP_BYTES // x.dtype.size, *halo.patch, 1, 1)
    return TensorMap(position, x.dtype, x.shape.offset, dims, tuple(strides[1:]), box)


@family("conv", tier=Tier.SPECIAL)
def conv_halo(request: Request) -> list[Kernel]:
    problem, card = Matmul.of(request.group), request.card
    (groups, m, n, k), dtype, anchor = problem.sizes, problem.a.dtype, request.group.anchor
    small = dtype.is_half or dtype.is_byte
    if not (card.wgmma and small and isinstance(k, int) and isinstance(n, int) and 0 < n <= _MOST_OUTPUTS):
        raise Declined(f"needs wgmma, 16-bit floats or bytes, and up to {_MOST_OUTPUTS} outputs")
    if dtype.is_fp8 and k > instructions.LONGEST_FP8_SUM:
        raise Declined("has no registers to promote long sums of fp8")
    assert isinstance(groups, int)
    halo, weights = _Halo.of(problem), TmaMatrices.of(problem.b)
    if not (weights and request.group.constant[weights.input]):
        raise Declined("needs constant weights")
    step = STEP_BYTES // dtype.size
    pixels, column_bytes = _pixel_map(problem, halo), -(-k // step) * STEP_BYTES
    wide = n % 32 == 0 and weights.can_shuffle()
    shares = [instructions.width(dtype, -(-n // parts)) for parts in (1, 2, 3)]
    widths = [x for x in (64, 32) if n % x == 0] if wide else shares
    room = card.shared - _MBARRIER_BYTES
    is_large = halo.taps[0] * halo.taps[1] > _UNROLLED_TAPS
    rings = 2 * halo.stage_bytes * (1 if is_large else 2)  # one warpgroup's many products cover the other's loads
    if not (columns := next((x for x in widths if x <= 64 and x * column_bytes + rings <= room), 0)):
        raise Declined("needs weights that fit in shared memory")
    stages = min((room - columns * column_bytes) // (2 * halo.stage_bytes), _MOST_STAGES)
    (width, height, depth), images, lanes = _xyz(anchor.dims[1:-1], 1), anchor.dims[0], 8 if wide else 2

    source = request.source("halo", "kernels/gemm/conv_halo")
    source.define(
        Sum=dtype.accumulator, DEPTH=step, CHANNELS=halo.channels, COLUMNS=columns, STAGES=stages, LANES_N=lanes
    )
    tables = {"TAPS": halo.taps, "DILATION": halo.dilations, "PAD": halo.pads, "TILE": halo.tile, "PATCH": halo.patch}
    source.define(**{f"{name}_{axis}": value for name, values in tables.items() for axis, value in zip("XYZ", values)})
    source.define(GROUPS=groups, OUTPUTS=n, LARGE=is_large)
    source.sizes(width=width, height=height, depth=depth, images=images)
    source.member(instructions.from_shared("multiply", dtype, columns, problem.b.dtype))
    hooks.add_product_epilogue(source, problem, lanes)

    tiles, across = (
        sym.ceildiv(width, halo.tile[0]) * sym.ceildiv(height, halo.tile[1]) * depth * images,
        groups * -(-n // columns),
    )
    units = sym.maximum(UNITS // across, 1)
    maps = {"x": pixels.words, "w": (weights.shuffled(columns) if wide else weights.tiled(columns)).words}
    shared = columns * column_bytes + 2 * stages * halo.stage_bytes + _MBARRIER_BYTES
    grid = Grid(sym.minimum(tiles, units), _THREADS, across, shared, resident=1, maps=maps)
    rounds = 16 * sym.ceildiv(tiles, units) * (sym.ceildiv(across, UNITS) if groups > 1 else 1)
    # A start, and the weights' KiB; then the busiest unit's stages, and the KiB that their products read.
    loads = rounds * halo.taps[2] * -(-halo.channels // step)
    counts = (16, columns * column_bytes // 64, loads, rounds * (k * dtype.size * (64 + columns) // 512))
    valid = sym.minimum(hooks.fit(m, tiles), *(x - 1 for x in (*pixels.dims, *pixels.strides)))
    return [source.draft("conv_halo", grid, valid=valid, cost=Cost(counts, RATES["conv_halo/halo"]))]
