"""Host memory for weights and the arena: aligned, and in huge pages where the system grants them."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
from typing import Any

import numpy as np

from anyshape.compiler.dtype import Array

_ALIGNMENT = 256
_HUGE_PAGE = 2 << 20
_DATA_FIELD = object.__basicsize__  # NumPy's ABI puts an array's data pointer right after the object's header
_word_at = ctypes.c_int64.from_address


def address_of(array: Array) -> int:
    """What `array.ctypes.data` gives, in a tenth of the time. A small model's run is shorter than a few of those."""
    return _word_at(id(array) + _DATA_FIELD).value


def zeroed_bytes(size: int) -> Array:
    """Fresh memory. It takes no room until it is written."""
    if size < _HUGE_PAGE:
        block, alignment = np.zeros(size + _ALIGNMENT, np.uint8), _ALIGNMENT
    else:
        try:
            pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"cannot allocate {size} bytes: {error}") from None
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        block, alignment = np.frombuffer(pages, np.uint8), _HUGE_PAGE
    return block[-block.ctypes.data % alignment :][:size]


class Block:
    """A block of the arena."""

    def __init__(self, size: int) -> None:
        self._bytes = zeroed_bytes(size)
        self.address = address_of(self._bytes)


class Slab:
    """Hands out arrays that lie side by side, so that weights smaller than a huge page still share one."""

    def __init__(self) -> None:
        self._free, self._given = np.empty(0, np.uint8), 0

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size > self._free.size:
            self._free = zeroed_bytes(max(size, self._given))
        array, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        self._given += size
        return array.view(dtype).reshape(shape)
