"""A build's kernels and plan as JSON records and blobs.

Only the very code that wrote these records reads them, so they mirror its dataclasses and may change with them.
"""

from __future__ import annotations

import dataclasses
import importlib
from typing import Any

from anyshape.api.container import Reader, Writer
from anyshape.api.stored import StoredProgram
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Program
from anyshape.compiler.symbolic import Apply, Expr, Symbol
from anyshape.targets.base import Build

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "list": list, "frozenset": frozenset}


def encode(build: Build, writer: Writer) -> list[Any]:
    """A record for each distinct object, after those of its parts. A part is given by its record's position."""
    records: list[Any] = []
    positions: dict[object, int] = {}
    alive: list[object] = []  # so that no id is used twice

    def position(value: Any) -> int:
        key = (type(value), value) if isinstance(value, int | str | bytes | None) else id(value)
        if key not in positions:
            records.append(record(value))
            positions[key] = len(records) - 1
            alive.append(value)
        return positions[key]

    def record(value: Any) -> Any:
        parts: list[Any]
        match value:
            case None | int() | float() | str():
                return value
            case bytes():
                return ["bytes", *writer.blob(value)]
            case Program() if value is build.program:
                return ["program"]
            case StoredProgram():
                return ["source"]
            case DType():
                kind, parts = "dtype", [value.name]
            case Symbol():
                kind, parts = "symbol", [value.name, value.lo, value.hi, value.extent]
            case Apply(function, args):
                kind, parts = "apply", [function, args, value.lo, value.hi]
            case Expr():
                kind, parts = "sum", list(value.terms.items())
            case dict():
                kind, parts = "dict", list(value.items())
            case tuple() | list() | frozenset():
                kind, parts = type(value).__name__, list(value)
            case _:
                kind = f"{type(value).__module__}:{type(value).__name__}"
                parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
        return [kind, *map(position, parts)]

    position(build)
    return records


def decode(records: list[Any], reader: Reader, program: Program, source: StoredProgram) -> Build:
    values: list[Any] = []
    for record in records:
        match record:
            case ["bytes", *place]:
                values.append(bytes(reader.blob(place)))
            case ["program"]:
                values.append(program)
            case ["source"]:
                values.append(source)
            case [kind, *positions]:
                values.append(_made(kind, [values[position] for position in positions]))
            case _:
                values.append(record)
    if not isinstance(build := values[-1], Build):
        raise ValueError("the last record is no build")
    return build


def _made(kind: str, parts: list[Any]) -> Any:
    match kind.split(":"):
        case ["dtype"]:
            return DType[parts[0]]
        case ["symbol"]:
            return Symbol(*parts)
        case ["apply"]:
            return sym.applied(*parts)
        case ["sum"]:
            return sym.polynomial(dict(parts))
        case ["dict"]:
            return dict(parts)
        case [module, name] if module.startswith(("anyshape.targets.", "anyshape.compiler.", "anyshape.api.")):
            try:
                found: Any = getattr(importlib.import_module(module), name)
            except ImportError:
                found = None
            if not (isinstance(found, type) and dataclasses.is_dataclass(found)):
                raise ValueError(f"{kind} is no kind of record")
            return found(**dict(zip((field.name for field in dataclasses.fields(found)), parts, strict=True)))
    return _COLLECTIONS[kind](parts)
