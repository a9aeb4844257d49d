"""The manual's samples work, and it mentions every command and flag.

A page's `python` and `console` blocks run in order, in a folder where model.onnx is the bundled encoder. A block of IR
text is marked `ir`, and must parse. Blocks marked `sh` or `text` are only shown.
"""

import dataclasses
import re
import shlex
from pathlib import Path

import onnx
import pytest
import typer

import anyshape
from anyshape.compiler.ir import Op
from anyshape.driver import main
from anyshape.driver.app import app
from anyshape.driver.demo import encoder

DOCS = Path(__file__).parents[1] / "docs"
PAGES = [
    "architecture",
    "ir",
    "command-line",
    "python",
    "quantization",
    "precision",
    "dynamic-shapes",
    "verifying",
    "file-format",
    "migrating",
    "provider",
    "state",
    "padding",
]


@pytest.mark.parametrize("page", PAGES)
def test_the_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(encoder(), "model.onnx")
    blocks = re.findall(r"^```(python|console|ir)\n(.*?)^```", (DOCS / f"{page}.md").read_text(), re.M | re.S)
    assert blocks
    names = {}
    for kind, text in blocks:
        if kind == "python":
            exec(text, names)
        elif kind == "ir":
            assert anyshape.Program.parse(text).outputs
        for line in re.findall(r"^\$ anyshape (.*)", text, re.M):
            assert main(shlex.split(line, comments=True)) == 0, line


def test_every_command_and_flag_is_in_the_manual():
    text = (DOCS / "command-line.md").read_text() + (DOCS / "verifying.md").read_text()
    commands = typer.main.get_command(app).commands
    flags = {flag for command in commands.values() for x in command.params for flag in x.opts if flag.startswith("-")}
    assert [word for word in [*commands, *flags] if not re.search(rf"`{word}[` ]", text)] == []


def test_the_manual_gives_every_op_with_its_attributes():
    """They are part of the saved format. If this fails, read "Changing the IR" in file-format.md first."""
    text = (DOCS / "ir.md").read_text()
    for name, kind in Op.registry.items():
        if not kind.__subclasses__() and name != "parameter":
            listed = ", ".join(x.name + "=" * (x.default is not dataclasses.MISSING) for x in dataclasses.fields(kind))
            assert (f"`{name}[{listed}]`" if listed else f"`{name}`") in text
