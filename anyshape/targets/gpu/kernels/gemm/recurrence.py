"""A recurrent loop as one persistent kernel. See recurrence.hpp."""

from __future__ import annotations

from dataclasses import dataclass

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction
from anyshape.compiler.symbolic import Symbol
from anyshape.targets.base import Kernel
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.recurrence import Recurrence, RoundLowering
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.codegen import hooks
from anyshape.targets.gpu.codegen.hoisting import fetch_hook
from anyshape.targets.gpu.codegen.printer import type_name
from anyshape.targets.gpu.codegen.source import INT_MAX, Grid, Source
from anyshape.targets.gpu.kernels.families import Request, Tier, family

_BLOCKS = _ROWS = 8  # of a cluster
_REGISTERS = 1 << 16  # of a multiprocessor
_OTHER_REGISTERS = 64  # of a thread, beside its weights


@dataclass(frozen=True)
class _Share:
    """A block's part of the layer."""

    units: int
    warps: int

    @staticmethod
    def of(layer: Recurrence) -> _Share:
        units = 8 * -(-layer.units // (8 * _BLOCKS))
        return _Share(units, -(-layer.gates * units // 16))

    @property
    def steps(self) -> int:
        return _BLOCKS * self.units // 16

    @property
    def held(self) -> int:
        registers = min(_REGISTERS // (128 * -(-self.warps // 4)) // 8 * 8, 248)
        return min(self.steps, (registers - _OTHER_REGISTERS) // 4)

    @property
    def shared_bytes(self) -> int:
        exchange = 4 * _ROWS * (16 * self.steps + 8) + 4 * _ROWS * (16 * self.warps + 4) + 16
        return exchange + 512 * self.warps * (self.steps - self.held + 1)


def fits(layer: Recurrence, card: Card) -> bool:
    share = _Share.of(layer)
    return card.wgmma and share.held > 0 and share.shared_bytes <= card.shared


def _origin(output: Instruction) -> tuple[ops.Loop, int]:
    """The loop, and which of its results, that a group stores. The precision may have it stored in another type."""
    if isinstance(output.op, ops.Cast):
        (output,) = output.inputs
    source, position = (output.inputs[0], output.op.position) if isinstance(output.op, ops.Result) else (output, 0)
    assert isinstance(source.op, ops.Loop), f"nothing would store {output}"
    return source.op, position


class _Hooks:
    """Writes the hooks of one of a group's layers. Each is about one `row` of one `unit`."""

    def __init__(self, source: Source, layer: Recurrence, number: int) -> None:
        self.source, self.layer, self.loop, self.number = source, layer, layer.loop, number
        self.row = Symbol("row'", 0, INT_MAX, extent=layer.rows)
        self.unit = Symbol("unit'", 0, layer.units - 1)
        self.index, self.live = (self.row, self.unit), ir.Value(DType.bool, 1, "live")
        self.states, self.state = self.loop.body.parameters[: self.loop.carried], f"State{number}& state"
        self.fields = [self._field(x.dtype, f"state.x{at}") for at, x in enumerate(self.states)]
        fields = " ".join(f"{type_name(x)} x{at};" for at, x in enumerate(self.fields))
        source.member(f"struct State{number} {{ {fields} }};")
        made = map(_origin, source.group.body.outputs)
        self.results = {position: result for position, (x, result) in enumerate(made) if x is self.loop}

    def _field(self, dtype: DType, name: str) -> ir.Variable:
        self.source.printer.call_it(field := ir.Variable(dtype, 1), name)
        return field

    def _lowering(self) -> RoundLowering:
        return RoundLowering(Emitter(), self.source.group, self.layer, {})

    def add_weights(self) -> None:
        lower, layer = self._lowering(), self.layer
        emit, (gate, unit, vector) = lower.emit, (Symbol(f"{x}'", 0, 1 << 12) for x in ("gate", "unit", "vector"))
        k = 2 * vector + ir.lane(2)
        mask = emit.both(emit.below(gate, layer.gates), emit.below(unit, layer.units), emit.below(k, layer.units))
        weights = lower.value(layer.product.inputs[1], (k, gate * layer.units + unit), mask)
        weights = emit.cast(emit.masked(mask, weights, emit.value(0, weights.dtype)), layer.product.inputs[1].dtype)
        emit.leave(weights)
        self.source.hook(emit.function("load_weights", [gate, unit, vector], weights), f"const {self.state}")

    def add_begin(self) -> None:
        emit = (lower := self._lowering()).emit
        for field, x in zip(self.fields, self.states):
            emit.assign(field, emit.cast(lower.value(x, self.index), x.dtype))
        self.source.hook(emit.function("begin", list(self.index)), self.state)

    def add_operand(self) -> None:
        emit, x = (lower := self._lowering()).emit, self.layer.product.inputs[0]
        lower.given[self.states[self.layer.operand]] = emit.read(self.fields[self.layer.operand])
        emit.leave(operand := emit.cast(lower.value(x, self.index), x.dtype))
        self.source.hook(emit.function("operand", [], operand), f"const {self.state}")

    def add_advance(self) -> None:
        emit, layer, loop = Emitter(), self.layer, self.loop
        sums = {
            gate * layer.units + self.unit: emit.read(self._field(DType.f32, f"sums[{gate}]"))
            for gate in range(layer.gates)
        }
        lower = RoundLowering(emit, self.source.group, layer, sums)
        lower.given.update(zip(self.states, map(emit.read, self.fields)))
        values = [emit.cast(lower.value(x, self.index), x.dtype) for x in loop.body.outputs]
        for field, value in zip(self.fields, values):
            emit.assign(field, value)
        for position, result in self.results.items():
            if result >= loop.carried:
                layer_value = values[loop.stacked[result - loop.carried]]
                lower.store(position, (loop.counter, *self.index), layer_value, self.live)
        place, name = [*self.index, loop.counter], f"input{self.number}"
        body, _ = fetch_hook(self.source, emit.body, name, place, {self.live})
        more = ("const float (&sums)[GATES]", f"const Per{name.title()}& {name}", self.state)
        self.source.hook(ir.Function("advance", [*place, self.live], body), *more)
        self.source.member(f"RECURRENT_LAYER({self.number})")

    def add_end(self) -> None:
        emit = (lower := self._lowering()).emit
        for position, result in self.results.items():
            if result < self.loop.carried:
                lower.store(position, self.index, emit.read(self.fields[result]), self.live)
        self.source.hook(emit.function("end", [*self.index, self.live]), f"const {self.state}")


@family("loop", tier=Tier.ASYNCHRONOUS)
def recurrence(request: Request) -> list[Kernel]:
    """`persist_loops` makes such a group only of one or two layers of one form that `fits`."""
    layers = list(filter(None, map(Recurrence.of, request.group.body.instructions)))
    layer, loop = layers[0], layers[0].loop
    source, share = request.source("", "kernels/gemm/recurrence"), _Share.of(layer)
    source.define(T=layer.product.inputs[0].dtype, GATES=layer.gates, UNITS=share.units, WARPS=share.warps)
    source.define(HELD=share.held, SHARED_BYTES=share.shared_bytes)
    source.sizes(rows=layer.rows, width=layer.units, rounds=sym.maximum(loop.limit, 0))
    source.define(LAYERS=len(layers))
    for own in (_Hooks(source, x, number) for number, x in enumerate(layers)):
        for add in (own.add_weights, own.add_begin, own.add_operand, own.add_advance, own.add_end):
            add()
    blocks = _BLOCKS * sym.ceildiv(layer.rows, _ROWS)
    grid = Grid(blocks, 32 * share.warps, len(layers), share.shared_bytes, _BLOCKS, resident=1)
    return [source.draft("recurrence", grid, valid=hooks.fit(layer.rows, loop.limit))]
