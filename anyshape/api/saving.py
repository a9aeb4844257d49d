"""Saving a build and getting it back.

A file has a portable part, the final IR with its weights, and a native part, the kernels and the plan. Where the native
part does not fit, the portable part is compiled again.
"""

from __future__ import annotations

import hashlib
import json
import logging
import zlib
from functools import cache
from pathlib import Path
from typing import BinaryIO

import numpy as np

import anyshape
from anyshape import targets
from anyshape.api import records
from anyshape.api.container import Reader, Writer
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Program
from anyshape.compiler.pipeline import run_passes
from anyshape.compiler.printer import Printer
from anyshape.errors import ModelError, TargetError
from anyshape.targets.base import PRECISIONS, Build, Options, Target

log = logging.getLogger("anyshape")


@cache
def source_digest() -> str:
    """Identifies the code that generates and runs kernels. A version number would miss a change between releases."""
    package, digest = Path(__file__).parent.parent, hashlib.sha256(anyshape.__version__.encode())
    for folder in ("api", "compiler", "ops", "passes", "targets"):
        for path in sorted((package / folder).rglob("*.*")):
            if "__pycache__" not in path.parts and path.is_file():
                digest.update(path.relative_to(package).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()


def host_machine() -> list[str]:
    """The host's LLVM triple, and then the extensions that generated code may use."""
    from anyshape.targets.codegen.native import host

    return [host().triple, *sorted(host().features)]


def write(build: Build, file: BinaryIO) -> None:
    printer, writer = Printer(stored=True), Writer(file)
    text = printer.program(build.program)
    try:
        Program.parse(text, printer.constants)
    except ModelError as error:
        raise ModelError(f"the model cannot be saved, since it would not load: {error}") from None
    constants, places = {}, dict[object, list[int]]()
    for name, value in printer.constants.items():
        memory = (value.ctypes.data, value.nbytes) if value.flags.c_contiguous else name  # a tied weight has two shapes
        if memory not in places:
            places[memory] = writer.blob(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        constants[name] = {"type": str(DType.of(value.dtype)), "dims": value.shape, "data": places[memory]}
    native = json.dumps(records.encode(build, writer), separators=(",", ":"))
    writer.finish(
        {
            "release": anyshape.__version__,
            "target": build.target,
            "precision": build.options.precision,
            "ir": writer.blob(zlib.compress(text.encode())),
            "constants": constants,
            "native": {
                "digest": source_digest(),
                "machine": host_machine() if build.plan else [],
                "records": writer.blob(zlib.compress(native.encode())),
            },
        }
    )


def read_program(reader: Reader) -> Program:
    """The final IR. Its constants are views of the file."""
    with reader.decoding():
        constants = {
            name: np.frombuffer(reader.blob(x["data"]), np.uint8).view(DType[x["type"]].numpy).reshape(x["dims"])
            for name, x in reader.manifest["constants"].items()
        }
        text = zlib.decompress(reader.blob(reader.manifest["ir"])).decode()
        if reader.manifest["native"]["digest"] == source_digest():
            return Program.parse(text, constants)
        from anyshape.api.version1.text import parse

        return parse(text, constants)


def read(reader: Reader, device: int) -> tuple[Target, Build]:
    """The build that the file holds, or one made from its IR if that cannot run here."""
    with reader.decoding():
        name, precision, native = (reader.manifest[key] for key in ("target", "precision", "native"))
        if precision not in (None, *PRECISIONS):
            raise ValueError(f"unknown precision {precision}")
        target, misfit = target_here(name, device), ""
        if native["digest"] != source_digest():
            misfit = f"was saved by another version of anyshape ({reader.manifest['release']})"
        elif target.name != name:
            misfit = f"was compiled for {name}, and the card here is {target.name}"
        elif native["machine"] and (lacking := set(native["machine"]) - set(host_machine())):
            misfit = f"was compiled for another CPU, with {', '.join(sorted(lacking))}"
    program = read_program(reader)
    if not misfit:
        with reader.decoding():
            return target, records.decode(json.loads(zlib.decompress(reader.blob(native["records"]))), reader, program)
    from anyshape.api.version1.unfuse import unfuse

    log.warning("%s %s, so it is being compiled again; save it anew to avoid that", reader.what, misfit)
    passes = target.passes(Options(arithmetic_of(precision)))
    return target, target.build(run_passes(program.with_main(unfuse(program.main)), passes), Options(precision))


def arithmetic_of(precision: str | None) -> str | None:
    """What is left to say of a precision once the IR has its 16-bit types."""
    return precision if precision == "tf32" else None


def target_here(name: str, device: int) -> Target:
    """For a GPU, the card that is present, if one is. With none, the model loads and cannot run, as when compiled."""
    if name.startswith("gpu"):
        try:
            return targets.resolve("gpu", device)
        except TargetError:
            pass
    return targets.resolve(name, device)
