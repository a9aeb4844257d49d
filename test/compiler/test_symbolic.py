"""The symbolic engine against Python's integers: whatever it simplifies, bounds or proves must hold at every value."""

import math
import operator

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from anyshape.compiler import symbolic as sym
from anyshape.compiler.notation import Notation
from anyshape.compiler.symbolic import Symbol
from anyshape.compiler.tokens import Tokens

a, b = Symbol("a"), Symbol("b")
bounded, signed, negative = Symbol("c", 1, 6), Symbol("s", -math.inf), Symbol("n", -5, -1)
i, j, k = Symbol("i", extent=a), Symbol("j", extent=4), Symbol("k", extent=2 * a * bounded)
SYMBOLS = [a, b, bounded, signed, negative, i, j, k]

BINARY = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (sym.floordiv, operator.floordiv),
    "%": (sym.mod, operator.mod),
    "min": (sym.minimum, min),
    "max": (sym.maximum, max),
}


def trees(symbols=SYMBOLS, leaves=8):
    """Expressions as nested tuples. Flattened indices are made on purpose, since most rules are about those."""
    numbers = st.sampled_from([0, 1, 2, 3, 4, 6, 8, 12, -1, -2, -4])
    leaf = st.sampled_from(symbols) | numbers

    def extend(tree):
        scaled = st.tuples(st.just("+"), st.tuples(st.just("*"), tree, leaf), tree)
        divided = st.tuples(st.sampled_from(["//", "%"]), scaled | tree, leaf | st.tuples(st.just("*"), leaf, leaf))
        return st.tuples(st.sampled_from(list(BINARY)), tree, tree) | scaled | divided

    return st.recursive(leaf, extend, max_leaves=leaves)


def build(tree):
    return BINARY[tree[0]][0](build(tree[1]), build(tree[2])) if isinstance(tree, tuple) else tree


def python_value(tree, values):
    if isinstance(tree, tuple):
        return BINARY[tree[0]][1](python_value(tree[1], values), python_value(tree[2], values))
    return values.get(tree, tree)


def assignments(rng, count=24):
    """Values within every symbol's bounds. An index exists only where its extent is positive, so `a` is never 0."""
    for _ in range(count):
        values = {a: rng.choice([1, 1, 2, 3, 4, 7, 50]), b: rng.choice([0, 1, 2, 3, 8, 13, 2**33])}
        values |= {bounded: rng.randint(1, 6), signed: rng.randint(-9, 9), negative: rng.randint(-5, -1)}
        for index in (i, j, k):
            extent = sym.evaluate(index.extent, values)
            values[index] = rng.choice([0, extent - 1, rng.randrange(extent)])
        if rng.random() < 0.2:
            yield values | {a: 0, i: None, k: None}
        yield values


def samples(rng, *expressions):
    """Assignments at which the expressions are defined, each followed by their true values."""
    for values in assignments(rng):
        try:
            yield values, *(python_value(tree, values) + 0 for tree in expressions)
        except (ZeroDivisionError, TypeError):  # a zero divisor, or an index into nothing
            continue


rngs = st.randoms(use_true_random=True)
many = settings(max_examples=max(300, settings.default.max_examples))


@many
@given(trees(), rngs)
def test_simplifying_keeps_the_value_and_the_bounds_hold(tree, rng):
    x = build(tree)
    for values, expected in samples(rng, tree):
        assert sym.evaluate(x, values) == expected, (x, values)
        assert sym.lower(x) <= expected <= sym.upper(x), (x, values)


@many
@given(trees(leaves=5), trees(leaves=4), rngs)
def test_what_is_proved_is_true(left, right, rng):
    x, y = build(left), build(right)
    at_least, within, different = (
        sym.provably_nonnegative(x - y),
        sym.provably_within(x, y),
        sym.provably_different(x, y),
    )
    for values, p, q in samples(rng, left, right):
        assert (p >= q or not at_least) and (0 <= p < q or not within) and (p != q or not different), (x, y, values)


@given(trees(leaves=4), trees(leaves=3), trees(leaves=2), rngs)
def test_exact_quotients_and_linear_forms(left, right, extra, rng):
    dividend = ("+", ("*", left, right), extra)
    x, y = build(dividend), build(right)
    quotient, linear = sym.exact_quotient(x, y), sym.linear_in(x, a)
    for values, p, q in samples(rng, dividend, right):
        assert quotient is None or sym.evaluate(quotient, values) * q == p
        assert linear is None or sym.evaluate(linear[0] * a + linear[1], values) == p
    assert linear is None or a not in sym.symbols(*linear)


@given(trees(leaves=4), trees(leaves=2), trees(leaves=2), rngs)
def test_recombining_keeps_the_value(index, size, scale, rng):
    tree = ("*", scale, ("+", ("*", size, ("//", index, size)), ("%", index, size)))
    x = sym.recombine(build(tree))
    for values, expected in samples(rng, tree):
        assert sym.evaluate(x, values) == expected


@given(trees([a, b, bounded, signed]), trees([a, bounded], leaves=3), rngs)
def test_substituting_is_composing(tree, inner, rng):
    x = sym.substitute(build(tree), {signed: build(inner)})
    for values, value in samples(rng, inner):
        try:
            expected = python_value(tree, values | {signed: value})
        except ZeroDivisionError:
            continue
        assert sym.evaluate(x, values) == expected


@given(trees(leaves=4), rngs)
def test_flags_and_rounding(tree, rng):
    x = build(tree)
    derived = [sym.is_zero(x), sym.is_nonnegative(x), sym.ceildiv(x, 3), sym.round_up(x, 4), sym.clamp(x, -1, 5)]
    for values, p in samples(rng, tree):
        expected = [p == 0, p >= 0, -(-p // 3), -(-p // 4) * 4, min(max(p, -1), 5)]
        assert [sym.evaluate(y, values) for y in derived] == expected


@many
@given(st.lists(trees([a, b, bounded], leaves=3), min_size=2, max_size=3), rngs)
def test_broadcast_is_the_size_that_is_not_one(sizes, rng):
    x = sym.broadcast(*map(build, sizes))
    for values, *given_sizes in samples(rng, *sizes):
        if len(others := set(given_sizes) - {1}) <= 1 and min(given_sizes) >= 0:
            assert sym.evaluate(x, values) == min(others, default=1), (x, values)
            assert sym.lower(x) <= min(others, default=1) <= sym.upper(x)


def test_sizes_that_clash_broadcast_to_the_first_as_in_compiled_code():
    x = sym.broadcast(Symbol("a"), Symbol("c"))
    for values in ((2, 0), (0, 2)):
        assert sym.evaluate(x, dict(zip(x.args, values))) == values[0]


@many
@given(trees())
def test_text_reads_back_as_the_same_expression(tree):
    x = build(tree)
    text = (notation := Notation())(x)
    tokens = Tokens("".join(f"{name} = {part} " for name, part in notation.definitions.items()) + ";" + text)
    tokens.symbols = {symbol.name: symbol for symbol in SYMBOLS}
    while not tokens.accept(";"):
        tokens.definition()
    assert tokens.dim() == x


@many
@given(trees(), trees(leaves=3), trees(leaves=3), rngs)
def test_tidier_forms_keep_the_value(tree, size, cut, rng):
    nested = ("max", ("-", ("max", ("min", ("+", ("min", tree, cut), 1), size), cut), 2), 0)
    halves = ("+", ("+", ("min", size, cut), ("max", ("-", size, cut), 0)), tree)
    x, y = sym.unnested(build(nested)), sym.rejoined(build(halves))
    for values, *expected in samples(rng, nested, halves):
        assert [sym.evaluate(x, values), sym.evaluate(y, values)] == expected


@given(trees())
def test_dividing_by_zero_never_fails(tree):
    x = build(tree)
    assume(sym.symbols(x))
    assert isinstance(sym.evaluate(x, dict.fromkeys(SYMBOLS, 0)), int)


@pytest.mark.parametrize(
    ("x", "simplest"),
    [
        ((a * 768) // 768, a),
        ((a * b * 12) // (b * 4), 3 * a),
        ((a // 2) // 4, a // 8),
        ((b * a + i) // a, b),
        ((b * a + i) % a, i),
        ((4 * b + j) // 8, b // 2),
        (b % 8 % 4, b % 4),
        (sym.recombine(a * (b // a) + b % a), b),
        (sym.minimum(a, a + b), a),
        (sym.broadcast(a, 1, a), a),
        (sym.rejoined(sym.minimum(a, 3) + sym.maximum(a - 3, 0)), a),
    ],
)
def test_simplifications_that_the_passes_rely_on(x, simplest):
    assert x == simplest


def test_an_unknown_truth_is_an_error_and_not_a_guess():
    with pytest.raises(TypeError, match="not known until run time"):
        bool(a)
