"""Keeping a fork from copying a compile that is half done.

A child has only the thread that forked. Whatever another thread held stays held there for ever: a module that it was
importing, LLVM's lock, or the lock that Python 3.11's `cached_property` shares between all objects of a class. So a
fork waits for the compiles and loads of other threads to end, and new ones wait for the fork.
"""

from __future__ import annotations

# These two take locks of their own before a fork, which a compile needs. The hook that is registered last runs first.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

llvm_lock = threading.RLock()  # LLVM's objects are not thread-safe

_changed = threading.Condition()
_busy: list[int] = []  # a thread's id for each block that it is in
_forks: list[int] = []  # the threads that wait to fork


@contextmanager
def no_fork() -> Iterator[None]:
    """Other threads' forks wait until this block ends. Many threads may be in one, and it nests."""
    me = threading.get_ident()
    with _changed:
        _changed.wait_for(lambda: not _forks or me in _busy or me in _forks)
        _busy.append(me)
    try:
        yield
    finally:
        with _changed:
            _busy.remove(me)
            _changed.notify_all()


def _before() -> None:
    _changed.acquire()
    _forks.append(threading.get_ident())
    try:
        _changed.wait_for(lambda: set(_busy) <= set(_forks))
    finally:
        llvm_lock.acquire()


def _after_in_parent() -> None:
    llvm_lock.release()
    _forks.remove(threading.get_ident())
    _changed.notify_all()
    _changed.release()


def _after_in_child() -> None:
    global _changed
    llvm_lock.release()
    _changed, _busy[:], _forks[:] = threading.Condition(), [x for x in _busy if x == threading.get_ident()], []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after_in_parent, after_in_child=_after_in_child)
