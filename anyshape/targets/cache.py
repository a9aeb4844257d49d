"""The disk cache of compiled code: kernels, and whole models.

A kernel's entry is one file: the SHA-256 of its key and data, then the data. A model's is a saved file. A cache only
saves time, so any fault of the file system counts as a miss. ANYSHAPE_CACHE names the folder, or is "off".
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

log = logging.getLogger("anyshape")

LIMIT = 512 << 20  # bytes of kernels on disk, past which the entries used longest ago go
MODEL_LIMIT = 4 << 30  # the same for models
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


def _name(key: Sequence[str]) -> str:
    return hashlib.sha256(json.dumps(list(key)).encode()).hexdigest()


def _path(key: Sequence[str]) -> Path | None:
    name = _name(key)
    return root / name[0] / name if (root := folder()) else None


def model_path(key: Sequence[str]) -> Path | None:
    """Where the model of that key lies, or would."""
    return root / "models" / _name(key) if MODEL_LIMIT and (root := folder()) else None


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
    touch(path)
    return data


def touch(path: Path) -> None:
    """Note that an entry has been used."""
    with contextlib.suppress(OSError):
        os.utime(path)


def store(key: Sequence[str], data: bytes) -> None:
    if path := _path(key):
        _publish(path, lambda file: file.write(_checksum(path, data) + data), len(data), LIMIT // _SHELVES)


def store_model(path: Path, write: Callable[[BinaryIO], object], size: int) -> None:
    """`size` is about how many bytes `write` will write."""
    _publish(path, write, size, MODEL_LIMIT)


def _publish(path: Path, write: Callable[[BinaryIO], object], size: int, room: int) -> None:
    """An entry appears whole or not at all, and whoever has mapped an old one keeps it."""
    try:
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        if size > min(room, shutil.disk_usage(path.parent).free // 2):
            log.debug("%d bytes are too many for the cache, or for its disk", size)
            return
        handle, part = tempfile.mkstemp(".part", f"{path.name}.", path.parent)
        try:
            with open(handle, "wb") as file:
                write(file)
            os.replace(part, path)
        finally:
            Path(part).unlink(missing_ok=True)
        _trim(path.parent, room)
    except OSError as error:
        log.debug("cannot write to the cache: %s", error)


def _entries(shelf: Path) -> Iterator[tuple[int, int, Path]]:
    """The time of last use, the bytes and the path of each entry, and of what killed writers left."""
    for path in shelf.iterdir() if shelf.is_dir() else ():
        with contextlib.suppress(FileNotFoundError):  # another process may be trimming too
            if _OURS.fullmatch(path.name):
                status = path.stat()
                yield status.st_mtime_ns, max(status.st_size, _BLOCK), path


def _trim(shelf: Path, room: int) -> None:
    """Delete the oldest entries until the rest fit."""
    for _, size, path in sorted(_entries(shelf), reverse=True):
        if (room := room - size) < 0:
            path.unlink(missing_ok=True)


def _shelves(root: Path) -> dict[str, list[Path]]:
    return {"kernels": [root / f"{number:x}" for number in range(_SHELVES)], "models": [root / "models"]}


def usage(root: Path) -> dict[str, dict[str, int]]:
    """For the kernels and for the models: how many `entries`, their `bytes`, and the `limit` on those."""
    limits, found = {"kernels": LIMIT, "models": MODEL_LIMIT}, {}
    for kind, shelves in _shelves(root).items():
        sizes = [size for shelf in shelves for _, size, _ in _entries(shelf)]
        found[kind] = {"entries": len(sizes), "bytes": sum(sizes), "limit": limits[kind]}
    return found


def clear(root: Path) -> None:
    for shelves in _shelves(root).values():
        for shelf in shelves:
            _trim(shelf, 0)


def cached(key: Sequence[str], make: Callable[[], bytes]) -> bytes:
    """The data under `key`, made and stored if it is not there."""
    if (data := lookup(key)) is None:
        store(key, data := make())
    return data
