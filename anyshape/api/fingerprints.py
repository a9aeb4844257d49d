"""Digests of all that decides a compiled model, which are the keys of the model cache."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import util
from typing import TypeVar

import numpy as np

from anyshape.api.recipe import Recipe
from anyshape.api.saving import host_machine, source_digest
from anyshape.compiler.ir import Program
from anyshape.compiler.printer import Printer
from anyshape.targets.cache import cached

T = TypeVar("T")

_PIECE = 8 << 20  # bytes that one thread hashes at a time
_LIBRARIES = ("llvmlite", "ml_dtypes", "numpy", "onnx")


def _by_pieces(function: Callable[[memoryview], T], contents: Iterable[memoryview]) -> list[T]:
    pieces = [data[at : at + _PIECE] for data in contents for at in range(0, len(data) + 1, _PIECE)]
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        spread = pool.map if sum(map(len, pieces)) > _PIECE else map
        return list(spread(function, pieces))


def of_contents(contents: Iterable[memoryview]) -> str:
    return hashlib.sha256(b"".join(_by_pieces(lambda piece: hashlib.sha256(piece).digest(), contents))).hexdigest()


def of_files(contents: Collection[memoryview], stamps: Sequence[object]) -> str:
    """`of_contents`, remembered for large files with the same `stamps` and CRCs, which are several times as quick.

    Stamps alone would miss a write through a mapping, or one within a tick of the file system's clock.
    """
    if not stamps or sum(map(len, contents)) <= _PIECE:
        return of_contents(contents)
    key = ["digest of files", source_digest(), of_value([stamps, _by_pieces(zlib.crc32, contents)])]
    return cached(key, lambda: of_contents(contents).encode()).decode()


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray):
        content = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        return [value.dtype.name, value.shape, of_contents([content])]
    if isinstance(value, np.generic):
        return value.item()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise TypeError(f"a {type(value).__name__} has no fingerprint")


def of_value(value: object) -> str:
    """For what JSON can hold, with arrays and dataclasses. Anything else is a TypeError."""
    return json.dumps(value, default=_plain)


def of_program(program: Program) -> str:
    text = (printer := Printer(stored=True)).program(program)
    return of_value([text, printer.constants])


@cache
def _installation() -> str:
    """Our code, this CPU, and which copy of each library is installed, found without importing it."""
    specs = filter(None, map(util.find_spec, _LIBRARIES))
    files = [os.stat(spec.origin) for spec in specs if spec.origin and os.path.exists(spec.origin)]
    return of_value([source_digest(), host_machine(), [(x.st_size, x.st_mtime_ns) for x in files]])


def of_recipe(recipe: Recipe) -> str:
    """Every field counts unless it is named here, so a new option cannot be forgotten."""
    choices = {name: value for name, value in vars(recipe).items() if name not in ("passes", "threads", "device")}
    switches = {name: os.environ[name] for name in sorted(os.environ) if name.startswith("ANYSHAPE_")}
    switches.pop("ANYSHAPE_CACHE", None)
    return of_value([_installation(), choices | {"target": recipe.target.name}, switches])
