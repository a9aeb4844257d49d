"""Reading a model from a file, from bytes or from a ModelProto."""

from __future__ import annotations

import mmap
import os
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TypeAlias

import onnx

from anyshape.errors import InputError, ModelError
from anyshape.frontend.wire import OWN_FILE, parse_model

Source: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"

_LFS_POINTER = b"version https://git-lfs"
_ORT_FORMAT = b"ORTM"  # the identifier of a flatbuffer, which follows its 4-byte offset


@dataclass
class ModelFile:
    """A model, and the place from which its external data is found."""

    proto: onnx.ModelProto
    path: Path | None = None
    _mapped: dict[str, memoryview] = field(default_factory=dict)

    def external(self, location: str) -> memoryview:
        """The contents of an external data file, mapped once."""
        if location not in self._mapped:
            self._mapped[location] = _map(self._locate(location), "the external data file")
        return self._mapped[location]

    def _locate(self, location: str) -> Path:
        if self.path is None:
            raise ModelError(f"the model keeps data in the file '{location}', so pass the model's path")
        relative = PurePosixPath(location)
        if location and "\0" not in location and not relative.is_absolute() and ".." not in relative.parts:
            path = self.path.parent / relative
            # A Hugging Face cache links the model and its data into one other folder.
            homes = (os.path.realpath(self.path.parent), Path(os.path.realpath(self.path)).parent)
            if any(Path(os.path.realpath(path)).is_relative_to(home) for home in homes):
                return path
        raise ModelError(f"the external data path {location!r} leaves the model's folder")


def load_model(source: Source | ModelFile, *, weights_in_place: bool = False) -> ModelFile:
    """With `weights_in_place` large initialisers stay where they are, and the proto is of no use without the file."""
    if isinstance(source, ModelFile):
        return source
    if isinstance(source, onnx.ModelProto):
        return ModelFile(_checked(source, "the model"))
    if isinstance(source, bytes | bytearray | memoryview):
        data = _usable(memoryview(source), "the model")
        return ModelFile(_parse(data, "protobuf", "the model", weights_in_place), None, {OWN_FILE: data})
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"expected a path, bytes or an onnx.ModelProto, but got {type(source).__name__}")
    path = Path(source)
    form = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower()) or "protobuf"
    data = _map(path, "the model file")
    return ModelFile(_parse(data, form, f"'{path}'", weights_in_place), path.absolute(), {OWN_FILE: data})


def _map(path: Path, role: str) -> memoryview:
    try:
        if path.exists() and not path.is_file():
            raise ModelError(f"{role} '{path}' is not a file")
        with path.open("rb") as file:
            empty = os.fstat(file.fileno()).st_size == 0
            data = memoryview(b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {role} '{path}': {getattr(error, 'strerror', error)}") from None
    return _usable(data, f"{role} '{path}'")


def _usable(data: memoryview, what: str) -> memoryview:
    if not len(data):
        raise ModelError(f"{what} is empty")
    if data[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise ModelError(f"{what} is a Git LFS pointer; fetch the real file with 'git lfs pull'")
    if data[4:8] == _ORT_FORMAT:
        raise ModelError(f"{what} is in onnxruntime's own .ort format; use the .onnx file that it was made from")
    return data


def _parse(data: memoryview, form: str, what: str, weights_in_place: bool) -> onnx.ModelProto:
    try:
        if form == "protobuf":
            proto = parse_model(data) if weights_in_place else onnx.ModelProto.FromString(data)
        elif form == "onnxtxt":
            proto = onnx.parser.parse_model(str(data, "utf-8-sig"))
        else:
            proto = onnx.serialization.registry.get(form).deserialize_proto(str(data, "utf-8-sig"), onnx.ModelProto())
    except MemoryError:
        raise ModelError(f"there is not enough memory to read {what}") from None
    except Exception as error:  # each of the four parsers has error types of its own
        raise ModelError(f"{what} is not a valid ONNX model, or is cut short: {str(error)[:400]}") from None
    return _checked(proto, what)


def _checked(proto: onnx.ModelProto, what: str) -> onnx.ModelProto:
    if not proto.HasField("graph"):
        raise ModelError(f"{what} is not a valid ONNX model: it has no graph")
    if not proto.opset_import:
        raise ModelError(f"{what} is not a valid ONNX model, or is cut short: it names no opset")
    if not proto.graph.output:
        raise ModelError(f"{what} has no outputs")
    for port in (*proto.graph.input, *proto.graph.output):
        if not isinstance(port.name, str):  # protobuf hands over as bytes what it cannot decode
            raise ModelError(f"{what} is not a valid ONNX model: the name {port.name!r} is not UTF-8")
    return proto
