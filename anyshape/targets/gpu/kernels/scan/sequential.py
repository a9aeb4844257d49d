"""The kernels of codegen/sequential.py on a GPU, with a thread or a whole block for each task."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.sequential import KERNELS, Member, Team
from anyshape.targets.gpu.codegen.source import INT_MAX, Grid
from anyshape.targets.gpu.kernels.families import Request, Tier, family

_THREADS = 256
_RESIDENT = 4  # blocks that a multiprocessor runs at once
_STEP = 400  # nanoseconds; a step mostly waits for memory


@family(*KERNELS, tier=Tier.SPECIAL)
def task_per_thread(request: Request) -> list[Kernel]:
    return [_variant(request, "thread", Team(1, 8))]


@family(*KERNELS, tier=Tier.PORTABLE, slow="a serial kernel")
def task_per_block(request: Request) -> list[Kernel]:
    return [_variant(request, "block", Team(_THREADS, 8))]


def _variant(request: Request, suffix: str, team: Team) -> Kernel:
    group = request.group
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
    return request.source(suffix).draft(emit.body, Grid(blocks, _THREADS), cost=cost, workspace=tasks.workspace)
