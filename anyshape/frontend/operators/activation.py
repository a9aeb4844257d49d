"""Activation functions. Each is computed in fp32 if its input is a 16-bit float, and rounded once."""

from __future__ import annotations

import math
from collections.abc import Callable

from anyshape.compiler.dtype import DType
from anyshape.frontend.node import Node
from anyshape.frontend.registry import operator
from anyshape.ops.decompositions.elements import clamp
from anyshape.ops.decompositions.normalization import log_softmax
from anyshape.ops.tracing import Tensor

Activation = Callable[[Node, Tensor], Tensor]


def activation(*names: str) -> Callable[[Activation], Activation]:
    def register(function: Activation) -> Activation:
        @operator(*names)
        def widened(node: Node, x: Tensor) -> Tensor:
            node.check(x.dtype.is_float, f"it takes floats, but got {x}")
            return function(node, x.widen()).cast(x.dtype)

        return function

    return register


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    if approximate:
        return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("tanh") + 1)
    return x * 0.5 * ((x * math.sqrt(0.5)).apply("erf") + 1)


@activation("Gelu")
def gelu_op(node: Node, x: Tensor) -> Tensor:
    return gelu(x, node.choice("approximate", "none", "tanh") == "tanh")


@activation("LeakyRelu")
def leaky_relu(node: Node, x: Tensor) -> Tensor:
    return (x < 0).where(x * node.number("alpha", 0.01), x)


@operator("PRelu")
def prelu(node: Node, x: Tensor, slope: Tensor) -> Tensor:
    return (x < 0).where(x * slope.broadcast(x.dims), x)


@activation("ThresholdedRelu")
def thresholded_relu(node: Node, x: Tensor) -> Tensor:
    return (x > node.number("alpha", 1.0)).where(x, 0)


@operator("Shrink")
def shrink(node: Node, x: Tensor) -> Tensor:
    """The standard's body would round the threshold and the bias to the type of an integer input."""
    y, limit, bias = (
        x.widen() if x.dtype.is_float else x.cast(DType.f64),
        node.number("lambd", 0.5),
        node.number("bias", 0.0),
    )
    y = (y < -limit).where(y + bias, (y > limit).where(y - bias, 0))
    return (y if x.dtype.is_float or x.dtype.size == 8 else y.cast(DType.i64)).cast(x.dtype)


@activation("Elu")
def elu(node: Node, x: Tensor) -> Tensor:
    return (x < 0).where(x.apply("expm1") * node.number("alpha", 1.0), x)


@activation("Selu")
def selu(node: Node, x: Tensor) -> Tensor:
    below = x.apply("expm1") * node.number("alpha", 1.67326319217681884765625)
    return (x > 0).where(x, below) * node.number("gamma", 1.05070102214813232421875)


@activation("Celu")
def celu(node: Node, x: Tensor) -> Tensor:
    alpha = node.number("alpha", 1.0)
    return x.apply("relu") + ((x / alpha).apply("expm1") * alpha).apply("min", 0)


@activation("HardSigmoid")
def hard_sigmoid(node: Node, x: Tensor) -> Tensor:
    return clamp(x * node.number("alpha", 0.2) + node.number("beta", 0.5), 0, 1)


@activation("HardSwish")
def hard_swish(node: Node, x: Tensor) -> Tensor:
    return x * clamp(x * (1 / 6) + 0.5, 0, 1)


@activation("Swish")
def swish(node: Node, x: Tensor) -> Tensor:
    return x * (x * node.number("alpha", 1.0)).apply("sigmoid")


@activation("Softplus")
def softplus(node: Node, x: Tensor) -> Tensor:
    return x.apply("relu") + (-x.apply("abs")).apply("exp").apply("log1p")  # exp cannot overflow in this form


@activation("Mish")
def mish(node: Node, x: Tensor) -> Tensor:
    return x * softplus(node, x).apply("tanh")


@activation("Softsign")
def softsign(node: Node, x: Tensor) -> Tensor:
    return x / (x.apply("abs") + 1)


def softmax_axes(node: Node, x: Tensor) -> range:
    """Before opset 13 the softmax family works on all the axes from `axis` on."""
    axis = x.axis(node.integer("axis", -1 if node.opset >= 13 else 1))
    return range(axis, axis + 1 if node.opset >= 13 else x.rank)


@activation("Softmax")
def softmax(node: Node, x: Tensor) -> Tensor:
    return x.softmax(softmax_axes(node, x))


@activation("LogSoftmax")
def log_softmax_op(node: Node, x: Tensor) -> Tensor:
    return log_softmax(x, softmax_axes(node, x))
