"""Matrix products, convolution and attention. Each gives its result in its operands' accumulator type."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Module, Op
from anyshape.compiler.shape import Dims, Shape
from anyshape.compiler.symbolic import Dim
from anyshape.ops.interpreter import evaluate_module
from anyshape.ops.views import concrete

T = TypeVar("T")


def _accumulating(x: Array) -> Array:
    return x.astype(DType.of(x.dtype).accumulator.numpy, copy=False)


def _multiplies(a: DType, b: DType) -> bool:
    """Operands have one type, except that 8-bit integers may differ in sign, and 8-bit floats in format."""
    return (a == b != DType.bool) or {a, b} in ({DType.i8, DType.u8}, {DType.e4m3, DType.e5m2})


@dataclass(frozen=True)
class Dot(Op):
    """`a[..., M, K] @ b[..., K, N]`, with equal leading dims."""

    def shape(self, a: Shape, b: Shape) -> Shape:
        fits = a.rank == b.rank >= 2 and a.dims[:-2] == b.dims[:-2] and a.dims[-1] == b.dims[-2]
        if not (fits and _multiplies(a.dtype, b.dtype)):
            self.require(False, f"cannot multiply {a} by {b}")
        return Shape.dense(a.dtype.accumulator, (*a.dims[:-1], b.dims[-1]))

    def evaluate(self, a: Array, b: Array) -> Array:
        if b.ndim > 2 and b.size and not any(b.strides[:-2]):
            b = b[(0,) * (b.ndim - 2)]  # so that a broadcast weight is not converted once for each batch
        return np.asarray(_accumulating(a) @ _accumulating(b))


@dataclass(frozen=True)
class Conv(Op):
    """Channels-last convolution of `x[N, *spatial, C]` with `w[O, *taps, C / groups]`, padded with zeros."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Dims
    after: Dims
    groups: int = 1

    def is_depthwise(self, weights: Dims) -> bool:
        """Whether each of several channels is convolved alone, into one."""
        return weights[-1] == 1 and weights[0] == self.groups > 1

    def source(self, axis: int, position: Dim, tap: Dim) -> Dim:
        """Where along a spatial axis of the input a tap lies. That may be in the padding."""
        return position * self.strides[axis] + tap * self.dilations[axis] - self.before[axis]

    def positions(self, spatial: Dims, taps: Dims) -> Dims:
        return tuple(
            sym.maximum(0, sym.floordiv(size + a + b - (k - 1) * dilation - 1, stride) + 1)
            for size, k, stride, dilation, a, b in zip(
                spatial, taps, self.strides, self.dilations, self.before, self.after
            )
        )

    def shape(self, x: Shape, w: Shape) -> Shape:
        ranks = {x.rank - 2, w.rank - 2, *map(len, (self.strides, self.dilations, self.before, self.after))}
        self.require(len(ranks) == 1 and min(self.groups, *self.strides, *self.dilations) > 0, "bad attributes")
        fits = x.dims[-1] == w.dims[-1] * self.groups and sym.divides(self.groups, w.dims[0])
        self.require(fits and _multiplies(x.dtype, w.dtype), f"cannot convolve {x} with {w} in {self.groups} groups")
        return Shape.dense(x.dtype.accumulator, (x.dims[0], *self.positions(x.dims[1:-1], w.dims[1:-1]), w.dims[0]))

    def evaluate(self, x: Array, w: Array) -> Array:
        positions = concrete(self.positions(x.shape[1:-1], w.shape[1:-1]))
        x, w = _accumulating(x), _accumulating(w)
        x = np.pad(x, concrete([(0, 0), *zip(self.before, self.after), (0, 0)]))
        y = np.zeros((x.shape[0], *positions, w.shape[0]), x.dtype)
        ins, outs = w.shape[-1], w.shape[0] // self.groups
        for tap in itertools.product(*map(range, w.shape[1:-1])) if y.size else ():
            reach = zip(tap, self.dilations, self.strides, positions)
            window = x[:, *(slice(k * dilation, k * dilation + n * step, step) for k, dilation, step, n in reach)]
            rows = window.reshape(y.size // w.shape[0], self.groups, ins).transpose(1, 0, 2)
            weights = w[concrete((slice(None), *tap))].reshape(self.groups, outs, ins).transpose(0, 2, 1)
            y += (rows @ weights).transpose(1, 0, 2).reshape(y.shape)
        return y


@dataclass(frozen=True)
class Attention(Op):
    """`softmax(score(q @ kᵀ, *extras)) @ v` for `q[..., M, D]`, `k[..., N, D]` and `v[..., N, E]`.

    `score` is a module of pointwise ops on rank-0 tensors: the scale, the mask and whatever else comes before the
    softmax. The extras have the dims of the scores, `[..., M, N]`.

    A row whose softmax is NaN gives NaN. With `zero_masked_rows` it counts as all zeros instead if its every score is
    minus infinity, and with `zero_nan_rows` whatever the cause.

    With `unmasked`, three more operands of the scores' dims follow, each the same along a row: `first`, `stop` and
    `solid`. They promise that the keys outside `first:stop` have no weight, and that in a `solid` row `unmasked` gives
    the scores of the rest. An empty range promises nothing. A kernel may rely on the promise or not. `window` is
    the most keys that a range is likely to hold, by which a kernel is chosen.
    """

    score: Module
    zero_nan_rows: bool = False
    zero_masked_rows: bool = False
    unmasked: Module | None = None
    window: int | None = None

    def split(self, operands: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
        """Of the operands after q, k and v: the extras, and those of the key range."""
        count = len(self.score.parameters) - 1
        return operands[:count], operands[count:]

    def shape(self, q: Shape, k: Shape, v: Shape, *rest: Shape) -> Shape:
        fits = q.rank == k.rank >= 2 and q.dims[:-2] == k.dims[:-2] and k.dims[:-1] == v.dims[:-1]
        fits = fits and q.dims[-1] == k.dims[-1] and q.dtype == k.dtype == v.dtype and q.dtype.is_float
        self.require(fits, f"cannot attend with {q}, {k} and {v}")
        self.require(all(x.dims == (*q.dims[:-1], k.dims[-2]) for x in rest), "an extra lacks the scores' dims")
        extras, key_range = self.split(rest)
        for function in self.modules:
            taken = [x.dtype for x in function.parameters]
            self.require(taken == [q.dtype.accumulator, *(x.dtype for x in extras)], "a score function's types differ")
        wanted = [DType.i32, DType.i32, DType.bool] if self.unmasked else []
        self.require([x.dtype for x in key_range] == wanted, "a key range goes with `unmasked`, as i32, i32 and bool")
        return Shape.dense(q.dtype.accumulator, (*q.dims[:-1], v.dims[-1]))

    def evaluate(self, q: Array, k: Array, v: Array, *rest: Array) -> Array:
        q, k, v = map(_accumulating, (q, k, v))
        extras, key_range = self.split(rest)
        arguments = [q @ k.swapaxes(-1, -2), *extras]
        (scores,) = evaluate_module(self.score, arguments, {})
        if self.unmasked:
            (first, stop, solid), keys = key_range, np.arange(k.shape[-2])
            inside = np.where(solid, evaluate_module(self.unmasked, arguments, {})[0], scores)
            scores = np.where((first <= keys) & (keys < stop), inside, np.where(first < stop, -np.inf, scores))
        row_max = scores.max(-1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - row_max)
        weights = weights / weights.sum(-1, keepdims=True)
        if self.zero_nan_rows or self.zero_masked_rows:
            weights = np.where(np.isnan(weights) if self.zero_nan_rows else row_max == -np.inf, 0, weights)
        return np.asarray(weights.astype(v.dtype) @ v)
