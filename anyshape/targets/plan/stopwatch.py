"""Timing each launch of a plan, by standing in for the host's launch function."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from anyshape.targets.base import Timing
from anyshape.targets.plan import abi
from anyshape.targets.plan.runner import Frame

_LAUNCH = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 4)
_BRIEF, _REPEATS = 1e-3, 32


class Stopwatch:
    """`launch` is the address of the real function. `wait` is for a device, on which a launch only enqueues.

    Waiting costs more than a brief kernel does, so there such a kernel is timed over a train of launches. No kernel
    writes what it reads, so repeating one changes nothing.
    """

    def __init__(self, launch: int, wait: Callable[[], None] | None = None) -> None:
        self._launch, self._wait, self._callback = _LAUNCH(launch), wait, _LAUNCH(self._timed)
        self._address = ctypes.cast(self._callback, ctypes.c_void_p).value or 0
        self.timings: list[Timing] = []
        self._failure: BaseException | None = None

    def _timed(self, context: int, kernel: int, words: int, count: int) -> int:
        """Called from the plan, which an exception cannot cross."""
        try:
            for repeats in (1, _REPEATS):
                start = time.perf_counter()
                for _ in range(repeats):
                    if code := self._launch(context, kernel, words, count):
                        return int(code)
                if self._wait:
                    self._wait()
                seconds = (time.perf_counter() - start) / repeats
                if not self._wait or seconds > _BRIEF:
                    break
            site = ctypes.c_int64.from_address(words + 8 * (count - 1)).value  # a group's last argument
            self.timings.append(Timing(site, kernel, seconds))
        except BaseException as error:
            self._failure = error
        return 0

    @contextmanager
    def standing_in(self, frame: Frame) -> Iterator[None]:
        usual, frame.words[abi.LAUNCH] = frame.words[abi.LAUNCH], self._address
        try:
            yield
        finally:
            frame.words[abi.LAUNCH] = usual
        if self._failure:
            raise self._failure
