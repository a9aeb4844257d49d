"""Saving builds and getting them back.

For each build a file has a portable part: the IR from before any pass, the target's name and the options. The lowered
IR, the kernels and the plan are a cache of what compiling that gives. If the cache does not fit, that is done again.
"""

from __future__ import annotations

import hashlib
import json
import logging
import zlib
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, BinaryIO

import anyshape
from anyshape import targets
from anyshape.api import options, records
from anyshape.api.arrays import ArrayWriter, read_array
from anyshape.api.container import Reader, Writer
from anyshape.api.stored import SourcedBuild, StoredProgram
from anyshape.compiler.ir import Program
from anyshape.errors import ModelError, TargetError
from anyshape.targets.base import Build, Target
from anyshape.targets.forking import no_fork

log = logging.getLogger("anyshape")


@cache
def source_digest() -> str:
    """Identifies the code that imports, compiles and runs. A version number would miss a change between releases."""
    package, digest = Path(__file__).parent.parent, hashlib.sha256(anyshape.__version__.encode())
    for folder in ("api", "compiler", "frontend", "ops", "passes", "targets"):
        for path in sorted((package / folder).rglob("*.*")):
            if "__pycache__" not in path.parts and path.is_file():
                digest.update(path.relative_to(package).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()


def host_machine() -> list[str]:
    """The host's LLVM triple, and then the extensions that generated code may use."""
    from anyshape.targets.codegen.native import host

    return [host().triple, *sorted(host().features)]


def _needed_machine(build: Build) -> list[str]:
    """What a build's host code may use, so that a file needs AMX only if a kernel of it does."""
    from anyshape.targets.codegen.native import unused_features

    unused = unused_features(kernel.source for kernel in build.kernels)
    return [name for name in host_machine() if name not in unused]


def write(build: Build, file: BinaryIO) -> None:
    write_all([build], file)


@no_fork()
def write_all(builds: Sequence[Build], file: BinaryIO, extras: Mapping[str, bytes | memoryview] = {}) -> None:
    """Write any number of builds, which share the weights that they have in common, and blobs by name."""
    writer = Writer(file)
    arrays = ArrayWriter(writer)
    programs = [_written(build, writer, arrays) for build in builds]
    places = {name: writer.blob(data) for name, data in extras.items()}
    writer.finish({"release": anyshape.__version__, "programs": programs, "extras": places})


def _written(build: Build, writer: Writer, arrays: ArrayWriter) -> dict[str, Any]:
    def compressed(text: str) -> list[int]:
        return writer.blob(zlib.compress(text.encode()))

    if not isinstance(build, SourcedBuild):
        raise ModelError("the model cannot be saved, since it was built from IR that had been through the passes")
    try:
        (source := build.source).outline()
    except ModelError as error:
        raise ModelError(f"the model cannot be saved, since it would not load: {error}") from None
    arrays.next_program()
    return {
        "target": build.target,
        "options": options.encode(build.options),
        "cache": {
            "digest": source_digest(),
            "machine": _needed_machine(build) if build.plan else [],
            "records": compressed(json.dumps(records.encode(build, writer, arrays), separators=(",", ":"))),
        },
        "ir": compressed(source.text),
        "tensors": [arrays.entry(array) | {"steps": steps} for array, steps in source.tensors],
        "constants": {name: {"tensor": at, "steps": steps} for name, (at, steps) in source.constants.items()},
    }


class Saved:
    """One of a file's programs."""

    def __init__(self, reader: Reader, entry: dict[str, Any]) -> None:
        self._reader, self._entry = reader, entry
        with reader.decoding():
            self.target, given = str(entry["target"]), dict(entry["options"])
        options.check_known(given, reader.what)
        with reader.decoding():
            self.options = options.decode(given)

    def _text(self, place: list[int]) -> str:
        return zlib.decompress(self._reader.blob(place)).decode()

    @cached_property
    def stored(self) -> StoredProgram:
        """The portable part. Its arrays are views of the file."""
        entry = self._entry
        with self._reader.decoding():
            tensors = [(read_array(self._reader, x), list(x["steps"])) for x in entry["tensors"]]
            constants = {name: (x["tensor"], x["steps"]) for name, x in entry["constants"].items()}
            return StoredProgram(self._text(entry["ir"]), tensors, constants)

    @property
    def is_rounded(self) -> bool:
        """Whether some weights were kept only in the 16 bits that the precision left of them."""
        stored = self.stored
        with self._reader.decoding():
            return any(step[0] == "cast" for _, steps in stored.tensors for step in steps)

    def source(self) -> Program:
        """The program from before the passes, for which the packed weights are copied back into their old order."""
        stored = self.stored
        with self._reader.decoding():
            return stored.restored()

    @cached_property
    def cached(self) -> Build | None:
        """The build that was saved, if this very code wrote it. Its constants are views of the file."""
        with self._reader.decoding():
            if self._entry["cache"]["digest"] != source_digest():
                return None
        stored = self.stored
        with self._reader.decoding():
            return records.decode(json.loads(self._text(self._entry["cache"]["records"])), self._reader, stored)

    def _misfit(self, target: Target) -> str:
        """Why the cache is of no use here, or nothing if it is."""
        if self.cached is None:
            return f"was saved by another version of anyshape ({self._reader.manifest.get('release')})"
        if target.name != self.target:
            return f"was compiled for {self.target}, and the card here is {target.name}"
        with self._reader.decoding():
            if (machine := self._entry["cache"]["machine"]) and (lacking := set(machine) - set(host_machine())):
                return f"was compiled for another CPU, with {', '.join(sorted(lacking))}"
        return ""

    def build_for(self, target: Target) -> Build:
        """The build that the file holds, or one made from its source if that is not for this target and machine."""
        if misfit := self._misfit(target):
            from anyshape.api.recipe import Recipe

            log.warning("%s %s, so it is being compiled again; save it anew to avoid that", self._reader.what, misfit)
            return Recipe.with_options(target, self.options).make(self.source())
        assert self.cached
        return self.cached

    @no_fork()
    def read(self, device: int) -> tuple[Target, Build]:
        with self._reader.decoding():
            target = target_here(self.target, device)
        return target, self.build_for(target)


def programs(reader: Reader) -> list[Saved]:
    if reader.version == 1:
        from anyshape.api.version1.migration import SavedVersion1

        return [SavedVersion1(reader)]
    with reader.decoding():
        entries = list(reader.manifest["programs"])
    return [Saved(reader, entry) for entry in entries]


def extras(reader: Reader) -> dict[str, memoryview]:
    """The named blobs, as views of the file."""
    with reader.decoding():
        return {name: reader.blob(place) for name, place in reader.manifest.get("extras", {}).items()}


def sole_program(reader: Reader) -> Saved:
    if len(found := programs(reader)) != 1:
        raise ModelError(f"{reader.what} holds {len(found)} programs, where one is needed")
    return found[0]


def read(reader: Reader, device: int) -> tuple[Target, Build]:
    return sole_program(reader).read(device)


def target_here(name: str, device: int) -> Target:
    """For a GPU, the card that is present, if one is. With none, the model loads and cannot run, as when compiled."""
    if name.startswith("gpu"):
        try:
            return targets.resolve("gpu", device)
        except TargetError:
            pass
    return targets.resolve(name, device)
