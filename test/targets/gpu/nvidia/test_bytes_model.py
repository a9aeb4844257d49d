"""NVIDIA's kernels for bytes, run on the models of their instructions. Every result must equal the interpreter's."""

import numpy as np
import pytest
from targets.gpu.nvidia.test_hopper_model import B, M, N, check, random

from anyshape import ops
from anyshape.compiler.dtype import DType
from anyshape.ops.tracing import Tracer

pytestmark = pytest.mark.needs("g++")
I8, U8 = DType.i8, DType.u8
MIXES = [(I8, I8), (I8, U8), (U8, I8), (U8, U8)]


def weight(tracer, dtype, *dims):
    return tracer.constant(random(dtype.numpy, dims))


def product(tracer, a, b, k, n):
    return tracer.parameter(f"x_{a}_{b}", a, [M, k]).dot(weight(tracer, b, n, k).transpose((1, 0)))


def test_each_kind_of_wgmma_tile_with_an_epilogue_of_bytes(tmp_path):
    """Scales that are powers of two keep it exact. Some results saturate at each end."""
    tracer = Tracer()
    y = product(tracer, U8, I8, 720, 160).cast(DType.f32) * tracer.constant([2**-11, 2**-12] * 80, DType.f32)
    y = (y + tracer.parameter("residual", I8, [M, 160]).cast(DType.f32)).apply("round")
    tiles = "64x64_split2|128x256_paired|128x96_pingpong"
    check(tracer, y.apply("max", -128).apply("min", 127).cast(I8), [(1, 131)], tmp_path, 3, tiles, every=True)


@pytest.mark.parametrize(
    ("card", "k", "kinds"), [("sm_90", 144, "64x32_r2|gemv4"), ("sm_80", 77, "mma_32"), ("sm_75", 77, "mma_32")]
)
def test_each_mix_of_signs(card, k, kinds, tmp_path):
    tracer = Tracer()
    results = [product(tracer, a, b, k, 37) for a, b in MIXES]
    check(tracer, results, [(1, 35)], tmp_path, 4 * len(kinds.split("|")), kinds, every=True, card=card)


def test_mma_with_transposed_operands_and_in_shares_of_k(tmp_path):
    tracer = Tracer()
    y = tracer.parameter("a", U8, [N, M]).transpose((1, 0)).dot(tracer.parameter("b", I8, [N, 45]))
    check(tracer, y, [(1, 67, 531)], tmp_path, 1, "mma_64_split", every=True, card="sm_80")


def test_convolutions_by_im2col_from_a_halo_and_of_a_thin_stem(tmp_path):
    tracer = Tracer()
    results = [
        tracer(conv, tracer.parameter(f"x{channels}", a, [B, M, N, channels]), weight(tracer, b, *dims, channels))
        for a, b, channels, dims, conv in [
            (U8, I8, 3, (32, 7, 7), ops.Conv((2, 2), (1, 1), (3, 3), (3, 3))),
            (I8, U8, 144, (32, 3, 2), ops.Conv((2, 1), (1, 2), (1, 2), (0, 1))),
            (U8, I8, 160, (64, 3, 3), ops.Conv((1, 1), (1, 1), (1, 1), (1, 1))),
            (I8, U8, 32, (35, 2, 3), ops.Conv((1, 1), (2, 2), (3, 3), (1, 1))),
        ]
    ]
    check(tracer, results, [(2, 5, 9)], tmp_path, 4, r"kernel[01]_64x32_r2|kernel[23]_halo", every=True)


def test_floats_become_bytes_by_saturating_instructions(tmp_path):
    tracer = Tracer()
    special = [np.nan, np.inf, -np.inf, 1e10, -1.3e7, 0.5, 1.5, 2.5, -0.5, -1.5, 127.5, -128.5, 254.5, 255.5, 7.9, -7.9]
    y = tracer.parameter("x", I8, [M, 16]).apply("min", 0).apply("max", -1).cast(DType.f32)
    y = y + tracer.constant(special, DType.f32)
    all_three = r"(?s)^(?=.*to_bytes<i8, false>)(?=.*to_bytes<u8, true>)(?=.*>\(rounded_plus)"
    parts = [y.cast(I8).cast(U8), y.apply("round").cast(U8), ((-y).apply("round") + 131).cast(U8)]
    check(tracer, tracer.concat(parts, 0), [(1, 9)], tmp_path, 1, all_three)
