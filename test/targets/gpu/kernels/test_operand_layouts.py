"""Operands that lie awkwardly, as those of real networks do, still reach the fastest families."""

import numpy as np
import pytest
from frontend.onnx_cases import parse
from onnx import numpy_helper
from targets.gpu.drafts import unbuilt_kernels

from anyshape.verify.programs import PROGRAMS


def families(graph, precision="fp16"):
    return {x.variant.partition("/")[0] for x in unbuilt_kernels("sm_90", graph, precision)}


def with_weight(text, *dims):
    graph = parse(text)
    graph.graph.initializer.append(numpy_helper.from_array(np.full(dims, 0.5, np.float32), "w"))
    return graph


@pytest.mark.parametrize("head", [13, 36])
def test_heads_of_any_size_use_the_matrix_cores(head):
    found = families(PROGRAMS[f"attention_head{head}_f16"].onnx(), None)
    assert "attention_mma" in found
    assert "attention_fma" not in found


def test_rows_whose_batch_is_innermost():
    text = "(float[64,256,b] x) => (y) {r = Relu(x) t = Transpose<perm = [2,1,0]>(r) y = MatMul(t, w)}"
    assert "gemm_wgmma" in families(with_weight(text, 64, 96))


def test_rows_that_are_cut_into_windows():
    text = """(float[b,2,7,2,7,64] x) => (y) <int64[4] s = {-1,7,7,64}>
        {r = Relu(x) t = Transpose<perm = [0,1,3,2,4,5]>(r) u = Reshape(t, s) y = MatMul(u, w)}"""
    assert "gemm_wgmma" in families(with_weight(text, 64, 256))


def test_keys_whose_stride_is_the_batch():
    text = """(float[m,b,3,64] q, float[n,b,3,64] k) => (y)
        {a = Relu(q) c = Relu(k) s = Transpose<perm = [1,2,0,3]>(a) t = Transpose<perm = [1,2,3,0]>(c)
         y = MatMul(s, t)}"""
    assert "gemm_wgmma" in families(parse(text))


def test_tiny_products_take_no_product_kernel():
    assert not any(x.startswith("gem") for x in families(PROGRAMS["tiny_products_f16"].onnx(), None))
