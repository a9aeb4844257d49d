"""Warning, once, that a model overflows fp16.

Kernels only say that they have met an infinity or a NaN. The interpreter then runs the same inputs, to tell an overflow
from the model's own arithmetic and to find where it began.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from anyshape.compiler import state_ports
from anyshape.errors import Error
from anyshape.ops.overflow import Diagnosis, diagnose
from anyshape.targets import signature
from anyshape.targets.base import Build

_log = logging.getLogger("anyshape")

_ADVICE = (
    "The outputs may be wrong. Compile with calibration=[inputs, ...] (--calibrate), with such inputs among them, "
    "to keep in fp32 what needs it, or with precision='bf16'."
)
_BACK_OFF = 16  # a model whose own arithmetic gives infinities is diagnosed this many times more rarely each time


def _named(nodes: Sequence[str]) -> str:
    listed = ", ".join(f"'{node}'" for node in nodes[:8]) + ", ..." * (len(nodes) > 8)
    return f"node{'s' * (len(nodes) > 1)} {listed}" if nodes else "an op with no name"


class OverflowWatch:
    def __init__(self, build: Build) -> None:
        self._build, self._lock = build, threading.Lock()
        self.has_warned = False
        self.false_alarms = self._to_skip = 0

    def alarm(self, word: int, inputs: Sequence[Any]) -> None:
        """Look into a nonzero overflow word, given the inputs of the latest run."""
        with self._lock:
            if self.has_warned or self._to_skip:
                self._to_skip = max(0, self._to_skip - 1)
                return
            if (found := self._diagnosed(inputs)) and found.overflow:
                where = f"fp16 overflows, first at {_named(found.overflow.nodes)}: {found.overflow}"
            elif found is None or found.is_finite:
                nodes = _named(self._build.launches[word // 4].nodes)
                where = f"fp16 may have overflowed: a run that cannot be repeated had an infinity or a NaN by {nodes}"
            else:
                return
            self.has_warned = True
        _log.warning("%s. %s", where, _ADVICE)

    def _diagnosed(self, inputs: Sequence[Any]) -> Diagnosis | None:
        program = self._build.program
        try:
            arrays = [signature.host_array(x, signature.on_host(x.name, y)) for x, y in zip(program.inputs, inputs)]
            given = takewhile(lambda pair: pair[0].name != state_ports.LENGTH, zip(program.inputs, arrays))
            if any(x.dtype.kind == "f" and np.isnan(x).any() for _, x in given):  # a state's spare room may hold some
                return Diagnosis(None, False)
            found = diagnose(program.main, arrays, signature.bind(program.inputs, [x.shape for x in arrays]))
        except (Error, MemoryError):  # a diagnosis must not fail a run
            return None
        if not (found.overflow or found.is_finite):
            self._to_skip = _BACK_OFF**self.false_alarms - 1
            self.false_alarms += 1
        return found
