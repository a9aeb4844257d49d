"""Scans and scatters of codegen/sequential.py, with a thread for each task: for short rows, or few updates."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.sequential import KERNELS, Portion
from anyshape.targets.gpu.codegen.source import INT_MAX, Grid
from anyshape.targets.gpu.kernels.families import Declined, Request, Tier, family

_THREADS = 256
_RESIDENT = 4  # blocks that a multiprocessor runs at once
_STEP = 400  # nanoseconds; a step mostly waits for memory


@family("cumulative", "scatter", tier=Tier.SPECIAL)
def task_per_thread(request: Request) -> list[Kernel]:
    group = request.group
    if group.kind == "scatter" and group.body.outputs != (group.anchor,):
        raise Declined("needs a result in the scatter's own type, since it updates that in place")
    tasks, emit = KERNELS[group.kind](group, Portion(8)), Emitter()
    thread = emit.define("thread", emit.call("thread_id", DType.i32), _THREADS)
    block = emit.define("block", emit.call("block_x", DType.i32), INT_MAX)
    number = emit.value(block * _THREADS + thread)
    emit.do("wait_for_inputs")
    with emit.when(emit("lt", number, tasks.count)):
        tasks.write(Lowering(emit, group), emit.define("task", number, tasks.count))
    blocks = sym.ceildiv(tasks.count, _THREADS)
    cost = sym.ceildiv(blocks, _RESIDENT * UNITS) * tasks.steps * _STEP
    return [request.source("thread").draft(emit.body, Grid(blocks, _THREADS), cost=cost)]
