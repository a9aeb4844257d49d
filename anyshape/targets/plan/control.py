"""Branches and loops in a host plan.

Their results stay in blocks of the arena that nothing else uses, so they keep until the op runs again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Guard, Instruction, Module
from anyshape.compiler.shape import Shape
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.ops.control import If, Loop, dims_of
from anyshape.targets.codegen.ir import Value
from anyshape.targets.plan import abi
from anyshape.targets.plan.function import PlanFunction

_ALIGNMENT = 16  # the most that any target's kernels count on


class Writer(Protocol):
    def new_blocks(self, count: int = 1) -> int:
        """The first of some adjacent blocks of the arena."""

    def check(self, emit: PlanFunction, guards: Sequence[Guard], known: set[Symbol]) -> list[Guard]: ...

    def submodule(
        self,
        emit: PlanFunction,
        module: Module,
        operands: Sequence[Value],
        known: set[Symbol],
        place: Callable[[int, Shape], Value],
    ) -> list[Value]:
        """Run a module, and return its outputs' addresses. One with no slot goes to the `place` for its position."""


def branch(writer: Writer, emit: PlanFunction, op: If, operands: Sequence[Value], known: set[Symbol]) -> list[Value]:
    results, first = [emit.variable(emit.value(0), hint="result") for _ in op.dims], writer.new_blocks(len(op.dims))

    def place(position: int, shape: Shape) -> Value:
        return emit.reserve(first + position, shape.bytes)

    def run(module: Module) -> None:
        for result, address in zip(results, writer.submodule(emit, module, operands, known, place)):
            emit.assign(result, address)
        emit.save(op.settings(op.dims, dims_of(module.outputs)))

    with emit.when(emit("eq", op.condition, 0)):
        run(op.otherwise)
    with emit.otherwise():
        run(op.then)
    emit.recall(op.symbols)
    return list(map(emit.read, results))


@dataclass
class _Stack:
    """A stacked result. It lies in one of two blocks, and moves to the other when it outgrows that."""

    emit: PlanFunction
    first: int

    def __post_init__(self) -> None:
        self._side = self.emit.variable(self.emit.value(0), hint="side")

    def _block(self, flip: int = 0) -> Dim:
        return self.first + (self.emit.define("side", self.emit.read(self._side)) + flip) % 2

    def address(self) -> Value:
        return self.emit.reserve(self._block(), 0)

    def top(self, layer: Shape, height: Dim, expected: Dim) -> Value:
        """The address of the next layer, for which it makes room."""
        emit = self.emit
        with emit.when(emit("lt", emit.capacity(self._block()), (height + 1) * layer.bytes)):
            emit.check_sizes([((expected, *layer.dims), layer.dtype.size)])
            larger = emit.reserve(self._block(1), expected * layer.bytes)
            emit.host(abi.COPY, larger, self.address(), height * layer.bytes)
            emit.assign(self._side, emit("sub", 1, emit.read(self._side)))
        return emit("add", self.address(), height * layer.bytes)


def _move(emit: PlanFunction, to: Value, source: Value, shape: Shape) -> None:
    with emit.when(emit("not", emit("eq", to, source))):
        emit.host(abi.COPY, to, source, shape.bytes)


def _why_copied(op: Loop, layer: Instruction) -> str:
    """Why a layer cannot be written straight to its stack, or nothing if it can."""
    if op.proceed != 1:
        return "it may stop early"
    if sym.symbols(*layer.dims) & {*op.binds, *(symbol for ins in op.body.instructions for symbol in ins.op.binds)}:
        return "the size of a stacked output is settled within the loop"
    if not sym.divides(_ALIGNMENT, layer.shape.bytes):
        return f"a round's stacked output, {layer.shape}, is not always whole {_ALIGNMENT} bytes"
    return ""


def why_it_copies(op: Loop) -> str:
    """Why a loop's rounds copy a stacked output, or nothing if they do not."""
    return next(filter(None, (_why_copied(op, layer) for layer in op.layers)), "")


def loop(
    writer: Writer, emit: PlanFunction, ins: Instruction, operands: Sequence[Value], known: set[Symbol]
) -> list[Value]:
    """Each output of the body has two blocks, which the rounds take in turn, so a round never writes what it reads.

    A layer of a counted loop is written straight to its stack instead, if it would be aligned there. A state may stay
    there too: that stack moves at most once, and leaves its old block as it was.
    """
    op = ins.op
    assert isinstance(op, Loop)
    first, guards = writer.new_blocks(2 * len(op.body.outputs)), op.layer_guards
    states = [emit.variable(address, hint="state") for address in operands[: op.carried]]
    stacks = [_Stack(emit, writer.new_blocks(2)) for _ in op.stacked]
    rounds, varying = (
        emit.variable(emit.value(0), hint="rounds"),
        op.settings(op.state_dims, dims_of(ins.inputs[: op.carried])),
    )

    expected = op.limit if op.proceed == 1 else 2 * op.counter + 2
    direct = {position: stack for stack, x, position in zip(stacks, op.layers, op.stacked) if not _why_copied(op, x)}

    def block(position: int, shape: Shape) -> Value:
        return emit.reserve(first + 2 * position + op.counter % 2, shape.bytes)

    def place(position: int, shape: Shape) -> Value:
        return direct[position].top(shape, op.counter, expected) if position in direct else block(position, shape)

    def keep(position: int, own: Value, address: Value, shape: Shape) -> None:
        """Make a tensor the state, copying it unless it lies in the state's own place."""
        _move(emit, own, address, shape)
        emit.assign(states[position], own)

    emit.save({**varying, **dict.fromkeys(guards, 0)})
    polled = emit.variable(emit.seconds(), hint="polled")
    with emit.forever():
        emit.break_if(emit("le", op.limit, number := emit.read(rounds)))
        with emit.when(emit("not", emit("eq", now := emit.seconds(), emit.read(polled)))):
            emit.assign(polled, now)
            emit.python(abi.POLL)
        emit.bind(op.counter, number)
        emit.recall(varying)
        given = [*map(emit.read, states), *operands[op.carried :]]
        outputs = writer.submodule(emit, op.body, given, known | {op.counter, *varying}, place)
        for symbol, guard in guards.items():
            emit.bind(symbol, emit("where", emit("eq", number, 0), guard.left, emit.saved(symbol)))
            writer.check(emit, [guard], set(guard.symbols))
        for stack, layer, position in zip(stacks, op.layers, op.stacked):
            _move(emit, stack.top(layer.shape, op.counter, expected), outputs[position], layer.shape)
        for position, x in enumerate(op.body.outputs[: op.carried]):
            keep(position, place(position, x.shape), outputs[position], x.shape)
        emit.save(op.settings(op.state_dims, dims_of(op.body.outputs[: op.carried])))
        emit.assign(rounds, op.counter + 1)
        emit.break_if(emit("eq", op.proceed, 0))
    emit.bind(op.counter, emit.read(rounds))
    with emit.when(emit("eq", op.counter, 0)):  # the operands' slots will be used again
        for position, x in enumerate(ins.inputs[: op.carried]):
            keep(position, block(position, x.shape), operands[position], x.shape)
    emit.recall([*varying, *guards])
    for symbol, size in op.settings(op.dims, op.final_dims(op.counter)).items():
        emit.bind(symbol, emit.value(size))
    return [*map(emit.read, states), *(stack.address() for stack in stacks)]
