"""Telling the kind of a run's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from anyshape.api.model import ordered
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Port
from anyshape.compiler.kinds import Declared, Kind
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.errors import InputError
from anyshape.targets import signature


class Call:
    """The inputs of one run, matched with those that the model declares.

    A `partial` call leaves some out, as the command line does with those that it will generate.
    """

    def __init__(
        self, declared: Sequence[Declared], inputs: Mapping[str, Any] | Sequence[Any], *, partial: bool = False
    ) -> None:
        named = inputs if isinstance(inputs, Mapping) else {}
        self._taken = [port for port in declared if port.name in named or not port.stored]
        self.ports = [port for port in self._taken if port.name in named or not partial]
        self.names = [port.name for port in self.ports]
        self.given = ordered("input", self.names, inputs)
        self.shapes = list(map(_shape, self.ports, self.given))
        self._values: dict[str, Array] = {}

    def value(self, name: str) -> Array:
        """The value of an input that decides a rank or an axis."""
        if name not in self._values:
            at = self.names.index(name)
            self._values[name] = np.array(signature.host_array(self.ports[at], on_host(name, self.given[at])))
        return self._values[name]

    def is_of(self, kind: Kind) -> bool:
        """Whether the inputs are of a kind, its choices aside: the program's guards see to those."""
        if self.names != [port.name for port in kind.inputs]:
            return False
        sizes: dict[Dim, int] = {}
        for port, shape in zip(kind.inputs, self.shapes):
            if len(shape) != len(port.dims):
                return False
            if any(sizes.setdefault(dim, size) != size for dim, size in zip(port.dims, shape) if type(dim) is Symbol):
                return False
        values = ((self.value(name), x) for name, x in kind.values.items())
        return all((ours.shape, ours.tobytes()) == (theirs.shape, theirs.tobytes()) for ours, theirs in values)

    def signature(self, earlier: Sequence[Kind]) -> tuple[Declared, ...]:
        """The inputs with their ranks, and with a symbol for each size that one name has been given.

        Dims that an earlier kind told apart stay apart, so sizes that happen to be equal cannot keep making new kinds.
        """
        histories = [{port.name: port.dims for port in kind.inputs} for kind in earlier]
        taken = {symbol.name for port in self._taken for symbol in sym.symbols(*port.dims)}
        symbols: dict[Symbol, dict[object, Symbol]] = {}

        def fresh(name: str, lo: sym.Bound = 0, hi: sym.Bound = np.inf) -> Symbol:
            unused = name if name not in taken else next(x for n in count(2) if (x := f"{name}_{n}") not in taken)
            taken.add(unused)
            return Symbol(unused, lo, hi)

        def apart(port: Declared, axis: int, size: int) -> Dim:
            if not isinstance(dim := port.dims[axis], Symbol):
                return dim
            key = size, *(dims[port.name][axis] if port.name in dims else dim for dims in histories)
            if key not in (siblings := symbols.setdefault(dim, {})):
                siblings[key] = fresh(dim.name, dim.lo, dim.hi) if siblings else dim
            return siblings[key]

        def restated(port: Declared, shape: tuple[int, ...]) -> Declared:
            if not port.ranked:
                return replace(port, ranked=True, dims=tuple(fresh(f"{port.name}_{at}") for at in range(len(shape))))
            if len(shape) != len(port.dims):
                raise signature.rank_error("input", port, shape)
            return replace(port, dims=tuple(apart(port, axis, size) for axis, size in enumerate(shape)))

        given = dict(zip(self.names, map(restated, self.ports, self.shapes)))
        return tuple(given.get(port.name, port) for port in self._taken)

    def sizes(self, kind: Kind) -> dict[Symbol, int]:
        return signature.bind([port for port in kind.inputs if port.name in self.names], self.shapes)

    def peculiarities(self) -> list[str]:
        """What the inputs show that the model does not declare, in words."""
        found: dict[object, str] = {}
        first: dict[Symbol, tuple[str, int]] = {}
        for port, shape in zip(self.ports, self.shapes):
            if port.stored:
                found[port.name] = f"another value of the initialiser '{port.name}'"
            elif not port.ranked:
                found[port.name] = f"input '{port.name}' of rank {len(shape)}"
            for dim, size in zip(port.dims, shape):
                if isinstance(dim, Symbol) and (other := first.setdefault(dim, (port.name, size)))[1] != size:
                    text = f"input '{port.name}' has {dim} = {size}, but '{other[0]}' has {dim} = {other[1]}"
                    found.setdefault(dim, f"dims of one name that differ: {text}")
        return list(found.values())


def on_host(name: str, x: Any) -> Any:
    """A tensor that the host can read, which for one on a device is a copy."""
    if isinstance(x, np.ndarray) or not hasattr(x, "__dlpack_device__"):
        return x
    try:
        return np.from_dlpack(x, device="cpu")
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        try:
            return x.__array__()
        except (AttributeError, TypeError, RuntimeError):
            raise InputError(f"the host must read '{name}', and cannot: {error}") from None


def _shape(port: Port, x: Any) -> tuple[int, ...]:
    return tuple(x.shape) if hasattr(x, "shape") else signature.host_array(port, on_host(port.name, x)).shape
