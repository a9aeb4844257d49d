"""What a compiled program's ports say about its state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anyshape.api.packing import shape_of
from anyshape.compiler import state_ports
from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Port, Program
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Apply, Dim, Symbol
from anyshape.errors import InputError
from anyshape.targets import signature


class StateError(InputError):
    """A state does not suit a call, and would not with any other kind of input."""


@dataclass(frozen=True)
class Slot(Port):
    """One of a state's tensors. Its `dims` are in the symbols to which the program's guards reduce them."""

    axis: int | None  # along which it grows
    in_place: bool  # whether its size there is the capacity
    output: int | None  # the position of the output that replaces it, if a run gives one
    overwritten: bool  # whether a step writes over some of its rows

    @property
    def open_axes(self) -> list[int]:
        """Those that the first run settles."""
        return [at for at, dim in enumerate(self.dims) if at != self.axis and not isinstance(dim, int)]


def _growing_axis(before: Dims, after: Dims) -> int | None:
    """The first at which a step changes the size, other than by broadcasting it."""
    for axis, (old, new) in enumerate(zip(before, after)):
        stretched = isinstance(new, Apply) and new.function == "broadcast"
        if not isinstance(old, int) and old != new and not stretched:
            return axis
    return None


class Layout:
    """The caller's `inputs` and `outputs`, and the state's `slots` and `journal`, which follow them."""

    def __init__(self, program: Program) -> None:
        ports, main = program.inputs, program.main
        names = [port.name for port in ports]
        count, end = names.index(state_ports.LENGTH), [*names, state_ports.SIGN].index(state_ports.SIGN)
        room = next((guard for guard in main.guards if guard.reason == state_ports.ROOM), None)
        positions = {name: at for at, name in enumerate(program.output_names)}
        self.journal = ports[end + 1 :]  # its logs and saved rows
        self.saved = {x.cache: x for x in (state_ports.Saved.parse(port.name) for port in self.journal) if x}
        slots = []
        axis: int | None
        for port, x in zip(ports[count + 1 : end], main.parameters[count + 1 :]):
            output = positions.get(state_ports.next_value(port.name))
            if room and room.right in x.dims:
                axis, in_place = x.dims.index(room.right), True
            else:
                axis, in_place = None if output is None else _growing_axis(x.dims, main.outputs[output].dims), False
            slots.append(Slot(port.name, port.dtype, x.dims, axis, in_place, output, port.name in self.saved))
        self.program, self.slots = program, tuple(slots)
        self.replaced = [(at, slot.output) for at, slot in enumerate(slots) if slot.output is not None]
        growing = [(at, slot, slot.axis) for at, slot in enumerate(slots) if slot.axis is not None]
        self.growing = sorted(growing, key=lambda x: not x[1].in_place)  # each with its position and its axis
        self.not_in_place = [(at, slot) for at, slot in enumerate(slots) if not slot.in_place]
        nexts = positions.keys() & set(map(state_ports.next_value, names[count + 1 :]))
        self.inputs, self.outputs = ports[:count], program.outputs[: len(positions) - len(nexts)]
        self.appends = room is not None  # whether any tensor grows in place
        self._length = sym.symbols(*ports[count].dims)
        grown: Dim = room.left if room else 0  # their length after a step
        journal_dims = list(dict.fromkeys(x for port in self.journal for x in port.dims if not isinstance(x, int)))
        self._grown, self.journal_dims = sym.evaluator(grown), list(map(sym.evaluator, journal_dims))
        wanted = sym.symbols(grown, *journal_dims) - self._length
        wanted |= sym.symbols(*(slot.dims[at] for slot in slots for at in slot.open_axes))
        self._batch = next((port.dims[0] for port in self.inputs if port.dims), 1)
        self._places: dict[Symbol, tuple[int, int]] = {}  # the input and the axis that give each of those symbols
        for position, port in enumerate(self.inputs):
            for axis, dim in enumerate(port.dims):
                if isinstance(dim, Symbol) and (dim in wanted or dim == self._batch):
                    self._places.setdefault(dim, (position, axis))

    def sizes(self, inputs: Sequence[Any]) -> dict[Symbol, int]:
        """Those on which the state depends, from the caller's inputs."""
        sizes = {}
        for symbol, (position, axis) in self._places.items():
            port = self.inputs[position]
            if len(shape := shape_of(port, inputs[position])) != len(port.dims):
                raise signature.rank_error("input", port, shape)
            sizes[symbol] = shape[axis]
        return sizes

    def with_length(self, sizes: Mapping[Symbol, int], length: int) -> dict[Symbol, int]:
        return {**sizes, **dict.fromkeys(self._length, length)}

    def grown(self, sizes: Mapping[Symbol, int], length: int) -> int:
        """The length after a step of the tensors that grow in place."""
        return self._grown(self.with_length(sizes, length))

    def source(self, symbol: Symbol) -> str:
        return self.inputs[self._places[symbol][0]].name

    def first_shape(self, slot: Slot, sizes: Mapping[Symbol, int]) -> tuple[int, ...]:
        """That of a tensor which has not been set. A lone dim that no input names is taken for the batch."""
        dims = [0 if at == slot.axis else dim for at, dim in enumerate(slot.dims)]
        if len(axes := slot.open_axes) == 1 and not sym.symbols(dims[axes[0]]) <= sizes.keys():
            dims[axes[0]] = self._batch
        if unknown := sym.symbols(*dims) - sizes.keys():
            raise StateError(
                f"no input gives the size {min(map(str, unknown))} of the state's '{slot.name}': "
                f"set state['{slot.name}'] before the first run, or fix that size with `dims`"
            )
        return tuple(sym.evaluate(dim, sizes) for dim in dims)

    def batch_axis(self, slot: Slot) -> int:
        axes = [at for at, dim in enumerate(slot.dims) if dim == self._batch and at != slot.axis]
        if (len(axes := axes or slot.open_axes) > 1 and axes[0] != 0) or not axes:
            raise StateError(f"cannot tell which axis of the state's {slot} is the batch: name it with `input_dims`")
        return axes[0]


def checked(slot: Slot, x: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """A value for a slot, if its shape is one that the slot may have."""
    if x.ndim != len(slot.dims):
        raise signature.rank_error("the state's", slot, x.shape)
    for axis, (dim, size) in enumerate(zip(slot.dims, x.shape)):
        if isinstance(dim, int) and dim != size:
            raise StateError(f"the state's '{slot.name}' must have size {dim} along axis {axis}, but has {size}")
    return x
