"""Running a CPU build."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from anyshape.compiler.dtype import Array
from anyshape.errors import InputError
from anyshape.targets import signature
from anyshape.targets.base import Build, Executable, Timing
from anyshape.targets.codegen.native import Library
from anyshape.targets.cpu.memory import Block, address_of
from anyshape.targets.cpu.runtime.cores import usable_cores
from anyshape.targets.cpu.runtime.pool import MAX_THREADS, shared_pool
from anyshape.targets.plan import abi
from anyshape.targets.plan.costs import CostTable
from anyshape.targets.plan.overflow import OverflowWatch
from anyshape.targets.plan.runner import Frame, LentPlan, Runner
from anyshape.targets.plan.stopwatch import Stopwatch


class CpuExecutable(Executable):
    """Calls that overlap in time each take a caller, with an arena of its own, so no call waits for another."""

    def __init__(self, build: Build, threads: int | None) -> None:
        self._build, self.watch = build, OverflowWatch(build)
        self.units = min(threads or usable_cores(), MAX_THREADS)
        self._libraries = [Library(kernel.binary) for kernel in build.kernels]
        pool = shared_pool()
        self._context = pool.context([x.address(kernel.name) for x, kernel in zip(self._libraries, build.kernels)])
        self.costs = CostTable(build.kernels)
        self._header = {
            abi.COSTS: ctypes.addressof(self.costs.words),
            abi.CONTEXT: address_of(self._context),
            abi.LAUNCH: pool.launch,
            abi.READ: pool.copy,
            abi.COPY: pool.copy,
            abi.UNITS: self.units,
        }
        self._constants = [
            np.require(x.value, requirements=["C", "A"]) for x in abi.stored_constants(build.program.main)
        ]
        self._idle = [self._new_caller()]

    def _new_caller(self) -> _Caller:
        return _Caller(self._build, self._header, list(map(address_of, self._constants)), self.watch)

    def _take(self) -> _Caller:
        try:
            return self._idle.pop()
        except IndexError:
            return self._new_caller()

    def run(self, inputs: Sequence[Any], out: Sequence[Any] | None, stream: Any) -> list[Any]:
        if stream is not None:
            raise InputError("the cpu target has no streams: leave `stream` out")
        caller = self._take()
        try:
            return caller.run(inputs, out)
        except MemoryError as error:
            raise InputError(f"out of memory for the outputs: {error}") from None
        finally:
            self._idle.append(caller)

    def profile(self, inputs: Sequence[Any]) -> list[Timing]:
        caller, watch = self._take(), Stopwatch(self._header[abi.LAUNCH])
        try:
            arrays = list(map(signature.host_array, caller.runner.inputs, inputs))
            caller.measure([x.shape for x in arrays])
            with watch.standing_in(caller.frame, caller.runner.plan):
                caller.run(arrays, None)
        finally:
            self._idle.append(caller)
        return watch.timings

    def lend_plan(self) -> LentPlan:
        caller = self._take()  # for good, with its arena
        return caller.runner.lent(self, caller, runs=True, watch=self.watch)

    def poison(self) -> None:
        for arena in (caller.runner.arena for caller in self._idle):
            for number, block in arena.blocks.items():
                ctypes.memset(block.address, 0xFF, arena.table[2 * number + 1])


class _Caller:
    """Serves one call at a time. A small model takes less time than `run` itself, so that does as little as it can."""

    frame: Frame

    def __init__(self, build: Build, header: dict[int, int], constants: Sequence[int], watch: OverflowWatch) -> None:
        self._fault, self._watch = ctypes.c_int64(), watch  # the fault word, and above it the overflow word
        self.runner = Runner(build, header | {abi.FAULT: ctypes.addressof(self._fault)}, constants, Block)
        self._shapes: list[tuple[int, ...]] | None = None  # of the inputs for which `frame` is

    def measure(self, shapes: list[tuple[int, ...]]) -> None:
        runner, self._shapes = self.runner, None
        self.frame = runner.frame(runner.pack(shapes))
        self._words = self.frame.bytes.cast("q")
        self._results = [
            (None if late else shape, port.dtype)
            for shape, port, late in zip(runner.output_shapes(self.frame), runner.outputs, runner.plan.late)
        ]
        self._shapes = shapes

    def run(self, inputs: Sequence[Any], out: Sequence[Any] | None) -> list[Array]:
        runner, arrays, shapes = self.runner, [], []
        for port, x in zip(runner.inputs, inputs):
            if type(x) is not np.ndarray or x.dtype is not port.dtype or not x.flags.carray:
                x = signature.host_array(port, x)
            arrays.append(x)
            shapes.append(x.shape)
        if shapes != self._shapes:
            self.measure(shapes)
        if out is None:
            for shape, dtype in self._results:
                arrays.append(np.empty(0 if shape is None else shape, dtype))
        else:
            arrays = self._with_buffers(arrays, out)
        for at, x in enumerate(arrays, abi.HEADER):
            self._words[at] = address_of(x)
        self._fault.value = 0
        status = runner.run_plan(self.frame.address)
        if (words := self._fault.value) or status:
            overflow, fault = divmod(words, 1 << 32)
            if overflow:  # first, as it may be the cause of an error
                self._watch.alarm(overflow, arrays[: len(shapes)])
            if fault:
                raise runner.fault(fault)
            if status:
                raise runner.error(status, self.frame)
        outputs = arrays[len(shapes) :]
        if runner.plan.has_late:
            self._collect_late(outputs, out)
        return outputs

    def _with_buffers(self, inputs: list[Array], out: Sequence[Any]) -> list[Array]:
        """Kernels count on no output sharing memory with anything else, so an input that one overlaps is copied."""
        ports = self.runner.outputs
        outputs = [signature.output_array(port, x, shape) for port, x, (shape, _) in zip(ports, out, self._results)]
        for (a, x), (b, y) in combinations(zip(ports, outputs), 2):
            if np.may_share_memory(x, y):
                raise InputError(f"the buffers for outputs '{a.name}' and '{b.name}' overlap")
        return [x.copy() if any(np.may_share_memory(x, y) for y in outputs) else x for x in inputs] + outputs

    def _collect_late(self, outputs: list[Array], out: Sequence[Any] | None) -> None:
        """Copy the outputs whose sizes depend on data out of the arena."""
        plan = self.runner.plan
        for at, (port, shape) in enumerate(zip(self.runner.outputs, self.runner.output_shapes(self.frame))):
            if plan.late[at]:
                y = np.empty(shape, port.dtype) if out is None else signature.output_array(port, out[at], shape)
                ctypes.memmove(address_of(y), self._words[plan.outputs_at + at], y.nbytes)
                outputs[at] = y
