"""A seeded share of the fuzzer of single nodes, proof that it can fail, and what it shows of the ops' schemas."""

import dis
import inspect
import os
from collections import defaultdict
from dataclasses import replace

import pytest

import anyshape
from anyshape.frontend.listing import supported_operators
from anyshape.frontend.node import Node
from anyshape.frontend.registry import OPERATORS
from anyshape.verify.fuzz.campaign import Campaign
from anyshape.verify.fuzz.nodes.samples import drawn_ops, random_sample
from anyshape.verify.fuzz.nodes.schemas import versions

IN_CI = os.environ.get("CI") == "true"
SUPPORTED = {op.full_name: op for op in supported_operators()}

# Their results are random or no tensors, or they hold graphs. Each family has tests of its own.
UNDRAWN_FAMILIES = {"control", "randomness", "sequences", "optionals"}
# The standard's own bodies define these, and onnxruntime has nothing else to compare with.
UNDRAWN = {"GroupedMatMul", "LinearAttention", "Pack", "Unpack", "ai.onnx.preview.FlexAttention"}
# onnxruntime runs these only on a GPU, so test_optimised_files.py compares them with the ops that they replace.
GPU_ONLY = "BiasAdd BiasSplitGelu GemmFastGelu GroupNorm NhwcConv RelativePositionBias SkipGroupNorm"
UNDRAWN |= {f"com.microsoft.{name}" for name in GPU_ONLY.split()}

HARMLESS = {  # why an op need not read an attribute: the ops, and the attributes
    "the weights' dims say the same": (
        "Conv ConvTranspose ConvInteger QLinearConv DeformConv BatchNormalization"
        " com.microsoft.FusedConv com.microsoft.QLinearConv",
        "kernel_shape spatial",
    ),
    "it allows less precision than we use": (
        "Attention Range GroupNormalization com.microsoft.QMoE",
        "softmax_precision stash_type accuracy_level",
    ),
    "Conv's own function reads it, or the weights' dims say the same": (
        "com.microsoft.NhwcConv",
        "kernel_shape auto_pad dilations group pads strides",
    ),
    "it only tunes a kernel": ("com.microsoft.LinearAttention", "chunk_size"),
    "it changes only the gradient": ("com.microsoft.MatMulBnb4", "training_mode"),
    "a sorted result serves either way": ("TopK", "sorted"),
    "the opsets that have it have no training mode": ("Dropout", "ratio"),
    "it only helps shape inference": (
        "SequenceEmpty Optional com.microsoft.EmbedLayerNormalization",
        "dtype type mask_index_type",
    ),
    "onnxruntime's results do not depend on it": ("com.microsoft.RotaryEmbedding", "is_packed_batching scale"),
    "it goes with an input, a flag or a type that is refused": (
        "Cast CastLike com.microsoft.Attention com.microsoft.GroupQueryAttention",
        "round_mode rotary_embedding_dim k_quant_type v_quant_type",
    ),
    "it is read, or refused, only for what is not drawn: fp8, strings, sparse tensors and a third layer": (
        "Cast CastLike QuantizeLinear Constant com.microsoft.QMoE",
        "saturate sparse_value value_string value_strings fc3_expert_weight_bits",
    ),
}


def outcomes(campaign, seeds):
    verdicts = campaign.run(seeds)
    assert not [verdict.detail for verdict in verdicts if verdict.outcome == "FAILED"]
    return [verdict.outcome for verdict in verdicts]


@pytest.mark.parametrize(
    "where, seeds", [("ref", range(1300 if IN_CI else 150)), ("cpu", range(0, 440, 7 if IN_CI else 40))]
)
def test_random_nodes_agree_with_onnxruntime(where, seeds):
    found = outcomes(Campaign(where, nodes=()), seeds)
    assert sum(outcome.startswith("passed") for outcome in found) > 0.8 * len(seeds)


def test_finds_an_attribute_that_the_importer_ignores(monkeypatch, tmp_path):
    op = OPERATORS["", "CumSum"]
    careless = replace(op, function=lambda node, *inputs: op.function(replace(node, attributes={}), *inputs))
    monkeypatch.setitem(OPERATORS, ("", "CumSum"), careless)
    verdicts = Campaign("ref", nodes=["CumSum"], save=tmp_path).run(range(8))
    failed = [seed for seed, verdict in enumerate(verdicts) if verdict.outcome == "FAILED"]
    assert failed and (tmp_path / str(failed[0]) / "test_data_set_0" / "input_0.pb").exists()


@pytest.mark.parametrize(
    "op, seed, cause",
    [
        ("QLinearConv", 23528, "run by neither peer"),  # at its other sizes
        ("QLinearConv", 25020, "along its depth"),
        ("GRU", 22431, "Softplus"),
        ("GRU", 25405, "Softplus"),
        ("Pow", 24519, "no defined cast"),
    ],
)
def test_a_fault_of_the_peers_excuses_a_node_but_not_a_wrong_result(op, seed, cause, monkeypatch):
    campaign, run = Campaign("ref", nodes=[op]), anyshape.Model.run
    assert cause in outcomes(campaign, [seed])[0]
    monkeypatch.setattr(anyshape.Model, "run", lambda model, feed: [y + 2 for y in run(model, feed)])
    assert campaign.run([seed])[0].outcome == "FAILED"


def test_every_supported_op_is_drawn():
    wanted = {name for name, op in SUPPORTED.items() if op.family not in UNDRAWN_FAMILIES and versions(name)}
    assert wanted - UNDRAWN - set(drawn_ops()) == set()


def asked_attributes(name, monkeypatch):
    """The attributes that an op's function looks up, on random nodes."""
    asked = set()

    class Watched(dict):
        def __contains__(self, key):
            return asked.add(key) or super().__contains__(key)

        def get(self, key, default=None):
            return asked.add(key) or super().get(key, default)

        def __iter__(self):
            return asked.update(self.keys()) or super().__iter__()

    plain, wanted = Node.__init__, {key for _, schema in versions(name) for key in schema.attributes}

    def watching(node, *arguments, **fields):
        plain(node, *arguments, **fields)
        node.attributes = Watched(node.attributes) if node.op_type == name.rpartition(".")[2] else node.attributes

    with monkeypatch.context() as patch:
        patch.setattr(Node, "__init__", watching)
        for seed in range(60):
            if wanted <= asked | harmless(name):
                break
            try:
                anyshape.parse_onnx(random_sample(seed, [name]).model)
            except anyshape.Error:
                continue
    return asked


def harmless(name):
    return {key for names, keys in HARMLESS.values() if name in names.split() for key in keys.split()}


def named_attributes(op):
    """For the ops that are not drawn: the texts in the file that defines them."""
    return set(inspect.getsource(inspect.getmodule(op.function)).split('"'))


def test_every_attribute_is_used_refused_or_harmless(monkeypatch):
    ignored = defaultdict(set)
    for op in OPERATORS.values():
        name = f"{op.domain}.{op.name}".lstrip(".")
        seen = asked_attributes(name, monkeypatch) if name in drawn_ops() else named_attributes(op)
        for _, schema in versions(name):
            ignored[name] |= set(schema.attributes) - seen - harmless(name)
    assert not [f"{name}: {sorted(keys)}" for name, keys in ignored.items() if keys]


def test_every_input_is_used_or_refused():
    """The registry refuses an input that the function has no parameter for, so it is enough that each is read."""
    unread = {
        f"{op.name}: {parameter.name}"
        for op in OPERATORS.values()
        for parameter in op.parameters
        if parameter.name not in loaded_names(op.function.__code__)
    }
    assert unread == set()


def loaded_names(code):
    loads = [x.argval for x in dis.get_instructions(code) if x.opname.startswith("LOAD_") and "CONST" not in x.opname]
    return {name for names in loads for name in (names if isinstance(names, tuple) else [names])}
