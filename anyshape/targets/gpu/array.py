"""The arrays that a run on device inputs returns."""

from __future__ import annotations

from typing import Any

import numpy as np

from anyshape.compiler.dtype import Array
from anyshape.targets.gpu import dlpack
from anyshape.targets.gpu.memory import Lease


class DeviceArray:
    """A dense array in GPU memory. Hand it on through DLPack, feed it to another run, or copy it with `np.asarray`."""

    __slots__ = ("_address", "_dims", "_kind", "_lease")

    def __init__(self, lease: Lease, address: int, kind: int, dims: bytes) -> None:
        """`kind` is a `dlpack.kind_word`, and `dims` are 64-bit words: the forms in which the next run wants them."""
        self._lease, self._address, self._kind, self._dims = lease, address, kind, dims

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(memoryview(self._dims).cast("q"))

    @property
    def dtype(self) -> np.dtype[Any]:
        return dlpack.TYPES[self._kind >> 32].numpy

    def __dlpack_device__(self) -> tuple[int, int]:
        driver = self._lease.pool.driver
        return driver.dlpack_type, driver.device

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> object:
        lease, driver = self._lease, self._lease.pool.driver
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a device array is exported only in place; np.asarray copies it to the host")
        if (reader := 0 if stream in (None, driver.dlpack_default_stream) else stream) != lease.stream:
            lease.readers = True
            if reader is not None and reader != -1:  # -1 asks for no ordering
                driver.enter()
                driver.order(lease.stream, reader)
        return dlpack.export(self, self._address, self.__dlpack_device__(), self._kind, self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a device array must be copied to reach the host")
        driver, host = self._lease.pool.driver, np.empty(self.shape, self.dtype)
        if host.size:
            driver.enter()
            driver.copy(host.ctypes.data, self._address, host.nbytes, self._lease.stream)
            driver.synchronize(self._lease.stream)
        return host if dtype is None else host.astype(dtype)

    def __repr__(self) -> str:
        return f"<anyshape device array {self.dtype.name}{list(self.shape)}>"
