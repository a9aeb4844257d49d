"""The disk cache of compiled code.

An entry is one file: the SHA-256 of its key and data, then the data. A cache only saves time, so any fault of the
file system counts as a miss. ANYSHAPE_CACHE names the folder, or is "off".
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

log = logging.getLogger("anyshape")

LIMIT = 512 << 20  # bytes on disk, past which the entries used longest ago go
_SHELVES = 16  # each holds its share of the limit, so a store lists only a part of the cache
_BLOCK = 4096  # the least that a file occupies
_OURS = re.compile(r"[0-9a-f]{64}(\..+\.part)?")  # the folder is the user's choice, so other files are left alone


def folder() -> Path | None:
    """Where the cache lies, if there is one."""
    if chosen := os.environ.get("ANYSHAPE_CACHE"):
        return None if chosen.lower() == "off" else Path(chosen)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "anyshape"
    except RuntimeError:
        return None


def _path(key: Sequence[str]) -> Path | None:
    name = hashlib.sha256(json.dumps(list(key)).encode()).hexdigest()
    return root / name[0] / name if (root := folder()) else None


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def lookup(key: Sequence[str]) -> bytes | None:
    """The data stored under `key`, which must hold everything that affects it."""
    if (path := _path(key)) is None:
        return None
    try:
        content = path.read_bytes()
    except OSError:
        return None
    if content[:32] != _checksum(path, data := content[32:]):
        log.debug("ignoring the corrupt cache entry %s", path)
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return data


def store(key: Sequence[str], data: bytes) -> None:
    if (path := _path(key)) is None:
        return
    try:
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        handle, part = tempfile.mkstemp(".part", f"{path.name}.", path.parent)
        try:
            with open(handle, "wb") as file:
                file.write(_checksum(path, data) + data)
            os.replace(part, path)
        finally:
            Path(part).unlink(missing_ok=True)
        _trim(path.parent)
    except OSError as error:
        log.debug("cannot write to the kernel cache: %s", error)


def _trim(shelf: Path) -> None:
    """Delete the oldest entries, and what killed writers left, until the shelf is within its share of the limit."""
    entries = []
    for path in shelf.iterdir():
        with contextlib.suppress(FileNotFoundError):  # another process may be trimming too
            if _OURS.fullmatch(path.name):
                status = path.stat()
                entries.append((status.st_mtime_ns, max(status.st_size, _BLOCK), path))
    room = LIMIT // _SHELVES
    for _, size, path in sorted(entries, reverse=True):
        if (room := room - size) < 0:
            path.unlink(missing_ok=True)


def cached(key: Sequence[str], make: Callable[[], bytes]) -> bytes:
    """The data under `key`, made and stored if it is not there."""
    if (data := lookup(key)) is None:
        store(key, data := make())
    return data
