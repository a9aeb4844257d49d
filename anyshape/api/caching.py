"""The cache of whole compiled models.

A binary ONNX file is looked up by its bytes, so a hit needs neither onnx nor the importer. A `Program`, such as a later
variant of a model, is looked up by its IR. An entry is a saved file with a note of what else the compile gave: its log,
and what a model with variants knows about them. Only this very code reads the note, so it is a pickle.
"""

from __future__ import annotations

import io
import logging
import mmap
import os
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anyshape.api import container, fingerprints, saving
from anyshape.api.model import Model, build_of
from anyshape.api.origin import Origin
from anyshape.api.recipe import Recipe
from anyshape.api.specialise import SpecialisingModel, compile_onnx
from anyshape.compiler.ir import Program
from anyshape.errors import ModelError
from anyshape.targets import cache
from anyshape.targets.base import Build
from anyshape.targets.plan.abi import stored_constants

if TYPE_CHECKING:
    from anyshape.api.compilation import DimBounds, InputDims, OnnxSource

log = logging.getLogger("anyshape")

_BINARY = b"\x08"  # the tag of `ir_version`, with which a binary model starts and no text does


def _is_worthwhile(recipe: Recipe) -> bool:
    """`ref` compiles nothing, and the emulator's code depends on the sanitizers in the process."""
    return recipe.target.name.startswith(("cpu", "gpu")) and cache.model_path([]) is not None


@contextmanager
def _logged() -> Iterator[list[tuple[int, str]]]:
    """What this thread logs meanwhile. A filter sees it without changing who handles it."""
    lines, thread = list[tuple[int, str]](), threading.get_ident()

    def note(record: logging.LogRecord) -> bool:
        if threading.get_ident() == thread and record.levelno >= logging.INFO:
            lines.append((record.levelno, record.getMessage()))
        return True

    log.addFilter(note)
    try:
        yield lines
    finally:
        log.removeFilter(note)


def _noted(model: Model, lines: Sequence[tuple[int, str]]) -> tuple[bytes, list[Build]]:
    """The note, and the builds to which it refers. It leaves out what the next caller brings: files and a recipe."""
    builds: list[Build] = []
    family, parts = (model._family, model._variants) if isinstance(model, SpecialisingModel) else (None, model)

    class Pickler(pickle.Pickler):
        def persistent_id(self, x: object) -> object:
            if isinstance(x, Model):
                builds.append(build_of(x))
                return "build", len(builds) - 1
            if isinstance(x, Origin):
                return "origin", sorted(x.files), x.path is None
            return ("recipe",) if family and x is family.recipe else None

    Pickler(note := io.BytesIO()).dump((lines, family, parts))
    return note.getvalue(), builds


class _Entry:
    """The place of one model in the cache."""

    def __init__(self, recipe: Recipe, key: Sequence[str]) -> None:
        self._recipe, self._path = recipe, cache.model_path([fingerprints.of_recipe(recipe), *key])

    def read(self, contents: Sequence[memoryview] = (), path: Path | None = None) -> Model | None:
        """`contents` are the ONNX file, which is at `path`, and then its external data, sorted by location."""
        if self._path is None or not os.path.isfile(self._path):
            return None
        recipe = self._recipe
        try:
            reader = container.mapped(self._path)
            if (note := saving.extras(reader).get(self._path.name)) is None:
                raise ModelError("it belongs to another key")
            builds = [saved.build_for(recipe.target) for saved in saving.programs(reader)]
        except ModelError as error:
            log.debug("ignoring the cache entry %s: %s", self._path, error)
            return None

        if recipe.calibration:  # further kinds of input need its outcome
            recipe = recipe.keeping_wide(builds[0].options.wide)

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, reference: Any) -> object:
                match reference:
                    case "build", position:
                        return recipe.load(builds[position])
                    case "origin", locations, copy:
                        return Origin.keeping(dict(zip(locations, contents, strict=True)), path, copy=copy)
                return lambda: recipe

        cache.touch(self._path)
        log.debug("found the compiled model in %s", self._path)
        lines, family, parts = Unpickler(io.BytesIO(note)).load()
        for level, line in lines:
            log.log(level, "%s", line)
        model: Model = SpecialisingModel(family, parts) if family else parts
        return model

    def fill(self, compile_it: Callable[[], Model], is_current: Callable[[], bool] = lambda: True) -> Model:
        """Compile the model, and store it unless its files have changed meanwhile."""
        with _logged() as lines:
            model = compile_it()
        note, builds = _noted(model, lines)
        if (path := self._path) and builds and is_current():
            size = sum(x.value.nbytes for build in builds for x in stored_constants(build.program.main))
            with suppress(ModelError):  # it cannot be saved
                cache.store_model(path, lambda file: saving.write_all(builds, file, {path.name: note}), size)
        return model


def compile_program(recipe: Recipe, program: Program) -> Model:
    if not _is_worthwhile(recipe):
        return recipe.compile(program)
    entry = _Entry(recipe, ["program", fingerprints.of_program(program)])
    return entry.read() or entry.fill(partial(recipe.compile, program))


def _bytes_of(source: OnnxSource) -> memoryview:
    """Nothing where they cannot be had. The importer then says why."""
    with suppress(Exception):  # each of protobuf's back ends has an error type of its own
        if isinstance(source, bytes | bytearray | memoryview):
            return memoryview(source).cast("B")
        if not isinstance(source, str | os.PathLike):
            return memoryview(source.SerializeToString())
        if os.path.isfile(source):
            with open(source, "rb") as file:
                return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return memoryview(b"")


def _stamps(paths: Sequence[Path]) -> list[object]:
    with suppress(OSError, ValueError):
        return [(x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in map(os.stat, paths)]
    return []


def _external_data(path: Path) -> Mapping[str, memoryview]:
    from anyshape.frontend.contents import external_data
    from anyshape.frontend.loading import load_model

    return dict(sorted(external_data(load_model(path, weights_in_place=True)).items()))


def compile_source(recipe: Recipe, source: OnnxSource, dims: DimBounds, input_dims: InputDims) -> Model:
    compile_it = partial(compile_onnx, source, recipe, dims, input_dims)
    path = Path(source).absolute() if isinstance(source, str | os.PathLike) else None
    paths = [path] if path else []
    stamps = _stamps(paths)
    try:
        request = fingerprints.of_value([path and path.suffix, dims, input_dims])
    except TypeError:  # the importer says what is wrong with them, if anything is
        return compile_it()
    if not _is_worthwhile(recipe) or (data := _bytes_of(source))[:1] != _BINARY:
        return compile_it()
    key = ["onnx", request, fingerprints.of_files([data], stamps)]
    if model := (entry := _Entry(recipe, key)).read([data], path):
        return model
    external = _external_data(path) if path else {}  # which only the parsed model can name
    if path and external:
        paths += [path.parent / location for location in external]
        stamps += _stamps(paths[1:])
        entry = _Entry(recipe, [*key, *external, fingerprints.of_files(external.values(), stamps)])
        if model := entry.read([data, *external.values()], path):
            return model
    del data, external  # their pages would count against the compile's peak memory
    return entry.fill(compile_it, lambda: _stamps(paths) == stamps)
