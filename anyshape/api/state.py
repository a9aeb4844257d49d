"""The tensors that a model carries from one run to the next."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Integral
from operator import attrgetter
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from anyshape.api.packing import shape_of
from anyshape.api.state_journal import Journal
from anyshape.api.state_layout import Layout, Slot, StateError, checked
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.symbolic import Symbol
from anyshape.targets import signature
from anyshape.targets.base import Executable
from anyshape.targets.signature import on_host
from anyshape.targets.storage import Storage, with_size

_SMALLEST_CAPACITY = 64


class _Contents(NamedTuple):
    """A step makes new contents, and writes only past the length of the old, or over rows that its journal saves."""

    tensors: Sequence[Any]  # in the executable's storage, or None before the first run
    assigned: Mapping[int, Array] = MappingProxyType({})  # values that take their places at the next run
    length: int = 0  # of the tensors that grow in place
    capacity: int = 0
    settled: Mapping[Symbol, int] | None = None  # what the inputs must agree with, once the tensors fit one another
    sizes: Mapping[Symbol, int] = MappingProxyType({})  # of their open axes, by then
    journal: Journal | None = None  # for the next step

    def shape(self, at: int, slot: Slot) -> tuple[int, ...] | None:
        if (x := self.assigned.get(at, self.tensors[at])) is None:
            return None
        spare = slot.in_place and at not in self.assigned
        return with_size(x.shape, slot.axis, self.length) if spare and slot.axis is not None else tuple(x.shape)


class State:
    """A key-value cache or a recurrent state, made by `Model.new_state` and advanced by `Model.run`.

    `state[name]` is a NumPy copy of the value that a paired input has in the next run, and may be assigned to.
    """

    def __init__(self, owner: object, layout: Layout, executable: Executable) -> None:
        self._owner, self._layout, self._executable = owner, layout, executable
        self._contents = _Contents([None] * len(layout.slots))
        self._lock = threading.RLock()

    def keys(self) -> list[str]:
        return [slot.name for slot in self._layout.slots]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def _find(self, name: str) -> tuple[int, Slot]:
        if name not in (names := self.keys()):
            raise StateError(f"the state has no '{name}'. It has the paired inputs: {', '.join(names)}")
        return (at := names.index(name)), self._layout.slots[at]

    def __getitem__(self, name: str) -> Array:
        with self._lock:
            (at, slot), contents = self._find(name), self._contents
            if (shape := contents.shape(at, slot)) is None:
                return np.zeros([dim if isinstance(dim, int) else 0 for dim in slot.dims], slot.dtype)
            whole = np.asarray(contents.assigned.get(at, contents.tensors[at]))
            return np.array(whole[tuple(map(slice, shape))], order="C")

    def __setitem__(self, name: str, value: Any) -> None:
        with self._lock:
            (at, slot), contents, value = self._find(name), self._contents, on_host(name, value)
            if DType.of(slot.dtype).is_half and getattr(value, "dtype", None) == np.float32:
                value = np.asarray(value).astype(slot.dtype)  # a precision has narrowed it
            x = checked(slot, np.array(signature.host_array(slot, value)))
            self._contents = contents._replace(assigned={**contents.assigned, at: x}, settled=None)

    @property
    def length(self) -> int:
        """The size of the growing axis, which for a key-value cache is the number of tokens. It is 0 without one."""
        with self._lock:
            for at, slot, axis in self._layout.growing:
                if shape := self._contents.shape(at, slot):
                    return shape[axis]
            return 0

    def copy(self) -> State:
        """A state that goes on from the same point by itself."""
        with self._lock:
            other = State(self._owner, self._layout, self._executable)
            other._contents = _copied(self._layout.slots, self._executable.storage(), self._contents)
            return other

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> State:
        return self.copy()

    def truncate(self, length: int) -> None:
        """Go back to when the state had this length."""
        with self._lock:
            contents, now = self._contents, self.length
            if not (isinstance(length, Integral) and 0 <= length <= now):
                raise StateError(f"the length to cut back to must be an integer from 0 to {now}, not {length!r}")
            tensors, assigned, length = list(contents.tensors), dict(contents.assigned), int(length)
            for at, slot in enumerate(self._layout.slots) if assigned else self._layout.not_in_place:
                is_constant = slot.axis is None and slot.output is None and not slot.overwritten
                if (shape := contents.shape(at, slot)) is None or is_constant:
                    continue
                if slot.axis is None or shape[slot.axis] != now:
                    raise StateError(f"the state's '{slot.name}' has no history to cut back to: keep a `copy` instead")
                if at in assigned:
                    assigned[at] = assigned[at][(slice(None),) * slot.axis + (slice(length),)]
                elif not slot.in_place:
                    tensors[at] = self._executable.storage().resized(tensors[at], slot.axis, length, length)
            self._contents = contents._replace(tensors=tensors, assigned=assigned, length=min(contents.length, length))

    def reorder(self, indices: Sequence[int] | Array) -> None:
        """Make row `i` of the batch what row `indices[i]` was. Rows may be repeated or left out."""
        order = np.asarray(on_host("indices", indices))
        if order.ndim != 1 or (order.size and order.dtype.kind not in "iu"):
            raise StateError(f"the indices must be a list of integers, but are {order.dtype.name}{list(order.shape)}")
        with self._lock:
            contents, rows = self._contents, order.tolist()
            tensors, assigned = list(contents.tensors), dict(contents.assigned)
            if not assigned and tensors[0] is None:
                raise StateError("the state has no batch to reorder until it has run or been set")
            for at, slot in enumerate(self._layout.slots):
                if (shape := contents.shape(at, slot)) is None:
                    continue
                axis = self._layout.batch_axis(slot)
                if bad := [row for row in rows if not 0 <= row < shape[axis]]:
                    raise StateError(f"index {bad[0]} is out of range for a state with a batch of {shape[axis]}")
                if at in assigned:
                    assigned[at] = assigned[at].take(order.astype(np.intp), axis)
                else:
                    tensors[at] = self._executable.storage().taken(tensors[at], axis, rows)
            self._contents = contents._replace(tensors=tensors, assigned=assigned, settled=None)

    def __repr__(self) -> str:
        return f"<anyshape.State of {len(self._layout.slots)} tensors, at length {self.length}>"

    # What a model calls

    def _with_stand_ins(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The caller's inputs, and objects with the shapes of the paired ones: enough to tell a run's kind."""
        with self._lock:
            layout = self._layout
            shapes = _shapes(layout, self._contents, layout.sizes([inputs.get(x.name) for x in layout.inputs]))
            return {**inputs, **{slot.name: SimpleNamespace(shape=x) for slot, x in zip(layout.slots, shapes)}}

    def _step(
        self, layout: Layout, executable: Executable, inputs: Sequence[Any], out: Sequence[Any] | None, stream: Any
    ) -> list[Any]:
        with self._lock:
            storage, sizes = executable.storage(), layout.sizes(inputs)
            contents = self._contents if layout is self._layout else self._moved_to(layout, storage)
            length = layout.grown(sizes, contents.length)
            if contents.settled is None or length > contents.capacity:
                contents = _placed(layout, executable, contents, sizes)
                length = layout.grown(sizes, contents.length)
            for symbol, size in (contents.settled or {}).items():
                if sizes[symbol] != size:
                    raise StateError(
                        f"input '{layout.source(symbol)}' has {symbol} = {sizes[symbol]}, but the state has {size}: "
                        "use a new state, or `reorder` this one"
                    )
            contents = _with_journal(layout, storage, contents, sizes)
            operands, count = _operands(layout, storage, contents, inputs), len(layout.outputs)
            if out is not None and len(layout.program.output_names) > count:
                out = [*out, *_next_buffers(layout, executable, operands)]
            try:
                results = executable.run(operands, out, stream)
                outputs = storage.for_caller(results[:count], inputs) if out is None else results[:count]
            except BaseException:
                self._undo(contents)
                raise
            tensors = list(contents.tensors)
            for at, position in layout.replaced:
                tensors[at] = results[position]
            journal = contents.journal.flipped() if contents.journal else None
            self._layout, self._executable = layout, executable
            self._contents = contents._replace(tensors=tensors, length=length, journal=journal)
            return outputs

    def _undo(self, failed: _Contents) -> None:
        """Put back the rows that a failed step wrote over, in those of its tensors that were the state's own."""
        if not failed.journal:
            return
        contents, restored = self._contents, {}
        for at, slot in enumerate(self._layout.slots):
            is_own = failed.tensors[at] is contents.tensors[at]
            if is_own and slot.overwritten and failed.journal.has_saved(slot.name):
                restored[at] = failed.journal.restored(slot.name, self[slot.name])
        settled = None if restored else contents.settled
        self._contents = contents._replace(assigned={**contents.assigned, **restored}, settled=settled, journal=None)

    def _rehearsed(self, inputs: Sequence[Any]) -> tuple[Callable[[], None], list[Any]]:
        """For timing a step: what takes the state back to before it, and all the inputs of its program."""
        layout, executable = self._layout, self._executable
        contents = _placed(layout, executable, self._contents, sizes := layout.sizes(inputs))
        self._contents = contents = _with_journal(layout, executable.storage(), contents, sizes)
        return partial(setattr, self, "_contents", contents), _operands(layout, executable.storage(), contents, inputs)

    def _moved_to(self, layout: Layout, storage: Storage) -> _Contents:
        """The contents for the program of another kind of input. They pass through the host if its layout differs."""
        self._executable.synchronize()
        contents, slots = self._contents, self._layout.slots
        form = attrgetter("dtype", "in_place", "axis", "overwritten")
        if list(map(form, slots)) == list(map(form, layout.slots)):
            return _copied(slots, storage, contents)._replace(settled=None)
        held = [at for at, slot in enumerate(slots) if contents.shape(at, slot) is not None]
        return _Contents([None] * len(slots), {at: self[slots[at].name].astype(layout.slots[at].dtype) for at in held})


def _copied(slots: Sequence[Slot], storage: Storage, contents: _Contents) -> _Contents:
    """No run writes to a tensor that neither grows in place nor is overwritten, so those are shared."""
    tensors = list(contents.tensors)
    for at, slot in enumerate(slots):
        if (x := tensors[at]) is not None and slot.in_place and slot.axis is not None:
            tensors[at] = storage.resized(x, slot.axis, contents.capacity, contents.length)
        elif x is not None and slot.overwritten:
            tensors[at] = storage.resized(x, 0, x.shape[0], x.shape[0])
    return contents._replace(tensors=tensors, journal=None)


def _shapes(layout: Layout, contents: _Contents, sizes: Mapping[Symbol, int]) -> list[tuple[int, ...]]:
    """Those of all the tensors. One that has no value yet takes its sizes from the others, and from the inputs."""
    shapes = [contents.shape(at, slot) for at, slot in enumerate(layout.slots)]
    known = {**sizes, **_open_sizes(layout, shapes)}
    return [layout.first_shape(slot, known) if x is None else x for slot, x in zip(layout.slots, shapes)]


def _open_sizes(layout: Layout, shapes: Sequence[tuple[int, ...] | None]) -> dict[Symbol, int]:
    pairs = ((slot.dims[at], x[at]) for slot, x in zip(layout.slots, shapes) if x for at in slot.open_axes)
    return {dim: size for dim, size in pairs if isinstance(dim, Symbol)}


def _agreed(what: str, sizes: Sequence[tuple[Slot, int]]) -> int:
    (first, size), *others = sizes
    for slot, other in others:
        if other != size:
            raise StateError(f"the state's '{slot.name}' has {what} = {other}, but its '{first.name}' has {size}")
    return size


def _placed(layout: Layout, executable: Executable, contents: _Contents, sizes: Mapping[Symbol, int]) -> _Contents:
    """The same contents with every tensor in storage, and with room for a step at these sizes."""
    storage, shapes = executable.storage(), _shapes(layout, contents, sizes)
    settled = {}
    for symbol in sizes:
        own = [(s, x[axis]) for s, x in zip(layout.slots, shapes) for axis in s.open_axes if s.dims[axis] == symbol]
        if own:
            settled[symbol] = _agreed(str(symbol), own)
    lengths = [(slot, x[slot.axis]) for slot, x in zip(layout.slots, shapes) if slot.in_place and slot.axis is not None]
    length = _agreed("length", lengths) if lengths else 0
    capacity = max(contents.capacity, _SMALLEST_CAPACITY)
    while capacity < layout.grown(sizes, length):
        capacity *= 2
    tensors = []
    for at, (slot, shape, x) in enumerate(zip(layout.slots, shapes, contents.tensors)):
        if at in contents.assigned:
            x = storage.placed(contents.assigned[at])
        if not slot.in_place or slot.axis is None:
            x = storage.placed(np.zeros(shape, slot.dtype)) if x is None else x
        elif x is None:
            x = storage.empty(with_size(shape, slot.axis, capacity), slot.dtype)
        elif x.shape[slot.axis] != capacity:
            x = storage.resized(x, slot.axis, capacity, length)
        tensors.append(x)
    return _Contents(tensors, {}, length, capacity, settled, _open_sizes(layout, shapes), contents.journal)


def _with_journal(layout: Layout, storage: Storage, contents: _Contents, sizes: Mapping[Symbol, int]) -> _Contents:
    if not layout.journal:
        return contents
    sizes = layout.with_length({**contents.sizes, **sizes}, contents.length)
    return contents._replace(journal=Journal.for_step(layout, storage, sizes, contents.journal))


def _operands(layout: Layout, storage: Storage, contents: _Contents, inputs: Sequence[Any]) -> list[Any]:
    length = storage.hollow((0, contents.length) if layout.appends else (0,))
    return [*inputs, length, *contents.tensors, *(contents.journal.operands(storage) if contents.journal else ())]


def _next_buffers(layout: Layout, executable: Executable, operands: Sequence[Any]) -> list[Any]:
    """For the outputs that replace tensors, where the caller supplies the others."""
    inputs, outputs = layout.program.inputs, layout.program.main.outputs[len(layout.outputs) :]
    sizes = signature.bind(inputs, list(map(shape_of, inputs, operands)))
    if not sym.symbols(*(dim for x in outputs for dim in x.dims)) <= sizes.keys():
        raise StateError("`out` does not go with a state whose sizes depend on data")
    return [executable.storage().empty([sym.evaluate(dim, sizes) for dim in x.dims], x.dtype.numpy) for x in outputs]
