"""The ONNX model that a compiled model came from, kept for the kinds of input that are yet to come."""

from __future__ import annotations

import mmap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from anyshape.api.stored import Steps, viewed
from anyshape.compiler.dtype import Array

if TYPE_CHECKING:
    from anyshape.frontend.loading import ModelFile

SMALL = 1 << 22  # bytes: a model file up to this size is copied into memory

Piece: TypeAlias = "memoryview | tuple[Array, Steps]"  # bytes, or a weight as a saved program holds it


@dataclass(frozen=True)
class Origin:
    """`files` are the binary model and then its external data, each in pieces. If there are none, `loss` says why.

    A large file stays mapped, which costs no memory. It may be deleted or replaced, but not written over.
    """

    files: Mapping[str, Sequence[Piece]]
    loss: str = ""
    path: Path | None = None  # of the model file, where that is mapped
    stamp: tuple[int, ...] = ()

    @staticmethod
    def of(file: ModelFile, *, copy: bool) -> Origin:
        from anyshape.frontend.contents import contents_of

        if (contents := contents_of(file)) is None:
            return Origin({}, "a ModelProto of over 2 GiB is not kept: compile the model from its path")
        return Origin.keeping(contents, file.path, copy=copy)

    @staticmethod
    def keeping(contents: dict[str, memoryview], path: Path | None, *, copy: bool) -> Origin:
        name, model = next(iter(contents.items()))
        path = path if isinstance(model.obj, mmap.mmap) and not copy and len(model) > SMALL else None
        if path is None and not isinstance(model.obj, bytes):
            contents[name] = memoryview(bytes(model))
        origin = Origin({name: [data] for name, data in contents.items()}, "", path, _stamp(path) if path else ())
        origin.release()
        return origin

    @property
    def fault(self) -> str:
        """Why the model cannot be had, or nothing if it can."""
        if self.path and (now := _stamp(self.path)) != self.stamp and now[0] == self.stamp[0]:
            return f"'{self.path}' has been written over since it was compiled"
        return self.loss

    def contents(self) -> dict[str, memoryview]:
        def joined(pieces: Sequence[Piece]) -> memoryview:
            parts = [x if isinstance(x, memoryview) else memoryview(viewed(*x).tobytes()) for x in pieces]
            return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))

        return {location: joined(pieces) for location, pieces in self.files.items()}

    def opened(self) -> ModelFile:
        from anyshape.frontend.contents import reopened

        return reopened(self.contents())

    def release(self) -> None:
        """Unmap the pages that have been read of files that are mapped whole, until they are read again."""
        for data, *_ in self.files.values():
            if isinstance(data, memoryview) and isinstance(data.obj, mmap.mmap) and len(data) == len(data.obj):
                data.obj.madvise(mmap.MADV_DONTNEED)


def _stamp(path: Path) -> tuple[int, ...]:
    """Which file has this name, and then its size and when it was last written."""
    try:
        status = path.stat()
    except OSError:
        return (0,)
    return status.st_ino, status.st_size, status.st_mtime_ns
