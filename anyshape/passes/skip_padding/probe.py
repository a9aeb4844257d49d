"""What a graph makes of its mask, found by running that part of it on sample masks.

Exporters spell a mask in too many ways to be read. Only values that depend on nothing but the mask and the sizes are
probed, so no other input can change the answer.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Instruction, Module, parameter_name
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Symbol
from anyshape.errors import ModelError
from anyshape.ops import Attention, Broadcast
from anyshape.ops.interpreter import evaluate_module
from anyshape.passes.shared.masking import HIDDEN
from anyshape.passes.skip_padding.axes import Digit, Tokens

_SIZES = ((1, 3), (4, 16), (2, 192))  # batch and seq; the longest exceeds the usual windows and blocks
_PRODUCTS = (0, -100, 100)  # of a padded key with a query, where the live keys' are 0


@dataclass(frozen=True)
class _Sample:
    sizes: dict[Symbol, int]
    mask: Array  # of bools

    def live(self, dims: Dims, batch: Digit | None, seq: Digit) -> Array:
        """The mask, laid so that it broadcasts against a tensor."""

        def index(digit: Digit) -> Array:
            size, inner, extent = (sym.evaluate(x, self.sizes) for x in (dims[digit.axis], digit.inner, digit.extent))
            return (np.arange(size) // inner % extent).reshape(-1, *(1,) * (len(dims) - 1 - digit.axis))

        return np.asarray(self.mask[index(batch) if batch else 0, index(seq)])


def _samples(module: Module, mask: Instruction) -> Iterator[_Sample]:
    """Padding on the right, on the left and in holes, at each of the sizes that the model's guards allow."""
    symbols, random = sym.symbols(*(dim for x in module.parameters for dim in x.dims)), np.random.default_rng(0)
    shapes = {}
    for batch, seq in _SIZES:
        wishes = {symbol: seq if symbol in sym.symbols(mask.dims[1]) else batch for symbol in symbols}
        sizes = {symbol: int(min(max(wish, symbol.lo), symbol.hi)) for symbol, wish in wishes.items()}
        if all(sym.evaluate(guard.slack, sizes) >= 0 for guard in module.guards if guard.symbols <= symbols):
            shapes[tuple(sym.evaluate(dim, sizes) for dim in mask.dims)] = sizes
    for (batch, seq), sizes in shapes.items():
        right = np.arange(seq) < random.integers(1, max(seq, 2), (batch, 1))
        for pattern in (right, right[:, ::-1], random.permuted(right, axis=1)):
            yield _Sample(sizes, pattern)


class Probe:
    def __init__(self, module: Module, mask: Instruction) -> None:
        self._module, self._mask, self._samples = module, mask, list(_samples(module, mask))
        if not self._samples:
            name = parameter_name(mask)
            raise ModelError(f"skip_padding found no small size of '{name}' that the model takes: fix one with `dims`")
        self._known, self._masked = {mask}, {mask}
        for ins in module.instructions:
            if self._known.issuperset(ins.inputs) and ins.shape.symbols <= self._samples[0].sizes.keys():
                self._known.add(ins)
                self._masked.update([] if self._masked.isdisjoint(ins.inputs) else [ins])
        self._hiding: dict[object, bool] = {}

    def _value(self, x: Instruction, sample: _Sample) -> Array:
        """It may have size 1 along the axes where `x` repeats."""
        x = x.inputs[0] if isinstance(x.op, Broadcast) else x
        build = Builder()
        build.parameters = [self._mask]
        for ins in self._module.instructions:
            if ins in self._known:
                build.add(ins)
        return evaluate_module(build.finish([x]), [sample.mask.astype(self._mask.dtype.numpy)], dict(sample.sizes))[0]

    def is_at_padding(self, x: Instruction, number: int, tokens: Tokens) -> bool:
        """Whether `x` is `number` at every padded place."""
        if not (x in self._masked and tokens.is_packable):
            return False
        return all(
            (sample.live(x.dims, tokens.batch, *tokens.seqs) | (self._value(x, sample) == number)).all()
            for sample in self._samples
        )

    def hides_padding(self, attention: Instruction, queries: Tokens, key: Digit) -> bool:
        """Whether no live query gives weight to a padded key. The digits are those of the scores."""
        assert isinstance(attention.op, Attention)
        score, extras = attention.op.score, attention.inputs[3:]
        question = (str(score), tuple(x if x in self._known else None for x in extras), queries, key)
        if question not in self._hiding:  # most layers ask the same
            self._hiding[question] = not self._masked.isdisjoint(extras) and all(
                self._hides(score, extras, queries, key, sample) for sample in self._samples
            )
        return self._hiding[question]

    def _hides(
        self, score: Module, extras: tuple[Instruction, ...], queries: Tokens, key: Digit, sample: _Sample
    ) -> bool:
        """An extra that other inputs reach is a bias, and counts as zero."""
        dims, dtype = extras[0].dims, score.parameters[0].dtype.numpy
        values = [self._value(x, sample) if x in self._known else np.zeros((), x.dtype.numpy) for x in extras]
        live_keys, ignored = sample.live(dims, queries.batch, key), np.zeros((), bool)
        for seq in queries.seqs:
            ignored = ignored | ~sample.live(dims, queries.batch, seq)
        for product in _PRODUCTS:
            (scores,) = evaluate_module(score, [np.where(live_keys, 0, product).astype(dtype), *values], {})
            live, padded = (np.where(part, scores, -np.inf).max(-1, keepdims=True) for part in (live_keys, ~live_keys))
            with np.errstate(all="ignore"):
                if not (ignored | (padded == -np.inf) | (padded - live <= HIDDEN)).all():
                    return False
        return True
