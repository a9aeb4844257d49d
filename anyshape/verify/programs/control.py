"""Branches, loops and recurrent networks."""

from __future__ import annotations

from onnx import TensorProto

from anyshape.compiler.dtype import DType
from anyshape.verify.programs.sample import Outputs, sample
from anyshape.verify.sketch import Sketch, Term

_CONTROLS = ((DType.i64, ()), (DType.bool, ()))


@sample("f32", "to_fp16")
def branch_on_data(g: Sketch) -> Outputs:
    x, w = g.input("rows", 16), g.weight(16, 16, terms=16)
    positive = g.ReduceMax(g.Slice(x, [0, 0], [1, 1]), keepdims=0) > 0
    then, otherwise = g.subgraph(lambda: [g.Relu(x @ w)]), g.subgraph(lambda: [x])
    return g.If(positive, then_branch=then, else_branch=otherwise) + x


@sample()
def branch_on_a_size(g: Sketch) -> Outputs:
    x = g.input("n", 3)
    then, otherwise = g.subgraph(lambda: [g.Concat(x, x, axis=0), x]), g.subgraph(lambda: [x.transpose(1, 0), g.Neg(x)])
    y, z = g.If(x.size(0) > 8, then_branch=then, else_branch=otherwise, results=2)
    return [g.Softmax(y), z]


@sample("f32", "f16")
def counted_loop(g: Sketch) -> Outputs:
    x, w = g.input("steps", "batch", 8), g.weight(8, 8, terms=32)

    def body(i: Term, going: Term, h: Term) -> list[Term]:
        return [going, h := g.Tanh(h @ w + g.Gather(x, i)), g.ReduceSum(h, [1])]

    graph = g.subgraph(body, *_CONTROLS, (g.dtype, ("batch", 8)))
    return g.Loop(g.Squeeze(x.size(0)), None, g.input("batch", 8), body=graph, results=2)


@sample("i64")
def while_loop_with_a_growing_state(g: Sketch) -> Outputs:
    x = g.Abs(g.input("n"))

    def body(i: Term, going: Term, seen: Term) -> list[Term]:
        total = g.ReduceSum(seen) + i + 1
        return [g.Squeeze(total) < 100_000, g.Concat(seen, total, axis=0), total]

    graph = g.subgraph(body, *_CONTROLS, (DType.i64, ("length",)))
    return g.Loop(None, g.constant(True, DType.bool), x, body=graph, results=2)


@sample()
def branch_in_a_loop_in_a_loop(g: Sketch) -> Outputs:
    x, state = g.input("n", 4), (g.dtype, ("n", 4))

    def inner(j: Term, going: Term, h: Term) -> list[Term]:
        then, otherwise = g.subgraph(lambda: [h * 0.5]), g.subgraph(lambda: [h + x])
        return [going, g.If(g.Equal(g.Mod(j, 2), 0), then_branch=then, else_branch=otherwise)]

    def outer(i: Term, going: Term, a: Term, b: Term) -> list[Term]:
        return [going, b, g.Loop(i, None, a, body=g.subgraph(inner, *_CONTROLS, state))]

    graph = g.subgraph(outer, *_CONTROLS, state, state)
    return g.Loop(g.constant(5, DType.i64), None, x, g.Neg(x), body=graph, results=2)


@sample()
def scan(g: Sketch) -> Outputs:
    row = (g.dtype, ("batch",))
    graph = g.subgraph(lambda total, a, b: [total * 0.5 + a * b, total - a], row, row, row)
    x, y = g.input("steps", "batch"), g.input("batch", "steps")
    ways = {
        "scan_input_axes": [0, 1],
        "scan_input_directions": [0, 1],
        "scan_output_axes": [1],
        "scan_output_directions": [1],
    }
    return g.Scan(g.input("batch"), x, y, body=graph, num_scan_inputs=2, results=2, **ways)


@sample("f32", "f16", op="LSTM", direction="forward")
@sample(op="LSTM", direction="bidirectional")
@sample("f32", "to_fp16", op="GRU", direction="reverse")
@sample(op="RNN", direction="forward")
def recurrent(g: Sketch, op: str, direction: str) -> Outputs:
    count, width = 1 + (direction == "bidirectional"), 12 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    weights = g.weight(count, width, 5, terms=5), g.weight(count, width, 12, terms=48), g.weight(count, 2 * width)
    cell = {"RNN": g.RNN, "GRU": g.GRU, "LSTM": g.LSTM}[op]
    x, start = g.input("steps", "batch", 5), g.input(count, "batch", 12)
    return cell(x, *weights, None, start, hidden_size=12, direction=direction, results=2)


@sample("to_fp16", op="LSTM", size=100)
@sample("to_fp16", op="GRU", size=500)
@sample("to_fp16", op="RNN", size=24)
def recurrent_with_lengths(g: Sketch, op: str, size: int) -> Outputs:
    width, x = size * {"RNN": 1, "GRU": 3, "LSTM": 4}[op], g.input("steps", "batch", 8)
    weights = g.weight(2, width, 8, terms=8), g.weight(2, width, size, terms=4 * size), g.weight(2, 2 * width)
    lengths = g.Cast(
        g.Min(g.Range(g.constant(0, DType.i64), g.Squeeze(x.size(1)), 1) + 1, x.size(0)), to=TensorProto.INT32
    )
    cell = {"RNN": g.RNN, "GRU": g.GRU, "LSTM": g.LSTM}[op]
    flags = {"linear_before_reset": 1} if op == "GRU" else {}
    y, last = cell(x, *weights, lengths, hidden_size=size, direction="bidirectional", results=2, **flags)
    return [y, last @ g.weight(size, 8, terms=size)]
