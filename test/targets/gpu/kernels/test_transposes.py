"""Pointwise groups that transpose through shared memory."""

import numpy as np
import pytest
from models import normal, onnx_model
from targets.gpu.drafts import unbuilt_kernels

import anyshape
from anyshape.api.model import build_of, executable_of
from anyshape.verify.programs import PROGRAMS

pytestmark = pytest.mark.needs("g++")

TURN = "Transpose<perm = [0, 2, 1]>"
BODIES = {
    "an operand": f"y = {TURN}(x)",
    "one of two operands": f"t = {TURN}(x)  y = Max(t, z)",
    "a result": f"a = Abs(x)  y = {TURN}(a)",
    "an operand that is also read elsewhere": f"t = {TURN}(x)  back = Gather<axis = 2>(t, last)  y = Max(t, back)",
}


def tiled(kernels):
    return [x for x in kernels if x.variant.startswith("transposes")]


@pytest.mark.parametrize(
    ("body", "kind", "dtype", "card"),
    [
        ("an operand", "uint8", "B", "gfx942"),
        ("an operand", "double", "d", "gfx1100"),
        ("one of two operands", "float16", "e", "gfx1100"),
        ("one of two operands", "float", "f", "gfx942"),
        ("a result", "float16", "e", "gfx942"),
        ("a result", "float", "f", "gfx1100"),
        ("an operand that is also read elsewhere", "float", "f", "gfx942"),
    ],
)
def test_tiles_that_are_whole_partly_filled_and_misaligned(body, kind, dtype, card):
    text = f"({kind}[b, m, n] x, {kind}[b, n, m] z) => ({kind}[] y) {{ {BODIES[body]} }}"
    graph, random = onnx_model(text, last=np.int64([-1])), np.random.default_rng(0)
    model, reference = anyshape.compile(graph, f"emu:{card}"), anyshape.compile(graph, "ref")
    executable, kernels = executable_of(model), build_of(model).kernels
    executable.costs.pin(tiled(kernels))
    for b, m, n in [(1, 64, 128), (3, 67, 33), (2, 1, 131), (1, 70, 1)]:
        inputs = [random.integers(-999, 999, dims).astype(dtype) for dims in ((b, m, n), (b, n, m))]
        np.testing.assert_array_equal(model.run(inputs)[0], reference.run(inputs)[0])
        assert tiled(kernels[x.kernel] for x in executable.profile(inputs))


def test_tiles_are_chosen_only_where_both_sides_are_long():
    model = anyshape.compile(PROGRAMS["transposed_output_f32"].onnx(), "emu:gfx942")
    for dims, wanted in [((2, 200, 200), True), ((1, 40, 40), False), ((1, 30000, 3), False), ((1, 3, 30000), False)]:
        (launch,) = executable_of(model).profile([np.zeros(dims, "f")])
        assert bool(tiled([build_of(model).kernels[launch.kernel]])) == wanted


@pytest.mark.parametrize("name", ["split_heads_f16", "rotary_f16", "append_to_cache_f16", "pointwise_chain_f16"])
def test_groups_that_keep_their_last_axis_get_no_tiles(name):
    assert not tiled(unbuilt_kernels("sm_90", PROGRAMS[name].onnx()))


def test_tiles_write_a_part_of_a_concat_in_place():
    text = f"""(float[b, 40, n] x, float[b, n, 8] z) => (float[] y) {{
        t = {TURN}(x)  p = MatMul(z, u)  joined = Concat<axis = 2>(p, t)  y = MatMul(joined, w)
    }}"""
    graph, inputs = onnx_model(text, u=normal(8, 16), w=normal(56, 8)), [normal(2, 40, 67), normal(2, 67, 8)]
    model = anyshape.compile(graph, "emu:gfx1100")
    executable_of(model).costs.pin(tiles := tiled(build_of(model).kernels))
    assert tiles and "fill" in str(build_of(model).program)
    np.testing.assert_allclose(model.run(inputs)[0], anyshape.compile(graph, "ref").run(inputs)[0], atol=1e-4)


def test_a_gather_that_is_then_transposed_runs_along_its_own_rows():
    text = f"""(float[b, n, 50] x, int64[b, n, n] i) => (float[] y) {{
        a = GatherElements<axis = 2>(x, i)  c = Neg(a)  t = {TURN}(c)  k = Abs(i)
        d = GatherElements<axis = 2>(x, k)  y = Add(d, t)
    }}"""
    model, x = anyshape.compile(onnx_model(text), "emu:gfx942"), normal(2, 67, 50)
    executable_of(model).costs.pin(tiles := tiled(build_of(model).kernels))
    i = np.random.default_rng(0).integers(-49, 50, (2, 67, 67))
    want = np.take_along_axis(x, abs(i), 2) - np.take_along_axis(x, i, 2).transpose(0, 2, 1)
    assert tiles
    np.testing.assert_array_equal(model.run([x, i])[0], want)
    with pytest.raises(anyshape.Error, match="index"):
        model.run([x, i + 1])
