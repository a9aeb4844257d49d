"""The arrays that a run on device inputs returns."""

from __future__ import annotations

import ctypes
import struct
from functools import cache
from typing import Any

import numpy as np

from anyshape.compiler.dtype import Array, DType
from anyshape.targets.codegen import ir, native
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.ir import Pointer, Value
from anyshape.targets.gpu.runtime import dlpack
from anyshape.targets.gpu.runtime.memory import Lease

_ADDRESS, _KIND, _STREAM, _DRIVER, _DIMS = range(5)  # the words of an array's record
ANY_STREAM = -1  # in place of the stream of an array that no run of its model need wait for
_HEAD = struct.Struct("qqqq")


class DeviceArray:
    """A dense array in GPU memory. Hand it on through DLPack, feed it to another run, or copy it with `np.asarray`."""

    __slots__ = ("_lease", "_record")

    def __init__(self, lease: Lease, address: int, kind: int, dims: bytes) -> None:
        """`kind` is a `dlpack.kind_word`, and `dims` are 64-bit words: the forms in which the next run wants them."""
        self._lease, self._record = lease, _HEAD.pack(address, kind, lease.stream, id(lease.pool.device)) + dims

    @property
    def _words(self) -> memoryview:
        return memoryview(self._record).cast("q")

    @property
    def _address(self) -> int:
        return self._words[_ADDRESS]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._words[_DIMS:])

    @property
    def dtype(self) -> np.dtype[Any]:
        return dlpack.TYPES[self._words[_KIND] >> 32].numpy

    def __dlpack_device__(self) -> tuple[int, int]:
        device = self._lease.pool.device
        return device.dlpack_type, device.index

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> object:
        lease, device = self._lease, self._lease.pool.device
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a device array is exported only in place; np.asarray copies it to the host")
        if (reader := 0 if stream in (None, device.dlpack_default_stream) else stream) != lease.stream:
            lease.readers = True
            if reader is not None and reader != -1:  # -1 asks for no ordering
                with device.entered():
                    lease.pool.hold(reader)
        versioned = max_version is not None and max_version[0] >= 1
        return dlpack.export(self, self._address, self.__dlpack_device__(), self._words[_KIND], self.shape, versioned)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a device array must be copied to reach the host")
        device, host = self._lease.pool.device, np.empty(self.shape, self.dtype)
        if host.size:
            with device.entered():
                self._lease.pool.hold(0)
                device.copy(host.ctypes.data, self._address, host.nbytes, 0)
                device.synchronize(0)
        return host if dtype is None else host.astype(dtype)

    def __repr__(self) -> str:
        return f"<anyshape device array {self.dtype.name}{list(self.shape)}>"


@cache
def gatherer() -> Any:
    """`gather(values, DeviceArray, "_record", stream, id(device), kinds, addresses, dims)`, as `dlpack.scanner` is.

    It takes the device arrays that need no wait, such as a decoder's cache, and leaves the other values' words alone.
    """
    library = native.Library(native.compile_unit([_gather()]).binary)
    library.pin()
    signature = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.py_object] * 3, *[ctypes.c_int64] * 5)
    return signature(library.address("gather"))


def _gather() -> ir.Function:
    emit = Emitter()
    values, own, name, stream, device = scalars = [Value(DType.i64) for _ in range(5)]
    kinds, addresses, dims = (Pointer(DType.i64, hint, writable=True) for hint in ("kinds", "addresses", "dims"))
    taken = emit.variable(emit.value(0))
    with dlpack.each_of_type(emit, values, own, kinds) as (i, value, kind, rank, at):
        record = emit.call("PyObject_GetAttr", DType.i64, value, name)
        words = emit.locate(emit.call("PyBytes_AsString", DType.i64, record), DType.i64)
        own = emit.load(words, _STREAM)
        ready, wanted = emit("or", emit("eq", own, stream), emit("eq", own, ANY_STREAM)), {_KIND: kind, _DRIVER: device}
        with emit.when(emit.both(ready, *(emit("eq", emit.load(words, word), x) for word, x in wanted.items()))):
            emit.store(addresses, i, emit.load(words, _ADDRESS))
            with emit.loop(rank) as axis:
                emit.store(dims, at + axis, emit.load(words, _DIMS + axis))
            emit.assign(taken, emit("add", emit.read(taken), 1))
        emit.do("Py_DecRef", record)
    emit.leave(emit.read(taken))
    return emit.function("gather", [*scalars, kinds, addresses, dims], Value(DType.i64))
