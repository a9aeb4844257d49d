"""The kernels of codegen/sequential.py on a GPU, with a thread or a whole block for each task."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.group import UNITS, Group
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.sequential import KERNELS, Member, Team
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.source import INT_MAX, Draft, Grid, Source

_THREADS = 256
_RESIDENT = 4  # blocks that a multiprocessor runs at once
_STEP = 100  # nanoseconds; a step mostly waits for memory


def variants(name: str, group: Group, card: Card) -> list[Draft]:
    return [
        _variant(f"{name}_thread", group, card, Team(1, 8)),
        _variant(f"{name}_block", group, card, Team(_THREADS, 8)),
    ]


def _variant(name: str, group: Group, card: Card, team: Team) -> Draft:
    tasks, emit, teams = KERNELS[group.kind](group, team), Emitter(), _THREADS // team.size
    thread = emit.define("thread", emit.call("thread_id", DType.i32), _THREADS)
    block = emit.define("block", emit.call("block_x", DType.i32), INT_MAX)
    number = emit.value(block * teams + thread // team.size)
    emit.do("wait_for_inputs")
    with emit.when(emit("lt", number, tasks.count)):
        member = Member(Lowering(emit, group), team.size, thread % team.size)
        tasks.write(member, emit.define("task", number, tasks.count))
    blocks = sym.ceildiv(tasks.count, teams)
    cost = sym.ceildiv(blocks, _RESIDENT * UNITS) * tasks.steps * _STEP
    return Source(name, group, card).draft(emit.body, Grid(blocks, _THREADS), cost=cost, workspace=tasks.workspace)
