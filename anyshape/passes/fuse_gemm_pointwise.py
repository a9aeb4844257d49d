"""A dot, conv or attention takes in the pointwise ops after it, through reshapes and transposes, as its epilogue."""

from __future__ import annotations

from anyshape.compiler.ir import Instruction, Module
from anyshape.passes.shared.epilogues import epilogue
from anyshape.passes.shared.outline import CONTRACTIONS, Cluster, outline


def fuse_gemm_pointwise(module: Module) -> Module:
    """The later of two anchors gets the ops that need both, so that neither waits for the other."""
    position = {ins: number for number, ins in enumerate(module.instructions)}
    taken: set[Instruction] = set()
    clusters = []
    for ins in reversed(module.instructions):
        if isinstance(ins.op, CONTRACTIONS):
            clusters.append(Cluster(epilogue(module, [ins], position, taken), ins.op.mnemonic))
            taken.update(clusters[-1].members)
    return outline(module, clusters)
