"""The list of supported ops, for `anyshape op --list` and the docs.

`python -m anyshape.frontend.listing docs/operators.md` rewrites the generated part of that page.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from onnx import defs

from anyshape.frontend.functions import has_standard_body
from anyshape.frontend.registry import OPERATORS

_START, _END = "<!-- generated from the registry -->\n", "<!-- end of generated part -->\n"


@dataclass(frozen=True, order=True)
class Listed:
    domain: str
    name: str
    family: str  # the file that defines it, or "standard body" where the ONNX standard's own definition serves
    limits: str = ""

    @property
    def full_name(self) -> str:
        return f"{self.domain}.{self.name}" if self.domain else self.name


def supported_operators() -> list[Listed]:
    ours = [
        Listed(op.domain, op.name, op.function.__module__.rpartition(".")[2], op.limits) for op in OPERATORS.values()
    ]
    defined = [
        Listed(schema.domain, schema.name, "standard body")
        for schema in defs.get_all_schemas()
        if (schema.domain, schema.name) not in OPERATORS
        and has_standard_body(schema.domain, schema.name, schema.since_version)
    ]
    return sorted(ours + defined)


def unsupported_operators() -> list[str]:
    """Those of ONNX's default domain."""
    known = {op.name for op in supported_operators() if not op.domain}
    return sorted({schema.name for schema in defs.get_all_schemas() if not schema.domain} - known)


def with_tables(page: str) -> str:
    """A page with its generated part brought up to date."""
    listed = supported_operators()
    lines = ["| Domain | Defined in | Ops |", "|---|---|---|"]
    for (domain, family), ops in groupby(sorted(listed, key=_group), _group):
        lines.append(f"| {domain or 'default'} | {family} | {', '.join(op.name for op in ops)} |")
    lines += ["", f"Not supported: {', '.join(unsupported_operators())}.", "", "| Ops | Limits |", "|---|---|"]
    for limits in dict.fromkeys(op.limits for op in listed if op.limits):
        lines.append(f"| {', '.join(op.full_name for op in listed if op.limits == limits)} | {limits} |")
    return page[: page.index(_START)] + _START + "\n".join(lines) + "\n" + page[page.index(_END) :]


def _group(op: Listed) -> tuple[str, str]:
    return op.domain, op.family


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_tables(path.read_text()))
