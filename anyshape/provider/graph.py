"""Reading the graph that onnxruntime offers, and writing a part of it as an ONNX model."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import onnx
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto

from anyshape.errors import Error, ModelError
from anyshape.frontend.listing import supported_operators
from anyshape.frontend.ordering import node_name
from anyshape.provider.capi import Api, decoded
from anyshape.provider.sessions import added_initializer

_TENSOR = 1  # an ONNXType
_INT, _INTS, _FLOAT, _FLOATS, _STRING, _STRINGS, _GRAPH, _TENSOR_ATTRIBUTE = range(1, 9)  # the OrtOpAttrTypes

# onnxruntime numbers the element types as ONNX does up to FLOAT4E2M1.
_NUMBERS = frozenset(range(TensorProto.FLOAT, TensorProto.FLOAT4E2M1 + 1)) - {
    TensorProto.STRING,
    TensorProto.COMPLEX64,
    TensorProto.COMPLEX128,
}


@cache
def _supported() -> frozenset[tuple[str, str]]:
    return frozenset((op.domain, op.name) for op in supported_operators())


@dataclass(frozen=True, eq=False)
class Node:
    handle: int
    proto: NodeProto
    reads: tuple[str, ...]  # in its subgraphs too
    writes: tuple[str, ...]
    obstacle: str | None  # why it cannot be ours, if a look at the node alone shows that

    @property
    def label(self) -> str:
        return f"node '{node_name(self.proto)}' ({self.proto.op_type})"


class Graph:
    """One of onnxruntime's graphs, with its nodes in topological order. It is valid during one request."""

    def __init__(self, api: Api, handle: int) -> None:
        self._api, self._handle = api, handle
        self.types: dict[str, TypeProto] = {}  # empty for what is not a tensor
        self.constants: dict[str, int] = {}  # the OrtValueInfo of each initialiser that a run cannot override
        self.outputs = self._values("Graph_GetOutputs", handle)
        self.nodes = [self._node(node) for node in api.items("Graph_GetNodes", handle)]

    def parent(self) -> Node | None:
        """The node of which this is a branch or the body."""
        handle = self._api.get("Graph_GetParentNode", self._handle)
        return self._node(handle) if handle else None

    def serialised(self, nodes: Sequence[Node], inputs: Iterable[str], outputs: Iterable[str]) -> Iterator[bytes]:
        """Some of the nodes, with the constants that they read, as the pieces of an ONNX file."""
        graph = GraphProto(name="subgraph", node=[node.proto for node in nodes])
        graph.input.extend(map(self._declared, inputs))
        graph.output.extend(map(self._declared, outputs))
        version = max(self._api.get("Graph_GetOnnxIRVersion", self._handle), 4)  # before 4, constants are inputs too
        yield ModelProto(ir_version=version, opset_import=self._opsets(), graph=graph).SerializeToString()
        # Messages that are laid end to end merge. So no message holds all the weights, which may exceed 2 GB.
        for tensor in self._stored(name for node in nodes for name in node.reads):
            yield ModelProto(graph=GraphProto(initializer=[tensor])).SerializeToString()

    def _opsets(self) -> list[onnx.OperatorSetIdProto]:
        count = self._api.get("Graph_GetNumOperatorSets", self._handle)
        domains, versions = (ctypes.c_char_p * count)(), (ctypes.c_int64 * count)()
        self._api.call("Graph_GetOperatorSets", self._handle, domains, versions, count)
        return [onnx.helper.make_opsetid(*opset) for opset in sorted(zip(map(decoded, domains), versions))]

    def _as_attribute(self) -> GraphProto:
        """The whole of a nested graph."""
        own = self._values("Graph_GetInitializers", self._handle)
        return GraphProto(
            name="body",
            node=[node.proto for node in self.nodes],
            input=map(self._declared, self._values("Graph_GetInputs", self._handle)),
            output=map(self._declared, self.outputs),
            initializer=self._stored(sorted(own)),
        )

    # Values

    def _declared(self, name: str) -> ValueInfoProto:
        return ValueInfoProto(name=name, type=self.types[name])

    def _values(self, function: str, owner: int) -> list[str]:
        """The names of the values that a function lists, whose types are noted on the way."""
        names = []
        for value in self._api.items(function, owner):
            names.append(name := self._api.text("GetValueInfoName", value) if value else "")
            if name and name not in self.types:
                self.types[name] = self._type(value)
                if self._api.get("ValueInfo_IsConstantInitializer", value, ctypes.c_bool):
                    self.constants[name] = value
        return names

    def _type(self, value: int) -> TypeProto:
        api = self._api
        info = api.get("GetValueInfoTypeInfo", value)
        if not info or api.get("GetOnnxTypeFromTypeInfo", info, ctypes.c_int) != _TENSOR:
            return TypeProto()
        tensor, shape = api.get("CastTypeInfoToTensorInfo", info), None
        if api.unchecked("TensorTypeAndShape_HasShape", tensor, result=ctypes.c_bool):
            rank = api.get("GetDimensionsCount", tensor)
            api.call("GetDimensions", tensor, sizes := (ctypes.c_int64 * rank)(), rank)
            api.call("GetSymbolicDimensions", tensor, names := (ctypes.c_char_p * rank)(), rank)
            shape = [size if size >= 0 else decoded(name) or None for size, name in zip(sizes, names)]
        return onnx.helper.make_tensor_type_proto(api.get("GetTensorElementType", tensor, ctypes.c_int), shape)

    def _stored(self, names: Iterable[str]) -> Iterator[TensorProto]:
        for name in dict.fromkeys(names):
            if name not in self.constants:
                continue
            if (added := added_initializer(name)) is not None:
                yield onnx.numpy_helper.from_array(added, name)
            else:
                yield self._tensor(name, self._api.get("ValueInfo_GetInitializerValue", self.constants[name]))

    def _tensor(self, name: str, value: int) -> TensorProto:
        api = self._api
        code, dims, rank = ctypes.c_int(), ctypes.POINTER(ctypes.c_int64)(), ctypes.c_size_t()
        api.call("GetTensorElementTypeAndShapeDataReference", value, *map(ctypes.byref, (code, dims, rank)))
        _check_element_type(name, code.value)
        data = (ctypes.c_char * api.get("GetTensorSizeInBytes", value)).from_address(api.get("GetTensorData", value))
        return TensorProto(name=name, data_type=code.value, dims=dims[: rank.value], raw_data=data.raw)

    # Nodes

    def _node(self, handle: int) -> Node:
        api = self._api
        proto = NodeProto(
            name=api.text("Node_GetName", handle),
            op_type=api.text("Node_GetOperatorType", handle),
            domain=api.text("Node_GetDomain", handle),
            input=self._values("Node_GetInputs", handle),
            output=self._values("Node_GetOutputs", handle),
        )
        reads = tuple(filter(None, [*proto.input, *self._values("Node_GetImplicitInputs", handle)]))
        writes, obstacle = tuple(filter(None, proto.output)), None
        try:
            if owner := api.text("Node_GetEpName", handle):
                raise ModelError(f"{owner} has it")
            if (proto.domain, proto.op_type) not in _supported():
                raise ModelError("the op is not supported")
            for name in (*reads, *writes):
                if self.types[name].HasField("tensor_type"):
                    _check_element_type(name, self.types[name].tensor_type.elem_type)
            proto.attribute.extend(sorted(self._attributes(handle), key=lambda attribute: attribute.name))
        except Error as error:
            obstacle = str(error)
        return Node(handle, proto, reads, writes, obstacle)

    def _attributes(self, node: int) -> Iterator[AttributeProto]:
        api = self._api
        for attribute in api.items("Node_GetAttributes", node):
            if (kind := api.get("OpAttr_GetType", attribute, ctypes.c_int)) != _GRAPH:
                yield self._attribute(attribute, kind)
        if count := api.get("Node_GetNumSubgraphs", node):
            handles, names = (ctypes.c_size_t * count)(), (ctypes.c_char_p * count)()
            api.call("Node_GetSubgraphs", node, handles, count, names)
            for handle, name in zip(handles, names):
                body = Graph(api, handle)
                for inner in body.nodes:
                    if inner.obstacle:
                        raise ModelError(f"in its {decoded(name)}, {inner.label}: {inner.obstacle}")
                yield AttributeProto(name=decoded(name), type=AttributeProto.GRAPH, g=body._as_attribute())

    def _attribute(self, attribute: int, kind: int) -> AttributeProto:
        api = self._api
        name = api.text("OpAttr_GetName", attribute)
        if kind == _TENSOR_ATTRIBUTE:
            value = api.get("OpAttr_GetTensorAttributeAsOrtValue", attribute)
            try:
                return AttributeProto(name=name, type=AttributeProto.TENSOR, t=self._tensor(name, value))
            finally:
                api.unchecked("ReleaseValue", value)
        size = ctypes.c_size_t()  # which a read into no room reports, as it fails
        api.unchecked("ReleaseStatus", api.unchecked("ReadOpAttr", attribute, kind, None, 0, ctypes.byref(size)))
        room = ctypes.create_string_buffer(size.value)
        api.call("ReadOpAttr", attribute, kind, room, size.value, ctypes.byref(size))
        data = memoryview(room.raw)
        if kind == _INT:
            return AttributeProto(name=name, type=AttributeProto.INT, i=data.cast("q")[0])
        if kind == _INTS:
            return AttributeProto(name=name, type=AttributeProto.INTS, ints=data.cast("q"))
        if kind == _FLOAT:
            return AttributeProto(name=name, type=AttributeProto.FLOAT, f=data.cast("f")[0])
        if kind == _FLOATS:
            return AttributeProto(name=name, type=AttributeProto.FLOATS, floats=data.cast("f"))
        if kind == _STRING:
            return AttributeProto(name=name, type=AttributeProto.STRING, s=room.raw)
        return AttributeProto(name=name, type=AttributeProto.STRINGS, strings=room.raw.split(b"\0")[:-1])


def _check_element_type(name: str, code: int) -> None:
    if code not in _NUMBERS:
        raise ModelError(f"the element type of '{name}' is not supported")
