"""A build, loaded on a GPU."""

from __future__ import annotations

import ctypes
import threading
from array import array
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from anyshape.compiler.dtype import Array
from anyshape.errors import InputError, TargetError
from anyshape.targets import signature
from anyshape.targets.base import Build, Executable, Timing
from anyshape.targets.gpu.runtime import launcher, tuned
from anyshape.targets.gpu.runtime.device import Device
from anyshape.targets.gpu.runtime.graphs import Queue, Submitter, time_launch
from anyshape.targets.gpu.runtime.memory import DeviceMemory, PinnedMemory, Pool, on_release
from anyshape.targets.gpu.runtime.ports import Ports, overlapped_inputs
from anyshape.targets.gpu.runtime.repeating import Repeat
from anyshape.targets.gpu.runtime.storage import DeviceStorage
from anyshape.targets.gpu.runtime.transfers import Crossing, Transfers, end_to_end
from anyshape.targets.plan import abi
from anyshape.targets.plan.costs import CostTable
from anyshape.targets.plan.overflow import OverflowWatch
from anyshape.targets.plan.runner import Frame, LentPlan, Runner
from anyshape.targets.plan.stopwatch import Stopwatch


def stream_handle(stream: Any) -> int:
    if type(stream) is int:
        return stream
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    try:
        return int(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)))
    except (TypeError, ValueError):
        raise InputError(f"stream must be a stream object or its integer handle, not {stream!r}") from None


class GpuExecutable(Executable):
    def __init__(self, build: Build, device: Device) -> None:
        """The device must be current."""
        self.device, self.units, self._lock = device, device.units, threading.RLock()
        functions, unload = device.load(build.kernels)
        on_release(self, device, unload)
        overreach = max((kernel.overreach for kernel in build.kernels), default=0)
        try:
            constants = self._upload([op.value for op in abi.stored_constants(build.program.main)], overreach)
        except MemoryError as error:
            raise TargetError(f"the weights do not fit in the device's memory: {error}") from None
        self._fault_memory = PinnedMemory(device, 8)
        self._fault = ctypes.c_int64.from_address(self._fault_memory.address)  # the overflow word is its upper half
        self._watch, self._is_fp16 = OverflowWatch(build), build.options.precision == "fp16"
        self._enqueued: Sequence[Any] = ()  # under fp16, the inputs of the last run if nothing has waited for it
        self._fault.value = 0
        self._queue = queue = Queue(device, functions)
        header = {abi.CONTEXT: queue.context, abi.UNITS: device.units, abi.FAULT: self._fault_memory.address}
        self.costs = CostTable(build.kernels)
        if measured := tuned.read(build.target, device.units):
            self.costs.rate(measured.rates_of(build.kernels))
        header[abi.COSTS] = ctypes.addressof(self.costs.words)
        for word, name in ((abi.LAUNCH, "launch"), (abi.READ, "read"), (abi.COPY, "copy")):
            header[word] = queue.library.address(name)
        self.runner = Runner(build, header, constants, partial(DeviceMemory, device), device.explain)
        self._submitter = Submitter(queue, self.runner, self.costs)
        self._inputs = Ports("input", build.program.inputs, device)
        self._outputs = Ports("output", build.program.outputs, device)
        self._repeat: Repeat | None = None
        self._fence, self._transfers = queue.fence, Transfers(queue)
        self._has_joined = False  # whether the call under way has put itself behind the last run

    def _upload(self, weights: Sequence[Array], padding: int) -> list[int]:
        """Copy the constants into one allocation. A weight that serves in two shapes, as a tied one does, goes once."""
        flat = {}
        keys = []
        for x in weights:
            keys.append((x.ctypes.data, x.nbytes) if x.flags.c_contiguous else id(x))
            flat[keys[-1]] = x
        offsets = end_to_end(x.nbytes for x in flat.values())
        self._weights = DeviceMemory(self.device, offsets[-1] + padding)
        addresses = {key: self._weights.address + offset for key, offset in zip(flat, offsets)}
        for key, x in flat.items():
            if x.size:
                dense = np.ascontiguousarray(x)
                self.device.copy(addresses[key], dense.ctypes.data, dense.nbytes, 0)
                self.device.synchronize(0)
        return [addresses[key] for key in keys]

    def run(self, inputs: Sequence[Any], out: Sequence[Any] | None, stream: Any) -> list[Any]:
        with self._lock:
            own, producers, call = self._scan(inputs, out, stream)
            if self._repeat and self._repeat.call == call:
                results = self._repeat(inputs, out, stream is None)
                if stream is None:
                    self._raise_fault(inputs)
                else:
                    self._fence.stream = own
                    self._note_enqueued(inputs)
                return results
            self._repeat, self._has_joined, previous = None, False, self.device.enter()
            try:
                self._join(own, producers)
                return self._run(inputs, out, own, stream is not None, call, producers[0] if producers else own)
            except BaseException as error:
                if self._has_joined:
                    self._queue.mark()  # some of the run may be queued
                if isinstance(error, MemoryError):
                    raise InputError(f"out of memory at these sizes: {error}") from None
                raise
            finally:
                self.device.leave(previous)
                self._inputs.release()
                self._outputs.release()

    def _scan(self, inputs: Sequence[Any], out: Sequence[Any] | None, chosen: Any) -> tuple[int, list[int], object]:
        """Take the tensors that native loops can, which calls no runtime and orders nothing.

        Returns the run's stream: the caller's choice, or else that of the inputs' library. Then the streams on which
        the tensors are being made, and all that decides the run, if it is one that may be repeated.
        """
        given, wanted, device = self._inputs, self._outputs, self.device
        exchange = given.scan(inputs)
        producers = [exchange.current_stream(device.dlpack_type, device.index)] if exchange else []
        stream = stream_handle(chosen) if chosen is not None else producers[0] if producers else 0
        is_whole = given.gather(inputs, stream)
        if out is None:
            forms = [(x.shape, x.dtype) for x in inputs if type(x) is np.ndarray] if chosen is None else []
            return stream, producers, (forms, self.costs.version) if 0 < len(forms) == len(inputs) else None
        if (owner := wanted.scan(out)) and owner is not exchange:
            producers.append(owner.current_stream(device.dlpack_type, device.index))
        if not (wanted.gather(out, stream) and is_whole and len(producers) < 2):
            return stream, producers, None
        words = bytes(given.addresses), bytes(given.dims), bytes(wanted.addresses), bytes(wanted.dims)
        return stream, producers, (stream, producers, words, self.costs.version)

    def _join(self, stream: int, producers: Sequence[int]) -> None:
        """Put the run behind the last one, with which it shares the arena, and behind its tensors' producers."""
        self._fence.hold(stream)
        self._queue.words[launcher.STREAM] = self._fence.stream = stream
        self._has_joined = True
        for producer in producers:
            if producer != stream:
                self._queue.check(self._queue.follow(producer))

    def _run(
        self, inputs: Sequence[Any], out: Sequence[Any] | None, stream: int, enqueues: bool, call: object, producer: int
    ) -> list[Any]:
        plan, given, wanted = self.runner.plan, self._inputs, self._outputs
        given.locate(inputs, stream)
        frame = self.runner.frame(bytes(given.dims))
        if out is not None:
            wanted.locate(out, stream)
            if not plan.has_late:
                self._check_buffers(frame)
        to_host = not given.on_device if out is None else wanted.on_host
        if enqueues and to_host:
            raise InputError("a run on a stream only enqueues, so its inputs and outputs must be on the device")
        wait = not enqueues or given.on_host or plan.reads_back or plan.has_late
        staging, sent = self._transfers.stage(given, stream) if given.staged else (None, None)
        lease = None
        addresses: Any = wanted.addresses
        if out is None or wanted.staged or plan.has_late:
            lease = self._transfers.pool.lease(frame.words[plan.symbols_at - 1], stream)
            offsets = frame.words[plan.offsets_at : plan.symbols_at - 1]
            addresses = array("q", map(lease.memory.address.__add__, offsets))
        buffers = bytes(given.addresses) + bytes(addresses)
        frame.bytes[8 * abi.HEADER : 8 * plan.input_dims_at] = buffers
        graph, repeat = self._submitter.submit(frame, buffers, wait and lease is None), None
        if lease is None:
            results = list(out or ())
            if call and graph and not staging:
                repeat = Repeat(call, graph, producer)
        elif out is not None or to_host or plan.has_late:
            results, received = self._deliver(frame, out, to_host, stream, wait)
            if call and graph and staging and sent and received:
                repeat = Repeat(call, graph, producer, sent, received, (staging, lease))
        else:
            results = wanted.arrays(lease, addresses, self._output_dims(frame))  # made while the device works
            if wait:
                self.device.synchronize(stream)
        if wait:
            self._fence.stream, self._has_joined = None, False
            self._raise_fault(inputs)
        else:
            self._queue.check(self._queue.mark())
            self._note_enqueued(inputs)
        self._repeat = repeat
        del lease  # before the inputs' lease, so that the pool hands each the same memory in the next run
        return results

    def _output_dims(self, frame: Frame) -> bytes:
        return bytes(frame.bytes[8 * self.runner.plan.output_dims_at : 8 * self.runner.plan.offsets_at])

    def _check_buffers(self, frame: Frame) -> None:
        """Check the caller's output buffers, and stage any input that one of them overlaps."""
        given, wanted = self._inputs, self._outputs
        if bytes(wanted.dims) != self._output_dims(frame):
            for port, shape, dims in zip(wanted.ports, wanted.shapes, self.runner.output_shapes(frame)):
                signature.check_output_dims(port, shape, dims)
        for at in overlapped_inputs(given, wanted):
            given.staged.setdefault(at, given.addresses[at])

    def _deliver(
        self, frame: Frame, out: Sequence[Any] | None, to_host: bool, stream: int, wait: bool
    ) -> tuple[list[Any], Crossing | None]:
        """Copy the outputs from where the plan left them to where the caller gets them."""
        plan, wanted, dims = self.runner.plan, self._outputs, self._output_dims(frame)
        sizes = wanted.sizes(dims)
        results: list[Any]
        if out is not None:
            self._check_buffers(frame)
            results, targets = list(out), [wanted.staged.get(at, place) for at, place in enumerate(wanted.addresses)]
        elif to_host:
            results = targets = list(map(np.empty, self.runner.output_shapes(frame), wanted.dtypes))
        else:
            lease, addresses = self._transfers.lease(sizes, stream)
            results, targets = wanted.arrays(lease, addresses, dims), list(addresses)
        sources = frame.words[plan.outputs_at : plan.input_dims_at]
        return results, self._transfers.deliver(targets, sources, sizes, stream, wait)

    def _raise_fault(self, inputs: Sequence[Any]) -> None:
        """After a wait for the run that had these inputs."""
        self._enqueued = ()
        if words := self._fault.value:
            self._fault.value = 0
            overflow, fault = divmod(words, 1 << 32)
            if overflow:  # first, as it may be the cause of the fault
                self._watch.alarm(overflow, inputs)
            if fault:
                raise self.runner.fault(fault)

    def _note_enqueued(self, inputs: Sequence[Any]) -> None:
        """A caller may never call `synchronize`, so a run on a stream waits once if an earlier one has overflowed."""
        if self._is_fp16 and not self._watch.has_warned:
            self._enqueued = tuple(inputs)
            if self._fault.value >> 32 and not self._watch.false_alarms:
                self.synchronize()

    def _watched(
        self, inputs: Sequence[Any], measure: Callable[[int, int, int], float] | None
    ) -> tuple[list[Timing], list[Any]]:
        with self._lock:
            self._repeat = None
            self._submitter.stopwatch = watch = Stopwatch(self._queue.library.address("launch"), measure)
            try:
                return watch.timings, self.run(inputs, None, None)
            finally:
                self._submitter.stopwatch = None

    def profile(self, inputs: Sequence[Any]) -> list[Timing]:
        return self._watched(inputs, partial(time_launch, self._queue))[0]

    def notes(self) -> list[str]:
        is_foreseen = any(note.startswith("no graph replay") for note in self.runner.build.notes)
        note = "no graph replay: a loop copies a state, or has too many rounds for one graph"
        return [note] if self._submitter.has_run_directly and not is_foreseen else []

    def run_each_way(self, inputs: Sequence[Array], decoy: Sequence[Array]) -> tuple[set[int], list[list[Array]]]:
        """The buffers of the graph's earlier runs are held, so that it must be patched even if `decoy` is alike."""
        with self._lock:
            self._repeat, self._submitter.on_trial = None, {}
            try:
                for earlier in (inputs, decoy):
                    self.run(earlier, None, None)
                held, self._transfers.pool = self._transfers.pool, Pool(self.device, self._fence)
                timings, plain = self._watched(inputs, None)
                ways = [plain, self._watched(inputs, None)[1]]
                for _ in range(2):
                    self.poison()
                    ways.append(self.run(inputs, None, None))
                del held
            finally:
                self._submitter.on_trial = None
        return {timing.kernel for timing in timings}, ways

    def lend_plan(self) -> LentPlan:
        return self.runner.lent(self, runs=False)

    def storage(self) -> DeviceStorage:
        return self._storage

    @cached_property
    def _storage(self) -> DeviceStorage:
        return DeviceStorage(self.device, self._fence)

    def poison(self) -> None:
        arena = self.runner.arena
        with self._lock, self.device.entered():
            self._repeat = None  # which gives its buffers back to the pool
            self._fence.hold(None)
            blocks = [(block.address, arena.table[2 * number + 1]) for number, block in arena.blocks.items()]
            for address, size in blocks + [(memory.address, memory.size) for memory in self._transfers.pool.spares]:
                ones = np.full(size, 0xFF, np.uint8)
                self.device.copy(address, ones.ctypes.data, size, 0)
                self.device.synchronize(0)

    def synchronize(self) -> None:
        with self._lock, self.device.entered():
            self._fence.hold(None)
            self._fence.stream = None
            self._raise_fault(self._enqueued)
