"""A model as plain bytes, which a compiled model can keep and save, and from which it can be imported again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from onnx import GraphProto, NodeProto, TensorProto

from anyshape.errors import ModelError
from anyshape.frontend.loading import ModelFile, load_model
from anyshape.frontend.wire import OWN_FILE


def _referenced(file: ModelFile) -> dict[str, memoryview]:
    proto, contents = file.proto, dict[str, memoryview]()
    tensors = [*_in_graph(proto.graph), *(x for function in proto.functions for x in _in_nodes(function.node))]
    for location in {entry.value for x in tensors for entry in x.external_data if entry.key == "location"}:
        with suppress(ModelError):  # a file that is missing is an error only where a tensor in it is read
            contents[location] = file.external(location)
    return contents


def external_data(file: ModelFile) -> dict[str, memoryview]:
    return {location: data for location, data in _referenced(file).items() if location != OWN_FILE}


def contents_of(file: ModelFile) -> dict[str, memoryview] | None:
    """The binary model and then its external data files, by location. None if it is too large for a protobuf."""
    contents = _referenced(file)
    try:
        return {OWN_FILE: contents.get(OWN_FILE) or memoryview(file.proto.SerializeToString()), **contents}
    except Exception:  # each of protobuf's back ends has an error type of its own
        return None


def reopened(contents: Mapping[str, memoryview]) -> ModelFile:
    return ModelFile(load_model(contents[OWN_FILE], weights_in_place=True).proto, None, dict(contents))  # type: ignore[arg-type]


def weight_spans(file: ModelFile) -> Iterator[tuple[str, int, int]]:
    """Where the large tensors of a reopened model lie: the location, the start and the length."""
    for x in _in_graph(file.proto.graph):
        entries = {entry.key: entry.value for entry in x.external_data}
        with suppress(ModelError, KeyError, ValueError):  # such a tensor cannot have been read
            start, size = int(entries.get("offset", 0)), len(file.external(entries["location"]))
            yield entries["location"], start, int(entries.get("length", size - start))


def _in_graph(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    yield from (part for x in graph.sparse_initializer for part in (x.values, x.indices))
    yield from _in_nodes(graph.node)


def _in_nodes(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        elif attribute.HasField("g"):
            yield from _in_graph(attribute.g)
