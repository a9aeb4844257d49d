"""The ONNX model that a compiled model came from, kept for the kinds of input that are yet to come."""

from __future__ import annotations

import mmap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from anyshape.frontend.loading import ModelFile

SMALL = 1 << 22  # bytes: a model up to this size is cheap to copy, into memory and into a saved file


@dataclass(frozen=True)
class Origin:
    """`contents` are the binary model and then its external data. Without them, `loss` says why they are gone.

    A large file stays mapped, which costs no memory. It may be deleted or replaced, but not written over.
    """

    contents: Mapping[str, memoryview]
    loss: str = ""
    path: Path | None = None  # of the model file, where that is mapped
    stamp: tuple[int, ...] = ()

    @staticmethod
    def of(file: ModelFile, *, copy: bool) -> Origin:
        from anyshape.frontend.contents import contents_of

        if (contents := contents_of(file)) is None:
            return Origin({}, "a ModelProto of over 2 GiB is not kept: compile the model from its path")
        name, model = next(iter(contents.items()))
        mapped = isinstance(model.obj, mmap.mmap) and file.path is not None
        if not isinstance(model.obj, bytes) and (copy or not mapped or len(model) <= SMALL):
            contents[name], mapped = memoryview(bytes(model)), False
        origin = Origin(contents, path=file.path, stamp=_stamp(file.path)) if mapped and file.path else Origin(contents)
        origin.release()
        return origin

    @property
    def size(self) -> int:
        return sum(map(len, self.contents.values()))

    @property
    def fault(self) -> str:
        """Why the model cannot be had, or nothing if it can."""
        if self.path and (now := _stamp(self.path)) != self.stamp and now[0] == self.stamp[0]:
            return f"'{self.path}' has been written over since it was compiled"
        return self.loss

    def opened(self) -> ModelFile:
        from anyshape.frontend.contents import reopened

        return reopened(self.contents)

    def release(self) -> None:
        """Unmap the pages that have been read, until they are read again."""
        for data in self.contents.values():
            if isinstance(data.obj, mmap.mmap) and memoryview(data.obj).readonly and len(data) == len(data.obj):
                data.obj.madvise(mmap.MADV_DONTNEED)


def _stamp(path: Path) -> tuple[int, ...]:
    """Which file has this name, and then its size and when it was last written."""
    try:
        status = path.stat()
    except OSError:
        return (0,)
    return status.st_ino, status.st_size, status.st_mtime_ns
