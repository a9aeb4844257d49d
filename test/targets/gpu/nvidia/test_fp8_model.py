"""NVIDIA's kernels for fp8, run on models of their instructions that cut each sum short, as the cards do."""

import itertools

import pytest
from targets.gpu.nvidia.test_hopper_model import RNG, B, M, N, check

from anyshape import ops
from anyshape.compiler.dtype import DType
from anyshape.ops.tracing import Tracer

pytestmark = pytest.mark.needs("g++")
E4M3, E5M2 = FORMATS = DType.e4m3, DType.e5m2


def small_integers(dtype, dims):
    """Their sums are exact, even in 13 bits."""
    return RNG.integers(-4, 5, dims).astype("f").astype(dtype)


def large_first(even):
    """A product starts with 2¹⁴, after which a short sum feels only even terms. The first `even` are such."""

    def draw(dtype, dims):
        x = small_integers("f", dims)
        x[:, :even] *= 2
        x[:, 0] = 128
        return x.astype(dtype)

    return draw


def weight(tracer, dtype, *dims):
    return tracer.constant(small_integers(dtype.numpy, dims))


def product(tracer, a, b, k, n):
    w = tracer.constant(large_first(0)(b.numpy, (n, k)))
    return tracer.parameter(f"x_{a}_{b}", a, [M, k]).dot(w.transpose((1, 0))) - 2**14


def test_wgmma_promotes_its_sums_and_requantises(tmp_path):
    """K has spans of five steps and four."""
    tracer = Tracer()
    y = product(tracer, E4M3, E4M3, 1136, 128) * tracer.constant([1, 4] * 64, DType.f32)
    tiles = "128x192_paired|64x128_pingpong"
    check(tracer, y.cast(E4M3), [(1, 131)], tmp_path, 2, tiles, every=True, draw=large_first(640))


@pytest.mark.parametrize(
    ("card", "k", "even", "kinds"), [("sm_90", 144, 144, "64x32_r2|kernel1_gemv4"), ("sm_89", 77, 32, "mma_32")]
)
def test_each_mix_of_formats(card, k, even, kinds, tmp_path):
    """mma.sync has its sums promoted after each instruction."""
    tracer = Tracer()
    results = [product(tracer, a, b, k, 21).cast(DType.i32) for a, b in itertools.product(FORMATS, repeat=2)]
    check(tracer, results, [(1, 19)], tmp_path, 4, kinds, every=True, card=card, draw=large_first(even))


def test_convolutions_by_im2col_from_a_halo_and_of_a_thin_stem(tmp_path):
    tracer = Tracer()
    results = [
        tracer(conv, tracer.parameter(f"x{channels}", E4M3, [B, M, N, channels]), weight(tracer, E4M3, *dims, channels))
        for channels, dims, conv in [
            (3, (32, 7, 7), ops.Conv((2, 2), (1, 1), (3, 3), (3, 3))),
            (144, (32, 3, 2), ops.Conv((2, 1), (1, 2), (1, 2), (0, 1))),
            (32, (35, 2, 3), ops.Conv((1, 1), (2, 2), (3, 3), (1, 1))),
        ]
    ]
    kinds = r"kernel[01]_64x32_r2|kernel2_halo"
    check(tracer, results, [(2, 3, 5)], tmp_path, 3, kinds, every=True, draw=small_integers)
