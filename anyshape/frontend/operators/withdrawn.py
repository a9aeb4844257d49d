"""The experimental ops that ONNX has withdrawn, which old Caffe and Core ML conversions have."""

from __future__ import annotations

from anyshape.compiler.symbolic import Dim
from anyshape.frontend.node import Node
from anyshape.frontend.operators.activation import activation, softplus
from anyshape.frontend.operators.slicing import strided_slice
from anyshape.frontend.registry import operator
from anyshape.ops.tracing import Tensor


@activation("Affine")
def affine(node: Node, x: Tensor) -> Tensor:
    return x * node.number("alpha", 1.0) + node.number("beta", 0.0)


@activation("Scale")
def scale(node: Node, x: Tensor) -> Tensor:
    return x * node.number("scale", 1.0)


@activation("ScaledTanh")
def scaled_tanh(node: Node, x: Tensor) -> Tensor:
    return (x * node.number("beta")).apply("tanh") * node.number("alpha")


@activation("ParametricSoftplus")
def parametric_softplus(node: Node, x: Tensor) -> Tensor:
    return softplus(node, x * node.number("beta")) * node.number("alpha")


@activation("ImageScaler")
def image_scaler(node: Node, x: Tensor) -> Tensor:
    y = node.of_rank(x, "the input", 4) * node.number("scale", 1.0)
    if not (bias := node.numbers("bias", ())):
        return y
    y = y.assume((y.dims[0], len(bias), *y.dims[2:]), "the number of channels, which each have a bias")
    return y + node.tracer.constant(bias, y.dtype).reshape([len(bias), 1, 1])


@operator("Crop")
def crop(node: Node, x: Tensor) -> Tensor:
    """The border is left, top, right and bottom. `scale`, a height and a width, overrides the last two."""
    border, wanted = node.integers("border"), node.integers("scale", ())
    node.check(len(border) == 4 and len(wanted) in (0, 2), "it needs four borders, and a scale of two sizes or none")
    node.check(min(*border, *wanted) >= 0, "a border or a size is negative")
    left, top, right, bottom = border
    for axis, before, after in ((2, top, bottom), (3, left, right)):
        extent = node.of_rank(x, "the input", 4).dims[axis]
        size: Dim = wanted[axis - 2] if wanted else node.size(extent - before - after, f"what is left of axis {axis}")
        node.tracer.require(before + size, "<=", extent, f"the end of the crop along axis {axis}")
        x = x.slice(axis, before, size)
    return x


@operator("DynamicSlice")
def dynamic_slice(node: Node, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None) -> Tensor:
    return strided_slice(node, x, starts, ends, axes)
