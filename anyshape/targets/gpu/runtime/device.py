"""What the GPU target needs from a vendor: a compiler, and a runtime."""

from __future__ import annotations

import gc
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from anyshape.errors import TargetError
from anyshape.targets.base import Kernel
from anyshape.targets.gpu.cards import Card

if TYPE_CHECKING:
    from anyshape.targets.gpu.runtime.launcher import Dialect

Compiler: TypeAlias = Callable[[Card, Sequence[str]], list[bytes]]  # a binary for each source


class OutOfMemoryError(TargetError, MemoryError):
    """A call failed for want of memory."""


@dataclass(frozen=True)
class Captured:
    """A graph that is ready to launch, and its kernel nodes in order."""

    graph: int
    executable: int
    nodes: tuple[int, ...]


@contextmanager
def collection_paused() -> Iterator[None]:
    """A collection could free device memory, which waits for the device, which a capture forbids."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Device(ABC):
    """One device of a vendor's runtime. Handles and addresses are ints, and stream 0 is the default stream.

    A call that fails raises `TargetError`, which is an `OutOfMemoryError` if that is the cause.
    """

    index: int  # among its vendor's devices
    card: str  # the architecture, such as "gfx942"
    units: int  # multiprocessors
    dlpack_type: int  # DLPack's code for this kind of device
    dlpack_default_stream: int  # DLPack's number for stream 0
    context: int  # what `current` gives while this is the current device
    dialect: Dialect
    most_patches: float = math.inf  # of nodes in one graph's life, after which it is captured afresh

    @abstractmethod
    def current(self) -> int:
        """The context that is current in this thread."""

    @abstractmethod
    def make_current(self, context: int) -> None: ...

    def enter(self) -> int:
        """Make the device current, as the calls below need. Return the caller's context, which `leave` restores."""
        if (previous := self.current()) != self.context:
            self.make_current(self.context)
        return previous

    def leave(self, previous: int) -> None:
        if previous != self.context:
            self.make_current(previous)

    @contextmanager
    def entered(self) -> Iterator[None]:
        previous = self.enter()
        try:
            yield
        finally:
            self.leave(previous)

    @abstractmethod
    def function_address(self, name: str) -> int:
        """The address of one of the runtime's C functions, for the native launcher."""

    @abstractmethod
    def explain(self, code: int) -> str: ...

    @abstractmethod
    def load(self, kernels: Sequence[Kernel]) -> tuple[list[int], Callable[[], None]]:
        """The kernels' function handles, and a function that unloads them."""

    @abstractmethod
    def allocate(self, size: int) -> int: ...

    @abstractmethod
    def free(self, address: int) -> None:
        """Free device memory, once the work that is under way has finished."""

    @abstractmethod
    def allocate_pinned(self, size: int) -> int:
        """Page-locked host memory that kernels can reach at the same address."""

    @abstractmethod
    def free_pinned(self, address: int) -> None: ...

    @abstractmethod
    def copy(self, to: int, source: int, size: int, stream: int) -> None:
        """Enqueue a copy between any two of host and device memory."""

    @abstractmethod
    def synchronize(self, stream: int | None) -> None:
        """Wait for a stream, or for the whole device."""

    @abstractmethod
    def create_event(self) -> int: ...

    @abstractmethod
    def destroy_event(self, event: int) -> None: ...

    @abstractmethod
    def record(self, event: int, stream: int) -> None:
        """Have an event stand for the work that is on a stream now."""

    @abstractmethod
    def wait(self, event: int, stream: int | None) -> None:
        """Make a stream's later work wait for an event, or make the host wait."""

    @abstractmethod
    def capture(self, launches: Sequence[Callable[[int], None]]) -> Captured:
        """A graph of the launches, each of which enqueues one kernel on the stream that it is given."""

    @abstractmethod
    def destroy(self, captured: Captured) -> None: ...
