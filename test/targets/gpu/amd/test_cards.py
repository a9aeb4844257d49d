"""The verify programs for each AMD card: built by hipRTC and inspected, and run on the emulator.

Every program is built for all five cards. To run them all needs `--exhaustive`. Without it, gfx1100 and gfx1201 run the
programs that reach every template, and a share of the others. test/verify runs a share on emu:gfx942.
"""

import functools
import os
import shlex
import signal
import sys

import pytest
from models import onnx_model
from targets.gpu.amd import code_objects
from targets.gpu.drafts import distinct_kernels

import anyshape
from anyshape.targets.gpu import amd
from anyshape.targets.gpu.amd import compiler
from anyshape.targets.gpu.cards import CARDS, Card
from anyshape.targets.gpu.codegen.source import prelude
from anyshape.verify.programs import PROGRAMS

AMD = ["gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1201"]
NEEDS_NEWER = ["gfx950", "gfx1153"]  # than hipRTC 6.3.3
TEMPLATES = ["linear_gelu_k128_n192_f16", "conv_c64_o64_taps3_bf16", "gemm_transposed_a1_b0_f32"]
TEMPLATES += ["attention_with_padding_head64_f16", "causal_attention_head128_bf16", "attention_head80_f32"]
SHARE = 25  # a card runs one in so many of the others
BATCH = 28
ON_ATOMS = "typedef Atom<"  # what a template that uses the matrix cores says


def pytest_generate_tests(metafunc):
    if "program" in metafunc.fixturenames:
        everything = metafunc.config.getoption("exhaustive")
        cases = [
            (card, name)
            for number, name in enumerate(PROGRAMS)
            for card in (AMD if everything else ["gfx1100", "gfx1201"])
            if everything or name in TEMPLATES or number % SHARE == AMD.index(card) * SHARE // len(AMD)
        ]
        metafunc.parametrize(("card", "program"), cases)


def batches():
    """Each start of hipRTC costs as much as a kernel does, so programs are built many at a time."""
    names = list(PROGRAMS)
    for first in range(0, len(names), BATCH):
        for card in AMD:
            yield pytest.param(card, names[first : first + BATCH], id=f"{card}-from-{names[first]}")
    for card in CARDS.values():
        if card.platform == "amd" and card.name not in (*AMD, *NEEDS_NEWER):  # their near relatives get one program
            yield pytest.param(card.name, TEMPLATES if card.name == "gfx908" else ["dot_add_relu_f16"], id=card.name)


def check_kernels(card, programs, monkeypatch):
    monkeypatch.setattr(compiler, "_MOST_WORKERS", 1)  # other tests have the other cores, and a worker is slow to start
    monkeypatch.setattr(compiler, "_KERNELS_IN_A_UNIT", 64)
    family, kernels, faults = CARDS[card].matrix, distinct_kernels(card, programs), {}
    for program in set(programs) & set(TEMPLATES):
        on_matrix_cores = any(ON_ATOMS in source for name, (_, source) in kernels.items() if name.startswith(program))
        assert on_matrix_cores == (family == "mfma" or bool(family and program.endswith("16"))), program
    for multiplies in (False, True):
        sources = {name: source for name, (_, source) in kernels.items() if (ON_ATOMS in source) == multiplies}
        readable = multiplies and card not in NEEDS_NEWER  # by the older LLVM's disassembler
        codes = code_objects.read(amd.compile_sources(CARDS[card], list(sources.values())), disassemble=readable)
        for name in sources:
            faults[name] = codes[name].faults(CARDS[card])
            if readable:
                assert any(word.startswith(f"v_{family[:4]}_") for word in codes[name].instructions), name
                assert codes[name].instructions & {"ds_read_b128", "ds_load_b128"}, name
    assert not "\n".join(f"{name}: {', '.join(found)}" for name, found in faults.items() if found)


@pytest.mark.needs("hiprtc")
@pytest.mark.parametrize(("card", "programs"), list(batches()))
def test_compiles_with_no_spill_and_with_matrix_instructions(card, programs, monkeypatch):
    check_kernels(card, programs, monkeypatch)


@pytest.fixture
def newer_hiprtc(monkeypatch, tmp_path):
    """Debian sid's, which needs sid's C library, and so a worker that starts under that library's own loader."""
    folder = f"{os.path.abspath(os.environ['NEWER_HIPRTC'])}/usr/lib/x86_64-linux-gnu"
    command = shlex.join([f"{folder}/ld-linux-x86-64.so.2", "--library-path", folder, sys.executable])
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nunset ROCM_PATH\nexec {command} "$@"\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setattr(compiler, "library_path", lambda _: f"{folder}/libhiprtc.so.6")
    monkeypatch.setattr(compiler, "_identity", functools.cache(compiler._identity.__wrapped__))
    monkeypatch.setattr(compiler, "_idle", [])
    assert folder in compiler._identity()


@pytest.mark.needs("hiprtc", "newer-hiprtc")
@pytest.mark.parametrize("card", [*NEEDS_NEWER, "gfx1201"])
def test_a_newer_hiprtc_compiles_too(card, newer_hiprtc, monkeypatch):
    others = ["residual_layer_norm_width768_f16", "cumulative_sum_f32", "pointwise_chain_f16"]
    check_kernels(card, TEMPLATES[:1] if card == "gfx1153" else TEMPLATES + others, monkeypatch)


@pytest.mark.needs("hiprtc")
def test_a_hiprtc_that_cannot_do_without_its_header_is_told_that_it_is_too_old(monkeypatch):
    monkeypatch.setattr(compiler, "_NO_HEADERS", ("--hiprtc-flag-of-a-later-release",))
    with pytest.raises(anyshape.Error, match=r"hipRTC is too old: 6\.3 or later"):
        build(CARDS["gfx942"], "(int* out) {}")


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
            minus = Neg(high)    transposed = Concat<axis = 2>(minus, low)
            qc = Mul(q, c)    qs = Mul(transposed, s)    rotated = Add(qc, qs)
            scores = MatMul(rotated, k)    p = Softmax(scores)    y = MatMul(p, v)
        }}"""
    )
    kernels = [kernel for site in anyshape.compile(graph, "gpu:gfx1100").launches for kernel in site.kernels]
    codes = code_objects.read([kernel.binary for kernel in kernels])
    assert not [(x.name, faults) for x in kernels if (faults := codes[x.name].faults(CARDS["gfx1100"]))]


def build(card, text):
    return amd.compile_sources(card, [f"{prelude(card)}\nKERNEL(64, 1) probe{text}"])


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
        build(Card("gfx999", "amd", 64, 1 << 16, 1), "(int* out) {}")


@pytest.mark.needs("hiprtc")
def test_a_worker_that_was_killed_while_idle_is_replaced():
    build(CARDS["gfx942"], "(int* out) { *out = 2; }")
    (worker,) = compiler._idle
    os.kill(worker._process.pid, signal.SIGKILL)
    worker._process.wait()
    assert build(CARDS["gfx942"], "(int* out) { *out = 3; }")[0].startswith(b"\x7fELF")
