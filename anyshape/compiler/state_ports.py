"""How a program's ports show its state. `place_state` writes them, and a compiled model reads them.

The inputs are the caller's, then `LENGTH`, the state's tensors, and the journal if there is one. The outputs are the
caller's, and then the others' next values. Where tensors grow in place, their axis is as long as their capacity,
`LENGTH` has the dims `[0, length]`, and the guard `ROOM` says that the length after the step is at most the capacity.

The journal undoes a failed step that has written over a cache's rows. It starts with `SIGN`, whose dims are `[0, 0]` or
`[0, 1]` in turn, for plus and minus. Caches that are written at the same rows share a log, `[batch, count]`. Before a
step writes any of them, it saves the rows of each, and then logs `sign * (row + LOG_BIAS)`. A row that is out of range
counts as -1. So a log that has the step's sign says that the saved rows are that step's.
"""

from __future__ import annotations

from typing import NamedTuple

LENGTH = "state:length"  # it is empty, so the host gives the length by its dims and nothing is read back
ROOM = "the state's capacity"
SIGN = "state:sign"
LOG_BIAS = 2


def next_value(name: str) -> str:
    """The output that an input of the state takes in the next step."""
    return f"state:{name}"


def log(number: int) -> str:
    return f"state:log:{number}"


class Saved(NamedTuple):
    """The port that holds the old rows of a cache."""

    log: int
    axis: int
    cache: str

    @property
    def name(self) -> str:
        return f"state:saved:{self.log}:{self.axis}:{self.cache}"

    @staticmethod
    def parse(name: str) -> Saved | None:
        if not name.startswith("state:saved:"):
            return None
        log, axis, cache = name.split(":", 4)[2:]
        return Saved(int(log), int(axis), cache)
