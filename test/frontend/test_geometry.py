"""Size arithmetic at random settings: the right answer where there is one, and an error where there is none."""

from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
from frontend.onnx_cases import Case, assert_same, feeds, parse, peer, sizes
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from models import normal, onnx_model

import anyshape
from anyshape.compiler import symbolic as sym
from anyshape.errors import InputError

BOUNDS = st.integers(-9, 9) | st.sampled_from([2**63 - 1, 1 - 2**63, -(2**63), 2**40])
STEPS = st.sampled_from([1, 1, -1, 2, -2, 3, -5, 2**63 - 1, -(2**63)])


@cache
def compiled(graph, target):
    return anyshape.compile(parse(graph), target)


def onnx_slice(x, start, end, step):
    """Python's, except that going backwards from before the first element starts at it.

    As in onnxruntime, the largest int32 or int64 is the far end in either direction.
    """
    end = None if end in (2**31 - 1, 2**63 - 1) else end
    return x[max(start, -len(x)) if step < 0 else start : end : step]


@given(BOUNDS, BOUNDS, STEPS)
def test_a_slice_with_constant_bounds(start, end, step):
    model = parse('(float[n] x) => (y) {y = Slice(x, s, e, "", p)}')
    for name, value in zip("sep", (start, end, step)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.int64([value]), name))
    slicer = anyshape.compile(model, "ref")
    for x in map(np.float32, map(np.arange, (0, 1, 2, 7))):
        assert_same(slicer.run([x]), [onnx_slice(x, start, end, step)])


@settings(max_examples=300)
@given(n=st.integers(0, 7), start=BOUNDS, end=BOUNDS, step=STEPS | st.just(0))
def test_a_slice_with_bounds_that_are_inputs(target, n, start, end, step):
    slicer = compiled('(float[n] x, int64[1] s, int64[1] e, int64[1] p) => (y) {y = Slice(x, s, e, "", p)}', target)
    inputs = [x := np.arange(n, dtype=np.float32), *np.int64([[start], [end], [step]])]
    if step:
        assert_same(slicer.run(inputs), [onnx_slice(x, start, end, step)])
    else:
        with pytest.raises(InputError, match=r"Slice.*step"):
            slicer.run(inputs)


@settings(max_examples=300)
@given(
    n=st.integers(1, 4), shape=st.tuples(*[st.sampled_from([-2, -1, 0, 1, 2, 3, 6, 2**32, 2**62 + 3, -(2**63)])] * 3)
)
def test_a_reshape_to_a_shape_that_is_an_input(target, n, shape):
    reshaper = compiled("(float[n,6] x, int64[3] s) => (y) {y = Reshape(x, s)}", target)
    x = np.arange(6 * n, dtype=np.float32).reshape(n, 6)
    try:
        wanted = x.reshape([dim or (*x.shape, 0)[axis] for axis, dim in enumerate(shape)])
    except ValueError:
        wanted = None
    if wanted is None or min(shape) < -1:
        with pytest.raises(InputError, match="Reshape"):
            reshaper.run([x, np.int64(shape)])
    else:
        assert_same(reshaper.run([x, np.int64(shape)]), [wanted])


def test_a_result_is_reshaped_by_a_value_that_is_read_after_it_is_made(target):
    graph = "(float[n,6] x, int64[2] s) => (y) {e = Exp(x) t = Transpose(e) y = Reshape(t, s)}"
    Case(graph, sizes("n s", (2, [3, -1]), (1, [2, 3]))).check(target)


def test_a_shape_whose_product_wraps_round_to_the_right_count_is_refused(target):
    reshaper = compiled("(float[n,6] x, int64[3] s) => (y) {y = Reshape(x, s)}", target)
    with pytest.raises(InputError):
        reshaper.run([np.zeros((2, 6), np.float32), np.int64([2**62 + 3, 4, 1])])


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@given(n=st.integers(1, 5), before=st.integers(-3, 9), after=st.integers(-3, 9))
def test_a_pad_by_amounts_that_are_inputs(target, mode, n, before, after):
    padder = compiled(f'(float[n] x, int64[2] p) => (y) {{y = Pad<mode = "{mode}">(x, p)}}', target)
    x = np.arange(1, n + 1, dtype=np.float32)
    kept = n + min(before, 0) + min(after, 0)
    if before + n + after < 0:
        with pytest.raises(InputError, match="Pad"):
            padder.run([x, np.int64([before, after])])
    elif kept > 0:
        wanted = np.pad(x[max(-before, 0) :][:kept], (max(before, 0), max(after, 0)), mode)
        assert_same(padder.run([x, np.int64([before, after])]), [wanted])


SMALL = st.integers(1, 4)
PADS = st.tuples(st.integers(0, 3), st.integers(0, 3))


@given(SMALL, SMALL, st.integers(1, 2), PADS, st.booleans(), st.sampled_from(["MaxPool", "AveragePool", "LpPool"]))
def test_pooling(taps, stride, dilation, pads, ceil, op):
    assume(max(pads) < taps and (op != "LpPool" or not ceil))
    settings = f"kernel_shape = [{taps}], strides = [{stride}], dilations = [{dilation}], pads = {list(pads)}"
    graph = f"(float[1,2,n] x) => (y) {{y = {op}<{settings}, ceil_mode = {ceil:d}>(x)}}"
    Case(graph, sizes("n", 7, 8, 9, 10), opset=22).check("ref")


@given(
    SMALL, SMALL, st.integers(1, 3), PADS, st.integers(0, 3), st.sampled_from(["NOTSET", "SAME_UPPER", "SAME_LOWER"])
)
def test_transposed_convolution(taps, stride, dilation, pads, extra, auto):
    assume(extra < stride and (auto == "NOTSET" or taps >= stride))
    padding = f"pads = {list(pads)}, output_padding = [{extra}]" if auto == "NOTSET" else f'auto_pad = "{auto}"'
    graph = f"""(float[2,4,n] x, float[4,3,{taps}] w, float[6] wb) => (y)
                {{y = ConvTranspose<group = 2, strides = [{stride}], dilations = [{dilation}], {padding}>(x, w, wb)}}"""
    Case(graph, sizes("n", 7, 10)).check("ref")


@given(
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric"]),
    st.sampled_from([0.25, 0.5, 0.75, 1.5, 2, 4]),
    st.sampled_from(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
)
def test_resize(mode, transform, scale, rounding):
    model = parse(
        f"""(float[1,1,2,n] x) => (y) <float[4] s = {{1,1,1,{scale}}}>
            {{y = Resize<mode = "{mode}", coordinate_transformation_mode = "{transform}", nearest_mode = "{rounding}">
                  (x, "", s)}}"""
    )
    resizer, session = anyshape.compile(model, "ref"), peer(model)
    for n in (5, 8):
        inputs = feeds(model, {"n": n})
        assert_same(resizer.run(inputs), session.run(None, inputs))


OUT_OF_REACH = {
    "a split that does not add up": ("(float[n] x, int64[2] k) => (y, z) {y, z = Split(x, k)}", {"k": [3, 3]}),
    "a negative part": ("(float[n] x, int64[2] k) => (y, z) {y, z = Split(x, k)}", {"k": [5, -1]}),
    "more than there are": ("(float[n] x, int64[1] k) => (y, z) {y, z = TopK(x, k)}", {"k": [5]}),
    "a constant index": ("(float[n] x) => (y) <int64 k = {4}> {y = Gather(x, k)}", {}),
    "a constant index from the end": ("(float[n] x) => (y) <int64 k = {-5}> {y = Gather(x, k)}", {}),
    "a negative size": ("(float[n] x, int64[2] k) => (y) {y = Expand(x, k)}", {"k": [-2, 4]}),
    "a size that does not broadcast": ("(float[n] x, int64[1] k) => (y) {y = Expand(x, k)}", {"k": [3]}),
    "negative repeats": ("(float[n] x, int64[1] k) => (y) {y = Tile(x, k)}", {"k": [-1]}),
    "a range that stands still": ("(int64 k) => (y) {y = Range(k, k, k)}", {"k": 0}),
    "a squeeze of a longer axis": ("(float[n] x) => (y) <int64[1] a = {0}> {y = Squeeze(x, a)}", {}),
    "the largest of nothing": ("(float[n] x) => (y) {y = ArgMax(x)}", {"n": 0}),
}


@pytest.mark.parametrize("name", OUT_OF_REACH)
def test_sizes_that_cannot_be_are_errors_that_name_the_node(name, target):
    graph, given = OUT_OF_REACH[name]
    model = parse(graph)
    with pytest.raises(InputError, match=f"node '{model.graph.node[0].op_type}:y'"):
        anyshape.compile(model, target).run(feeds(model, {"n": 4} | given))


@pytest.mark.parametrize(
    "node",
    [
        "MaxPool<kernel_shape = [900, 900], strides = [900, 900], ceil_mode = 1>",
        "AveragePool<kernel_shape = [901, 40], pads = [450, 30, 450, 9], strides = [3, 1]>",
        "MaxPool<kernel_shape = [41, 33], pads = [40, 2, 40, 32], dilations = [2, 1], strides = [1, 50]>",
    ],
)
def test_a_window_that_is_far_larger_than_its_input_visits_only_the_input(node):
    graph = onnx_model(f"(float[1, 2, h, w] x) => (float[] y) {{ y = {node}(x) }}")
    program, x = anyshape.parse_onnx(graph), normal(1, 2, 7, 5)
    sizes = dict(zip(program.inputs[0].dims[2:], x.shape[2:]))
    assert max(sym.evaluate(ins.shape.elements, sizes) for ins in program.main.instructions) < 10_000
    (expected,) = onnxruntime.InferenceSession(graph.SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(anyshape.compile(program, "cpu").run([x])[0], expected, rtol=1e-5)
