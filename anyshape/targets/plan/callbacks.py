"""Python functions that a running plan calls.

An exception cannot cross the plan, and Python runs a pending signal's handler as soon as it runs at all. A function
would get Ctrl-C on entry, before its `try`, and ctypes would drop it and hand the plan an undefined result. So what the
plan calls is a generator, which waits inside its `try`.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Generator

_TYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)


def _serve(function: Callable[[int], object], failures: list[BaseException]) -> Generator[int, int, None]:
    status = 0
    while True:
        try:
            while True:
                function((yield status))
                status = 0
        except GeneratorExit:
            return
        except BaseException as error:
            failures[:], status = [error], 1


class Callback:
    """A C function of one integer. It returns 0, or else 1 and leaves what was raised in `failures`."""

    def __init__(self, function: Callable[[int], object], failures: list[BaseException]) -> None:
        next(server := _serve(function, failures))
        self._pointer = _TYPE(server.send)
        self.address = ctypes.cast(self._pointer, ctypes.c_void_p).value or 0
