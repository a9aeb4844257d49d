"""The kernels of codegen/sequential.py on a GPU, with a thread or a whole block for each task."""

from __future__ import annotations

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.group import UNITS, Group
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.sequential import KERNELS, Member, Team
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.codegen.source import INT_MAX, Draft, Grid, Source
from anyshape.targets.gpu.kernels.scan import scan, scatter

_THREADS = 256
_RESIDENT = 4  # blocks that a multiprocessor runs at once
_STEP = 400  # nanoseconds; a step mostly waits for memory
_OWN = {"cumulative": scan.cumulative, "top_k": scan.top_k, "scatter": scatter.variants}


def variants(name: str, group: Group, card: Card) -> list[Draft]:
    """A block takes a task only where the op has no kernel of the GPU's own, or that may not apply."""
    own = _OWN[group.kind](name, group, card) if group.kind in _OWN else []
    whole = bool(own) and not (isinstance(op := group.anchor.op, ops.TopK) and sym.upper(op.count) > scan.MOST_BEST)
    teams = {"thread": Team(1, 8)} | ({} if whole else {"block": Team(_THREADS, 8)})
    return own + [_variant(f"{name}_{word}", group, card, team) for word, team in teams.items()]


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
