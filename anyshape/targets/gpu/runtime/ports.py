"""Finding where a call's inputs, or its output buffers, lie."""

from __future__ import annotations

import ctypes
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
from anyshape.targets.gpu.runtime import dlpack, scanning
from anyshape.targets.gpu.runtime.array import DeviceArray
from anyshape.targets.gpu.runtime.device import Device
from anyshape.targets.gpu.runtime.memory import Lease
from anyshape.targets.plan.runner import split_dims


def _bytes_of(words: ctypes.Array[ctypes.c_int64]) -> memoryview:
    return memoryview(words).cast("B") if len(words) else memoryview(bytearray())


class Ports:
    """One side of a model. After `scan`, `gather` and `locate`, `addresses` and `dims` hold a call's words of a frame.

    Values that kernels cannot use where they lie are in `staged`: a host array, or a misaligned device address.
    """

    def __init__(self, role: str, ports: Sequence[Port], device: Device) -> None:
        self.role, self.ports, self.device = role, ports, device
        self.dtypes = [port.dtype for port in ports]
        self.ranks = [len(port.dims) for port in ports]
        starts = list(accumulate(self.ranks, initial=0))
        self.spans = [slice(8 * start, 8 * end) for start, end in pairwise(starts)]  # in bytes of `dims`
        self.addresses = (ctypes.c_int64 * len(ports))()
        self._dims = (ctypes.c_int64 * starts[-1])()
        self.dims = _bytes_of(self._dims)
        self._kinds = (ctypes.c_int64 * len(ports))(*map(dlpack.kind_word, map(DType.of, self.dtypes), self.ranks))
        self._kind_list: list[Any] = self._kinds[:]
        self._sizes = (ctypes.c_int64 * len(ports))()
        columns = map(ctypes.addressof, (self._kinds, self.addresses, self._dims, self._sizes))
        words = (len(ports), device.dlpack_type | device.index << 32, id(device), *columns)
        self._table = (ctypes.c_int64 * len(words))(*words)
        self.table = ctypes.c_int64(ctypes.addressof(self._table))  # which ctypes passes with no conversion
        self._scan, self._gather, self._measure, _ = scanning.loops()
        self._address_bytes, self._untaken = _bytes_of(self.addresses), b"\xff" * 8 * len(ports)
        self.staged: dict[int, Array | int] = {}
        self.borrowed: list[object] = []  # what keeps foreign tensors alive
        self.on_device = False
        self._left = 0  # how many values have not been taken

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return split_dims(self._dims[:], self.ranks)

    def release(self) -> None:
        self.staged, self.borrowed = {}, []

    @property
    def on_host(self) -> bool:
        return bool(self.staged) and not all(isinstance(x, int) for x in self.staged.values())

    def sizes(self, dims: bytes) -> list[int]:
        """The size in bytes of each value, given all their dims."""
        self._measure(self.table, dims)
        return list(self._sizes)

    def arrays(self, lease: Lease, addresses: Any, dims: bytes) -> list[DeviceArray]:
        places = zip(addresses, self._kind_list, self.spans)
        return [DeviceArray(lease, address, kind, dims[span]) for address, kind, span in places]

    def scan(self, values: Sequence[Any]) -> dlpack.Exchange | None:
        """Take natively the values that are of the first one's type, and return its exchange API if there were any."""
        assert len(values) == len(self.ports)
        kind: type = type(values[0]) if values else object
        exchange, self._address_bytes[:] = dlpack.exchange(kind), self._untaken
        taken = self._scan(self.table, list(values), kind, exchange.describe) if exchange else 0
        self._left, self.on_device = len(values) - taken, taken > 0
        return exchange if taken else None

    def gather(self, values: Sequence[Any], stream: int) -> bool:
        """Take natively our own arrays that are ready on a stream. Says whether no value is left."""
        if self._left and DeviceArray in map(type, values):
            taken = self._gather(self.table, list(values), DeviceArray, "_record", stream)
            self._left -= taken
            self.on_device |= taken > 0
        return not self._left

    def locate(self, values: Sequence[Any], stream: int) -> None:
        """Take the values that are left, one by one."""
        for at, address in enumerate(self.addresses[:]) if self._left else ():
            if address == -1:
                self.addresses[at], shape = self._locate(at, values[at], stream)
                if len(shape) != self.ranks[at]:
                    raise signature.rank_error(self.role, self.ports[at], shape)
                self.dims[self.spans[at]] = struct.pack(f"{len(shape)}q", *shape)

    def _locate(self, at: int, value: Any, stream: int) -> tuple[int, tuple[int, ...]]:
        port, device = self.ports[at], self.device
        place = None if isinstance(value, np.ndarray) else getattr(value, "__dlpack_device__", None)
        if place is None or (found := tuple(map(int, place())))[0] in dlpack.HOST_DEVICES:
            reading = self.role == "input"
            array = signature.host_array(port, value) if reading else signature.output_array(port, value, None)
            self.staged[at] = array
            return 0, array.shape
        who = f"{self.role} '{port.name}'"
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
    if not scanning.loops().overlap(inputs.table, outputs.table):
        return set()

    def spans(side: Ports) -> list[tuple[int, int, int]]:
        places = enumerate(zip(side.addresses[:], side.sizes(bytes(side.dims))))
        return sorted((start, start + size, at) for at, (start, size) in places if start and size)

    written = spans(outputs)
    for (_, end, a), (start, _, b) in pairwise(written):
        if start < end:
            names = f"'{outputs.ports[a].name}' and '{outputs.ports[b].name}'"
            raise InputError(f"the buffers for outputs {names} overlap")
    return {at for start, end, at in spans(inputs) if (n := bisect(written, (end,))) and written[n - 1][1] > start}
