"""Pointwise groups that transpose, through tiles in shared memory, so that every load and store coalesces.

A block takes a square tile of the last axis and of one other. Its threads compute along the last. An operand or a
result that lies along the other is moved by threads that run that way, and changes hands in shared memory.
So does what is gathered along the other, as DeBERTa's relative positions are.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction
from anyshape.compiler.shape import Dims, Index, unflatten
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.ops.views import replaced, source_index, view_chain
from anyshape.targets.base import Kernel
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.domain import Domain
from anyshape.targets.codegen.emitter import Emitter, Mask
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.lowering import Lowering, output_offset
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.codegen.costs import fewest
from anyshape.targets.gpu.codegen.offsets32 import Source32
from anyshape.targets.gpu.codegen.source import Grid
from anyshape.targets.gpu.kernels.families import Declined, Request, Tier, family
from anyshape.targets.gpu.kernels.loops.gathers import Unmasked, has_tables, indexed_axes
from anyshape.targets.gpu.kernels.loops.teams import LAUNCH, UNWANTED, regret
from anyshape.targets.gpu.kernels.loops.walks import spread

_VECTORS = 32  # along a tile's side
_THREADS = 256
_SPREAD = 2  # tiles that a block takes together, where they have the same indices to load
_LONGEST_STEP = 4  # elements between neighbouring threads' loads, up to which they share most of their sectors
_MOST_SHARED = 32 * 1024  # bytes
_MOST_INSTRUCTIONS = 64  # in a body, which is written out for each of a thread's vectors
_FEWEST = 1 << 16  # elements. With fewer, a kernel is all latency, to which a barrier adds


def _read_in_place(domain: Domain) -> list[Instruction]:
    """The values that are only ever read at the index of the element that is being computed."""
    direct, moved = {x for x, _ in domain.outputs}, set[Instruction]()
    for ins in reversed(domain.group.body.instructions):
        if ins in moved or (ins in direct and not isinstance(ins.op, ops.Elementwise)):
            moved.update(ins.inputs)
        elif ins in direct:
            direct.update(ins.inputs)
    return [x for x in domain.group.body if x in direct and x not in moved]


def _gathers_along_rows(group: Group, x: Instruction) -> bool:
    """Whether it is computed from a gather whose table has contiguous rows, and so is best made along its own."""
    pending, seen = [x], {x}
    while pending:
        if isinstance((ins := pending.pop()).op, ops.Gather):
            table = ins.inputs[0].inputs[0] if isinstance(ins.inputs[0].op, ops.Cast) else ins.inputs[0]
            return table in group.body.parameters and table.shape.strides[-1] == 1
        if isinstance(ins.op, ops.Elementwise):
            pending += [y for y in ins.inputs if y not in seen]
            seen.update(ins.inputs)
    return False


def _offset(group: Group, x: Instruction, index: Index) -> Dim | None:
    """Where an element lies in an input, or would lie if the gathered value that `x` is a view of were stored."""
    base, views = view_chain(x)
    if not (base in group.body.parameters or _gathers_along_rows(group, base)):
        return None
    return base.shape.address(source_index(views, index))


@dataclass(frozen=True)
class _Crossing:
    """The `operands` and the outputs at `results` lie along `axis`, and not along the last."""

    domain: Domain
    axis: int
    operands: list[Instruction]
    results: list[int]
    card: Card

    @staticmethod
    def each(domain: Domain, card: Card) -> Iterator[_Crossing]:
        index = tuple(Symbol(f"i{axis}'", extent=dim) for axis, dim in enumerate(domain.dims))
        loads = {x: at for x in _read_in_place(domain) if (at := _offset(domain.group, x, index)) is not None}
        stores = [output_offset(domain.group, at, domain.stored_at(at, index)) for at in range(len(domain.outputs))]

        def step(offset: Dim, axis: int) -> Dim | None:
            return line[0] if (line := sym.linear_in(offset, index[axis])) else None

        def crosses(offset: Dim, axis: int) -> bool:
            return step(offset, -1) not in (0, 1) and step(offset, axis) in range(1, _LONGEST_STEP + 1)

        for axis in range(len(index) - 1):
            operands = [x for x, offset in loads.items() if crosses(offset, axis)]
            results = [at for at, offset in enumerate(stores) if crosses(offset, axis)]
            if operands or results:
                yield _Crossing(domain, axis, operands, results, card)

    @property
    def types(self) -> list[DType]:
        return [x.dtype for x in (*self.operands, *(self.domain.outputs[at][0] for at in self.results))]

    @property
    def lanes(self) -> int:
        """Pairs of narrow elements, unless a gather would load them apart."""
        gathers = any(isinstance(x.op, ops.Gather) for x in self.domain.group.body)
        return 2 if min(x.size for x in self.types) < 4 and not gathers else 1

    @property
    def side(self) -> int:
        return _VECTORS * self.lanes

    @cached_property
    def spread(self) -> int | None:
        """An axis, such as that of the heads, along which the indices of the gathers stay the same."""
        dims, indexed = self.domain.dims, indexed_axes(self.domain.group, [x for x, _ in self.domain.outputs])
        others = [at for at in range(len(dims) - 1) if at not in (*indexed, self.axis) and fewest(dims[at]) >= _SPREAD]
        return others[-1] if indexed and others and self.card.deep_unrolling else None

    @property
    def parts(self) -> int:
        return 1 if self.spread is None else _SPREAD

    @property
    def pitch(self) -> int:
        """A vector more than the side, so that a column's elements lie in different banks."""
        return self.side + self.lanes

    @property
    def grid(self) -> Dims:
        dims = self.domain.dims
        dims = dims if self.spread is None else replaced(dims, self.spread, sym.ceildiv(dims[self.spread], _SPREAD))
        return tuple(sym.ceildiv(x, self.side) if at in (self.axis, len(dims) - 1) else x for at, x in enumerate(dims))

    @property
    def room(self) -> Dim:
        """Nonnegative where tiles are worth it: at least half full each way, and many."""
        dims = self.domain.dims
        return sym.minimum(dims[self.axis] - self.side // 2, dims[-1] - self.side // 2, sym.product(dims) - _FEWEST)

    def _walk(self, emit: Emitter, tile: Index, thread: Dim, crossing: bool) -> list[tuple[Index, Mask, Dim]]:
        """Each vector that a thread takes: its index, its mask, and its place in shared memory."""
        found, dims, lines = [], self.domain.dims, _THREADS // _VECTORS
        along = thread % _VECTORS * self.lanes + ir.lane(self.lanes)
        for first in range(0, self.side, lines):
            row, column = (first + thread // _VECTORS, along)[:: -1 if crossing else 1]
            i, j = tile[self.axis] * self.side + row, tile[-1] * self.side + column
            mask = emit.both(emit.below(i, dims[self.axis]), emit.below(j, dims[-1]))
            index = (*replaced(tile, self.axis, i)[:-1], j)
            for part, at in enumerate([index] if self.spread is None else spread(index, dims, self.spread, _SPREAD)):
                found.append((at, mask, (part * self.side + row) * self.pitch + column))
        return found

    def write(self) -> ir.Block:
        lower = Unmasked(Emitter(DType.i32), self.domain.group)
        with lower.reporting_once():
            self._write_tile(lower)
        return lower.emit.body

    def _write_tile(self, lower: Lowering) -> None:
        """All loads come before any store, so that they are under way together."""
        emit, domain = lower.emit, self.domain
        thread = emit.define("thread", emit.call("thread_id", DType.i32), _THREADS)
        place = unflatten(emit.define("tile", emit.call("block_x", DType.i32), sym.product(self.grid)), self.grid)
        tile = tuple(
            0 if count == 1 else emit.define("at", emit.value(i, DType.i32), count)
            for i, count in zip(place, self.grid)
        )
        tiles = [emit.allocate("tile", dtype, self.parts * self.side * self.pitch) for dtype in self.types]
        arriving, leaving = dict(zip(self.operands, tiles)), dict(zip(self.results, tiles[len(self.operands) :]))
        along, across = (self._walk(emit, tile, thread, crossing) for crossing in (False, True))
        emit.do("wait_for_inputs")
        loaded = [(arriving[x], at, lower.value(x, index, mask)) for index, mask, at in across for x in arriving]
        others = [x for x in _read_in_place(domain) if x not in arriving and not isinstance(x.op, ops.Elementwise)]
        for x, (index, mask, _) in product(others, along):  # remembered, for after the barrier
            lower.value(x, index, mask)
        for shared, at, value in loaded:
            emit.store(shared, at, value)
        if arriving:
            emit.do("barrier")
        computed = []
        for index, mask, at in along:
            lower.given = {x: emit.load(shared, at) for x, shared in arriving.items()}
            computed += [(n, index, mask, at, lower.value(x, index, mask)) for n, (x, _) in enumerate(domain.outputs)]
        for position, index, mask, at, value in computed:
            if position in leaving:
                emit.store(leaving[position], at, value)
            else:
                lower.store(position, domain.stored_at(position, index), value, mask)
        if leaving:
            emit.do("barrier")
            for index, mask, at in across:
                for position, shared in leaving.items():
                    lower.store(position, domain.stored_at(position, index), emit.load(shared, at), mask)


@family("pointwise", tier=Tier.SPECIAL)
def transposes(request: Request) -> list[Kernel]:
    domain = Domain(request.group)
    if domain.has_updates or any(x.dims != domain.dims for x, _ in domain.outputs):
        raise Declined("needs whole results of the same dims")
    if not (crossing := next((x for x in _Crossing.each(domain, request.card) if sym.upper(x.room) >= 0), None)):
        raise Declined("needs a large operand or result that lies across the others")
    shared = crossing.parts * crossing.side * crossing.pitch * sum(x.size for x in crossing.types)
    if shared > _MOST_SHARED or len(request.group.body.instructions) > _MOST_INSTRUCTIONS:
        raise Declined("needs a small group")
    cost = LAUNCH + UNWANTED * (1 - sym.is_nonnegative(crossing.room))
    source, grid = (
        Source32(f"{request.name}_tiled", request.group, request.card),
        Grid(sym.product(crossing.grid), _THREADS),
    )
    return [
        replace(source.draft_of(crossing.write(), grid, has_tables(request.group), cost), regret=2 * regret(domain))
    ]
