"""Walking a model's graphs and functions, and handing each node to the function that knows its op."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Instruction, Parameter, Program
from anyshape.compiler.kinds import Declared, Kind, Packing
from anyshape.compiler.symbolic import Symbol
from anyshape.errors import InputError, ModelError
from anyshape.frontend.choices import Choices
from anyshape.frontend.functions import domain_of, has_standard_body, opset_versions, schema_of, standard_body
from anyshape.frontend.limits import MAX_NESTING, MAX_NODES, MAX_RANK
from anyshape.frontend.loading import ModelFile, Source, load_model
from anyshape.frontend.node import NeedsValues, Node
from anyshape.frontend.ordering import needed_nodes, node_name, subgraphs
from anyshape.frontend.registry import OPERATORS
from anyshape.frontend.signature import DimBounds, InputDims, declared_inputs
from anyshape.frontend.tensors import code_of, dtype_of, is_narrow, stored_tensor, typed
from anyshape.frontend.values import Stack, TensorList, Value, mapped, nothing, packing_of, tensors_of
from anyshape.ops import folding
from anyshape.ops.tracing import Tensor, Tracer

OLDEST_OPSET = 7
_GUESSES = 4  # the most imports that are tried for one kind
_BLOCKED = "com.microsoft.nchwc."
_BLOCKED_ADVICE = """
  onnxruntime has reordered its weights for one processor, and the file does not say which.
  Use the original model, or save it with graph_optimization_level=ORT_ENABLE_EXTENDED."""


@dataclass(frozen=True)
class Imported:
    """A program, and the kind of input that it serves."""

    program: Program
    kind: Kind
    outputs: tuple[Packing, ...]  # of the model's outputs, among the program's
    is_contingent: bool  # it rests on a choice that ordinary inputs may well overturn


def import_model(
    source: Source | ModelFile,
    *,
    dims: DimBounds | None = None,
    input_dims: InputDims | None = None,
    values: Mapping[str, Array] | None = None,
) -> Program:
    """An ONNX model as a Program, for the kind of input that it declares.

    `dims` bounds or fixes symbols and `input_dims` restates inputs' dims. The inputs in `values` are taken to have
    those values, though they stay parameters; `NeedsValues` says when a model requires that.
    """
    file = load_model(source, weights_in_place=True)
    kind = Kind.declared(declared_inputs(file.proto, dims or {}, input_dims or {}))
    if unknown := [name for name in values or () if name not in {port.name for port in kind.inputs}]:
        raise InputError(f"values: the model has no input '{unknown[0]}'")
    copies = {name: np.array(value) for name, value in (values or {}).items()}
    return import_kind(file, replace(kind, values=copies)).program


def import_kind(file: ModelFile, kind: Kind, sizes: Mapping[Symbol, int] | None = None) -> Imported:
    """The program for a kind of input. `NeedsValues` says when the kind leaves too much open.

    The inputs in the kind's `values` stay parameters. A choice that the kind lacks follows from `sizes`, those of a
    run, or else is guessed. Where the model makes no sense under a guess, the latest guess is reversed.
    """
    graph, known, errors = file.proto.graph, dict(kind.choices), list[ModelError]()
    nodes = needed_nodes(graph.node, [y.name for y in graph.output], {port.name for port in kind.inputs})
    Model(file).check_support(nodes, opset_versions(file.proto.opset_import))
    while len(errors) < _GUESSES:
        choices = Choices(known, sizes or {})
        try:
            program, outputs = _traced(Model(file, choices), kind, nodes)
        except NeedsValues:
            raise
        except ModelError as error:
            if not (errors or choices.guessed or any(port.sequence for port in kind.inputs)):
                raise
            errors.append(error)
            if not choices.guessed:
                break
            known[choices.guessed[-1]] = not choices.made[choices.guessed[-1]]
        else:
            made = choices.guarded_in(program.main)
            return Imported(program, replace(kind, choices=made), outputs, bool(made.keys() - choices.remote))
    if sizes is None:
        raise NeedsValues([], f"{errors[0]}, unless its inputs bring other ranks")
    raise errors[0]


def _traced(model: Model, kind: Kind, nodes: Sequence[NodeProto]) -> tuple[Program, tuple[Packing, ...]]:
    graph, tracer = model.file.proto.graph, Tracer()
    scope = Scope(model, tracer, opset_versions(model.file.proto.opset_import))
    scope.values = {x.name: nothing(tracer) for x in graph.input if x.type.HasField("optional_type")}
    for port in kind.inputs:
        x = scope.values[port.name] = _input(tracer, port)
        if isinstance(x, Tensor) and port.name in kind.values:
            scope.values[port.name] = tracer.constant(kind.values[port.name], x.dtype)
        elif isinstance(x, Tensor):
            model.inputs[x.ins] = port.name
    model.symbols = sym.symbols(*(dim for x in tracer.build.parameters for dim in x.dims))
    outputs, named = scope.run_graph(graph, nodes), list[tuple[str, Tensor]]()
    for declared, value in zip(graph.output, outputs):
        for name, y in zip(packing_of(value).names(declared.name), tensors_of([value]), strict=True):
            try:
                stated = declared.type.tensor_type.elem_type
                dtype_of(stated if is_narrow(stated) else code_of(y))
            except ModelError as error:
                raise ModelError(f"output '{declared.name}': {error}") from None
            named.append((name, y))
    return tracer.program(named), tuple(map(packing_of, outputs))


def _input(tracer: Tracer, port: Declared) -> Value:
    if not port.ranked:
        hint = f"input_dims={{'{port.name}': [...]}} would state"
        raise NeedsValues([], f"input '{port.name}' has no declared rank, which {hint}")
    if len(port.dims) > MAX_RANK:
        raise ModelError(f"input '{port.name}' has rank {len(port.dims)}, and the limit is {MAX_RANK}")
    tensors = [tracer.parameter(x.name, DType.of(x.dtype), x.dims) for x in port.tensors]
    if (ragged := port.packing.ragged) is not None:
        return Stack(tensors[0], dict(zip(ragged, tensors[1:])))
    return TensorList(tensors) if port.sequence else tensors[0]


@cache
def _unsupported(domain: str, op_type: str, opset: int | None) -> str | None:
    """How to name an op in the error, if it cannot be imported."""
    op = f"{domain}.{op_type}" if domain else str(op_type)
    if (domain, op_type) not in OPERATORS and not has_standard_body(domain, op_type, opset or 1):
        return op
    if not domain and opset is None:
        return f"{op}, as the model imports no opset of the default domain"
    if not domain and opset is not None and opset < OLDEST_OPSET:
        schema = schema_of(domain, op_type, OLDEST_OPSET)
        if schema.since_version > opset if schema else onnx.defs.has(op_type):  # a withdrawn op has no schema
            return f"{op} as opset {opset} defines it (convert the model to opset {OLDEST_OPSET} or later)"
    return None


class Model:
    """What all the scopes of one import share."""

    def __init__(self, file: ModelFile, choices: Choices | None = None) -> None:
        self.file, self.choices = file, choices or Choices()
        self.functions = {(domain_of(f.domain), f.name, f.overload): f for f in file.proto.functions}
        self.symbols: frozenset[Symbol] = frozenset()  # of the graph's inputs
        self.inputs: dict[Instruction, str] = {}  # the graph's inputs whose values are unknown
        self.captured: dict[Instruction, Instruction] = {}  # the outer value that a subgraph's parameter stands for

    def function(self, node: NodeProto) -> FunctionProto | None:
        return self.functions.get((domain_of(node.domain), node.op_type, node.overload)) if self.functions else None

    def check_support(self, nodes: Sequence[NodeProto], opsets: Mapping[str, int]) -> None:
        """Refuse, before any work is done, a model that is too large or has ops that we lack. It lists them all."""
        newest = onnx.defs.onnx_opset_version()
        if not 1 <= opsets.get("", newest) <= newest:
            raise ModelError(f"the model uses opset {opsets['']}, and the newest that is supported is {newest}")
        uses: Counter[str] = Counter()
        first: dict[str, str] = {}
        sizes: dict[int, int] = {}

        def count(nodes: Iterable[NodeProto], opsets: Mapping[str, int], depth: int) -> int:
            if depth > MAX_NESTING:
                raise ModelError(f"subgraphs and function calls nest more than {MAX_NESTING} deep, or recur")
            total = 0
            for node in nodes:
                domain = domain_of(node.domain)
                total += 1 + sum(count(graph.node, opsets, depth + 1) for graph in subgraphs(node))
                if (function := self.function(node)) is not None:
                    if id(function) not in sizes:
                        inner = {**opsets, **opset_versions(function.opset_import)}
                        sizes[id(function)] = count(function.node, inner, depth + 1)
                    total += sizes[id(function)]
                elif op := _unsupported(domain, node.op_type, opsets.get(domain)):
                    uses[op] += 1
                    first.setdefault(op, node_name(node))
            return total

        if (total := count(nodes, opsets, 0)) > MAX_NODES:
            raise ModelError(f"the model has {total} nodes with its functions inlined, and the limit is {MAX_NODES}")
        if uses:
            lines = [f"\n  {op}: node '{first[op]}'" + f" and {n - 1} more" * (n > 1) for op, n in sorted(uses.items())]
            if any(op.startswith(_BLOCKED) for op in uses):
                lines.append(_BLOCKED_ADVICE)
            raise ModelError(f"the model uses {len(uses)} unsupported op{'s' * (len(uses) > 1)}:{''.join(lines)}")

    def deciding_inputs(self, x: Tensor) -> list[str]:
        """The inputs on whose values `x` depends, if all are small enough to compile for each value."""
        seen, pending, names = set[Instruction](), [x.ins], []
        while pending:
            if (ins := pending.pop()) in seen:
                continue
            seen.add(ins)
            if ins in self.inputs:
                count = ins.shape.elements
                if not (count <= folding.SMALL if isinstance(count, int) else ins.shape.rank == 1):
                    return []
                names.append(self.inputs[ins])
            elif ins in self.captured:
                pending.append(self.captured[ins])
            elif isinstance(ins.op, Parameter):
                return []
            pending += ins.inputs
        return sorted(names)


@dataclass
class Scope:
    """The named values of one graph or function body."""

    model: Model
    tracer: Tracer
    opsets: Mapping[str, int]
    values: dict[str, Value] = field(default_factory=dict)
    outer: Callable[[str], Value] | None = None  # finds a name in the enclosing graph
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)  # of the function being inlined
    absent: frozenset[str] = frozenset()  # the function's inputs that its caller left out
    prefix: str = ""  # of the nodes' names
    path: tuple[str, ...] = ()  # the outputs of the nodes that enclose it, which unlike their names are unique
    credit: Node | None = None  # the node that stands for all of a standard op's body
    _stored: dict[str, onnx.TensorProto | onnx.SparseTensorProto] = field(default_factory=dict)

    def lookup(self, name: str) -> Value:
        if name not in self.values:
            if name in self._stored:
                self.values[name] = stored_tensor(self.tracer, self._stored[name], self.model.file)
            elif self.outer:
                self.values[name] = self.outer(name)
            else:
                raise ModelError(f"'{name}' is not an input, an initialiser or the output of any node")
        return self.values[name]

    def run_graph(self, graph: GraphProto, nodes: Sequence[NodeProto]) -> list[Value]:
        self._stored = {x.name: x for x in graph.initializer}
        self._stored.update({x.values.name: x for x in graph.sparse_initializer})
        for node in nodes:
            self._run(node)
        return [self.lookup(y.name) for y in graph.output]

    def subgraph(
        self,
        node: Node,
        graph: GraphProto,
        tracer: Tracer,
        inputs: Sequence[Value],
        capture: Callable[[Tensor], Tensor],
    ) -> list[Value]:
        def outer(name: str) -> Value:
            return mapped(self.lookup(name), captured)

        def captured(x: Tensor) -> Tensor:
            inner = capture(x)
            if inner.ins is not x.ins:
                self.model.captured[inner.ins] = x.ins
            return typed(inner, code_of(x))

        names = [x.name for x in graph.input]
        stored = {x.name for x in graph.initializer}
        fits = len(inputs) <= len(names) and stored.issuperset(names[len(inputs) :])
        node.check(fits, f"its subgraph takes {len(names)} inputs, but is given {len(inputs)}")
        path = (*self.path, *node.outputs)
        inner = replace(self, tracer=tracer, values=dict(zip(names, inputs)), outer=outer, path=path)
        before = tracer.build.nodes, tracer.reason
        outputs = inner.run_graph(graph, needed_nodes(graph.node, [y.name for y in graph.output], inner.values))
        tracer.build.nodes, tracer.reason = before
        return outputs

    def _run(self, proto: NodeProto) -> None:
        name, op_type, domain = self.prefix + node_name(proto), proto.op_type, domain_of(proto.domain)
        label = f"node '{name}' ({op_type})"
        if self.credit is None:
            self.tracer.build.nodes, self.tracer.reason = (name,), label
        try:
            operator = OPERATORS.get((domain, op_type))
            inputs = [self.lookup(x) if x and x not in self.absent else None for x in proto.input]
            opset = self.opsets.get(domain, 1)
            node = Node(self, name, op_type, opset, inputs, list(proto.output), self._attributes(proto))
            if (function := self.model.function(proto)) is not None:
                results = self._call(node, function, self.credit)
            elif operator is not None:
                results = operator(node)
            elif has_standard_body(domain, op_type, node.opset):
                results = self._call(node, standard_body(node, domain), self.credit or node)
            else:
                raise ModelError(f"its definition uses {op_type}, which is not supported")
            self._define(node, results)
        except ModelError as error:
            if self.credit is None:
                error.args = (f"{label}: {error}",)
            raise

    def _attributes(self, proto: NodeProto) -> dict[str, AttributeProto]:
        attributes = {}
        for attribute in proto.attribute:
            if not attribute.ref_attr_name:
                attributes[attribute.name] = attribute
            elif attribute.ref_attr_name in self.arguments:
                attributes[attribute.name] = self.arguments[attribute.ref_attr_name]
        return attributes

    def _define(self, node: Node, results: Sequence[Value | None]) -> None:
        for position, name in enumerate(node.outputs):
            if name:
                if position >= len(results) or (y := results[position]) is None:
                    raise ModelError(f"its output {position} ('{name}') is not supported")
                if isinstance(y, Tensor) and y.rank > MAX_RANK:
                    raise ModelError(f"its result has rank {y.rank}, and the limit is {MAX_RANK}")
                self.values[name] = y

    def _call(self, node: Node, function: FunctionProto, credit: Node | None) -> Sequence[Value | None]:
        node.check(len(node.inputs) <= len(function.input), f"it takes at most {len(function.input)} inputs")
        given = {name: x for name, x in zip(function.input, node.inputs) if x is not None}
        body = Scope(
            self.model,
            self.tracer,
            {**self.opsets, **opset_versions(function.opset_import)},
            given,
            arguments={**{x.name: x for x in function.attribute_proto}, **node.attributes},
            absent=frozenset(function.input) - given.keys(),
            prefix=f"{node.name}/",
            path=(*self.path, *node.outputs),
            credit=credit,
        )
        wanted = [name if node.wants(position) else "" for position, name in enumerate(function.output)]
        for inner in needed_nodes(function.node, wanted, given):
            body._run(inner)
        return [body.lookup(name) if name else None for name in wanted]
