"""Kinds of input: what a program takes for granted about its inputs, beyond the model's own declarations.

The importer makes a program for a kind, and a compiled model keeps one program for each kind that it has met. These
types lie between the two, so that a saved model can choose among its programs without importing onnx.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Port
from anyshape.compiler.symbolic import Symbol

# A program with random ops has these u64 scalars for its last inputs. A compiled model supplies them itself.
RUN, SEED = HIDDEN = "random:run", "random:seed"


@dataclass(frozen=True)
class Packing:
    """How an input or output lies in a program's tensors. By default it is just one of them."""

    optional: bool = False  # a bool comes first, and says whether the rest means anything
    length: int | None = None  # it is a sequence of so many tensors
    ragged: tuple[int, ...] | None = None  # it is a stack: its items, padded, and then their sizes along these axes

    @property
    def is_sequence(self) -> bool:
        return self.length is not None or self.ragged is not None

    def names(self, name: str) -> list[str]:
        """Those of its tensors."""
        if self.ragged is not None:
            own = [f"{name}[]", *(f"{name}[].shape[{axis}]" for axis in self.ragged)]
        else:
            own = [name] if self.length is None else [f"{name}[{at}]" for at in range(self.length)]
        return [f"{name}?"] * self.optional + own


@dataclass(frozen=True)
class Declared(Port):
    """An input or output as an ONNX file states it. The type and dims of a sequence are those of its items."""

    ranked: bool = True  # if not, it has no `dims` until a run shows its rank
    stored: bool = False  # an initialiser gives its value, unless the caller does
    optional: bool = False
    sequence: bool = False
    ranks: tuple[int, ...] | None = None  # of a sequence's items, for a kind in which no one rank describes them

    @property
    def packing(self) -> Packing:
        """Of an input that is given. The items of a sequence may differ wherever its dims are symbols."""
        if self.ranks is not None:
            return Packing(length=len(self.ranks))
        ragged = tuple(axis for axis, dim in enumerate(self.dims) if not isinstance(dim, int))
        return Packing(ragged=ragged if self.sequence else None)

    @property
    def tensors(self) -> list[Port]:
        """The program's parameters for this input."""
        names, count = self.packing.names(self.name), Symbol(f"len({self.name})")
        if self.ranks is not None:
            dims = [tuple(Symbol(f"{name}_{axis}") for axis in range(rank)) for name, rank in zip(names, self.ranks)]
            return [Port(name, self.dtype, own) for name, own in zip(names, dims)]
        first = Port(names[0], self.dtype, (count, *self.dims) if self.sequence else self.dims)
        return [first, *(Port(name, DType.i64.numpy, (count,)) for name in names[1:])]

    def __str__(self) -> str:
        text = f"{self.dtype.name}[{', '.join(map(str, self.dims)) if self.ranked else '...'}]"
        text = f"sequence({text})" if self.sequence else text
        return f"{self.name}: {f'optional({text})' if self.optional else text}"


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
