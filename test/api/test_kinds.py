"""Models that are compiled once for each kind of input, and never for a size."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from frontend.onnx_cases import assert_same, parse, peer
from models import normal

import anyshape
from anyshape.api import origin, specialise
from anyshape.api.recipe import Recipe
from anyshape.errors import InputError, ModelError
from anyshape.verify import verify

JOIN = "(float[b,s,2] past, float[b,s,2] x) => (float[b,s,2] z) {z = Concat<axis = 1>(past, x)}"
SUM = "(float[n,m] x, int64[k] a, int64[1] b) => (y) {s = ReduceSum<keepdims = 0>(x, a) y = Unsqueeze(s, b)}"
SQUEEZE_IF_ONE = """dims = Shape({x}) t{x} = Gather(dims, last) single = Equal(t{x}, one)
    y = If(single) <then_branch = p () => (float[] u) {{u = Squeeze({x}, last)}},
                    else_branch = q () => (float[] v) {{v = Identity({x})}}>"""
LAST_AND_ONE = "<int64[1] last = {-1}, int64[1] one = {1}>"


def floats(**shapes):
    return {name: normal(*shape, seed=len(name)) for name, shape in shapes.items()}


def join(past, new):
    return floats(past=(1, past, 2), x=(1, new, 2))


def summed(x, a, b=0):
    return {"x": normal(*x), "a": np.int64(a), "b": np.int64([b])}


# A graph, its runs, and how many compiles they take.
KINDS = {
    "dims of one name differ": (JOIN, [join(2, 2), join(3, 1), join(0, 5), join(4, 1), join(1, 1)], 2),
    "three dims of one name are equal in changing pairs": (
        "(float[n] a, float[n] b, float[n] c) => (z) {z = Concat<axis = 0>(a, b, c)}",
        [floats(a=(a,), b=(b,), c=(c,)) for a, b, c in [(1, 1, 2), (1, 2, 1), (2, 1, 1), (1, 2, 3)]],
        3,
    ),
    "one input has a name twice": ("(float[n,n] x) => (z) {z = Transpose(x)}", [floats(x=(2, 3)), floats(x=(4, 1))], 2),
    "a dim of one name broadcasts": (
        "(float[b,s] x, float[b,s] mask) => (z) {z = Mul(x, mask)}",
        [floats(x=(3, 4), mask=(1, 4)), floats(x=(1, 2), mask=(5, 2))],
        2,
    ),
    "a merged decoder's first step has an empty cache": (
        """(float[b,t] states, float[b,t] cache, bool[1] cached) => (z) {
            z = If(cached) <then_branch = p () => (float[] u) {u = Add(states, cache)},
                            else_branch = q () => (float[] v) {v = Neg(states)}>}""",
        [floats(states=(1, t), cache=(1, c)) | {"cached": np.array([c > 0])} for t, c in [(5, 0), (5, 5), (7, 0)]],
        2,
    ),
    "an input has no declared rank": (
        "(float[] x, float[2,1] w) => (z) {z = MatMul(x, w)}",
        [floats(x=shape) for shape in [(3, 2), (2,), (5, 2), (4, 1, 2), (1, 2)]],
        3,
    ),
    "an initialiser is overridden": (
        "(float[n] x, float gain = {2}, float[1] bias = {1}) => (z) {y = Mul(x, gain) z = Add(y, bias)}",
        [floats(x=(3,)), floats(x=(3,), gain=()), floats(x=(2,)) | {"gain": np.array(7, "f")}, floats(x=(5,))],
        2,
    ),
    "an overridden initialiser is an axis": (
        "(float[n,m] x, int64[1] a = {0}) => (z) {z = ReduceSum(x, a)}",
        [floats(x=(2, 3)), floats(x=(2, 3)) | {"a": np.int64([1])}, floats(x=(4, 5)) | {"a": np.int64([1])}],
        2,
    ),
    "values decide axes": (SUM, [summed((2, 3), [0]), summed((3, 2), [0]), summed((2, 3), [0, 1])], 2),
    "the length of a shape decides a rank": (
        "(float[n] x, int64[k] s) => (z) {z = Reshape(x, s)}",
        [floats(x=(12,)) | {"s": np.int64(s)} for s in ([3, 4], [2, -1], [2, 2, 3], [12, 1], [1, -1, 2])],
        2,
    ),
    "the length of an index tuple decides a rank": (
        "(float[2,3] x, int64[n,k] i) => (z) {z = GatherND(x, i)}",
        [floats(x=(2, 3)) | {"i": np.int64(i)} for i in ([[1, 2]], [[1], [0]], [[0, 1], [1, 1]])],
        2,
    ),
    "a squeeze with no axes meets sizes of 1": (
        "(float[b,1,t,2] y, float[b,t,2] x) => (z) {s = Squeeze(y) z = Add(x, s)}",
        [floats(y=(b, 1, t, 2), x=(b, t, 2)) for b, t in [(2, 3), (1, 3), (1, 5), (0, 2), (1, 1), (4, 4)]],
        3,
    ),
    "many squeezes turn on one size": (
        "(float[b,2] x) => (y, z) {n = Neg(x) y = Squeeze(x) z = Squeeze(n)}",
        [floats(x=(b, 2)) for b in (2, 1, 3, 1)],
        2,
    ),
    "an If squeezes an axis only where it is 1": (
        f"(float[b,3,t] x) => (z) {LAST_AND_ONE} {{{SQUEEZE_IF_ONE.format(x='x')} z = Relu(y)}}",
        [floats(x=(2, 3, t)) for t in (1, 4, 0, 1, 9)],
        2,
    ),
    "what follows an If suits only its second branch": (
        f"(float[b,t] x) => (z) {LAST_AND_ONE} {{{SQUEEZE_IF_ONE.format(x='x')} z = Transpose<perm = [1,0]>(y)}}",
        [floats(x=(2, t)) for t in (4, 2)],
        1,
    ),
    "a rank depends on a count in the data": (
        "(bool[n] m) => (y) {found = NonZero(m) y = Squeeze(found)}",
        [{"m": np.array(m, bool)} for m in ([1, 1, 0], [0, 1], [0, 0], [1, 0, 0, 0], [1] * 5)],
        2,
    ),
    "a rank depends on a float's sign": (
        """(float[n] x, float t) => (y) <float zero = {0}> {c = Greater(t, zero)
            y = If(c) <then_branch = p () => (float[] u) {u = ReduceSum<keepdims = 0>(x)},
                       else_branch = q () => (float[] v) {v = Neg(x)}>}""",
        [floats(x=(3,)) | {"t": np.array(t, "f")} for t in (1, -1, 2, -2, 3)],
        2,
    ),
    "only the branch that is taken restricts a size": (
        """(float[n] x, bool c, float[3] w) => (y) {
            y = If(c) <then_branch = p () => (float[] u) {u = MatMul(x, w)},
                       else_branch = q () => (float[] v) {v = Neg(x)}>}""",
        [floats(x=(n,)) | {"c": np.array(c)} for n, c in [(5, False), (3, True), (4, False), (3, False)]],
        2,
    ),
    "a computed reshape target comes to -1 or 0": (
        """(float[n,m] x, float[k] v) => (z) <int64[1] two = {2}, int64[1] three = {3}> {
            s = Shape(v) u = Sub(s, two) t = Concat<axis = 0>(u, three) z = Reshape(x, t)}""",
        [floats(x=x, v=(k,)) for x, k in [((3, 2), 4), ((3, 2), 1), ((3, 5), 1), ((4, 3), 2), ((3, 3), 5)]],
        3,
    ),
}


@pytest.fixture
def compiles(monkeypatch):
    programs, compile_program = [], Recipe.compile
    monkeypatch.setattr(Recipe, "compile", lambda self, x: programs.append(x) or compile_program(self, x))
    return programs


def check(name, target, compiles):
    graph, runs, count = KINDS[name]
    model, session = anyshape.compile(parse(graph), target), peer(parse(graph))
    for inputs in runs * 2:
        assert_same(model.run(inputs), session.run(None, inputs))
    assert len(compiles) == count


@pytest.mark.parametrize(
    "name, target",
    [(name, "ref") for name in KINDS] + [(name, "cpu") for name in KINDS if name.startswith(("dims", "an If", "only"))],
)
def test_compiles_once_for_each_kind(name, target, compiles):
    check(name, target, compiles)


def test_every_target_tells_which_choice_a_run_broke(target, compiles):
    check("a rank depends on a count in the data", target, compiles)


def test_logs_each_further_compile(caplog):
    caplog.set_level(logging.INFO, "anyshape")
    joining, summing = anyshape.compile(parse(JOIN), "ref"), anyshape.compile(parse(SUM), "ref")
    caplog.clear()
    for past in (3, 4):
        joining.run(join(past, 1))
        summing.run(summed((past, 2), [0, 1]))
    assert caplog.messages == [
        "compiling for dims of one name that differ: input 'x' has s = 1, but 'past' has s = 3",
        "compiling for a = [0, 1], b = [0]",
    ]


def test_equal_dims_go_back_to_the_variant_that_knows_them_equal():
    model = anyshape.compile(parse(JOIN), "ref")
    model.run(join(3, 1))
    assert str(model.outputs[0]) == "z: float32[b, s + s_2, 2]"
    model.run(join(2, 2))
    assert str(model.outputs[0]) == "z: float32[b, 2*s, 2]"


def test_a_run_of_the_latest_kind_is_not_matched_again(monkeypatch):
    unranked = KINDS["an input has no declared rank"]
    for graph, inputs in [(JOIN, join(2, 2)), (JOIN, join(3, 1)), (unranked[0], unranked[1][0])]:
        expected = (model := anyshape.compile(parse(graph), "ref")).run(inputs)
        with monkeypatch.context() as patch:
            patch.delattr(specialise, "Call")
            assert_same(model.run(inputs) + model.run(list(inputs.values())), expected * 2)


def test_dims_that_must_agree_are_an_error_and_cost_no_compile(compiles):
    model = anyshape.compile(parse("(float[n] x, float[n] y) => (z) {z = Add(x, y)}"), "ref")
    with pytest.raises(InputError, match=r"(?s)'y' has n = 3, but 'x' has n = 2.*node 'Add:z'"):
        model.run(floats(x=(2,), y=(3,)))
    assert len(compiles) == 1


def test_keeps_only_the_recent_kinds(monkeypatch, compiles):
    monkeypatch.setattr(specialise, "MAX_VARIANTS", 2)
    model = anyshape.compile(parse(SUM), "ref")
    for axis in (0, 1, 0, -1, 0, 1):
        model.run(summed((2, 3), [axis]))
    assert len(compiles) == 4


def test_a_bad_value_is_an_error_of_that_run():
    model = anyshape.compile(parse(SUM), "ref")
    with pytest.raises(InputError, match=r"with a = \[5\].*has no axis 5"):
        model.run(summed((2, 3), [5]))
    assert_same(model.run(summed((2, 3), [1], 1)), [normal(2, 3).sum(1)[:, None]])


def test_an_axis_that_comes_from_large_data_is_refused():
    graph = "(float[n,m] x) => (y) {t = ReduceMax<keepdims = 0>(x) a = Cast<to = 7>(t) y = CumSum(x, a)}"
    with pytest.raises(ModelError, match=r"CumSum.*the axis must be known at compile time"):
        anyshape.compile(parse(graph), "ref")


def test_a_faulty_branch_is_an_error_of_the_runs_that_take_it():
    graph = """(float[2] x, bool c) => (y) {y = If(c) <then_branch = p () => (float[] u) {u = Softmax<axis = 3>(x)},
                                                       else_branch = q () => (float[] v) {v = Neg(x)}>}"""
    model = anyshape.compile(parse(graph), "ref")
    with pytest.raises(InputError, match="has no axis 3"):
        model.run([normal(2), True])
    assert_same(model.run([normal(2), False]), [-normal(2)])


def test_a_size_that_the_taken_branch_refuses_is_an_error():
    model = anyshape.compile(parse(KINDS["only the branch that is taken restricts a size"][0]), "ref")
    for _ in range(2):
        with pytest.raises(InputError, match=r"'MatMul:u'.*n = 5"):
            model.run([normal(5), True])


def test_verify_takes_the_kind_from_its_inputs():
    assert verify(parse(JOIN), "ref", against="onnxruntime", inputs=join(3, 1)).passed


def test_a_rank_that_changes_within_a_loop_is_an_error():
    graph = """(float[n] x) => (y) <int64 trips = {3}, int64[1] zero = {0}> {
        y = Loop(trips, "") <body = b (int64 i, bool c) => (bool d, int64 size) {
            d = Identity(c) stop = Unsqueeze(i, zero) part = Slice(x, zero, stop) s = Squeeze(part) size = Size(s)}>}"""
    with pytest.raises(InputError, match=r"'Squeeze:s'.*must not change during a run"):
        anyshape.compile(parse(graph), "ref").run([normal(4)])


def test_threads_that_meet_a_new_kind_compile_it_once(compiles):
    model, start = anyshape.compile(parse(JOIN), "cpu"), threading.Barrier(4)

    def work(new):
        start.wait()
        for past in range(8):
            inputs = join(past, new)
            assert_same(model.run(inputs), [np.concatenate(list(inputs.values()), 1)])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 5)))
    assert len(compiles) == 2


WEIGHTED = "(float[n,64] a, float[n,64] b, float[64,64] w) => (z) {x = Concat<axis = 0>(a, b) z = MatMul(x, w)}"
UNEVEN = floats(a=(1, 64), b=(2, 64))


def test_a_later_kind_has_the_weights_that_were_compiled(tmp_path):
    proto, path = parse(WEIGHTED), tmp_path / "model.onnx"
    expected = peer(proto).run(None, UNEVEN)
    onnx.save(proto, path)
    models = [anyshape.compile(source, "ref") for source in (proto, path)]
    proto.graph.initializer[0].raw_data = bytes(4 * 64 * 64)
    onnx.save(proto, path)
    for model in models:
        assert_same(model.run(UNEVEN), expected)


def test_a_large_file_may_be_deleted_but_not_written_over(tmp_path, monkeypatch):
    monkeypatch.setattr(origin, "SMALL", 0)
    proto, paths = parse(WEIGHTED), [tmp_path / "deleted.onnx", tmp_path / "rewritten.onnx"]
    for path in paths:
        onnx.save(proto, path)
    deleted, rewritten = (anyshape.compile(path, "ref") for path in paths)
    paths[0].unlink()
    paths[1].write_bytes(b"short")
    assert_same(deleted.run(UNEVEN), peer(proto).run(None, UNEVEN))
    with pytest.raises(InputError, match="has been written over since it was compiled"):
        rewritten.run(UNEVEN)
