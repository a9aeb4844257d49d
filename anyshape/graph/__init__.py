"""Operation graphs in the manner of cuDNN's and hipDNN's, on anyshape's compiler. See docs/graph-api.md."""

from anyshape.graph.enums import (
    BuildPlanPolicy,
    ConvolutionMode,
    DataType,
    DiagonalAlignment,
    HeuristicMode,
    InterpolationMode,
    NanPropagation,
    NormFwdPhase,
    PaddingMode,
    ReductionMode,
    ResampleMode,
    RNNMode,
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
    "InterpolationMode",
    "NanPropagation",
    "NormFwdPhase",
    "PaddingMode",
    "PointwiseAttributes",
    "PointwiseMode",
    "RNNMode",
    "ReductionMode",
    "ResampleMode",
    "Tensor",
]
