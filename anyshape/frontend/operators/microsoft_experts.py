"""Mixtures of experts. Tokens are sorted by expert, and a loop runs each used expert on its own rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.frontend import compressed
from anyshape.frontend.node import Node
from anyshape.frontend.operators.activation import gelu
from anyshape.frontend.operators.convolution import add_bias
from anyshape.frontend.operators.indexing import gather_along
from anyshape.frontend.operators.microsoft_weights import code_bits, zero_points
from anyshape.frontend.operators.selection import argsort, placed, true_positions
from anyshape.frontend.registry import MICROSOFT, operator
from anyshape.ops.decompositions.elements import clamp, take
from anyshape.ops.dequantize import Dequantize
from anyshape.ops.sequential import Cumulative, TopK
from anyshape.ops.subgraphs import Round, Subgraph, loop
from anyshape.ops.tracing import Tensor


@dataclass(frozen=True)
class Layer:
    """One of the experts' linear layers. Each tensor has the experts along its first axis."""

    stored: Sequence[Tensor]
    bias: Tensor | None
    matrix: Callable[..., Tensor] = lambda weights: weights  # one expert's `[outputs, inputs]`, from its `stored`

    def __call__(self, body: Subgraph, expert: Dim, x: Tensor) -> Tensor:
        weights = self.matrix(*(take(body.capture(t), 0, expert) for t in self.stored))
        bias = self.bias and take(body.capture(self.bias), 0, expert)
        return add_bias(x.cast(weights.dtype).dot(weights.transpose([1, 0])), bias)


def _activated(node: Node, h: Tensor, linear: Tensor | None) -> Tensor:
    """`linear` is the third layer's result. A fused first layer holds it instead."""
    name = node.choice("activation_type", "relu", "gelu", "silu", "identity", "relu2", "swiglu", "geglu")
    if name not in ("swiglu", "geglu"):
        y = {
            "relu": lambda: h.apply("relu"),
            "gelu": lambda: gelu(h, approximate=True),
            "silu": lambda: h * h.apply("sigmoid"),
            "identity": lambda: h,
            "relu2": lambda: h.apply("relu") * h.apply("relu"),
        }[name]()
        return y if linear is None else y * linear
    if linear is None:
        half = h.dims[1] // 2
        node.tracer.require(2 * half, "==", h.dims[1], "the gate and the linear part together")
        joined = node.integer("swiglu_fusion", 0) == 2  # otherwise they are interleaved
        h, linear = (h.slice(1, k * half, half) if joined else h.slice(1, k, half, 2) for k in (0, 1))
    return gelu(h, approximate=True) * linear if name == "geglu" else _swiglu(node, h, linear)


def _swiglu(node: Node, gate: Tensor, linear: Tensor) -> Tensor:
    alpha, beta = node.number("activation_alpha", 1.0), node.number("activation_beta", 0.0)
    if not node.has("swiglu_limit"):
        return gate * (gate * alpha).apply("sigmoid") * (linear + beta)
    limit, late = node.number("swiglu_limit"), node.flag("swiglu_limit_after_activation")
    gate = gate if late else gate.apply("min", limit)
    opened = gate * (gate * alpha).apply("sigmoid")
    return (opened.apply("min", limit) if late else opened) * (clamp(linear, -limit, limit) + beta)


def _route(node: Node, logits: Tensor, weights: Tensor | None, normalize: bool) -> tuple[Tensor, Tensor]:
    """Each token's experts, and their shares of its result."""
    node.check(not node.flag("use_sparse_mixer"), "the attribute 'use_sparse_mixer' is not supported")
    node.tracer.require(k := node.positive("k", 1), "<=", logits.dims[1], "k")
    chosen = node.tracer(TopK(k), logits)
    shares = (
        logits.widen().softmax([1]) if weights is None else weights.widen().assume(logits.dims, "the weights' dims")
    )
    shares = gather_along(shares, 1, chosen)
    return chosen, shares / shares.reduce("add", [1]) if normalize else shares


def _mixture(
    node: Node,
    x: Tensor,
    logits: Tensor,
    layers: Sequence[Layer | None],
    normalize: bool,
    weights: Tensor | None = None,
) -> Tensor:
    tracer, (up, down, linear) = node.tracer, layers
    assert up is not None and down is not None
    tokens, width, experts = sym.product(node.of_rank(x, "the input", 2, 3).dims[:-1]), x.dims[-1], up.stored[0].dims[0]
    for layer in filter(None, layers):
        for t in filter(None, (*layer.stored, layer.bias)):
            tracer.require(
                node.of_rank(t, "the experts' tensors", 2, 3).dims[0], "==", experts, "the number of experts"
            )
    chosen, shares = _route(node, logits.assume([tokens, experts], "the router's dims"), weights, normalize)
    k, pairs = chosen.dims[1], chosen.elements
    order = argsort(chosen.reshape([pairs]))
    rows = x.reshape([tokens, width]).gather(0, order / k)
    counts = chosen.reshape([1, pairs]).apply("eq", tracer.iota(experts, 0, 2)).cast(DType.i64).reduce("add", [1])
    ends = tracer(Cumulative("add"), counts.squeeze(1)).unsqueeze(1)
    jobs = tracer.concat([tracer.iota(experts, 0, 2), ends - counts, counts], 1)
    jobs = jobs.gather(0, true_positions(counts.squeeze(1) > 0))

    def step(body: Subgraph, number: Dim, states: list[Tensor]) -> Round:
        expert, start, count = body.read(take(body.capture(jobs), 0, number), "job")
        expert, start = sym.clamp(expert, 0, experts - 1), sym.clamp(start, 0, pairs)  # so that kernels know as much
        own = body.capture(rows).slice(0, start, count := sym.clamp(count, 0, pairs - start))
        y = down(body, expert, _activated(node, up(body, expert, own), linear(body, expert, own) if linear else None))
        y = y.assume([count, width], "the size of an expert's result")
        return Round([states[0] + y.pad([start, 0], [pairs - start - count, 0])])

    (results,) = loop(tracer, jobs.dims[0], [tracer.full([pairs, width], 0, x.dtype.arithmetic)], step)
    results = results.gather(0, placed(tracer.iota(pairs), order).reshape([tokens, k]))
    return (results * shares.unsqueeze(2)).reduce("add", [1]).cast(x.dtype).reshape(x.dims)


@operator("MoE", domain=MICROSOFT, limits="no sparse mixer")
def experts(
    node: Node, x: Tensor, logits: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor,
    down_bias: Tensor | None = None, linear: Tensor | None = None, linear_bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    given = ((up, up_bias), (down, down_bias), (linear, linear_bias))
    layers = [Layer([node.of_rank(w, "the weights", 3)], bias) if w else None for w, bias in given]
    return _mixture(node, x, logits, layers, node.flag("normalize_routing_weights"))


def _decoded(node: Node, dtype: DType, bits: int, codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
    """One expert's matrix, whose scales are for rows or for blocks of a row."""
    zeros, columns = zero_points(node, zeros, bits, scales), node.static(codes.dims[1], "the width") * 8 // bits
    block = columns // node.static(scales.dims[1], "the number of blocks") if scales.rank > 1 else columns
    op = Dequantize(f"uint{bits}", columns, (scales.rank > 1 and node.integer("block_size", 0)) or block, dtype)
    scales = scales.assume([codes.dims[0], op.blocks][: scales.rank], "the dims of the scales")
    node.check(codes.dtype == DType.u8, f"packed codes must be bytes, but are {codes}")
    return compressed.of_bytes(op, codes, scales, zeros)


@operator("QMoE", domain=MICROSOFT, limits="integer weights of 2, 4 or 8 bits, not prepacked; no sparse mixer")
def quantized_experts(
    node: Node, x: Tensor, logits: Tensor,
    up: Tensor, up_scales: Tensor, up_bias: Tensor | None,
    down: Tensor, down_scales: Tensor, down_bias: Tensor | None = None,
    linear: Tensor | None = None, linear_scales: Tensor | None = None, linear_bias: Tensor | None = None,
    up_zeros: Tensor | None = None, down_zeros: Tensor | None = None, linear_zeros: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The weights stay packed, and a round reads those of its own expert."""
    node.choice("quant_type", "int")
    node.check(node.integer("weights_prepacked", -1) != 1, "prepacked weights are not supported")

    def layer(number: int, codes: Tensor, scales: Tensor | None, zeros: Tensor | None, bias: Tensor | None) -> Layer:
        bits = code_bits(node, f"fc{number}_expert_weight_bits", node.positive("expert_weight_bits", 4))
        node.check(scales is not None, f"the weights of layer {number} have no scales")
        stored = [node.of_rank(codes, "the weights", 3), *filter(None, (scales, zeros))]
        return Layer(stored, bias, partial(_decoded, node, x.dtype, bits))

    layers = [
        layer(1, up, up_scales, up_zeros, up_bias),
        layer(2, down, down_scales, down_zeros, down_bias),
        layer(3, linear, linear_scales, linear_zeros, linear_bias) if linear else None,
    ]
    normalize = node.flag("normalize_routing_weights") or weights is None  # as onnxruntime's CPU provider has it
    return _mixture(node, x, logits, layers, normalize, weights)
