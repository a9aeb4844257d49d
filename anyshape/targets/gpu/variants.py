"""Which kernels a group gets on a card."""

from __future__ import annotations

from anyshape.errors import ModelError
from anyshape.targets.base import Options
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.problems import Attention, Matmul
from anyshape.targets.codegen.sequential import KERNELS
from anyshape.targets.gpu import (
    gemv,
    lone_attention,
    loops,
    matrix_attention,
    matrix_gemm,
    portable,
    sequential,
    split_rows,
)
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.nvidia import attention as mma_attention
from anyshape.targets.gpu.nvidia import narrow, wgmma
from anyshape.targets.gpu.source import Draft


def variants(name: str, group: Group, card: Card, options: Options) -> list[Draft]:
    """A family gives nothing for a problem that it cannot take, and each `or` leads on to a more general one."""
    match group.kind:
        case "pointwise" | "reduce":
            return loops.variants(name, group, card) + split_rows.variants(name, group, card)
        case "dot" if group.joint:
            return gemv.variants(name, Matmul.of(group), card)
        case "dot" | "conv":
            product = Matmul.of(group)
            tiled = wgmma.variants(name, product, card, options) or matrix_gemm.variants(name, product, card, options)
            families = (gemv.variants, narrow.variants, portable.long_gemm)
            special = [draft for family in families for draft in family(name, product, card)]
            return special + (tiled or portable.gemm(name, product, card))
        case "attention":
            problem = Attention(group)
            tiled = mma_attention.variants(name, problem, card)
            tiled = tiled or matrix_attention.variants(name, problem, card, options)
            return lone_attention.variants(name, problem, card) + (tiled or portable.attention(name, problem, card))
        case kind if kind in KERNELS:
            return sequential.variants(name, group, card)
    raise ModelError(f"the GPU target has no kernel for {group.kind}")
