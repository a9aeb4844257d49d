"""Choosing values for a program's symbols: any that its guards allow, and those most likely to break a kernel."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TypeAlias

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Guard, Instruction, Program
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.errors import InputError
from anyshape.verify.ranges import implied_guards

Sizes: TypeAlias = "dict[Symbol, int]"

# Distinct, so that a mixed-up size shows. An image's sides are long enough to outlast a few halvings.
_PRIMES = {"batch": (2, 3, 5), "length": (19, 13, 11, 7, 17, 23), "side": (43, 37, 29)}
_AWKWARD = (33, 64, 7, 129, 31, 16, 65, 2, 127, 17, 257, 128, 63, 15, 32, 9, 97, 255, 8, 3, 513)  # around the tiles
_LADDER = sorted({0, *(int(2 ** (half / 2)) for half in range(41))})
_UNKNOWN = 16  # what a size that depends on data is taken to be, when estimating


def sizes_text(sizes: Mapping[Symbol, int]) -> str:
    return " ".join(f"{symbol.name}={size}" for symbol, size in sizes.items()) or "static shapes"


def estimate(x: Dim, sizes: Mapping[Symbol, int]) -> int:
    return sym.evaluate(x, {s: sizes.get(s, int(min(max(_UNKNOWN, s.lo), s.hi))) for s in sym.symbols(x)})


def multiply_adds(ins: Instruction) -> Dim:
    match ins:
        case Instruction(ops.Dot(), [a, _]):
            return ins.shape.elements * a.dims[-1]
        case Instruction(ops.Conv(), [_, w]):
            return ins.shape.elements * sym.product(w.dims[1:])
        case Instruction(ops.Attention(), [q, k, *_]):
            return (q.shape.elements + ins.shape.elements) * k.dims[-2]
    return 0


class SizeSpace:
    """The values that a program's input symbols may take together, with some of them `fixed`."""

    def __init__(self, program: Program, fixed: Mapping[Symbol, int] | None = None) -> None:
        self.program, self.fixed = program, dict(fixed or {})
        self._kinds: dict[Symbol, str] = {}
        for dims in program.input_dims:
            image = len(dims) == 4 and len(sym.symbols(*dims[1:])) == 2
            for axis, dim in enumerate(dims):
                if isinstance(dim, Symbol):
                    self._kinds.setdefault(dim, "batch" if axis == 0 and dims[1:] else "side" if image else "length")
        self.symbols = list(self._kinds)
        self.free = [symbol for symbol in self.symbols if symbol not in self.fixed]
        self._guards = self._at_entry(program.main.guards)
        self._implied = self._at_entry(implied_guards(program.main))

    def _at_entry(self, guards: Iterable[Guard]) -> list[Guard]:
        return [guard for guard in guards if guard.symbols <= self._kinds.keys()]

    def named(self, values: Mapping[str, int]) -> SizeSpace:
        """The part of this space in which the symbols of these names have these values."""
        by_name, fixed = {symbol.name: symbol for symbol in self.symbols}, dict(self.fixed)
        for name, value in values.items():
            if (symbol := by_name.get(name)) is None:
                raise InputError(f"the model has no symbol '{name}'; it has {', '.join(by_name) or 'none'}")
            if not symbol.lo <= value <= symbol.hi:
                raise InputError(f"{name} = {value} is outside its bounds of {symbol.lo}:{symbol.hi}")
            if fixed.setdefault(symbol, value) != value:
                raise InputError(f"{name} = {value} was asked for, but the given inputs have {name} = {fixed[symbol]}")
        return SizeSpace(self.program, fixed)

    # Satisfying the guards

    @cached_property
    def small(self) -> Sizes:
        """Small sizes that the guards allow, at which no output is empty if that can be helped."""
        primes = {kind: itertools.cycle(values) for kind, values in _PRIMES.items()}
        wish = {symbol: next(primes[kind]) for symbol, kind in self._kinds.items()}
        filled = self._at_entry(Guard(1, "<=", dim) for x in self.program.main.outputs for dim in x.dims)
        for wanted in (self._implied + filled, self._implied, []):
            if (sizes := self._repaired(wish, self._guards + wanted)) is not None:
                return sizes
        sizes = self._clamped(wish)
        hint = "\n  Choose sizes that the model allows, as in --dim NAME=SIZE." * bool(self.free)
        raise InputError(_broken(self._guards, sizes)[0].complaint(sizes) + hint)

    def near(self, wish: Mapping[Symbol, int]) -> Sizes | None:
        """Valid sizes that keep to `wish` where they can, and to the small ones elsewhere."""
        implied = self._implied if not _broken(self._implied, self.small) else []
        return self._repaired({**self.small, **wish}, self._guards + implied, prefer=wish.keys())

    def _clamped(self, wish: Mapping[Symbol, int]) -> Sizes:
        return {s: self.fixed.get(s, int(min(max(wish[s], s.lo), s.hi))) for s in self.symbols}

    def _repaired(self, wish: Sizes, guards: list[Guard], prefer: Iterable[Symbol] = ()) -> Sizes | None:
        """Mend one broken guard at a time, by moving one of its symbols or all of them together."""
        sizes, settled = self._clamped(wish), list(prefer)
        for _ in range(2 * len(self.symbols) + 2):
            if not (broken := _broken(guards, sizes)):
                return sizes
            movable = [symbol for symbol in reversed(self.free) if symbol in broken[0].symbols]
            groups = [[s] for s in sorted(movable, key=settled.__contains__)] + [movable] * (len(movable) > 1)
            moves = (moved for group in groups for moved in self._mended(broken[0], sizes, group))
            tried = []
            for moved in moves:
                tried.append((len(_broken(guards, moved)), moved))
                if tried[-1][0] < len(broken):
                    break
            if not tried:
                return None
            moved = min(tried, key=lambda pair: pair[0])[1]
            settled += [symbol for symbol in movable if moved[symbol] != sizes[symbol]]
            sizes = moved
        return None

    def _mended(self, guard: Guard, sizes: Sizes, group: list[Symbol]) -> Iterator[Sizes]:
        """A few of the nearest ways to satisfy a guard by giving the symbols of `group` one new value."""

        def at(value: int) -> Sizes:
            return self._clamped(sizes | dict.fromkeys(group, value))

        def side(value: int) -> int:
            gap = sym.evaluate(guard.right - guard.left, at(value))
            return (gap > 0) - (gap < 0)

        now = max(sizes[symbol] for symbol in group)
        values = {1, *range(max(now - 32, 0), now + 65), *(v for pair in _steps(side, _LADDER) for v in pair)}
        ways = map(at, sorted(values, key=lambda value: (value <= 1, abs(value - now))))
        return itertools.islice((moved for moved in ways if not _broken([guard], moved)), 4)

    # Sweeping

    @cached_property
    def _work(self) -> Dim:
        """Roughly the nanoseconds that the reference takes."""
        computed = [ins for ins in self.program.main.walk() if ins.inputs and not isinstance(ins.op, ops.View)]
        stored = dict.fromkeys((*self.program.main.parameters, *computed, *self.program.main.outputs))
        elements = sym.total(ins.shape.elements for ins in stored)
        loops = [ins.op for ins in computed if isinstance(ins.op, ops.Loop) and ins.op.proceed == 1]
        steps = sym.total(loop.limit * len(loop.body.instructions) for loop in loops)
        return 4 * elements + sym.floordiv(sym.total(map(multiply_adds, computed)), 8) + 20_000 * steps

    def sweep(self, effort: int, variants: Callable[[Sizes], Hashable] | None = None) -> Iterator[Sizes]:
        """Distinct valid sizes, the most telling first, leaving out those whose work is far above `effort`.

        `variants` tells which kernels run at given sizes. Wherever that changes, both sides are taken.
        """
        limit, seen = max(effort, 3 * estimate(self._work, self.small)), set[tuple[int, ...]]()

        def affordable(wish: Mapping[Symbol, int]) -> Sizes | None:
            sizes = self.near(wish)
            return sizes if sizes is not None and estimate(self._work, sizes) <= limit else None

        def alone(symbol: Symbol, value: int) -> Sizes | None:
            return affordable({symbol: value}) or affordable({**dict.fromkeys(self.free, 1), symbol: value})

        rng = random.Random(0)
        edges = itertools.chain(
            [self.small, affordable(dict.fromkeys(self.free, 1))],
            (affordable({symbol: value}) for value in (0, 1) for symbol in self.free),
        )
        bounds = (alone(symbol, int(min(symbol.hi, _LADDER[-1]))) for symbol in self.free)
        awkward = (alone(symbol, value) for value in _AWKWARD for symbol in self.free)
        mixed = (affordable({s: rng.choice(_AWKWARD) for s in self.free}) for _ in range(200 * bool(self.free)))
        switches = self._switches(affordable, variants) if variants else iter(())
        turns = itertools.zip_longest(switches, switches, itertools.chain(bounds, awkward), mixed)
        for sizes in itertools.chain(edges, itertools.chain.from_iterable(turns)):
            if sizes is not None and (key := tuple(sizes.values())) not in seen:
                seen.add(key)
                yield sizes

    def _switches(
        self, affordable: Callable[[Sizes], Sizes | None], variants: Callable[[Sizes], Hashable]
    ) -> Iterator[Sizes | None]:
        """Both sides of each place where the variants change as one symbol grows, or as all do."""
        seen: set[Hashable] = set()
        for group in [[symbol] for symbol in self.free] + [self.free] * (len(self.free) > 1):

            def choice(value: int, group: list[Symbol] = group) -> Hashable:
                sizes = affordable(dict.fromkeys(group, value))
                return None if sizes is None else variants(sizes)

            for pair in _steps(choice, _LADDER[1:]):
                if None not in (sides := tuple(map(choice, pair))) and sides not in seen:
                    seen.add(sides)
                    yield from (affordable(dict.fromkeys(group, value)) for value in pair)


def _broken(guards: Iterable[Guard], sizes: Sizes) -> list[Guard]:
    return [guard for guard in guards if sym.evaluate(guard.slack, sizes) < 0]


def _steps(function: Callable[[int], Hashable], points: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Neighbouring integers at which a function differs, found by bisecting between points where it does."""
    for (lo, start), (end, last) in itertools.pairwise((point, function(point)) for point in points):
        for _ in range(3):
            if start == last:
                break
            hi = end
            while hi - lo > 1:
                middle = (lo + hi) // 2
                lo, hi = (middle, hi) if function(middle) == start else (lo, middle)
            yield lo, hi
            lo, start = hi, function(hi)
