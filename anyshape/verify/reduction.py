"""Shrinking a failing ONNX model and its sizes, while it goes on failing."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from anyshape.api.compilation import OnnxSource, parse_onnx
from anyshape.api.model import Model, build_of
from anyshape.api.recipe import Recipe
from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Port
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.errors import Error
from anyshape.frontend.loading import load_model
from anyshape.frontend.ordering import needed_nodes, reads
from anyshape.ops.folding import constant_value
from anyshape.targets import signature
from anyshape.verify.harness import Harness, Trial, typed
from anyshape.verify.inputs import Feeds
from anyshape.verify.references import Reference, interpreted
from anyshape.verify.sizes import SizeSpace

SECONDS = 300  # after which the smallest failure so far is the result


@dataclass(frozen=True)
class Reproducer:
    """A model, and a trial in which it fails."""

    proto: onnx.ModelProto
    harness: Harness
    model: Model
    trial: Trial

    def write(self, folder: Path) -> None:
        """In the layout of ONNX's own test data."""
        (data := folder / "test_data_set_0").mkdir(parents=True, exist_ok=True)
        onnx.save(self.proto, folder / "model.onnx")
        program = self.harness.program
        inputs, outputs = typed(self.trial.inputs, program.inputs), self.harness.reference.run(self.trial.inputs)
        for role, ports, arrays in (("input", program.inputs, inputs), ("output", program.outputs, outputs)):
            for position, (port, array) in enumerate(zip(ports, typed(arrays, ports))):
                onnx.save_tensor(numpy_helper.from_array(array, port.name), data / f"{role}_{position}.pb")


def reduce(source: OnnxSource, harness: Harness, recipe: Recipe, model: Model, failure: Trial) -> Reproducer:
    """The sizes shrink first, since that makes every later try cheaper; then the graph; then the sizes again."""
    file, deadline = load_model(source), time.monotonic() + SECONDS
    proto = onnx.ModelProto()
    proto.CopyFrom(file.proto)
    if file.path:
        onnx.load_external_data_for_model(proto, str(file.path.parent))
    best = _with_smaller_sizes(Reproducer(proto, harness, model, failure), deadline)
    cutter = _Cutter(best)

    def attempt(nodes: Sequence[onnx.NodeProto]) -> bool:
        nonlocal best
        found = _failing(*cutter.cut(nodes), harness, recipe) if time.monotonic() < deadline else None
        best = found or best
        return found is not None

    _minimise(cutter.nodes, attempt)
    return _with_smaller_sizes(best, deadline + SECONDS / 10)


def _minimise(nodes: list[onnx.NodeProto], fails: Callable[[Sequence[onnx.NodeProto]], bool]) -> None:
    """Delta debugging: drop runs of nodes, halving their length whenever none can go."""
    length = len(nodes)
    while len(nodes) > 1:
        length, before = max(1, min(length, len(nodes)) // 2), len(nodes)
        for start in reversed(range(0, before, length)):
            if (rest := nodes[:start] + nodes[start + length :]) and fails(rest):
                nodes = rest
        if length == 1 and len(nodes) == before:
            return


def _failing(proto: onnx.ModelProto, arrays: Mapping[str, Array], like: Harness, recipe: Recipe) -> Reproducer | None:
    try:
        program = parse_onnx(proto)
        reference = Reference.named(like.reference.name, program, proto)
        harness = Harness(program, reference, like.tolerance, Feeds(program, seed=like.feeds.seed), SizeSpace(program))
        model, inputs = recipe.compile(program), [arrays[port.name] for port in program.inputs]
        sizes = signature.bind(program.inputs, [x.shape for x in inputs])
    except Error:  # the cut left something that cannot be a model, such as axes that are an input
        return None
    trial = harness.judge(model, sizes, typed(inputs, build_of(model).program.inputs))
    return Reproducer(proto, harness, model, trial) if trial.faults else None


def _with_smaller_sizes(case: Reproducer, deadline: float) -> Reproducer:
    space, shrunk = case.harness.space, True
    while shrunk:
        shrunk = False
        for symbol in space.free:
            now = case.trial.sizes
            for value in sorted({1, 2, 3, now[symbol] // 2, now[symbol] - 1} & set(range(1, now[symbol]))):
                sizes = space.near({**now, symbol: value})
                if sizes is None or sum(sizes.values()) >= sum(now.values()) or time.monotonic() > deadline:
                    continue
                if (trial := case.harness.trial(case.model, sizes)).faults:
                    case, shrunk = replace(case, trial=trial), True
                    break
    return case


class _Cutter:
    """Makes models of some of a model's nodes. What the others computed becomes an input, or an initialiser."""

    def __init__(self, case: Reproducer) -> None:
        self.proto, graph = case.proto, case.proto.graph
        self.nodes = needed_nodes(graph.node, [y.name for y in graph.output])
        self.stored = {x.name: x for x in graph.initializer}
        self.ports = {port.name: port for port in case.harness.program.inputs}
        inputs = typed(case.trial.inputs, case.harness.program.inputs)
        self.values = dict(zip(self.ports, inputs))
        self.wanted = {y.name for y in graph.output} | {name for node in self.nodes for name in reads(node)}
        made = [name for node in self.nodes for name in node.output if name in self.wanted]
        program = parse_onnx(self._model(self.nodes, list(self.ports), [onnx.ValueInfoProto(name=y) for y in made]))
        self.ports |= {port.name: port for port in program.outputs}
        self.values |= dict(zip(made, interpreted(program)(inputs)))
        self.constant = {name for name, x in zip(made, program.main.outputs) if constant_value(x) is not None}

    def cut(self, nodes: Sequence[onnx.NodeProto]) -> tuple[onnx.ModelProto, dict[str, Array]]:
        made = dict.fromkeys(name for node in nodes for name in node.output if name in self.wanted)
        read = dict.fromkeys(name for node in nodes for name in reads(node))
        results = {y.name for y in self.proto.graph.output}
        outputs = [_described(self.ports[name]) for name in made if name not in read or name in results]
        outside = [name for name in read if name not in made and name in self.ports]
        model = self._model(nodes, [name for name in outside if name not in self.constant], outputs)
        model.graph.initializer.extend(
            numpy_helper.from_array(self.values[x], x) for x in outside if x in self.constant
        )
        return model, self.values

    def _model(
        self, nodes: Sequence[onnx.NodeProto], inputs: Sequence[str], outputs: Sequence[onnx.ValueInfoProto]
    ) -> onnx.ModelProto:
        read = {name for node in nodes for name in reads(node)}
        stored = [tensor for name, tensor in self.stored.items() if name in read]
        graph = helper.make_graph(nodes, "reduced", [_described(self.ports[name]) for name in inputs], outputs, stored)
        graph.sparse_initializer.extend(x for x in self.proto.graph.sparse_initializer if x.values.name in read)
        like = self.proto
        return helper.make_model(
            graph, opset_imports=like.opset_import, functions=like.functions, ir_version=max(like.ir_version, 4)
        )


def _described(port: Port) -> onnx.ValueInfoProto:
    def stated(dim: Dim) -> int | str:
        return dim if isinstance(dim, int) else dim.name if isinstance(dim, Symbol) else str(dim)

    code = helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype))
    return helper.make_tensor_value_info(port.name, code, [stated(dim) for dim in port.dims])
