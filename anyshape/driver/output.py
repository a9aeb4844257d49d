"""Writing to the terminal. Names come from models, so none of their control characters may reach it."""

from __future__ import annotations

import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_DIFF_COLOURS = {"+": "\x1b[32m", "-": "\x1b[31m", "@": "\x1b[36m"}


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str = "") -> None:
    print(printable(text), flush=True)


def complain(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def say_json(value: object) -> None:
    def finite(x: Any) -> Any:
        if isinstance(x, dict):
            return {key: finite(item) for key, item in x.items()}
        if isinstance(x, list | tuple):
            return list(map(finite, x))
        return None if isinstance(x, float) and not math.isfinite(x) else x

    say(json.dumps(finite(value), indent=1))


def say_diff(lines: Iterable[str], coloured: bool) -> None:
    for line in map(printable, lines):
        colour = _DIFF_COLOURS.get(line[:1]) if coloured else None
        print(f"{colour}{line}\x1b[0m" if colour else line)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], right: str = "") -> str:
    """Columns with two spaces between them. `right` has a digit for each column that is aligned to the right."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    aligned = [
        [(str.rjust if str(i) in right else str.ljust)(x, widths[i]) for i, x in enumerate(row)] for row in cells
    ]
    return "\n".join("  ".join(row).rstrip() for row in aligned)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "es" if noun.endswith(("ch", "s")) else "s")


@contextmanager
def progress(doing: str) -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal, and nothing in a pipe. It gives a function that says what is being done now."""
    if not sys.stderr.isatty():
        yield lambda doing: None
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status(Text(printable(doing))) as status:
        yield lambda doing: status.update(Text(printable(doing)))
