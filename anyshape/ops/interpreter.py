"""Running a module by its ops' NumPy meanings. It works on the IR before or after any pass."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Guard, Instruction, Module, Op, Result
from anyshape.compiler.symbolic import Expr, Symbol
from anyshape.errors import BrokenGuard, InputError
from anyshape.ops.sizes import Bind

Observer: TypeAlias = Callable[[Instruction, list[Array], list[Array]], None]
Inspector: TypeAlias = Callable[[Instruction, list[Array]], None]


@dataclass(frozen=True)
class Nested(Op):
    """An op that runs its submodules, and so needs the symbols' values. It adds those that it binds to `sizes`."""

    def run(self, operands: list[Array], sizes: dict[Symbol, int], inspect: Inspector | None = None) -> list[Array]:
        raise NotImplementedError


def evaluate_module(
    module: Module,
    inputs: Sequence[Array],
    sizes: dict[Symbol, int],
    observe: Observer | None = None,
    *,
    inspect: Inspector | None = None,
) -> list[Array]:
    """The module's outputs, which may be views of its inputs or constants.

    `sizes` gains the symbols that the module binds. `observe` sees each instruction with its operands and results.
    `inspect` sees the operands beforehand, within submodules too, and may replace them.
    """
    for ins in module.instructions:
        for symbol in ins.op.binds:  # a loop's body binds them anew each time round
            sizes.pop(symbol, None)
    values = {x: [array] for x, array in zip(module.parameters, inputs, strict=True)}
    waiting = _check(module.guards, sizes)
    with np.errstate(all="ignore"):
        for ins in module.instructions:
            operands = [values[x][0] for x in ins.inputs]
            if isinstance(ins.op, Result):
                values[ins] = [values[ins.inputs[0]][ins.op.position]]
            else:
                if inspect:
                    inspect(ins, operands)
                values[ins] = _evaluate(ins, operands, sizes, inspect)
            if ins.op.binds:
                waiting = _check(waiting, sizes)
            if observe:
                observe(ins, operands, values[ins])
            for x in ins.inputs:
                if module.users[x][-1] is ins and x not in module.returned:
                    values.pop(x, None)
    return [values[x][0] for x in module.outputs]


def _evaluate(
    ins: Instruction, operands: list[Array], sizes: dict[Symbol, int], inspect: Inspector | None
) -> list[Array]:
    op = ins.op
    try:
        if isinstance(op, Nested):
            return op.run(operands, sizes, inspect)
        if isinstance(op, Bind):
            sizes.update(zip(op.symbols, operands[0].tolist()))
        results = op.mapped(Expr, lambda x: sym.evaluate(x, sizes)).evaluate(*operands)
    except ValueError:  # how NumPy refuses a size that it cannot even count
        if isinstance(op, Nested) or sym.evaluate(ins.shape.bytes, sizes) <= sys.maxsize:
            raise
        raise InputError(f"a tensor {ins.shape} would be too large at these sizes") from None
    except InputError as error:
        if not ins.nodes or isinstance(op, Nested):
            raise
        raise InputError(f"node '{ins.nodes[0]}': {error}") from None
    return [np.asarray(x) for x in results] if isinstance(results, tuple) else [np.asarray(results)]


def _check(guards: Sequence[Guard], sizes: dict[Symbol, int]) -> list[Guard]:
    """Check the guards whose symbols have values, and return the rest."""
    waiting = []
    for guard in guards:
        if not guard.symbols <= sizes.keys():
            waiting.append(guard)
        elif sym.evaluate(guard.slack, sizes) < 0:
            raise BrokenGuard(guard.complaint(sizes), guard.reason)
    return waiting
