"""The verify programs for each AMD card: built by hipRTC and inspected, and run on the emulator.

Every program is built for all five cards. To run them all needs `--exhaustive`. Without it, gfx1100 and gfx1201 run the
programs that reach every template, and a share of the others. test/verify runs a share on emu:gfx942.
"""

import os
import signal

import pytest
from models import onnx_model
from targets.gpu import code_objects

import anyshape
from anyshape.targets.gpu import amd
from anyshape.targets.gpu.amd import compiler
from anyshape.targets.gpu.cards import CARDS, Card
from anyshape.targets.gpu.source import header
from anyshape.verify.programs import PROGRAMS

AMD = ["gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1201"]
TEMPLATES = ["linear_gelu_k128_n192_f16", "conv_c64_o64_taps3_bf16", "gemm_transposed_a1_b0_f32"]
TEMPLATES += ["attention_with_padding_head64_f16", "causal_attention_head128_bf16", "attention_head80_f32"]
SHARE = 25  # a card runs one in so many of the others


def pytest_generate_tests(metafunc):
    if "program" in metafunc.fixturenames:
        compiles = "compiles" in metafunc.function.__name__
        everything = compiles or metafunc.config.getoption("exhaustive")
        cards = AMD if everything else ["gfx1100", "gfx1201"]
        cases = [
            (card, name)
            for number, name in enumerate(PROGRAMS)
            for card in cards
            if everything or name in TEMPLATES or number % SHARE == AMD.index(card) * SHARE // len(AMD)
        ]
        if compiles:  # their near relatives get one program
            cases += [(x.name, "dot_add_relu_f16") for x in CARDS.values() if not (x.is_nvidia or x.name in AMD)]
        metafunc.parametrize(("card", "program"), cases)


@pytest.mark.needs("hiprtc")
def test_compiles_with_no_spill_and_with_matrix_instructions(card, program, monkeypatch):
    monkeypatch.setattr(compiler, "_MOST_WORKERS", 1)  # other tests have the other cores, and a worker is slow to start
    sample, family = PROGRAMS[program], CARDS[card].matrix
    model = anyshape.compile(sample.onnx(), f"gpu:{card}", precision=sample.precision)
    kernels = list(dict.fromkeys(kernel for site in model.launches for kernel in site.kernels))
    multiplies = any("Atom<T>" in kernel.source for kernel in kernels)
    codes, on_matrix_cores = code_objects.read([kernel.binary for kernel in kernels], disassemble=multiplies), []
    for kernel in kernels:
        code = codes[kernel.name]
        assert not code.faults(CARDS[card]), kernel.name
        if "Atom<T>" in kernel.source:
            assert any(word.startswith(f"v_{family[:4]}_f32") for word in code.instructions), kernel.name
            assert code.instructions & {"ds_read_b128", "ds_load_b128"}, kernel.name
            on_matrix_cores.append(kernel)
    if program in TEMPLATES:
        assert bool(on_matrix_cores) == (family == "mfma" or bool(family and program.endswith("16")))


@pytest.mark.needs("g++")
def test_is_right_on_the_emulator(card, program, pytestconfig):
    limits = {} if pytestconfig.getoption("exhaustive") else {"shapes": 7, "effort": 10**6}
    report = PROGRAMS[program].verify(f"emu:{card}", **limits)
    assert report.passed, str(report)


@pytest.mark.needs("hiprtc")
def test_long_hooks_do_not_spill():
    steps = " ".join(f"e{i + 1} = {op}(e{i})" for i, op in enumerate(["Cos", "Exp", "Sin", "Tan", "Sin", "Cos", "Tan"]))
    graph = onnx_model(
        f"""(float16[m, 64] a, float16[64, 256] w, float16[b, m, 64] q, float16[m, 64] c, float16[m, 64] s,
             float16[b, 64, n] k, float16[b, n, 64] v) => (float16[] e7, float16[] y) {{
            e0 = MatMul(a, w)    {steps}
            low, high = Split<axis = 2, num_outputs = 2>(q)
            minus = Neg(high)    turned = Concat<axis = 2>(minus, low)
            qc = Mul(q, c)    qs = Mul(turned, s)    rotated = Add(qc, qs)
            scores = MatMul(rotated, k)    p = Softmax(scores)    y = MatMul(p, v)
        }}"""
    )
    kernels = [kernel for site in anyshape.compile(graph, "gpu:gfx1100").launches for kernel in site.kernels]
    codes = code_objects.read([kernel.binary for kernel in kernels])
    assert not [(x.name, faults) for x in kernels if (faults := codes[x.name].faults(CARDS["gfx1100"]))]


def build(card, text):
    prelude = "\n".join([f"#define WAVE {card.wave}", *map(header, ["types", "amd", "common"])])
    return amd.compile_sources(card, [f"{prelude}\nKERNEL(64, 1) probe{text}"])


@pytest.mark.needs("hiprtc")
def test_the_inspection_finds_scratch_memory_and_a_narrow_argument():
    text = """(int* out, int at) {
      int local[999];
      for (int i = 0; i < at; ++i) local[out[i]] = i;
      *out = local[at];
    }"""
    code = code_objects.read(build(CARDS["gfx942"], text))["probe"]
    assert [fault.split(" is ")[0] for fault in code.faults(CARDS["gfx942"])] == [
        "private_segment_fixed_size",
        "an argument",
    ]


@pytest.mark.needs("hiprtc")
def test_bad_source_is_an_error_with_the_compilers_message():
    with pytest.raises(anyshape.Error, match=r"(?s)while compiling for gfx942.*undeclared identifier 'nothing'"):
        build(CARDS["gfx942"], "(int* out) { *out = nothing; }")


@pytest.mark.needs("hiprtc")
def test_a_crash_inside_hiprtc_is_an_error_and_the_next_compile_works():
    with pytest.raises(anyshape.Error, match="while compiling for gfx942, hipRTC crashed"):
        build(CARDS["gfx942"], "(int* out) {}\n#pragma clang __debug crash\n")
    assert build(CARDS["gfx942"], "(int* out) { *out = 1; }")[0].startswith(b"\x7fELF")


@pytest.mark.needs("hiprtc")
def test_a_card_that_hiprtc_does_not_know_is_an_error():
    with pytest.raises(anyshape.Error, match="while compiling for gfx999"):
        build(Card("gfx999", 64, 1 << 16), "(int* out) {}")


@pytest.mark.needs("hiprtc")
def test_a_worker_that_was_killed_while_idle_is_replaced():
    build(CARDS["gfx942"], "(int* out) { *out = 2; }")
    (worker,) = compiler._idle
    os.kill(worker._process.pid, signal.SIGKILL)
    worker._process.wait()
    assert build(CARDS["gfx942"], "(int* out) { *out = 3; }")[0].startswith(b"\x7fELF")
