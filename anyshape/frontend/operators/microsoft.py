"""The fused ops that onnxruntime's optimiser puts in files, other than attention."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import onnx

from anyshape.compiler.dtype import DType
from anyshape.frontend.node import Node
from anyshape.frontend.operators.activation import gelu
from anyshape.frontend.operators.convolution import add_bias, convolve
from anyshape.frontend.operators.matmul import gemm
from anyshape.frontend.registry import MICROSOFT, OPERATORS, operator
from anyshape.ops.decompositions.normalization import affine, inverse_rms, standardize
from anyshape.ops.tracing import Tensor


@operator("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def bias_gelu(node: Node, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(affine(x.widen(), None, bias), approximate=node.op_type == "FastGelu").cast(x.dtype)


@operator("GemmFastGelu", domain=MICROSOFT)
def gemm_fast_gelu(node: Node, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(add_bias(x.dot(w), bias), approximate=True).cast(x.dtype)


@operator("QuickGelu", domain=MICROSOFT)
def quick_gelu(node: Node, x: Tensor) -> Tensor:
    return (x.widen() * (x.widen() * node.number("alpha", 1.702)).apply("sigmoid")).cast(x.dtype)


@operator("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(
    node: Node, x: Tensor, skip: Tensor, scale: Tensor, shift: Tensor | None = None, bias: Tensor | None = None
) -> list[Tensor]:
    total = affine(affine(x.widen(), None, bias), None, skip)
    y, mean, inverse = standardize(total, [-1], node.number("epsilon", 1e-12))
    return [affine(y, scale, shift).cast(x.dtype), mean, inverse, total.cast(x.dtype)]


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(node: Node, x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    total = affine(affine(x.widen(), None, bias), None, skip)
    inverse = inverse_rms(total, [-1], node.number("epsilon", 1e-12))
    mean = node.tracer.full(inverse.dims, 0, inverse.dtype)
    return [affine(total * inverse, scale, None).cast(x.dtype), mean, inverse, total.cast(x.dtype)]


@operator("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(
    node: Node,
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
) -> list[Tensor]:
    batch, length = node.of_rank(ids, "the ids", 2).dims
    total = affine(words.gather(0, ids).widen(), None, positions.gather(0, position_ids or node.tracer.iota(length)))
    if segments is not None and segment_ids is not None:
        total = affine(total, None, segments.gather(0, segment_ids))
    y = affine(standardize(total, [-1], node.number("epsilon", 1e-12))[0], scale, shift)
    seen = node.tracer.full([batch, 1], 0, DType.i32) if mask is None else mask.apply("eq", 1).cast(DType.i32)
    return [y.cast(words.dtype), seen.reduce("add", [1]).squeeze(1), total.cast(words.dtype)]


@operator("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    def arranged(x: Tensor, side: str) -> Tensor:
        x = x.moveaxis(0, -2) if node.flag(f"transBatch{side}") else x
        return x.moveaxis(-1, -2) if node.flag(f"trans{side}") and x.rank > 1 else x

    return (arranged(a, "A").dot(arranged(b, "B")) * node.number("alpha", 1.0)).cast(a.dtype)


@operator("CDist", domain=MICROSOFT, limits="Euclidean distances and their squares only")
def distances(node: Node, a: Tensor, b: Tensor) -> Tensor:
    a, b = node.of_rank(a, "the first points", 2), node.of_rank(b, "the second points", 2)
    differences = a.unsqueeze(1) - b.assume([b.dims[0], a.dims[1]], "the number of coordinates")
    squares = (differences * differences).reduce("add", [2]).squeeze(2)
    return squares.apply("sqrt") if node.choice("metric", "sqeuclidean", "euclidean") == "euclidean" else squares


_ACTIVATIONS = "Relu Tanh Sigmoid Softplus Softsign LeakyRelu Elu ThresholdedRelu HardSigmoid ScaledTanh Selu Clip"


def _activated(node: Node, x: Tensor, attributes: Mapping[str, float]) -> Tensor:
    """Apply the op that the node names as its activation, with these for its attributes."""
    if not (name := node.choice("activation", "", "ParametricSoftplus", *_ACTIVATIONS.split())):
        return x
    made = {key: onnx.helper.make_attribute(key, value) for key, value in attributes.items()}
    (y,) = OPERATORS["", name](replace(node, op_type=name, inputs=[x], attributes=made))
    assert isinstance(y, Tensor)
    return y


@operator("FusedConv", domain=MICROSOFT)
def fused_conv(node: Node, x: Tensor, w: Tensor, bias: Tensor | None = None, skip: Tensor | None = None) -> Tensor:
    y = affine(add_bias(convolve(node, x, w), bias), None, skip and skip.moveaxis(1, -1))
    names = ("min", "max") if node.text("activation", "") == "Clip" else ("alpha", "beta")
    return _activated(node, y, dict(zip(names, node.numbers("activation_params", ())))).cast(x.dtype).moveaxis(-1, 1)


@operator("FusedGemm", domain=MICROSOFT)
def fused_gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    given = {key: node.number(name) for key in ("alpha", "beta", "gamma") if node.has(name := f"activation_{key}")}
    if node.text("activation", "") == "Clip":
        given = dict(zip(("min", "max"), given.values()))
    return _activated(node, gemm(node, a, b, c), given)
