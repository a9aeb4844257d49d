"""Every kernel family fits the registers and the shared memory of each NVIDIA card, by what ptxas says of it.

A plain run checks the widest head on the smallest card. CI checks all the families on the cards that differ most.
"""

import os
import re

import pytest
from targets.gpu.drafts import distinct_kernels

from anyshape.targets.gpu import abi
from anyshape.targets.gpu.cards import CARDS

pytestmark = pytest.mark.needs("nvrtc")

WIDEST = ["attention_head256_f16"]
FAMILIES = """
    attention_head256_f32 causal_attention_head80_f16 linear_gelu_k1096_n40_f16 conv_c64_o64_taps3_f16
    dot_of_unknown_sizes_f32 residual_layer_norm_width768_f16 cumulative_sum_f32 top_k_largest1_f32
    gated_with_4_bits_k160_to_fp16 sum_of_messages_f16 planes_of_pixels_f16
""".split()  # noqa: SIM905
CASES = {"sm_75": WIDEST}
if os.environ.get("CI") == "true":  # the others differ from these only in having more room
    CASES = {"sm_75": WIDEST + FAMILIES, "sm_86": WIDEST + FAMILIES[:2], "sm_100": WIDEST, "sm_120": WIDEST + FAMILIES}
BYTES = [("sm_75", "quantized_conv_u8"), ("sm_86", "quantized_conv_u8"), ("sm_90", "quantized_linear_f32")]
BYTES += [("sm_89", "quantized_fp8_conv_f32"), ("sm_90", "quantized_fp8_linear_f32")]


def resources(card, source):
    """The bytes that a kernel spills, and its static shared memory."""
    from cuda.bindings import nvrtc

    program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.hip", 0, [], [])[1]
    architecture = f"-arch={card}{'a' * CARDS[card].wgmma}"
    options = [architecture.encode(), b"--std=c++17", b"-default-device", b"--minimal"]
    options += [b"--ptxas-options=-v", b"--no-cache"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    nvrtc.nvrtcGetProgramLog(program, log := bytes(nvrtc.nvrtcGetProgramLogSize(program)[1]))
    nvrtc.nvrtcDestroyProgram(program)
    assert not int(status) and b"are serialized" not in log, log.decode()
    spills = re.findall(rb"(\d+) bytes spill stores", log)
    assert spills, log.decode()
    return sum(map(int, spills)), sum(map(int, re.findall(rb"(\d+) bytes smem", log)))


@pytest.mark.parametrize(("card", "program"), [(card, x) for card, own in CASES.items() for x in own] + BYTES)
def test_kernels_fit_the_card(card, program):
    for name, (kernel, source) in distinct_kernels(card, [program]).items():
        spilled, shared = resources(card, source)
        assert spilled == 0, name
        assert shared + kernel.geometry[abi.SHARED] <= CARDS[card].shared, name


@pytest.mark.parametrize("card", [name for name, card in CARDS.items() if card.platform == "nvidia" and not card.wgmma])
def test_heads_of_256_get_the_matrix_cores(card):
    kernels = [kernel for kernel, _ in distinct_kernels(card, WIDEST).values()]
    assert "attention_mma" in {kernel.variant.partition("/")[0] for kernel in kernels}
    assert all(kernel.geometry[abi.SHARED] <= CARDS[card].shared for kernel in kernels)


def test_the_inspection_finds_a_spill():
    text = """extern "C" __global__ void __launch_bounds__(1024, 2) probe(volatile float* x) {
      float held[64];
      for (int i = 0; i < 64; ++i) held[i] = x[i];
      for (int i = 0; i < 64; ++i) x[i] = held[63 - i];
    }"""
    assert resources("sm_80", text)[0] > 0
