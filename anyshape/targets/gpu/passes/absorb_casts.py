"""A scan or a scatter takes in the casts that `precision` has put around it, each of which would be a launch."""

from __future__ import annotations

from anyshape.compiler.ir import Instruction, Module
from anyshape.ops import Cast, Cumulative, Fused, Scatter
from anyshape.ops.views import view_chain
from anyshape.passes.shared.outline import Cluster, outline


def _only_casts(ins: Instruction) -> bool:
    if not isinstance(ins.op, Fused) or len(ins.shapes) > 1:
        return False
    return all(isinstance(x.op, Cast) for x in ins.op.body.instructions)


def absorb_casts(module: Module) -> Module:
    def is_private(x: Instruction) -> bool:
        return module.uses(x) == 1 and x not in taken

    clusters, taken = [], set[Instruction]()
    for ins in module.instructions:
        if isinstance(ins.op, Cumulative | Scatter):
            chains = map(view_chain, ins.inputs)
            casts = [base for base, views in chains if _only_casts(base) and all(map(is_private, (base, *views)))]
            casts += [
                user for user in module.users[ins] if is_private(ins) and _only_casts(user) and user.inputs == (ins,)
            ]
            if casts:
                clusters.append(Cluster([ins, *dict.fromkeys(casts)], ins.op.mnemonic))
                taken.update(casts)
    return outline(module, clusters) if clusters else module
