"""The compiled model."""

from __future__ import annotations

import io
import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from anyshape.api import container, saving
from anyshape.api.draws import drawn
from anyshape.api.state import State
from anyshape.api.state_layout import Layout
from anyshape.compiler import state_ports
from anyshape.compiler.ir import Port
from anyshape.compiler.kinds import HIDDEN
from anyshape.errors import InputError
from anyshape.targets.base import Build, Executable, Launch, Target
from anyshape.targets.forking import no_fork

Values: TypeAlias = Mapping[str, Any] | Sequence[Any]  # by name, or in order


class Model:
    """A compiled model, made by `anyshape.compile` or `anyshape.load`. It runs at any shape with no further compile."""

    @no_fork()
    def __init__(self, target: Target, build: Build, *, threads: int | None = None, device: int = 0) -> None:
        if threads is not None and not (isinstance(threads, int | np.integer) and threads > 0):
            raise InputError(f"threads must be a positive integer or None, not {threads!r}")
        threads, device = threads and int(threads), int(device)
        self._build, self._threads, self._device = build, threads, device
        self._executable = target.load(build, threads=threads, device=device)
        self.target: str = build.target
        has_state = any(port.name == state_ports.LENGTH for port in build.program.inputs)
        self._layout = Layout(build.program) if has_state else None
        ports = self._layout or build.program
        self.inputs: tuple[Port, ...] = tuple(port for port in ports.inputs if port.name not in HIDDEN)
        self.outputs: tuple[Port, ...] = ports.outputs
        self.launches: tuple[Launch, ...] = build.launches
        self.host_ops: tuple[str, ...] = ()  # an op that no kernel can compute is refused, never left to NumPy
        self._input_names = [port.name for port in ports.inputs]
        self._draws = len(self.inputs) < len(self._input_names)
        self._runs = itertools.count()  # which threads may share, as `next` is one step
        self._output_names = [port.name for port in self.outputs]

    def run(
        self,
        inputs: Mapping[str, Any] | Sequence[Any],
        *,
        out: Mapping[str, Any] | Sequence[Any] | None = None,
        stream: Any = None,
        state: State | None = None,
    ) -> list[Any]:
        """The outputs, in the graph's order.

        Host inputs give NumPy arrays. Device inputs (DLPack) give device arrays that export DLPack. `out` supplies
        the caller's own buffers instead. With a `stream`, the run is only enqueued: see `synchronize`.
        A model that was compiled with `state` takes one from `new_state`, and advances it.
        """
        if state is not None and not (isinstance(state, State) and state._owner is self):
            what = "another model's" if isinstance(state, State) else f"a {type(state).__name__}"
            raise InputError(f"state must come from this model's `new_state`, but is {what}")
        if state is None and self._layout:
            raise InputError("the model was compiled with state, so a run needs one: pass state=model.new_state()")
        return self._run(inputs, out, stream, next(self._runs), state)

    def new_state(self) -> State:
        """A state that is empty along a growing axis, and zeros otherwise. Its first run settles its batch."""
        if not self._layout:
            raise InputError("the model has no state: compile it with state='auto' or state={output: input}")
        return self._new_state(self)

    def _new_state(self, owner: Model) -> State:
        assert self._layout
        return State(owner, self._layout, self._executable)

    def _run(self, inputs: Values, out: Values | None, stream: Any, number: int, state: State | None) -> list[Any]:
        if self._draws:
            inputs = with_draws(self._input_names, inputs, number)
        buffers = None if out is None else ordered("output", self._output_names, out)
        if state is None or self._layout is None:
            return self._executable.run(ordered("input", self._input_names, inputs), buffers, stream)
        return state._step(self._layout, self._executable, ordered("input", self._input_names, inputs), buffers, stream)

    def _direct(self) -> Executable | None:
        return None if self._draws else self._executable

    def synchronize(self) -> None:
        """Wait for the runs that were given a stream, and raise any fault that a kernel found in them."""
        self._executable.synchronize()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, with its weights and kernels, to one file that `anyshape.load` reads."""
        with container.replacing(path) as file:
            self._write(file)

    def _write(self, file: BinaryIO) -> None:
        saving.write(self._build, file)

    def __reduce__(self) -> tuple[Any, ...]:
        """A model travels to another process as the contents of its saved file."""
        self._write(file := io.BytesIO())
        return _unpickled, (file.getvalue(), self._threads, self._device)

    def __repr__(self) -> str:
        ports = [", ".join(map(str, side)) for side in (self.inputs, self.outputs)]
        return f"<anyshape.Model ({ports[0]}) -> ({ports[1]}) on {self.target}, {len(self.launches)} launches>"


@no_fork()
def load(path: str | os.PathLike[str], *, threads: int | None = None, device: int = 0) -> Model:
    """Open a file that `Model.save` wrote. It holds native code, so load only files that you trust.

    A file from another release, CPU or card is compiled again, with a warning. Otherwise no compiler runs.
    """
    from anyshape.targets.codegen.native import unmap_llvm

    model = _read(container.mapped(path), threads, device)
    unmap_llvm()
    return model


def _unpickled(content: bytes, threads: int | None, device: int) -> Model:
    return _read(container.copied(content, "a pickled model"), threads, device)


def _read(reader: container.Reader, threads: int | None, device: int) -> Model:
    from anyshape.api import family_file  # not at the top, since it builds on this module

    if family_file.KEY in saving.extras(reader):
        return family_file.read(reader, threads, device)
    return Model(*saving.read(reader, device), threads=threads, device=device)


def with_draws(names: Sequence[str], inputs: Values, run: int) -> Sequence[Any]:
    """A program's inputs in order. The hidden ones are drawn, unless they are given too, as `verify` does."""
    if isinstance(inputs, list | tuple) and len(inputs) == len(names):
        return inputs
    if isinstance(inputs, Mapping) and inputs.keys() == set(names):
        return ordered("input", names, inputs)
    given = iter(ordered("input", [name for name in names if name not in HIDDEN], inputs))
    return [drawn(name, run) if name in HIDDEN else next(given) for name in names]


def build_of(model: Model) -> Build:
    """For the project's own tools: what is behind a model is no part of its public face."""
    return model._build


def executable_of(model: Model) -> Executable:
    return model._executable


def direct_executable(model: Model) -> Executable | None:
    """One that takes just the model's inputs and refuses those of another kind itself, if one is compiled yet."""
    return model._direct()


def ordered(role: str, names: Sequence[str], given: Mapping[str, Any] | Sequence[Any]) -> Sequence[Any]:
    """Values given by name or by position, in the order of `names`."""
    if isinstance(given, list | tuple):
        if len(given) != len(names):
            raise InputError(f"the model has {len(names)} {role}s ({', '.join(names)}), but {len(given)} were given")
        return given
    if type(given) is not dict and not isinstance(given, Mapping):
        raise InputError(f"{role}s must be a dict by name or a list, not {type(given).__name__}")
    try:
        if len(given) == len(names):
            return [given[name] for name in names]
    except KeyError:
        pass
    problems = [f"unknown {role} '{name}'" for name in given if name not in names]
    problems += [f"missing {role} '{name}'" for name in names if name not in given]
    raise InputError(f"{'; '.join(problems)}. The model's {role}s are: {', '.join(names)}")
