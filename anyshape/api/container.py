"""The outer layout of a saved model: a header, aligned blobs and a JSON manifest. docs/file-format.md specifies it."""

from __future__ import annotations

import io
import json
import mmap
import os
import secrets
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from anyshape.errors import InputError, ModelError

MAGIC = b"ANYSHAPE"
VERSION = 2
ALIGNMENT = 256  # of every blob, so that kernels can use mapped weights where they lie

# The magic, the version, the CRC-32 of all that follows the header, and the manifest's offset and length.
_HEADER = struct.Struct("<8sIIQQ")
_PIECE = 1 << 24

Release: TypeAlias = Callable[[int, int], None]  # unmaps the pages of a range, until they are next read


class Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._checksum, self._length = file, 0, _HEADER.size
        file.write(bytes(_HEADER.size))

    def blob(self, data: bytes | memoryview) -> list[int]:
        """Append some bytes, and return their offset and length."""
        for part in (bytes(-self._length % ALIGNMENT), data):
            self._file.write(part)
            self._checksum, self._length = zlib.crc32(part, self._checksum), self._length + len(part)
        return [self._length - len(data), len(data)]

    def finish(self, manifest: dict[str, Any]) -> None:
        place = self.blob(json.dumps(manifest).encode())
        self._file.seek(0)
        self._file.write(_HEADER.pack(MAGIC, VERSION, self._checksum, *place))


def _checksum(data: memoryview, release: Release | None) -> int:
    """Read in pieces and let each go, so that weights which no run touches, as most of an embedding, cost no memory."""
    checksum = 0
    for start in range(0, len(data), _PIECE):
        checksum = zlib.crc32(data[max(start, _HEADER.size) : start + _PIECE], checksum)
        if release:
            release(start, _PIECE)
    return checksum


class Reader:
    """A file's checked contents. `what` names it in errors."""

    def __init__(self, data: memoryview, what: str, release: Release | None = None) -> None:
        self._data, self.what = data, what
        if data[: len(MAGIC)] != MAGIC:
            hint = "it is empty" if not len(data) else "for an ONNX model, use anyshape.compile"
            raise ModelError(f"{what} is not a saved anyshape model: {hint}")
        _, version, checksum, *place = _HEADER.unpack(bytes(data[: _HEADER.size]).ljust(_HEADER.size, b"\1"))
        if len(data) >= _HEADER.size and not 1 <= version <= VERSION:
            raise ModelError(
                f"{what} has format version {version}, and this anyshape reads up to {VERSION}: upgrade it"
            )
        if sum(place) > len(data):
            raise ModelError(f"{what} is cut short: it has only {len(data)} bytes")
        if sum(place) != len(data) or _checksum(data, release) != checksum:
            raise ModelError(f"{what} is corrupt: its checksum does not match")
        self.version: int = version
        with self.decoding():
            self.manifest: dict[str, Any] = json.loads(bytes(self.blob(place)))

    def blob(self, place: list[int]) -> memoryview:
        offset, length = place
        if not 0 <= offset <= offset + length <= len(self._data):
            raise ValueError("a blob lies outside the file")
        return self._data[offset : offset + length]

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """A file that some other program wrote can have a good checksum and yet make no sense."""
        try:
            yield
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, zlib.error) as error:
            raise ModelError(f"{self.what} is malformed: {error!r}") from None
        except ModelError as error:
            raise ModelError(f"{self.what} is malformed: {error}") from None


def is_saved_model(path: Path) -> bool:
    try:
        with path.open("rb") if path.is_file() else io.BytesIO() as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def mapped(path: str | os.PathLike[str]) -> Reader:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected the path of a saved model, but got {type(path).__name__}")
    try:
        if Path(path).exists() and not Path(path).is_file():
            raise ModelError(f"'{path}' is not a file")
        with open(path, "rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if os.fstat(file.fileno()).st_size else b""
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read '{path}': {getattr(error, 'strerror', error)}") from None
    release = partial(data.madvise, mmap.MADV_DONTNEED) if isinstance(data, mmap.mmap) else None
    return Reader(memoryview(data), f"'{path}'", release)


def copied(content: bytes, what: str) -> Reader:
    """A reader of bytes, which are moved to memory that is aligned as a mapped file is."""
    data = mmap.mmap(-1, max(len(content), 1))
    data.write(content)
    return Reader(memoryview(data)[: len(content)].toreadonly(), what)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` only once it is whole. Whoever has mapped the old one keeps it."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected a path to write to, but got {type(path).__name__}")
    try:
        final = Path(os.path.realpath(path))
        if final.exists() and not final.is_file():
            raise InputError(f"cannot write '{path}': it exists, and is not a file")
        part = final.with_name(f".{final.name[:100]}.{secrets.token_hex(4)}.part")
        try:
            with part.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if final.exists():
                part.chmod(final.stat().st_mode)
            part.replace(final)
        finally:
            part.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write '{path}': {error.strerror}") from None
