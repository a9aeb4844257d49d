"""NVIDIA's kernel for integer weights, run on the models of its instructions, and where a run picks it."""

import os
from dataclasses import replace

import numpy as np
import pytest
from targets.gpu.nvidia.test_hopper_model import RNG, M, check

from anyshape import ops
from anyshape.api.recipe import Recipe
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.ops.storage import pack
from anyshape.ops.tracing import Tracer
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.gpu.cards import CARDS
from anyshape.targets.gpu.kernels.gemm import gemm_compressed
from anyshape.targets.gpu.passes import decode_weights
from anyshape.targets.plan.costs import CostTable


def product(x, storage, block, n):
    """The scales are short enough for bf16, so the weights are the same however they are decoded."""
    tracer, op = x.tracer, ops.Dequantize(storage, x.dims[-1], block, x.dtype)
    bits, middle = op.type.bits, op.type.middle * op.type.signed
    codes, zeros = (RNG.integers(0, 1 << bits, (n, count), np.uint8) for count in (op.columns, op.blocks))
    scales = RNG.integers(-99, 99, (n, op.blocks)) / 2**12 if bits == 4 else RNG.integers(-7, 8, zeros.shape) / 2**12
    operands = pack(codes, bits), scales.astype("f"), (zeros - middle).view(np.int8) if middle else zeros
    return x.dot(tracer(op, *map(tracer.constant, operands)).transpose((1, 0)))


@pytest.mark.needs("g++")
@pytest.mark.parametrize("rows", [(4,), (16,)] + [(32,)] * (os.environ.get("CI") == "true"))
def test_each_type_block_and_tile_with_ragged_sizes(rows, monkeypatch, tmp_path):
    """With three units, these get 16, 32 and 64 columns. Some go round their ring, and one is gated."""
    monkeypatch.setitem(CARDS, "sm_80", replace(CARDS["sm_80"], units=3))
    monkeypatch.setattr(decode_weights, "_FEW_ROWS", np.inf)  # so that there is no other way to run
    monkeypatch.setattr(gemm_compressed, "_ROWS", rows)
    tracer = Tracer()
    long, brain, short = (
        tracer.parameter(f"x{k}", dtype, [M, k]) for dtype, k in [(DType.f16, 1700), (DType.bf16, 77), (DType.f16, 128)]
    )
    gate, value = (product(short, "uint4", 64, 131) for _ in range(2))
    results = [product(long, "int4", 32, 19), product(brain, "uint4", 16, 73), gate.apply("relu") * value]
    results += [product(long, "int8", 32, 9), product(short, "uint8", 128, 5)]
    check(tracer, results, [(1, rows[0] + 3)], tmp_path, 5, "gemm_compressed", card="sm_80")


@pytest.mark.parametrize(
    ("card", "rows", "wanted"),
    [("sm_90", 16, ["gemm_compressed"]), ("sm_90", 512, ["rows", "gemm_wgmma"]), ("gfx1100", 8, ["gemv_compressed"])],
)
def test_a_large_matrix_is_decoded_into_memory_only_for_many_rows(card, rows, wanted, monkeypatch):
    compiler = f"anyshape.targets.gpu.{CARDS[card].platform}.compile_sources"
    monkeypatch.setattr(compiler, lambda card, sources: [b""] * len(sources))
    tracer, op = Tracer(), ops.Dequantize("uint4", 4096, 128, DType.f16)
    types = [(DType.u32, 512), (DType.f16, 32), (DType.u8, 32)]
    w = tracer(op, *(tracer.parameter(f"w{dtype}", dtype, [4096, count]) for dtype, count in types))
    y = tracer.parameter("x", DType.f16, [M, 4096]).dot(w.transpose((1, 0)))
    build, sizes = Recipe.of(f"gpu:{card}").make(tracer.program([("y", y)])), {M: rows, UNITS: CARDS[card].units}
    ((choice, _),) = build.plan.uses
    _, kernels = choice.pick(CostTable(build.kernels), lambda x: sym.evaluate(x, sizes))
    assert [kernel.variant.partition("/")[0] for kernel in kernels] == wanted
