"""Choosing the largest subgraphs that compile."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from onnx import TensorProto

from anyshape.frontend.ordering import node_name
from anyshape.provider.graph import Graph, Node
from anyshape.provider.sessions import local_functions
from anyshape.provider.subgraph import Subgraph, cause_of

_log = logging.getLogger("anyshape")


def convex_groups(nodes: Sequence[Node], refused: Container[Node]) -> list[list[Node]]:
    """The other nodes in as few groups as can be, such that no path leaves a group and comes back to it.

    A group is a stage: the most times that any path to a node passes from one of ours to a refused one. A node then
    moves to the last stage that its readers allow, so that a weight is decoded, and a shape read, where it is used.
    """
    maker = {name: node for node in nodes for name in node.writes}
    readers: dict[Node, list[Node]] = defaultdict(list)
    stage: dict[Node, int] = {}
    for node in nodes:
        sources = [maker[name] for name in node.reads if name in maker]
        stage[node] = max((stage[x] + (node in refused and x not in refused) for x in sources), default=0)
        for source in sources:
            readers[source].append(node)
    groups: dict[int, list[Node]] = defaultdict(list)
    for node in reversed(nodes):
        if node not in refused:
            stage[node] = min((stage[x] - (x in refused) for x in readers[node]), default=stage[node])
            groups[stage[node]].append(node)
    return [groups[number][::-1] for number in sorted(groups)]


def claims(graph: Graph, options: Mapping[str, Any]) -> Iterator[tuple[list[Node], Subgraph]]:
    """The subgraphs that we take, compiled. One whose failure names a node is tried again without that node."""
    # onnxruntime offers a body before the graph around it, where we would rather take the whole node. Nor can it
    # inline an op such as SequenceMap once we have claimed a part of its body.
    if (parent := graph.parent()) and not (parent.obstacle and parent.proto.op_type in ("If", "Loop", "Scan")):
        return
    refused = [node for node in graph.nodes if node.obstacle]
    if refused and not local_functions().isdisjoint((node.proto.domain, node.proto.op_type) for node in refused):
        return  # onnxruntime will inline them and ask again, so compiling what lies between the calls would be wasted
    for node in refused:
        _log.info("onnxruntime runs %s: %s", node.label, node.obstacle)
    pending = convex_groups(graph.nodes, set(refused))
    while pending:
        inputs, outputs = _boundary(graph, group := pending.pop())
        if opaque := {name for name in (*inputs, *outputs) if not _can_cross(graph, name)}:
            _log.info("onnxruntime runs the nodes next to %s, whose types cannot pass", ", ".join(sorted(opaque)))
            pending += convex_groups(group, {x for x in group if not opaque.isdisjoint(x.reads + x.writes)})
        elif outputs:
            try:
                subgraph = Subgraph(graph.serialised(group, inputs, outputs), _narrowed(options, graph, inputs))
            except Exception as error:  # even a fault of our own must not cost the application its session
                cause = cause_of(error)
                culprits = _named_in(cause, group) or set(group)
                _log.warning("anyshape leaves %d of %d nodes to onnxruntime: %s", len(culprits), len(group), cause)
                pending += convex_groups(group, culprits)
            else:
                _log.info("anyshape takes %d of %d nodes, on %s", len(group), len(graph.nodes), subgraph.model.target)
                yield group, subgraph


def _boundary(graph: Graph, group: Sequence[Node]) -> tuple[list[str], list[str]]:
    """The values that a group takes at run time, and those of its own that anything else reads."""
    members, made = set(group), [name for node in group for name in node.writes]
    wanted = {name for node in graph.nodes if node not in members for name in node.reads}.union(graph.outputs)
    known = graph.constants.keys() | made
    inputs = dict.fromkeys(name for node in group for name in node.reads if name not in known)
    return list(inputs), [name for name in made if name in wanted]


def _narrowed(options: Mapping[str, Any], graph: Graph, inputs: Sequence[str]) -> dict[str, Any]:
    """The options speak of the whole model, of whose inputs and symbols a subgraph may have only some."""
    input_dims = {name: dims for name, dims in (options.get("input_dims") or {}).items() if name in inputs}
    declared = {name: [dim.dim_param for dim in graph.types[name].tensor_type.shape.dim] for name in inputs}
    symbols = {dim or f"{name}_{at}" for name, dims in (declared | input_dims).items() for at, dim in enumerate(dims)}
    dims = {name: bounds for name, bounds in (options.get("dims") or {}).items() if name in symbols}
    narrowed = {**options, "dims": dims, "input_dims": input_dims}
    if given := options.get("calibration"):
        samples = [{name: sample[name] for name in inputs} for sample in given if sample.keys() >= set(inputs)]
        narrowed["calibration"] = samples or None
        if not samples:
            _log.warning("no calibration sample has all of %s, so that subgraph is not calibrated", ", ".join(inputs))
    return narrowed


def _can_cross(graph: Graph, name: str) -> bool:
    """Sequences, and elements narrower than the IR's, may only pass between two of our nodes."""
    return TensorProto.FLOAT <= graph.types[name].tensor_type.elem_type <= TensorProto.BFLOAT16


def _named_in(message: str, group: Sequence[Node]) -> set[Node]:
    """The nodes at which the importer stopped. It names each first on a line, before any that is nested in it."""
    names = set(re.findall(r"^.*?node '(.*?)'(?: \(| and |$)", message, re.MULTILINE))
    return {node for node in group if node_name(node.proto) in names}
