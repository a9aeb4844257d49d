"""Hooks that copy 16 bytes of an operand to shared memory by cp.async, which passes through no register.

`void name(batch, row, down, vector, T* to)` takes any index, as a load hook does, and writes zeros where there is no
element. It reads `down` rows below `row`: copies that differ only by a constant there share their arithmetic.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.problems import MatrixBatch
from anyshape.targets.gpu.codegen import hooks
from anyshape.targets.gpu.codegen.source import INT_MAX, Source, all_nonnegative

_PIECES = (16, 8, 4)  # the bytes that cp.async can copy
_DEEPEST = 1 << 10  # the most that `down` may be


@dataclass(frozen=True)
class Copy:
    """The copy of an operand, in pieces of `lanes`. If `transposed`, its vectors run along the operand's rows."""

    operand: MatrixBatch
    transposed: bool
    lanes: int

    @staticmethod
    def of(operand: MatrixBatch, transposed: bool = False) -> Copy | None:
        """With the largest pieces that may be aligned. Those that depend on a run's sizes are, where `valid` holds."""
        copies = (Copy(operand, transposed, size // operand.dtype.size) for size in _PIECES)
        return next((x for x in copies if x.amounts is not None and sym.upper(x.valid) >= 0), None)

    @property
    def _parameters(self) -> list[Symbol]:
        batch, most = Symbol("batch'", 0, INT_MAX, extent=self.operand.batch), INT_MAX // self._vector_lanes - 1
        return [batch, Symbol("row'", 0, INT_MAX - _DEEPEST), Symbol("down'", 0, _DEEPEST), Symbol("vector'", 0, most)]

    @property
    def _vector_lanes(self) -> int:
        return _PIECES[0] // self.operand.dtype.size

    @property
    def _sizes(self) -> tuple[Dim, ...]:
        return (self.operand.rows, self.operand.columns)[:: -1 if self.transposed else 1]

    def _index(self, first: int) -> tuple[Dim, ...]:
        """Of the piece that starts at this element of a vector."""
        batch, row, down, vector = self._parameters
        column = vector * self._vector_lanes + first + ir.lane(self.lanes)
        return (0 if self.operand.batch == 1 else batch, *(row + down, column)[:: -1 if self.transposed else 1])

    def _start(self, first: int) -> tuple[ir.Pointer, Dim] | None:
        found, lane = self.operand.offset(*self._index(first)), ir.lane(self.lanes)
        line = found and (sym.linear_in(found[1], lane) if isinstance(lane, Symbol) else (1, found[1]))
        return (self.operand.group.inputs[found[0]], line[1]) if found and line and line[0] == 1 else None

    @cached_property
    def amounts(self) -> list[Dim] | None:
        """The sizes and strides that `lanes` must divide. None if a piece is scattered, or is padding only in part."""
        present = self.operand.present(Lowering(Emitter(), self.operand.group), *self._index(0))
        if not (start := self._start(0)) or (present and present.lanes > 1):
            return None
        strides: dict[object, Dim] = defaultdict(int)
        for monomial, factor in sym.terms(start[1]).items():
            indices = tuple(x for x in monomial if not sym.symbols(x).isdisjoint(self._parameters))
            strides[indices] += factor * sym.product(x for x in monomial if x not in indices)
        return [self._sizes[1], *strides.values()]

    @property
    def valid(self) -> Dim:
        return all_nonnegative(*(-(x % self.lanes) for x in self.amounts or ()))

    def add_to(self, source: Source, name: str) -> None:
        emit, dtype, (_, row, down, vector) = Emitter(), self.operand.dtype, self._parameters
        lower, (rows, columns) = Lowering(emit, source.group), self._sizes
        to = ir.Pointer(dtype, "to", writable=True, alignment=16)
        for first in range(0, self._vector_lanes, self.lanes):
            start, present = self._start(first), self.operand.present(lower, *self._index(first))
            assert start
            pairs = (down, rows - row), (vector * self._vector_lanes + first, columns)
            mask = emit.both(*(emit("lt", *(emit.value(x, DType.i32) for x in pair)) for pair in pairs), present)
            assert mask
            stride, common = sym.linear_in(start[1] - first, down) or (0, start[1] - first)
            emit.do(f"copy_piece<{self.lanes}>", to, first, start[0], common, stride * down + first, mask)
        source.hook(emit.function(name, [*self._parameters, to]))


def add_copy(source: Source, name: str, operand: MatrixBatch) -> None:
    """For any operand and at any size. One whose pieces are not always aligned goes through a load hook."""
    if (copy := Copy.of(operand)) and copy.valid == 0:
        return copy.add_to(source, name)
    hooks.add_load(source, f"{name}_load", operand, _PIECES[0] // operand.dtype.size)
    parameters = f"int batch, int row, int down, int vector, {operand.dtype}* to"
    source.member(f"DEVICE void {name}({parameters}) const {{ store(to, {name}_load(batch, row + down, vector)); }}")
