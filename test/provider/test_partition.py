"""What the provider takes, and what it leaves to onnxruntime."""

from types import SimpleNamespace

import networkx as nx
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import normal, onnx_model

import anyshape
from anyshape.provider import partition, subgraph
from anyshape.provider.graph import Node


def with_domains(model, *domains):
    model.opset_import.extend(onnx.helper.make_opsetid(domain, 1) for domain in domains)
    return model


@pytest.fixture
def compiled(monkeypatch):
    """The models that the provider hands to the compiler."""
    models, compile = [], subgraph.compile
    monkeypatch.setattr(subgraph, "compile", lambda x, **k: models.append(onnx.load_from_string(x)) or compile(x, **k))
    return models


def test_strings_and_classical_ops_are_left_to_onnxruntime(Session, caplog):
    graph = """(string[n] words) => (string[n, 1] labels, float[n, 4] scores) {
        ids = ai.onnx.ml.CategoryMapper<cats_strings = ["a", "b"], cats_int64s = [1, 2], default_int64 = 0>(words)
        rows = Gather(table, ids)
        squashed = Tanh(rows)
        normed = ai.onnx.ml.Normalizer<norm = "L2">(squashed)
        scores = Add(normed, rows)
        best = ArgMax<axis = 1>(scores)
        labels = Cast<to = 8>(best)
    }"""
    session = Session(with_domains(onnx_model(graph, table=normal(3, 4)), "ai.onnx.ml"))
    assert session.ours == [["Add", "ArgMax"], ["Gather", "Tanh"]] and "leaves" not in caplog.text
    for words in (["b", "?", "a"], ["a"]):
        session.check(words=np.array(words, object))


def test_a_weight_is_decoded_in_the_subgraph_that_uses_it(Session):
    graph = """(float[n, 4] x) => (float[n, 4] y) {
        weight = DequantizeLinear(stored, scale)
        first = Relu(x)
        normed = ai.onnx.ml.Normalizer<norm = "L1">(first)
        y = Mul(normed, weight)
    }"""
    model = onnx_model(graph, stored=np.arange(4, dtype=np.int8), scale=np.float32(0.5))
    session = Session(with_domains(model, "ai.onnx.ml"))
    assert session.ours == [["DequantizeLinear", "Mul"], ["Relu"]]
    session.check(x=normal(3, 4) + 1)


@given(st.lists(st.tuples(st.booleans(), st.sets(st.integers(0, 11), max_size=3)), min_size=1, max_size=12))
def test_fusing_the_groups_makes_no_cycle_and_no_fewer_would_do(described):
    nodes = [
        Node(at, SimpleNamespace(), tuple(str(x) for x in reads if x < at), (str(at),), "refused" * refused)
        for at, (refused, reads) in enumerate(described)
    ]
    groups = partition.convex_groups(nodes, {node for node in nodes if node.obstacle})
    assert sorted(node.handle for group in groups for node in group) == [x.handle for x in nodes if not x.obstacle]
    edges = [(nodes[int(name)], node) for node in nodes for name in node.reads]
    fused = {node: group[0] for group in groups for node in group}
    merged = [(fused.get(a, a), fused.get(b, b)) for a, b in edges]
    assert nx.is_directed_acyclic_graph(nx.DiGraph((a, b) for a, b in merged if a is not b))
    exits = nx.DiGraph([(a, b, {"weight": not a.obstacle and bool(b.obstacle)}) for a, b in edges])
    assert len(groups) <= 1 + nx.dag_longest_path_length(exits)


def test_a_node_that_the_importer_refuses_is_left_alone_with_a_warning(Session, caplog):
    graph = """(float[n, 4] x) => (float[n, 4] y) {
        a = Relu(x)
        row = ReduceMax<keepdims = 0>(a, first)
        best = ArgMax(row)
        axis = Mod(best, two)
        column = ReduceSum(a, axis)
        y = Sub(a, column)
    }"""
    session = Session(onnx_model(graph, first=np.array([0]), two=np.array([2])))
    assert session.ours == [["ArgMax", "Mod", "ReduceMax", "Relu"], ["Sub"]]
    assert "leaves 1 of 6 nodes to onnxruntime: node 'column' (ReduceSum): the axes must be known" in caplog.text
    for seed in range(3):
        session.check(x=normal(3, 4, seed=seed))


def test_a_fault_in_the_compiler_leaves_the_subgraph_with_a_warning(Session, caplog, monkeypatch):
    monkeypatch.setattr(anyshape.Model, "__init__", lambda *_, **__: 1 / 0)
    session = Session(onnx_model("(float[n] x) => (float[n] y) { a = Asinh(x) y = Neg(a) }"))
    assert session.ours == [] and "leaves 2 of 2 nodes to onnxruntime: ZeroDivisionError" in caplog.text
    np.testing.assert_allclose(session.run(None, {"x": normal(3)})[0], -np.arcsinh(normal(3)), rtol=1e-5)


CONTROL = """(float[n, 3] x, bool flag, int64 count) => (float[n, 3] y) {{
    a = Relu(x)
    b = If(flag) <
        then_branch = then () => (float[n, 3] p) <float[3] own = {{1, 2, 3}}> {{ p = Mul(a, own) }},
        else_branch = else () => (float[n, 3] q) {{ q = Add(x, outer) }}
    >
    y = Loop(count, "", b) <body = body (int64 i, bool on, float[n, 3] s) => (bool still, float[n, 3] next) {{
        still = Identity(on)
        t = {}(s)
        next = Sub(t, a)
    }}>
}}"""


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("Sin", [["If", "Loop", "Relu"]]),
        ("ai.onnx.ml.Binarizer<threshold = 0.5>", [["Identity", "Sub"], ["If", "Relu"]]),
    ],
)
def test_control_flow_is_taken_whole_or_else_its_body_is_split(Session, op, expected):
    session = Session(with_domains(onnx_model(CONTROL.format(op), outer=normal(3)), "ai.onnx.ml"))
    assert session.ours == expected
    for flag, count in [(True, 3), (False, 1), (False, 0)]:
        session.check(x=normal(count + 1, 3), flag=np.array(flag), count=np.array(count))


def test_sequences_pass_only_between_nodes_of_one_side(Session):
    graph = """(float[2, n] x) => (seq(float[1, n]) mapped, float[1, n] y) {
        a = Abs(x)
        parts = SplitToSequence(a)
        mapped = SequenceMap(parts) <body = each (float[1, n] p) => (float[1, n] q) { q = Neg(p) }>
        second = SequenceAt(parts, one)
        y = Exp(second)
    }"""
    session = Session(onnx_model(graph, one=np.array(1)))
    assert {"Abs", "Exp"} <= {op for part in session.ours for op in part}
    session.check(x=normal(2, 5))


def test_a_models_own_functions_are_compiled_once_inlined(Session, compiled):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 20, "own" : 1]>
        main (float[n] x) => (float[n] y) { a = Relu(x) b = own.Twist(a) y = Sin(b) }
        <domain: "own", opset_import: ["" : 20]> Twist (p) => (q) { r = Exp(p) q = Cos(r) }""")
    session = Session(model)
    assert session.ours == [["Cos", "Exp", "Relu", "Sin"]] and len(compiled) == 1
    session.check(x=normal(4))


def test_the_compiler_gets_the_dims_weights_and_attributes_of_the_model(Session, compiled):
    graph = """(float[seq, batch, 2] x)
        => (float[seq, 2, batch, 3] y, int32[seq, batch, 2] filled, float16[?, ?, 2] z) {
        y = RNN<hidden_size = 3, direction = "bidirectional", activations = ["LeakyRelu", "Elu"],
                activation_alpha = [0.25, 0.75], clip = 1.5>(x, w, r)
        shape = Shape(x)
        filled = ConstantOfShape<value = int32[1] {-7}>(shape)
        swapped = Transpose<perm = [1, 0, 2]>(x)
        half = Cast<to = 10>(swapped)
        z = Mul(half, two)
    }"""
    session = Session(onnx_model(graph, w=normal(2, 3, 2), r=normal(2, 3, 3), two=np.float16([2, 2])))
    (model,) = compiled
    dims = model.graph.input[0].type.tensor_type.shape.dim
    assert [dim.dim_param or dim.dim_value for dim in dims] == ["seq", "batch", 2]
    assert [x.name for x in model.graph.input] == ["x"] and len(model.graph.node) == 6
    for shape in [(4, 1), (2, 5)]:
        session.check(x=normal(*shape, 2).astype(np.float16).astype(np.float32))


def test_an_initialiser_that_is_an_input_can_be_overridden(Session):
    session = Session(onnx_model("(float[n, 3] x, float[3] w) => (float[n, 3] y) { y = Mul(x, w) }", w=normal(3)))
    assert session.ours == [["Mul"]]
    session.check(x=normal(2, 3))
    session.check(x=normal(2, 3), w=normal(3, seed=1))
