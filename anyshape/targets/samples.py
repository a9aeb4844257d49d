"""Many sizes at which a program might run, for estimates that must hold at all of them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import reduce
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Instruction
from anyshape.compiler.symbolic import Apply, Dim, Symbol
from anyshape.ops import Fused
from anyshape.targets.codegen.group import SITE, UNITS
from anyshape.targets.plan.choices import Arguments
from anyshape.targets.plan.writer import Site

Column: TypeAlias = NDArray[np.float64]  # a value for each sample

_LARGEST = 30  # the binary logarithm of the most elements in a sample's largest tensor

_FUNCTIONS: dict[str, Callable[[Column, Column], Column]] = {
    "floordiv": lambda a, b: np.floor(a / np.where(b == 0, 1, b)),
    "mod": lambda a, b: a % np.where(b == 0, 1, b),
    "min": np.minimum,
    "max": np.maximum,
    "broadcast": lambda a, b: np.where(a == 1, b, a),
}


class Samples:
    """Evaluates a size at all the values of the symbols at once. They are floats, which cannot overflow."""

    def __init__(self, values: Mapping[Symbol, Column]) -> None:
        self.values = values
        self._known: dict[Dim, Column] = dict(values.items())
        self._zero = np.zeros_like(values[UNITS])

    def __call__(self, x: Dim) -> Column:
        if isinstance(x, int):
            return self._zero + x
        known = self._known
        for y in sym.subexpressions(x, known):
            if isinstance(y, Apply):
                known[y] = reduce(_FUNCTIONS[y.function], map(self, y.args))
            else:
                terms = (reduce(np.multiply, map(self, atoms), self(c)) for atoms, c in y.terms.items())
                known[y] = reduce(np.add, terms)
        return known[x]

    def given(self, arguments: Arguments) -> Samples:
        """As a shared kernel sees them."""
        return Samples({**self.values, **{x: self(value) for x, value in arguments}}) if arguments else self


def _total_strides(instructions: Collection[Instruction]) -> dict[Symbol, int]:
    """The most by which convolutions shrink each symbol. A network is not meant for an image smaller than that."""
    strides: dict[Symbol, int] = {}
    convolutions = (ins for ins in instructions if isinstance(ins.op, Fused) and ins.op.kind == "conv")
    for atom in {atom for ins in convolutions for x in ins.shapes for atom in sym.atoms(x.elements)}:
        match atom:
            case Apply("floordiv", (size, int(stride))):
                if isinstance(symbol := size - sym.terms(size).get((), 0), Symbol):
                    strides[symbol] = max(strides.get(symbol, 1), stride)
    return strides


def sample(sites: Mapping[Instruction, Site], units: int, count: int = 1024, seed: int = 0) -> Samples:
    """Sizes of every magnitude and proportion. Many are the least that they can be, and many are multiples of eight."""
    tensors = {x.elements for ins in sites for x in (*ins.shapes, *(y.shape for y in ins.inputs))}
    found = {x for site in sites.values() for x in site.choice.sizes if x not in dict(site.arguments)}
    found |= sym.symbols(*tensors, *(value for site in sites.values() for _, value in site.arguments))
    symbols, rng = sorted(found - {UNITS, SITE}, key=lambda x: x.order), np.random.default_rng(seed)
    weights = {x: rng.random(count) * (rng.random(count) < 0.75) for x in symbols}
    rounded, strides = {x: rng.random(count) < 0.5 for x in symbols}, _total_strides(sites)

    def at(scale: Column) -> Samples:
        values = {UNITS: np.full(count, float(units))}
        for x in symbols:
            size = np.floor(max(x.lo, strides.get(x, 1)) * 2 ** (scale * weights[x]))
            values[x] = np.clip(np.where(rounded[x] & (size > 8), size // 8 * 8, size), x.lo, x.hi)
        return Samples(values)

    def magnitude(scale: Column) -> Column:
        growing = map(at(scale), (x for x in tensors if not isinstance(x, int)))
        return np.log2(reduce(np.maximum, growing, np.ones(count)))

    scale, step = np.zeros(count), 16.0
    least = magnitude(scale)
    wanted = least + rng.random(count) * np.maximum(_LARGEST - least, 0)
    while step > 0.1:  # a bisection
        scale, step = np.where(magnitude(scale + step) <= wanted, scale + step, scale), step / 2
    return at(scale)
