"""The words of IR text, and the small things made of them: names, numbers, symbolic integers and shapes."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, TypeVar

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Shape
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.errors import ModelError

T = TypeVar("T")

MAX_NESTING = 128  # of brackets and modules, so that no text overflows the stack
MAX_TERMS = 4096  # in one expression, since a short product of sums can have very many
MAX_DIGITS = 100

_TOKEN = re.compile(
    r"""(?:[ \t\r]|\#[^\n]*)*+
    ( [A-Za-z_]\w* | \d+(?:\.\d*)?(?:e[-+]?\d+)? | "(?:[^"\\\n]|\\.)*+" | \$\d+ | // | [=<!]= | [\s\S] | \Z )""",
    re.VERBOSE | re.ASCII,
)
_END = ""


def _is_defined_name(token: str) -> bool:
    return token.startswith("$") and token != "$"


class Tokens:
    """A cursor over the tokens of a text. Each method consumes what it is named for, or raises a ModelError."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.symbols: dict[str, Symbol] = {}  # those met so far; one that is not declared is any size
        self._definitions: dict[str, Dim] = {}
        self._tokens: list[str] = [*_TOKEN.findall(text), _END]
        self._at = 0
        self._nesting = 0

    def fail(self, message: str) -> NoReturn:
        match = next(itertools.islice(_TOKEN.finditer(self.text), self._at, None), None)
        line = self.text.count("\n", 0, match.start(1) if match else None)
        source = self.text.split("\n")[line].strip()
        raise ModelError(f"line {line + 1} of the IR text: {message}\n  {source[:200]!r}") from None

    def unexpected(self, wanted: str) -> NoReturn:
        found = {_END: "the end of the text", "\n": "the end of the line"}.get(self.peek(), repr(self.peek()[:40]))
        self.fail(f"expected {wanted}, but found {found}")

    def peek(self, ahead: int = 0) -> str:
        return self._tokens[self._at + ahead] if self._tokens[self._at] else _END

    def take(self) -> str:
        token = self._tokens[self._at]
        self._at += token != _END
        return token

    def accept(self, token: str) -> bool:
        found = self._tokens[self._at] == token
        self._at += found
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            self.unexpected(f"'{token}'")

    def blank_lines(self) -> None:
        while self.accept("\n"):
            pass

    def end_of_statement(self) -> None:
        if not (self.accept("\n") or self.accept(";")):
            self.unexpected("the end of the line")
        self.blank_lines()

    def end(self) -> None:
        self.blank_lines()
        if self.peek() != _END:
            self.unexpected("the end of the text")

    @contextmanager
    def nested(self) -> Iterator[None]:
        if self._nesting >= MAX_NESTING:
            self.fail(f"it nests more than {MAX_NESTING} deep")
        self._nesting += 1
        yield
        self._nesting -= 1

    def separated(self, item: Callable[[], T]) -> tuple[T, ...]:
        """One or more items with commas between them. A line may break after a comma."""
        items = [item()]
        while self.accept(","):
            self.blank_lines()
            items.append(item())
        return tuple(items)

    def enclosed(self, brackets: str, item: Callable[[], T]) -> tuple[T, ...]:
        self.expect(brackets[0])
        items = () if self.peek() == brackets[1] else self.separated(item)
        self.expect(brackets[1])
        return items

    def name(self) -> str:
        """An identifier, or any text as a JSON string."""
        token = self.peek()
        if token.isidentifier() and token.isascii():
            return self.take()
        try:
            name: str = json.loads(token if token.startswith('"') else "")
        except ValueError:
            self.unexpected("a name")
        self.take()
        return name

    def integer(self) -> int:
        sign, token = -1 if self.accept("-") else 1, self.peek()
        if not (token.isascii() and token.isdigit() and len(token) <= MAX_DIGITS):
            self.unexpected("an integer")
        return sign * int(self.take())

    def real(self) -> float:
        sign, token = -1 if self.accept("-") else 1, self.peek()
        if not (token in ("inf", "nan") or (token.isascii() and token[:1].isdigit())):
            self.unexpected("a number")
        return sign * float(self.take())

    def boolean(self) -> bool:
        if self.peek() not in ("true", "false"):
            self.unexpected("true or false")
        return self.take() == "true"

    def dtype(self) -> DType:
        if self.peek() not in DType.__members__:
            self.unexpected(f"an element type ({', '.join(DType.__members__)})")
        return DType[self.take()]

    def shape(self) -> Shape:
        dense = Shape.dense(self.dtype(), self.enclosed("[]", self.dim))
        if not self.accept("{"):
            return dense
        strides = () if self.peek() in (";", "}") else self.separated(self.dim)
        offset = self.dim() if self.accept(";") else 0
        if len(strides) != dense.rank:
            self.fail(f"{dense} needs {dense.rank} strides")
        self.expect("}")
        return dense.strided(dense.dims, strides, offset)

    def symbol(self) -> Symbol:
        name = self.name()
        return self.symbols[name] if name in self.symbols else self.symbols.setdefault(name, Symbol(name))

    def definition(self) -> None:
        """`$0 = dim`, after which `$0` stands for that expression."""
        if not _is_defined_name(name := self.peek()) or name in self._definitions:
            self.unexpected("a new name such as $0")
        self.take()
        self.expect("=")
        self._definitions[name] = self.dim()

    def dim(self) -> Dim:
        """An expression, with Python's operators and precedence."""
        terms = [self._term()]
        while self.peek() in ("+", "-"):
            terms.append(self._term() if self.take() == "+" else -self._term())
        return sym.total(terms)

    def _term(self) -> Dim:
        value = self._factor()
        while self.peek() in ("*", "//", "%"):
            operator, other = self.take(), self._factor()
            if len(sym.terms(value)) * len(sym.terms(other)) > MAX_TERMS:
                self.fail(f"an expression has more than {MAX_TERMS} terms")
            value = value * other if operator == "*" else (sym.mod if operator == "%" else sym.floordiv)(value, other)
        return value

    def _factor(self) -> Dim:
        token = self.peek()
        if token[:1].isdigit():
            return self.integer()
        if _is_defined_name(token):
            return (
                self._definitions[self.take()] if token in self._definitions else self.fail(f"{token} is not defined")
            )
        if token not in ("-", "(") and self.peek(1) != "(":
            return self.symbol() if token.isidentifier() or token.startswith('"') else self.unexpected("a size")
        with self.nested():
            if self.accept("-"):
                return -self._factor()
            if self.accept("("):
                value = self.dim()
                self.expect(")")
                return value
            if token not in ("min", "max", "broadcast"):
                self.unexpected("min, max or broadcast")
            self.take()
            return sym.FUNCTIONS[token](*(self.enclosed("()", self.dim) or self.fail(f"{token} needs arguments")))
