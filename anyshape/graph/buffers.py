"""The memory behind an entry of a variant pack. The descriptor, and not the array, says where elements lie in it."""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from anyshape.compiler.dtype import Array, DType
from anyshape.errors import InputError
from anyshape.graph.placement import Layout
from anyshape.targets.gpu.runtime import dlpack
from anyshape.targets.gpu.runtime.device import Device


@dataclass(frozen=True)
class Buffer:
    """A dense array at an address: on a DLPack `device`, or on the host. `owner` keeps it alive."""

    owner: object
    address: int
    dtype: DType
    device: tuple[int, int] | None
    shape: tuple[int, ...] = ()

    def shaped(self, *shape: int) -> Buffer:
        return Buffer(self.owner, self.address, self.dtype, self.device, shape)

    def host_array(self) -> Array:
        memory = (ctypes.c_char * (math.prod(self.shape) * self.dtype.size)).from_address(self.address)
        return np.frombuffer(memoryview(memory), self.dtype.numpy).reshape(self.shape)

    def operand(self) -> Any:
        """What a model takes. It lasts only as long as the buffer."""
        return self if self.device else self.host_array()

    def __dlpack_device__(self) -> tuple[int, int] | None:
        return self.device

    def __dlpack__(self, **options: Any) -> object:
        assert self.device
        kind = dlpack.kind_word(self.dtype, len(self.shape))
        return dlpack.export(self.owner, self.address, self.device, kind, self.shape)


def host_buffer(array: Array) -> Buffer:
    return Buffer(array, array.ctypes.data, DType.of(array.dtype), None, array.shape)


def borrow(
    value: Any, who: str, dtype: DType, layout: Layout | None, span: int, written: bool, gpu: Device | None, stream: int
) -> Buffer:
    """The first `span` elements of a caller's buffer. An array with gaps must have the strides of `layout`."""
    here = (gpu.dlpack_type, gpu.index) if gpu else None
    if isinstance(value, int | ctypes.c_void_p) and not isinstance(value, bool):
        address = value if isinstance(value, int) else value.value or 0
        if not 0 < address < 1 << 63 or address % dtype.size:
            raise InputError(f"the pointer for {who}, {address:#x}, is not the address of a {dtype.value}")
        return Buffer(None, address, dtype, here, (span,))
    found, device = _described(value, who, written, gpu, stream)
    if written and not found.writable:
        raise InputError(f"the buffer for {who} is read-only")
    if found.dtype != dtype.numpy or found.dtype is None:
        raise InputError(f"the buffer for {who} must be {dtype.value}, but is {found.dtype or 'of an unknown type'}")
    if found.address % dtype.size:
        raise InputError(f"the buffer for {who} is not aligned to its elements")
    if found.strides is None:
        if (size := math.prod(found.shape)) < span:
            raise InputError(f"the buffer for {who} is too small: it has {size} elements, and needs {span}")
    elif not (layout and _covers(found.shape, found.strides, layout)):
        wanted = f", or have dims {list(layout.dims)} and strides {list(layout.strides)}" if layout else ""
        raise InputError(
            f"the buffer for {who} must be contiguous{wanted}, but has {list(found.shape)} and {list(found.strides)}"
        )
    return Buffer((value, found.owner), found.address, dtype, device, (span,))


def _covers(shape: tuple[int, ...], strides: tuple[int, ...], layout: Layout) -> bool:
    large = len(shape) == len(layout.dims) and all(have >= dim for have, dim in zip(shape, layout.dims))
    return large and layout.steps_like(strides)


def _described(
    value: Any, who: str, written: bool, gpu: Device | None, stream: int
) -> tuple[dlpack.Foreign, tuple[int, int] | None]:
    if isinstance(value, np.ndarray):
        if written and not value.flags.writeable:
            raise InputError(f"the buffer for {who} is read-only")
        steps = tuple(-1 if stride % value.itemsize else stride // value.itemsize for stride in value.strides)
        strides = None if value.flags.c_contiguous else steps
        return dlpack.Foreign(value, value.ctypes.data, value.dtype, value.shape, strides), None
    if not hasattr(value, "__dlpack_device__"):
        raise InputError(f"{who} needs a NumPy array, a DLPack tensor or a pointer, not {type(value).__name__}")
    try:
        kind, number = map(int, value.__dlpack_device__())
        on_host = kind in dlpack.HOST_DEVICES
        if not (on_host or (gpu and (kind, number) == (gpu.dlpack_type, gpu.index))):
            raise InputError(f"the buffer for {who} is on DLPack device {(kind, number)}, and the graph is not")
        consumer: Any = (stream or gpu.dlpack_default_stream) if gpu and not on_host else None
        return dlpack.read(value, consumer), None if on_host else (kind, number)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"the buffer for {who} cannot be taken through DLPack: {error}") from None
