"""What the MODEL argument may be, and how it becomes a compiled model."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from anyshape import targets
from anyshape.api import calibration, container, draws, family_file, options, quantization, saving
from anyshape.api.calls import Call
from anyshape.api.compilation import DimBounds, OnnxSource
from anyshape.api.model import Model, Values
from anyshape.api.recipe import Recipe
from anyshape.api.specialise import Family, SpecialisingModel, Variant, broken_guard, compile_onnx, import_for
from anyshape.compiler.ir import Program
from anyshape.compiler.kinds import Declared, Kind
from anyshape.compiler.pipeline import run_passes
from anyshape.compiler.printer import Printer
from anyshape.driver.flags import ModelFlags, TargetFlags
from anyshape.driver.output import complain, progress
from anyshape.errors import InputError, ModelError
from anyshape.verify.inputs import Feeds, read_inputs, with_bf16
from anyshape.verify.sizes import SizeSpace

if TYPE_CHECKING:
    from anyshape.frontend.loading import ModelFile

_GENERATED_SAMPLES = 8


@dataclass(frozen=True)
class Source:
    """A model before compiling. For a saved model, `program` is its final IR, and `graph` its source."""

    name: str
    program: Program
    onnx: OnnxSource | None = None
    saved: saving.Saved | None = None
    family: Family | None = None  # of a saved model that lacks the program for these inputs
    unquantized: Program | None = None  # where the flags quantise, what `program` was made from
    samples: Sequence[Values] = ()  # of --calibrate, for a 16-bit precision
    _recipes: dict[str, Recipe] = field(default_factory=dict, init=False)  # calibrated ones, by their flags

    @cached_property
    def graph(self) -> Program:
        """The program in a form that a pipeline takes."""
        from anyshape.api.version1.unfuse import unfuse

        if self.saved is not None:
            graph = self.saved.source()
        else:
            graph = self.program if self.onnx is not None else self.program.with_main(unfuse(self.program.main))
        return calibration.named(graph) if self.samples else graph

    @property
    def fed(self) -> Program:
        """The program for which to make inputs. The tensors of a state are among them, as in the ONNX model."""
        return self.graph if self.saved is not None and self.saved.options.state else self.program

    def recipe(self, flags: TargetFlags) -> Recipe:
        if not self.samples:
            return self._recipe(flags)
        if (key := repr(flags)) not in self._recipes:
            recipe = self._recipe(flags).with_calibration(self.samples)
            with progress("calibrating"):
                self._recipes[key] = calibration.for_program(recipe, self.graph)
        return self._recipes[key]

    def _recipe(self, flags: TargetFlags) -> Recipe:
        if self.family is not None:
            return _merged(self.family.target, self.family.recipe().options, flags)
        if self.saved is None:
            return flags.recipe()
        recipe = _merged(self.saved.target, self.saved.options, flags)
        if self.saved.is_rounded and (self.samples or recipe.options.precision != self.saved.options.precision):
            complain(f"warning: '{self.name}' holds its weights in 16 bits; the ONNX file has them in full")
        return recipe

    def compile(self, flags: TargetFlags, recipe: Recipe | None = None) -> Model:
        """A saved model is only loaded, unless the flags ask for another target, precision or pipeline."""
        if self.saved is not None and not (flags.ask_for_a_compile or self.samples):
            return Model(*self.saved.read(flags.device), threads=flags.threads, device=flags.device)
        recipe, program = recipe or self.recipe(flags), self.graph
        with progress("compiling") as doing:
            for step in recipe.passes:
                doing(f"running {step.name}")
                program = step(program)
            doing(f"generating code for {recipe.target.name}")
            return recipe.load(recipe.make(self.graph, program))


def _merged(target: str, saved: options.RecipeOptions, flags: TargetFlags) -> Recipe:
    """The recipe of a saved model, as the flags amend it."""
    asked = flags.recipe(saving.target_here(target, flags.device).name)
    merged = replace(saved, **options.encode(asked.options))
    return Recipe.with_options(asked.target, merged, asked.threads, asked.device)


def whole_model(flags: ModelFlags, target: TargetFlags, seed: int | None) -> Model:
    """The compiled model with all that it needs for further kinds of input, where `open_model` gives one program."""
    path = Path(flags.model or "")
    if flags.model and not (flags.quantized or _is_imported(path)):
        with progress(f"compiling {flags.model}"):
            dims: DimBounds = {**flags.bounds, **flags.sizes}
            onnx, recipe = _onnx_source(flags.model), target.recipe().seeded(seed)
            if flags.calibrate:
                ports = Kind.declared(_declared(onnx, dims, flags)[1]).inputs
                recipe = recipe.with_calibration(read_inputs(ports, [file]) for file in flags.calibrate)
            return compile_onnx(onnx, recipe, dims, flags.input_dims)
    if seed is not None and container.is_saved_model(path):
        raise InputError(f"the seed of '{path}' is settled already: give --seed to the ONNX file")
    is_saved = container.is_saved_model(path) and not (
        flags.quantized or flags.calibrate or flags.dim or flags.input_dim
    )
    if is_saved and family_file.KEY in saving.extras(reader := container.mapped(path)):
        if not target.ask_for_a_compile:
            return family_file.read(reader, target.threads, target.device)
        family, kinds = family_file.read_family(reader, target.threads, target.device)
        recipe = _merged(family.target, family.recipe().options, target).seeded(family.recipe().seed)
        models = [_saved_source(path, saved).compile(target) for saved in saving.programs(reader)]
        variants = [Variant(*kind, model) for kind, model in zip(kinds, models)]
        return SpecialisingModel(replace(family, recipe=lambda: recipe, target=recipe.target.name), variants)
    source = open_model(flags, fix=True)
    return replace(source, program=draws.seeded(source.program, draws.checked_seed(seed))).compile(target)


def open_model(flags: ModelFlags, *, fix: bool, inputs: Sequence[str] | None = None) -> Source:
    """With `fix`, `--dim seq=128` fixes the symbol. Without, the caller takes it as the size to run.

    `inputs` names the files of the inputs, which are read here to tell their kind.
    """
    source = _opened(flags, fix, inputs)
    if flags.calibrate and not flags.quantized:
        return replace(source, samples=[read_inputs(source.fed.inputs, [file]) for file in flags.calibrate])
    return _quantized(source, flags.calibrate, flags.quantized) if flags.quantized else source


def _quantized(source: Source, files: Sequence[str] | None, to: str) -> Source:
    program = source.graph
    samples: list[Any] = [read_inputs(program.inputs, [file]) for file in files or ()]
    if not samples and to == "int8":
        complain("warning: --int8 calibrates on generated inputs; give real ones with --calibrate")
        samples = [Feeds(program, seed=seed).at(SizeSpace(program).small) for seed in range(1, 1 + _GENERATED_SAMPLES)]
    with progress("quantising"):
        result, losses = quantization.quantized(program, samples, to)
    complain("\n".join(quantization.report(losses, to)))
    return Source(source.name, result, source.onnx, unquantized=program)


def _opened(flags: ModelFlags, fix: bool, inputs: Sequence[str] | None) -> Source:
    if flags.model is None:
        raise InputError("say which model: an ONNX file, a saved model, IR text, or 'demo' for the bundled one")
    path = Path(flags.model)
    dims: dict[str, int | tuple[int, int]] = {**flags.bounds, **(flags.sizes if fix else {})}
    if _is_imported(path):
        if dims or flags.input_dims:
            raise InputError(f"the dims of '{path}' are settled already: give bounds and fixed dims to the ONNX file")
        if path.suffix.lower() == ".ir":
            return Source(path.name, read_ir(path))
        return _saved_for(path, inputs or ())
    with progress(f"reading {flags.model}"):
        source = _onnx_source(flags.model)
        return Source(path.name, _imported(source, dims, flags, inputs or ()), source)


def _is_imported(path: Path) -> bool:
    """Whether a file is IR text or a saved model, and not ONNX."""
    return path.suffix.lower() in (".ir", ".anyshape") or container.is_saved_model(path)


def _saved_for(path: Path, inputs: Sequence[str]) -> Source:
    """The program of a saved model that suits the inputs in some files, or else a new one from its ONNX model."""
    if family_file.KEY not in saving.extras(reader := container.mapped(path)):
        return _saved_source(path, saving.sole_program(reader))
    family, kinds = family_file.read_family(reader, None, 0)
    call = _call(family.inputs, inputs, {})
    for (kind, _), saved in zip(kinds, saving.programs(reader)):
        if call.is_of(kind) and not broken_guard((source := _saved_source(path, saved)).program, call.sizes(kind)):
            return source
    program = draws.seeded(_program_for(family.origin_for(call), call), family.recipe().seed)
    return Source(path.name, program, family=family)


def _saved_source(path: Path, saved: saving.Saved) -> Source:
    if saved.cached:
        final = saved.cached.program
    else:
        final = run_passes(saved.source(), Recipe.with_options(targets.resolve(saved.target), saved.options).passes)
    return Source(path.name, final, saved=saved)


def _declared(source: OnnxSource, dims: DimBounds, flags: ModelFlags) -> tuple[ModelFile, Sequence[Declared]]:
    from anyshape.frontend.loading import load_model
    from anyshape.frontend.signature import declared_inputs

    file = load_model(source, weights_in_place=True)
    return file, declared_inputs(file.proto, dims or {}, flags.input_dims)


def _imported(source: OnnxSource, dims: DimBounds, flags: ModelFlags, inputs: Sequence[str]) -> Program:
    file, declared = _declared(source, dims, flags)
    return _program_for(file, _call(declared, inputs, flags.sizes))


def _call(declared: Sequence[Declared], files: Sequence[str], sizes: Mapping[str, int]) -> Call:
    """The inputs that are given in files. The others will be generated."""
    return Call(declared, read_inputs(Kind.declared(declared).inputs, files), sizes)


def _program_for(file: ModelFile, call: Call) -> Program:
    from anyshape.frontend import NeedsValues

    try:
        return import_for(file, call).program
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
