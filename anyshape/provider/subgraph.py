"""A part of onnxruntime's graph as an ONNX model of its own."""

from __future__ import annotations

import logging
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from anyshape.api.compilation import compile
from anyshape.errors import Error

_log = logging.getLogger("anyshape")

_SMALL = 1 << 22  # bytes: a model up to this size is not worth a file descriptor


class Subgraph:
    """Its source is kept, for another kind of input or for onnxruntime. A large one lies in a file that has no name."""

    def __init__(self, pieces: Iterable[bytes], options: Mapping[str, Any]) -> None:
        file = tempfile.SpooledTemporaryFile(_SMALL)  # noqa: SIM115 - it closes with this object
        weakref.finalize(self, file.close).atexit = False
        for piece in pieces:
            file.write(piece)
        is_large = file.tell() > _SMALL
        file.seek(0)
        self.source = f"/proc/self/fd/{file.fileno()}" if is_large else file.read()
        self.threads: int | None = options.get("threads")
        self.model = compile(self.source, **options)


def cause_of(error: BaseException) -> str:
    """An error in words. One that we did not raise on purpose is named too, and its trace is logged."""
    _log.debug("where it failed", exc_info=error)
    return str(error) if isinstance(error, Error) else repr(error)
