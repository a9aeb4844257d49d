"""A program's kernels for a card, with their source and no binary."""

import re
from importlib import import_module
from unittest import mock

import anyshape
from anyshape.api.recipe import Recipe
from anyshape.targets import building
from anyshape.targets.gpu.cards import CARDS
from anyshape.verify.programs import PROGRAMS


def unbuilt_kernels(card, graph, precision=None):
    platform = import_module(f"anyshape.targets.gpu.{CARDS[card].platform}")
    with (
        mock.patch.object(platform, "compile_sources", lambda card, sources: [b""] * len(sources)),
        mock.patch.object(building, "compile_plan"),  # a third of the time, and no part of a kernel
    ):
        return Recipe.of(f"gpu:{card}", precision).make(anyshape.parse_onnx(graph)).kernels


def distinct_kernels(card, programs):
    """The verify programs' kernels, each once, by a name that starts with its program's: the kernel and its source."""
    found = {}
    for program in programs:
        for kernel in unbuilt_kernels(card, PROGRAMS[program].onnx(), PROGRAMS[program].precision):
            found.setdefault(re.sub(rf"\b{kernel.name}", "@@", kernel.source), (f"{program}_{kernel.name}", kernel))
    return {name: (kernel, text.replace("@@", name)) for text, (name, kernel) in found.items()}
