"""Generating and compiling a model's kernels on all cores.

Half of that work is Python, and llvmlite holds one lock around the rest, so the workers are processes. This process
takes groups from the same queue and never waits for one to start. It also does again whatever a worker fails at, so
an error is raised here, with its own traceback.
"""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from anyshape.targets.base import Kernel
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.native import Machine
from anyshape.targets.cpu.kernels.variants import variants
from anyshape.targets.cpu.runtime.cores import usable_cores

log = logging.getLogger("anyshape")

GROUPS_PER_WORKER = 6  # starting one costs about as much as two groups do
_PROGRAM = "import pickle, sys; sys.path = pickle.load(sys.stdin.buffer); from " + __name__ + " import serve; serve()"


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def serve() -> None:
    """A worker's life. It ends when the parent closes its input, or dies."""
    with os.fdopen(os.dup(1), "wb") as answers, contextlib.suppress(EOFError):
        os.dup2(2, 1)  # so that nothing else can write into the answers
        _send(answers, "ready")
        while True:
            _send(answers, variants(*pickle.load(sys.stdin.buffer)))


class _Job:
    def __init__(self, groups: dict[str, Group], machine: Machine) -> None:
        self.groups, self.machine = groups, machine
        # Products and attention take longest, so they go first and no core is left with one at the end.
        self.waiting = deque(sorted(groups, key=lambda name: groups[name].kind in ("pointwise", "reduce")))
        self.done: dict[str, Sequence[Kernel]] = {}

    def take(self) -> str | None:
        with contextlib.suppress(IndexError):
            return self.waiting.popleft()
        return None

    def do_here(self, name: str) -> Sequence[Kernel]:
        if name not in self.done:
            self.done[name] = variants(name, self.groups[name], self.machine)
        return self.done[name]


class _Worker:
    """A child process, and the thread that feeds it."""

    def __init__(self, job: _Job) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        )
        self._has_started = False
        self._thread = threading.Thread(target=self._feed, args=(job,), daemon=True)
        self._thread.start()

    def _feed(self, job: _Job) -> None:
        requests, answers = self._process.stdin, self._process.stdout
        assert requests and answers
        try:
            _send(requests, sys.path)
            self._has_started = pickle.load(answers) == "ready"
            while name := job.take():
                _send(requests, (name, job.groups[name], job.machine))
                job.done[name] = pickle.load(answers)
        except Exception as error:  # pickle and pipes have many kinds
            log.debug("a compile worker has stopped: %r", error)

    def finish(self) -> None:
        if self._has_started:
            self._thread.join()

    def stop(self) -> None:
        self._process.kill()
        self._thread.join()
        with contextlib.suppress(BrokenPipeError), self._process:
            pass


def _worth_starting(groups: int) -> int:
    if not Path(sys.executable or "").name.startswith("python"):  # it is an application that has Python built in
        return 0
    return min(usable_cores(), groups // GROUPS_PER_WORKER) - 1


def generate(groups: dict[str, Group], machine: Machine) -> dict[str, Sequence[Kernel]]:
    job, workers = _Job(groups, machine), []
    try:
        with contextlib.suppress(OSError, RuntimeError):  # the system grants no more processes, or threads
            for _ in range(_worth_starting(len(groups))):
                workers.append(_Worker(job))
        while name := job.take():
            job.do_here(name)
        for worker in workers:
            worker.finish()
    finally:
        for worker in workers:
            worker.stop()
    return {name: job.do_here(name) for name in groups}
