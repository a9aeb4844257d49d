"""The passes that serve every target. Each target lists its own pipeline."""

from anyshape.compiler.pipeline import Pass
from anyshape.passes.bound_keys import bound_keys
from anyshape.passes.byte_products import byte_products
from anyshape.passes.flip_signs import flip_signs
from anyshape.passes.fold_scales import fold_scales
from anyshape.passes.fuse_attention import fuse_attention
from anyshape.passes.fuse_gemm_pointwise import fuse_gemm_pointwise
from anyshape.passes.fuse_horizontal import fuse_horizontal
from anyshape.passes.fuse_pointwise import fuse_pointwise, fuse_reduce
from anyshape.passes.join_in_place import join_in_place
from anyshape.passes.layout import layout
from anyshape.passes.lower_contiguous import lower_contiguous
from anyshape.passes.place_state import place_state
from anyshape.passes.plan_memory import plan_memory
from anyshape.passes.precision import narrow, precision_pass
from anyshape.passes.reduce_dims import reduce_dims
from anyshape.passes.scan_in_place import scan_in_place
from anyshape.passes.separate_transposes import separate_transposes
from anyshape.passes.share_weights import share_weights
from anyshape.passes.shared.pipelines import Step, everywhere, pipeline
from anyshape.passes.simplify import simplify
from anyshape.passes.skip_padding import skip_padding_pass
from anyshape.passes.watch_overflow import watch_overflow
from anyshape.passes.widen_weights import widen_weights

__all__ = [
    "Step",
    "bound_keys",
    "byte_products",
    "everywhere",
    "flip_signs",
    "fold_scales",
    "fuse_attention",
    "fuse_gemm_pointwise",
    "fuse_horizontal",
    "fuse_pointwise",
    "fuse_reduce",
    "fusion_pipeline",
    "join_in_place",
    "layout",
    "lower_contiguous",
    "lowering_pipeline",
    "narrow",
    "pipeline",
    "place_state",
    "plan_memory",
    "precision_pass",
    "reduce_dims",
    "scan_in_place",
    "separate_transposes",
    "share_weights",
    "simplify",
    "skip_padding_pass",
    "watch_overflow",
    "widen_weights",
]


def fusion_pipeline(precision: str | None = None, keep_io_types: bool = True) -> list[Pass]:
    """From an imported graph to fused groups, for a program that runs passes with no target."""
    fusions = [fuse_attention, layout, fuse_horizontal, fuse_gemm_pointwise, fuse_reduce, fuse_pointwise]
    return pipeline([simplify, *fusions, precision_pass(precision, keep_io_types)])


def lowering_pipeline() -> list[Pass]:
    """From fused groups to launches with places in memory."""
    return pipeline([lower_contiguous, reduce_dims, plan_memory])
