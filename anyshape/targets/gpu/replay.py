"""Notes on what keeps a GPU's runs from being replayed as a graph."""

from __future__ import annotations

from collections.abc import Iterator

from anyshape.compiler.ir import Instruction
from anyshape.ops import Bind, Loop
from anyshape.targets.base import Build
from anyshape.targets.plan.abi import host_instructions
from anyshape.targets.plan.control import why_it_copies


def _named(ins: Instruction) -> str:
    return f"node '{ins.nodes[-1]}'" if ins.nodes else f"a {ins.op.mnemonic}"


def replay_notes(build: Build) -> Iterator[str]:
    assert build.plan
    for ins in host_instructions(build.program.main):
        if isinstance(ins.op, Bind):
            yield f"a read-back: {_named(ins)} needs a size or a condition that depends on data"
        elif isinstance(ins.op, Loop) and (reason := why_it_copies(ins.op)):
            yield f"no graph replay: {_named(ins)} copies in each round, since {reason}"
    if build.plan.reads_back:
        yield "no graph replay: the host must wait for each read-back"
    elif build.plan.has_late:
        yield "no graph replay: the size of an output is known only after the run"
