"""Graphs of any number of nodes, in the forms that make a careless pass quadratic or recursive."""

import numpy as np
import onnx
from onnx import helper


def model(nodes, outputs, dims=("n", 8)):
    constants = {
        "w": np.eye(8, dtype=np.float32)[::-1],
        "half": np.float32(0.5),
        "last": np.array([-1]),
        "halves": np.array([2, -1]),
        "rows": np.array([-1, 8]),
    }
    graph = helper.make_graph(
        [helper.make_node(op, inputs, [output], **attributes) for op, inputs, output, attributes in nodes],
        "graph",
        [helper.make_tensor_value_info("v0", onnx.TensorProto.FLOAT, dims)],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def repeating(count, *steps):
    """A chain that goes round `steps`. Each is an op, its inputs after the first, and its attributes."""
    nodes = []
    for at in range(count):
        op, others, attributes = steps[at % len(steps)]
        inputs = [f"v{max(at - x, 0)}" if isinstance(x, int) else x for x in (0, *others)]
        nodes.append((op, inputs, f"v{at + 1}", attributes))
    return nodes


def chain(count):
    return model(repeating(count, ("Sin", [], {}), ("Add", [1], {}), ("Mul", ["half"], {})), [f"v{count}"])


def layers(count):
    steps = ("MatMul", ["w"], {}), ("Tanh", [], {}), ("Add", [2], {}), ("Softmax", [], {})
    return model(repeating(count, *steps), [f"v{count}"])


def views(count):
    steps = ("Transpose", [], {}), ("Reshape", ["halves"], {}), ("Transpose", [], {}), ("Reshape", ["rows"], {})
    return model(repeating(count, *steps), [f"v{count}"])


def shuffles(count):
    steps = (
        ("Transpose", [], {}),
        ("Reshape", ["halves"], {}),
        ("Sin", [], {}),
        ("Transpose", [], {}),
        ("Reshape", ["rows"], {}),
    )
    return model(repeating(count, *[("MatMul", ["w"], {}), *steps * 20]), [f"v{count}"])


def scaled_attention(count):
    y = f"v{count}"
    tail = [("Transpose", ["v0"], "k", {}), ("MatMul", [y, "k"], "s", {}), ("Softmax", ["s"], "p", {})]
    return model(
        [*repeating(count, ("Mul", ["half"], {}), ("Div", ["half"], {})), *tail, ("MatMul", ["p", "v0"], "y", {})],
        ["y"],
    )


def all_alive(count):
    """Every product is needed again after the last is made."""
    half = count // 2
    sums = [("MatMul", [f"s{at - 1}" if at else "v0", f"v{half - at}"], f"s{at}", {}) for at in range(half)]
    return model([*repeating(half, ("MatMul", ["w"], {})), *sums], [f"s{half - 1}"], (8, 8))


def one_wide_concat(count):
    nodes = repeating(count, ("Sin", [], {}))
    return model([*nodes, ("Concat", [node[2] for node in nodes], "y", {"axis": 0})], ["y"])


FORMS = [chain, layers, views, shuffles, scaled_attention, all_alive, one_wide_concat]
