"""With `skip_padding`, the live places keep their values and the padded ones are zero, or the model is refused."""

import numpy as np
import onnx
import pytest
from models import normal, onnx_model

import anyshape
from anyshape import ops
from anyshape.api.recipe import Recipe
from anyshape.compiler import symbolic as sym
from anyshape.compiler.pipeline import run_passes
from anyshape.driver import main
from anyshape.errors import InputError, ModelError
from anyshape.ops.interpreter import evaluate_module
from anyshape.targets import signature
from anyshape.verify import verify

START = """
    length = Shape<start = 1>(ids)  count = Squeeze(length)  at = Range(zero, count, one)  i = Unsqueeze(at, second)
    behind = Sub(i, at)  far = Abs(behind)  live = Cast<to = 9>(keep)  real = Cast<to = 1>(live)
    keys = Unsqueeze(live, middle)  column = Unsqueeze(real, third)  live3 = Unsqueeze(live, third)
    words = Gather(table, ids)"""
EMBEDDINGS = {
    "positions": "places = Gather(table, at)  x = Add(words, places)",
    "counted": "word = Greater(ids, zero)  n = Cast<to = 7>(word)  c = CumSum(n, one)  places = Gather(table, c)"
    "  x = Add(words, places)",
    "masked_conv": "m = Mul(words, column)  mt = Transpose<perm = [0, 2, 1]>(m)  c = Conv<pads = [1, 1]>(mt, taps)"
    "  x = Transpose<perm = [0, 2, 1]>(c)",
    "conv": "mt = Transpose<perm = [0, 2, 1]>(words)  culprit = Conv<pads = [1, 1]>(mt, taps)"
    "  x = Transpose<perm = [0, 2, 1]>(culprit)",
}
MASKS = {
    "added": "r = Cast<to = 1>(keys)  gone = Sub(unit, r)  bias = Mul(gone, low)  t = Add(s, bias)",
    "chosen": "t = Where(keys, s, never)",
    "causal": "past = GreaterOrEqual(behind, zero)  seen = And(past, keys)  t = Where(seen, s, lowest)",
    "window": "near = Less(far, three)  seen = And(near, keys)  bias = Where(seen, nothing, lowest)  t = Add(s, bias)",
    "sloped": "d = Cast<to = 1>(far)  drop = Mul(d, slopes)  u = Sub(s, drop)  t = Where(keys, u, lowest)",
    "relative": "bias = Gather(line, far)  u = Add(s, bias)  t = Where(keys, u, lowest)",
    "disentangled": "c = MatMul(q, reach)  size = Shape(s)  index = Expand(far, size)"
    "  bias = GatherElements<axis = 3>(c, index)  turned = Transpose<perm = [0, 1, 3, 2]>(bias)"
    "  u = Sum(s, bias, turned)  t = Where(keys, u, lowest)",
    "none": "t = Identity(s)",
    "faint": "bias = Where(keys, nothing, dim)  t = Add(s, bias)",
    "queries": "rows = Transpose<perm = [0, 1, 3, 2]>(keys)  t = Where(rows, s, lowest)",
    "lengths": "total = ReduceSum(keep, second)  seen = Less(at, total)  wide = Unsqueeze(seen, middle)"
    "  t = Where(wide, s, lowest)",
    "capped": "u = Where(keys, s, lowest)  t = Tanh(u)",
}
HEADS = {
    "tokens": "y = Identity(h)",
    "flat": "f = Reshape(h, rows8)  g = MatMul(f, w)  size3 = Shape(h)  y = Reshape<allowzero = 1>(g, size3)",
    "seq_first": "f = Transpose<perm = [1, 0, 2]>(h)  g = MatMul(f, w)  e = Softmax(g)"
    "  y = Transpose<perm = [1, 0, 2]>(e)",
    "labels": "y = ArgMax<axis = 2>(h)",
    "first": "f = Gather<axis = 1>(h, zero)  g = MatMul(f, w)  y = Exp(g)",
    "mean": "f = Mul(h, column)  y = ReduceSum<keepdims = 0>(f, second)",
    "max": "f = Where(live3, h, low)  y = ReduceMax<keepdims = 0>(f, second)",
    "product": "f = Unsqueeze(real, second)  y = MatMul(f, h)",
    "plain_mean": "culprit = ReduceMean(h, second)  y = Identity(culprit)",
    "wrong_side": "f = Where(live3, low, h)  culprit = ReduceMax(f, second)  y = Identity(culprit)",
    "running": "culprit = CumSum(h, one)  y = Identity(culprit)",
    "across_rows": "culprit = ReduceMean(h, zeroth)  y = Sub(h, culprit)",
    "first_for_all": "f = Gather<axis = 1>(h, zeroth)  culprit = Add(h, f)  y = Identity(culprit)",
}
INTEGERS = {"zero": 0, "one": 1, "three": 3, "zeroth": [0], "second": [1], "third": [2], "middle": [1, 2]}
INTEGERS |= {"split": [0, 0, 2, 4], "joined": [0, 0, 8], "rows8": [-1, 8]}
FLOATS = {"never": -np.inf, "lowest": -3e38, "low": -1e4, "dim": -5, "nothing": 0, "unit": 1}
FLOATS |= {"slopes": [[[0.5]], [[0.25]]], "table": normal(400, 8), "w": normal(8, 8) / 3, "line": normal(400)}
FLOATS |= {"reach": normal(4, 400), "taps": normal(8, 8, 3) / 5}


def encoder(embedding="positions", mask="added", head="tokens"):
    text = f"""(int64[batch, seq] ids, int64[batch, seq] keep) => ({"int64" if head == "labels" else "float"}[] y) {{
        {START}  {EMBEDDINGS[embedding]}
        a = MatMul(x, w)  a4 = Reshape(a, split)  q = Transpose<perm = [0, 2, 1, 3]>(a4)  x4 = Reshape(x, split)
        k = Transpose<perm = [0, 2, 3, 1]>(x4)  s = MatMul(q, k)  {MASKS[mask]}  p = Softmax(t)  o = MatMul(p, q)
        ot = Transpose<perm = [0, 2, 1, 3]>(o)  o3 = Reshape(ot, joined)  h = Add(o3, x)  {HEADS[head]}
    }}"""
    constants = {name: np.int64(x) for name, x in INTEGERS.items()} | {n: np.float32(x) for n, x in FLOATS.items()}
    model = onnx_model(text, **constants)
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def batch(rows, seq):
    """Padded on the right, on the left, in holes, wholly and not at all."""
    random, at = np.random.default_rng(seq), np.arange(seq)
    patterns = [at < seq * 0.6, at > seq * 0.4, random.random(seq) < 0.6, at < 0, at >= 0]
    return [random.integers(0, 50, (rows, seq)), np.int64(patterns)[np.arange(rows) % 5]]


def assert_right(model, source, inputs, head="tokens"):
    (got,), (wanted,), live = model.run(inputs), anyshape.compile(source, "ref").run(inputs), inputs[1] != 0
    live = live[:, 0] if head == "first" else np.ones(len(live), bool) if head in ("mean", "max", "product") else live
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    np.testing.assert_allclose(got[live], wanted[live], atol=1e-4, rtol=1e-4)
    assert not got[~live].any()


def packed(source, **options):
    return anyshape.compile(source, "ref", skip_padding="keep", **options)


CASES = [{"embedding": name} for name in ("counted", "masked_conv")]
CASES += [{"mask": name} for name in ("added", "chosen", "causal", "window", "sloped", "relative", "disentangled")]
CASES += [{"head": name} for name in ("flat", "seq_first", "labels", "first", "mean", "max", "product")]


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(case.values()))
def test_the_live_places_stay(case):
    source, head = encoder(**case), case.get("head", "tokens")
    model = packed(source)
    for inputs in (batch(6, 11), batch(1, 1), batch(0, 3), [batch(2, 4)[0], np.zeros((2, 4), np.int64)]):
        assert_right(model, source, inputs, head)
    for rows, seq in ((1, 8), (8, 8)):  # sizes that are fixed, and equal to others
        assert_right(packed(source, dims={"batch": rows, "seq": seq}), source, batch(rows, seq), head)


def test_compiled(target):
    source = encoder(mask="window")
    model = anyshape.compile(source, target, skip_padding="keep")
    for inputs in (batch(5, 7), batch(6, 150), batch(0, 3), [batch(2, 4)[0], np.zeros((2, 4), np.int64)]):
        assert_right(model, source, inputs)


def lowered(source, target="ref"):
    return run_passes(anyshape.parse_onnx(source), Recipe.of(target, skip_padding="keep").passes, check=True)


@pytest.mark.parametrize(
    ("mask", "first", "stop"),
    [("added", [0, 0, 0, 0, 4, 4], [4, 4, 4, 4, 6, 6]), ("window", [0, 0, 1, 2, 4, 4], [2, 3, 4, 4, 6, 6])],
)
def test_attention_gets_the_offsets_and_products_get_the_live_tokens(mask, first, stop):
    program, seen = lowered(encoder(mask=mask)), {}
    inputs = [np.ones((3, 5), np.int64), np.int64([[1, 1, 0, 1, 1], [0, 0, 0, 0, 0], [0, 0, 0, 1, 1]])]

    def observe(ins, operands, _):
        if isinstance(ins.op, ops.Fused):
            evaluate_module(ins.op.body, operands, dict(sizes), observe)
        seen[type(ins.op)] = operands

    evaluate_module(program.main, inputs, sizes := signature.bind(program.inputs, [(3, 5)] * 2), observe)
    assert seen[ops.Dot][0].shape == (1, 6, 8)
    assert [x[0, 0, :, 0].tolist() for x in seen[ops.Attention][-3:]] == [first, stop, [True] * 6]


@pytest.mark.parametrize("target", ["cpu", "gpu:sm_90"])
@pytest.mark.parametrize("mask", ["window", "sloped", "relative"])
def test_nothing_is_stored_for_each_pair_of_packed_tokens(mask, target):
    main = lowered(encoder(mask=mask), target).main
    ((count,),) = [ins.op.binds for ins in main.instructions if ins.op.binds]
    stored = [shape for ins in main.instructions if isinstance(ins.op, ops.Fused) for shape in ins.shapes]
    assert any(count in shape.dims for shape in stored)
    assert not any(sym.divides(count * count, shape.elements) for shape in stored)


@pytest.mark.parametrize("mask", ["none", "faint", "queries", "lengths", "capped"])
def test_attention_that_sees_padding_is_refused(mask):
    with pytest.raises(ModelError, match=r"'p'.* attend to padded keys"):
        packed(encoder(mask=mask))


@pytest.mark.parametrize("case", ["conv", "plain_mean", "wrong_side", "running", "across_rows", "first_for_all"])
def test_whatever_else_mixes_tokens_is_refused(case):
    with pytest.raises(ModelError, match="node 'culprit'"):
        packed(encoder(**{"embedding" if case in EMBEDDINGS else "head": case}))


def test_a_bad_mask_is_named():
    with pytest.raises(InputError, match=r"'mask', which is no input. The inputs are: ids, keep"):
        anyshape.compile(encoder(), "ref", skip_padding="mask")
    with pytest.raises(InputError, match="the name of the mask input"):
        anyshape.compile(encoder(), "ref", skip_padding=True)


def test_it_is_saved_and_can_be_compiled_again(tmp_path):
    onnx.save(source := encoder(mask="window"), tmp_path / "m.onnx")
    saved, again = str(tmp_path / "m.any"), str(tmp_path / "again.any")
    assert not main(["compile", str(tmp_path / "m.onnx"), "--ref", "--skip-padding", "keep", "-o", saved])
    assert not main(["compile", saved, "--cpu", "-o", again])
    for path in (saved, again):
        assert_right(anyshape.load(path), source, batch(5, 7))
    assert not main(["verify", again, "--shapes", "3"])


def test_verify_compares_the_live_places():
    inputs = dict(zip(["ids", "keep"], batch(5, 7)))
    assert verify(encoder(head="first"), "ref", skip_padding="keep", inputs=inputs).passed
    assert verify(encoder(mask="causal"), "ref", skip_padding="keep", shapes=4, against="float64").passed
