"""The rows that a step writes over, kept so that it can be undone. `state_ports` gives the format."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from anyshape.api.state_layout import Layout
from anyshape.compiler import state_ports
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import Array
from anyshape.compiler.symbolic import Symbol
from anyshape.targets.storage import Storage


@dataclass(frozen=True)
class Journal:
    """One serves step after step while their sizes stay. Until a step fills them, its logs lack that step's sign."""

    layout: Layout
    sizes: list[int]  # of the layout's `journal_dims`
    tensors: Mapping[str, Any]  # by port
    sign: int = 1

    @staticmethod
    def for_step(layout: Layout, storage: Storage, known: Mapping[Symbol, int], last: Journal | None) -> Journal:
        sizes = [size(known) for size in layout.journal_dims]
        if last and last.sizes == sizes:
            return last
        tensors = {}
        for port in layout.journal:
            shape, is_log = [sym.evaluate(dim, known) for dim in port.dims], not state_ports.Saved.parse(port.name)
            tensors[port.name] = (
                storage.placed(np.zeros(shape, port.dtype)) if is_log else storage.empty(shape, port.dtype)
            )
        return Journal(layout, sizes, tensors)

    def flipped(self) -> Journal:
        """For the step after the one that it has served."""
        return Journal(self.layout, self.sizes, self.tensors, -self.sign)

    def operands(self, storage: Storage) -> list[Any]:
        return [storage.hollow((0, int(self.sign < 0))), *self.tensors.values()]

    def _log(self, cache: str) -> Array:
        return np.asarray(self.tensors[state_ports.log(self.layout.saved[cache].log)], np.int64) * self.sign

    def has_saved(self, cache: str) -> bool:
        """If not, the step stopped before it wrote to that cache."""
        return bool((self._log(cache) > 0).any())

    def restored(self, cache: str, value: Array) -> Array:
        """`value`, a copy of the cache at its old length, with the saved rows put back into it."""
        port = self.layout.saved[cache]
        target, saved = (np.moveaxis(np.asarray(x), port.axis, 1) for x in (value, self.tensors[port.name]))
        rows = self._log(cache)[:, : saved.shape[1]] - state_ports.LOG_BIAS
        sequences, steps = np.nonzero((rows >= 0) & (rows < target.shape[1]))
        target[sequences, rows[sequences, steps]] = saved[sequences, steps]
        return value
