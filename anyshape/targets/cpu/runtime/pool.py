"""The process's thread pool and the launcher, which are native code so that no Python runs between two kernels.

Each thread of a phase is handed a run of its tasks, and takes from the others' runs when its own is done. The
caller waits for the tasks and never for the threads, so one that is asleep or has lost its core delays nobody.

A run is one word, `stop << 32 | next`, and a task is claimed by adding 1 to it. A worker reads the job only after a
claim on its own run, and the job cannot change until the worker reports its tasks done.
"""

from __future__ import annotations

import ctypes
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.native import Library, compile_unit, host

MAX_THREADS = 256
_SPIN = 400_000  # nanoseconds without work after which a worker sleeps
_LOOKS = 256  # at a word between two offers of the core to other threads

# The pool's words. Those that different threads write lie two cache lines apart, as lines are fetched in pairs.
_KERNEL, _ARGUMENTS, _PHASE, _THREADS = range(4)
_BUSY, _WORKERS, _DONE, _FIRST_WORKER = 16, 17, 32, 48
# The words of each worker. The caller is worker 0.
_RUN, _ASLEEP, _POOL, _NUMBER, _HANDLE, _MUTEX, _CONDITION, _WORKER_WORDS = 0, 16, 17, 18, 19, 24, 36, 48
# The words of a launcher's context: the pool, where a worker starts, and then the kernels' addresses.
_CONTEXT_POOL, _CONTEXT_WORKER, _CONTEXT_KERNELS = range(3)

_I64 = DType.i64


def _prelude() -> str:
    machine = host()
    relax = "x86.sse2.pause()" if machine.is_x86 else "aarch64.hint(i32 1)" if machine.is_arm else "donothing()"
    bodies = {
        "peek(i64 %at)": "load atomic i64, ptr %p seq_cst, align 8",
        "swap(i64 %at, i64 %x)": "atomicrmw xchg ptr %p, i64 %x seq_cst",
        "advance(i64 %at, i64 %x)": "atomicrmw add ptr %p, i64 %x seq_cst",
    }
    functions = [
        f"define internal i64 @{head} {{\n  %p = inttoptr i64 %at to ptr\n  %old = {body}\n  ret i64 %old\n}}"
        for head, body in bodies.items()
    ]
    return "\n".join([*functions, f"define internal void @relax() {{\n  call void @llvm.{relax}\n  ret void\n}}"])


class _Code(Emitter):
    """An emitter for the pool's functions, in which an address is a symbolic integer."""

    def number(self, x: ir.Value) -> Dim:
        return self.define("n", x, lo=-math.inf)

    def get(self, base: Dim, word: Dim) -> Dim:
        return self.number(self.load(self.locate(base, _I64), word))

    def put(self, base: Dim, word: Dim, x: Dim) -> None:
        self.store(self.locate(base, _I64), word, x)

    def atomic(self, name: str, base: Dim, word: int, *operands: Dim) -> Dim:
        return self.number(self.call(name, _I64, base + 8 * word, *operands))

    def posix(self, name: str, *arguments: Dim) -> ir.Value:
        return self.call(name, DType.i32, *arguments)

    def has_tasks(self, run: Dim) -> ir.Value:
        return self("lt", run % (1 << 32), run // (1 << 32))

    def now(self) -> Dim:
        clock = self.number(self.address(self.allocate("clock", _I64, 2)))
        self.call("clock_gettime", DType.i32, self.value(time.CLOCK_MONOTONIC, DType.i32), clock)
        return self.get(clock, 0) * 10**9 + self.get(clock, 1)

    def spin(self, ready: Callable[[], ir.Value], impatient: Callable[[], None] = lambda: None) -> None:
        """Wait for a condition. Now and then, offer the core to other threads and do what `impatient` says."""
        looks = self.variable(self.value(0))
        with self.forever():
            self.break_if(ready())
            self.do("relax")
            self.assign(looks, count := self.number(self.read(looks)) + 1)
            with self.when(self("eq", count % _LOOKS, 0)):
                self.posix("sched_yield")
                impatient()


def _worker(pool: Dim, number: Dim) -> Dim:
    return pool + 8 * (_FIRST_WORKER + _WORKER_WORDS * number)


def _drain() -> ir.Function:
    """Run the tasks left to a worker, and say how many there were."""
    f, (pool, worker, me) = _Code(), map(Symbol, ("pool", "worker", "me"))
    done, previous = f.variable(f.value(0)), f.variable(f.value(-1))
    with f.forever():
        f.break_if(f("not", f.has_tasks(f.atomic("peek", worker, _RUN))))
        f.break_if(f("not", f.has_tasks(run := f.atomic("advance", worker, _RUN, 1))))
        kernel, arguments, phase = (f.get(pool, word) for word in (_KERNEL, _ARGUMENTS, _PHASE))
        f.do(f.value(kernel), arguments, phase, run % (1 << 32), f.read(previous), me)
        f.assign(previous, run % (1 << 32))
        f.assign(done, f("add", f.read(done), 1))
    f.leave(f.read(done))
    return f.function("drain", [pool, worker, me], ir.Value(_I64))


def _take_part(f: _Code, pool: Dim, me: Dim, *, leads: bool) -> None:
    done = f.variable(f.call("drain", _I64, pool, _worker(pool, me), me))
    with f.when(None if leads else f("lt", 0, f.read(done))):
        with f.loop(threads := f.get(pool, _THREADS), 1) as distance:
            taken = f.call("drain", _I64, pool, _worker(pool, (me + distance) % threads), me)
            f.assign(done, f("add", f.read(done), taken))
        f.atomic("advance", pool, _DONE, f.number(f.read(done)))


def _work() -> ir.Function:
    f, worker = _Code(), Symbol("worker")

    def called() -> ir.Value:
        return f.has_tasks(f.atomic("peek", worker, _RUN))

    def sleep_if_idle() -> None:
        with f.when(f("eq", f.read(deadline), 0)):
            f.assign(deadline, f.now() + _SPIN)
        with f.when(f("lt", f.read(deadline), f.now())):
            f.posix("pthread_mutex_lock", worker + 8 * _MUTEX)
            f.atomic("swap", worker, _ASLEEP, 1)
            with f.forever():
                f.break_if(f("or", called(), f("eq", f.atomic("peek", worker, _ASLEEP), 0)))
                f.posix("pthread_cond_wait", worker + 8 * _CONDITION, worker + 8 * _MUTEX)
            f.atomic("swap", worker, _ASLEEP, 0)
            f.posix("pthread_mutex_unlock", worker + 8 * _MUTEX)
            f.assign(deadline, 0)

    with f.forever():
        deadline = f.variable(f.value(0))
        f.spin(called, sleep_if_idle)
        _take_part(f, f.get(worker, _POOL), f.get(worker, _NUMBER), leads=False)
    return f.function("work", [worker], ir.Value(_I64))


def _spawn(f: _Code, pool: Dim, entry: Dim, wanted: Dim) -> Dim:
    """Start workers until there are `wanted` threads or the system refuses, and say how many may be used."""
    with f.loop(wanted, f.get(pool, _WORKERS) + 1) as number:
        f.put(worker := _worker(pool, number), _POOL, pool)
        f.put(worker, _NUMBER, number)
        f.posix("pthread_mutex_init", worker + 8 * _MUTEX, 0)
        f.posix("pthread_cond_init", worker + 8 * _CONDITION, 0)
        f.break_if(f("not", f("eq", f.posix("pthread_create", worker + 8 * _HANDLE, 0, entry, worker), 0)))
        f.put(pool, _WORKERS, number)
    return sym.minimum(wanted, f.get(pool, _WORKERS) + 1)


def _share_out(f: _Code, pool: Dim, tasks: Dim, threads: Dim) -> None:
    with f.loop(threads) as step:
        worker = _worker(pool, number := threads - 1 - step)
        f.atomic("swap", worker, _RUN, (tasks * (number + 1) // threads) * (1 << 32) + tasks * number // threads)
        with f.when(f("eq", f.atomic("peek", worker, _ASLEEP), 1)):
            f.posix("pthread_mutex_lock", worker + 8 * _MUTEX)
            f.atomic("swap", worker, _ASLEEP, 0)
            f.posix("pthread_mutex_unlock", worker + 8 * _MUTEX)
            f.posix("pthread_cond_signal", worker + 8 * _CONDITION)


def _launch() -> ir.Function:
    """The plan's `launch`. A caller that finds the pool taken by another does its tasks alone."""
    f, (context, number, words, count) = _Code(), map(Symbol, ("context", "number", "words", "count"))
    pool, kernel = f.get(context, _CONTEXT_POOL), f.get(context, _CONTEXT_KERNELS + number)
    phase, tasks, arguments = f.get(words, 0), f.get(words, 1), words + 8 * 3
    wanted = sym.minimum(tasks, f.get(words, 2), MAX_THREADS)
    alone = f.variable(f.value(1))
    with f.when(f("and", f("lt", 1, wanted), f("lt", tasks, 1 << 31))):
        f.assign(alone, f.atomic("swap", pool, _BUSY, 1))
    with f.when(f("eq", f.read(alone), 1)), f.loop(tasks) as task:
        f.do(f.value(kernel), arguments, phase, task, task - 1, 0)
    with f.otherwise():
        threads = _spawn(f, pool, f.get(context, _CONTEXT_WORKER), wanted)
        for word, x in {_KERNEL: kernel, _ARGUMENTS: arguments, _PHASE: phase, _THREADS: threads, _DONE: 0}.items():
            f.put(pool, word, x)
        _share_out(f, pool, tasks, threads)
        _take_part(f, pool, 0, leads=True)
        f.spin(lambda: f("eq", f.atomic("peek", pool, _DONE), tasks))
        f.atomic("swap", pool, _BUSY, 0)
    f.leave(0)
    return f.function("launch", [context, number, words, count], ir.Value(_I64))


def _copy() -> ir.Function:
    """The plan's `copy` and `read`."""
    f, (context, to, source, size) = _Code(), map(Symbol, ("context", "to", "source", "size"))
    f.call("memmove", _I64, to, source, size)
    f.leave(0)
    return f.function("copy", [context, to, source, size], ir.Value(_I64))


class Pool:
    """Workers start when a phase first wants them. They hold no Python object, so they never delay an exit."""

    def __init__(self) -> None:
        library = Library(compile_unit([_drain(), _work(), _launch(), _copy()], prelude=_prelude()).binary)
        self.launch, self.copy, self._worker = map(library.address, ("launch", "copy", "work"))
        library.pin()
        words = np.zeros(_FIRST_WORKER + _WORKER_WORDS * MAX_THREADS + 16, np.int64)
        self._words = words[-words.ctypes.data % 128 // 8 :]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(words))  # workers read it until the process ends
        os.register_at_fork(after_in_child=lambda: self._words.fill(0))  # a child has none of the workers

    def context(self, kernels: Sequence[int]) -> Array:
        """The words that `launch` takes as its context, given the kernels' addresses."""
        return np.array([self._words.ctypes.data, self._worker, *kernels], np.int64)


_starting, _started = threading.Lock(), cache(Pool)


def shared_pool() -> Pool:
    """All models use one pool, so that they do not crowd each other off the cores."""
    with _starting:
        return _started()
