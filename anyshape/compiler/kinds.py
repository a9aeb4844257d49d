"""Kinds of input: what a program takes for granted about its inputs, beyond the model's own declarations.

The importer makes a program for a kind, and a compiled model keeps one program for each kind that it has met. These
types lie between the two, so that a saved model can choose among its programs without importing onnx.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Port


@dataclass(frozen=True)
class Declared(Port):
    """An input or output as an ONNX file states it."""

    ranked: bool = True  # if not, it has no `dims` until a run shows its rank
    stored: bool = False  # an initialiser gives its value, unless the caller does

    def __str__(self) -> str:
        return super().__str__() if self.ranked else f"{self.name}: {self.dtype.name}[...]"


@dataclass(frozen=True, eq=False)
class Kind:
    """A set of inputs that one program serves, at any size."""

    inputs: tuple[Declared, ...]  # those that the caller gives. Dims that differ have different symbols
    values: Mapping[str, Array] = field(default_factory=dict)  # of the inputs that decide a rank or an axis
    choices: Mapping[str, bool] = field(default_factory=dict)  # about sizes, by the reason of the guard on each

    @staticmethod
    def declared(inputs: Iterable[Declared]) -> Kind:
        """The kind that a model's own declarations describe."""
        return Kind(tuple(port for port in inputs if not port.stored))
