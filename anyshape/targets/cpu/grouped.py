"""Convolution in groups too narrow to fill a panel. A vector runs along the output channels of several groups."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Instruction
from anyshape.compiler.symbolic import Dim
from anyshape.targets.codegen.emitter import Emitter, Mask
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.problems import Matmul
from anyshape.targets.cpu.schedule import Phase, Schedule
from anyshape.targets.cpu.vectors import Registers, Sweep, named, share

_TASK = 1 << 15  # products
_MOST_UNROLLED = 4  # input channels of a group


def has_narrow_groups(conv: Instruction, registers: Registers) -> bool:
    """Whether there are several groups, and a vector holds the outputs of a whole number of them."""
    assert isinstance(conv.op, ops.Conv)
    return conv.op.groups > 1 and sym.divides(conv.dims[-1] // conv.op.groups, min(registers.lanes(conv.dtype), 8))


def _each(emit: Emitter, count: Dim) -> Iterator[Dim]:
    if isinstance(count, int) and count <= _MOST_UNROLLED:
        yield from range(count)
    else:
        with emit.loop(count, hint="channel") as index:
            yield index


def narrow_groups(group: Group, registers: Registers) -> list[Schedule]:
    problem, dtype = Matmul.of(group), group.anchor.dtype
    _, pixels, outputs, depth = problem.sizes
    (channels, *window, inputs), lanes = group.anchor.inputs[1].dims, registers.lanes(dtype)
    sweep = Sweep(channels, lanes, next((n for n in (8, 4, 2) if sym.divides(n * lanes, channels)), 1))
    unpadded = replace(problem.a, padding=None)
    size = sym.maximum(_TASK // sym.maximum(channels * depth, 1), 1)

    def write(lower: Lowering, task: Dim) -> None:
        emit = lower.emit

        def visit(columns: list[Dim], mask: Mask) -> None:
            totals = {(x // outputs, x % outputs): emit.variable(emit.value(0, dtype), lanes) for x in columns}
            with (
                emit.loop(sym.product(window), hint="tap") as tap,
                emit.when(problem.a.present(lower, 0, m, tap * inputs)),
            ):
                for k in (tap * inputs + channel for channel in _each(emit, inputs)):
                    for (g, n), total in totals.items():
                        a, b = unpadded.load(lower, g, m, k, mask), problem.b.load(lower, g, n, k, mask)
                        emit.assign(total, emit("fma", emit.cast(a, dtype), emit.cast(b, dtype), emit.read(total)))
            for (g, n), total in totals.items():
                problem.finish(lower, g, m, n, emit.read(total), mask)

        with share(emit, pixels, named(emit, "size", size), task, "pixel") as m:
            sweep.run(emit, visit)

    return [Schedule([Phase(sym.ceildiv(pixels, size), pixels * channels * (depth + 4) // 16, write)])]
