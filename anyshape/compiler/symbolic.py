"""Symbolic integers: interned polynomials over symbols and floordiv, mod, min, max and broadcast.

A `Dim` is a Python int or an `Expr`, and an expression that turns out constant is always an int. Expressions are
interned, so `==` asks whether two have the same canonical form. Orderings are questions for `provably_nonnegative`
and its kin, whose False means "unknown".

An expression is a graph, and written out as a tree it may be exponentially larger. Walk one with `subexpressions`.

Saved IR text states shapes, which are checked against the shape rules. So a new simplification that merges two forms
belongs in a function that front ends call, such as `rejoined`, and not in the constructors.

Division floors, as Python's does. Dividing by zero gives an unspecified value and never fails: it happens only in
the sizes and indices of empty tensors.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, TypeAlias

Dim: TypeAlias = "int | Expr"
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "dict[Monomial, int]"
Bound: TypeAlias = "int | float"  # a float is an infinity

_MANY_TERMS = 16  # past this a proof gets one step, since each costs as much as the expression is long

_interned: dict[object, Expr] = {}
_remembered = lru_cache(maxsize=1 << 16)


class Expr:
    """An integer that is known only at run time. It lies in the closed interval from `lo` to `hi`."""

    __slots__ = ("depth", "digest", "hi", "lo", "symbols", "terms")
    terms: Terms
    lo: Bound
    hi: Bound
    symbols: frozenset[Symbol]
    depth: int
    digest: int  # the same in every process, so that terms print in one order

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other) if isinstance(other, int | Expr) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other) if isinstance(other, int | Expr) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return mod(self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return mod(other, self)

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of '{self}' is not known until run time")

    def __reduce__(self) -> tuple[object, ...]:
        """Another process interns its own."""
        return polynomial, (self.terms,)

    def __repr__(self) -> str:
        from anyshape.compiler.notation import expression_text

        return expression_text(self)


class Atom(Expr):
    """A factor that polynomial arithmetic cannot look into."""

    __slots__ = ("order",)
    order: tuple[int, str, int]


class Symbol(Atom):
    """A named integer. A loop index has an `extent`, which it stays below."""

    __slots__ = ("extent", "name")
    name: str
    extent: Dim | None

    def __new__(cls, name: str, lo: Bound = 0, hi: Bound = math.inf, extent: Dim | None = None) -> Symbol:
        if extent is not None:
            hi = min(hi, max(upper(extent) - 1, 0))
        key = (name, lo, hi, extent)
        if (known := _interned.get(key)) is None:
            self = object.__new__(cls)
            self.name, self.lo, self.hi, self.extent = key
            self.terms, self.symbols = {(self,): 1}, frozenset([self])
            self.depth = 0 if extent is None else _depth(extent) + 1
            self.digest = zlib.crc32(name.encode(errors="replace"))
            self.order = (0, name, zlib.crc32(repr(key[1:3]).encode()) + (0 if extent is None else _digest(extent)))
            known = _interned.setdefault(key, self)
        assert isinstance(known, Symbol)
        return known

    def __reduce__(self) -> tuple[object, ...]:
        return Symbol, (self.name, self.lo, self.hi, self.extent)


class Apply(Atom):
    """floordiv, mod, min, max or broadcast of arguments that allow no further simplification."""

    __slots__ = ("args", "function")
    __match_args__ = ("function", "args")
    function: str
    args: tuple[Dim, ...]

    def __reduce__(self) -> tuple[object, ...]:
        return applied, (self.function, self.args, self.lo, self.hi)


def lower(x: Dim) -> Bound:
    return x.lo if isinstance(x, Expr) else x


def upper(x: Dim) -> Bound:
    return x.hi if isinstance(x, Expr) else x


def terms(x: Dim) -> Terms:
    return x.terms if isinstance(x, Expr) else {(): x} if x else {}


def symbols(*dims: Dim) -> frozenset[Symbol]:
    return frozenset[Symbol]().union(*(x.symbols for x in dims if isinstance(x, Expr)))


def atoms(x: Dim) -> list[Atom]:
    """The factors of `x`'s terms, the most deeply nested first."""
    return sorted({atom for monomial in terms(x) for atom in monomial}, key=lambda a: (a.depth, a.order), reverse=True)


def _depth(x: Dim) -> int:
    return x.depth if isinstance(x, Expr) else 0


def _digest(x: Dim) -> int:
    return x.digest if isinstance(x, Expr) else x


# Polynomials


def _monomial(factors: Iterable[Atom]) -> Monomial:
    return tuple(sorted(factors, key=lambda atom: atom.order))


def _interval_product(a: tuple[Bound, Bound], b: tuple[Bound, Bound]) -> tuple[Bound, Bound]:
    corners = [_widened(x * y) if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _widened(bound: Bound) -> Bound:
    """Bounds far outside int64 say nothing, and would overflow a float when they meet an infinity."""
    return bound if abs(bound) < 1 << 256 else math.inf if bound > 0 else -math.inf


def polynomial(parts: Terms) -> Dim:
    """The canonical form of a sum of monomials."""
    parts = {monomial: c for monomial, c in parts.items() if c}
    if len(parts) <= 1:
        monomial, c = next(iter(parts.items()), ((), 0))
        if not monomial:
            return c
        if c == 1 and len(monomial) == 1:
            return monomial[0]
    key = frozenset(parts.items())
    if (known := _interned.get(key)) is not None:
        return known
    self = object.__new__(Expr)
    self.terms = dict(sorted(parts.items(), key=lambda term: (-len(term[0]), [atom.order for atom in term[0]])))
    self.lo = self.hi = 0
    for monomial, c in parts.items():
        interval: tuple[Bound, Bound] = (c, c)
        for atom in monomial:
            interval = _interval_product(interval, (atom.lo, atom.hi))
        self.lo, self.hi = self.lo + min(interval[0], 1 << 256), self.hi + max(interval[1], -1 << 256)
    factors = [atom for monomial in parts for atom in monomial]
    self.symbols, self.depth = symbols(*factors), max(atom.depth for atom in factors)
    self.digest = hash(tuple((c, *(atom.digest for atom in monomial)) for monomial, c in self.terms.items()))
    return _interned.setdefault(key, self)


@_remembered
def _add(a: Expr, b: Dim) -> Dim:
    parts = dict(a.terms)
    for monomial, c in terms(b).items():
        parts[monomial] = parts.get(monomial, 0) + c
    return polynomial(parts)


@_remembered
def _multiply(a: Expr, b: Dim) -> Dim:
    parts: Terms = {}
    for left, c in a.terms.items():
        for right, d in terms(b).items():
            monomial = _monomial(left + right) if right else left
            parts[monomial] = parts.get(monomial, 0) + c * d
    return polynomial(parts)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def total(dims: Iterable[Dim]) -> Dim:
    parts: Terms = {}
    for dim in dims:
        for monomial, c in terms(dim).items():
            parts[monomial] = parts.get(monomial, 0) + c
    return polynomial(parts)


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


@_remembered
def _split(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """Long division: `a` as `b * quotient + rest`, taking out only whole multiples that `a` visibly holds."""
    lead, scale = next(iter(terms(b).items()))
    if len(terms(b)) == 1:  # each term is a multiple or is not, whatever the others are
        factors = {monomial: _without(monomial, lead) for monomial, c in terms(a).items() if c % scale == 0}
        whole = {factor: terms(a)[monomial] // scale for monomial, factor in factors.items() if factor is not None}
        others = {monomial: c for monomial, c in terms(a).items() if factors.get(monomial) is None}
        return (polynomial(whole), polynomial(others)) if whole else (0, a)
    quotient: Dim = 0
    for monomial in terms(a):
        c, factor = terms(a).get(monomial, 0), _without(monomial, lead)
        if factor is not None and c and c % scale == 0:
            step = polynomial({factor: c // scale})
            if len(terms(rest := a - step * b)) < len(terms(a)):
                quotient, a = quotient + step, rest
    return quotient, a


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """`a / b`, where `b` provably divides `a`."""
    if b == 0:
        return None
    quotient, rest = _split(a, b)
    return quotient if rest == 0 else None


def divides(b: Dim, a: Dim) -> bool:
    return exact_quotient(a, b) is not None


def linear_in(x: Dim, atom: Atom) -> tuple[Dim, Dim] | None:
    """`x` as `(slope, rest)` with `x == slope * atom + rest`, where `atom` is a factor of neither.

    A symbol must not be nested in them either.
    """
    slope, rest = _split(x, atom)
    if isinstance(atom, Symbol):
        return None if atom in symbols(slope, rest) else (slope, rest)
    return None if atom in atoms(slope) else (slope, rest)


# Division


def applied(function: str, args: tuple[Dim, ...], lo: Bound, hi: Bound) -> Dim:
    """A function of arguments that are known to allow no simplification."""
    if lo == hi:
        return int(lo)
    if (known := _interned.get((function, args))) is not None:
        return known
    self = object.__new__(Apply)
    self.function, self.args, self.lo, self.hi = function, args, lo, hi
    self.terms, self.symbols, self.depth = {(self,): 1}, symbols(*args), 1 + max(map(_depth, args))
    self.digest = hash((zlib.crc32(function.encode()), *map(_digest, args)))
    self.order = (self.depth, function, self.digest)
    return _interned.setdefault((function, args), self)


def _reduced(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """`_split`, with a constant divisor also taken out of the constant term."""
    quotient, rest = _split(a, b)
    carry = terms(rest).get((), 0) // b if isinstance(b, int) else 0
    return quotient + carry, rest - carry * b


def _common_factor(a: Dim, b: Dim) -> tuple[Dim, Dim, Dim, Dim] | None:
    """`(g, b / g, high, low)` with `a == g * high + low` and `0 <= low < g`: `low` cannot affect `a // b`."""
    content = math.gcd(*terms(b).values())
    candidates: list[Dim] = [n for c in terms(a).values() if (n := math.gcd(c, content)) > 1]
    candidates.sort(key=lower, reverse=True)
    candidates += [atom for atom in atoms(b) if atom.lo >= 0]
    if len(terms(b)) > 1 and content > 1:
        candidates.append(_split(b, content)[0])
    for g in dict.fromkeys(candidates):
        if (smaller := exact_quotient(b, g)) is not None:
            high, low = _reduced(a, g)
            if low == 0 or provably_within(low, g):
                return g, smaller, high, low
    return None


def _floor_bound(a: Bound, b: Bound) -> Bound:
    return a if isinstance(a, float) else -(a < 0) if isinstance(b, float) else a // b


@_remembered
def floordiv(a: Dim, b: Dim) -> Dim:
    if isinstance(b, int):
        if isinstance(a, int) or b == 0:
            return a // b if b else a
        if b < 0:
            return floordiv(-a, -b)
    quotient, a = _reduced(a, b)
    if a == 0:
        return quotient
    if lower(b) < 0:
        reach = max(abs(lower(a)), abs(upper(a)))
        return quotient + applied("floordiv", (a, b), -reach, reach)
    if provably_within(a, b):
        return quotient
    if common := _common_factor(a, b):
        return quotient + floordiv(common[2], common[1])
    shift = terms(a).get((), 0)
    match a - shift:
        case Apply("floordiv", (x, inner)) if lower(inner) >= 0:
            return quotient + floordiv(x + shift * inner, inner * b)
    corners = [_floor_bound(x, y) for x in (lower(a), upper(a)) for y in (max(lower(b), 1), max(upper(b), 1))]
    return quotient + applied("floordiv", (a, b), min(corners), max(corners))


@_remembered
def mod(a: Dim, b: Dim) -> Dim:
    if isinstance(b, int):
        if isinstance(a, int) or b == 0:
            return a % b if b else 0
        if b < 0:
            return -mod(-a, -b)
    a = _reduced(a, b)[1]
    if a == 0:
        return 0
    if lower(b) < 0:
        return applied("mod", (a, b), lower(b) + 1, max(upper(b) - 1, 0))
    if provably_within(a, b):
        return a
    if common := _common_factor(a, b):
        g, smaller, high, low = common
        return g * mod(high, smaller) + low
    match a:
        case Apply("mod", (x, inner)) if divides(b, inner):
            return mod(x, b)
    return applied("mod", (a, b), 0, max(0, min(upper(b) - 1, upper(a) if lower(a) >= 0 else math.inf)))


def ceildiv(a: Dim, b: Dim) -> Dim:
    """`a / b` rounded up, for a positive `b`."""
    return floordiv(a + b - 1, b)


def round_up(a: Dim, multiple: int) -> Dim:
    return ceildiv(a, multiple) * multiple


@_remembered
def recombine(x: Dim) -> Dim:
    """Undo the splitting of an index: `n * (i // n) + i % n` is `i`."""
    for atom in atoms(x):
        if isinstance(atom, Apply) and atom.function == "mod" and (parts := linear_in(x, atom)):
            a, b = atom.args
            joined = parts[0] * (a - b * floordiv(a, b)) + parts[1]
            if _divisions(joined) < _divisions(x):
                return recombine(joined)
    return x


def _divisions(x: Dim) -> int:
    return sum(isinstance(atom, Apply) and atom.function in ("floordiv", "mod") for atom in atoms(x))


# Choice


def _flattened(function: str, args: Iterable[Dim]) -> list[Dim]:
    flat = (y for x in args for y in (x.args if isinstance(x, Apply) and x.function == function else [x]))
    return sorted(set(flat), key=lambda x: (isinstance(x, Expr), _depth(x), _digest(x)))


@_remembered
def _extreme(function: str, args: tuple[Dim, ...]) -> Dim:
    sign, pick = (1, min) if function == "min" else (-1, max)
    for candidate in args if len(args) == 2 else ():
        if all(provably_nonnegative(sign * (x - candidate)) for x in args):
            return candidate
    kept: list[Dim] = []
    for x in _flattened(function, args):
        if not any(provably_nonnegative(sign * (x - y)) for y in kept):
            kept = [*(y for y in kept if not provably_nonnegative(sign * (y - x))), x]
    if len(kept) == 1:
        return kept[0]
    return applied(function, tuple(kept), pick(map(lower, kept)), pick(map(upper, kept)))


def minimum(*args: Dim) -> Dim:
    return _extreme("min", args)


def maximum(*args: Dim) -> Dim:
    return _extreme("max", args)


def rejoined(x: Dim) -> Dim:
    """Undo the cutting of an axis in two: `min(k, n) + max(0, n - k)` is `n`."""
    for atom in atoms(x):
        if isinstance(atom, Apply) and atom.function == "min" and len(atom.args) == 2:
            for k, n in (atom.args, atom.args[::-1]):
                if isinstance(tail := maximum(n - k, 0), Apply) and (tail,) in terms(x):
                    joined = x + terms(x).get((atom,), 0) * (n - tail - atom)
                    if len(terms(joined)) < len(terms(x)) and (tail,) not in terms(joined):
                        return rejoined(joined)
    return x


def clamp(x: Dim, lo: Dim, hi: Dim) -> Dim:
    return minimum(maximum(x, lo), hi)


def is_nonnegative(x: Dim) -> Dim:
    """1 where `x >= 0` and 0 elsewhere."""
    return clamp(x + 1, 0, 1)


def is_zero(x: Dim) -> Dim:
    """1 where `x == 0` and 0 elsewhere."""
    return 1 - minimum(maximum(x, -x), 1)


def choose(flag: Dim, a: Dim, b: Dim) -> Dim:
    """`a` where `flag` is 1 and `b` where it is 0."""
    return b + flag * (a - b)


def broadcast(*args: Dim) -> Dim:
    """The size to which sizes broadcast: the one that is not 1. Whether they may is for a guard to say."""
    if all(isinstance(x, int) for x in args):  # the first, as in compiled code: they may clash in a loop that never ran
        return next((x for x in args if x != 1), 1)
    kept = [x for x in _flattened("broadcast", args) if x != 1]
    for x in kept:
        if all(is_one_whenever(y, x) for y in kept):
            return x
    if not kept:
        return 1
    return applied("broadcast", tuple(kept), min(map(lower, kept)), max(map(upper, kept)))


def is_one_whenever(y: Dim, x: Dim) -> bool:
    """Whether `x == 1` provably implies `y == 1`."""
    if x == y or lower(x) > 1 or upper(x) < 1:
        return True
    if isinstance(x, Apply) and x.function == "min":
        return all(is_one_whenever(y, arg) for arg in x.args)
    if isinstance(y, Apply) and y.function == "broadcast":  # it may be long, and the first operand mostly settles it
        return all(is_one_whenever(arg, x) for arg in y.args)
    shift = terms(x).get((), 0)
    return isinstance(symbol := x - shift, Symbol) and substitute(y, {symbol: 1 - shift}) == 1


FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "floordiv": floordiv,
    "mod": mod,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}


# Proofs


def provably_nonnegative(x: Dim) -> bool:
    return _prove(x, 6)


def provably_within(x: Dim, extent: Dim) -> bool:
    return provably_nonnegative(x) and provably_nonnegative(extent - 1 - x)


def provably_different(a: Dim, b: Dim) -> bool:
    return provably_nonnegative(a - b - 1) or provably_nonnegative(b - a - 1)


@_remembered
def _prove(x: Dim, fuel: int) -> bool:
    """Eliminate atoms from the outside in, each by the value that makes `x` smallest."""
    if lower(x) >= 0 or upper(x) < 0 or fuel == 0:
        return lower(x) >= 0
    if len(terms(x)) > _MANY_TERMS:
        fuel = min(fuel, 1)
    unlimited = {m[0] for m, c in terms(x).items() if len(m) == 1 and c < 0 and _is_unlimited(m[0])}
    unlimited -= {atom for monomial in terms(x) if len(monomial) > 1 for atom in monomial}
    for atom in atoms(x):
        if atom in unlimited:  # no value of it makes `x` smallest
            continue
        slope, rest = _split(x, atom)
        if atom in atoms(slope) or lower(slope) < 0 < upper(slope):
            continue
        if ways := list(_sufficient(atom, slope, rest)):
            return any(all(_prove(goal, fuel - 1) for goal in goals) for goals in ways)
    return False


def _is_unlimited(atom: Atom) -> bool:
    return isinstance(atom, Symbol) and atom.extent is None and atom.hi == math.inf


def _sufficient(atom: Atom, slope: Dim, rest: Dim) -> Iterator[Iterable[Dim]]:
    """Lists of expressions such that `slope * atom + rest` is nonnegative if all in one list are."""
    rising = lower(slope) >= 0
    match atom:
        case Symbol(extent=extent) if extent is not None and not rising:
            yield [slope * (extent - 1) + rest]
        case Apply("mod", (a, b)) if lower(b) >= 0 and not rising:
            yield [slope * (b - 1) + rest]
            if lower(a) >= 0:
                yield [slope * a + rest]
        case Apply("floordiv", (a, b)) if lower(b) >= 0:
            if isinstance(slope, int) and isinstance(b, int):
                yield [slope * (a - (b - 1) * rising) + b * rest + b - 1]
            whole, spare = _reduced(rest, slope if rising else -slope)
            if provably_nonnegative(spare):
                yield [a + b * whole if rising else b * whole + b - 1 - a]
        case Apply("min" | "max" | "broadcast" as function, args):
            goals = (slope * arg + rest for arg in args)  # lazily, since the first that fails settles it
            yield from ([goal] for goal in goals) if function == ("max" if rising else "min") else [goals]
    if isinstance(bound := atom.lo if rising else atom.hi, int):
        yield [slope * bound + rest]


# Traversal


def operands(x: Expr) -> Iterable[Dim]:
    """What `x` is made of: a function's arguments, or the factors of a polynomial's terms."""
    if isinstance(x, Atom):
        return x.args if isinstance(x, Apply) else ()
    return (atom for monomial in x.terms for atom in monomial)


def subexpressions(x: Dim, known: Container[Dim] = ()) -> list[Expr]:
    """Each expression within `x` once, after its operands, leaving out the `known` ones and what only they hold."""
    order: dict[Expr, None] = {}
    stack: list[tuple[Expr | None, Iterator[Dim]]] = [(None, iter([x]))]
    while stack:
        parent, pending = stack[-1]
        for y in pending:
            if isinstance(y, Expr) and y not in order and y not in known:
                stack.append((y, iter(operands(y))))
                break
        else:
            stack.pop()
            if parent is not None:
                order[parent] = None
    return list(order)


def _rebuilt(x: Expr, parts: list[Dim]) -> Dim:
    """`x` with `parts` in place of its operands."""
    if parts == list(operands(x)):
        return x
    if isinstance(x, Apply):
        return FUNCTIONS[x.function](*parts)
    factors = iter(parts)
    return total(c * product(islice(factors, len(monomial))) for monomial, c in x.terms.items())


class Substitution:
    """Replaces atoms and simplifies what results. It remembers its work, for expressions that have parts in common."""

    def __init__(self, values: Mapping[Atom, Dim] | Mapping[Symbol, Dim]) -> None:
        self._done: dict[Dim, Dim] = dict(values.items())

    def __call__(self, x: Dim) -> Dim:
        done = self._done
        for y in subexpressions(x, done):
            result = _rebuilt(y, [done.get(operand, operand) for operand in operands(y)])
            done[y] = done.get(result, result) if isinstance(result, Apply) else result
        return done.get(x, x)


def substitute(x: Dim, values: Mapping[Atom, Dim] | Mapping[Symbol, Dim]) -> Dim:
    """Replace atoms, and simplify what results."""
    return Substitution(values)(x)


@_remembered
def unnested(x: Dim) -> Dim:
    """The same value in the form that people would write: `max(0, max(0, n - 2) - 2)` is `max(0, n - 4)`."""
    done: dict[Dim, Dim] = {}

    def lifted(function: str, arg: Dim) -> Sequence[Dim]:
        inner = arg - (shift := terms(arg).get((), 0))
        return [y + shift for y in inner.args] if isinstance(inner, Apply) and inner.function == function else [arg]

    for y in subexpressions(x):
        parts = [done.get(operand, operand) for operand in operands(y)]
        if isinstance(y, Apply) and y.function in ("min", "max"):
            parts = [z for part in parts for z in lifted(y.function, part)]
        done[y] = _rebuilt(y, parts)
    return done.get(x, x)


def evaluate(x: Dim, sizes: Mapping[Symbol, int]) -> int:
    """The value of `x`, all of whose symbols must be in `sizes`."""
    return x if isinstance(x, int) else evaluator(x)(sizes)


def evaluator(x: Dim) -> Callable[[Mapping[Symbol, int]], int]:
    """`evaluate` for an expression whose value is asked for again and again."""
    steps = [y for y in subexpressions(x) if not isinstance(y, Symbol)]
    wanted = symbols(x)

    def value(sizes: Mapping[Symbol, int]) -> int:
        known: dict[Dim, Any] = {symbol: sizes[symbol] for symbol in wanted}
        for y in steps:
            if isinstance(y, Apply):
                known[y] = FUNCTIONS[y.function](*map(known.get, y.args, y.args))
            else:
                known[y] = sum([c * math.prod(map(known.__getitem__, atoms)) for atoms, c in y.terms.items()])
        result = known.get(x, x)
        assert isinstance(result, int)
        return result

    return value
