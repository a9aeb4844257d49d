"""Threads that copy host memory, since one core moves bytes several times more slowly than the bus does.

They are daemons, and no ThreadPoolExecutor, which would refuse a server's work once its main thread had returned.
"""

from __future__ import annotations

import os
import threading
from concurrent.futures import Future, wait
from functools import cache
from queue import SimpleQueue
from typing import TypeAlias

from anyshape.compiler.dtype import Array

_MOST_THREADS = 8

_Jobs: TypeAlias = "SimpleQueue[tuple[Array, Array, Future[None]]]"


def _copy(to: Array, source: Array, done: Future[None]) -> None:
    try:
        to[:] = source  # which releases the GIL
        done.set_result(None)
    except Exception as error:
        done.set_exception(error)


def _serve(jobs: _Jobs) -> None:
    while True:
        _copy(*jobs.get())


@cache
def _jobs(process: int) -> _Jobs:
    """A forked child has none of its parent's threads, so each `process` starts its own."""
    jobs: _Jobs = SimpleQueue()
    for _ in range(min(len(os.sched_getaffinity(0)), _MOST_THREADS)):
        threading.Thread(target=_serve, args=(jobs,), name="anyshape-copier", daemon=True).start()
    return jobs


class Copies:
    """A block of code that starts copies. All of them are over when it ends, however it ends."""

    def __enter__(self) -> Copies:
        self._jobs, self._started = _jobs(os.getpid()), list[Future[None]]()
        return self

    def start(self, to: Array, source: Array) -> Future[None]:
        self._started.append(done := Future[None]())
        self._jobs.put((to, source, done))
        return done

    def __exit__(self, *_: object) -> None:
        for done in wait(self._started).done:
            done.result()
