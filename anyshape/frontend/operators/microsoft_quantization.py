"""The ops that onnxruntime's quantiser puts in its own domain."""

from __future__ import annotations

from functools import partial

from anyshape.compiler.dtype import DType
from anyshape.frontend import compressed
from anyshape.frontend.node import Node
from anyshape.frontend.operators.activation import leaky_relu
from anyshape.frontend.operators.convolution import add_bias
from anyshape.frontend.operators.microsoft import embed_layer_norm
from anyshape.frontend.operators.pooling import window_means
from anyshape.frontend.operators.quantization import (
    dequantized,
    dynamic_quantize,
    matmul_integer,
    rescaled,
    saturated,
)
from anyshape.frontend.operators.rearranging import merge_axes
from anyshape.frontend.operators.recurrent import lstm
from anyshape.frontend.registry import MICROSOFT, operator
from anyshape.frontend.tensors import code_of
from anyshape.ops.tracing import Tensor

_real = partial(dequantized, DType.f32)


def _requantized(y: Tensor, like: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    return saturated(y / scale.reshape([]), zero_point and zero_point.reshape([]), code_of(like))


@operator("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def qlinear_binary(
    node: Node, a: Tensor, a_scale: Tensor, a_zero: Tensor | None, b: Tensor, b_scale: Tensor, b_zero: Tensor | None,
    y_scale: Tensor, y_zero: Tensor | None = None,
) -> Tensor:  # fmt: skip
    y = _real(a, a_scale, a_zero).apply(node.op_type.removeprefix("QLinear").lower(), _real(b, b_scale, b_zero))
    return _requantized(y, a, y_scale, y_zero)


@operator("QLinearSigmoid", "QLinearLeakyRelu", "QLinearGlobalAveragePool", domain=MICROSOFT)
def qlinear_unary(
    node: Node, x: Tensor, x_scale: Tensor, x_zero: Tensor | None, y_scale: Tensor, y_zero: Tensor | None = None
) -> Tensor:
    y = _real(x, x_scale, x_zero)
    if node.op_type == "QLinearGlobalAveragePool":
        y = y.mean(range(1, x.rank - 1) if node.flag("channels_last") else range(2, x.rank))
    else:
        y = y.apply("sigmoid") if node.op_type == "QLinearSigmoid" else leaky_relu(node, y)
    return _requantized(y, x, y_scale, y_zero)


@operator("QLinearAveragePool", domain=MICROSOFT)
def qlinear_average_pool(
    node: Node, x: Tensor, x_scale: Tensor, x_zero: Tensor | None, y_scale: Tensor, y_zero: Tensor | None = None
) -> Tensor:
    channels = -1 if node.flag("channels_last") else 1
    y = window_means(node, _real(x, x_scale, x_zero).moveaxis(channels, 1), counts_overhang=True).moveaxis(1, channels)
    return _requantized(y, x, y_scale, y_zero)


@operator("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(
    node: Node, x: Tensor, x_scale: Tensor, x_zero: Tensor | None, y_scale: Tensor, y_zero: Tensor
) -> Tensor:
    """Its `opset` is that of the Softmax that it stands for."""
    axis = x.axis(node.integer("axis", -1))
    y = _real(x, x_scale, x_zero).softmax(range(axis, axis + 1 if node.integer("opset") >= 13 else x.rank))
    return _requantized(y, x, y_scale, y_zero)


@operator("QLinearWhere", domain=MICROSOFT)
def qlinear_where(
    node: Node, condition: Tensor, a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor,
    b_zero: Tensor, y_scale: Tensor, y_zero: Tensor,
) -> Tensor:  # fmt: skip
    return _requantized(condition.where(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero)), a, y_scale, y_zero)


@operator("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(node: Node, y_scale: Tensor, y_zero: Tensor, *triples: Tensor) -> Tensor:
    node.check(bool(triples) and len(triples) % 3 == 0, "each tensor needs a scale and a zero point")
    parts = [_real(*triples[k : k + 3]) for k in range(0, len(triples), 3)]
    return _requantized(node.tracer.concat(parts, node.integer("axis")), y_zero, y_scale, y_zero)


@operator("QGemm", domain=MICROSOFT)
def qgemm(
    node: Node, a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor,
    c: Tensor | None = None, y_scale: Tensor | None = None, y_zero: Tensor | None = None,
) -> Tensor:  # fmt: skip
    a, b = (x.transpose([1, 0]) if node.flag(name) else x for x, name in ((a, "transA"), (b, "transB")))
    y = matmul_integer(node, a, b, a_zero, b_zero)
    y = rescaled(y if c is None else y + c.broadcast(y.dims), a_scale * node.number("alpha", 1.0), b_scale, y_scale)
    return y if y_zero is None else saturated(y, y_zero.reshape([]), code_of(y_zero))


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    node: Node, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor,
    a_zero: Tensor | None = None, b_zero: Tensor | None = None, bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return add_bias(rescaled(matmul_integer(node, a, b, a_zero, b_zero), a_scale, b_scale), bias).cast(a_scale.dtype)


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    node: Node, a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, a_scale, a_zero = dynamic_quantize(node, a)
    return matmul_integer_to_float(node, codes, b, a_scale, b_scale, a_zero, b_zero, bias)


@operator("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_layer_norm(
    node: Node, ids: Tensor, segment_ids: Tensor | None, words: Tensor, positions: Tensor, segments: Tensor | None,
    gain: Tensor, shift: Tensor, mask: Tensor | None, *parameters: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    """The parameters are the scales of the five weights, and then their zero points."""
    node.check(len(parameters) == 10, "it needs five scales and five zero points")

    def real(codes: Tensor, at: int) -> Tensor:
        own = [p.reshape([]) for p in parameters[at::5] if p]
        node.check(len(own) == 2, f"its input {at + 2} needs a scale and a zero point")
        is_weight = compressed.is_weight(codes, DType.f32)
        return compressed.by_slices(codes, 0, DType.f32, *own) if is_weight else _real(codes, *own)

    tables = real(words, 0), real(positions, 1), segments and real(segments, 2)
    return embed_layer_norm(node, ids, segment_ids, *tables, real(gain, 3), real(shift, 4), mask)[:2]


@operator("DynamicQuantizeLSTM", domain=MICROSOFT, limits="the activations stay floats")
def dynamic_quantize_lstm(
    node: Node, x: Tensor, w: Tensor, r: Tensor, b: Tensor | None, lengths: Tensor | None, hidden: Tensor | None,
    memory: Tensor | None, peepholes: Tensor | None, w_scale: Tensor, w_zero: Tensor, r_scale: Tensor, r_zero: Tensor,
) -> list[Tensor]:  # fmt: skip
    def weights(codes: Tensor, *parameters: Tensor) -> Tensor:
        """They come as `[directions, inputs, gates]`, with parameters for each direction or for each of its gates."""
        directions, _, gates = node.of_rank(codes, "the weights", 3).dims
        lined = [p.assume([directions, gates][: p.rank], "the dims of a scale or zero point") for p in parameters]
        lined = [p.reshape([directions, gates if p.rank > 1 else 1]).broadcast([directions, gates]) for p in lined]
        if not compressed.is_weight(codes := codes.moveaxis(1, 2), DType.f32):
            return _real(codes, *(p.unsqueeze(2) for p in lined))
        return compressed.by_slices(merge_axes(codes, 0, 2), 0, DType.f32, *lined).reshape(codes.dims)

    w, r = weights(w, w_scale, w_zero), weights(r, r_scale, r_zero)
    return lstm(node, x, w, r, b, lengths, hidden, memory, peepholes)
