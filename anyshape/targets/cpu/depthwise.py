"""Depthwise convolution, which has nothing for a matrix tile to reuse. Vectors run along the channels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Instruction
from anyshape.compiler.symbolic import Dim
from anyshape.targets.codegen.emitter import Mask
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.problems import Matmul
from anyshape.targets.cpu.schedule import Phase, Schedule
from anyshape.targets.cpu.vectors import Registers, Sweep, named, share

_TASK = 1 << 15  # products
_MOST_UNROLLED = 9  # taps


def is_depthwise(conv: Instruction) -> bool:
    assert isinstance(conv.op, ops.Conv)
    outputs, *_, inputs = conv.inputs[1].dims
    return conv.op.groups > 1 and inputs == 1 and sym.upper(outputs) <= 2 * conv.op.groups


def depthwise(group: Group, registers: Registers) -> list[Schedule]:
    problem, dtype = Matmul.of(group), group.anchor.dtype
    channels, pixels, multiplier, taps = problem.sizes
    window, lanes = group.anchor.inputs[1].dims[1:-1], registers.lanes(dtype)
    sweep = Sweep(channels, lanes, next((n for n in (4, 2) if sym.divides(n * lanes, channels)), 1))
    unpadded = replace(problem.a, padding=None)
    size = sym.maximum(_TASK // sym.maximum(channels * taps, 1), 1)

    def each_tap(lower: Lowering) -> Iterator[Dim]:
        row = window[-1] if window else 1
        with lower.emit.loop(sym.product(window[:-1]), hint="tap") as outer:
            if isinstance(row, int) and row <= _MOST_UNROLLED:
                yield from (outer * row + inner for inner in range(row))
            else:
                with lower.emit.loop(row, hint="tap") as inner:
                    yield outer * row + inner

    def pixel(lower: Lowering, m: Dim, n: Dim) -> None:
        emit = lower.emit

        def visit(groups: list[Dim], mask: Mask) -> None:
            totals = [emit.variable(emit.value(0, dtype), lanes) for _ in groups]
            for k in each_tap(lower):
                with emit.when(problem.a.present(lower, 0, m, k)):
                    for g, total in zip(groups, totals):
                        a, b = unpadded.load(lower, g, m, k, mask), problem.b.load(lower, g, n, k, mask)
                        emit.assign(total, emit("fma", emit.cast(a, dtype), emit.cast(b, dtype), emit.read(total)))
            for g, total in zip(groups, totals):
                problem.finish(lower, g, m, n, emit.read(total), mask)

        sweep.run(emit, visit)

    def write(lower: Lowering, task: Dim) -> None:
        with (
            share(lower.emit, pixels, named(lower.emit, "size", size), task, "pixel") as m,
            lower.emit.loop(multiplier) as n,
        ):
            pixel(lower, m, n)

    return [Schedule([Phase(sym.ceildiv(pixels, size), pixels * channels * multiplier * (taps + 4) // 16, write)])]
