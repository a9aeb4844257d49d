"""The ops that onnxruntime's optimisers put in vision and diffusion models. Most have their channels last."""

from __future__ import annotations

from anyshape.frontend.node import Node
from anyshape.frontend.operators.activation import gelu
from anyshape.frontend.operators.convolution import add_bias, conv
from anyshape.frontend.operators.pooling import max_pool
from anyshape.frontend.operators.quantization import qlinear_conv
from anyshape.frontend.operators.rearranging import split_axis
from anyshape.frontend.registry import MICROSOFT, operator
from anyshape.ops.decompositions.elements import take
from anyshape.ops.decompositions.normalization import affine, grouped, standardize
from anyshape.ops.tracing import Tensor


@operator("NhwcConv", domain=MICROSOFT)
def nhwc_conv(node: Node, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    """Its weights have their input channels last too."""
    return conv(node, x.moveaxis(-1, 1), w.moveaxis(-1, 1), bias).moveaxis(1, -1)


@operator("QLinearConv", domain=MICROSOFT)
def nhwc_qlinear_conv(
    node: Node, x: Tensor, x_scale: Tensor, x_zero: Tensor, w: Tensor, w_scale: Tensor, w_zero: Tensor,
    y_scale: Tensor, y_zero: Tensor, bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    channels = -1 if node.flag("channels_last") else 1
    y = qlinear_conv(node, x.moveaxis(channels, 1), x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias)
    return y.moveaxis(1, channels)


@operator("NhwcMaxPool", domain=MICROSOFT)
def nhwc_max_pool(node: Node, x: Tensor) -> Tensor:
    return max_pool(node, x.moveaxis(-1, 1))[0].moveaxis(1, -1)


@operator("GroupNorm", "SkipGroupNorm", domain=MICROSOFT)
def group_norm(
    node: Node, x: Tensor, scale: Tensor, shift: Tensor, skip: Tensor | None = None, bias: Tensor | None = None
) -> list[Tensor]:
    """A skip of rank 2 has a value for each image and channel."""
    channels = -1 if node.flag("channels_last", True) else 1
    total = add_bias(node.of_rank(x, "the input", 4).widen().moveaxis(channels, -1), bias)
    if skip is not None:
        is_image = node.of_rank(skip, "the skip", 2, 4).rank == 4
        total = affine(total, None, skip.moveaxis(channels, -1) if is_image else skip.unsqueeze(1).unsqueeze(1))
    planes = total.moveaxis(-1, 1)
    y = standardize(grouped(planes, node.positive("groups")), [2], node.number("epsilon", 1e-5))[0]
    y = affine(y.reshape(planes.dims).moveaxis(1, -1), scale, shift)
    y = y * y.apply("sigmoid") if node.flag("activation") else y
    return [result.cast(x.dtype).moveaxis(-1, channels) for result in (y, total)]


@operator("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(node: Node, x: Tensor, bias: Tensor) -> Tensor:
    halves = split_axis(add_bias(x.widen(), bias), -1, 2, -1)
    return (take(halves, -2, 0) * gelu(take(halves, -2, 1))).cast(x.dtype)


@operator("BiasAdd", domain=MICROSOFT)
def bias_add(node: Node, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return affine(add_bias(x.widen(), bias), None, skip).cast(x.dtype)
