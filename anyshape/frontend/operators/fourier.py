"""The fast Fourier transform, along the last axis.

Stockham's algorithm takes one radix off the length at each level, and the transform of a radix is a matrix product. For
a length with a large prime factor, Bluestein's algorithm turns the transform into a convolution, whose length is ours
to choose.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.ops.subgraphs import Round, Subgraph, loop
from anyshape.ops.tracing import Tensor, Tracer
from anyshape.ops.views import Window

_PRIMES = (2, 3, 5)
_LARGEST_RADIX = 32  # about where a product's arithmetic costs as much as a further pass over memory
_LARGEST_REST = 256  # of a length's other factors. Above this, a convolution's three transforms are cheaper


@dataclass(frozen=True)
class Complex:
    """Two tensors of equal dims. An imaginary part of None is zero."""

    real: Tensor
    imaginary: Tensor | None = None

    @staticmethod
    def root(turns: Tensor, period: Dim) -> Complex:
        """`exp(-2πi * turns / period)` in fp64. Whole turns are taken off while they are integers, and so exact."""
        period = sym.maximum(period, 1)
        angles = turns.apply("rem", period).cast(DType.f64) / period * -math.tau
        return Complex(angles.apply("cos"), angles.apply("sin"))

    @property
    def parts(self) -> tuple[Tensor, Tensor]:
        return self.real, self.imaginary or self.real.tracer.full(self.real.dims, 0, self.real.dtype)

    def map(self, function: Callable[[Tensor], Tensor]) -> Complex:
        return Complex(function(self.real), self.imaginary and function(self.imaginary))

    def conjugate(self) -> Complex:
        return Complex(self.real, self.imaginary and -self.imaginary)

    def __mul__(self, other: Complex) -> Complex:
        (a, b), (c, d) = (self.real, self.imaginary), other.parts
        return Complex(a * c - b * d, a * d + b * c) if b else Complex(a * c, a * d)

    def resized(self, size: Dim) -> Complex:
        """Cut short, or padded with zeros."""
        zeros, kept = [0] * self.real.rank, sym.minimum(self.real.dims[-1], size)
        return self.map(lambda x: x.slice(-1, 0, kept).pad(zeros, [*zeros[1:], size - kept]))


def _matrix(tracer: Tracer, length: Dim, bins: Dim) -> Complex:
    turns = (tracer.iota(length, 0, 2) * tracer.iota(bins)).apply("rem", sym.maximum(length, 1))
    return Complex.root(tracer.iota(length), length).map(lambda roots: roots.gather(0, turns))


def _by_matrix(x: Complex, bins: Dim) -> Complex:
    """The transform as one real product, of the parts side by side."""
    tracer = x.real.tracer
    cos, sin = _matrix(tracer, x.real.dims[-1], bins).parts
    rows, matrix = x.real, tracer.concat([cos, sin], 1)
    if x.imaginary:
        rows, matrix = tracer.concat(x.parts, -1), tracer.concat([matrix, tracer.concat([-sin, cos], 1)], 0)
    y = rows.dot(matrix)
    return Complex(y.slice(-1, 0, bins), y.slice(-1, bins, bins))


def _twiddles(tracer: Tracer, rest: Dim, radix: Dim) -> Complex:
    """The roots `[rest, radix]` between two levels. Sines are dear, so they are the products of two smaller tables."""
    low = sym.clamp(rest, 1, 16)
    high = sym.ceildiv(rest, low)
    rows = (tracer.iota(high, 0, 3) * low, tracer.iota(low, 0, 2))
    coarse, fine = (Complex.root(row * tracer.iota(radix), rest * radix) for row in rows)
    return (coarse * fine).map(lambda part: part.reshape([high * low, radix]).slice(0, 0, rest))


def _highest_power(base: int, most: int, holds: Callable[[int], Dim]) -> Dim:
    """The highest power up to `most` for which a flag holds, given that it then holds for the lower ones."""
    powers = itertools.takewhile(lambda power: power <= most, (base**k for k in itertools.count(1)))
    return 1 + sym.total((power - power // base) * holds(power) for power in powers)


def _prime_powers(length: Dim, most: int) -> list[Dim]:
    return [_highest_power(prime, most, lambda power: 1 - sym.minimum(length % power, 1)) for prime in _PRIMES]


def _radix(length: Dim) -> Dim:
    """The largest radix that divides the length, or else all of it."""
    is_coprime = sym.product(sym.minimum(length % prime, 1) for prime in _PRIMES)
    return sym.maximum(*_prime_powers(length, _LARGEST_RADIX), length * is_coprime, 1)


def _level(x: Complex, radix: Dim) -> Complex:
    """From `[batch, bins, length]` to `[batch, radix * bins, length / radix]`: more transforms, each shorter."""
    (batch, bins, length), tracer = x.real.dims, x.real.tracer
    rest = length // radix
    columns = x.map(lambda part: tracer(Window(2, rest, radix, dilation=rest), part))
    y = _by_matrix(columns, radix) * _twiddles(tracer, rest, radix)
    return y.map(lambda part: part.moveaxis(3, 1).reshape([batch, radix * bins, rest]))


def _stockham(x: Complex, bins: Dim) -> Complex:
    """The levels are laid out where the length says how many there are, and otherwise they are a loop."""
    leading, length = x.real.dims[:-1], x.real.dims[-1]
    x = x.map(lambda part: part.reshape([sym.product(leading), 1, length]))

    def step(body: Subgraph, number: Dim, states: list[Tensor]) -> Round:
        y = _level(Complex(*states), _radix(states[0].dims[2]))
        return Round(y.parts, proceed=sym.is_nonnegative(y.real.dims[2] - 2))

    if isinstance(length, int):
        while (radix := _radix(rest := x.real.dims[2])) != rest and sym.lower(rest) > _LARGEST_RADIX:
            x = _level(x, radix)
        x = _by_matrix(x, sym.ceildiv(bins, x.real.dims[1])).map(lambda part: part.moveaxis(2, 1))
        length = sym.product(x.real.dims[1:])
    else:
        x = Complex(*loop(x.real.tracer, length, x.parts, step))
    return x.map(lambda part: part.reshape([*leading, length]).slice(-1, 0, bins))


def _smooth(least: Dim) -> Dim:
    """A length at most an eighth above `least`, which is a power of four times a number up to 32."""
    return least + -least % _highest_power(4, 1 << 26, lambda power: sym.is_nonnegative(least - 8 * power))


def _bluestein(x: Complex, length: Dim, bins: Dim) -> Complex:
    """`2jk = j² + k² - (k - j)²`, so the transform is a convolution with a chirp, between two products with it."""
    tracer, samples = x.real.tracer, x.real.dims[-1]
    size, known = _smooth(samples + bins), sym.maximum(samples, bins)
    chirp = Complex.root(tracer.iota(known) * tracer.iota(known), 2 * length)
    # The lags from 0 up come first, and the negative ones wrap round. What lies between them reaches no bin.
    lags = (tracer.iota(size) < bins).where(tracer.iota(size), size - tracer.iota(size)).apply("min", known - 1)
    kernel = _stockham(chirp.conjugate().map(lambda part: part.gather(0, lags)), size)
    spectrum = _stockham((x * chirp.resized(samples)).resized(size), size) * kernel
    return _stockham(spectrum.conjugate(), bins).conjugate().map(lambda part: part / size) * chirp.resized(bins)


def fft(x: Complex, length: Dim, bins: Dim) -> Complex:
    """The first `bins` sums of the transform of fp64 `x`, which is cut or padded to `length`."""
    rest = functools.reduce(sym.floordiv, _prime_powers(length, 1 << 24), length)
    splits = sym.is_nonnegative(_LARGEST_REST - rest)
    # Where the length does not yet say which algorithm is wanted, each run leaves the other one no elements.
    pieces = []
    if splits != 0:
        pieces.append(_stockham(x.resized(length * splits), bins * splits).parts)
    if splits != 1:
        samples = sym.minimum(x.real.dims[-1], length) * (1 - splits)
        pieces.append(_bluestein(x.resized(samples), length, bins * (1 - splits)).parts)
    return Complex(*(x.real.tracer.concat(parts, -1) for parts in zip(*pieces)))


def inverse_fft(x: Complex, length: Dim) -> Complex:
    return fft(x.conjugate(), length, length).conjugate().map(lambda part: part / length)
