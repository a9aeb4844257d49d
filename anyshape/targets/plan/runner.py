"""Driving a compiled plan: its frames, its arena, and the errors that its statuses stand for."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import Protocol

from anyshape.errors import BrokenGuard, Error, InputError, TargetError
from anyshape.targets import signature
from anyshape.targets.base import Build
from anyshape.targets.codegen import native
from anyshape.targets.plan import abi
from anyshape.targets.plan.callbacks import Callback
from anyshape.targets.plan.overflow import OverflowWatch

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
_REMEMBERED_SHAPES = 64


class Allocation(Protocol):
    """Memory, aligned to `abi.ALIGNMENT`, that is freed with this object."""

    @property
    def address(self) -> int: ...


class Frame:
    """A frame on which `measure` has run. Once it has the buffers' addresses, it serves any call of those shapes."""

    __slots__ = ("__weakref__", "address", "bytes", "words")

    def __init__(self, blank: bytes) -> None:
        self.words = (ctypes.c_int64 * (len(blank) // 8)).from_buffer_copy(blank)
        self.address = ctypes.addressof(self.words)
        self.bytes = memoryview(self.words).cast("B")


def split_dims(flat: Sequence[int], ranks: Sequence[int]) -> list[tuple[int, ...]]:
    return [tuple(flat[start:end]) for start, end in pairwise(accumulate(ranks, initial=0))]


@dataclass(frozen=True)
class LentPlan:
    """What native code needs to call a plan itself, on its own copies of the `blank` frame."""

    plan: abi.Plan
    blank: ctypes.Array[ctypes.c_int64]
    measure: int  # the entry point's address
    run: int | None  # None where only the executable can run the plan, as on a GPU
    failures: list[BaseException]  # where those go that Python raises inside the borrower's `run`
    owners: tuple[object, ...]  # which keep the plan's code and memory alive
    watch: OverflowWatch | None  # if the borrower runs the plan: it leaves a run that overflows to the executable


class Runner:
    """Serves one call at a time: the target holds a lock.

    `header` gives the target's words of the frame: CONTEXT, LAUNCH, READ, COPY, UNITS, FAULT and COSTS. `constants`
    are the addresses of `abi.stored_constants`. `explain` puts a host function's error code into words.
    """

    def __init__(
        self,
        build: Build,
        header: dict[int, int],
        constants: Sequence[int],
        allocate: Callable[[int], Allocation],
        explain: Callable[[int], str] = str,
    ) -> None:
        assert build.plan
        self.build, self.plan = build, build.plan
        self.inputs, self.outputs = build.program.inputs, build.program.outputs
        self.library = native.Library(self.plan.binary)
        self.run_plan = _ENTRY(self.library.address("run"))  # takes a frame's address, and returns a status
        self._measure = _ENTRY(self.library.address("measure"))
        self._explain = explain
        self.arena = _Arena(self.plan.blocks, allocate)
        self._failures: list[BaseException] = []
        self._grow, self._poll = (Callback(x, self._failures) for x in (self.arena.grow, lambda frame: None))
        self._constants = (ctypes.c_int64 * len(constants))(*constants)
        self._blank = (ctypes.c_int64 * self.plan.words)()
        for at, word in header.items():
            self._blank[at] = word
        self._blank[abi.GROW], self._blank[abi.POLL] = self._grow.address, self._poll.address
        self._blank[abi.CONSTANTS] = ctypes.addressof(self._constants)
        self._blank[abi.BLOCKS] = ctypes.addressof(self.arena.table)
        self._dims = struct.Struct(f"{sum(self.plan.input_ranks)}q")
        starts = accumulate(self.plan.output_ranks, initial=self.plan.output_dims_at)
        self._output_spans = [slice(start, end) for start, end in pairwise(starts)]
        self.frames: dict[bytes, Frame] = {}

    def pack(self, shapes: Sequence[Sequence[int]]) -> bytes:
        """The inputs' dims, as the words of a frame."""
        if tuple(map(len, shapes)) != self.plan.input_ranks:
            signature.bind(self.inputs, shapes)
        return self._dims.pack(*chain.from_iterable(shapes))

    def frame(self, dims: bytes) -> Frame:
        """The frame for packed input dims. The most recently used ones are kept."""
        if (frame := self.frames.pop(dims, None)) is None:
            frame = Frame(bytes(self._blank))
            frame.bytes[8 * self.plan.input_dims_at : 8 * self.plan.output_dims_at] = dims
            if status := self._measure(frame.address):
                raise self.error(status, frame)
            if len(self.frames) >= _REMEMBERED_SHAPES:
                del self.frames[next(iter(self.frames))]
        self.frames[dims] = frame
        return frame

    def lent(self, *owners: object, runs: bool, watch: OverflowWatch | None = None) -> LentPlan:
        """If the borrower `runs` the plan, it uses the arena, and so nothing else may use this runner again."""
        run, failures = (self.library.address("run"), self._failures) if runs else (None, [])
        return LentPlan(self.plan, self._blank, self.library.address("measure"), run, failures, (self, *owners), watch)

    def output_shapes(self, frame: Frame) -> list[tuple[int, ...]]:
        """Those of late outputs are there only after a run."""
        return [tuple(frame.words[span]) for span in self._output_spans]

    def error(self, status: int, frame: Frame) -> BaseException:
        """What to raise for a status other than 0."""
        plan = self.plan
        shapes = split_dims(frame.words[plan.input_dims_at : plan.output_dims_at], plan.input_ranks)
        signature.bind(self.inputs, shapes)  # this raises for BAD_SHAPES
        given = ", ".join(f"'{port.name}' {list(shape)}" for port, shape in zip(self.inputs[:4], shapes))
        if status >= abi.FIRST_GUARD:
            sizes = dict(zip(plan.symbols, frame.words[plan.symbols_at :]))
            guard = plan.guards[status - abi.FIRST_GUARD]
            return BrokenGuard(f"{guard.complaint(sizes)}; the inputs are {given}", guard.reason)
        if status != abi.HOST_FAILED:
            return InputError(f"a tensor would be too large, or of a negative size, for the inputs {given}")
        if self._failures:
            return self._failures.pop()
        return TargetError(f"a launch or a copy failed: {self._explain(frame.words[abi.DETAIL])}")

    def fault(self, word: int) -> Error:
        """The error for a nonzero fault word."""
        launch = self.build.launches[word // 4]
        nodes = ", ".join(f"'{node}'" for node in launch.nodes[:8]) + (", ..." if len(launch.nodes) > 8 else "")
        return InputError(f"{abi.FAULTS[word % 4]} in kernel {launch.name}" + (f", of nodes {nodes}" if nodes else ""))


class _Arena:
    """The blocks that hold intermediate tensors. They only grow, and keep nothing from one run to the next."""

    def __init__(self, count: int, allocate: Callable[[int], Allocation]) -> None:
        self.table = (ctypes.c_int64 * (2 * count))()
        self.blocks: dict[int, Allocation] = {}
        self.version = 0  # changes whenever a block moves
        self._allocate = allocate

    def grow(self, frame: int) -> None:
        """Growing by an eighth keeps a decoder's calls few."""
        header = (ctypes.c_int64 * abi.HEADER).from_address(frame)
        block = header[abi.WANTED_BLOCK]
        size = max(header[abi.WANTED_BYTES], self.table[2 * block + 1] * 9 // 8, 1 << 16)
        self.table[2 * block + 1] = 0
        self.version += 1
        self.blocks.pop(block, None)
        try:
            self.blocks[block] = self._allocate(size)
        except MemoryError:
            raise InputError(f"out of memory: these sizes need {size:,} bytes for intermediate tensors") from None
        self.table[2 * block : 2 * block + 2] = [self.blocks[block].address, size]
