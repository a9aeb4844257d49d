"""Pointwise groups that transpose, through tiles in shared memory, so that every load and store coalesces.

A block takes a square tile of the last axis and of one other. Its threads compute along the last. An operand or a
result that lies along the other is moved by threads that run that way, and changes hands in shared memory.
So does what is gathered along the other, as DeBERTa's relative positions are.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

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
from anyshape.targets.gpu.codegen.source import INT_MAX, Grid
from anyshape.targets.gpu.kernels.families import Declined, Request, Tier, family
from anyshape.targets.gpu.kernels.loops.teams import LAUNCH, UNWANTED, regret

_VECTORS = 32  # along a tile's side
_STEPS = 8  # vectors that a thread takes, which share the divisions that find their tile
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

    @staticmethod
    def each(domain: Domain) -> Iterator[_Crossing]:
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
                yield _Crossing(domain, axis, operands, results)

    @property
    def types(self) -> list[DType]:
        return [x.dtype for x in (*self.operands, *(self.domain.outputs[at][0] for at in self.results))]

    @property
    def lanes(self) -> int:
        return 2 if min(x.size for x in self.types) < 4 else 1

    @property
    def side(self) -> int:
        return _VECTORS * self.lanes

    @property
    def threads(self) -> int:
        return _VECTORS * self.side // _STEPS

    @property
    def pitch(self) -> int:
        """A vector more than the side, so that a column's elements lie in different banks."""
        return self.side + self.lanes

    @property
    def grid(self) -> Dims:
        dims = self.domain.dims
        return tuple(sym.ceildiv(x, self.side) if at in (self.axis, len(dims) - 1) else x for at, x in enumerate(dims))

    @property
    def room(self) -> Dim:
        """Nonnegative where tiles are worth it: at least half full each way, and many."""
        dims = self.domain.dims
        return sym.minimum(dims[self.axis] - self.side // 2, dims[-1] - self.side // 2, sym.product(dims) - _FEWEST)

    def _walk(self, emit: Emitter, tile: Index, thread: Dim, crossing: bool) -> list[tuple[Index, Mask, Dim]]:
        """Each vector that a thread takes: its index, its mask, and its place in shared memory."""
        found, dims, lines = [], self.domain.dims, self.side // _STEPS
        along = thread % _VECTORS * self.lanes + ir.lane(self.lanes)
        for first in range(0, self.side, lines):
            row, column = (first + thread // _VECTORS, along)[:: -1 if crossing else 1]
            i, j = tile[self.axis] * self.side + row, tile[-1] * self.side + column
            mask = emit.both(emit.below(i, dims[self.axis]), emit.below(j, dims[-1]))
            found.append(((*replaced(tile, self.axis, i)[:-1], j), mask, row * self.pitch + column))
        return found

    def write(self) -> ir.Block:
        emit, domain, group = Emitter(), self.domain, self.domain.group
        thread = emit.define("thread", emit.call("thread_id", DType.i32), self.threads)
        block = emit.define("block", emit.call("block_x", DType.i32), INT_MAX)
        place = unflatten(emit.define("tile", emit.value(block), sym.product(self.grid)), self.grid)
        tile = tuple(0 if count == 1 else emit.define("at", emit.value(i), count) for i, count in zip(place, self.grid))
        tiles = [emit.allocate("tile", dtype, self.side * self.pitch) for dtype in self.types]
        arriving, leaving = dict(zip(self.operands, tiles)), dict(zip(self.results, tiles[len(self.operands) :]))
        emit.do("wait_for_inputs")
        if arriving:  # here and below, all loads come before any store, so that they are under way together
            lower, walk = Lowering(emit, group), self._walk(emit, tile, thread, crossing=True)
            loaded = [(arriving[x], at, lower.value(x, index, mask)) for index, mask, at in walk for x in arriving]
            for shared, at, value in loaded:
                emit.store(shared, at, value)
            emit.do("barrier")
        computed = []
        for index, mask, at in self._walk(emit, tile, thread, crossing=False):
            lower = Lowering(emit, group)
            lower.given = {x: emit.load(shared, at) for x, shared in arriving.items()}
            computed += [(n, index, mask, at, lower.value(x, index, mask)) for n, (x, _) in enumerate(domain.outputs)]
        lower = Lowering(emit, group)
        for position, index, mask, at, value in computed:
            if position in leaving:
                emit.store(leaving[position], at, value)
            else:
                lower.store(position, domain.stored_at(position, index), value, mask)
        if leaving:
            emit.do("barrier")
            for index, mask, at in self._walk(emit, tile, thread, crossing=True):
                for position, shared in leaving.items():
                    lower.store(position, domain.stored_at(position, index), emit.load(shared, at), mask)
        return emit.body


@family("pointwise", tier=Tier.SPECIAL)
def transposes(request: Request) -> list[Kernel]:
    domain = Domain(request.group)
    if domain.has_updates or any(x.dims != domain.dims for x, _ in domain.outputs):
        raise Declined("needs whole results of the same dims")
    if not (crossing := next((x for x in _Crossing.each(domain) if sym.upper(x.room) >= 0), None)):
        raise Declined("needs a large operand or result that lies across the others")
    shared = crossing.side * crossing.pitch * sum(x.size for x in crossing.types)
    if shared > _MOST_SHARED or len(request.group.body.instructions) > _MOST_INSTRUCTIONS:
        raise Declined("needs a small group")
    cost = LAUNCH + UNWANTED * (1 - sym.is_nonnegative(crossing.room))
    grid = Grid(sym.product(crossing.grid), crossing.threads)
    draft = request.source("tiled").draft(crossing.write(), grid, cost=cost)
    return [replace(draft, regret=regret(domain))]
