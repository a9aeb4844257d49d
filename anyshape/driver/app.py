"""The table of commands. Each is a function whose docstring is its help."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated

import typer

import anyshape
from anyshape.driver import caches, catalogue, explain, inspecting, running, timing, tuning, verifying
from anyshape.driver.flags import with_groups
from anyshape.driver.output import say

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

COMMANDS: dict[str, Callable[..., None]] = {
    "read": inspecting.read,
    "params": inspecting.params,
    "passes": inspecting.passes,
    "compile": running.compile_model,
    "run": running.run,
    "verify": verifying.verify,
    "perf": timing.perf,
    "tune": tuning.tune,
    "explain": explain.explain,
    "op": catalogue.op,
    "info": catalogue.info,
    "cache": caches.show,
}
for name, function in COMMANDS.items():
    app.command(name)(with_groups(function))


def _print_version(asked: bool) -> None:
    if asked:
        say(f"anyshape {anyshape.__version__}")
        raise typer.Exit


@app.callback()
def overview(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Compile an ONNX model once, and run it at any shape.

    Example: anyshape verify demo
    """
