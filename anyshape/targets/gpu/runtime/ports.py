"""Finding where a call's inputs, or its output buffers, lie."""

from __future__ import annotations

import ctypes
import math
import struct
import warnings
from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Port
from anyshape.errors import InputError
from anyshape.targets import signature
from anyshape.targets.gpu.abi import ALIGNMENT
from anyshape.targets.gpu.runtime import dlpack
from anyshape.targets.gpu.runtime.array import DeviceArray, gatherer
from anyshape.targets.gpu.runtime.device import Device
from anyshape.targets.gpu.runtime.memory import Lease
from anyshape.targets.plan.runner import split_dims


def _bytes_of(words: ctypes.Array[ctypes.c_int64]) -> memoryview:
    return memoryview(words).cast("B") if len(words) else memoryview(bytearray())


class Ports:
    """One side of a model. After `scan` and `locate`, `addresses` and `dims` hold a call's values as a frame's words.

    Values that kernels cannot use where they lie are in `staged`: a host array, or a misaligned device address.
    """

    def __init__(self, role: str, ports: Sequence[Port], device: Device) -> None:
        self.role, self.ports, self.device = role, ports, device
        self.types = [DType.of(port.dtype) for port in ports]
        self.ranks = [len(port.dims) for port in ports]
        starts = list(accumulate(self.ranks, initial=0))
        self.spans = [slice(8 * start, 8 * end) for start, end in pairwise(starts)]  # in bytes of `dims`
        self.addresses = (ctypes.c_int64 * len(ports))()
        self._dims = (ctypes.c_int64 * starts[-1])()
        self.dims = _bytes_of(self._dims)
        self._kinds = (ctypes.c_int64 * len(ports))(*map(dlpack.kind_word, self.types, self.ranks))
        self._kind_list: list[Any] = self._kinds[:]
        firsts: dict[object, int] = {}  # a decoder's many values have few distinct shapes
        self._alike = [firsts.setdefault((port.dtype, port.dims), at) for at, port in enumerate(ports)]
        self._distinct = list(firsts.values())
        self._scan, self._gather = dlpack.scanner(), gatherer()
        self._tables = tuple(map(ctypes.addressof, (self._kinds, self.addresses, self._dims)))
        self._scan_arguments = (device.dlpack_type | device.index << 32, *self._tables)
        self._address_bytes, self._untaken = _bytes_of(self.addresses), b"\xff" * 8 * len(ports)
        self.staged: dict[int, Array | int] = {}
        self.borrowed: list[object] = []  # what keeps foreign tensors alive
        self.on_device = False
        self._taken = 0

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return split_dims(self._dims[:], self.ranks)

    @property
    def all_taken(self) -> bool:
        return self._taken == len(self.ports)

    def release(self) -> None:
        self.staged, self.borrowed = {}, []

    @property
    def on_host(self) -> bool:
        return bool(self.staged) and not all(isinstance(x, int) for x in self.staged.values())

    def sizes(self, dims: bytes) -> list[int]:
        """The size in bytes of each value, given all their dims."""
        spans, types = self.spans, self.types
        sizes = {at: math.prod(memoryview(dims[spans[at]]).cast("q")) * types[at].size for at in self._distinct}
        return list(map(sizes.__getitem__, self._alike))

    def arrays(self, lease: Lease, addresses: Any, dims: bytes) -> list[DeviceArray]:
        places = zip(addresses, self._kind_list, self.spans)
        return [DeviceArray(lease, address, kind, dims[span]) for address, kind, span in places]

    def scan(self, values: Sequence[Any]) -> dlpack.Exchange | None:
        """Take natively the values that are of the first one's type, and return its exchange API if there were any."""
        kind: type = type(values[0]) if values else object
        exchange, self._address_bytes[:] = dlpack.exchange(kind), self._untaken
        self._taken = self._scan(list(values), kind, exchange.describe, *self._scan_arguments) if exchange else 0
        self.on_device = self._taken > 0
        return exchange if self._taken else None

    def locate(self, values: Sequence[Any], stream: int) -> None:
        """Take the values that `scan` left."""
        if self.all_taken:
            return
        if DeviceArray in map(type, values):
            gathered = self._gather(list(values), DeviceArray, "_record", stream, id(self.device), *self._tables)
            self._taken += gathered
            self.on_device |= gathered > 0
        for at, address in () if self.all_taken else enumerate(self.addresses[:]):
            if address == -1:
                self.addresses[at], shape = self._locate(at, values[at], stream)
                if len(shape) != self.ranks[at]:
                    raise signature.rank_error(self.role, self.ports[at], shape)
                self.dims[self.spans[at]] = struct.pack(f"{len(shape)}q", *shape)

    def _locate(self, at: int, value: Any, stream: int) -> tuple[int, tuple[int, ...]]:
        port, device = self.ports[at], self.device
        who = f"{self.role} '{port.name}'"
        place = None if isinstance(value, np.ndarray) else getattr(value, "__dlpack_device__", None)
        if place is None or (found := tuple(map(int, place())))[0] in dlpack.HOST_DEVICES:
            reading = self.role == "input"
            array = signature.host_array(port, value) if reading else signature.output_array(port, value, None)
            self.staged[at] = array
            return 0, array.shape
        if found != (device.dlpack_type, device.index):
            raise InputError(
                f"{who} is on DLPack device {found}, and the model on {(device.dlpack_type, device.index)}"
            )
        try:
            tensor = dlpack.read(value, stream or device.dlpack_default_stream)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"{who} cannot be taken through DLPack: {error}") from None
        if tensor.dtype is None:
            raise InputError(f"{who} must be {port.dtype.name}, but is of a type that anyshape does not have")
        signature.check_type(self.role, port, tensor.dtype)
        if self.role != "input" and not tensor.writable:
            raise InputError(f"the buffer for {who} is read-only")
        self.borrowed.append(tensor.owner)
        self.on_device = True
        if tensor.strides is not None:
            if self.role != "input":
                raise InputError(f"the buffer for {who} must be contiguous")
            warnings.warn(f"{who} is a strided device tensor, so it is gathered on the host, slowly", stacklevel=2)
            self.staged[at] = self._gathered(tensor, port, stream)
        elif tensor.address % ALIGNMENT:
            self.staged[at] = tensor.address
        return tensor.address, tensor.shape

    def _gathered(self, tensor: dlpack.Foreign, port: Port, stream: int) -> Array:
        strides = [stride * port.dtype.itemsize for stride in tensor.strides or ()]
        reaches = [(size - 1) * stride for size, stride in zip(tensor.shape, strides)]
        low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        span = np.empty(high - low + port.dtype.itemsize, np.uint8)
        self.device.copy(span.ctypes.data, tensor.address + low, span.size, stream)
        self.device.synchronize(stream)
        return np.ascontiguousarray(np.ndarray(tensor.shape, port.dtype, span.data, -low, strides))


def overlapped_inputs(inputs: Ports, outputs: Ports) -> set[int]:
    """The inputs that share device memory with an output buffer. Output buffers that share memory are an error."""

    def extents(side: Ports) -> list[tuple[int, int, int]]:
        places = enumerate(zip(side.addresses[:], side.sizes(bytes(side.dims))))
        return sorted((start, start + size, at) for at, (start, size) in places if start and size)

    written = extents(outputs)
    for (_, end, a), (start, _, b) in pairwise(written):
        if start < end:
            names = f"'{outputs.ports[a].name}' and '{outputs.ports[b].name}'"
            raise InputError(f"the buffers for outputs {names} overlap")
    return {at for start, end, at in extents(inputs) if (n := bisect(written, (end,))) and written[n - 1][1] > start}
