"""What the main loops of GEMM and attention compile to. `python -m targets.gpu.amd.test_main_loops` prints a table."""

import functools
import os
from dataclasses import dataclass

import pytest
from models import normal, onnx_model
from targets.gpu.amd import code_objects
from targets.gpu.drafts import unbuilt_kernels

from anyshape.targets.gpu import amd
from anyshape.targets.gpu.cards import CARDS
from anyshape.verify.programs import PROGRAMS

pytestmark = pytest.mark.needs("hiprtc")

CHECKED = ["gfx942", "gfx1100", *["gfx90a", "gfx1201"] * (os.environ.get("CI") == "true")]
PRODUCT = onnx_model("(float16[m, 1024] x) => (float16[] y) { y = MatMul(x, w) }", w=normal(1024, 2048).astype("f2"))


@dataclass
class Loop:
    variant: str
    lines: list[str]
    registers: int

    def count(self, *prefixes):
        return sum(line.startswith(prefixes) for line in self.lines)

    @property
    def matrix(self):
        return self.count(*code_objects.MATRIX)

    @property
    def vector(self):
        return self.count("v_") - self.matrix

    @property
    def reads(self):
        return [line.split()[0] for line in self.lines if line.startswith(("ds_read", "ds_load"))]


@functools.cache
def loops(card, kind):
    graph = PRODUCT if kind == "gemm" else PROGRAMS["causal_attention_head64_f16"].onnx()
    kernels = [x for x in unbuilt_kernels(card, graph) if x.variant.startswith(f"{kind}_matrix")]
    codes = code_objects.read(amd.compile_sources(CARDS[card], [kernel.source for kernel in kernels]))
    assert not [(name, faults) for name, code in codes.items() if (faults := code.faults(CARDS[card]))]
    found = [Loop(x.variant, codes[x.name].main_loop(), codes[x.name].metadata["vgpr_count"]) for x in kernels]
    return sorted(found, key=lambda loop: loop.matrix)


@pytest.mark.parametrize("kind", ["gemm", "attention"])
@pytest.mark.parametrize("card", CHECKED)
def test_no_accumulator_is_copied_and_every_fragment_is_read_whole(card, kind):
    for loop in loops(card, kind):
        assert loop.matrix > 0 and loop.count("v_accvgpr") == 0, loop.variant
        assert {read[-5:] for read in loop.reads} == {"_b128"}, loop.variant


@pytest.mark.parametrize("kind", ["gemm", "attention"])
@pytest.mark.parametrize("card", CHECKED)
def test_a_steps_loads_are_all_under_way_before_any_is_waited_for(card, kind):
    for loop in loops(card, kind):
        loads = [at for at, line in enumerate(loop.lines) if line.startswith("global_load")]
        assert not [x for x in loop.lines[loads[0] : loads[-1]] if "vmcnt" in x or "loadcnt" in x], loop.variant


@pytest.mark.parametrize("card", CHECKED)
def test_the_largest_gemm_tile_does_little_but_multiply(card):
    loop = loops(card, "gemm")[-1]
    assert loop.matrix >= 32 and len(loop.reads) <= loop.matrix
    assert loop.vector <= (1 if CARDS[card].matrix == "mfma" else 2.5) * loop.matrix


@pytest.mark.parametrize("card", CHECKED)
def test_attention_takes_32_queries_a_wave_with_few_vector_instructions(card):
    loop = loops(card, "attention")[-1]
    assert loop.variant.endswith("_q32")
    assert loop.vector <= (6 if CARDS[card].matrix == "mfma" else 12) * loop.matrix


if __name__ == "__main__":
    for card in ("gfx942", "gfx1100", "gfx1201"):
        for x in (*loops(card, "gemm"), *loops(card, "attention")):
            cycles = code_objects.estimated_cycles(card, x.lines)
            print(f"| {card} | {x.variant} | {x.matrix} | {len(x.reads)} | {x.vector} | {x.registers} | {cycles} |")
