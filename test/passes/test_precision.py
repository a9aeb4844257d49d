import numpy as np
import pytest
from models import onnx_model
from passes.rewriting import assert_rewrites

import anyshape
from anyshape.api.model import build_of
from anyshape.api.recipe import Recipe
from anyshape.compiler.dtype import DType
from anyshape.compiler.pipeline import run_passes
from anyshape.ops import Dot, Fused
from anyshape.passes.fuse_gemm_pointwise import fuse_gemm_pointwise
from anyshape.passes.fuse_pointwise import fuse_reduce
from anyshape.passes.precision import narrow
from anyshape.verify.sketch import Sketch


def to_fp16(module):
    return narrow(module, DType.f16)


def test_products_are_fed_16_bits_and_sums_stay_wide():
    assert_rewrites(
        [fuse_gemm_pointwise, fuse_reduce, to_fp16],
        before="""
        main(x: f32[n, 4], w: f32[4, 4]) {
          %0 = dot(x, w)
          %1 = reduce[add, [0]](%0)
          %2 = reduce[add, [1]](%1)
          return %2
        }""",
        after="""
        main(x: f32[n, 4], w: f32[4, 4]) {
          %0 = fused[pointwise, (x0: f32[n, 4]) {
            %0 = cast[f16](x0)
            return %0
          }](x)
          %1 = fused[pointwise, (x0: f32[4, 4]) {
            %0 = cast[f16](x0)
            return %0
          }](w)
          %2 = fused[dot, (x0: f16[n, 4], x1: f16[4, 4]) {
            %0 = dot(x0, x1)
            %1 = cast[f16](%0)
            return %1
          }](%0, %1)
          %3 = fused[reduce, (x0: f16[n, 4]) {
            %0 = cast[f32](x0)
            %1 = reduce[add, [0]](%0)
            return %1
          }](%2)
          %4 = fused[reduce, (x0: f32[1, 4]) {
            %0 = reduce[add, [1]](x0)
            return %0
          }](%3)
          return %4
        }""",
    )


def direct(g, scores, mask):
    return scores() + mask()


def mask_leaves_a_branch(g, scores, mask):
    branch = g.subgraph(lambda: [mask()])
    return scores() + g.If(g.input(dtype=DType.bool), then_branch=branch, else_branch=branch)


def mask_enters_a_branch(g, scores, mask):
    outer = mask()
    branch = g.subgraph(lambda: [g.CumSum(g.Unsqueeze(scores() + outer, [2]), g.constant(2, DType.i64))])
    return g.Squeeze(g.If(g.input(dtype=DType.bool), then_branch=branch, else_branch=branch), [2])


@pytest.mark.parametrize("masked", [direct, mask_leaves_a_branch, mask_enters_a_branch])
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("fill, row", [(np.finfo(np.float32).min, 0.25), (-np.inf, np.nan)])
def test_a_fully_masked_row_keeps_its_meaning(masked, precision, fill, row):
    """The lowest finite number gives a uniform row, and must not be rounded to an infinity, which gives NaN."""
    g = Sketch()
    x, allowed = g.input(2, 4), g.input(2, 4, dtype=DType.bool)
    scores = masked(g, lambda: x @ g.weight(4, 4), lambda: g.Where(allowed, 0, g.constant(fill)))
    model = anyshape.compile(g.model([g.Softmax(scores)]), "ref", precision=precision)
    inputs = [np.ones((2, 4), np.float32), np.array([[0, 1, 0, 0], [0, 0, 0, 0]], bool), np.array(True)]
    np.testing.assert_array_equal(model.run(inputs[: len(model.inputs)])[0], [[0, 1, 0, 0], [row] * 4])


@pytest.mark.parametrize("bound", [{"min": 0.0}, {"min": 0.5}, {"max": 6.0}])
def test_the_missing_bound_of_an_old_clip_is_the_largest_float_and_keeps_nothing_wide(bound):
    ((name, value),) = bound.items()
    clip, largest = f"Clip<{name} = {value}>", np.finfo(np.float32).max

    def compiled(body, opset, precision=None):
        source = onnx_model(f"(float[n, 4] x) => (float[n, 4] y) {{ {body} }}", w=np.eye(4, dtype=np.float32))
        source.opset_import[0].version = opset
        return anyshape.compile(source, "ref", precision=precision)

    x = np.array([[-np.inf, 1, np.nan, np.inf]], np.float32)
    expected = x.clip(bound.get("min", -largest), bound.get("max", largest))
    np.testing.assert_array_equal(compiled(f"y = {clip}(x)", 9).run([x])[0], expected)
    layers = compiled(f"a = MatMul(x, w) b = {clip}(a) y = MatMul(b, w)", 9, "fp16")
    products = [x for x in build_of(layers).program.main.walk() if isinstance(x.op, Dot)]
    assert [x.inputs[0].dtype for x in products] == [DType.f16] * 2


def test_a_norm_whose_squares_overflow_16_bits_is_safe():
    g = Sketch()
    source = g.model([g.RMSNormalization(g.input("n", 4) @ g.constant(np.eye(4)), g.constant(np.ones(4)))])
    (y,) = anyshape.compile(source, "ref", precision="fp16").run([np.full((3, 4), 3000, np.float32)])
    np.testing.assert_allclose(y, 1, rtol=1e-3)


def test_inputs_and_outputs_narrow_only_when_asked():
    g = Sketch()
    source = g.model([g.input("n", 4) @ g.weight(4, 4)])
    for keep, name in [(True, "float32"), (False, "float16")]:
        model = anyshape.compile(source, "ref", precision="fp16", keep_io_types=keep)
        assert [port.dtype.name for port in (*model.inputs, *model.outputs)] == [name, name]


def warped_by_a_grid(g):
    return g.GridSample(g.input(1, 4, 6, 300), g.input(1, 5, 7, 2))


def warped_by_a_predicted_flow(g):
    flow = g.input(1, 5, 7, 2) @ g.constant(np.eye(2) / 64)
    return g.GridSample(g.input(1, 4, 6, 300), flow + g.constant([0.8, 0.1]))


def pooled_over_regions(g):
    boxes = g.Abs(g.input(9, 4)) * g.constant([20, 2, 20, 2]) + g.constant([240, 0, 270, 3])
    images = g.constant([0] * 9, DType.i64)
    return g.RoiAlign(g.input(1, 4, 6, 300), boxes, images, output_height=2, output_width=7, sampling_ratio=2)


@pytest.mark.parametrize("draw", [warped_by_a_grid, warped_by_a_predicted_flow, pooled_over_regions])
@pytest.mark.parametrize("target", ["ref", "cpu", pytest.param("emu:gfx942", marks=pytest.mark.needs("g++"))])
def test_coordinates_keep_their_fractions(draw, target):
    g, random = Sketch(), np.random.default_rng(0)
    source = g.model([draw(g)])
    model = anyshape.compile(source, target, precision="fp16", keep_io_types=False)
    inputs = [random.uniform(-1, 1, x.dims).astype(np.float16) for x in model.inputs]
    (expected,) = anyshape.compile(source, "ref").run([x.astype(np.float32) for x in inputs])
    np.testing.assert_allclose(model.run(inputs)[0], expected, atol=1e-3)


@pytest.mark.parametrize(
    "reader", ["y = GlobalAveragePool(a)", "t = Transpose<perm = [0, 2, 3, 1]>(a)  y = LayerNormalization(t, b)"]
)
def test_a_depthwise_convolution_keeps_its_epilogue_and_is_stored_once_in_16_bits(reader):
    text = f"""(float[n, 8, h, w] x) => (float[] y) {{
        e = Conv(x, m)  c = Conv<group = 8, pads = [1, 1, 1, 1]>(e, k, b)  a = Relu(c)  {reader}
    }}"""
    weights = {
        "m": np.eye(8, dtype="f")[..., None, None],
        "k": np.ones((8, 1, 3, 3), "f"),
        "b": np.arange(8, dtype="f"),
    }
    passes = Recipe.of("gpu:sm_90", "fp16").passes
    main = run_passes(anyshape.parse_onnx(onnx_model(text, **weights)), passes).main
    (window,) = (x for x in main.instructions if isinstance(x.op, Fused) and "window" in str(x.op.body))
    assert "relu" in str(window.op.body)
    assert [shape.dtype for shape in window.shapes] == [DType.f16]
