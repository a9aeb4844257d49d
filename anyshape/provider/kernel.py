"""Running a compiled model on onnxruntime's buffers."""

from __future__ import annotations

import ctypes
import functools
import logging
import struct
import sys
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anyshape.api.model import direct_executable
from anyshape.compiler.dtype import Array
from anyshape.errors import Error
from anyshape.provider.sessions import plain_session
from anyshape.provider.subgraph import Subgraph, cause_of
from anyshape.targets.cpu.memory import address_of
from anyshape.targets.plan import abi
from anyshape.targets.plan.runner import LentPlan

_log = logging.getLogger("anyshape")

_FEW_BYTES = 1 << 18  # outputs of fewer are copied sooner than `Model.run` checks buffers for them
_REMEMBERED_CALLS = 8  # whose views are kept, as allocators tend to hand out the same addresses again

_word_at = ctypes.c_int64.from_address
_memory_at: Any = (ctypes.c_char * (sys.maxsize & -8)).from_address  # one type for all sizes, as making one is slow


class _Port(ctypes.Structure):
    """`Port` in plugin.c."""

    _fields_ = tuple((name, ctypes.c_size_t) for name in ("index", "element_size", "rank", "is_late"))


class _Plan(ctypes.Structure):
    """`Plan` in plugin.c."""

    _fields_ = (
        ("input_count", ctypes.c_size_t),
        ("output_count", ctypes.c_size_t),
        ("ports", ctypes.POINTER(_Port)),
        ("measure", ctypes.c_void_p),
        ("run", ctypes.c_void_p),
        ("blank_frame", ctypes.POINTER(ctypes.c_int64)),
        ("frame_words", ctypes.c_size_t),
        ("addresses_at", ctypes.c_size_t),
        ("dims_at", ctypes.c_size_t),
        ("fault", ctypes.c_void_p),
        ("fault_mask", ctypes.c_int64),
        ("is_running", ctypes.c_bool),
    )


class _Call(NamedTuple):
    inputs: list[Array]
    buffers: list[Array]  # for the outputs, if their shapes are known
    in_place: bool  # whether the model is to write into them


class Kernel:
    """What stands behind a fused node, whose inputs and outputs have the given names.

    plugin.c measures each call with the model's plan, so as to get the outputs' buffers before anything runs. On the
    CPU it runs the plan too. Only what is left comes to `run`.
    """

    def __init__(self, subgraph: Subgraph, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._subgraph, model = subgraph, subgraph.model
        self._names = [port.name for port in model.inputs]
        dtypes = [port.dtype for port in (*model.inputs, *model.outputs)]
        indices = [*map(inputs.index, self._names), *(outputs.index(port.name) for port in model.outputs)]
        ports = [_Port(index, dtype.itemsize) for index, dtype in zip(indices, dtypes)]
        self._plan = _Plan(len(model.inputs), len(model.outputs), (_Port * len(ports))(*ports))
        self.address = ctypes.addressof(self._plan)
        self._arrays = functools.lru_cache(_REMEMBERED_CALLS)(functools.partial(_viewed, dtypes, len(model.inputs)))
        self._lock = threading.Lock()
        self._lent: LentPlan | None = None  # which keeps the plan's code and memory alive
        self._failures: list[BaseException] = []  # what Python has raised inside the plan while plugin.c ran it
        self._plain_session: Any = None
        self._has_given_up = False
        self._lend_plan()

    def _lend_plan(self) -> None:
        """Give plugin.c the first plan that is compiled, and that its own guards keep from inputs of another kind."""
        with self._lock:
            if self._lent or not (executable := direct_executable(self._subgraph.model)):
                return
            if lent := executable.lend_plan():
                self._lent, self._failures = lent, lent.failures
                self._describe(lent)

    def _describe(self, lent: LentPlan) -> None:
        ours, plan = self._plan, lent.plan
        ours.run, ours.blank_frame, ours.fault = lent.run, lent.blank, lent.blank[abi.FAULT]
        ours.fault_mask = -1
        ours.frame_words, ours.addresses_at, ours.dims_at = plan.words, abi.HEADER, plan.input_dims_at
        for at, rank in enumerate(plan.input_ranks + plan.output_ranks):
            ours.ports[at].rank = rank
        for at, late in enumerate(plan.late, len(self._names)):
            ours.ports[at].is_late = late
        ours.measure = lent.measure  # last, as a call on another thread may then use the rest

    def run(self, tensors: int) -> list[Array]:
        """Run on the tensors described at an address: the inputs, and then the outputs' buffers if there are any yet.

        It returns the outputs that remain to be copied: all of them or none.
        """
        on_main_thread = self._failures and threading.current_thread() is threading.main_thread()
        if on_main_thread and not isinstance(failure := self._failures.pop(), Error):
            raise failure  # it is from a signal's handler, so a second run would not meet it
        inputs, buffers, in_place = self._arrays(_memory_at(tensors)[8 : 8 + 8 * _word_at(tensors).value])
        if self._has_given_up:
            return self._run_plainly(inputs)
        try:
            outputs = self._subgraph.model.run(inputs, out=buffers if in_place else None)
        except Exception as error:
            return self._second_opinion(inputs, error)
        if not self._lent:
            self._lend_plan()
        if (watch := self._lent and self._lent.watch) and (watch.has_warned or watch.false_alarms):
            self._plan.fault_mask = 0xFFFFFFFF  # so that an infinity no longer costs a second run
        if not buffers:
            return outputs
        for buffer, output in () if in_place else zip(buffers, outputs):
            buffer[...] = output
        return []

    def _second_opinion(self, inputs: Sequence[Array], error: Exception) -> list[Array]:
        """If onnxruntime fails too, the inputs are at fault. If not, we are, and it keeps the subgraph."""
        try:
            outputs = self._run_plainly(inputs)
        except Exception:
            raise error from None
        self._plan.measure, self._has_given_up = None, True
        _log.warning("anyshape leaves a subgraph to onnxruntime from now on: %s", cause_of(error))
        return outputs

    def _run_plainly(self, inputs: Sequence[Array]) -> list[Array]:
        with self._lock:
            self._plain_session = self._plain_session or plain_session(self._subgraph.source, self._subgraph.threads)
        return list(self._plain_session.run(None, dict(zip(self._names, inputs))))


def _viewed(dtypes: Sequence[np.dtype[Any]], input_count: int, description: bytes) -> _Call:
    """Views of the inputs and of any outputs, given each one's address, rank and dims."""
    words, at = memoryview(description).cast("q").tolist(), 0
    arrays: list[Array] = []
    while at < len(words):
        end = at + 2 + words[at + 1]
        arrays.append(np.ndarray(words[at + 2 : end], dtypes[len(arrays)], _memory_at(words[at])))
        at = end
    buffers = arrays[input_count:]
    return _Call(arrays[:input_count], buffers, sum(y.nbytes for y in buffers) >= _FEW_BYTES)


def described(arrays: Sequence[Array]) -> bytes:
    """Each array's address, rank and dims, as words."""
    words = [word for x in arrays for word in (address_of(x), x.ndim, *x.shape)]
    return struct.pack(f"{len(words)}q", *words)
