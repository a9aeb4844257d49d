"""Where in a tensor the batch and the sequence lie."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Instruction
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim
from anyshape.ops import Broadcast


@dataclass(frozen=True)
class Digit:
    """A part of an axis, which it may share with others: `index // inner % extent`.

    In `[12*batch, seq, 64]`, made from `[batch, 12, seq, 64]`, the batch is `Digit(0, batch, inner=12)`.
    """

    axis: int
    extent: Dim
    inner: Dim = 1

    def stride(self, dims: Dims) -> Dim:
        return sym.product(dims[self.axis + 1 :]) * self.inner

    def reshaped(self, old: Dims, new: Dims) -> Digit | None:
        """None if the reshape cuts it in two."""
        for axis, dim in enumerate(new):
            inner = sym.exact_quotient(self.stride(old), sym.product(new[axis + 1 :]))
            if inner is not None and sym.divides(inner * self.extent, dim):
                return Digit(axis, self.extent, inner)
        return None


@dataclass(frozen=True)
class Tokens:
    """Which token each element of a tensor belongs to. Scores belong to two, so they have two `seqs`.

    There is no `batch` where all rows are alike, as when there is only one.
    """

    batch: Digit | None
    seqs: frozenset[Digit]

    @property
    def digits(self) -> list[Digit]:
        return [*([self.batch] if self.batch else []), *self.seqs]

    @property
    def axes(self) -> set[int]:
        return {digit.axis for digit in self.digits}

    @property
    def is_packable(self) -> bool:
        return len(self.seqs) == 1

    def mapped(self, function: Callable[[Digit], Digit | None]) -> Tokens | None:
        """None if any digit is lost."""
        new = {digit: moved for digit in self.digits if (moved := function(digit))}
        if new.keys() != set(self.digits):
            return None
        return Tokens(self.batch and new[self.batch], frozenset(new[seq] for seq in self.seqs))

    def moved(self, destination: Callable[[int], int | None]) -> Tokens | None:
        """The same digits on other axes."""
        return self.mapped(lambda digit: None if (to := destination(digit.axis)) is None else replace(digit, axis=to))

    def without(self, axes: Iterable[int]) -> Tokens:
        """What is left where these axes have shrunk to size 1."""
        gone = set(axes)
        batch = self.batch if self.batch and self.batch.axis not in gone else None
        return Tokens(batch, frozenset(seq for seq in self.seqs if seq.axis not in gone))

    def resized(self, dims: Dims, batch: Dim, seq: Dim) -> Dims:
        """The tensor's dims at another batch size and length."""
        new = list(dims)
        for digit in self.digits:
            new[digit.axis] = quotient(new[digit.axis], digit.extent) * (batch if digit == self.batch else seq)
        return tuple(new)


def merged(parts: Iterable[Tokens | None]) -> Tokens | None:
    """The tokens of what is computed from tensors in step. None if that would pair different rows of the batch."""
    known = [part for part in parts if part]
    if len(batches := {part.batch for part in known}) != 1:
        return None
    return Tokens(batches.pop(), frozenset[Digit]().union(*(part.seqs for part in known)))


def repeated_axes(x: Instruction) -> set[int]:
    source = x.inputs[0] if isinstance(x.op, Broadcast) else x
    return {axis for axis, dim in enumerate(source.dims) if dim == 1}


def quotient(a: Dim, b: Dim) -> Dim:
    result = sym.exact_quotient(a, b)
    assert result is not None
    return result
