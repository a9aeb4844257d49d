"""The arrays that a run on device inputs returns."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from anyshape.compiler.dtype import Array
from anyshape.targets.gpu.runtime import dlpack
from anyshape.targets.gpu.runtime.memory import Lease

ADDRESS, KIND, STREAM, DRIVER, DIMS = range(5)  # the words of an array's record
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
        return self._words[ADDRESS]

    @property
    def shape(self) -> tuple[int, ...]:
        return struct.unpack_from(f"{len(self._record) // 8 - DIMS}q", self._record, 8 * DIMS)

    @property
    def dtype(self) -> np.dtype[Any]:
        return dlpack.TYPES[self._words[KIND] >> 32].numpy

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
        return dlpack.export(self, self._address, self.__dlpack_device__(), self._words[KIND], self.shape, versioned)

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
