"""A graph as JSON or bytes. docs/graph-api.md specifies the forms, which every later release must read.

A node is stored as the call that made it, and reading makes the call again, so a file is checked as a caller is.
"""

from __future__ import annotations

import io
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from enum import Enum
from typing import Any

from anyshape.api import container, saving
from anyshape.errors import InputError, ModelError
from anyshape.graph.description import Description
from anyshape.graph.nodes.operation import OPERATIONS
from anyshape.graph.plans import Compiled
from anyshape.graph.tensor import Attributes, Tensor

VERSION = 1
_FORMAT = "anyshape.graph"
_PROPERTIES = ("name", "io_data_type", "intermediate_data_type", "compute_data_type")


def _encoded(value: object) -> Any:
    match value:
        case Tensor():
            return {"tensor": value._number}
        case Enum():
            return value.name
        case tuple():
            return list(map(_encoded, value))
        case float() if not math.isfinite(value):  # which JSON has no numbers for
            return {"float": str(value)}
    return value


def _decoded(value: Any, tensors: list[Tensor]) -> Any:
    match value:
        case {"tensor": int(number)} if number >= 0:
            return tensors[number]
        case {"float": str(text)}:
            return float(text)
        case list():
            return [_decoded(item, tensors) for item in value]
    return value


def record_of(graph: Description) -> dict[str, Any]:
    """All that the caller has stated, and nothing that a build adds."""
    return {
        **{name: _encoded(getattr(graph, f"get_{name}")()) for name in _PROPERTIES},
        "is_override_shape_enabled": graph.is_override_shape_enabled(),
        "tensors": [{x.name: _encoded(getattr(t._stated, x.name)) for x in fields(Attributes)} for t in graph._tensors],
        "nodes": [
            {
                "method": node.operation.name,
                "name": node.name,
                "compute_data_type": node.compute_data_type.name,
                "arguments": {name: _encoded(value) for name, value in node.arguments.items()},
                "outputs": _encoded(node.outputs),
            }
            for node in graph._nodes
        ],
    }


def restore(graph: Description, record: Mapping[str, Any]) -> None:
    """Fill an empty graph."""
    for name in _PROPERTIES:
        getattr(graph, f"set_{name}")(record[name])
    graph.set_override_shape_enabled(record["is_override_shape_enabled"])
    for node in record["nodes"]:
        results = len(node["outputs"]) - len(OPERATIONS[node["method"]].written)
        first = next(x for x in node["outputs"][:results] if x)["tensor"]
        for _ in record["tensors"][len(graph._tensors) : first]:
            graph.tensor()
        arguments = {name: _decoded(value, graph._tensors) for name, value in node["arguments"].items()}
        getattr(graph, node["method"])(**arguments, name=node["name"], compute_data_type=node["compute_data_type"])
        if _encoded(graph._nodes[-1].outputs) != node["outputs"]:
            raise ValueError(f"the outputs of a {node['method']} are not its own")
    for _ in record["tensors"][len(graph._tensors) :]:
        graph.tensor()
    for tensor, saved in zip(graph._tensors, record["tensors"], strict=True):
        stated = {name: _decoded(value, graph._tensors) for name, value in saved.items()}
        if stated["value"] is not None:
            tensor.set_value(stated["value"], stated["data_type"])
        tensor.set_is_pass_by_value(stated["is_runtime"])
        for name in sorted(stated.keys() - {"value", "is_runtime"}):
            if stated[name] is not None:
                getattr(tensor, f"set_{name}")(stated[name])


def document_of(graph: Description, target: str) -> dict[str, Any]:
    return {"format": _FORMAT, "version": VERSION, "target": target, "graph": record_of(graph)}


def to_binary(document: dict[str, Any], compiled: Compiled | None = None) -> bytes:
    writer = container.Writer(file := io.BytesIO())
    if compiled:
        places = {}
        for name, build in {"main": compiled.build, **compiled.movers}.items():
            saving.write(build, model := io.BytesIO())
            places[name] = writer.blob(model.getvalue())
        document = document | {"models": places, "mover_rank": compiled.rank}
    writer.finish(document)
    return file.getvalue()


@contextmanager
def decoding() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, StopIteration, InputError) as error:
        raise ModelError(f"the serialised graph is malformed: {error!r}") from None


def read(data: object) -> tuple[dict[str, Any], container.Reader | None]:
    """The document in either form, and the container if it is in one."""
    if not isinstance(data, str | bytes | bytearray | memoryview):
        raise InputError(f"a serialised graph is a str or bytes, not {type(data).__name__}")
    content = data if isinstance(data, str) else bytes(data)
    reader = None
    if isinstance(content, bytes) and content.startswith(container.MAGIC):
        reader = container.copied(content, "the serialised graph")
    with decoding():
        document = reader.manifest if reader else json.loads(content)
        if document.get("format") != _FORMAT:
            raise ModelError("the data is not a serialised anyshape graph")
        if not 1 <= (version := document["version"]) <= VERSION:
            raise ModelError(f"the graph has format version {version}, and this anyshape reads up to {VERSION}")
    return document, reader


def read_compiled(document: Mapping[str, Any], reader: container.Reader | None, device: int) -> Compiled:
    if not (reader and "models" in document):
        raise ModelError("this serialised graph holds no compiled plan: use Graph.deserialize")
    with decoding():
        blobs, rank = {name: reader.blob(place) for name, place in document["models"].items()}, document["mover_rank"]
        main = blobs.pop("main")
    target, build = saving.read(container.Reader(main, "the compiled plan"), device)
    movers = {name: saving.read(container.Reader(blob, "the compiled plan"), device)[1] for name, blob in blobs.items()}
    return Compiled(target, build, movers, rank)
