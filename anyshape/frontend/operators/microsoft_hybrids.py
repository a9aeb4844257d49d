"""The recurrent layers that hybrid decoders have beside attention, as onnxruntime-genai writes them."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.symbolic import Dim
from anyshape.frontend.node import Node
from anyshape.frontend.operators.activation import softplus
from anyshape.frontend.operators.attention import merge_heads, repeat_heads, split_heads
from anyshape.frontend.operators.convolution import add_bias
from anyshape.frontend.operators.rearranging import merge_axes, split_axis
from anyshape.frontend.registry import MICROSOFT, operator
from anyshape.ops.decompositions.normalization import affine, inverse_rms
from anyshape.ops.subgraphs import Round, Subgraph, loop
from anyshape.ops.tracing import Tensor
from anyshape.ops.views import Window

_CUDA_ONLY = "state_update_capacity", "state_length", "input_channel_offset", "input_channels"


@operator(
    "CausalConvWithState", domain=MICROSOFT, limits="one spatial axis; no window of states, or CUDA-only attribute"
)
def causal_conv(
    node: Node, x: Tensor, w: Tensor, bias: Tensor | None = None, past: Tensor | None = None
) -> list[Tensor]:
    """A depthwise convolution, whose state is the inputs that its next window reaches back to."""
    node.refuse("state_window", *_CUDA_ONLY)
    node.check(node.integer("ndim", 1) == 1, "only one spatial axis is supported")
    node.check(x.rank == 3 or (x.rank > 3 and node.flag("channels_last")), f"it cannot convolve {x}")
    axis = 1 if node.flag("channels_last") else 2
    node.check(node.integer("state_channels_last", -1) in (-1, 2 - axis), "its state must be laid out as its input is")
    taps, dilation = node.of_rank(w, "the weights", 3).dims[2], node.positive("dilation", 1)
    rows, reach = x.moveaxis(axis, 1), node.size((taps - 1) * dilation, "the length of the state")
    batch, count, *channels = rows.dims
    history = node.tracer.full([batch, reach, *channels], 0, x.dtype)
    if past is not None:
        history = past.moveaxis(axis, 1).assume(history.dims, "the dims of the state")
    joined = node.tracer.concat([history, rows], 1)
    windows = node.tracer(Window(1, count, taps, 1, dilation), merge_axes(joined, 2, x.rank)).widen()
    weights = w.assume([sym.product(channels), 1, taps], "the dims of the weights").squeeze(1)
    y = add_bias(affine(windows, weights, None).reduce("add", [3]).squeeze(3), bias)
    y = y if node.choice("activation", "none", "silu", "swish") == "none" else y * y.apply("sigmoid")
    return [y.cast(x.dtype).reshape(rows.dims).moveaxis(1, axis), joined.slice(1, count, reach).moveaxis(1, axis)]


@operator("LinearAttention", domain=MICROSOFT, limits="no window of states; the tokens are the rounds of a loop")
def linear_attention(
    node: Node, query: Tensor, key: Tensor, value: Tensor,
    past: Tensor | None = None, decay: Tensor | None = None, rate: Tensor | None = None,
) -> list[Tensor]:  # fmt: skip
    """Each head of the values has a matrix `[key width, value width]`, to which each token adds an outer product."""
    node.refuse("state_window")
    rule, heads = node.choice("update_rule", "gated_delta", "linear", "gated", "delta"), node.positive("kv_num_heads")
    q = split_heads(node.of_rank(query, "the query", 3).widen(), readers := node.positive("q_num_heads"))
    batch, _, count, width = q.dims

    def by_token(x: Tensor | None, what: str) -> Tensor:
        node.check(x is not None, f"the rule '{rule}' needs {what}")
        assert x is not None
        return node.of_rank(x, what, 3).assume([batch, count, x.dims[2]], f"the dims of {what}").widen()

    k = repeat_heads(split_axis(by_token(key, "the key"), 2, -1, width).moveaxis(2, 1), heads)
    v = split_heads(by_token(value, "the value"), heads)
    kept = split_heads(by_token(decay, "a decay"), heads).apply("exp") if "gated" in rule else None
    rate = split_heads(by_token(rate, "a beta").broadcast([batch, count, heads]), heads) if "delta" in rule else None
    q = repeat_heads(q, readers := max(readers, heads))
    dims = [batch, heads, width, v.dims[3]]
    initial = node.tracer.full(dims, 0, q.dtype) if past is None else past.assume(dims, "the state").cast(q.dtype)

    def step(body: Subgraph, number: Dim, states: list[Tensor]) -> Round:
        def row(x: Tensor) -> Tensor:
            return body.capture(x).slice(2, number, 1)

        def column(x: Tensor) -> Tensor:
            return row(x).moveaxis(2, 3)

        state, written = affine(states[0], kept and column(kept), None), row(v)
        if rate is not None:
            written = (written - (column(k) * state).reduce("add", [2])) * row(rate)
        state = state + column(k) * written
        return Round([state], [(column(q) * repeat_heads(state, readers)).reduce("add", [2]).squeeze(2)])

    state, y = loop(node.tracer, count, [initial], step)
    y = y.moveaxis(0, 2) * (node.number("scale", 0.0) or 1 / node.tracer.tensor(width, y.dtype).apply("sqrt"))
    return [merge_heads(y).cast(query.dtype), state.cast((past or query).dtype)]


@operator("LinearAttentionGate", domain=MICROSOFT)
def linear_attention_gate(node: Node, a: Tensor, bias: Tensor, scale: Tensor, b: Tensor | None = None) -> list[Tensor]:
    """The decay, and the update rate."""
    decay = affine(softplus(node, add_bias(a.widen(), bias)), scale, None).cast(a.dtype)
    return [decay] if b is None else [decay, b.widen().apply("sigmoid").cast(b.dtype)]


@operator("GatedRMSNorm", domain=MICROSOFT)
def gated_rms_norm(node: Node, x: Tensor, scale: Tensor, gate: Tensor) -> Tensor:
    """Each stretch of the last axis that is as long as the scale is normalised alone."""
    width = node.of_rank(scale, "the scale", 1).dims[0]
    heads, z = (split_axis(t.assume(x.dims, "the dims of the gate").widen(), -1, -1, width) for t in (x, gate))
    y = affine(heads * inverse_rms(heads, [-1], node.number("epsilon", 1e-5)), scale, None) * z.apply("sigmoid")
    y = y if node.choice("activation", "silu", "swish", "sigmoid") == "sigmoid" else y * z
    return y.cast(x.dtype).reshape(x.dims)


@operator("GatedAdd", domain=MICROSOFT, limits="no gate_weight")
def gated_add(node: Node, x: Tensor, y: Tensor, gate: Tensor) -> Tensor:
    return x + y.assume(x.dims, "the dims of the addend") * gate.assume([*x.dims[:-1], 1], "the dims of the gate")
