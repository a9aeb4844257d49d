"""The commands compile and run."""

import re
import time
import zipfile
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from anyshape.api.container import is_saved_model, replacing
from anyshape.api.model import Model, build_of
from anyshape.compiler.dtype import Array, DType
from anyshape.driver import formats
from anyshape.driver.flags import InputFlags, Json, ModelFlags, OutputPath, TargetFlags
from anyshape.driver.inspecting import DrawingFlags
from anyshape.driver.output import counted, say, say_json
from anyshape.driver.sources import check_not_the_model, open_model, whole_model, write_file
from anyshape.errors import InputError
from anyshape.verify.sizes import Sizes, sizes_text
from anyshape.verify.steps import primed


class Emitted(StrEnum):
    hip = "hip"
    llvm = "llvm"
    asm = "asm"


def compile_model(
    model: ModelFlags,
    target: TargetFlags,
    drawings: DrawingFlags,
    output: OutputPath = None,
    emit: Annotated[Emitted | None, Option(help="Print the kernels' code; with -o, write it to that folder.")] = None,
    seed: Annotated[int | None, Option(min=0, metavar="N", help="The seed of the random ops.")] = None,
    json: Json = False,
) -> None:
    """Compile a model once for every shape, and save it with -o.

    Example: anyshape compile model.onnx --target gpu:gfx942 --fp16 -o model.anyshape
    """
    start = time.perf_counter()
    if model.model and not is_saved_model(Path(model.model)):
        check_not_the_model(output, model)
    compiled, name = whole_model(model, target, seed), Path(model.model or "").name
    if not hasattr(compiled, "_build"):  # it has no program until a run shows the kind of its inputs
        if emit or drawings != DrawingFlags() or not output:
            raise InputError(f"{name} is compiled only when it runs: save it with -o, or use run with --input")
        compiled.save(output)
        return say_json({"target": compiled.target, "launches": []}) if json else say(f"wrote {output}")
    seconds, build = time.perf_counter() - start, build_of(compiled)
    drawings.write(build.program, model)
    if emit:
        files = _emitted(compiled, emit)
        if output:
            output.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            if output:
                write_file(output / name, text)
            elif not json:
                say(text)
    elif output:
        compiled.save(output)
    if json:
        sites = [{"name": x.name, "nodes": x.nodes, "kernels": [k.name for k in x.kernels]} for x in compiled.launches]
        summary = {"target": compiled.target, "seconds": seconds, "launches": sites, "host_ops": compiled.host_ops}
        say_json(summary | formats.program_json(build.program))
    elif output or not emit:
        made = f"{counted(len(compiled.launches), 'launch')} of {counted(len(build.kernels), 'kernel')}"
        say(f"compiled {name} for {compiled.target} in {seconds:.2f} s: {made}" + f"\nwrote {output}" * bool(output))


def _emitted(model: Model, kind: Emitted) -> dict[str, str]:
    """The text of each translation unit, by a file name made of its first kernel's."""
    from anyshape.driver.assembly import assembly

    language = {"cpu": Emitted.llvm, "ref": None}.get(model.target, Emitted.hip)
    if language is None or kind not in (language, Emitted.asm):
        raise InputError(f"{model.target} has no {kind} code" + f": try --emit {language}" * bool(language))
    suffix, files = {Emitted.hip: "hip", Emitted.llvm: "ll", Emitted.asm: "s"}[kind], {}
    for kernel in {kernel.source: kernel for kernel in reversed(build_of(model).kernels)}.values():
        name = re.sub(r"\W", "_", kernel.name, flags=re.ASCII)
        files[f"{name}.{suffix}"] = assembly(model.target, kernel) if kind == Emitted.asm else kernel.source
    return dict(reversed(files.items()))


def run(
    model: ModelFlags, target: TargetFlags, inputs: InputFlags, output: OutputPath = None, json: Json = False
) -> None:
    """Run a model once; -o writes the outputs to an .npz file.

    Example: anyshape run model.onnx --dim seq=128 -i input_ids=ids.npy -o outputs.npz
    """
    check_not_the_model(output, model)
    source = open_model(model, fix=False, inputs=inputs.input)
    feeds, space = inputs.feeds(source.fed, model.sizes)
    sizes = space.small
    compiled = source.compile(target)
    arrays, state = primed(compiled, source.fed, feeds.at(sizes))
    arrays = arrays[: len(compiled.inputs) if inputs.seed is None else None]  # the rest seed the random ops
    results = dict(zip((port.name for port in compiled.outputs), compiled.run(arrays, state=state)))
    results |= {name: state[name] for name in state} if state else {}
    if output:
        _write_arrays(output, results)
    described = [_described(name, x) for name, x in results.items()]
    if json:
        say_json({"target": compiled.target, "sizes": sizes_json(sizes), "outputs": described})
        return
    say(f"ran {source.name} on {compiled.target} at {sizes_text(sizes)}")
    for x in described:
        values = ", ".join(f"{value:.6g}" if isinstance(value, float) else str(value) for value in x["first"])
        more = ", ..." * (results[x["name"]].size > len(x["first"]))
        say(f"{x['name']}: {x['type']}{x['shape']} = [{values}{more}]")


def sizes_json(sizes: Sizes) -> dict[str, int]:
    return {symbol.name: size for symbol, size in sizes.items()}


def _described(name: str, x: Array) -> dict[str, Any]:
    first = x.reshape(-1)[:8].astype(DType.of(x.dtype).arithmetic.numpy).tolist()
    return {"name": name, "type": x.dtype.name, "shape": list(x.shape), "first": first}


def _write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """As `np.savez` would, but that takes names as keywords, and an output may be called 'file'."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
