"""The hooks of the two products into which a norm is folded. See passes/fold_norms.py."""

from __future__ import annotations

from anyshape import ops
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction
from anyshape.compiler.symbolic import Symbol
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.ir import Value
from anyshape.targets.codegen.problems import Matmul
from anyshape.targets.gpu.codegen.hooks import Hook
from anyshape.targets.gpu.codegen.source import Source

SUMMING, NORMED = "summing+dot", "normed+dot"
MOST_ROWS = 512  # with more, the longer epilogues cost more than the norm does by itself
RUN, _QUAD = 32, 4  # the columns that have one sum, and the threads that hold them


def _reductions(group: Group) -> list[Instruction]:
    return [ins for ins in group.body.instructions if isinstance(ins.op, ops.Reduce)]


def prepare(emit: Hook) -> None:
    """Have an epilogue share its sums within a quad of threads, or find those of its row in `row_sums`."""
    if (group := emit.lower.group).kind == NORMED:
        emit.lower.given |= {x: emit.call("row_sum", DType.f32, at) for at, x in enumerate(_reductions(group))}
    emit.lower.across_threads = lambda x: emit.call("quad_sum", DType.f32, x)


def add_hooks(source: Source, problem: Matmul) -> None:
    """`part_of_sum(at, row, member)` is a thread's share of a row's sum."""
    group, (_, m, _, k) = problem.group, problem.sizes
    sums = _reductions(group) if group.kind == NORMED else []
    source.define(ROW_SUMS=len(sums))
    if _reductions(group):
        source.member(f"static DEVICE float quad_sum(float x) {{ return team_reduce<Add, {_QUAD}, 1, WAVE>(x); }}")
    if not sums:
        return
    source.member(f"Vec<float, {len(sums)}> row_sums;")
    source.member("DEVICE float row_sum(int at) const { return row_sums[at]; }")
    emit, member, runs = Hook(source, (1, m, k), 8, in_range=True), Symbol("member'", 0, _QUAD - 1), k // RUN
    assert isinstance(runs, int)
    at, totals = Value(DType.i32, 1, "at"), []
    for ins in sums:
        own = (first + member for first in range(0, runs, _QUAD))
        parts = [emit.lower.value(ins.inputs[0], (run, emit.index[1]), emit.below(run, runs)) for run in own]
        while len(parts) > 1:
            parts = [*parts[2:], emit("add", *parts[:2])]
        totals.append(parts[0])
    emit.leave(part := emit("where", emit("eq", at, 0), totals[0], totals[-1]))
    source.hook(emit.function("part_of_sum", [at, emit.row, member], part))
