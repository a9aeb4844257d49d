"""Attention skips the keys that a mask hides, and gives what it would give without that."""

import numpy as np
import pytest
from models import normal, onnx_model

import anyshape
from anyshape import ops
from anyshape.compiler.pipeline import run_passes
from anyshape.ops.interpreter import evaluate_module
from anyshape.passes import bound_keys, fuse_attention, pipeline, simplify
from anyshape.targets import signature

POSITIONS = """
    rows = Shape<start = 2, end = 3>(q)  columns = Shape<start = 2, end = 3>(k)  m = Squeeze(rows)  n = Squeeze(columns)
    i = Range(zero, m, one)  j = Range(zero, n, one)  i2 = Unsqueeze(i, second)  behind = Sub(i2, j)"""
LIVE = "live = Equal(padding, nothing)"
NEAR = "far = Abs(behind)  near = LessOrEqual(far, forty)  seen = And(near, live)"
MASKS = {
    "causal": "seen = GreaterOrEqual(behind, zero)  t = Where(seen, s, never)",
    "window": "far = Abs(behind)  out = Greater(far, forty)  bias = Where(out, lowest, nothing)  t = Add(s, bias)",
    "triangle": "size = Concat<axis = 0>(rows, columns)  full = Expand(lowest, size)  bias = Trilu(full, one)"
    "  t = Add(s, bias)",
    "stored": "t = Add(s, mask)",
    "clamped": "u = Add(s, mask)  t = Max(u, lowest)",
    "scaled": "u = Add(s, mask)  t = Mul(u, tiny)",
    "both": "seen = GreaterOrEqual(behind, zero)  u = Where(seen, s, lowest)  t = Add(u, mask)",
    "padded": f"{LIVE}  past = GreaterOrEqual(behind, zero)  seen = And(past, live)  t = Where(seen, s, lowest)",
    "added": "seen = GreaterOrEqual(behind, zero)  u = Where(seen, s, low)  t = Add(u, padding)",
    "padded window": f"{LIVE}  {NEAR}  bias = Where(seen, nothing, never)  t = Add(s, bias)",
    "finite window": f"{LIVE}  {NEAR}  t = Where(seen, s, lowest)",
}
CONSTANTS = {"zero": np.int64(0), "one": np.int64(1), "forty": np.int64(40), "second": np.int64([1])}
CONSTANTS |= {"never": -np.inf, "lowest": -3e38, "low": -1e4, "nothing": 0.0, "tiny": 1e-4}


def graph(name):
    text = f"""(float[b, 2, m, 16] q, float[b, 2, n, 16] k, float[b, 1, m, n] mask, float[b, 1, 1, n] padding)
        => (float[] y) {{ {POSITIONS}
        kt = Transpose<perm = [0, 1, 3, 2]>(k)  s = MatMul(q, kt)  {MASKS[name]}  p = Softmax(t)  y = MatMul(p, k)
    }}"""
    return onnx_model(
        text, **{key: np.asarray(x, "f" if isinstance(x, float) else None) for key, x in CONSTANTS.items()}
    )


def inputs(b, m, n):
    """A band that moves along the keys, with a row of holes, a row that sees nothing and one that is only dimmed.

    The padding is on both sides, then has a wide hole, then hides everything, and then lifts one key.
    """
    mask = np.where(abs(np.arange(n) - 5 * np.arange(m)[:, None] - 150) < 90, 0, -1e4) * np.ones((b, 1, 1, 1))
    mask[:, :, 3:4, ::3], mask[:, :, 20:21], mask[:, :, 40:41, 7:] = -1e4, -3e38, -2
    q, k = (np.round(8 * normal(b, 2, size, 16)) / 8 for size in (m, n))  # so that a score plus -10000 is exact
    padding = np.zeros((4, 1, 1, n), np.float32)
    padding[0, ..., :9], padding[0, ..., 100:], padding[1, ..., 5:95], padding[2] = -1e4, -1e4, -1e4, -1e4
    padding[3, ..., -1:] = 2e4
    return [q, k, mask.astype(np.float32), padding[:b]]


def key_range(name, given):
    program, found = run_passes(anyshape.parse_onnx(graph(name)), pipeline([simplify, fuse_attention, bound_keys])), []

    def observe(ins, operands, _):
        found.extend(x[0, 0, :, 0] for x in operands[-3:] if isinstance(ins.op, ops.Attention) and ins.op.unmasked)

    evaluate_module(program.main, given, signature.bind(program.inputs, [x.shape for x in given]), observe)
    return program, found


@pytest.mark.parametrize(("name", "behind", "ahead"), [("causal", 999, 0), ("window", 40, 40), ("triangle", 999, 0)])
def test_a_mask_of_positions_needs_no_reduction(name, behind, ahead):
    program, (first, stop, solid) = key_range(name, inputs(1, 70, 300))
    assert not any(isinstance(ins.op, ops.Reduce) for ins in program.main.instructions)
    assert np.array_equal(first, np.maximum(np.arange(70) - behind, 0))
    assert np.array_equal(stop, np.arange(70) + ahead + 1)
    assert solid.all()


@pytest.mark.parametrize("name", ["padded", "added", "padded window"])
def test_padding_beside_positions_reduces_one_row_of_keys(name):
    program, (first, stop, solid) = key_range(name, inputs(1, 200, 200))
    assert {ins.inputs[0].dims[-2] for ins in program.main.instructions if isinstance(ins.op, ops.Reduce)} == {1}
    assert (first[80], stop[80], solid[80]) == ((40, 100, True) if "window" in name else (9, 81, True))
    if "window" in name:
        assert (first[190], stop[190], solid[190]) == (150, 151, False)
    else:
        assert first[3] >= stop[3]


@pytest.mark.parametrize(
    ("name", "window"), [("window", 81), ("padded window", 81), ("causal", None), ("stored", None)]
)
def test_a_window_is_noted(name, window):
    program, _ = key_range(name, inputs(1, 200, 200))
    assert [ins.op.window for ins in program.main.instructions if isinstance(ins.op, ops.Attention)] == [window]


def test_any_other_mask_is_read():
    _, (first, stop, solid) = key_range("stored", inputs(1, 70, 600))
    assert (first[10], stop[10], solid[10]) == (111, 290, True)
    assert not solid[3]
    assert first[20] >= stop[20]


@pytest.mark.parametrize("name", MASKS)
def test_the_result_stays(name, target):
    model, reference = anyshape.compile(graph(name), target), anyshape.compile(graph(name), "ref")
    for sizes in [(2, 70, 600), (1, 1, 2100), (4, 200, 130), (1, 3, 0), (0, 3, 200)]:
        np.testing.assert_allclose(model.run(given := inputs(*sizes))[0], reference.run(given)[0], atol=2e-4, rtol=1e-4)


def test_only_a_fully_masked_row_is_zero(target):
    text = """(float[1, 1, m, 2] q, float[1, 1, n, 2] k, bool[m, n] seen) => (float[] y)
        { y = Attention(q, k, k, seen) }"""
    (masked := onnx_model(text)).opset_import[0].version = 23
    model = anyshape.compile(masked, target)
    q, k = np.float32([[[[1, 1], [np.nan, 1], [1, 1]]]]), np.float32([[[[1, 2], [3, 4]]]])
    (y,) = model.run([q, k, np.array([[1, 0], [1, 1], [0, 0]], bool)])
    np.testing.assert_array_equal(y[0, 0], [[1, 2], [np.nan, np.nan], [0, 0]])
    assert target == "ref" or any("attention" in launch.name for launch in model.launches)
