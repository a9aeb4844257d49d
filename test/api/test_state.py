"""A model with state gives what the same model gives when its caller carries the tensors by hand."""

import copy
import logging
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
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

HEADS, SHARED, WIDTH = 4, 2, 16
NAMES = ["past.0.key", "past.0.value"]


def decoder(past="past", width=WIDTH):
    """One layer with grouped heads, whose cache is that of ONNX's Attention."""
    cache = f"float[batch, {SHARED}, {past}, {width}]"
    model = onnx_model(
        f"""(int64[batch, seq] ids, {cache} "past.0.key", {cache} "past.0.value")
            => (float[batch, seq, ?] y, float[?, ?, ?, ?] "present.0.key", float[?, ?, ?, ?] "present.0.value") {{
            x = Gather(table, ids)
            q = MatMul(x, wq)
            raw = MatMul(x, wk)
            k = Tanh(raw)
            v = MatMul(x, wv)
            y, "present.0.key", "present.0.value" =
                Attention<q_num_heads = {HEADS}, kv_num_heads = {SHARED}, is_causal = 1>(
                    q, k, v, , "past.0.key", "past.0.value")
        }}""",
        table=normal(50, 32),
        wq=normal(32, HEADS * width) / 6,
        wk=normal(32, SHARED * width, seed=1) / 6,
        wv=normal(32, SHARED * width, seed=2) / 6,
    )
    model.opset_import[0].version = 23
    return model


def recurrent():
    """A state that is replaced, one that slides, and one that never changes."""
    return onnx_model(
        """(float[1, rows, 8] h, float[batch, seq, 8] x, float[batch, kept, 8] window, float[1, 8] gain)
           => (float[1, batch, 8] h2, float[batch, 8] y, float[batch, ?, 8] window2, float[1, 8] gain2) {
            steps = Transpose<perm = [1, 0, 2]>(x)
            all, h2 = GRU<hidden_size = 8>(steps, w, r, , , h)
            joined = Concat<axis = 1>(window, x)
            window2 = Slice(joined, start, end, one)
            total = ReduceSum<keepdims = 0>(window2, one)
            y = Add(total, gain)
            gain2 = Identity(gain)
        }""",
        w=normal(1, 24, 8) / 3,
        r=normal(1, 24, 8, seed=1) / 3,
        start=[-4],
        end=[1 << 40],
        one=[1],
    )


RECURRENT = {"h2": "h", "window2": "window", "gain2": "gain"}


@cache
def stateful(target, precision=None):
    return anyshape.compile(decoder(), target, state="auto", precision=precision)


@cache
def plain():
    return anyshape.compile(decoder(), "ref")


def tokens(batch, seq, seed=0):
    return np.random.default_rng([batch, seq, seed]).integers(0, 50, (batch, seq))


def by_hand(*steps):
    """The last step's outputs, the cache among them."""
    cache = [np.zeros((len(steps[0]), SHARED, 0, WIDTH), np.float32)] * 2
    for ids in steps:
        y, *cache = plain().run([ids, *cache])
    return [y, *cache]


def check(model, state, *steps, tolerance=1e-4):
    """Take the last of the steps, on a state that has taken the others."""
    (y,) = model.run({"ids": steps[-1]}, state=state)
    assert type(y) is np.ndarray and state.length == sum(ids.shape[1] for ids in steps)
    for got, expected in zip([y, *(state[name] for name in NAMES)], by_hand(*steps), strict=True):
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


def started(model, *steps):
    state = model.new_state()
    for ids in steps:
        model.run([ids], state=state)
    return state


def test_a_cache_grows_past_its_capacity(target):
    model, steps = stateful(target), [tokens(2, seq, at) for at, seq in enumerate([5, 1, 0, 58, 1, 1, 70])]
    assert [x.name for x in (*model.inputs, *model.outputs)] == ["ids", "y"]
    state = model.new_state()
    assert state.length == 0 and list(state) == NAMES
    for count in range(1, len(steps) + 1):
        check(model, state, *steps[:count])


@pytest.mark.parametrize("target", ["ref", "cpu"])
def test_a_16_bit_precision_narrows_the_cache(target):
    model, steps = stateful(target, "fp16"), [tokens(2, 5), tokens(2, 1)]
    check(model, state := started(model, steps[0]), *steps, tolerance=1e-2)
    assert state[NAMES[0]].dtype == np.float16 and model.outputs[0].dtype == np.float32


def test_a_failed_step_leaves_the_state_as_it_was(target):
    model, first = stateful(target), tokens(2, 5)
    state = model.new_state()
    with pytest.raises(InputError, match="index"):
        model.run([np.full((3, 2), 50)], state=state)  # which does not settle the batch either
    check(model, state, first)
    with pytest.raises(InputError, match="index"):
        model.run([np.full((2, 80), 50)], state=state)
    with pytest.raises(InputError, match="input 'ids' has batch = 3, but the state has 2"):
        model.run([tokens(3, 1)], state=state)
    check(model, state, first, tokens(2, 1))


def test_a_copy_goes_its_own_way(target):
    model, first = stateful(target), tokens(2, 5)
    state = started(model, first)
    other = copy.deepcopy(state)
    check(model, other, first, tokens(2, 2, 1))
    check(model, state, first, tokens(2, 3, 2))
    check(model, other, first, tokens(2, 2, 1), tokens(2, 1))


def test_what_is_cut_off_is_never_read(target):
    model, first = stateful(target), tokens(2, 5)
    state = model.new_state()
    for name, x in zip(NAMES, by_hand(first)[1:]):
        state[name] = np.concatenate([x, np.full((2, SHARED, 40, WIDTH), np.nan, np.float32)], 2)
    assert state.length == 45
    model.run([tokens(2, 1)], state=state)
    state.truncate(5)
    check(model, state, first, tokens(2, 2))


def test_rows_are_reordered_repeated_and_dropped(target):
    model, first = stateful(target), tokens(3, 5)
    state = started(model, first)
    state.reorder([2, 0, 2, 2])
    check(model, state, first[[2, 0, 2, 2]], tokens(4, 1))


def test_one_tensor_is_set_and_what_is_read_is_a_copy(target):
    model, first, last = stateful(target), tokens(2, 5), tokens(2, 1)
    state, (_, keys, values) = started(model, first), by_hand(first)
    state[NAMES[0]][...] = 0
    state[NAMES[1]] = doubled = 2 * values
    doubled[...] = 0
    out = [np.empty((2, 1, HEADS * WIDTH), np.float32)]
    assert model.run([last], state=state, out=out)[0] is out[0]
    np.testing.assert_allclose(out[0], plain().run([last, keys, 2 * values])[0], atol=1e-4)


def test_threads_share_a_model(target):
    model = stateful(target)

    def decode(seed):
        steps = [tokens(1, seq, seed) for seq in (3 + seed, 1, 2)]
        check(model, started(model, *steps[:-1]), *steps)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(decode, range(4)))


def test_other_pairs_are_replaced_at_each_step(target, caplog):
    with caplog.at_level(logging.INFO, "anyshape"):
        model = anyshape.compile(recurrent(), target, state=RECURRENT)
    assert "state copied at each step: h2 -> h, window2 -> window" in caplog.messages
    assert "state in place: gain2 -> gain" in caplog.messages
    reference, state = anyshape.compile(recurrent(), "ref"), model.new_state()
    state["gain"] = gain = normal(1, 8)
    h, window = np.zeros((1, 3, 8), np.float32), np.zeros((3, 0, 8), np.float32)
    for seq, out in [(2, None), (1, [np.empty((3, 8), np.float32)]), (3, None)]:
        h, y, window, _ = reference.run([h, x := normal(3, seq, 8), window, gain])
        got = [*model.run([x], state=state, out=out), state["h"], state["window"]]
        for ours, expected in zip(got, [y, h, window], strict=True):
            np.testing.assert_allclose(ours, expected, atol=1e-4)
    assert state.length == 4
    with pytest.raises(InputError, match="'h' has no history"):
        state.truncate(1)


@pytest.mark.parametrize("past", ["seq", "?"])
def test_the_cache_may_have_the_name_of_another_dim_or_none(past):
    model, steps = anyshape.compile(decoder(past), "ref", state="auto"), [tokens(2, seq) for seq in (3, 3, 1)]
    state = model.new_state()
    for count in range(1, len(steps) + 1):
        check(model, state, *steps[:count])
    assert sum(isinstance(x.op, ops.Update) for x in build_of(model).program.main) == 2


def test_it_is_saved_and_pickled(tmp_path, monkeypatch):
    stateful("cpu").save(path := tmp_path / "decoder.anyshape")
    models = [anyshape.load(path), pickle.loads(pickle.dumps(stateful("cpu")))]
    monkeypatch.setattr("anyshape.api.saving.source_digest", lambda: "another release")
    for model in [*models, anyshape.load(path)]:
        check(model, started(model, tokens(2, 4)), tokens(2, 4), tokens(2, 1))


@pytest.mark.parametrize("target", ["cpu", "gpu:sm_90"])
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_no_kernel_copies_the_cache(target, precision):
    program = run_passes(anyshape.parse_onnx(decoder()), Recipe.of(target, precision).with_state("auto").passes)
    groups = [x.op for x in program.main.walk() if isinstance(x.op, ops.Fused)]
    heads = [
        x.dims for group in groups for x in map(written, group.body.outputs) if sym.divides(WIDTH, x.shape.elements)
    ]
    assert {symbol.name for dims in heads for symbol in sym.symbols(*dims)} == {"batch", "seq"}  # a mask has the past
    assert [n for group in groups if (n := sum(isinstance(x.op, ops.Update) for x in group.body))] == [2]
    assert not any(ins.op.binds for ins in program.main)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (True, "state must be 'auto' or a dict"),
        ({}, "state must be 'auto' or a dict"),
        ("auto", "found no output present"),
        ({"h": "h2"}, "the model has no output 'h'"),
        ({"h2": "g"}, "the model has no input 'g'"),
        ({"h2": "h", "window2": "h"}, "input 'h' more than one output"),
        ({"y": "h"}, "cannot pair output y: float32"),
    ],
)
def test_bad_pairs_are_refused(state, message):
    with pytest.raises(InputError, match=message):
        anyshape.compile(recurrent(), "ref", state=state)


def test_misuse_is_explained():
    model, ids = stateful("ref"), tokens(2, 3)
    state = started(model, ids)
    for call, message in [
        (plain().new_state, "the model has no state"),
        (lambda: model.run([ids]), "a run needs one"),
        (lambda: stateful("cpu").run([ids], state=state), "is another model's"),
        (lambda: model.run({"ids": ids, NAMES[0]: ids}, state=state), "unknown input 'past.0.key'"),
        (lambda: model.run([ids[0]], state=state), "input 'ids' must have rank 2"),
        (lambda: state["present.0.key"], "It has the paired inputs: past.0.key"),
        (lambda: state.__setitem__(NAMES[0], normal(2, 3, 4, WIDTH)), "must have size 2 along axis 1"),
        (lambda: state.truncate(4), "from 0 to 3, not 4"),
        (lambda: state.reorder([0, 2]), "index 2 is out of range"),
        (lambda: state.reorder([0.5]), "must be a list of integers"),
        (lambda: model.new_state().reorder([0]), "no batch to reorder"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    state[NAMES[1]] = normal(2, SHARED, 4, WIDTH)
    with pytest.raises(InputError, match=r"'past.0.value' has length = 4, but its 'past.0.key' has 3"):
        model.run([ids], state=state)


def test_a_program_that_would_write_its_input_is_refused():
    text = "main(x: f32[8], y: f32[2]) { %0 = update[0, 3](x, y); return %0 }"
    with pytest.raises(InputError, match="would write into an input"):
        anyshape.compile(anyshape.Program.parse(text), "cpu")


@pytest.mark.parametrize(("model", "state"), [(decoder, "auto"), (recurrent, RECURRENT)])
def test_verify_takes_several_steps(model, state):
    report = verify(model(), "ref", state=state, shapes=3)
    assert report.passed and len(report.trials[0].differences) == 4 * len(model().graph.output)


def test_verify_finds_a_fault_that_only_a_later_step_shows(monkeypatch):
    step = anyshape.State._step

    def forgetful(state, *arguments):
        if getattr(state, "has_run", False):
            state[NAMES[0]] = np.zeros_like(state[NAMES[0]])
        state.has_run = True
        return step(state, *arguments)

    monkeypatch.setattr(anyshape.State, "_step", forgetful)
    (trial,) = verify(decoder(), "ref", state="auto", shapes=1).failures
    assert trial.error.startswith("step 2, at ") and "present.0.key" in str(trial)


@pytest.mark.needs("gpu", "torch")
def test_device_inputs_on_changing_streams():
    """Prompts long enough for the largest attention tiles, onto a cache whose spare rows hold NaN."""
    import torch

    model = anyshape.compile(decoder(width=64), "gpu", precision="fp16", state="auto")
    reference, state = anyshape.compile(decoder(width=64), "ref"), model.new_state()
    cache, streams = [normal(8, SHARED, 0, 64)] * 2, [torch.cuda.Stream(), torch.cuda.Stream(), None]
    for name in state:
        state[name] = np.full((8, SHARED, 1000, 64), np.nan, np.float32)
    model.run([tokens(8, 1)], state=state)
    state.truncate(0)
    for at, seq in enumerate([700, 1, 1, 1, 1, 1, 1, 300, 19, 1, 1, 5]):
        expected, *cache = reference.run([ids := tokens(8, seq, at), *cache])
        (y,) = model.run([torch.from_numpy(ids).cuda()], state=state, stream=streams[at % 3])
        np.testing.assert_allclose(torch.from_dlpack(y).cpu(), expected, atol=2e-2)
        if at == 6:
            state = state.copy()
            state.reorder(order := [7, 7, 0, 1, 2, 3, 4, 5])
            cache = [x[order] for x in cache]
    np.testing.assert_allclose(state[NAMES[1]], cache[1], atol=1e-2)
