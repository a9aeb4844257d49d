"""A build's lowered program, kernels and plan as JSON records and blobs.

Only the very code that wrote these records reads them, so they mirror its classes and may change with them. They are
read several times as fast as IR text, since no shape is inferred or checked again.
"""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from anyshape.api.arrays import ArrayWriter, read_array
from anyshape.api.container import Reader, Writer
from anyshape.api.stored import StoredProgram
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction, with_notes
from anyshape.compiler.printer import INLINE_ELEMENTS
from anyshape.compiler.symbolic import Apply, Expr, Symbol
from anyshape.targets.base import Build


def _is_value(x: object) -> bool:
    """Whether one object may stand for all that are made of the same parts."""
    return isinstance(x, tuple) or (type(x).__hash__ not in (None, object.__hash__))


def _kind_and_parts(value: Any) -> tuple[str, list[Any]]:
    match value:
        case DType():
            return "dtype", [value.name]
        case np.ndarray():
            return "small", [DType.of(value.dtype), value.shape, value.tobytes().hex()]
        case Symbol():
            return "symbol", [value.name, value.lo, value.hi, value.extent]
        case Apply(function, args):
            return "apply", [function, args, value.lo, value.hi]
        case Expr():
            return "sum", list(value.terms.items())
        case Instruction():
            return "instruction", [value.op, value.inputs, tuple(value.nodes), value.notes, value.shapes]
        case dict():
            return "dict", list(value.items())
        case tuple() | list() | frozenset():
            return type(value).__name__, list(value)
    fields = dataclasses.fields(value)
    return f"{type(value).__module__}:{type(value).__name__}", [getattr(value, field.name) for field in fields]


def encode(build: Build, writer: Writer, arrays: ArrayWriter) -> list[Any]:
    """A record for each distinct object, after those of its parts. A part is given by its record's position."""
    records: list[Any] = []
    positions: dict[object, int] = {}
    alive: list[object] = []  # so that no id is used twice

    def position(value: Any) -> int:
        key = (type(value), value) if isinstance(value, int | str | bytes | None) else id(value)
        if key not in positions:
            made = record(value)
            if isinstance(made, tuple) and _is_value(value):
                positions[key] = positions.setdefault(made, len(records))
            else:
                positions[key] = len(records)
            if positions[key] == len(records):
                records.append(made)
            alive.append(value)
        return positions[key]

    def record(value: Any) -> Any:
        match value:
            case None | int() | float() | str():
                return value
            case np.generic():
                return value.item()
            case bytes():
                return {"bytes": writer.blob(value)}
            case np.ndarray() if value.size > INLINE_ELEMENTS:
                return {"array": arrays.entry(value)}
            case StoredProgram():
                return {"source": None}
        kind, parts = _kind_and_parts(value)
        return (kind, *map(position, parts))

    position(build)
    return records


def decode(records: list[Any], reader: Reader, source: StoredProgram) -> Build:
    values: list[Any] = []
    for record in records:
        if type(record) is list:
            values.append(_maker(record[0])(*[values[position] for position in record[1:]]))
        elif type(record) is not dict:
            values.append(record)
        elif "bytes" in record:
            values.append(bytes(reader.blob(record["bytes"])))
        else:
            values.append(read_array(reader, record["array"]) if "array" in record else source)
    if not isinstance(build := values[-1], Build):
        raise ValueError("the last record is no build")
    return build


def _instruction(*parts: Any) -> Instruction:
    ins = object.__new__(Instruction)
    ins.op, ins.inputs, nodes, notes, ins.shapes = parts
    ins.nodes, ins.shape = with_notes(nodes, *notes), ins.shapes[0]
    return ins


_MAKERS: dict[str, Callable[..., Any]] = {
    "dtype": DType.__getitem__,
    "small": lambda dtype, dims, digits: np.frombuffer(bytes.fromhex(digits), dtype.numpy).reshape(dims),
    "symbol": Symbol,
    "apply": sym.applied,
    "sum": lambda *terms: sym.polynomial(dict(terms)),
    "instruction": _instruction,
    "dict": lambda *items: dict(items),
    "tuple": lambda *parts: parts,
    "list": lambda *parts: list(parts),
    "frozenset": lambda *parts: frozenset(parts),
}


@cache
def _maker(kind: str) -> Callable[..., Any]:
    if kind in _MAKERS:
        return _MAKERS[kind]
    module, name = kind.split(":")
    try:
        found = getattr(importlib.import_module(module), name) if module.startswith("anyshape.") else None
    except ImportError:
        found = None
    if not (isinstance(found, type) and dataclasses.is_dataclass(found)):
        raise ValueError(f"{kind} is no kind of record")
    names = [field.name for field in dataclasses.fields(found)]
    return lambda *parts: found(**dict(zip(names, parts, strict=True)))
