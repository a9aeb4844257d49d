"""Getting a run's launches to the device as cheaply as its history allows.

- Shapes that come for the first time are launched one by one, which costs no set-up.
- Shapes that come again get a graph of their own. If only the buffers have moved, just those nodes are patched.
- A decoder's shapes never come again, but most of its launches do. After a few such runs in a row, one updatable graph
  serves them all, patched where it differs, and serves the next sequence too.

Loops and branches are unrolled on the way. A run that reads back, copies or is very long goes straight to the device.
"""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

from anyshape.errors import TargetError
from anyshape.targets.gpu.abi import GRID_X
from anyshape.targets.gpu.runtime import launcher
from anyshape.targets.gpu.runtime.device import Device
from anyshape.targets.gpu.runtime.memory import Event, Fence, on_release
from anyshape.targets.plan import abi
from anyshape.targets.plan.costs import CostTable
from anyshape.targets.plan.runner import Frame, Runner
from anyshape.targets.plan.stopwatch import Stopwatch

_UPDATABLE_GRAPHS = 8
_UPDATABLE_CUTS = (1 / 32, 1 / 8, 1 / 3)  # the device runs one part while the host patches the next
_FEWEST_TO_CUT = 48  # launches. A cut costs the device about 3 µs
_FIRST_TAPE = 4096  # words; a tape grows to what a run needs
_STREAK = 3  # runs in a row, each mostly like the last, that earn an updatable graph
_FAMILIAR = 32  # visits after which a graph of their own is cheaper for some shapes than patching an updatable one
_TRAIN_SECONDS, _LONGEST_TRAIN = 5e-4, 32  # of the launches over which a brief kernel is timed


class Queue:
    """The native launcher, bound to a model's kernels."""

    def __init__(self, device: Device, functions: list[int]) -> None:
        self.device, self.library = device, launcher.launcher(device.dialect)
        self._functions = (ctypes.c_int64 * len(functions))(*functions)
        runtime: list[Any] = [device.function_address(name) for name in device.dialect.functions.values()]
        self.words = (ctypes.c_int64 * (launcher.FUNCTIONS + len(runtime)))()
        self.words[launcher.KERNELS], self.words[launcher.DEVICE] = ctypes.addressof(self._functions), device.context
        self.words[launcher.FUNCTIONS :] = runtime
        self._produced, self.fence = Event(device), Fence(device)
        self.words[launcher.PRODUCED], self.words[launcher.FINISHED] = self._produced.handle, self.fence.handle
        self.context = ctypes.addressof(self.words)
        self.follow, self.mark, self.repeat = map(self._function, ("follow", "mark", "repeat"), (1, 0, 2))
        self.copy, self.read = map(self._function, ("copy", "read"), (3, 3))
        self.launch, self.play, self.changes, self.patch, self.replay = map(
            self._function, ("launch", "play", "changes", "patch", "replay"), (3, 1, 2, 6, 2)
        )

    def _function(self, name: str, arguments: int) -> Callable[..., int]:
        prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * (arguments + 1))
        return partial(prototype(self.library.address(name)), self.context)

    def check(self, code: int) -> None:
        if code:
            raise TargetError(f"a launch or a copy failed: {self.device.explain(code)}")


class Graph:
    """A captured tape. `tape` says what its nodes hold now, and `key` for which buffers, arena and costs.

    A long one is cut into parts at the fractions `cuts`. Each part is launched as soon as it is patched.
    """

    def __init__(self, queue: Queue, tape: Any, cuts: Sequence[float] = ()) -> None:
        self.queue, self.tape = queue, type(tape).from_buffer_copy(tape)
        self.key: object = None
        self.patches = 0
        launches, at = [], launcher.TAPE_START

        def enqueue(at: int, stream: int) -> None:
            queue.words[launcher.STREAM] = stream
            queue.check(queue.launch(tape[at], ctypes.addressof(tape) + 8 * (at + 2), tape[at + 1]))

        while at < tape[launcher.TAPE_END]:
            launches.append(partial(enqueue, at))
            at += 2 + tape[at + 1]
        self._nodes = (ctypes.c_int64 * len(launches))()
        self._parts: list[tuple[int, int, int]] = []  # an executable, and the range of launches that it holds
        own, cuts = queue.words[launcher.STREAM], cuts if len(launches) >= _FEWEST_TO_CUT else ()
        try:
            for first, stop in pairwise(sorted({int(cut * len(launches)) for cut in (0, *cuts, 1)})):
                captured = queue.device.capture(launches[first:stop])
                on_release(self, queue.device, partial(queue.device.destroy, captured))
                self._nodes[first:stop] = list(captured.nodes)
                self._parts.append((captured.executable, first, stop))
        finally:
            queue.words[launcher.STREAM] = own

    def replay(self, wait: bool, tape: Any = None) -> None:
        """Launch the graph, after bringing it into line with `tape` if one is given."""
        queue, last = self.queue, len(self._nodes)
        for executable, first, stop in self._parts:
            if tape is not None:
                addresses = map(ctypes.addressof, (tape, self.tape, self._nodes))
                queue.check(queue.patch(*addresses, executable, first, stop))
            queue.check(queue.replay(executable, wait and stop == last))

    def repeat(self, wait: bool) -> None:
        """Make a whole call again, in one foreign call. The graph must be uncut."""
        ((executable, _, _),) = self._parts
        self.queue.check(self.queue.repeat(executable, wait))


@dataclass(slots=True)
class _History:
    """What has become of one frame's shapes."""

    visits: int = 0
    graph: Graph | None = None
    is_direct: bool = False  # whether its runs cannot be put on a tape


def _new_tape(words: int) -> Any:
    return (ctypes.c_int64 * words)()


def _install(frame: Frame, functions: dict[int, int]) -> None:
    for word, address in functions.items():
        frame.words[word] = address


def time_launch(queue: Queue, kernel: int, words: int, count: int) -> float:
    """The seconds that a launch takes on the device. No kernel writes what it reads, so it may be repeated.

    Launching and waiting cost more than a brief kernel does, so such a one is timed in a graph of many copies.
    """

    def timed(work: Callable[[], None]) -> float:
        queue.device.synchronize(stream := queue.words[launcher.STREAM])
        start = time.perf_counter()
        work()
        queue.device.synchronize(stream)
        return time.perf_counter() - start

    if ctypes.c_int64.from_address(words + 8 * GRID_X).value == 0:  # a phase that is not launched
        return 0
    once = timed(lambda: queue.check(queue.launch(kernel, words, count)))
    if once > _TRAIN_SECONDS:
        return min(once, timed(lambda: queue.check(queue.launch(kernel, words, count))))
    copies = min(max(int(_TRAIN_SECONDS / once), 4), _LONGEST_TRAIN)
    train = [kernel, count, *(ctypes.c_int64 * count).from_address(words)] * copies
    tape = _new_tape(launcher.TAPE_START + len(train))
    tape[:] = [len(tape), copies, 0, *train]
    graph = Graph(queue, tape)
    return min(timed(partial(graph.replay, False)) for _ in range(3)) / copies


class Submitter:
    def __init__(self, queue: Queue, runner: Runner, costs: CostTable) -> None:
        self.queue, self.runner, self._costs = queue, runner, costs
        self._recorders = {abi.LAUNCH: queue.library.address("record"), abi.COPY: queue.library.address("record_copy")}
        self._is_direct = runner.plan.reads_back or runner.plan.has_late
        self._tape, self._previous = _new_tape(_FIRST_TAPE), _new_tape(_FIRST_TAPE)
        self._histories: WeakKeyDictionary[Frame, _History] = WeakKeyDictionary()
        self._updatable: dict[int, Graph] = {}
        self._streak = 0
        self._last_frame: Frame | None = None  # the last one that got no graph of its own
        self.stopwatch: Stopwatch | None = None  # while it is set, runs go through it, launch by launch
        self.on_trial: dict[int, Graph] | None = None  # while it is set, all runs of the same kernels share a graph

    def submit(self, frame: Frame, buffers: bytes, wait: bool) -> Graph | None:
        """Run the plan for a frame that holds the addresses `buffers`, on the queue's stream.

        Return the frame's graph, if it needed no patch. It can repeat the run until the next submission.
        """
        runner, queue = self.runner, self.queue
        history = self._histories.get(frame) or self._histories.setdefault(frame, _History(is_direct=self._is_direct))
        if self.stopwatch:
            queue.device.synchronize(None)
            with self.stopwatch.standing_in(frame, runner.plan):
                self._run_plan(frame)
        elif self.on_trial is not None and self._record(frame, history):
            tape = self._tape
            if not ((graph := self.on_trial.get(tape[launcher.TAPE_SIGNATURE])) and self._is_patchable(graph)):
                graph = self.on_trial[tape[launcher.TAPE_SIGNATURE]] = Graph(queue, tape)
            graph.replay(wait, tape)
        elif (graph := history.graph) and graph.key == (buffers, runner.arena.version, self._costs.version):
            graph.replay(wait)
            return graph
        else:
            if not self._record(frame, history):
                self._run_plan(frame)
            elif graph := self._graph_for(frame, history):
                graph.key = None  # a patch that fails leaves it between two tapes
                graph.replay(wait, self._tape)
                graph.key = (buffers, runner.arena.version, self._costs.version)
                return None
            else:
                queue.check(queue.play(ctypes.addressof(self._tape)))
            if wait:
                queue.device.synchronize(queue.words[launcher.STREAM])
        return None

    @property
    def has_run_directly(self) -> bool:
        """Whether the run of some shapes could not be put on a tape."""
        return any(history.is_direct for history in self._histories.values())

    def _run_plan(self, frame: Frame) -> None:
        if status := self.runner.run_plan(frame.address):
            raise self.runner.error(status, frame)

    def _record(self, frame: Frame, history: _History) -> bool:
        """Put the run's launches on a tape, in place of the one before the last. Says whether they can be."""
        if history.is_direct:
            return False
        tape, self._previous = self._previous, self._tape
        words, usual = self.queue.words, {word: frame.words[word] for word in self._recorders}
        try:
            _install(frame, self._recorders)
            while True:
                self._tape, version = tape, self.runner.arena.version
                words[launcher.TAPE], words[launcher.TAPE_ROOM] = ctypes.addressof(tape), len(tape)
                tape[: launcher.TAPE_START] = [launcher.TAPE_START, 0, 0]
                self._run_plan(frame)
                if tape[launcher.TAPE_END] > launcher.LONGEST_TAPE:
                    tape[: launcher.TAPE_START], history.is_direct = [launcher.TAPE_START, 0, 0], True
                    return False
                if tape[launcher.TAPE_END] > len(tape):
                    tape = _new_tape(1 << (tape[launcher.TAPE_END] - 1).bit_length())
                elif version == self.runner.arena.version:  # a block that grows has moved from under the launches
                    return True
        finally:
            _install(frame, usual)

    def _graph_for(self, frame: Frame, history: _History) -> Graph | None:
        """A graph that can be patched to hold the tape, if one is due."""
        address = ctypes.addressof(tape := self._tape)
        launches, signature = tape[launcher.TAPE_LAUNCHES], tape[launcher.TAPE_SIGNATURE]
        if not launches:
            return None
        if history.graph and self._is_patchable(history.graph):
            return history.graph
        due = 1 if frame is self._last_frame or signature not in self._updatable else _FAMILIAR
        if history.graph or history.visits >= due:
            history.graph = Graph(self.queue, tape)
            return history.graph
        history.visits, self._last_frame = history.visits + 1, frame
        if not ((graph := self._updatable.pop(signature, None)) and self._is_patchable(graph)):
            alike = 0 <= self.queue.changes(address, ctypes.addressof(self._previous)) <= launches * 3 // 4
            self._streak = self._streak + 1 if alike else 0
            if self._streak < _STREAK:
                return None
            graph, self._streak = Graph(self.queue, tape, _UPDATABLE_CUTS), 0
        self._updatable[signature] = graph
        if len(self._updatable) > _UPDATABLE_GRAPHS:
            del self._updatable[next(iter(self._updatable))]
        return graph

    def _is_patchable(self, graph: Graph) -> bool:
        changes = self.queue.changes(ctypes.addressof(self._tape), ctypes.addressof(graph.tape))
        fits = changes >= 0 and graph.patches < self.queue.device.most_patches
        graph.patches += changes * fits
        return fits
