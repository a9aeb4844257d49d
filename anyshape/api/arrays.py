"""Arrays in a saved file: each is a type, dims and a blob, and equal ones share their blob where that is safe."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from anyshape.api.container import Reader, Writer
from anyshape.compiler.dtype import Array, DType

_ENDS = 64  # elements at each end of an array, by which one that may be equal is looked up


def read_array(reader: Reader, entry: dict[str, Any]) -> Array:
    """A view of the file."""
    return np.frombuffer(reader.blob(entry["data"]), np.uint8).view(DType[entry["type"]].numpy).reshape(entry["dims"])


def _dense_bytes(x: Array) -> Array:
    return np.ascontiguousarray(x).reshape(-1).view(np.uint8)


class ArrayWriter:
    """Within a program, arrays share a blob just where they share memory, since that is how constants are told apart.

    A later program also takes the blobs of earlier ones that have the content it needs.
    """

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._written: dict[object, list[tuple[Array, list[int]]]] = defaultdict(list)
        self.next_program()

    def next_program(self) -> None:
        self._places: dict[object, list[int]] = {}  # by memory
        self._taken: set[int] = set()  # the offsets of those places

    def entry(self, x: Array) -> dict[str, Any]:
        layout = () if x.flags.c_contiguous else (x.shape, x.strides)  # a tied weight has two shapes
        if (memory := (x.ctypes.data, x.nbytes, *layout)) not in self._places:
            self._places[memory] = place = self._place(x)
            self._taken.add(place[0])
        return {"type": str(DType.of(x.dtype)), "dims": x.shape, "data": self._places[memory]}

    def _place(self, x: Array) -> list[int]:
        content, alike = _dense_bytes(x), self._written[x.nbytes, x.flat[:_ENDS].tobytes(), x.flat[-_ENDS:].tobytes()]
        for other, place in alike:
            if place[0] not in self._taken and np.array_equal(_dense_bytes(other), content):
                return place
        alike.append((x, place := self._writer.blob(content.data)))
        return place
