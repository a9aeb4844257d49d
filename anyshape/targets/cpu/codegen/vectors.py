"""A machine's vector registers, and loops that walk an axis a vector at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.targets.codegen.emitter import Emitter, Mask
from anyshape.targets.codegen.ir import lane
from anyshape.targets.codegen.native import Machine

CACHE_LINE = 64


@dataclass(frozen=True)
class Registers:
    size: int  # in bytes
    count: int

    @staticmethod
    def of(machine: Machine) -> Registers:
        if "avx512bw" in machine.features:
            return Registers(64, 32)
        return Registers(32 if "avx" in machine.features else 16, 32 if machine.is_arm else 16)

    def lanes(self, dtype: DType = DType.f32) -> int:
        return self.size // dtype.size


def named(emit: Emitter, hint: str, x: Dim, extent: Dim | None = None) -> Dim:
    """A nonnegative expression as one symbol, so that the indices made from it stay simple."""
    return x if isinstance(x, int | Symbol) else emit.define(hint, emit.value(x), extent)


def first_lanes(emit: Emitter, lanes: int, count: Dim) -> Mask:
    """The mask `lane < count`, compared in 32 bits so that it takes one register."""
    if sym.provably_nonnegative(count - lanes):
        return None
    return emit("lt", emit.value(lane(lanes), DType.i32), emit.value(sym.clamp(count, 0, lanes), DType.i32))


def provided(emit: Emitter, index: Dim, extent: Dim) -> Iterator[None]:
    """Yield once, in a block that runs if `index < extent`, or not at all if that can never be."""
    if not sym.provably_nonnegative(index - extent):
        with emit.when(emit.below(index, extent)):
            yield


@contextmanager
def share(emit: Emitter, count: Dim, size: Dim, part: Dim, hint: str = "i") -> Iterator[Dim]:
    """Loop over one of the parts, each of `size`, into which `range(count)` is cut. The part must exist."""
    if 1 in (count, size):
        yield 0 if count == 1 else named(emit, hint, part, count)
        return
    with emit.loop(sym.minimum(count, (part + 1) * size), part * size, hint=hint) as index:
        yield index


@dataclass(frozen=True)
class Sweep:
    """A walk along an axis in `steps` of `unroll` vectors. Only the last step may be short, and only it has masks."""

    extent: Dim
    lanes: int
    unroll: int = 1

    @property
    def steps(self) -> Dim:
        return sym.ceildiv(self.extent, self.lanes * self.unroll)

    def run(
        self, emit: Emitter, visit: Callable[[list[Dim], Mask], None], first: Dim = 0, stop: Dim | None = None
    ) -> None:
        """Visit the steps from `first` up to `stop`, which are all of them by default. `first` must exist."""
        lanes, width = self.lanes, self.lanes * self.unroll
        whole, rest = self.extent // width, self.extent % width
        if sym.upper(whole) > 0:
            with emit.loop(whole if stop is None else sym.minimum(whole, stop), first, hint="step") as step:
                visit([step * width + u * lanes + lane(lanes) for u in range(self.unroll)], None)
        for _ in provided(emit, whole, whole + 1 if stop is None else stop) if rest != 0 else ():
            start, rest = named(emit, "tail", whole) * width, named(emit, "rest", rest)
            with emit.loop(sym.ceildiv(rest, lanes), hint="step") as u:
                mask = None if sym.divides(lanes, self.extent) else first_lanes(emit, lanes, rest - u * lanes)
                visit([start + u * lanes + lane(lanes)], mask)

    def each(self, emit: Emitter, visit: Callable[[Dim, Mask], None], first: Dim = 0, stop: Dim | None = None) -> None:
        """`run`, a vector at a time."""

        def step(indices: list[Dim], mask: Mask) -> None:
            for index in indices:
                visit(index, mask)

        self.run(emit, step, first, stop)
