import numpy as np
import pytest
from targets.gpu.drafts import unbuilt_kernels

import anyshape
from anyshape.verify.programs import PROGRAMS


@pytest.mark.parametrize(
    ("name", "is_padded"),
    [
        ("linear_gelu_k131_n130_f16", True),
        ("conv_c20_o16_taps3_to_fp16", True),
        ("linear_gelu_k67_n45_f16", False),
        ("conv_c5_o7_taps3_f16", False),
    ],
)
def test_large_products_with_an_odd_depth_reach_the_fastest_kernels(name, is_padded):
    kernels = unbuilt_kernels("sm_90", PROGRAMS[name].onnx(), PROGRAMS[name].precision)
    assert any(x.variant.startswith("gemm_wgmma") for x in kernels) == is_padded


def test_the_padding_keeps_an_infinity_to_its_row_and_the_weights_come_back_from_a_file(tmp_path):
    graph = PROGRAMS["linear_gelu_k131_n130_f16"].onnx()
    anyshape.compile(graph, "emu:gfx942").save(tmp_path / "m.anyshape")
    x = np.random.default_rng(0).standard_normal((2, 9, 131)).astype(np.float16)
    x[0, 3, 0] = np.inf
    (got,), (want,) = anyshape.load(tmp_path / "m.anyshape").run([x]), anyshape.compile(graph, "ref").run([x])
    np.testing.assert_allclose(got, want, rtol=1e-2, atol=5e-3)
