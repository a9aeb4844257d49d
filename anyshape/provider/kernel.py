"""Running a compiled model on onnxruntime's buffers."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from anyshape.api.model import Model, executable_of
from anyshape.compiler.dtype import Array
from anyshape.targets.cpu.memory import address_of
from anyshape.targets.cpu.runtime.executable import CpuExecutable
from anyshape.targets.gpu.runtime.executable import GpuExecutable
from anyshape.targets.plan import abi
from anyshape.targets.plan.runner import Runner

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
        ("is_running", ctypes.c_bool),
    )


class Kernel:
    """What stands behind a fused node, whose inputs and outputs have the given names.

    plugin.c measures each call with the model's plan, so as to get the outputs' buffers before anything runs. On the
    CPU it runs the plan too. Only what is left comes to `run`.
    """

    def __init__(self, model: Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._model, self._input_count = model, len(model.inputs)
        self._dtypes = [port.dtype for port in (*model.inputs, *model.outputs)]
        indices = [inputs.index(x.name) for x in model.inputs] + [outputs.index(y.name) for y in model.outputs]
        ports = [_Port(index, dtype.itemsize) for index, dtype in zip(indices, self._dtypes)]
        self._plan = _Plan(len(model.inputs), len(model.outputs), (_Port * len(ports))(*ports))
        self.address = ctypes.addressof(self._plan)
        self._executable = executable_of(model) if type(model) is Model else None
        if isinstance(self._executable, CpuExecutable):
            self._caller = self._executable._take()  # for good, with its arena
            self._lend(self._caller.runner)
            self._plan.run = self._caller.runner.library.address("run")
        elif isinstance(self._executable, GpuExecutable):
            self._lend(self._executable.runner)

    def _lend(self, runner: Runner) -> None:
        ours, plan = self._plan, runner.plan
        ours.measure, ours.blank_frame = runner.library.address("measure"), runner._blank
        ours.frame_words, ours.addresses_at, ours.dims_at = plan.words, abi.HEADER, plan.input_dims_at
        ours.fault = runner._blank[abi.FAULT]
        for at, rank in enumerate(plan.input_ranks + plan.output_ranks):
            ours.ports[at].rank = rank
        for at, late in enumerate(plan.late, self._input_count):
            ours.ports[at].is_late = late

    def run(self, tensors: int) -> list[Array]:
        """Run on the tensors described at an address: the inputs, and then the outputs' buffers if there are any yet.

        If there are none, the outputs are returned.
        """
        words = struct.unpack_from(f"{_word_at(tensors).value}q", _memory_at(tensors), 8)
        arrays: list[Array] = []
        at = 0
        while at < len(words):
            end = at + 2 + words[at + 1]
            arrays.append(np.ndarray(words[at + 2 : end], self._dtypes[len(arrays)], _memory_at(words[at])))
            at = end
        if len(arrays) == self._input_count:
            return self._model.run(arrays)
        self._model.run(arrays[: self._input_count], out=arrays[self._input_count :])
        return []


def described(arrays: Sequence[Array]) -> bytes:
    """Each array's address, rank and dims, as words."""
    words = [word for x in arrays for word in (address_of(x), x.ndim, *x.shape)]
    return struct.pack(f"{len(words)}q", *words)
