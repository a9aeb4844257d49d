"""Sequences of any length and optionals, in branches and loops and as inputs and outputs, against onnxruntime."""

import numpy as np
import pytest
from frontend.onnx_cases import assert_same, parse, peer
from models import normal

import anyshape
from anyshape import ops
from anyshape.api.recipe import Recipe
from anyshape.errors import InputError
from anyshape.verify import verify

CONSTANTS = "<bool yes = {1}, int64 zero = {0}, int64 one = {1}, int64 last = {-1}, int64[1] at0 = {0}>"
OPTIONAL = "optional(float[])"


def looped(nodes, state="seq(float[])"):
    """A loop's body, whose `nodes` make the state `t` from `s`."""
    return f"<body = b (int64 i, bool c, {state} s) => (bool d, {state} t) {{d = Identity(c) {nodes}}}>"


def branches(then, otherwise, kind="seq(float[])"):
    return f"<then_branch = p () => ({kind} u) {{{then}}}, else_branch = q () => ({kind} v) {{{otherwise}}}>"


def arrays(*shapes):
    return [normal(*shape, seed=at) for at, shape in enumerate(shapes)]


def each(names, *rows):
    """Runs from rows of values. A tuple is the shape of a float tensor."""
    return [{n: normal(*x) if isinstance(x, tuple) else x for n, x in zip(names.split(), row)} for row in rows]


def ints(x):
    return np.array(x, np.int64)


YES, NO = np.array(True), np.array(False)
RAGGED = [arrays((2, 3), (1, 4), (3, 0), (2, 2)), arrays((5, 1)), arrays((1, 2), (1, 2))]

# A graph, its runs, and how many compiles they take if that is not one.
CASES = {
    "a loop appends to a list, which is then stacked": (
        f"""(float[n,2] x) => (z) {CONSTANTS} {{dims = Shape(x) trips = Gather(dims, zero) none = SequenceEmpty()
            all = Loop(trips, yes, none) {looped("row = Gather(x, i) y = Mul(row, row) t = SequenceInsert(s, y)")}
            z = ConcatFromSequence<axis = -1, new_axis = 1>(all)}}""",
        each("x", [(3, 2)], [(1, 2)], [(40, 2)]),
    ),
    "a loop repeats each row by its own count": (
        f"""(float[n,2] x, int64[n] r) => (z) <bool yes = {{1}}, int64[1] two = {{2}}> {{
            n1 = Shape(r) ones = ConstantOfShape<value = int64[1] {{1}}>(n1) none = SequenceEmpty()
            rows = SplitToSequence(x, ones) counts = SplitToSequence(r, ones) trips = SequenceLength(rows)
            all = Loop(trips, yes, none) {
            looped('''row = SequenceAt(rows, i) k = SequenceAt(counts, i)
                to = Concat<axis = 0>(k, two) many = Expand(row, to) t = SequenceInsert(s, many)''')
        }
            z = ConcatFromSequence<axis = 0>(all)}}""",
        each("x r", [(3, 2), ints([2, 1, 3])], [(1, 2), ints([4])], [(4, 2), ints([1, 5, 1, 2])]),
    ),
    "a loop reads the list that it prepends to": (
        f"""(float[n] x, int64 trips) => (seq(float) z) {CONSTANTS} {{start = SequenceConstruct(x)
            z = Loop(trips, yes, start) {
            looped('''a = SequenceAt(s, zero) e = SequenceAt(s, last)
                longer = Concat<axis = 0>(a, e) t = SequenceInsert(s, longer, zero)''')
        }}}""",
        each("x trips", [(2,), ints(3)], [(3,), ints(0)], [(0,), ints(2)]),
    ),
    "a loop appends in some rounds, and reads only after the first": (
        f"""(float[n,2] x, bool[n] keep) => (seq(float) z) {CONSTANTS} {{none = SequenceEmpty() trips = Size(keep)
            z = Loop(trips, yes, none) {
            looped(f'''row = Gather(x, i) k = Gather(keep, i) len = SequenceLength(s)
                some = Greater(len, zero)
                y = If(some) {branches("old = SequenceAt(s, last) u = Add(old, row)", "v = Neg(row)", "float[]")}
                t = If(k) {branches("u = SequenceInsert(s, y)", "v = Identity(s)")}''')
        }}}""",
        each("x keep", *([(len(k), 2), np.array(k, bool)] for k in ([0, 1, 1, 0, 1], [0, 0], [1], []))),
    ),
    "a loop erases from a list": (
        f"""(seq(float[a,b]) x, int64 trips) => (seq(float) z) {CONSTANTS} {{
            z = Loop(trips, yes, x) {looped("t = SequenceErase(s, i)")}}}""",
        each("x trips", [RAGGED[0], ints(2)], [RAGGED[1], ints(1)], [RAGGED[2], ints(0)]),
    ),
    "a loop keeps a list of two ranks": (
        f"""(float[n] x, int64 trips) => (seq(float) z) {CONSTANTS} {{m = ReduceSum<keepdims = 0>(x)
            start = SequenceConstruct(x, m)
            z = Loop(trips, yes, start) {
            looped('''a = SequenceAt(s, zero) e = SequenceAt(s, one) f = Add(a, e)
                t = SequenceConstruct(f, e)''')
        }}}""",
        each("x trips", [(3,), ints(2)], [(1,), ints(0)]),
    ),
    "branches give lists of different lengths": (
        f"""(float[n,m] x, bool c) => (seq(float) z) {{
            z = If(c) {branches("y = Transpose(x) u = SequenceConstruct(x, y)", "v = SequenceEmpty()")}}}""",
        each("x c", [(2, 3), YES], [(2, 3), NO]),
    ),
    "the output is a list": (
        "(float[n,2] x) => (seq(float) z) {b = Transpose(x) c = ReduceSum(x) z = SequenceConstruct(x, b, c)}",
        each("x", [(3, 2)], [(0, 2)]),
    ),
    "positions are data": (
        """(seq(float[a,b]) x, float[c,d] new, int64 p) => (item, seq(float) more, seq(float) fewer, length) {
            item = SequenceAt(x, p) more = SequenceInsert(x, new, p) fewer = SequenceErase(x, p)
            length = SequenceLength(more)}""",
        each("x new p", *([x, (4, 1), ints(p)] for x, p in zip(RAGGED * 2, (1, 0, -1, -4, -1, 0)))),
    ),
    "ragged items are joined": (
        "(seq(float[a,b,2]) x) => (z) {z = ConcatFromSequence<axis = 1>(x)}",
        each("x", [arrays((2, 1, 2), (2, 0, 2), (2, 4, 2))], [arrays((3, 3, 2))], [arrays((1, 0, 2))]),
    ),
    "an axis is split by data, by a chunk and into slices": (
        """(float[2,n] x, int64[k] lengths, int64 chunk) => (seq(float) y, seq(float) z, seq(float) s) {
            y = SplitToSequence<axis = 1>(x, lengths) z = SplitToSequence<axis = -1>(x, chunk)
            s = SplitToSequence<axis = 1, keepdims = 0>(x)}""",
        each("x lengths chunk", [(2, 7), ints([1, 0, 6]), ints(3)], [(2, 4), ints([4]), ints(9)]),
    ),
    "a function is mapped over two sequences": (
        """(seq(float[a,b]) x, seq(float[c,d]) y, float k) => (seq(float) z, seq(int64) dims) {
            z, dims = SequenceMap(x, y, k) <body = b (float[a,b] p, float[c,d] q, float r) => (float[] u, int64[2] v) {
                m = Mul(p, r) u = Add(m, q) v = Shape(p)}>}""",
        each("x y k", *([x, x, ()] for x in RAGGED)),
    ),
    "a sequence has no declared rank": (
        "(seq(float[]) x, float[2] y) => (seq(float) z) {z = SequenceInsert(x, y)}",
        each("x y", *([x, (2,)] for x in (arrays((3,), (1,)), arrays((4,)), arrays((1, 2), (3,)), []))),
        2,
    ),
    "a sequence's items are not as declared": (
        "(seq(float[2]) x) => (seq(float) z) {z = Identity(x)}",
        each("x", [arrays((2,), (2,))], [[]], [arrays((2,), (3,))], [arrays((4,))], [arrays((1, 2))]),
        3,
    ),
    "a loop's state is an optional that starts empty": (
        f"""(float[n] x, int64 trips) => (z) {CONSTANTS} {{none = Optional<type = float[n]>()
            end = Loop(trips, yes, none) {
            looped(
                f'''has = OptionalHasElement(s)
                y = If(has) {branches("old = OptionalGetElement(s) u = Add(old, x)", "v = Neg(x)", "float[]")}
                t = Optional(y)''',
                OPTIONAL,
            )
        }
            z = OptionalGetElement(end)}}""",
        each("x trips", [(2,), ints(4)], [(5,), ints(1)]),
    ),
    "an output is optional": (
        "(float[n] x, bool c) => (optional(float[]) z) {z = If(c) "
        + branches("k = NonZero(x) f = Cast<to = 1>(k) u = Optional(f)", "v = Optional<type = float[]>()", OPTIONAL)
        + "}",
        each("x c", [(3,), YES], [(3,), NO]),
    ),
    "an input is optional": (
        f"""(float[n] x, optional(float[n]) bias) => (z) {{has = OptionalHasElement(bias)
            z = If(has) {branches("k = OptionalGetElement(bias) u = Add(x, k)", "v = Neg(x)", "float[]")}}}""",
        [*each("x bias", [(3,), (3,)], [(2,), None]), {"x": normal(4)}],
        2,
    ),
}


def assert_equal(got, want):
    if isinstance(want, list):
        assert isinstance(got, list)
        for pair in zip(got, want, strict=True):
            assert_equal(*pair)
    elif want is None:
        assert got is None
    else:
        assert_same([got], [want])


def check(name, target, monkeypatch):
    programs, compile_program = [], Recipe.compile
    monkeypatch.setattr(Recipe, "compile", lambda self, x: programs.append(x) or compile_program(self, x))
    graph, runs, *count = CASES[name]
    model, session = anyshape.compile(parse(graph, 18), target), peer(parse(graph, 18))
    for inputs in runs:
        assert_equal(model.run(inputs), session.run(None, inputs))
    assert [len(programs)] == (count or [1])


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("target", ["ref", "cpu"])
def test_agrees_with_onnxruntime(name, target, monkeypatch):
    check(name, target, monkeypatch)


def test_a_ragged_list_grows_on_every_target(target, monkeypatch):
    check("a loop repeats each row by its own count", target, monkeypatch)


def test_a_list_that_is_only_appended_to_is_not_copied_each_round():
    program = anyshape.parse_onnx(parse(CASES["a loop appends to a list, which is then stacked"][0]))
    (loop,) = (ins.op for ins in program.main if isinstance(ins.op, ops.Loop))
    assert (loop.carried, len(loop.stacked)) == (0, 1)


@pytest.mark.parametrize(
    ("name", "inputs", "complaint"),
    [
        ("positions are data", [RAGGED[1], normal(1, 1), 1], "'SequenceAt:item'.*position"),
        ("positions are data", [RAGGED[1], normal(1, 1), -2], "'SequenceAt:item'.*position"),
        ("ragged items are joined", [arrays((2, 1, 2), (3, 1, 2))], "sizes along axis 0"),
        ("ragged items are joined", [[]], "the length of the sequence"),
        ("ragged items are joined", [normal(2, 1, 1, 2)], "'x' is a sequence, so it must be a list"),
        ("ragged items are joined", [arrays((2, 1, 2), (2, 1, 3))], "sizes along axis 2"),
        ("ragged items are joined", [[np.ones((1, 1, 2))]], r"'x\[0\]' must be float32, but is float64"),
        ("an axis is split by data, by a chunk and into slices", [normal(2, 3), [4, -1], 1], "the size of a part"),
        ("an axis is split by data, by a chunk and into slices", [normal(2, 3), [1, 1], 1], "the sum of the parts"),
        ("a loop's state is an optional that starts empty", [normal(2), 0], "optional must not be empty"),
    ],
)
def test_explains_a_bad_run(name, inputs, complaint):
    with pytest.raises(InputError, match=complaint):
        anyshape.compile(parse(CASES[name][0], 18), "ref").run(inputs)


def test_verify_compares_sequences_with_ref_alone():
    proto = parse(CASES["branches give lists of different lengths"][0], 18)
    assert verify(proto, "cpu", shapes=2).passed
    with pytest.raises(InputError, match="not with onnxruntime"):
        verify(proto, "ref", against="onnxruntime")


def test_a_session_names_the_types_as_onnxruntime_does():
    for name in ("positions are data", "an input is optional", "an output is optional"):
        ours, theirs = anyshape.InferenceSession(proto := parse(CASES[name][0], 18), target="ref"), peer(proto)
        ports = [[(x.name, x.type) for x in (*s.get_inputs(), *s.get_outputs())] for s in (ours, theirs)]
        assert ports[0] == ports[1]
