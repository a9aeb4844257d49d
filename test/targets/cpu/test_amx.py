"""AMX's own machine code: on the hardware if this CPU has it, and otherwise on `amx_model.c`."""

import ctypes
import functools
import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
from models import check_tagger, onnx_model, tagger, tagger_inputs
from targets.cpu.test_compressed import product
from targets.cpu.test_kernels import b, check, conv, dot, fenced, k, kernel_names, m, n, noise, traced

import anyshape
from anyshape.api import fingerprints
from anyshape.api.model import build_of, executable_of
from anyshape.compiler.dtype import DType
from anyshape.driver.demo import encoder
from anyshape.ops.subgraphs import Round, loop
from anyshape.targets import cache
from anyshape.targets.codegen import native
from anyshape.targets.codegen.native import AMX, host
from anyshape.targets.cpu import memory
from anyshape.targets.cpu.codegen import intrinsics
from anyshape.verify.harness import Harness

bf16, i8, u8 = DType.bf16, DType.i8, DType.u8
FEATURES, IS_REAL, LIBC = dict(llvm.get_host_cpu_features()), host().features >= AMX, native._libc

pytestmark = [
    pytest.mark.needs("g++"),
    pytest.mark.skipif(not host().is_x86, reason="needs x86"),
    pytest.mark.skipif(bool(host().amx_refusal), reason=f"no model can stand in for real AMX: {host().amx_refusal}"),
]


@functools.cache
def amx_model():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("amx_model.c"), f"{folder}/amx_model.so"
        subprocess.run(["g++", "-xc", "-O2", "-march=native", "-shared", "-fPIC", source, "-o", library], check=True)
        return ctypes.CDLL(library, use_errno=True)


def move_to_host(*, amx, lacking="-"):
    """Have anyshape look at the CPU anew, and find such a one."""
    kept = {name: has for name, has in FEATURES.items() if lacking not in name}
    llvm.get_host_cpu_features = lambda: kept | dict.fromkeys(AMX, amx)
    host.cache_clear()
    fingerprints._installation.cache_clear()


def on_amx(test):
    """Run a test in a child process that has AMX, and whose weights and arena end at unreadable pages."""

    def child(model, arguments):
        memory.zeroed_bytes = lambda size: fenced(np.zeros(size + -size % 64, np.uint8))[:size]
        memory.Slab.zeros = lambda _, shape, dtype: fenced(np.zeros(shape, dtype))
        if model:
            assert model.install() == 0
            native._libc = model
        move_to_host(amx=True)
        test(**arguments)
        assert not model or ctypes.c_int64.in_dll(model, "configured_threads").value == 0

    @functools.wraps(test)
    def parent(**arguments):
        model = None if IS_REAL else amx_model()
        process = multiprocessing.get_context("fork").Process(target=child, args=(model, arguments))
        process.start()
        process.join()
        assert process.exitcode == 0, "the child failed: see its stderr"

    return parent


def instructions(model):
    return {name for kernel in build_of(model).kernels for name in re.findall(r"llvm\.x86\.(tdp\w+)", kernel.source)}


def variants_run(model, inputs):
    return [build_of(model).kernels[x.kernel].variant for x in executable_of(model).profile(inputs)]


def notes(model):
    return {note for kernel in build_of(model).kernels for note in kernel.notes}


# Products


@pytest.mark.parametrize(
    ("a", "w", "depth", "columns", "instruction"),
    [
        (bf16, bf16, 803, 149, "tdpbf16ps"),
        (bf16, bf16, 3105, 70, "tdpbf16ps"),
        (bf16, bf16, 64, 7, "tdpbf16ps"),
        (u8, i8, 803, 149, "tdpbusd"),
        (i8, u8, 33, 17, "tdpbsud"),
        (u8, i8, 6209, 32, "tdpbusd"),
        (i8, u8, 128, 600, "tdpbsud"),
    ],
    ids=str,
)
@on_amx
def test_packed_weights(a, w, depth, columns, instruction):
    program = traced(dot, [m, depth], noise([depth, columns], w), dtype=a)
    model = check(program, *((rows,) for rows in (0, 1, 2, 3, 4, 16, 17, 32, 33, 49, 291)))
    assert instructions(model) == {instruction}
    assert all("%ahead" in kernel.source for kernel in build_of(model).kernels)  # every variant reads them packed
    assert variants_run(model, [noise([4, depth], a)]) == ["dot_amx"]
    has_vectors = a == bf16 or intrinsics.multiplies_bytes(host())
    assert variants_run(model, [noise([3, depth], a)]) == ["dot" if has_vectors else "dot_amx"]


@pytest.mark.parametrize(("dtype", "instruction"), [(bf16, "tdpbf16ps"), (i8, "tdpbssd"), (u8, "tdpbuud")], ids=str)
@on_amx
def test_batches_of_two_inputs(dtype, instruction):
    sizes = (1, 1, 1, 1), (2, 0, 5, 4), (3, 9, 7, 17), (2, 65, 33, 601), (1, 6211, 33, 17), (2, 99, 2, 70)
    assert instructions(check(traced(dot, [b, m, k], [b, k, n], dtype=dtype), *sizes)) == {instruction}


@on_amx
def test_transposed_inputs():
    program = traced(lambda x, y: dot(x.transpose([1, 0]), y.transpose([1, 0])), [k, m], [13, k], dtype=bf16)
    assert instructions(check(program, (33, 5), (64, 37)))


@pytest.mark.parametrize(
    ("channels", "weights", "options", "dtypes"),
    [
        (3, (80, 7, 7, 3), {"stride": 2, "pad": 3}, (bf16, bf16)),
        (101, (20, 7, 7, 101), {"pad": 3}, (bf16, bf16)),
        (384, (33, 3, 3, 384), {"dilation": 2, "pad": 2}, (bf16, bf16)),
        (96, (120, 3, 3, 32), {"groups": 3}, (bf16, bf16)),
        (101, (20, 3, 3, 101), {"stride": 2}, (u8, i8)),
        (64, (70, 3, 3, 64), {}, (u8, i8)),
    ],
    ids=str,
)
@on_amx
def test_convolutions(channels, weights, options, dtypes):
    taps = noise(weights, dtypes[1])
    program = traced(lambda x, w: conv(x, w, **options), [b, m, n, channels], taps, dtype=dtypes[0])
    assert instructions(check(program, (1, 1, 1), (1, 1, 3), (2, 9, 14), (0, 4, 4)))


@on_amx
def test_padding_spreads_no_infinity_and_subnormals_count_as_zero():
    weights = np.full([35, 20], 2.0**100, bf16.numpy)
    weights[34, 19] = np.inf
    x = np.full([5, 35], 2.0**-100, bf16.numpy)
    x[1, 0], x[2, 34], x[3, :34] = np.inf, np.nan, 2.0**-130
    (y,) = anyshape.compile(traced(dot, [m, 35], weights, dtype=bf16), "cpu").run([x])
    np.testing.assert_array_equal(y.T, [[35, np.inf, np.nan, 1, 35]] * 19 + [[np.inf, np.inf, np.nan, np.inf, np.inf]])


@on_amx
def test_a_loop_and_a_lookup_read_the_same_packed_weights():
    weights = (noise([37, 37]) / 6).astype(bf16.numpy)

    def recur(x):
        def step(body, _, states):
            (h,) = states
            return Round([dot(h, h.tracer.constant(weights)).apply("tanh").cast(bf16)], [])

        return loop(x.tracer, 3, [x], step)[0]

    def tied(x, table):
        return dot(table.gather(0, (x.apply("abs") * 5).cast(DType.i64)), table.transpose([1, 0]))

    model = check(traced(recur, [m, 37], dtype=bf16), (1,), (5,))
    assert instructions(model) and "_resident" in kernel_names(model)
    assert instructions(check(traced(tied, [m], weights), (1,), (9,)))


@on_amx
def test_tiles_beside_narrower_vectors():
    """A hypervisor may hide AVX-512 and show AMX."""
    move_to_host(amx=True, lacking="avx512")
    assert instructions(check(traced(dot, [m, 77], noise([77, 99], bf16), dtype=bf16), (2,), (40,)))


@on_amx
def test_every_thread_configures_its_own_tiles():
    program, x = traced(dot, [m, 512], noise([512, 640], bf16), dtype=bf16), noise([200, 512], bf16)
    (alone,) = anyshape.compile(program, "cpu", threads=1).run([x])
    with ThreadPoolExecutor(3) as callers:
        for (y,) in callers.map(anyshape.compile(program, "cpu", threads=4).run, [[x]] * 3):
            np.testing.assert_array_equal(y, alone)


@on_amx
def test_compressed_weights_stay_on_vectors():
    model = check(product("int4", 20, 64, 32, dtype=bf16), (1, 13))
    assert not instructions(model) and notes(model) == {"a product without AMX: its weights are compressed"}


# Models


@on_amx
def test_zero_points_are_exact():
    model = onnx_model(
        """(uint8[batch, 40, h, w] x) => (y, z) {
            y = ConvInteger<pads = [1, 1, 1, 1]>(x, taps, x_zero, taps_zero)
            rows = Transpose<perm = [0, 2, 3, 1]>(x)
            z = MatMulInteger(rows, weight, x_zero, weight_zero)
        }""",
        taps=noise([50, 40, 3, 3], i8),
        weight=noise([40, 21], u8),
        x_zero=np.uint8(131),
        taps_zero=np.int8(-3),
        weight_zero=noise([21], u8),
    )
    compiled = check(anyshape.parse_onnx(model), (1, 1, 1), (2, 5, 7))
    assert {"conv_amx", "dot_amx"} <= set(variants_run(compiled, [noise([2, 40, 5, 7], u8)]))


@on_amx
def test_bf16_precision_puts_every_product_on_the_tiles():
    program = anyshape.parse_onnx(encoder())
    model = anyshape.compile(program, "cpu", precision="bf16")
    products = [x for x in model.launches if any(kernel.variant.startswith("dot") for kernel in x.kernels)]
    assert products and all(any(kernel.variant == "dot_amx" for kernel in x.kernels) for x in products)
    assert Harness.of(program, "bf16").sweep(model, 3).passed


# Hosts


def small_product():
    return traced(dot, [m, 70], noise([70, 33], bf16), dtype=bf16)


@on_amx
def test_it_can_be_switched_off():
    os.environ["ANYSHAPE_AMX"] = "off"
    model = check(small_product(), (9,))
    assert not instructions(model) and notes(model) == {"a product without AMX: ANYSHAPE_AMX is off"}


@on_amx
def test_vectors_serve_if_the_system_refuses():
    native._libc, native._XFEATURE_XTILEDATA = LIBC, 63  # which this very system refuses, with or without AMX
    model = check(small_product(), (9,))
    (note,) = notes(model)
    assert not instructions(model) and note.startswith("a product without AMX: the system refuses it (arch_prctl: ")
    assert not notes(anyshape.compile(tagger(), "cpu"))


@on_amx
def test_files_and_the_cache_move_between_hosts(tmp_path, caplog):
    os.environ["ANYSHAPE_CACHE"], cache.MODEL_LIMIT = str(tmp_path / "cache"), 1 << 30
    inputs = tagger_inputs(3, 7)

    def opened(name):
        caplog.clear()
        model = anyshape.load(tmp_path / name)
        check_tagger(model.run(inputs), inputs, tolerance=0.2)
        return bool(instructions(model)), "compiled for another CPU, with amx-bf16, amx-int8, amx-tile," in caplog.text

    for amx in (False, True):
        move_to_host(amx=amx)
        model = anyshape.compile(tagger(), "cpu", precision="bf16")
        assert bool(instructions(model)) == amx and not notes(model)
        model.save(tmp_path / ("tiles" if amx else "vectors"))
    anyshape.compile(tagger(), "cpu").save(tmp_path / "fp32")
    assert (opened("tiles"), opened("vectors")) == ((True, False), (False, False))
    move_to_host(amx=False)
    assert (opened("tiles"), opened("fp32")) == ((False, True), (False, False))
