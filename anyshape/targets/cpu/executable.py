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
from anyshape.targets.cpu.cores import usable_cores
from anyshape.targets.cpu.memory import Block, address_of
from anyshape.targets.cpu.pool import MAX_THREADS, shared_pool
from anyshape.targets.plan import layout
from anyshape.targets.plan.runner import Runner
from anyshape.targets.plan.stopwatch import Stopwatch


class CpuExecutable(Executable):
    """Calls that overlap in time each take a runner, with an arena of its own, so no call waits for another."""

    def __init__(self, build: Build, threads: int | None) -> None:
        assert build.plan
        self._build, self._plan = build, build.plan
        self._inputs, self._outputs = build.program.inputs, build.program.outputs
        self.units = min(threads or usable_cores(), MAX_THREADS)
        self._libraries = [Library(kernel.binary) for kernel in build.kernels]
        pool = shared_pool()
        self._context = pool.context([x.address(kernel.name) for x, kernel in zip(self._libraries, build.kernels)])
        self._header = {
            layout.CONTEXT: address_of(self._context),
            layout.LAUNCH: pool.launch,
            layout.READ: pool.copy,
            layout.COPY: pool.copy,
            layout.UNITS: self.units,
        }
        self._constants = [
            np.require(x.value, requirements=["C", "A"]) for x in layout.stored_constants(build.program.main)
        ]
        self._idle = [self._new_runner()]

    def _new_runner(self) -> tuple[Runner, ctypes.c_int32]:
        fault = ctypes.c_int32()
        header = self._header | {layout.FAULT: ctypes.addressof(fault)}
        return Runner(self._build, header, list(map(address_of, self._constants)), Block), fault

    def run(self, inputs: Sequence[Any], out: Sequence[Any] | None, stream: Any) -> list[Any]:
        if stream is not None:
            raise InputError("the cpu target has no streams: leave `stream` out")
        arrays = list(map(signature.host_array, self._inputs, inputs))
        try:
            taken = self._idle.pop()
        except IndexError:
            taken = self._new_runner()
        try:
            return self._run(*taken, arrays, out)
        except MemoryError as error:
            raise InputError(f"out of memory for the outputs: {error}") from None
        finally:
            self._idle.append(taken)

    def _run(self, runner: Runner, fault: ctypes.c_int32, inputs: list[Array], out: Sequence[Any] | None) -> list[Any]:
        plan, frame = self._plan, runner.frame(runner.pack([x.shape for x in inputs]))
        if frame.attached is None:
            shapes = runner.output_shapes(frame)
            frame.attached = [(0 if late else x, y.dtype) for x, y, late in zip(shapes, self._outputs, plan.late)]
        if out is None:
            outputs = [np.empty(shape, dtype) for shape, dtype in frame.attached]
        else:
            wanted = zip(self._outputs, out, frame.attached, plan.late)
            outputs = [
                np.empty(0) if late else signature.output_array(y, x, shape) for y, x, (shape, _), late in wanted
            ]
            inputs = self._apart(inputs, outputs)
        frame.words[layout.HEADER : layout.HEADER + len(inputs) + len(outputs)] = list(
            map(address_of, inputs + outputs)
        )
        fault.value = 0
        status = runner.run_plan(frame.address)
        if fault.value:
            raise runner.fault(fault.value)
        if status:
            raise runner.error(status, frame)
        for at, shape in enumerate(runner.output_shapes(frame) if plan.reads_back else ()):
            if plan.late[at]:
                port = self._outputs[at]
                outputs[at] = (
                    np.empty(shape, port.dtype) if out is None else signature.output_array(port, out[at], shape)
                )
                ctypes.memmove(address_of(outputs[at]), frame.words[plan.outputs_at + at], outputs[at].nbytes)
        return outputs

    def _apart(self, inputs: list[Array], outputs: list[Array]) -> list[Array]:
        """Kernels count on no output sharing memory with anything else, so copy the inputs that one overlaps."""
        for (a, x), (b, y) in combinations(zip(self._outputs, outputs), 2):
            if np.may_share_memory(x, y):
                raise InputError(f"the buffers for outputs '{a.name}' and '{b.name}' overlap")
        return [x.copy() if any(np.may_share_memory(x, y) for y in outputs) else x for x in inputs]

    def profile(self, inputs: Sequence[Any]) -> list[Timing]:
        arrays, watch = list(map(signature.host_array, self._inputs, inputs)), Stopwatch(self._header[layout.LAUNCH])
        runner, fault = taken = self._idle.pop() if self._idle else self._new_runner()
        try:
            with watch.standing_in(runner.frame(runner.pack([x.shape for x in arrays]))):
                self._run(runner, fault, arrays, None)
        finally:
            self._idle.append(taken)
        return watch.timings

    def poison(self) -> None:
        for runner, _ in self._idle:
            for number, block in runner.arena.blocks.items():
                ctypes.memset(block.address, 0xFF, runner.arena.table[2 * number + 1])
