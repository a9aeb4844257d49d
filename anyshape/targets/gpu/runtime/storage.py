"""A state's tensors in device memory."""

from __future__ import annotations

import math
import struct
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from anyshape.compiler.dtype import Array, DType
from anyshape.errors import InputError
from anyshape.targets.gpu.runtime import dlpack
from anyshape.targets.gpu.runtime.array import ANY_STREAM, DeviceArray
from anyshape.targets.gpu.runtime.device import Device
from anyshape.targets.gpu.runtime.memory import Fence, Lease, Pool
from anyshape.targets.storage import Storage, with_size


def _array(lease: Lease, shape: Sequence[int], dtype: DType) -> DeviceArray:
    kind, dims = dlpack.kind_word(dtype, len(shape)), struct.pack(f"{len(shape)}q", *shape)
    return DeviceArray(lease, lease.memory.address, kind, dims)


def _is_on_device(x: Any) -> bool:
    place = None if isinstance(x, np.ndarray) else getattr(x, "__dlpack_device__", None)
    return place is not None and int(place()[0]) not in dlpack.HOST_DEVICES


class DeviceStorage(Storage):
    """Only one model's runs touch these tensors, and they are in order whatever their streams.

    So a tensor is ready on any stream, provided that each method here waits for those runs and for its own copies.
    """

    def __init__(self, device: Device, fence: Fence) -> None:
        self._device, self._fence, self._pool, self._lock = device, fence, Pool(device, fence), threading.Lock()
        self._nothing = self._pool.lease(0, ANY_STREAM)

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> DeviceArray:
        try:
            with self._lock:
                lease = self._pool.lease(math.prod(shape) * dtype.itemsize, ANY_STREAM)
        except MemoryError as error:
            raise InputError(f"out of memory for a state's tensor of shape {list(shape)}: {error}") from None
        return _array(lease, shape, DType.of(dtype))

    def hollow(self, shape: Sequence[int]) -> DeviceArray:
        return _array(self._nothing, shape, DType.u8)

    def _made(self, result: DeviceArray, source: int, pieces: Iterable[tuple[int, int]], size: int) -> DeviceArray:
        """Fill a new tensor with pieces of `size` bytes, each given by its offsets there and in the source."""
        device, to = self._device, result._address
        with device.entered():
            self._fence.hold(0)
            for here, there in pieces if size else ():
                device.copy(to + here, source + there, size, 0)
            device.synchronize(0)
        return result

    def placed(self, x: Array) -> DeviceArray:
        dense = np.require(x, requirements="C")
        return self._made(self.empty(x.shape, x.dtype), dense.ctypes.data, [(0, 0)], x.nbytes)

    def resized(self, x: DeviceArray, axis: int, size: int, kept: int) -> DeviceArray:
        result, (rows, old, step) = self.empty(with_size(x.shape, axis, size), x.dtype), _around(x, axis)
        if size == old:
            return self._made(result, x._address, [(0, 0)], rows * old * step)
        pieces = ((row * size * step, row * old * step) for row in range(rows))
        return self._made(result, x._address, pieces, kept * step)

    def taken(self, x: DeviceArray, axis: int, indices: Sequence[int]) -> DeviceArray:
        size, (rows, old, step) = len(indices), _around(x, axis)
        places = ((row * size + at, row * old + index) for row in range(rows) for at, index in enumerate(indices))
        pieces = ((here * step, there * step) for here, there in places)
        return self._made(self.empty(with_size(x.shape, axis, size), x.dtype), x._address, pieces, step)

    def for_caller(self, outputs: list[Any], inputs: Sequence[Any]) -> list[Any]:
        return outputs if any(map(_is_on_device, inputs)) else list(map(np.asarray, outputs))


def _around(x: DeviceArray, axis: int) -> tuple[int, int, int]:
    """The elements before an axis, its size, and its stride in bytes."""
    shape = x.shape
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]) * x.dtype.itemsize
