"""A build, loaded on a GPU."""

from __future__ import annotations

import ctypes
import math
import threading
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from anyshape.compiler.dtype import Array
from anyshape.errors import InputError, TargetError
from anyshape.targets import signature
from anyshape.targets.base import Build, Executable, Timing
from anyshape.targets.gpu import dlpack, launcher
from anyshape.targets.gpu.array import DeviceArray
from anyshape.targets.gpu.driver import Driver
from anyshape.targets.gpu.graphs import Queue, Submitter
from anyshape.targets.gpu.memory import DeviceMemory, Lease, PinnedMemory, Pool, on_release
from anyshape.targets.gpu.ports import Ports
from anyshape.targets.plan import layout
from anyshape.targets.plan.runner import Frame, Runner
from anyshape.targets.plan.stopwatch import Stopwatch

_LARGEST_PINNED = 1 << 28  # beyond this, host arrays are copied from where they are


def _offsets(sizes: Iterable[int]) -> list[int]:
    """Where buffers of these sizes start when laid end to end, aligned, and then where the last one ends."""
    return list(accumulate((size + -size % layout.ALIGNMENT for size in sizes), initial=0))


def _stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    try:
        return int(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)))
    except (TypeError, ValueError):
        raise InputError(f"stream must be a stream object or its integer handle, not {stream!r}") from None


class GpuExecutable(Executable):
    def __init__(self, build: Build, driver: Driver) -> None:
        driver.enter()
        self.driver, self.units, self._lock = driver, driver.units, threading.RLock()
        functions, unload = driver.load(build.kernels)
        on_release(self, driver, unload)
        try:
            constants = self._upload([op.value for op in layout.stored_constants(build.program.main)])
        except MemoryError as error:
            raise TargetError(f"the weights do not fit in the device's memory: {error}") from None
        self._fault_memory = PinnedMemory(driver, 4)
        self._fault = ctypes.c_int32.from_address(self._fault_memory.address)
        self._fault.value = 0
        self._queue = queue = Queue(driver, functions)
        header = {layout.CONTEXT: queue.context, layout.UNITS: driver.units, layout.FAULT: self._fault_memory.address}
        for word, name in ((layout.LAUNCH, "launch"), (layout.READ, "read"), (layout.COPY, "copy")):
            header[word] = queue.library.address(name)
        self.runner = Runner(build, header, constants, partial(DeviceMemory, driver), driver.explain)
        self._submitter = Submitter(build, queue, self.runner)
        self._inputs = Ports("input", build.program.inputs, driver)
        self._outputs = Ports("output", build.program.outputs, driver)
        self._pool = Pool(driver)
        self._pinned: PinnedMemory | None = None
        self._pending: int | None = None  # the stream of a run that may not have finished

    def _upload(self, weights: Sequence[Array]) -> list[int]:
        """Copy the constants into one allocation. A weight that serves in two shapes, as a tied one does, goes once."""
        flat = {}
        keys = []
        for x in weights:
            keys.append((x.ctypes.data, x.nbytes) if x.flags.c_contiguous else id(x))
            flat[keys[-1]] = x
        offsets = _offsets(x.nbytes for x in flat.values())
        self._weights = DeviceMemory(self.driver, offsets[-1])
        addresses = {key: self._weights.address + offset for key, offset in zip(flat, offsets)}
        for key, x in flat.items():
            if x.size:
                dense = np.ascontiguousarray(x)
                self.driver.copy(addresses[key], dense.ctypes.data, dense.nbytes, 0)
                self.driver.synchronize(0)
        return [addresses[key] for key in keys]

    def run(self, inputs: Sequence[Any], out: Sequence[Any] | None, stream: Any) -> list[Any]:
        with self._lock:
            try:
                return self._run(inputs, out, stream)
            except MemoryError as error:
                raise InputError(f"out of memory at these sizes: {error}") from None
            finally:
                self._inputs.release()
                self._outputs.release()

    def _run(self, inputs: Sequence[Any], out: Sequence[Any] | None, stream: Any) -> list[Any]:
        driver, plan, given, wanted = self.driver, self.runner.plan, self._inputs, self._outputs
        exchange = dlpack.exchange(type(inputs[0])) if inputs else None
        if stream is not None:
            queue = _stream_handle(stream)
        else:  # the producer's own stream, so that no event is needed
            exchange = exchange if exchange and getattr(inputs[0], "is_cuda", True) else None
            queue = exchange.current_stream(driver.dlpack_type, driver.device) if exchange else 0
        if self._pending not in (None, queue):  # runs share the arena
            driver.enter()
            driver.order(self._pending or 0, queue)
        self._queue.words[launcher.STREAM] = queue
        given.locate(inputs, exchange, queue)
        frame = self.runner.frame(bytes(given.dims))
        if out is not None:
            wanted.locate(out, exchange, queue)
        to_host = (
            any(not isinstance(x, int) for x in wanted.staged.values()) if out is not None else not given.on_device
        )
        from_host = any(not isinstance(x, int) for x in given.staged.values()) if given.staged else False
        if stream is not None and to_host:
            raise InputError("a run on a stream only enqueues, so its inputs and outputs must be on the device")
        wait = stream is None or from_host or plan.reads_back
        staging = self._stage_inputs(queue) if given.staged else None
        direct = out is not None and not wanted.staged and not any(plan.late)
        if out is not None and not any(plan.late):
            self._check_output_dims(frame)
        lease = None if direct else self._place_outputs(frame, queue)
        buffers = bytes(given.addresses) + bytes(wanted.addresses if direct else self._placed)
        frame.bytes[8 * layout.HEADER : 8 * plan.input_dims_at] = buffers
        self._pending = queue
        self._submitter.submit(frame, buffers, wait and not to_host)
        if lease is None:
            results = list(out or ())
        elif out is not None or to_host or any(plan.late):
            results = self._deliver(frame, out, to_host, queue, wait)
        else:
            dims = bytes(frame.bytes[8 * plan.output_dims_at : 8 * plan.symbols_at])
            results = [
                DeviceArray(lease, at, t, dims[span]) for at, t, span in zip(self._placed, wanted.types, wanted.spans)
            ]
        del staging
        if wait:
            self._pending = None
            self._raise_fault()
        return results

    def _check_output_dims(self, frame: Frame) -> None:
        plan, wanted = self.runner.plan, self._outputs
        if bytes(wanted.dims) != bytes(frame.bytes[8 * plan.output_dims_at : 8 * plan.symbols_at]):
            for port, shape, dims in zip(wanted.ports, wanted.shapes, self.runner.output_shapes(frame)):
                signature.check_output_dims(port, shape, dims)

    def _output_sizes(self, frame: Frame) -> list[int]:
        return [math.prod(dims) * t.size for dims, t in zip(self.runner.output_shapes(frame), self._outputs.types)]

    def _place_outputs(self, frame: Frame, stream: int) -> Lease:
        """Lease one allocation for all the outputs whose sizes are known."""
        offsets = _offsets(0 if late else size for size, late in zip(self._output_sizes(frame), self.runner.plan.late))
        lease = self._pool.lease(offsets[-1], stream)
        start = lease.memory.address
        self._placed = (ctypes.c_int64 * (len(offsets) - 1))(*[start + offset for offset in offsets[:-1]])
        return lease

    def _bounce(self, size: int) -> PinnedMemory | None:
        if size <= _LARGEST_PINNED and (self._pinned is None or self._pinned.size < size):
            self._pinned = PinnedMemory(self.driver, size + size // 4)
        return self._pinned if size <= _LARGEST_PINNED else None

    def _stage_inputs(self, stream: int) -> Lease:
        """Copy the inputs that kernels cannot use where they lie. Host arrays go together, through pinned memory."""
        driver, given, shapes = self.driver, self._inputs, self._inputs.shapes
        driver.enter()
        order = sorted(given.staged, key=lambda at: isinstance(given.staged[at], int))
        sizes = [math.prod(shapes[at]) * given.types[at].size for at in order]
        offsets = _offsets(sizes)
        lease = self._pool.lease(offsets[-1], stream)
        together = offsets[sum(not isinstance(x, int) for x in given.staged.values())]
        pinned = self._bounce(together)
        for at, offset, size in zip(order, offsets, sizes):
            given.addresses[at], source = lease.memory.address + offset, given.staged[at]
            if pinned and not isinstance(source, int):
                pinned.bytes[offset : offset + size] = source.reshape(-1).view(np.uint8)
            elif size:
                driver.copy(
                    given.addresses[at], source if isinstance(source, int) else source.ctypes.data, size, stream
                )
        if pinned and together:
            driver.copy(lease.memory.address, pinned.address, together, stream)
        return lease

    def _deliver(self, frame: Frame, out: Sequence[Any] | None, to_host: bool, stream: int, wait: bool) -> list[Any]:
        """Copy the outputs from where the plan left them to where the caller gets them."""
        driver, plan, wanted = self.driver, self.runner.plan, self._outputs
        driver.enter()
        sources, sizes = frame.words[plan.outputs_at : plan.input_dims_at], self._output_sizes(frame)
        offsets = _offsets(sizes)
        targets: Sequence[Array | int]
        if out is not None:
            self._check_output_dims(frame)
            results, targets = (
                list(out),
                [wanted.staged.get(at, address) for at, address in enumerate(wanted.addresses)],
            )
        elif to_host:
            results = targets = [
                np.empty(dims, t.numpy) for dims, t in zip(self.runner.output_shapes(frame), wanted.types)
            ]
        else:
            lease, dims = self._pool.lease(offsets[-1], stream), bytes(frame.bytes[8 * plan.output_dims_at :])
            targets = addresses = [lease.memory.address + offset for offset in offsets[:-1]]
            results = [
                DeviceArray(lease, at, t, dims[span]) for at, t, span in zip(addresses, wanted.types, wanted.spans)
            ]
        if to_host and self._pinned and self._pinned.size < offsets[-1]:
            driver.synchronize(stream)  # the inputs may still be on their way out of the buffer that is to be replaced
        pinned = self._bounce(offsets[-1]) if to_host else None
        for target, source, offset, size in zip(targets, sources, offsets, sizes):
            if size:
                place = target if isinstance(target, int) else pinned.address + offset if pinned else target.ctypes.data
                driver.copy(place, source, size, stream)
        if wait:
            driver.synchronize(stream)
        for target, offset, size in zip(targets, offsets, sizes):
            if pinned and not isinstance(target, int):
                target.reshape(-1).view(np.uint8)[:] = pinned.bytes[offset : offset + size]
        return results

    def _raise_fault(self) -> None:
        if word := self._fault.value:
            self._fault.value = 0
            raise self.runner.fault(word)

    def profile(self, inputs: Sequence[Any]) -> list[Timing]:
        watch = Stopwatch(self._queue.library.address("launch"), lambda: self.driver.synchronize(None))
        with self._lock:
            self.driver.enter()
            self._submitter.stopwatch = watch
            try:
                self.run(inputs, None, None)
            finally:
                self._submitter.stopwatch = None
        return watch.timings

    def poison(self) -> None:
        arena = self.runner.arena
        with self._lock:
            self.driver.enter()
            blocks = [(block.address, arena.table[2 * number + 1]) for number, block in arena.blocks.items()]
            for address, size in blocks + [(memory.address, memory.size) for memory in self._pool.spares]:
                ones = np.full(size, 0xFF, np.uint8)
                self.driver.copy(address, ones.ctypes.data, size, 0)
                self.driver.synchronize(0)

    def synchronize(self) -> None:
        with self._lock:
            if self._pending is not None:
                self.driver.enter()
                self.driver.synchronize(self._pending)
                self._pending = None
            self._raise_fault()
