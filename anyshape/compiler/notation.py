"""Symbolic integers as text. A long part gets a name, such as `$0`, so the text is no larger than the graph."""

from __future__ import annotations

import json

from anyshape.compiler import symbolic as sym
from anyshape.compiler.symbolic import Apply, Dim, Expr, Symbol

_LONGEST = 60  # characters of an expression that is written out wherever it is used
_INFIX = {"floordiv": "//", "mod": "%"}


def quoted(name: str) -> str:
    """A name from a model, as IR text writes it."""
    return name if name.isascii() and name.isidentifier() else json.dumps(name)


class Notation:
    """Writes expressions that share their `definitions`, each of which uses only the names before it."""

    def __init__(self) -> None:
        self.definitions: dict[str, str] = {}
        self._texts: dict[Dim, str] = {}

    def __call__(self, x: Dim) -> str:
        for part in sym.subexpressions(x, self._texts):
            text = self._spelled(part)
            if len(text) > _LONGEST and not isinstance(part, Symbol):
                name = f"${len(self.definitions)}"
                self.definitions[name], text = text, name
            self._texts[part] = text
        return str(x) if isinstance(x, int) else self._texts[x]

    def _spelled(self, x: Expr) -> str:
        match x:
            case Symbol():
                return quoted(x.name)
            case Apply(function, (a, b)) if function in _INFIX:
                return f"{self._factor(a)} {_INFIX[function]} {self._factor(b)}"
            case Apply(function, args):
                return f"{function}({', '.join(map(self, args))})"
        text = ""
        for monomial, c in x.terms.items():
            text += (" - " if c < 0 else " + ") if text else "-" * (c < 0)
            text += "*".join([str(abs(c))] * (abs(c) != 1 or not monomial) + list(map(self._factor, monomial)))
        return text

    def _factor(self, x: Dim) -> str:
        text = self(x)
        tight = isinstance(x, int | Symbol) or (isinstance(x, Apply) and x.function not in _INFIX)
        return text if tight or text in self.definitions else f"({text})"


def expression_text(x: Dim) -> str:
    """An expression on its own, followed by the definitions of its long parts."""
    notation = Notation()
    text = notation(x)
    text = notation.definitions.pop(text, text)
    if not notation.definitions:
        return text
    return f"({text} where {'; '.join(f'{name} = {part}' for name, part in notation.definitions.items())})"
