"""The emulator behaves as a card does, and shows the faults that a card might hide."""

import ctypes
import os
import subprocess
import sys

import numpy as np
import pytest
from targets.gpu.raw_kernels import run_kernel

import anyshape
from anyshape.targets.gpu import emulator
from anyshape.targets.gpu.cards import CARDS
from anyshape.targets.gpu.emulator.compiler import runtime_library
from anyshape.targets.gpu.emulator.device import EmulatedDevice

pytestmark = pytest.mark.needs("g++")

REVERSE = """(int* out) {
  SHARED int values[256];
  values[thread_id()] = thread_id() + 1000 * block_x();
  %s
  out[256 * block_x() + thread_id()] = values[255 - thread_id()];
}"""
REVERSED = (np.arange(256)[::-1] + 1000 * np.arange(3)[:, None]).ravel()


def test_a_barrier_orders_shared_memory():
    run_kernel("gfx942", REVERSE % "barrier();", out := np.zeros(768, np.int32), threads=256, blocks=3)
    np.testing.assert_array_equal(out, REVERSED)


def test_a_missing_barrier_reads_poison():
    run_kernel("gfx942", REVERSE % "", out := np.zeros(256, np.int32), threads=256)
    assert (out[:128] == -1).all()


def test_the_portable_fibers_work_too(tmp_path):
    (path := tmp_path / "runtime.so").write_bytes(runtime_library(flags=["-DPORTABLE_FIBERS"]))
    device, out = EmulatedDevice(CARDS["gfx942"], ctypes.CDLL(path)), np.zeros(768, np.int32)
    run_kernel("gfx942", REVERSE % "barrier();", out, threads=256, blocks=3, device=device)
    np.testing.assert_array_equal(out, REVERSED)


@pytest.mark.parametrize(("card", "wave"), [("gfx942", 64), ("gfx1100", 32)])
def test_lanes_exchange_within_a_wave_of_the_cards_width(card, wave):
    text = "(int* out) { out[thread_id()] = __builtin_amdgcn_ds_bpermute(4 * (thread_id() + 1), thread_id()); }"
    run_kernel(card, text, out := np.zeros(128, np.int32), threads=128)
    np.testing.assert_array_equal(out, np.roll(np.arange(128).reshape(-1, wave), -1, axis=1).ravel())


def test_threads_that_have_left_hold_nobody_up_and_give_poison():
    text = """(int* out) {
      if (thread_id() >= 41) return;
      barrier();
      out[thread_id()] = shuffle_xor(thread_id(), 1);
    }"""
    run_kernel("gfx942", text, out := np.zeros(128, np.int32), threads=128)
    assert out.tolist() == [*(t ^ 1 for t in range(40)), -1, *[0] * 87]


def test_fresh_device_memory_is_poisoned_and_is_freed_only_once():
    device = emulator.open_device(0, CARDS["gfx942"])
    address = device.allocate(100)
    assert ctypes.string_at(address, 100) == b"\xff" * 100
    device.free(address)
    with pytest.raises(anyshape.Error, match="hipFree failed: invalid argument"):
        device.free(address)
    with pytest.raises(MemoryError):
        device.allocate(1 << 50)


def test_a_matrix_instruction_needs_its_whole_wave():
    text = """(float* out) {
      if (thread_id() != 5) *out = __builtin_amdgcn_mfma_f32_16x16x4f32(1.f, 1.f, Float4{}, 0, 0, 0)[0];
    }"""
    with pytest.raises(anyshape.Error, match="in the kernel probe, a matrix instruction needs every lane"):
        run_kernel("gfx942", text, np.zeros(1, np.float32), threads=64, headers=["kernels/tiles", "amd/atom_mfma"])


def test_rdna3_needs_its_operands_in_both_halves_of_the_wave():
    text = """(float* out) {
      const Half16 x = {_Float16(thread_id())};
      *out = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(x, x, Float8{})[0];
    }"""
    with pytest.raises(anyshape.Error, match="the halves of a wave disagree"):
        run_kernel("gfx1100", text, np.zeros(1, np.float32), threads=32, headers=["kernels/tiles", "amd/atom_wmma"])


def test_what_cannot_be_emulated_is_an_error(monkeypatch):
    program = anyshape.Program.parse("main(x: f32[n]) { %0 = pointwise[neg](x); return %0 }")
    with pytest.raises(anyshape.Error, match="AMD cards only"):
        anyshape.compile(program, "emu:sm_90")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(anyshape.Error, match=r"g\+\+ 12 or later on PATH"):
        anyshape.compile(program, "emu:gfx942")


# AddressSanitizer must be loaded before everything else, so these run in a process of their own.


def sanitized(script):
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    return subprocess.run([sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("statement", "report"),
    [
        ("out[thread_id() + 1] = 0;", "heap-buffer-overflow"),
        ("SHARED int tile[64]; int* volatile p = tile; p[thread_id() + 1] = 0;", "global-buffer-overflow"),
        ("out[0] = load<4>(out + 1)[0];", "misaligned address"),
    ],
)
def test_the_sanitizer_catches_a_planted_fault(statement, report):
    done = sanitized(f"""
import numpy as np
from targets.gpu.raw_kernels import run_kernel
run_kernel("gfx942", "(int* out) {{ {statement} }}", np.zeros(512, np.int32), threads={512 if "heap" in report else 64})
""")
    assert done.returncode != 0
    assert report in done.stderr


SANITIZED = {
    "gfx942": "conv_c5_o7_taps3_f16 attention_head13_f32 gather_innermost_i8",
    "gfx1100": "gemm_transposed_a1_b0_f16 causal_attention_head80_f16",
    "gfx1030": "weight_on_the_left_f32 residual_layer_norm_width37_f16",
}


def test_verify_programs_are_clean_under_the_sanitizer():
    done = sanitized(f"""
from anyshape.verify.programs import PROGRAMS
for card, names in {SANITIZED}.items():
    for name in names.split():
        report = PROGRAMS[name].verify("emu:" + card, shapes=6)
        assert report.passed, str(report)
        assert all(b"__asan_init" in site.kernels[0].binary for site in report.model.launches)
        print(name)
""")
    assert done.stdout.split() == " ".join(SANITIZED.values()).split(), done.stderr
