"""Getting operands to the micro-kernel: where they lie if they are packed, or else copied through their load hooks."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Index
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.targets.codegen.emitter import Mask
from anyshape.targets.codegen.ir import Pointer, lane
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.problems import Matmul, MatrixBatch
from anyshape.targets.cpu.codegen import intrinsics
from anyshape.targets.cpu.codegen.vectors import Sweep, first_lanes, named, provided
from anyshape.targets.cpu.kernels.tiles import Panel


@dataclass(frozen=True)
class Packed:
    """An operand that lies as whole panels, in one of the group's inputs."""

    operand: MatrixBatch
    panel: Panel
    input: int
    prelude = ""

    @staticmethod
    def of(b: MatrixBatch, panel: Panel) -> Packed | None:
        batch, n, k = Symbol("batch'", extent=b.batch), Symbol("n'", extent=b.rows), Symbol("k'", extent=b.columns)
        if not (start := b.offset(batch, 0, 0)) or not (found := b.offset(batch, n, k)):
            return None
        stored, width, pairing = b.group.body.parameters[found[0]].shape, panel.width, panel.pairing
        if not stored.is_dense or stored.dims[1:] != panel.packed_dims(b.rows, b.columns):
            return None
        agrees = found[1] - start[1] == stored.address((0, n // width, k // pairing, n % width, k % pairing))
        return Packed(b, panel, found[0]) if agrees else None

    def _at(self, lower: Lowering, offset: Dim) -> Dim:
        return lower.emit.define("b", lower.emit.address(lower.group.inputs[self.input], offset))

    def address(self, lower: Lowering, batch: Dim, number: Dim, k: Dim) -> Dim:
        """Where a row of a panel lies."""
        found, depth = self.operand.offset(batch, 0, 0), self.panel.rows(self.operand.columns) * self.panel.pairing
        assert found
        return self._at(lower, found[1] + (number * depth + k) * self.panel.width)

    def fetch(self, lower: Lowering, address: Dim, depth: Dim, pace: Dim, call: Dim) -> tuple[Dim, Dim]:
        """The micro-kernel's arguments for one call's part in fetching the panel at an address.

        They stay within the operand: a prefetch from a page that is not there walks the page tables every time.
        """
        size = named(lower.emit, "size", pace * self.panel.lines * self.panel.rows(depth))
        end = self._at(lower, lower.group.body.parameters[self.input].shape.elements)
        return sym.minimum(address + call * size, end - size), pace


def copy_row(
    lower: Lowering, x: MatrixBatch, batch: Dim, row: Dim, first: Dim, count: Dim, to: Pointer, at: Dim, lanes: int
) -> None:
    """Copy `count` columns from `first` on. Zeros may be written up to a vector beyond them."""

    def visit(column: Dim, mask: Mask) -> None:
        lower.emit.store(to, at + column, x.load(lower, batch, row, first + column, mask))

    Sweep(count, lanes, 2 if sym.divides(2 * lanes, count) else 1).each(lower.emit, visit)


@dataclass(frozen=True)
class Runs:
    """A row of A as `count` runs of `length` columns that are neighbours in memory, and so are copied together.

    In a convolution a run is a tap's `channels`, or a whole row of taps where those are few, as in an image.
    """

    a: MatrixBatch
    lanes: int
    count: Dim
    length: Dim
    channels: Dim | None = None

    @staticmethod
    def of(problem: Matmul, panel: Panel, step: int, longest: int) -> Runs:
        """A run that may end within a step along K or joins taps is never cut, so it must not exceed `longest`."""
        conv, (x, w) = problem.group.anchor.op, problem.group.anchor.inputs
        channels, lanes = w.dims[-1], panel.a_lanes
        if not isinstance(conv, ops.Conv) or not (sym.divides(step, channels) or sym.upper(channels) <= longest):
            return Runs(problem.a, lanes, 1, problem.a.columns)
        adjoin = isinstance(x.op, ops.Parameter) and x.shape.strides[-2:] == (channels, int(channels != 1))
        few = sym.upper(channels) < 2 * lanes and sym.upper(sym.product(w.dims[-2:])) <= longest
        cut = -2 if adjoin and few and conv.groups == 1 and conv.dilations[-1:] == (1,) else -1
        return Runs(problem.a, lanes, sym.product(w.dims[1:cut]), sym.product(w.dims[cut:]), channels)

    def _from(self, k: Dim) -> MatrixBatch:
        """The operand whose columns go on along the channels from column `k`."""

        def place(batch: Dim, row: Dim, column: Dim) -> Index:
            *outer, channel = self.a.place(batch, row, k)
            return (*outer, channel + column)

        return replace(self.a, place=place)

    def copy(self, lower: Lowering, batch: Dim, m: Dim, run: Dim, first: Dim, count: Dim, to: Pointer, at: Dim) -> None:
        emit, k, channels = lower.emit, run * self.length, self.channels
        if channels is None or channels == self.length:
            copy_row(lower, self.a if channels is None else self._from(k), batch, m, first, count, to, at, self.lanes)
            return
        found = self.a.offset(batch, m, k)
        assert found
        source, start = lower.group.inputs[found[0]], found[1]
        with emit.when(inside := emit.both(*(self.a.present(lower, batch, m, k + end) for end in (0, count - 1)))):
            Sweep(count, self.lanes).each(
                emit, lambda i, mask: emit.store(to, at + i, emit.load(source, start + i, mask))
            )
        if inside:
            with emit.otherwise(), emit.loop(count // channels, hint="tap") as tap:
                copy_row(
                    lower, self._from(k + tap * channels), batch, m, 0, channels, to, at + tap * channels, self.lanes
                )


@dataclass(frozen=True)
class PanelCopier:
    """Makes panels of an operand whose rows are the panels' columns, with zeros past its last row."""

    operand: MatrixBatch
    panel: Panel

    @staticmethod
    def of_transposed(x: MatrixBatch, panel: Panel) -> PanelCopier:
        return PanelCopier(replace(x, rows=x.columns, columns=x.rows, place=lambda b, i, j: x.place(b, j, i)), panel)

    @cached_property
    def transposes(self) -> bool:
        """Whether to read along K and transpose square blocks in registers, because that is how the operand lies."""
        x = self.operand
        batch, n, k = Symbol("batch'", extent=x.batch), Symbol("n'", extent=x.rows), Symbol("k'", extent=x.columns)
        line = sym.linear_in(found[1], k) if (found := x.offset(batch, n, k)) else None
        return self.panel.cell == self.panel.total and line is not None and line[0] == 1

    @property
    def prelude(self) -> str:
        return intrinsics.transpose(self.panel.lanes, self.panel.total) if self.transposes else ""

    def copy(self, lower: Lowering, batch: Dim, number: Dim, first: Dim, depth: Dim, to: Pointer, at: Dim = 0) -> None:
        """Make `depth` rows of a panel, from `first` on. Rows may be written up to a multiple of the lanes."""
        (self._turned if self.transposes else self._straight)(lower, batch, number, first, depth, to, at)

    def _turned(self, lower: Lowering, batch: Dim, number: Dim, first: Dim, depth: Dim, to: Pointer, at: Dim) -> None:
        emit, x, width, lanes = lower.emit, self.operand, self.panel.width, self.panel.lanes
        block = emit.allocate("block", self.panel.total, lanes * lanes)
        with emit.loop(self.panel.vectors) as v:

            def transpose(k: Dim, mask: Mask) -> None:
                for i in range(lanes):
                    n = number * width + v * lanes + i
                    inside = None if sym.divides(width, x.rows) else emit.below(n, x.rows)
                    emit.store(
                        block, i * lanes + lane(lanes), x.load(lower, batch, n, first + k, emit.both(mask, inside))
                    )
                emit.do("transpose", block, emit.address(to, at + (k - lane(lanes)) * width + v * lanes), width)

            Sweep(depth, lanes).each(emit, transpose)

    def _straight(self, lower: Lowering, batch: Dim, number: Dim, first: Dim, depth: Dim, to: Pointer, at: Dim) -> None:
        emit, x, panel, lanes = lower.emit, self.operand, self.panel, self.panel.lanes
        starts, bits = [number * panel.width + v * lanes for v in range(panel.vectors)], 8 * panel.source.size

        def rows(masks: list[Mask]) -> None:
            with emit.loop(sym.ceildiv(depth, panel.pairing), hint="k") as k:
                for start, mask in zip(starts, masks):
                    value = x.load(lower, batch, start + lane(lanes), first + k * panel.pairing, mask)
                    for i in range(panel.pairing if panel.pairing > 1 else 0):
                        live = emit.both(mask, emit.below(k * panel.pairing + i, depth)) if i else mask
                        element = x.load(lower, batch, start + lane(lanes), first + k * panel.pairing + i, live)
                        part = emit("shl", emit.cast(emit.bitcast(element, DType[f"u{bits}"]), panel.cell), bits * i)
                        value = emit("or", value, part) if i else part
                    emit.store(to, at + k * panel.width + start - starts[0] + lane(lanes), value)

        whole = number + 1 if sym.divides(panel.width, x.rows) else x.rows // panel.width
        for _ in provided(emit, number, whole):
            rows([None] * panel.vectors)
        for _ in provided(emit, whole, number + 1):
            rows([first_lanes(emit, lanes, x.rows - start) for start in starts])
        if panel.tiled:
            with emit.loop(panel.rows(depth), sym.ceildiv(depth, panel.pairing), hint="k") as k:
                emit.store(to, at + k * panel.width + lane(panel.width), 0)
