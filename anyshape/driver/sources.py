"""What the MODEL argument may be, and how it becomes a compiled model."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from anyshape import targets
from anyshape.api import container, options, saving
from anyshape.api.calls import Call
from anyshape.api.compilation import DimBounds, InputDims, OnnxSource
from anyshape.api.model import Model, ordered
from anyshape.api.quantization import quantize
from anyshape.api.recipe import Recipe
from anyshape.api.specialise import import_for
from anyshape.compiler.ir import Program
from anyshape.compiler.kinds import Kind
from anyshape.compiler.pipeline import run_passes
from anyshape.compiler.printer import Printer
from anyshape.driver.flags import ModelFlags, TargetFlags
from anyshape.driver.output import complain, progress
from anyshape.errors import InputError, ModelError
from anyshape.verify.inputs import Feeds, read_inputs, with_bf16
from anyshape.verify.sizes import SizeSpace

_GENERATED_SAMPLES = 8


@dataclass(frozen=True)
class Source:
    """A model before compiling. For a saved model, `program` is its final IR, and `graph` its source."""

    name: str
    program: Program
    onnx: OnnxSource | None = None
    saved: saving.Saved | None = None
    unquantized: Program | None = None  # under --int8, what `program` was made from

    @cached_property
    def graph(self) -> Program:
        """The program in a form that a pipeline takes."""
        from anyshape.api.version1.unfuse import unfuse

        if self.saved is not None:
            return self.saved.source()
        return self.program if self.onnx is not None else self.program.with_main(unfuse(self.program.main))

    def recipe(self, flags: TargetFlags) -> Recipe:
        if self.saved is None:
            return flags.recipe()
        asked = flags.recipe(saving.target_here(self.saved.target, flags.device).name)
        merged = replace(self.saved.options, **options.encode(asked.options))
        if self.saved.is_rounded and merged.precision != self.saved.options.precision:
            complain(f"warning: '{self.name}' holds its weights in 16 bits; the ONNX file has them in full")
        return Recipe.with_options(asked.target, merged, asked.threads, asked.device)

    def compile(self, flags: TargetFlags, recipe: Recipe | None = None) -> Model:
        """A saved model is only loaded, unless the flags ask for another target, precision or pipeline."""
        if self.saved is not None and not flags.ask_for_a_compile:
            return Model(*self.saved.read(flags.device), threads=flags.threads, device=flags.device)
        recipe, program = recipe or self.recipe(flags), self.graph
        with progress("compiling") as doing:
            for step in recipe.passes:
                doing(f"running {step.name}")
                program = step(program)
            doing(f"generating code for {recipe.target.name}")
            return recipe.load(recipe.make(self.graph, program))


def open_model(flags: ModelFlags, *, fix: bool, inputs: Sequence[str] | None = None) -> Source:
    """With `fix`, `--dim seq=128` fixes the symbol. Without, the caller takes it as the size to run.

    `inputs` names the files of the inputs, which are read here only if their values decide a rank or an axis.
    """
    if flags.calibrate and not flags.int8:
        raise InputError("--calibrate goes with --int8")
    source = _opened(flags, fix, inputs)
    return _quantized(source, flags.calibrate) if flags.int8 else source


def _quantized(source: Source, files: Sequence[str] | None) -> Source:
    program = source.graph
    if files:
        samples: list[Any] = [read_inputs(program.inputs, [file]) for file in files]
    else:
        complain("warning: --int8 calibrates on generated inputs; give real ones with --calibrate")
        samples = [Feeds(program, seed=seed).at(SizeSpace(program).small) for seed in range(1, 1 + _GENERATED_SAMPLES)]
    with progress("calibrating"):
        return Source(source.name, quantize(program, samples), source.onnx, unquantized=program)


def _opened(flags: ModelFlags, fix: bool, inputs: Sequence[str] | None) -> Source:
    if flags.model is None:
        raise InputError("say which model: an ONNX file, a saved model, IR text, or 'demo' for the bundled one")
    path = Path(flags.model)
    dims: dict[str, int | tuple[int, int]] = {**flags.bounds, **(flags.sizes if fix else {})}
    if path.suffix.lower() in (".ir", ".anyshape") or container.is_saved_model(path):
        if dims or flags.input_dims:
            raise InputError(f"the dims of '{path}' are settled already: give bounds and fixed dims to the ONNX file")
        if path.suffix.lower() == ".ir":
            return Source(path.name, read_ir(path))
        return _saved_source(path)
    with progress(f"reading {flags.model}"):
        source = _onnx_source(flags.model)
        return Source(path.name, _imported(source, dims, flags.input_dims, inputs or ()), source)


def _saved_source(path: Path) -> Source:
    saved = saving.sole_program(container.mapped(path))
    if (final := saved.lowered) is None:
        final = run_passes(saved.source(), Recipe.with_options(targets.resolve(saved.target), saved.options).passes)
    return Source(path.name, final, saved=saved)


def _imported(source: OnnxSource, dims: DimBounds, input_dims: InputDims, inputs: Sequence[str]) -> Program:
    """The program for the kind of the inputs that are given in files. Any others will be generated."""
    from anyshape.frontend import NeedsValues, import_model
    from anyshape.frontend.loading import load_model
    from anyshape.frontend.signature import declared_inputs

    file = load_model(source, weights_in_place=True)
    try:
        if not inputs:
            return import_model(file, dims=dims, input_dims=input_dims)
        declared = declared_inputs(file.proto, dims or {}, input_dims or {})
        given = read_inputs(Kind.declared(declared).inputs, inputs)
        ordered("input", [port.name for port in declared], dict.fromkeys([*(x.name for x in declared), *given]))
        return import_for(file, Call(declared, given, partial=True)).program
    except NeedsValues as need:
        raise InputError(f"{need}: run, verify and perf take that from --input") from None


def check_not_the_model(output: Path | None, flags: ModelFlags) -> None:
    if output and flags.model and output.exists() and Path(flags.model).exists() and output.samefile(flags.model):
        raise InputError(f"writing '{output}' would overwrite the model itself")


def _onnx_source(name: str) -> OnnxSource:
    if name == "demo" and not Path(name).is_file():
        from anyshape.driver.demo import encoder

        return encoder()
    if name.startswith("hf://"):
        from anyshape.driver.hub import download

        return download(name)
    return name


def _constants_beside(path: Path) -> Path:
    return path.with_name(path.name + ".npz")


def read_ir(path: Path) -> Program:
    constants = {}
    try:
        text = path.read_text("utf-8-sig")
        if (path := _constants_beside(path)).exists():
            with np.load(path) as stored:
                constants = {name: with_bf16(x) for name, x in stored.items()}
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ModelError(f"cannot read '{path}': {getattr(error, 'strerror', error)}") from None
    return Program.parse(text, constants)


def write_ir(program: Program, path: Path) -> None:
    """The text, and beside it the large constants that the text only names."""
    printer = Printer()
    text = printer.program(program)
    if printer.constants:
        with container.replacing(_constants_beside(path)) as file:
            np.savez(file, allow_pickle=False, **printer.constants)
    write_file(path, text)


def write_file(path: Path, content: str | bytes) -> None:
    with container.replacing(path) as file:
        file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
