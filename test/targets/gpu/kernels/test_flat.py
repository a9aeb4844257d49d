"""Pointwise groups that are walked in their stored order, with 32-bit indices."""

import numpy as np
import pytest
from models import onnx_model
from targets.gpu.drafts import unbuilt_kernels

import anyshape
from anyshape.api.model import build_of, executable_of
from anyshape.compiler import symbolic as sym
from anyshape.verify.harness import chosen_kernels, poisoned_run

pytestmark = pytest.mark.needs("g++")

RNG = np.random.default_rng(0)
LAST = "y = Transpose<perm = [0, 2, 3, 1]>(t)"
BODIES = {
    "pixels": (3, f"t = Identity(x)  {LAST}"),
    "shuffle": (18, 'y = DepthToSpace<blocksize = 3, mode = "CRD">(x)'),
    "shuffled pixels": (8, f"t = DepthToSpace<blocksize = 2>(x)  {LAST}"),
    "folded pixels": (
        4,
        f"p = Concat<axis = 2>(x, x)  q = Concat<axis = 3>(p, p)  t = SpaceToDepth<blocksize = 2>(q)  {LAST}",
    ),
    "join": (2, "n = Neg(x)  y = Concat<axis = 3>(x, n, x)"),
    "mirror": (3, f"t = Slice(x, end, start, width, end)  {LAST}"),
    "planes resized": (11, 'y = Resize<mode = "nearest">(x, , scales)'),
    "rows gathered": (72, "t = Transpose<perm = [0, 2, 3, 1]>(x)  y = Gather<axis = 1>(t, picks)"),
}
CONSTANTS = {"scales": np.float32([1, 1, 1.5, 2]), "picks": np.int64([0, -1, 0])}
CONSTANTS |= {"end": np.int64([-1]), "start": np.int64([-99]), "width": np.int64([3])}


def graph_of(case, kind="float16"):
    channels, body = BODIES[case]
    return onnx_model(f"({kind}[b, {channels}, h, w] x) => ({kind}[] y) {{ {body} }}", **CONSTANTS)


def flat(kernels):
    return [x for x in kernels if x.variant.startswith("flat")]


@pytest.mark.parametrize(
    ("case", "kind", "dtype"),
    [*((x, "float16", "e") for x in BODIES), ("pixels", "uint8", "B"), ("join", "float", "f")],
)
def test_vectors_cross_rows_and_leave_tails(case, kind, dtype):
    model, reference = (anyshape.compile(graph_of(case, kind), target) for target in ("emu:gfx942", "ref"))
    executable, kernels = executable_of(model), build_of(model).kernels
    executable.costs.pin(flat(kernels))
    for b, h, w in [(1, 1, 1), (3, 17, 13), (1, 16, 32)]:
        inputs = [RNG.integers(0, 256, (b, BODIES[case][0], h, w)).astype(dtype)]
        (y,), overrun = poisoned_run(model, inputs, expected := reference.run(inputs))
        np.testing.assert_array_equal(y, expected[0])
        assert not overrun and flat(kernels[x.kernel] for x in executable.profile(inputs))


def test_a_bad_index_and_an_empty_table_are_errors():
    text = "(float[m, n] x, int64[p] i) => (float[m, p] y) { y = Gather<axis = 1>(x, i) }"
    model = anyshape.compile(onnx_model(text), "emu:gfx942")
    executable_of(model).costs.pin(pinned := flat(build_of(model).kernels))
    assert pinned
    for n, index in [(5, 5), (5, -6), (5, 1 << 32), (0, 0)]:
        with pytest.raises(anyshape.Error, match="out of range"):
            model.run([np.zeros((9, n), "f"), np.int64([0, index])])


def test_a_tensor_too_large_for_32_bits_gets_the_plain_walk():
    model = anyshape.compile(graph_of("pixels"), "emu:gfx942")
    symbols = {x.name: x for x in build_of(model).plan.symbols}
    for side, wanted in [(4, False), (512, True), (18900, True), (18920, False)]:
        assert bool(flat(chosen_kernels(model, {symbols["b"]: 1, symbols["h"]: side, symbols["w"]: side}))) == wanted


def test_the_hosts_reciprocals_divide_exactly():
    (kernel,) = flat(unbuilt_kernels("sm_90", graph_of("pixels")))
    reciprocal = kernel.geometry[-1]
    for side in (1, 3, 1024, 18899):
        value = sym.evaluate(reciprocal, dict.fromkeys(sym.symbols(reciprocal), side))
        top = (1 << 30) // side**2 * side**2
        assert [n * value >> 62 for n in (top - 1, top)] == [(top - 1) // side**2, top // side**2]


def test_a_sampled_image_is_copied_channels_last():
    text = "(float[b, {}, h, w] x, float[b, p, q, 2] g) => (float[] y) {{ y = GridSample(x, g) }}"
    for channels, copies in [(3, 0), (32, 2)]:
        kernels = unbuilt_kernels("sm_90", onnx_model(text.format(channels)), "fp16")
        assert sum(x.variant.startswith("transposes") for x in kernels) == copies


def test_a_thread_takes_all_of_a_short_row_that_is_pieced_together():
    (kernel,) = flat(unbuilt_kernels("sm_90", graph_of("folded pixels")))
    blocks = kernel.geometry[0]
    assert sym.evaluate(blocks, dict.fromkeys(sym.symbols(blocks), 64)) == 64**3 // 256
