"""The explain command: one self-contained page about a compiled model."""

import json
from dataclasses import asdict
from importlib import resources
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from anyshape.api.model import Model, build_of, executable_of
from anyshape.compiler.ir import Program
from anyshape.compiler.pipeline import Stage, stages
from anyshape.driver import formats, profiling
from anyshape.driver.cliffs import Survey
from anyshape.driver.explain.launches import launches_json, tenants_json
from anyshape.driver.flags import InputFlags, ModelFlags, TargetFlags
from anyshape.driver.inspecting import changes, counts
from anyshape.driver.output import complain, progress, say
from anyshape.driver.profiling import Measured
from anyshape.driver.sources import check_not_the_model, open_model, write_file
from anyshape.errors import InputError
from anyshape.verify.inputs import Feeds
from anyshape.verify.sizes import Sizes, sizes_text


def explain(
    model: ModelFlags,
    target: TargetFlags,
    inputs: InputFlags,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The page to write.")] = Path("report.html"),
    no_run: Annotated[bool, Option("--no-run", help="Do not run the model, and so give no times.")] = False,
) -> None:
    """Write a page on a model's passes, kernels, times and memory.

    Example: anyshape explain model.onnx --target gpu:gfx942 --fp16 --dim seq=128 -o report.html
    """
    check_not_the_model(output, model)
    source = open_model(model, fix=False, inputs=inputs.input)
    feeds, space = inputs.feeds(source.fed, model.sizes)
    recipe, sizes = source.recipe(target), space.small
    if recipe.target.name == "ref":
        raise InputError("the ref target has no kernels to explain: choose another target")
    with progress("compiling"):
        history = [Stage("import", graph := source.graph, 0.0), *stages(graph, recipe.passes)]
        compiled = recipe.build(history[-1].program)
    launches, untimed = _launches(compiled, source.fed, feeds, sizes, no_run)
    survey = Survey.of(compiled, launches, timed=not untimed)
    with progress("writing the page"):
        timing = asdict(survey) | {"untimed": untimed, "slow_paths": list(survey.slow_paths.items())}
        write_file(output, _page(_facts(source.name, compiled, history, sizes, launches) | {"survey": timing}))
    say(f"wrote {output}")


def _launches(model: Model, program: Program, feeds: Feeds, sizes: Sizes, no_run: bool) -> tuple[list[Measured], str]:
    """Those of a run. Where there can be none, those that are expected, and the reason."""
    if model.target.startswith("emu"):
        reason = "the emulator's times say nothing about the card"
    elif executable_of(model).absence:
        reason = f"{model.target} is not in this machine"
    elif no_run:
        reason = "--no-run was given"
    else:
        try:
            with progress("timing the kernels"):
                run, operands = profiling.repeated(model, program, feeds.at(sizes))
                run()
                return profiling.measure(model, operands), ""
        except (InputError, MemoryError) as error:
            complain(f"warning: the page has no times, since {(reason := f'the run failed: {error}')}")
    return profiling.expect(model, sizes), reason


def _facts(name: str, model: Model, history: list[Stage], sizes: Sizes, ran: list[Measured]) -> dict[str, Any]:
    build = build_of(model)
    sources = {source: number for number, source in enumerate(dict.fromkeys(k.source for k in build.kernels))}
    texts = [str(history[0].program), *("\n".join(changes(*pair)) for pair in pairwise(history))]
    return {
        "name": name,
        "target": " ".join(filter(None, [model.target, build.options.precision])),
        "sizes": sizes_text(sizes),
        "inputs": list(map(str, model.inputs)),
        "outputs": list(map(str, model.outputs)),
        "guards": list(map(formats.guard_text, build.program.main.guards)),
        "passes": [
            {"name": stage.name, "ms": stage.seconds * 1e3, "counts": counts(stage.program), "text": text}
            for stage, text in zip(history, texts)
        ],
        "launches": launches_json(build, ran),
        "kernels": {k.name: {"source": sources[k.source], "variant": k.variant} for k in build.kernels},
        "sources": list(sources),
        "tenants": tenants_json(build.program.main, sizes),
    }


def _page(facts: dict[str, Any]) -> str:
    """The facts go in as JSON with no '<' in it, and the script only ever sets text, so no name can become markup."""
    parts = {
        name: resources.files(__name__).joinpath(f"page.{name}").read_text("utf-8") for name in ("html", "css", "js")
    }
    page = parts["html"].replace("/* style */", parts["css"]).replace("/* script */", parts["js"])
    return page.replace("/* facts */", json.dumps(facts, separators=(",", ":")).replace("<", "\\u003c"))
