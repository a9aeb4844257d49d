import itertools

import numpy as np
import onnx
import pytest
from models import normal, onnx_model, tagger, tagger_inputs

import anyshape
from anyshape import Program
from anyshape.verify.inputs import Feeds, read_inputs
from anyshape.verify.sizes import SizeSpace


def guarded(*guards, symbols=""):
    return Program.parse(f"{symbols}\nmain(x: f32[a, b, c]) {{ {''.join(f'guard {g}; ' for g in guards)} return x }}")


def by_name(sizes):
    return {symbol.name: size for symbol, size in sizes.items()}


def swept(program, count=60, effort=10**9, variants=None):
    return [by_name(sizes) for sizes in itertools.islice(SizeSpace(program).sweep(effort, variants), count)]


@pytest.mark.parametrize(
    "guards",
    [
        ["a == b", "b == c"],
        ["c == a + b", "100 <= a"],
        ["b % 32 == 0", "1 <= b", "c == 2*b"],
        ["(b // 16)*(c // 16) == 196"],
        ["a*b == 60"],
        ["min(b, 8) == b", "b <= a"],
        ["(c - 7) // 2 + 1 == 1500"],
    ],
    ids=", ".join,
)
def test_every_swept_size_satisfies_the_guards(guards):
    found = swept(guarded(*guards), 20)
    assert len({tuple(sizes.values()) for sizes in found}) == len(found) >= 10
    assert all(eval(guard, {}, sizes) for sizes in found for guard in guards)


def test_a_sweep_has_zero_one_the_bounds_and_both_sides_of_tiles():
    found = swept(guarded("c <= 300", symbols="symbol a in 2:40"), 100)
    assert {2, 40} <= {x["a"] for x in found} <= set(range(2, 41))
    assert {0, 1, 31, 33, 64, 65, 127, 129} <= {x["b"] for x in found}
    assert max(x["c"] for x in found) == 300


def test_a_sweep_takes_both_sides_of_each_switch_first_and_keeps_to_its_effort():
    found = swept(guarded(), 20, 10**6, lambda sizes: [by_name(sizes)["b"] > n for n in (43, 1000, 10**5)].count(True))
    assert {43, 44, 1000, 1001} <= {x["b"] for x in found}
    assert max(x["a"] * x["b"] * x["c"] for x in found) <= 10**6


def test_sizes_that_cannot_be_are_explained():
    with pytest.raises(anyshape.Error, match="a = 9 must be at most 4"):
        _ = SizeSpace(guarded("a <= 4")).named({"a": 9}).small
    with pytest.raises(anyshape.Error, match="no symbol 'd'; it has a, b, c"):
        SizeSpace(guarded()).named({"d": 1})


def test_a_mask_is_made_long_enough_for_the_positions_that_index_it():
    program = Program.parse("""main(ids: i64[seq], cache: f32[past], mask: i64[total]) {
        %0 = iota[past + seq](); %1 = gather[0](mask, %0); return %1 }""")
    assert all(x["total"] >= x["past"] + x["seq"] for x in swept(program))
    assert {"seq": 1, "past": 1, "total": 2} in swept(program, 2)


def test_a_mask_is_made_long_enough_for_positions_that_are_stacked_with_their_rows():
    proto = onnx_model(
        """(int64[1, seq] ids, int64[1, total] mask) => (y) <int64 zero = {0}, int64 one = {1}, int64[1] last = {1}>
        {s = Shape(ids) n = Gather(s, one) twice = Add(n, n) r = Range(zero, twice, one) at = Unsqueeze(r, last)
         rows = Mul(at, zero) both = Concat<axis = 1>(rows, at) y = GatherND(mask, both)}"""
    )
    assert all(x["total"] >= 2 * x["seq"] for x in swept(anyshape.parse_onnx(proto)))


def test_generated_inputs_are_valid_at_the_first_attempt():
    proto = onnx_model(
        """(int32[n] ids, int64[n] places, int64[n] divisor, float[n] positive, int64[4, n] attention_mask)
           => (float[n] a, float[n] b, int64[n] c, float[n] d) {
            wide = Cast<to = 7>(ids)
            a = Gather(table, wide)
            shifted = Add(places, two)
            b = Gather(table, shifted)
            c = Div(places, divisor)
            d = Log(positive)
        }""",
        table=normal(30),
        two=np.int64(2),
    )
    program = anyshape.parse_onnx(proto)
    inputs = ids, places, divisor, positive, mask = Feeds(program).at(SizeSpace(program).named({"n": 900}).small)
    assert (set(ids), set(places)) == (set(range(30)), set(range(28)))
    assert divisor.all() and (positive > 0).all()
    assert mask[0].all() and mask[:, 0].all() and not mask.all() and (np.diff(mask) <= 0).all()
    assert all(np.isfinite(y).all() for y in anyshape.compile(program, "ref").run(inputs))


def test_files_and_fills_take_the_place_of_generated_inputs(tmp_path):
    program, given = anyshape.parse_onnx(tagger()), tagger_inputs(4, 6)
    np.save(tmp_path / "ids.npy", given["ids"])
    np.savez(tmp_path / "a=b.npz", ids=given["ids"])
    onnx.save_tensor(onnx.numpy_helper.from_array(given["ids"]), tmp_path / "input_0.pb")
    for source in (f"ids={tmp_path / 'ids.npy'}", tmp_path / "a=b.npz", tmp_path):
        feeds = Feeds(program, read_inputs(program.inputs, [str(source)]), {"gain": 1})
        ids, gain = feeds.at(SizeSpace(program, feeds.sizes).small)
        assert np.array_equal(ids, given["ids"]) and np.array_equal(gain, np.ones((4, 6, 1)))
    with pytest.raises(anyshape.Error, match="say which input"):
        read_inputs(program.inputs, [str(tmp_path / "ids.npy")])
    with pytest.raises(anyshape.Error, match="cannot read inputs"):
        read_inputs(program.inputs, [f"ids={tmp_path / 'input_0.pb'}"])
    with pytest.raises(anyshape.Error, match="unknown input 'tokens'"):
        Feeds(program, fills={"tokens": 0})
