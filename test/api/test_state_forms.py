"""The ways in which exporters spell a cache, each over several steps beside the model without state."""

import numpy as np
import onnx
import pytest
from models import normal, onnx_model

import anyshape
from anyshape import ops
from anyshape.api.model import build_of
from anyshape.api.recipe import Recipe
from anyshape.compiler.pipeline import run_passes
from anyshape.errors import InputError
from anyshape.verify import verify


def appending(body):
    ports = "(float[b, s, 8] x, float[b, p, 8] past) => (float[b, ?] y, float[b, ?, 8] present)"
    return onnx_model(f"{ports} {{ {body} }}", one=[1], two=[2], w=normal(8, 8), low=np.float32(-1e30))


TOTAL = "y = ReduceSum<keepdims = 0>(present, one)"
FORMS = {
    "in_fp32_ports": """old = Cast<to = 10>(past)  new = Cast<to = 10>(x)  all = Concat<axis = 1>(old, new)
                        present = Cast<to = 1>(all)  wide = Cast<to = 1>(all)
                        y = ReduceSum<keepdims = 0>(wide, one)""",
    "normed": f"new = Softmax(x)  present = Concat<axis = 1>(past, new)  {TOTAL}",
    "several_parts": f"new = MatMul(x, w)  present = Concat<axis = 1>(past, new, x)  {TOTAL}",
    "past_read_too": """present = Concat<axis = 1>(past, x)  old = ReduceSum<keepdims = 0>(past, one)
                        all = ReduceSum<keepdims = 0>(present, one)  y = Mul(old, all)""",
    "new_read_too": "new = Relu(x)  present = Concat<axis = 1>(past, new)  y = Flatten(new)",
    "returned_whole": "present = Concat<axis = 1>(past, x)  y = Flatten(present)",
    "scanned": "present = Concat<axis = 1>(past, x)  sums = CumSum(present, one)  y = Flatten(sums)",
    "huge": "new = Mul(x, low)  present = Concat<axis = 1>(past, new)  y = ReduceMax<keepdims = 0>(present, two)",
}


@pytest.mark.parametrize("form", FORMS)
def test_a_cache_that_is_appended_to_stays_in_place(form):
    precision = "fp16" if form in ("scanned", "huge", "past_read_too") else None
    report = verify(appending(FORMS[form]), "cpu", state="auto", precision=precision, shapes=6)
    assert report.passed, report
    assert sum(isinstance(x.op, ops.Update) for x in build_of(report.model).program.main.walk()) == 1


def test_updates_need_no_fusion():
    recipe = Recipe.of("cpu", "fp16").with_state("auto").without(["fuse_reduce", "fuse_pointwise"])
    run_passes(program := anyshape.parse_onnx(appending(FORMS["normed"])), recipe.passes, check=True)
    state = (model := recipe.compile(program)).new_state()
    sums = [model.run([normal(2, seq, 8)], state=state)[0].sum() for seq in (3, 1)]
    np.testing.assert_allclose(sums, [6, 8], rtol=1e-2)


def stacking(body):
    ports = "(float[b, s, 8] x, float[2, b, 1, p, 8] past) => (float[b, ?, ?] y, float[2, b, 1, ?, 8] present)"
    indices = {"first": 0, "second": 1, "zero": [0], "one": [1]}
    model = onnx_model(f"{ports} {{ {body} }}", w=normal(8, 24) / 3, bias=normal(24), **indices)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


TRANSPOSED_KEYS = """
    old = Gather(past, first)  old_k = Transpose<perm = [0, 1, 3, 2]>(old)  old_v = Gather(past, second)
    v = Unsqueeze(x, one)  raw = Tanh(v)  k = Transpose<perm = [0, 1, 3, 2]>(raw)
    keys = Concat<axis = 3>(old_k, k)  values = Concat<axis = 2>(old_v, v)  scores = MatMul(v, keys)
    rows = Transpose<perm = [0, 1, 3, 2]>(keys)  top = Unsqueeze(rows, zero)  bottom = Unsqueeze(values, zero)
    present = Concat<axis = 0>(top, bottom)  mixed = MatMul(scores, values)  y = Squeeze(mixed, one)"""
VALUES, SCORES = "values = Concat<axis = 2>(old_v, v)", "scores = MatMul(v, keys)"
STACKS = {
    "projected": ("y, present = com.microsoft.Attention<num_heads = 1, unidirectional = 1>(x, w, bias, , past)", 1),
    "transposed_keys": (TRANSPOSED_KEYS, 1),
    "swapped": (TRANSPOSED_KEYS.replace("(top, bottom)", "(bottom, top)"), 0),
    "read_early": (TRANSPOSED_KEYS.replace(f"{VALUES}  {SCORES}", f"{SCORES}  {VALUES}"), 0),
}


@pytest.mark.parametrize("form", STACKS)
def test_keys_and_values_in_one_tensor_grow_in_place(form):
    body, updates = STACKS[form]
    report = verify(stacking(body), "cpu" if form == "projected" else "ref", state="auto", shapes=4)
    assert report.passed and len(report.trials[0].differences) == 4 * 2, report
    assert sum(isinstance(x.op, ops.Update) for x in build_of(report.model).program.main.walk()) == updates


def test_a_model_may_give_nothing_but_its_state_and_keeps_every_bound(target):
    proto = onnx_model(
        """(float[b, 4, s] x, float[b, 4, p] past_a, float[b, 4, q] past_b)
           => (float[b, 4, ?] present_a, float[b, 4, ?] present_b) {
            present_a = Concat<axis = 2>(past_a, x)
            negated = Neg(x)
            present_b = Concat<axis = 2>(past_b, negated)
        }"""
    )
    model, x = anyshape.compile(proto, target, state="auto", dims={"q": (0, 70)}), normal(2, 4, 100)
    state = model.new_state()
    assert [model.run([part], state=state) for part in np.split(x, [3, 40, 41], 2)] == [[]] * 4
    with pytest.raises(InputError, match="the state's length: p = 100 must be at most 70"):
        model.run([x], state=state)
    np.testing.assert_array_equal([state["past_a"], state["past_b"]], [x, -x])
