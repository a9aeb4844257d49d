"""What a graph's indexing says about its valid inputs, beyond what its guards say."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate
from typing import TypeAlias

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Guard, Instruction, Module
from anyshape.compiler.symbolic import Dim, Symbol

Range: TypeAlias = "tuple[Dim, Dim]"  # closed
Interval: TypeAlias = "tuple[int, int]"

_SIZE_SETTING = (1, 4)  # for a value that becomes a size
_POSITIVE = (1, 1 << 62)


def _indexings(ins: Instruction) -> list[tuple[Instruction, Dim]]:
    """An instruction's index tensors, each with the extent that it must stay below."""
    if isinstance(ins.op, ops.Gather | ops.Scatter):
        return list(zip(ins.inputs[1 + isinstance(ins.op, ops.Scatter) :], ins.inputs[0].dims[ins.op.axis :]))
    return []


def _whole_part(ins: Instruction) -> Instruction | None:
    """The operand of a concat that a slice takes back out, as GatherND does with each of its stacked indices."""
    match ins:
        case Instruction(ops.Slice(starts, steps), [Instruction(ops.Concat(axis), parts)]) if set(steps) == {1}:
            offsets = accumulate((x.dims[axis] for x in parts), initial=0)
            return next((x for x, at in zip(parts, offsets) if (at, x.dims) == (starts[axis], ins.dims)), None)
    return None


def known_ranges(module: Module) -> dict[Instruction, Range]:
    """The ranges of the integer tensors that are made of sizes, counters and constants."""
    ranges: dict[Instruction, Range] = {}
    for ins in module.instructions:
        if (part := _whole_part(ins)) and part in ranges:
            ranges[ins] = ranges[part]
        known = [ranges[x] for x in ins.inputs if x in ranges]
        if not ins.dtype.is_integer or len(known) < len(ins.inputs):
            continue
        match ins.op, known:
            case ops.Constant(value), _ if 0 < value.size <= 1 << 16:
                ranges[ins] = int(value.min()), int(value.max())
            case ops.Sizes(values), _ if len(set(values)) == 1:
                ranges[ins] = values[0], values[0]
            case ops.Iota(count), _:
                ranges[ins] = 0, count - 1
            case ops.Reshape() | ops.Transpose() | ops.Broadcast() | ops.Cast(), [same]:
                ranges[ins] = same
            case ops.Pointwise("add"), [(a, b), (c, d)]:
                ranges[ins] = a + c, b + d
            case ops.Pointwise("mul"), [(a, b), (c, d)] if min(sym.lower(a), sym.lower(c)) >= 0:
                ranges[ins] = a * c, b * d
    return ranges


def implied_guards(module: Module) -> list[Guard]:
    """Relations between sizes that keep computed indices in range, such as a mask being as long as `past + seq`."""
    ranges = known_ranges(module)
    pairs = (pair for ins in module.instructions for pair in _indexings(ins))
    guards = {Guard(ranges[index][1] + 1, "<=", extent): None for index, extent in pairs if index in ranges}
    for ins in module.instructions:  # a cache of a fixed size is not meant to grow
        if isinstance(ins.op, ops.WriteCache) and isinstance(length := ins.inputs[0].dims[ins.op.axis], int):
            guards[Guard(ins.op.size, "<=", length)] = None
    return [guard for guard in guards if not sym.provably_nonnegative(guard.slack)]


def input_ranges(module: Module, sizes: Mapping[Symbol, int]) -> dict[Instruction, Interval]:
    """Values that are safe for each input that reaches an index, a size, a divisor or a logarithm.

    The demands flow backwards through the ops that move elements or shift them. It is a guess, which the reference
    checks.
    """
    known, wanted = known_ranges(module), dict[Instruction, Interval]()

    def demand(x: Instruction, lo: Dim, hi: Dim) -> None:
        if sym.symbols(lo, hi) <= sizes.keys():
            new = sym.evaluate(lo, sizes), sym.evaluate(hi, sizes)
            old = wanted.get(x, new)
            both = max(old[0], new[0]), min(old[1], new[1])
            wanted[x] = both if both[0] <= both[1] else old

    for ins in reversed(module.instructions):
        for index, extent in _indexings(ins):
            demand(index, 0, extent - 1)
        match ins.op:
            case ops.WriteCache(axis, size, "linear" | "last"):
                demand(ins.inputs[2], 0, size - ins.inputs[1].dims[axis])
            case ops.Bind():
                demand(ins.inputs[0], *_SIZE_SETTING)
            case ops.Pointwise("div" | "rem") if ins.dtype.is_integer:
                demand(ins.inputs[1], *_POSITIVE)
            case ops.Pointwise("log" | "sqrt"):
                demand(ins.inputs[0], *_POSITIVE)
        if ins not in wanted:
            continue
        lo, hi = wanted[ins]
        match ins.op:
            case ops.View() | ops.Cast() | ops.Concat() | ops.Pad() | ops.Pointwise("min" | "max"):
                for x in ins.inputs:
                    demand(x, lo, hi)
            case ops.Gather():
                demand(ins.inputs[0], lo, hi)
            case ops.Pointwise("where"):  # a computed branch is usually the correction of a negative index
                for x in ins.inputs[1:]:
                    if not isinstance(x.op, ops.Pointwise):
                        demand(x, lo, hi)
            case ops.Pointwise("add"):
                for x, other in (ins.inputs, ins.inputs[::-1]):
                    if other in known:
                        demand(x, sym.maximum(lo - known[other][0], min(lo, 0)), hi - known[other][1])
    return {x: wanted[x] for x in module.parameters if x in wanted}
