"""Which way to walk a pointwise group, judged by the addresses that it reads and writes."""

from __future__ import annotations

from dataclasses import dataclass

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.domain import Domain
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.lowering import Lowering

_NEAR = 4  # the longest stride that is read as one stretch and shuffled
_SCATTERED_STORE = 2  # times the cost of a scattered load
_OVERHEAD = 4  # instructions for each vector, apart from its accesses


def innermost(dims: Dims) -> int:
    return max((axis for axis, dim in enumerate(dims) if dim != 1), default=len(dims) - 1)


@dataclass(frozen=True)
class Walk:
    """Vectors run along `axis`.

    A short loop along `shared` may lie within the loop over them. It shares the work on their indices, which weighs
    much if they gather, or if a row is only a vector or two.
    """

    axis: int
    is_scattered: bool = False  # whether some access is not contiguous along the axis
    shared: int | None = None

    @staticmethod
    def of(domain: Domain, lanes: int) -> Walk:
        last, body = innermost(domain.dims), domain.group.body
        axes = [axis for axis, dim in enumerate(domain.dims) if dim != 1]
        moves = any(isinstance(x.op, ops.Gather | ops.Transpose | ops.Reshape) for x in body.instructions)
        strided = any(x.dims == domain.dims and x.shape.strides[last] not in (0, 1) for x in body.parameters if axes)
        if not axes or not (moves or strided):
            return Walk(last)
        trial = _Trial(domain)

        def cost(axis: int) -> float:
            live = int(max(min(lanes, sym.upper(domain.dims[axis])), 1))
            return (_OVERHEAD + sum(trial.cost(x, axis, live) for x in trial.accesses)) / live

        axis = min([last, *filter(trial.stores_closely, reversed(axes))], key=cost)
        axis = axis if 1.5 * cost(axis) < cost(last) else last  # the last axis suits the caches best
        gathers = [x for x in trial.accesses if trial.is_computed(x, axis)]
        pays = gathers or (sym.upper(domain.dims[axis]) <= 2 * lanes and len(axes) > 2)
        sharing = [i for i in axes if pays and i != axis and not any(trial.is_computed(x, i) for x in gathers)]
        scattered = any(trial.cost(x, axis, lanes) > 1 for x in trial.accesses)
        return Walk(axis, scattered, sharing[-1] if sharing else None)


class _Trial:
    """The accesses for one element, which is lowered on trial."""

    def __init__(self, domain: Domain) -> None:
        self._index = tuple(Symbol(f"i{axis}'", extent=dim) for axis, dim in enumerate(domain.dims))
        domain.store_row(lower := Lowering(Emitter(), domain.group), self._index, None)
        self.accesses = [x for x in lower.emit.body if isinstance(x, ir.Load | ir.Store)]
        self._sources: dict[Symbol | ir.Value, set[Symbol]] = {}  # the indices on which a value or a symbol depends
        for statement in lower.emit.body:
            match statement:
                case ir.Evaluate(result, dim) | ir.Load(result, _, dim):
                    self._sources[result] = self._through_data(dim) | sym.symbols(dim)
                case ir.Compute(result, _, operands):
                    self._sources[result] = {i for x in operands for i in self._sources.get(x, ())}
                case ir.Define(symbol, value):
                    self._sources[symbol] = self._sources.get(value, set(self._index))

    def _through_data(self, offset: Dim) -> set[Symbol]:
        return {i for symbol in sym.symbols(offset) for i in self._sources.get(symbol, ())}

    def is_computed(self, access: ir.Load | ir.Store, axis: int) -> bool:
        """Whether its address changes along an axis by way of an index that is data."""
        return self._index[axis] in self._through_data(access.offset)

    def stores_closely(self, axis: int) -> bool:
        """Whether some result lies nearly side by side along an axis. Another, such as a batch, may well be 1 long."""
        lines = (sym.linear_in(x.offset, self._index[axis]) for x in self.accesses if isinstance(x, ir.Store))
        return any(line and line[0] in range(1, _NEAR + 1) for line in lines)

    def cost(self, access: ir.Load | ir.Store, axis: int, lanes: int) -> int:
        """Roughly the instructions that a vector along an axis takes."""
        line = None if self.is_computed(access, axis) else sym.linear_in(access.offset, self._index[axis])
        if line and line[0] in (0, 1):
            return 1
        if isinstance(access, ir.Store):
            return _SCATTERED_STORE * lanes
        return min(abs(line[0]) + 1, lanes) if line and isinstance(line[0], int) and abs(line[0]) <= _NEAR else lanes
