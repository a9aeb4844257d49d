"""Give each kernel result a slot of the arena. Results that are never alive together share one.

A slot is as large as its largest tenant, which only the run's sizes decide. A read-back brings new sizes, so it
starts a new stage, with slots of its own.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from dataclasses import replace

from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.ir import Instruction, Module, Result
from anyshape.compiler.rewrite import transform
from anyshape.compiler.shape import Shape
from anyshape.ops.region import Buffer, Tenant, buffers, updated_operand

_TYPICAL_SIZE = 96  # of every symbol, when comparing sizes; a wrong guess wastes memory, and nothing worse


def _typical_bytes(shape: Shape) -> int:
    sizes = {s: int(min(max(_TYPICAL_SIZE, s.lo), s.hi)) for s in sym.symbols(shape.bytes)}
    return sym.evaluate(shape.bytes, sizes)


def plan_memory(module: Module) -> Module:
    home = buffers(module)
    last_reader = {home[x]: ins for ins in module.instructions if not isinstance(ins.op, Result) for x in ins.inputs}
    late = {symbol for ins in module.instructions for symbol in ins.op.binds}
    returned = {home[x] for x in module.outputs}
    callers = {home[x] for x in module.outputs if not late & (x.shape.symbols | home[x][0].shapes[home[x][1]].symbols)}
    sizes: list[int] = []
    free: list[tuple[int, int]] = []  # the size and number of each free slot, in order
    stage_start = 0
    releases: dict[Instruction, list[int]] = defaultdict(list)

    def take(buffer: Buffer) -> int:
        """The smallest free slot that is large enough, or else the largest, or else a new one."""
        size = _typical_bytes(buffer[0].shapes[buffer[1]])
        if free:
            _, slot = free.pop(min(bisect.bisect_left(free, (size, 0)), len(free) - 1))
        else:
            slot = len(sizes)
            sizes.append(0)
        sizes[slot] = max(sizes[slot], size)
        if buffer not in returned:
            releases[last_reader.get(buffer, buffer[0])].append(slot)
        return slot

    def place(ins: Instruction, inputs: list[Instruction], build: Builder) -> Instruction | None:
        nonlocal stage_start
        placed = None
        if isinstance(ins.op, Tenant):
            results = [(ins, at) for at in range(len(ins.shapes))]
            slots = tuple(None if x in callers or updated_operand(*x) else take(x) for x in results)
            placed = build.copy(ins, inputs, replace(ins.op, slots=slots))
        if ins.op.binds:
            stage_start = len(sizes)
            free.clear()
        for slot in releases.pop(ins, ()):
            if slot >= stage_start:
                bisect.insort(free, (sizes[slot], slot))
        return placed

    return transform(module, place)
