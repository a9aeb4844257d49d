"""Caches that GroupQueryAttention and TensorScatter write at rows which their inputs' values give."""

import logging
from functools import cache

import numpy as np
import onnx
import pytest
from models import normal, onnx_model

import anyshape
from anyshape import ops
from anyshape.api.model import build_of
from anyshape.api.recipe import Recipe
from anyshape.compiler import symbolic as sym
from anyshape.compiler.pipeline import run_passes
from anyshape.errors import InputError
from anyshape.ops.update import written
from anyshape.verify import verify

CACHES = ["past_key", "past_value"]


def grouped(past="p"):
    """The lookup comes after the writes, so a bad `pick` fails a step that has made them."""
    model = onnx_model(
        f"""(float[b, s, 64] qkv, int32[b, total] mask, int64[1] pick,
             float[b, 1, {past}, 16] past_key, float[b, 1, {past}, 16] past_value)
            => (float[b, s, 1] y, float[b, 1, ?, 16] present_key, float[b, 1, ?, 16] present_value) {{
            lengths = ReduceSum<keepdims = 0>(mask, one)
            last = Sub(lengths, unit)
            size = Shape<start = 1>(mask)
            total = Cast<to = 6>(size)
            attended, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
                qkv, , , past_key, past_value, last, total)
            y = Gather<axis = 2>(attended, pick)
        }}""",
        one=[1],
        unit=np.int32(1),
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def scattering(between="", tail="y = Add(sums, sums_ring)"):
    """A linear cache, and a circular one whose rows are its innermost axis."""
    model = onnx_model(
        f"""(float[b, s, 8] x, int64[b] at, float[b, room, 8] past, float[b, 8, 4] past_ring)
            => (float[?, ?] y, float[b, room, 8] present, float[b, 8, 4] present_ring) {{
            present = TensorScatter<axis = 1>(past, x, at)
            sums = ReduceSum<keepdims = 0>(present, one)
            {between}
            columns = Transpose<perm = [0, 2, 1]>(x)
            present_ring = TensorScatter<axis = -1, mode = "circular">(past_ring, columns, at)
            sums_ring = ReduceSum<keepdims = 0>(present_ring, two)
            {tail}
        }}""",
        zero=[0],
        one=[1],
        two=[2],
    )
    model.opset_import[0].version = 24
    return model


@cache
def compiled(make, target, state="auto"):
    return anyshape.compile(make(), target, state=state)


def step(count, lengths, total=None, pick=3):
    mask = np.arange(total or max(lengths)) < np.array(lengths)[:, None]
    return {"qkv": normal(len(lengths), count, 64, seed=sum(lengths)), "mask": mask.astype(np.int32), "pick": [pick]}


def check_attention(model, state, inputs):
    """Rows past a sequence's end are zeros without state, and are left alone with it."""
    before = [state[name] if state[name].size else normal(len(inputs["qkv"]), 1, 0, 16) for name in CACHES]
    expected, *present = compiled(grouped, "ref", None).run(inputs | dict(zip(CACHES, before)))
    np.testing.assert_allclose(model.run(inputs, state=state)[0], expected, atol=1e-4)
    ends = np.maximum(inputs["mask"].sum(1), inputs["qkv"].shape[1])
    for name, old, new in zip(CACHES, before, present):
        for sequence, end in enumerate(ends):
            new[sequence, :, end : old.shape[2]] = old[sequence, :, end:]
        np.testing.assert_array_equal(state[name], new)


def check_unchanged_by(model, state, inputs, message):
    before, length = dict(state), state.length
    with pytest.raises(InputError, match=message):
        model.run(inputs, state=state)
    np.testing.assert_equal(dict(state), before)
    assert state.length == length


def test_a_ragged_batch_grows_from_a_padded_prompt(target):
    state = (model := compiled(grouped, target)).new_state()
    for inputs in [step(5, [5, 2]), step(1, [6, 3]), step(1, [7, 4]), step(60, [67, 64]), step(1, [68, 65], 70)]:
        check_attention(model, state, inputs)
    assert state.length == 70 and not any(ins.op.binds for ins in build_of(model).program.main)


def test_a_failed_step_puts_back_the_rows_that_it_wrote_over(target):
    state = (model := compiled(grouped, target)).new_state()
    check_unchanged_by(model, state, step(2, [2, 2, 2], pick=99), "out of range")
    for inputs in [step(5, [5, 4]), step(1, [6, 5]), step(1, [7, 6])]:
        check_attention(model, state, inputs)
    check_unchanged_by(model, state, step(1, [8, 7]) | {"qkv": normal(2, 1, 32)}, "must have size 64")  # no launch
    for count, lengths in [(1, [8, 2]), (3, [3, 9]), (70, [70, 75])]:
        check_attention(model, state, step(1, [7, 6]))
        check_unchanged_by(model, state, step(count, lengths, pick=99), "out of range")
    check_attention(model, state, step(1, [8, 7]))
    check_unchanged_by(model, state, step(1, [3, 0]), "out of range")  # a sequence has no last token


def test_a_cache_is_copied_cut_and_reordered(target):
    state = (model := compiled(grouped, target)).new_state()
    for name in CACHES:
        state[name] = np.concatenate([normal(2, 1, 5, 16), np.full((2, 1, 9, 16), np.nan, np.float32)], 2)
    check_attention(model, state, step(1, [5, 5]))
    state.truncate(5)
    fork, before = state.copy(), dict(state)
    check_attention(model, fork, step(1, [6, 2]))  # the second sequence leaves a row that was NaN unwritten
    np.testing.assert_equal(dict(state), before)
    fork.reorder([1, 1, 0])
    check_attention(model, fork, step(1, [3, 3, 7]))
    assert np.isfinite(fork["past_value"]).all()


def test_a_cache_of_a_fixed_size_is_saved_and_never_grows(tmp_path):
    anyshape.compile(grouped(8), "cpu", state="auto").save(path := tmp_path / "fixed.anyshape")
    state = (model := anyshape.load(path)).new_state()
    for name in CACHES:
        state[name] = normal(2, 1, 8, 16)
    for inputs in [step(3, [3, 2]), step(1, [4, 3]), step(1, [8, 4])]:
        check_attention(model, state, inputs)
    check_unchanged_by(model, state, step(1, [9, 5]), "must fit the cache")
    check_unchanged_by(model, state, step(1, [5, 5], pick=99), "out of range")
    with pytest.raises(InputError, match="no history"):
        state.truncate(0)


def scattered(model, *steps):
    """A state that has taken the steps, each of which agrees with NumPy."""
    state, rows, ring = model.new_state(), normal(2, 6, 8), np.zeros((2, 8, 4), np.float32)
    state["past"] = rows
    for count, at in steps:
        x = normal(2, count, 8, seed=sum(at))
        for sequence, start in enumerate(at):
            rows[sequence, start : start + count] = ring[sequence].T[(start + np.arange(count)) % 4] = x[sequence]
        model.run({"x": x, "at": at}, state=state)
        np.testing.assert_equal(dict(state), {"past": rows, "past_ring": ring})
    return state


def test_tensor_scatter_is_linear_or_circular_and_refuses_bad_positions(target):
    model = compiled(scattering, target)
    state = scattered(model, (3, [0, 3]), (1, [3, 2]), (1, [4, 5]), (0, [0, 0]), (4, [2, 1]))
    for at in [[5, 0], [1, -1], [0, 2**63 - 1], [-(2**63), 0]]:
        check_unchanged_by(model, state, {"x": normal(2, 2, 8), "at": at}, "out of range")
    check_unchanged_by(model, state, {"x": normal(2, 5, 8), "at": [0, 0]}, "the length of the update")
    model.run({"x": normal(2, 1, 8), "at": [0, 0]}, state=state)
    before, x = dict(state), normal(2, 1, 8, seed=9)
    (y,) = model.run({"x": x, "at": [1, 1]}, state=(fork := state.copy()), out=[np.empty((2, 8), np.float32)])
    np.testing.assert_allclose(y, fork["past"].sum(1) + fork["past_ring"].sum(2), atol=1e-5)
    np.testing.assert_equal(dict(state), before)
    with pytest.raises(InputError, match=r"no input gives the size room .* set state\['past'\]"):
        model.run({"x": x, "at": [1, 1]}, state=model.new_state())


@pytest.mark.parametrize("target", ["ref", "cpu"])
def test_bad_positions_are_refused_without_state_too(target):
    with pytest.raises(InputError, match="out of range"):
        compiled(scattering, target, None).run([normal(1, 1, 8), [-1], normal(1, 6, 8), normal(1, 8, 4)])
    with pytest.raises(InputError, match="out of range"):
        compiled(grouped, target, None).run(step(1, [0], 3) | dict.fromkeys(CACHES, normal(1, 1, 2, 16)))


def test_a_step_that_stops_between_two_writes_is_undone():
    """The size that it reads back between them is wrong unless it is 16."""
    proto = scattering(between="size = Gather(at, zero)  z = Reshape(sums, size)", tail="y = Unsqueeze(z, zero)")
    state = (model := anyshape.compile(proto, "cpu", state="auto")).new_state()
    state["past"] = normal(2, 20, 8)
    model.run({"x": normal(2, 1, 8), "at": [16, 0]}, state=state)
    check_unchanged_by(model, state, {"x": normal(2, 1, 8, seed=1), "at": [3, 1]}, "node 'z'")


def test_rows_that_16_bits_cannot_hold_are_put_back_exactly():
    proto = onnx_model(
        """(float[b, s, 8] x, int64[b] at, float[b, 6, 8] past) => (float[b, 6, 8] present) {
            new = Mul(x, huge)
            present = TensorScatter<axis = 1>(past, new, at)
        }""",
        huge=np.float32(1e30),
    )
    proto.opset_import[0].version = 24
    state = (model := anyshape.compile(proto, "cpu", precision="fp16", state="auto")).new_state()
    model.run([normal(2, 6, 8), [0, 0]], state=state)
    check_unchanged_by(model, state, [normal(2, 2, 8), [1, 5]], "out of range")


def test_a_cache_whose_old_rows_are_read_is_copied(caplog):
    tail = "old = ReduceSum<keepdims = 0>(past, one)  y = Sub(sums, old)"
    with caplog.at_level(logging.INFO, "anyshape"):
        scattered(anyshape.compile(scattering(tail=tail), "ref", state="auto"), (2, [0, 3]), (1, [1, 4]))
    assert "state in place: present_ring -> past_ring" in caplog.messages
    assert "state copied at each step: present -> past" in caplog.messages


@pytest.mark.parametrize(("name", "precision"), [("cpu", None), ("gpu:sm_90", "fp16")])
@pytest.mark.parametrize("make", [grouped, scattering])
def test_no_kernel_copies_a_cache(make, name, precision):
    main = run_passes(anyshape.parse_onnx(make()), Recipe.of(name, precision).with_state("auto").passes).main
    stored = [written(x) for ins in main if isinstance(ins.op, ops.Fused) for x in ins.op.body.outputs]
    sizes = {"b": 1, "s": 1, "p": 10**6, "total": 10**6 + 1, "room": 10**6}
    floats = [x.shape.elements for x in stored if x.dtype.is_float]
    assert max(sym.evaluate(x, {symbol: sizes[symbol.name] for symbol in sym.symbols(x)}) for x in floats) <= 64


@pytest.mark.parametrize(("make", "precision"), [(grouped, None), (lambda: grouped(8), "fp16"), (scattering, None)])
def test_verify_follows_the_writes(make, precision):
    report = verify(make(), "ref", state="auto", precision=precision, shapes=4)
    assert report.passed and max(len(trial.differences) for trial in report.trials) == 4 * 3, report
