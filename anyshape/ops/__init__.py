"""The primitive ops, each with its shape rule and its NumPy meaning."""

from anyshape.compiler.ir import Constant, Parameter, Result
from anyshape.ops.contraction import Attention, Conv, Dot
from anyshape.ops.control import If, Loop
from anyshape.ops.dequantize import Dequantize
from anyshape.ops.fused import Fused
from anyshape.ops.indexing import Concat, Gather, Pad
from anyshape.ops.joining import Allocate, Fill, Joined
from anyshape.ops.pointwise import Bitcast, Cast, Elementwise, Pointwise
from anyshape.ops.reduction import Reduce
from anyshape.ops.region import Region
from anyshape.ops.sequential import Cumulative, Scatter, Suppress, TopK
from anyshape.ops.sizes import Bind, Iota, Sizes
from anyshape.ops.update import Update, WriteCache
from anyshape.ops.views import Broadcast, Reshape, Slice, Transpose, View, Window

__all__ = [
    "Allocate",
    "Attention",
    "Bind",
    "Bitcast",
    "Broadcast",
    "Cast",
    "Concat",
    "Constant",
    "Conv",
    "Cumulative",
    "Dequantize",
    "Dot",
    "Elementwise",
    "Fill",
    "Fused",
    "Gather",
    "If",
    "Iota",
    "Joined",
    "Loop",
    "Pad",
    "Parameter",
    "Pointwise",
    "Reduce",
    "Region",
    "Reshape",
    "Result",
    "Scatter",
    "Sizes",
    "Slice",
    "Suppress",
    "TopK",
    "Transpose",
    "Update",
    "View",
    "Window",
    "WriteCache",
]
