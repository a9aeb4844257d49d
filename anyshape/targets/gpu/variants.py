"""Which kernels a group gets on a card."""

from __future__ import annotations

from anyshape.errors import ModelError
from anyshape.targets.base import Options
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.problems import Attention, Matmul
from anyshape.targets.gpu import loops, portable
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.source import Draft


def variants(name: str, group: Group, card: Card, options: Options) -> list[Draft]:
    """Each `or` leads from a faster family, which gives nothing for a problem that it cannot take, to a more general."""
    match group.kind:
        case "pointwise" | "reduce":
            return loops.variants(name, group, card)
        case "dot" | "conv":
            product = Matmul.of(group)
            return portable.gemv(name, product, card) + portable.gemm(name, product, card)
        case "attention":
            return portable.attention(name, Attention(group), card)
    raise ModelError(f"the GPU target has no kernel for {group.kind}")
