"""The ways in which a thread may take several vectors of a pointwise result, with 32-bit indices."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Dims, Index, unflatten
from anyshape.compiler.symbolic import Dim
from anyshape.ops.views import replaced
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.gpu.codegen.costs import fewest

_MOST_VECTORS, _MOST_PAIRS = 4, 8  # that a thread takes with the same indices


def spread(index: Index, dims: Dims, axis: int, count: int) -> list[Index]:
    """An index in the first of `count` parts of an axis, and its like in the others.

    The last parts overlap those before them, and so need no mask.
    """
    part = sym.ceildiv(dims[axis], count)
    starts = [number * part for number in range(count)]
    starts = starts if sym.divides(count, dims[axis]) else [sym.minimum(x, dims[axis] - part) for x in starts]
    return [replaced(index, axis, index[axis] + start) for start in starts]


@dataclass(frozen=True)
class Walk:
    """A thread takes `steps` vectors: a block's width apart, or at the same place in as many parts of `axis`."""

    dims: Dims
    lanes: int
    steps: int = 1
    axis: int | None = None
    threads: int = 256

    def sharing(self, indexed: Collection[int]) -> Walk:
        """The walk in which a thread uses its gathers' indices several times. They change along the `indexed` axes.

        Where a gather takes no whole vectors, it has pairs or single elements, so that a wave's loads lie close.
        """
        dims, last = self.dims, len(self.dims) - 1
        if last not in indexed and sym.divides(self.lanes, dims[-1]):
            steps = min(fewest(dims[-1] // self.lanes) // 4, _MOST_VECTORS)  # four threads still move two sectors
            return Walk(dims, self.lanes, steps, last, self.threads) if steps > 1 else self
        if not (free := [axis for axis, dim in enumerate(dims) if axis not in indexed and sym.upper(dim) > 1]):
            return self
        lanes = 2 if sym.divides(2, dims[-1]) else 1
        steps = int(min(sym.upper(dims[free[-1]] // (lanes if free[-1] == last else 1)), _MOST_PAIRS))
        return Walk(dims, lanes, steps, free[-1], self.threads)

    def by_rows(self) -> Walk:
        """The walk in which a thread takes a whole row of a few vectors, so that each lane has a constant column."""
        length = self.dims[-1]
        if not (isinstance(length, int) and length % self.lanes == 0 and 1 < length // self.lanes <= _MOST_VECTORS):
            return self
        return Walk(self.dims, self.lanes, length // self.lanes, len(self.dims) - 1, self.threads)

    @property
    def vectors(self) -> Dims:
        return (*self.dims[:-1], self.dims[-1] // self.lanes)

    def _first_part(self, axis: int) -> Dims:
        return replaced(self.vectors, axis, sym.ceildiv(self.vectors[axis], self.steps))

    @property
    def blocks(self) -> Dim:
        if self.axis is None:
            return sym.ceildiv(sym.product(self.dims), self.lanes * self.steps * self.threads)
        return sym.ceildiv(sym.product(self._first_part(self.axis)), self.threads)

    def write(self, emit: Emitter, block: Dim, visit: Callable[[list[Index]], None]) -> None:
        """`visit` writes a thread's work at its indices, all of which are in range."""
        thread = emit.define("thread", emit.call("thread_id", DType.i32), self.threads)
        if self.axis is None:
            return self._write_flat(emit, block * self.steps * self.threads + thread, visit)
        number, grid = block * self.threads + thread, self._first_part(self.axis)
        with emit.when(emit.below(number, sym.product(grid))):
            first = unflatten(emit.define("vector", emit.value(number, DType.i32), sym.product(grid)), grid)
            places = spread(first, self.vectors, self.axis, self.steps)
            visit([(*at[:-1], at[-1] * self.lanes + ir.lane(self.lanes)) for at in places])

    def _write_flat(self, emit: Emitter, first: Dim, visit: Callable[[list[Index]], None]) -> None:
        """Vectors run on across the ends of rows. The elements after the last whole one go singly."""
        elements = sym.product(self.dims)
        count = elements // self.lanes
        with emit.when(emit.below(first, count)):
            numbers = (emit.value(first + step * self.threads, DType.i32) for step in range(self.steps))
            vectors = [emit.define("vector", emit("min", x, count - 1), count) for x in numbers]
            visit([unflatten(x * self.lanes + ir.lane(self.lanes), self.dims) for x in vectors])
        if not sym.divides(self.lanes, elements):
            with emit.when(emit.below(first, elements % self.lanes)):
                element = emit.define("element", emit.value(elements - 1 - first, DType.i32), elements)
                visit([unflatten(element, self.dims)])
