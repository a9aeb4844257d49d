"""The commands that show a model: read, params and passes."""

import difflib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Annotated

from typer import Option

from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Program
from anyshape.compiler.pipeline import Stage, stages
from anyshape.driver import formats
from anyshape.driver.flags import Json, Many, ModelFlags, OutputPath, TargetFlags
from anyshape.driver.output import progress, say, say_diff, say_json, table
from anyshape.driver.sources import check_not_the_model, open_model, write_file, write_ir
from anyshape.ops.region import groups_of, without_regions


@dataclass(frozen=True)
class DrawingFlags:
    graphviz: Annotated[Path | None, Option(metavar="FILE.dot", help="Write the graph for Graphviz.")] = None
    netron: Annotated[Path | None, Option(metavar="FILE.onnx", help="Write the graph for Netron.")] = None

    def write(self, program: Program, model: ModelFlags) -> None:
        for path in (self.graphviz, self.netron):
            check_not_the_model(path, model)
        if self.graphviz:
            write_file(self.graphviz, formats.graphviz(program))
        if self.netron:
            write_file(self.netron, formats.netron(program))


def read(model: ModelFlags, drawings: DrawingFlags, output: OutputPath = None, json: Json = False) -> None:
    """Print a model's IR, before any pass.

    Example: anyshape read model.onnx --dim batch=1:64 -o model.ir
    """
    check_not_the_model(output, model)
    program = open_model(model, fix=True).program
    drawings.write(program, model)
    if output:
        write_ir(program, output)
    if json:
        say_json(formats.program_json(program))
    elif not (output or drawings.graphviz or drawings.netron):
        say(str(program).rstrip())


def params(model: ModelFlags, json: Json = False) -> None:
    """List a model's inputs, outputs, symbols and guards.

    Example: anyshape params model.onnx
    """
    program = open_model(model, fix=True).program
    symbols = sorted(sym.symbols(*(dim for dims in program.input_dims for dim in dims)), key=lambda s: s.name)
    guards = list(map(formats.guard_text, program.main.guards))
    if json:
        ports = {"inputs": formats.ports_json(program.inputs), "outputs": formats.ports_json(program.outputs)}
        say_json(ports | {"symbols": {s.name: [s.lo, s.hi] for s in symbols}, "guards": guards})
        return
    bounded = [f"{s} in {s.lo}:{s.hi}" for s in symbols]
    for title, items in {
        "input": program.inputs,
        "output": program.outputs,
        "symbol": bounded,
        "guard": guards,
    }.items():
        for item in items:
            say(f"{title:8}{item}")


def passes(
    model: ModelFlags,
    target: TargetFlags,
    only: Annotated[Many, Option("--passes", "-p", metavar="A,B", help="Run just these, and print the IR.")] = None,
    show: Annotated[Many, Option(metavar="PASS", help="Print the IR after a pass, or after 'all'.")] = None,
    diff: Annotated[Many, Option(metavar="PASS", help="Print what a pass changes, or what 'all' do.")] = None,
    output: OutputPath = None,
    json: Json = False,
) -> None:
    """Run a target's passes, and show what each does.

    Example: anyshape passes demo --cpu --diff fuse_attention
    """
    check_not_the_model(output, model)
    source = open_model(model, fix=True)
    recipe = source.recipe(target)
    steps = [recipe.named(name) for name in _names(only)] if only else recipe.passes
    shown, diffed = (
        {step.name for step in steps} if "all" in names else {recipe.named(name).name for name in names}
        for names in (_names(show), _names(diff))
    )
    with progress("running the passes"):
        start = source.program if only else source.graph
        history = [Stage("import", start, 0.0), *stages(start, steps, check=True)]
    if output:
        write_ir(history[-1].program, output)
    rows = [(stage.name, stage.seconds, *counts(stage.program)) for stage in history]
    if json:
        texts = [{"ir": str(stage.program)} if stage.name in shown else {} for stage in history]
        say_json([dict(zip(("pass", "seconds", "instructions", "kernels"), row)) | ir for row, ir in zip(rows, texts)])
    elif shown or diffed:
        for before, after in pairwise(history):
            if after.name in shown:
                say(f"# after {after.name}\n{after.program}")
            if after.name in diffed:
                say_diff(changes(before, after), coloured=sys.stdout.isatty())
    elif only and not output:
        say(str(history[-1].program).rstrip())
    else:
        timed = [(name, f"{seconds * 1e3:.1f}", *rest) for name, seconds, *rest in rows]
        say(table(["pass", "ms", "instructions", "kernels"], timed, right="123"))


def _names(texts: Many) -> list[str]:
    return [name.strip() for text in texts or () for name in text.split(",")]


def counts(program: Program) -> tuple[int, int]:
    """The main module's instructions, and how many of them are fused groups."""
    return len(program.main.instructions), len(groups_of(without_regions(program.main)))


def changes(before: Stage, after: Stage, context: int = 2) -> Iterator[str]:
    """A unified diff. Lines are matched without their numbers, since one new instruction renumbers all that follow."""
    old, new = (str(stage.program).splitlines() for stage in (before, after))
    unnumbered = [[re.sub(r"%\d+|@c\d+", "%", line) for line in lines] for lines in (old, new)]
    yield from (f"--- after {before.name}", f"+++ after {after.name}")
    for hunk in difflib.SequenceMatcher(None, unnumbered[0], unnumbered[1]).get_grouped_opcodes(context):
        yield f"@@ -{hunk[0][1] + 1},{hunk[-1][2] - hunk[0][1]} +{hunk[0][3] + 1},{hunk[-1][4] - hunk[0][3]} @@"
        for tag, old_start, old_end, new_start, new_end in hunk:
            yield from ("-" + line for line in old[old_start:old_end] if tag != "equal")
            yield from (("+", " ")[tag == "equal"] + line for line in new[new_start:new_end])
