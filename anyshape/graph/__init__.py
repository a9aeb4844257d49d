"""Operation graphs in the manner of cuDNN's and hipDNN's, on anyshape's compiler. See docs/graph-api.md."""

from anyshape.graph.enums import (
    BuildPlanPolicy,
    ConvolutionMode,
    DataType,
    DiagonalAlignment,
    HeuristicMode,
    NanPropagation,
    NormFwdPhase,
    ReductionMode,
    ResampleMode,
)
from anyshape.graph.graph import Graph
from anyshape.graph.nodes.pointwise import PointwiseAttributes, PointwiseMode
from anyshape.graph.tensor import Tensor

__all__ = [
    "BuildPlanPolicy",
    "ConvolutionMode",
    "DataType",
    "DiagonalAlignment",
    "Graph",
    "HeuristicMode",
    "NanPropagation",
    "NormFwdPhase",
    "PointwiseAttributes",
    "PointwiseMode",
    "ReductionMode",
    "ResampleMode",
    "Tensor",
]
