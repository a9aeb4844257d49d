"""The table from which a plan reads its kernels' costs, so that they can change with no compile."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

from anyshape.errors import InputError
from anyshape.targets.base import Cost, Kernel

_PINNED = -(1 << 50)  # nanoseconds: far below any cost, and a sequence's sum of them still fits


def row_starts(kernels: Sequence[Kernel]) -> dict[Kernel, int]:
    """Where each kernel's row starts. A row is a bias in nanoseconds, and then a rate for each of its counts."""
    return dict(zip(kernels, accumulate((1 + len(x.estimate.rates) for x in kernels), initial=0)))


class CostTable:
    """The costs of one loaded build. Change them only between runs."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self._starts = row_starts(kernels)
        words = [word for kernel in kernels for word in (0, *kernel.estimate.rates)]
        self.words = (ctypes.c_int64 * len(words))(*words)
        self.version = 0  # changes with the table, so that launches recorded before are not replayed

    def pin(self, kernels: Iterable[Kernel]) -> None:
        """Have these kernels run wherever they are valid, in place of any that were pinned before."""
        pinned = set(kernels)
        for kernel, start in self._starts.items():
            self.words[start] = _PINNED * (kernel in pinned)
        self.version += 1

    def rate(self, rates: Mapping[str, Sequence[int]]) -> None:
        """Replace the rates of some variants, by their names. A name that the build lacks is passed over."""
        for kernel, start in self._starts.items():
            if (own := rates.get(kernel.variant)) is not None:
                if len(own) != len(kernel.estimate.rates):
                    raise InputError(f"{kernel.variant} has {len(kernel.estimate.rates)} rates, not {len(own)}")
                self.words[start + 1 : start + 1 + len(own)] = list(own)
        self.version += 1

    def __getitem__(self, kernel: Kernel) -> Cost:
        start, counts = self._starts[kernel], kernel.estimate.counts
        return Cost((16, *counts), tuple(self.words[start : start + 1 + len(counts)]))
