"""Which kernels a group gets on a card."""

from __future__ import annotations

from anyshape.errors import ModelError
from anyshape.targets.base import Options
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.problems import Attention, Matmul
from anyshape.targets.codegen.sequential import KERNELS
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.codegen.source import Draft
from anyshape.targets.gpu.kernels.attention import attention_lone, attention_matrix
from anyshape.targets.gpu.kernels.attention import attention_mma as mma_attention
from anyshape.targets.gpu.kernels.gemm import gemm_fma, gemm_matrix, gemm_narrow, gemm_wgmma, gemv
from anyshape.targets.gpu.kernels.loops import rows, split_rows
from anyshape.targets.gpu.kernels.scan import sequential


def variants(name: str, group: Group, card: Card, options: Options) -> list[Draft]:
    """A family gives nothing for a problem that it cannot take, and each `or` leads on to a more general one."""
    match group.kind:
        case "pointwise" | "reduce":
            return rows.variants(name, group, card) + split_rows.variants(name, group, card)
        case "dot" if group.joint:
            return gemv.variants(name, Matmul.of(group), card)
        case "dot" | "conv":
            product = Matmul.of(group)
            tiled = gemm_wgmma.variants(name, product, card, options) or gemm_matrix.variants(
                name, product, card, options
            )
            families = (gemv.variants, gemm_narrow.variants, gemm_fma.long_gemm)
            special = [draft for family in families for draft in family(name, product, card)]
            return special + (tiled or gemm_fma.gemm(name, product, card))
        case "attention":
            problem = Attention(group)
            tiled = mma_attention.variants(name, problem, card)
            tiled = tiled or attention_matrix.variants(name, problem, card, options)
            return attention_lone.variants(name, problem, card) + (tiled or gemm_fma.attention(name, problem, card))
        case kind if kind in KERNELS:
            return sequential.variants(name, group, card)
    raise ModelError(f"the GPU target has no kernel for {group.kind}")
