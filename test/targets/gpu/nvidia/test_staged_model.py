"""The mma.sync GEMM that cp.async feeds, run on the models of its instructions, and where a run picks it."""

import onnx
import pytest
from targets.gpu.drafts import unbuilt_kernels
from targets.gpu.nvidia.test_hopper_model import B, M, N, check, random

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.ops.tracing import Tracer
from anyshape.targets.codegen.group import UNITS

F16 = DType.f16


@pytest.mark.needs("g++")
def test_each_tile_with_a_transposed_b_and_rows_of_whole_8_bytes(tmp_path):
    tracer = Tracer()
    y = tracer.parameter("a", F16, [M, 260]).dot(tracer.parameter("b", F16, [260, 40]))
    check(tracer, y, [(1, 35)], tmp_path, 5, "<StagedGemm>", every=True, card="sm_80")


@pytest.mark.needs("g++")
def test_a_transposed_a_bytes_and_padded_windows(tmp_path):
    tracer = Tracer()

    def weight(dtype, *dims):
        return tracer.constant(random(dtype.numpy, dims))

    results = [
        tracer.parameter("a", DType.bf16, [N, 8 * M]).transpose((1, 0)).dot(tracer.parameter("b", DType.bf16, [N, 24])),
        tracer.parameter("c", DType.u8, [M, 400]).dot(weight(DType.i8, 37, 400).transpose((1, 0))),
        tracer(
            ops.Conv((2, 1), (1, 2), (1, 2), (0, 1)),
            tracer.parameter("x", F16, [B, M, N, 16]),
            weight(F16, 9, 3, 2, 16),
        ),
    ]
    check(tracer, results, [(2, 5, 9)], tmp_path, 3, r"_mma_64_staged\(", every=True, card="sm_80")


@pytest.mark.parametrize(("k", "n", "staged"), [(4096, 4096, True), (4095, 4096, False), (4096, 4092, False)])
def test_sizes_that_may_misalign_a_copy_are_left_to_the_loads(k, n, staged):
    graph = """<ir_version: 10, opset_import: ["": 21]>
        g (float16[m, k] a, float16[k, n] b) => (float16[m, n] y) {y = MatMul(a, b)}"""

    def value(x):
        return sym.evaluate(x, {y: 108 if y == UNITS else {"m": 4096, "k": k, "n": n}[y.name] for y in sym.symbols(x)})

    valid = [x for x in unbuilt_kernels("sm_80", onnx.parser.parse_model(graph)) if value(x.valid) >= 0]
    assert ("staged" in min(valid, key=lambda x: value(x.cost)).name) == staged
