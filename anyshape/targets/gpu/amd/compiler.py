"""Compiling with hipRTC, which needs no card. It runs in child processes: it may crash, and threads gain nothing."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

from anyshape.errors import TargetError
from anyshape.targets.cache import cached
from anyshape.targets.gpu.amd.libraries import OLDEST, library_path
from anyshape.targets.gpu.cards import Card

_MOST_WORKERS = 16
_KERNELS_IN_A_UNIT = 8  # a unit costs hipRTC more than a small kernel does, and several units keep the cores busy
# A loop over registers must be unrolled however long its body is, or they move to scratch memory.
_OPTIONS = ("-std=c++17", "-O3", "-mllvm", "-pragma-unroll-threshold=262144")
_NO_HEADERS = ("--hiprtc-no-builtin-header", "-nogpuinc")  # the first also withdraws hipRTC's own use of the second


def _stop(process: subprocess.Popen[bytes], messages: IO[bytes], owner: int) -> None:
    if os.getpid() == owner:
        process.kill()
        with contextlib.suppress(BrokenPipeError), messages, process:
            pass


class _Worker:
    """A child process with hipRTC loaded. It ends with this object."""

    def __init__(self) -> None:
        self._messages = tempfile.TemporaryFile()  # noqa: SIM115 - closed by _stop
        command = [sys.executable, "-P", str(Path(__file__).with_name("hiprtc_worker.py"))]
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._messages
            )
        except OSError as error:
            raise TargetError(f"cannot start a process for hipRTC: {error}") from None
        weakref.finalize(self, _stop, self._process, self._messages, os.getpid())
        self.identity: str = self.ask((sys.path, library_path("hiprtc")), "for AMD")

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: object, context: str) -> Any:
        process = self._process
        assert process.stdin and process.stdout
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            succeeded, answer = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            status = process.wait()
            self._messages.seek(0)
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            said = self._messages.read().decode(errors="replace")[:2000]
            raise TargetError(
                f"{context}, hipRTC crashed ({how}); this ROCm may be too old for the card\n{said}"
            ) from None
        if not succeeded and _NO_HEADERS[0] in answer:
            raise TargetError("{}, this ROCm's hipRTC is too old: {}.{} or later is needed".format(context, *OLDEST))
        if not succeeded:
            raise TargetError(f"{context}, {answer[:4000]}")
        return answer


_idle: list[_Worker] = []  # one is kept between builds, since a start takes as long as several small kernels
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def _take_worker() -> _Worker:
    with contextlib.suppress(IndexError):
        while True:
            if (worker := _idle.pop()).is_alive:
                return worker
    return _Worker()


@cache
def _identity() -> str:
    _idle.append(worker := _take_worker())
    return worker.identity


def _compile(card: Card, options: list[str], source: str) -> bytes:
    worker = _take_worker()
    binary: bytes = worker.ask((options, source), f"while compiling for {card.name}")
    _idle.append(worker)
    return binary


def compile_sources(card: Card, sources: Sequence[str]) -> list[bytes]:
    """Adjacent sources are compiled as one unit, and so get the same binary."""
    identity, options = _identity(), [f"--offload-arch={card.name}", *_NO_HEADERS, *_OPTIONS]

    def unit(first: int) -> list[bytes]:
        members = sources[first : first + _KERNELS_IN_A_UNIT]
        text = "\n".join(members)
        return [cached(["hiprtc", identity, *options, text], partial(_compile, card, options, text))] * len(members)

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pool = ThreadPoolExecutor(min(cores, _MOST_WORKERS))
    try:
        return list(chain.from_iterable(pool.map(unit, range(0, len(sources), _KERNELS_IN_A_UNIT))))
    finally:
        pool.shutdown(cancel_futures=True)
        del _idle[1:]
