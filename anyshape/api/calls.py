"""Telling the kind of a run's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from anyshape.api.model import Values, ordered
from anyshape.api.packing import packed, packed_shapes, shape_of
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Port
from anyshape.compiler.kinds import Declared, Kind
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.errors import InputError
from anyshape.targets import signature
from anyshape.targets.signature import on_host


class Call:
    """The inputs of one run, matched with those that the model declares.

    A partial call leaves some out, as `verify` does with those that it will generate. It has `generated`, the sizes
    that it will give to some symbols.
    """

    def __init__(
        self, declared: Sequence[Declared], inputs: Values, generated: Mapping[str, int] | None = None
    ) -> None:
        partial, self._generated = generated is not None, generated or {}
        if partial:
            names = [port.name for port in declared]
            ordered("input", names, dict.fromkeys([*names, *inputs]))  # refuses unknown names
        if isinstance(inputs, Mapping):
            ports = [port for port in declared if port.name in inputs or not (port.stored or port.optional or partial)]
        else:
            ports = [port for port in declared if not port.stored]
        pairs = zip(ports, ordered("input", [port.name for port in ports], inputs))
        self.given = {port.name: x for port, x in pairs if x is not None or not port.optional}
        self._ports = [port for port in ports if port.name in self.given]
        self._seen = [_seen(port, self.given[port.name]) for port in self._ports]
        self._taken = [port for port in declared if port.name in self.given or (partial and not port.stored)]
        self._absent = [port.name for port in declared if port.optional and port not in self._taken]
        self._values: dict[str, Array] = {}

    def value(self, name: str) -> Array:
        """The value of an input that decides a rank or an axis."""
        if name not in self._values:
            port = next(port for port in self._ports if port.name == name)
            self._values[name] = np.array(signature.host_array(port, on_host(name, self.given[name])))
        return self._values[name]

    def is_of(self, kind: Kind) -> bool:
        """Whether the inputs are of a kind, its choices aside: the program's guards see to those."""
        if [port.name for port in self._taken] != [port.name for port in kind.inputs]:
            return False
        sizes: dict[Dim, Dim] = {}
        for port, seen in zip((port for port in kind.inputs if port.name in self.given), self._seen):
            if not _describes(port, seen) and (seen.ranks, port.ranks) != ((), None):  # any stack may be empty
                return False
            if any(sizes.setdefault(d, size) != size for d, size in zip(port.dims, seen.dims) if type(d) is Symbol):
                return False
        if not kind.values.keys() <= self.given.keys():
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

        def apart(port: Declared, axis: int, size: Dim) -> Dim:
            if not isinstance(dim := port.dims[axis], Symbol):
                return dim
            key = size, *(dims[port.name][axis] if port.name in dims else dim for dims in histories)
            if key not in (siblings := symbols.setdefault(dim, {})):
                siblings[key] = fresh(dim.name, dim.lo, dim.hi) if siblings else dim
            return siblings[key]

        def restated(port: Declared, seen: Declared) -> Declared:
            if not _describes(port, seen):
                if port.ranked and not port.sequence:
                    raise signature.rank_error("input", port, shape_of(port, self.given[port.name]))
                dims = tuple(fresh(f"{port.name}_{axis}") for axis in range(len(seen.dims)))
                return replace(port, ranked=True, dims=dims, ranks=seen.ranks)
            if port.sequence:
                return port
            return replace(port, dims=tuple(apart(port, axis, size) for axis, size in enumerate(seen.dims)))

        given = dict(zip(self.given, map(restated, self._ports, self._seen)))
        return tuple(given.get(port.name, port) for port in self._taken)

    def sizes(self, kind: Kind) -> dict[Symbol, int]:
        """The values of a kind's symbols."""
        ports = [port for port in kind.inputs if port.name in self.given]
        shapes = [shape for port in ports for shape in packed_shapes(port, self.given[port.name])]
        symbols = sym.symbols(*(dim for port in kind.inputs for dim in port.dims))
        named = {x: size for x in symbols if x.lo <= (size := self._generated.get(x.name, -1)) <= x.hi}
        return named | signature.bind([tensor for port in ports for tensor in port.tensors], shapes)

    def tensors(self, kind: Kind, parameters: Sequence[Port]) -> list[Any]:
        """The inputs as the program for a kind takes them. A precision may have changed its `parameters`' types."""
        tensors: list[Any] = []
        for port in kind.inputs:
            if not port.sequence:
                tensors.append(self.given[port.name])
            elif port.tensors:
                tensors += packed(port, self.given[port.name], parameters[len(tensors)].dtype)
        return tensors

    def peculiarities(self) -> list[str]:
        """What the inputs show that the model does not declare, in words."""
        found: dict[object, str] = {name: f"no value of the optional '{name}'" for name in self._absent}
        first: dict[Symbol, tuple[str, Dim]] = {}
        for port, seen in zip(self._ports, self._seen):
            if port.stored:
                found[port.name] = f"another value of the initialiser '{port.name}'"
            elif not _describes(port, seen):
                ranks = f"rank {len(seen.dims)}" if seen.ranks is None else f"ranks {list(seen.ranks)}"
                found[port.name] = f"input '{port.name}' of {ranks}"
            for dim, size in zip(port.dims, seen.dims):
                if isinstance(dim, Symbol) and (other := first.setdefault(dim, (port.name, size)))[1] != size:
                    text = f"input '{port.name}' has {dim} = {size}, but '{other[0]}' has {dim} = {other[1]}"
                    found.setdefault(dim, f"dims of one name that differ: {text}")
        return list(found.values())


def _seen(port: Declared, x: Any) -> Declared:
    """A port with the dims that a value has. Where a sequence's items differ in size, that dim is -1."""
    if not port.sequence:
        return Declared(port.name, port.dtype, shape_of(port, x))
    if not isinstance(x, list | tuple):
        raise InputError(f"input '{port.name}' is a sequence, so it must be a list, but is {type(x).__name__}")
    shapes = [shape_of(Port(f"{port.name}[{at}]", port.dtype, ()), item) for at, item in enumerate(x)]
    if len(set(ranks := tuple(map(len, shapes)))) != 1:
        return Declared(port.name, port.dtype, (), ranks=ranks)
    return Declared(port.name, port.dtype, tuple(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes)))


def _describes(port: Declared, seen: Declared) -> bool:
    """Whether a port has the rank that is seen. What it says of a sequence's items is a hint, as in onnxruntime."""
    if not port.ranked or (len(seen.dims), seen.ranks) != (len(port.dims), port.ranks):
        return False
    return not port.sequence or all(dim == size for dim, size in zip(port.dims, seen.dims) if isinstance(dim, int))
