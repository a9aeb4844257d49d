"""The explain command: one self-contained page about a compiled model."""

import json
from importlib import resources
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from anyshape.api.model import Model, build_of, executable_of
from anyshape.compiler.pipeline import Stage, stages
from anyshape.driver import formats
from anyshape.driver.explain.launches import launches_json, tenants_json
from anyshape.driver.flags import ModelFlags, TargetFlags
from anyshape.driver.inspecting import changes, counts
from anyshape.driver.output import progress, say
from anyshape.driver.sources import check_not_the_model, open_model, write_file
from anyshape.errors import InputError
from anyshape.verify.harness import chosen_kernels
from anyshape.verify.sizes import Sizes, SizeSpace, sizes_text


def explain(
    model: ModelFlags,
    target: TargetFlags,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The page to write.")] = Path("report.html"),
) -> None:
    """Write a page on a model's passes, kernels and memory.

    Example: anyshape explain model.onnx --target gpu:gfx942 --fp16 --dim seq=128 -o report.html
    """
    check_not_the_model(output, model)
    source = open_model(model, fix=False)
    recipe, sizes = source.recipe(target), SizeSpace(source.program).named(model.sizes).small
    if recipe.target.name == "ref":
        raise InputError("the ref target has no kernels to explain: choose another target")
    with progress("compiling"):
        history = [Stage("import", graph := source.graph, 0.0), *stages(graph, recipe.passes)]
        compiled = recipe.build(history[-1].program)
    with progress("writing the page"):
        write_file(output, _page(_facts(source.name, compiled, history, sizes)))
    say(f"wrote {output}")


def _facts(name: str, model: Model, history: list[Stage], sizes: Sizes) -> dict[str, Any]:
    absent = model.target.startswith("gpu") and executable_of(model).units == 1  # the choice depends on the card's size
    build, chosen = build_of(model), frozenset() if absent else chosen_kernels(model, sizes)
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
        "launches": launches_json(build),
        "kernels": {k.name: {"source": sources[k.source], "chosen": k in chosen} for k in build.kernels},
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
