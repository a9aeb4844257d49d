"""The passes that serve every target. Each target lists its own pipeline."""

from anyshape.passes.bound_keys import bound_keys
from anyshape.passes.fuse_attention import fuse_attention
from anyshape.passes.fuse_gemm_pointwise import fuse_gemm_pointwise
from anyshape.passes.fuse_horizontal import fuse_horizontal
from anyshape.passes.fuse_pointwise import fuse_pointwise, fuse_reduce
from anyshape.passes.layout import layout
from anyshape.passes.lower_contiguous import lower_contiguous
from anyshape.passes.place_state import place_state
from anyshape.passes.plan_memory import plan_memory
from anyshape.passes.precision import precision_pass
from anyshape.passes.reduce_dims import reduce_dims
from anyshape.passes.shared.pipelines import Step, everywhere, pipeline
from anyshape.passes.simplify import simplify
from anyshape.passes.skip_padding import skip_padding_pass

__all__ = [
    "Step",
    "bound_keys",
    "everywhere",
    "fuse_attention",
    "fuse_gemm_pointwise",
    "fuse_horizontal",
    "fuse_pointwise",
    "fuse_reduce",
    "layout",
    "lower_contiguous",
    "pipeline",
    "place_state",
    "plan_memory",
    "precision_pass",
    "reduce_dims",
    "simplify",
    "skip_padding_pass",
]
