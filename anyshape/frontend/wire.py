"""Parsing a binary model without copying its weights into the protobuf, which would double their memory and time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnx import GraphProto, ModelProto, TensorProto

OWN_FILE = "\0"  # as an external data location, the model's own bytes; no real path can be this

_LARGE = 4096  # bytes
_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}


def parse_model(data: memoryview) -> ModelProto:
    """The model, in which each large initialiser refers to its place in `data` as if that were external."""
    model, tensor = ModelProto(), TensorProto()

    def graph(start: int, stop: int) -> None:
        _merge(model.graph, data, start, stop, GraphProto.INITIALIZER_FIELD_NUMBER, initializer)

    def initializer(start: int, stop: int) -> None:
        nonlocal tensor
        tensor = model.graph.initializer.add()
        _merge(tensor, data, start, stop, TensorProto.RAW_DATA_FIELD_NUMBER, raw_data)

    def raw_data(start: int, stop: int) -> None:
        places.append((tensor, start, stop))

    places: list[tuple[TensorProto, int, int]] = []
    _merge(model, data, 0, len(data), ModelProto.GRAPH_FIELD_NUMBER, graph)
    for stored, start, stop in places:
        if stored.data_location != TensorProto.EXTERNAL:
            stored.data_location = TensorProto.EXTERNAL
            for key, value in (("location", OWN_FILE), ("offset", start), ("length", stop - start)):
                stored.external_data.add(key=key, value=str(value))
    return model


def _merge(message: Any, data: memoryview, at: int, stop: int, number: int, take: Callable[[int, int], None]) -> None:
    """Parse `data[at:stop]` into a message, except that large values of the field `number` go to `take`."""
    parsed = at
    while at < stop:
        field = at
        tag, at = _varint(data, at)
        length = _FIXED_SIZES.get(tag & 7, 0)
        if tag & 7 in (_VARINT, _DELIMITED):
            value, at = _varint(data, at)
            length = value if tag & 7 == _DELIMITED else 0
        at += length
        if tag >> 3 == number and length >= _LARGE and at <= stop:
            message.MergeFromString(data[parsed:field])
            take(at - length, at)
            parsed = at
    message.MergeFromString(data[parsed:stop])  # which also reports whatever is malformed


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, at = data[at], at + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value, at
