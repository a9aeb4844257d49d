"""Tensors, the steps of a build, and the serialised forms."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from graph import cases, image_cases, sequence_cases

import anyshape
from anyshape.graph import BuildPlanPolicy, DataType, Graph, HeuristicMode
from anyshape.graph.nodes.operation import OPERATIONS
from anyshape.graph.nodes.pointwise import METHODS

SAVED = Path(__file__).parent / "saved"
STEPS = ["validate", "build_operation_graph", "create_execution_plans", "check_support", "build_plans"]


def tiny(target="cpu"):
    """What the files in saved/ hold. They are never made again: a new format version adds files."""
    g = Graph("tiny", target=target, is_override_shape_enabled=True)
    x, gain = g.tensor([4, 3], [1, 4], name="x", uid=1), g.tensor(uid=2).set_value(2.0).set_is_pass_by_value(True)
    g.relu(g.mul(x, gain), upper_clip=math.inf).set_output(True).set_uid(3)
    return g


def check_tiny(g):
    x, y = np.float32([[1, -2, 3], [-4, 5, 6]]), np.empty((2, 3), np.float32)
    g.execute({1: x.T.copy(), 3: y}, override_uids=[1, 3], override_shapes=[(2, 3)] * 2)
    assert y.tolist() == [[2, 0, 6], [0, 10, 12]]


def test_a_call_out_of_order_names_the_missing_step():
    g = tiny()
    for at, step in enumerate(STEPS):
        calls = [getattr(g, later) for later in STEPS[at + 1 :]] + [g.get_workspace_size, lambda: g.execute({})]
        for call in calls:
            with pytest.raises(anyshape.Error, match=rf"needs {step}\(\)"):
                call()
        assert (g.get_execution_plan_count() > 0) == (at > 2)
        getattr(g, step)()
    check_tiny(g)
    with pytest.raises(anyshape.Error, match="no plan 7"):
        g.build_plan_at_index(7)


def test_a_change_undoes_the_build_and_what_was_inferred():
    g = tiny("ref")
    g.build([HeuristicMode.A, HeuristicMode.FALLBACK])
    x, y = (g.get_tensors_by_uid()[uid] for uid in (1, 3))
    assert (y.get_dim(), y.get_stride(), y.get_data_type()) == ([4, 3], [3, 1], DataType.FLOAT)
    x.set_dim([2, 3])
    with pytest.raises(anyshape.Error, match=r"needs validate\(\)"):
        g.execute({})
    g.validate()
    assert y.get_dim() == [2, 3]


def test_the_workspace_holds_the_intermediate_tensors():
    g = Graph(target="cpu")
    x = g.tensor([64, 64])
    y = g.matmul(g.matmul(x, x), x).set_output(True)
    g.build()
    g.build_plans(BuildPlanPolicy.ALL)
    assert g.get_autotune_workspace_size() >= g.get_workspace_size() >= 64 * 64 * 4
    pack = {x: np.ones((64, 64), np.float32), y: np.zeros((64, 64), np.float32)}
    with pytest.raises(anyshape.Error, match="workspace is too small"):
        g.execute(pack, np.empty(g.get_workspace_size() - 1, np.uint8))
    g.execute(pack, np.empty(g.get_workspace_size(), np.uint8))
    assert (pack[y] == 4096).all()


def test_uids_and_names():
    g = Graph(target="ref")
    a, b = g.tensor([2], name="a", uid=2), g.tensor([2], name="b")
    y = g.add(a, b).set_output(True).set_uid(2)
    for call in (g.validate, g.check_tensor_uids_set):
        with pytest.raises(anyshape.Error, match="both have the uid 2"):
            call()
    y.set_uid(0)
    with pytest.raises(anyshape.Error, match="no uid is set on tensor 'b'"):
        g.check_tensor_uids_set()
    assert g.get_tensors_by_name() == {"a": a, "b": b} and g.get_tensors_by_uid() == {2: a, 0: y}
    g.build()
    g.check_tensor_uids_set()
    assert g.get_tensors_by_uid() == {2: a, 1: b, 0: y}


def test_the_states_of_a_scalar():
    def state():
        flags = x.get_is_pass_by_value(), x.get_is_runtime_pass_by_value(), x.get_has_compile_time_constant()
        return *flags, x.get_value_variant(), x.get_compile_time_constant(), x.get_pass_by_value()

    x = Graph().tensor([1])
    assert state() == (False, False, False, None, None, None)
    x.set_compile_time_constant(3)
    assert state() == (True, False, True, 3, 3, None) and x.get_data_type() is DataType.INT64
    x.set_is_pass_by_value(True)
    assert state() == (True, True, False, 3, None, 3)
    x.set_as_runtime_parameter()
    assert state() == (True, True, False, None, None, None)
    x.set_value(4).clear_value()
    assert state() == (False, False, False, None, None, None)
    for value, data_type in [(300, "uint8"), (0.5, "int32"), (math.nan, "int64"), ("1", "float"), (2, "boolean")]:
        with pytest.raises(anyshape.Error, match="the value of"):
            x.set_value(value, data_type)


def test_scalars_of_every_type_as_constants_defaults_and_parameters():
    values = {"FLOAT": 0.5, "DOUBLE": 0.1, "HALF": 1.5, "BFLOAT16": -2.0, "INT8": -7, "UINT8": 200}
    values |= {"INT32": 2**30 + 1, "INT64": 2**60 + 1, "BOOLEAN": True}
    g, pack, results = Graph(target="cpu"), {}, []
    for name, value in values.items():
        constant, default = (g.tensor().set_value(value, name) for _ in range(2))
        pack[parameter := g.tensor([1], data_type=name, is_pass_by_value=True)] = value
        assert type(constant.get_compile_time_constant()) is type(value)
        for x in (constant, default.set_is_pass_by_value(True), parameter):
            y = g.identity(x, compute_data_type=name).set_data_type(name).set_output(True)
            pack[y] = np.zeros(1, DataType[name].value.numpy)
            results.append((pack[y], value))
    assert Graph.deserialize(g.serialize("json")) == g
    g.build()
    g.execute(pack)
    assert [y.item() for y, _ in results] == [value for _, value in results]
    with pytest.raises(anyshape.Error, match="compile-time constant"):
        g.execute(pack | {constant: False})


@pytest.mark.parametrize("form", ["json", "binary"])
def test_every_node_survives_serialisation(form):
    g = Graph("all", "half", target="ref")
    for case in (cases.CASES | image_cases.CASES | sequence_cases.CASES).values():
        case.describe(g)
    assert {node.operation.name for node in g._nodes} | {"dropout", "dropout_backward", *METHODS} == set(OPERATIONS)
    x = g.tensor([1, 1, 2, 2], ragged_offset=g.tensor([2])).set_alignment(64)
    g.sdpa(x, x, x, attn_scale=g.tensor().set_value(math.nan), dropout=(0.5, x, 3), name="last")
    copy = Graph.deserialize(g.serialize(form))
    assert copy == g and copy.serialize(form) == g.serialize(form)


def test_logical_equality_ignores_the_build_and_nothing_else():
    g, built = tiny("ref"), tiny("ref")
    built.build()
    assert g.logically_equals(built) and g != built and g == tiny("ref") and g != tiny("cpu")
    assert Graph.deserialize(built.serialize()) == g
    for change in [
        lambda g: g.set_compute_data_type("double"),
        lambda g: g.set_override_shape_enabled(False),
        lambda g: g.get_tensors_by_uid()[1].set_stride([3, 1]),
        lambda g: g.get_tensors_by_uid()[2].set_value(2.0),
        lambda g: g.neg(g.get_tensors_by_uid()[3]),
    ]:
        change(other := tiny("ref"))
        assert not g.logically_equals(other)
    assert not g.logically_equals(Graph.deserialize(g.serialize("json").replace('"inf"', '"-inf"')))


def test_a_compiled_plan_comes_back_ready_and_without_a_compile(target, monkeypatch):
    g = tiny(target)
    g.build()
    g.build_plan_at_index(g.get_execution_plan_count() - 1)
    monkeypatch.setattr(type(g._plans.compiled.target), "build", None)
    copy = Graph.from_compiled_plan_binary(g.to_compiled_plan_binary())
    assert copy == g
    check_tiny(copy)


@pytest.mark.parametrize("name", ["graph-1.json", "graph-1.bin", "plan-1.bin"])
def test_what_the_first_release_saved_still_opens(name):
    g = (Graph.from_compiled_plan_binary if "plan" in name else Graph.deserialize)((SAVED / name).read_bytes())
    assert g.logically_equals(tiny())
    g.build()
    check_tiny(g)


def before_new_options():
    """What saved/plan-1-options.bin holds: nodes that have gained arguments since, and sizes that an output sets."""
    g = Graph(target="ref", is_override_shape_enabled=True)
    image = (
        g.conv_dgrad(g.tensor([1, 1, 4], uid=1), g.tensor([1, 1, 2], uid=2), stride=[2]).set_dim([1, 1, 9]).set_uid(3)
    )
    g.reduction(g.softmax(image), "max").set_dim([1, 1, 1]).set_output(True).set_uid(4)
    return g


def test_a_plan_from_before_its_nodes_gained_arguments_still_runs():
    g, y = Graph.from_compiled_plan_binary((SAVED / "plan-1-options.bin").read_bytes()), np.empty(1, np.float32)
    assert g.logically_equals(before_new_options())
    pack = {1: np.zeros(2, np.float32), 2: np.ones(2, np.float32), 4: y}
    g.execute(pack, override_uids=[1, 3], override_shapes=[(1, 1, 2), (1, 1, 5)])
    assert y[0] == np.float32(1 / 5)


def test_damaged_data_is_refused():
    text, binary = tiny().serialize("json"), tiny().serialize()
    for data, message in [
        (b"", "malformed"),
        ("[]", "malformed"),
        ("{}", "not a serialised"),
        (None, "str or bytes"),
        (binary[:-5], "cut short"),
        (binary.replace(b"relu", b"tanh"), "checksum"),
        (json.dumps(json.loads(text) | {"version": 2}), "version 2"),
        (text.replace('"relu"', '"build"'), "malformed"),
        (text.replace('"tensor": 1', '"tensor": 99'), "malformed"),
        (text.replace('"alpha1": 1.0', '"alpha1": "one"'), "must be a number"),
    ]:
        with pytest.raises(anyshape.Error, match=message):
            Graph.deserialize(data)
    with pytest.raises(anyshape.Error, match="no compiled plan"):
        Graph.from_compiled_plan_binary(binary)


def test_the_manual_runs_and_names_all_that_is_offered():
    text, names = (Path(__file__).parents[2] / "docs/graph-api.md").read_text(), {}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.M | re.S):
        exec(block, names)
    offered = {
        re.sub("^[gs]et_|_backward$", "", name) for name in [*dir(Graph), *dir(anyshape.graph.Tensor), *OPERATIONS]
    }
    assert [x for x in [*offered, *anyshape.graph.__all__] if not x.startswith("_") and x not in text] == []
