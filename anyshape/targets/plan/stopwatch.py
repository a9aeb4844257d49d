"""Timing each launch of a plan, by standing in for the host's launch function."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from anyshape.targets.base import Timing
from anyshape.targets.plan import abi
from anyshape.targets.plan.runner import Frame

_LAUNCH = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 4)


class Stopwatch:
    """`launch` is the address of the real function.

    On a device a launch only enqueues, so there `measure(kernel, words, count)` is then asked for its time.
    """

    def __init__(self, launch: int, measure: Callable[[int, int, int], float] | None = None) -> None:
        self._launch, self._measure, self._callback = _LAUNCH(launch), measure, _LAUNCH(self._timed)
        self._address = ctypes.cast(self._callback, ctypes.c_void_p).value or 0
        self.timings: list[Timing] = []
        self._symbols: Sequence[int] = ()
        self._failure: BaseException | None = None

    def _timed(self, context: int, kernel: int, words: int, count: int) -> int:
        """Called from the plan, which an exception cannot cross."""
        try:
            start = time.perf_counter()
            if code := self._launch(context, kernel, words, count):
                return int(code)
            seconds = self._measure(kernel, words, count) if self._measure else time.perf_counter() - start
            site = ctypes.c_int64.from_address(words + 8 * (count - 1)).value  # a group's last argument
            self.timings.append(Timing(site, kernel, seconds, tuple(self._symbols)))
        except BaseException as error:
            self._failure = error
        return 0

    @contextmanager
    def standing_in(self, frame: Frame, plan: abi.Plan) -> Iterator[None]:
        self._symbols = frame.bytes.cast("q")[plan.symbols_at :]
        usual, frame.words[abi.LAUNCH] = frame.words[abi.LAUNCH], self._address
        try:
            yield
        finally:
            frame.words[abi.LAUNCH] = usual
        if self._failure:
            raise self._failure
