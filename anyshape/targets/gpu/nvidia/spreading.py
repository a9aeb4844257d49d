"""Keeping the blocks of a small grid apart, on cards where a kernel starts while the one before it runs.

Such a block takes the first room that comes free, so 192 of them may crowd into 50 multiprocessors of 132. The launcher
prevents that by asking for more shared memory than the kernel uses: too much for a unit to take more than its share.
"""

from __future__ import annotations

from dataclasses import dataclass

from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.ir import Value

_LARGEST_SHARE = 4  # blocks for each unit, beyond which a grid evens itself out
_RESERVED_BYTES, _GRANULE_BYTES = 1024, 128  # of shared memory: what the driver adds for each block, and its unit


@dataclass(frozen=True)
class Spreading:
    units: int
    unit_bytes: int  # the shared memory of one unit

    @property
    def most_bytes(self) -> int:
        """That it asks for."""
        return self.unit_bytes // 2 - _RESERVED_BYTES + _GRANULE_BYTES

    def shared_bytes(self, emit: Emitter, blocks: Value, cluster: Value, used: Value) -> Value:
        """A kernel that uses none is left alone, since it wants that memory as its L1 cache."""
        units = emit("where", emit("lt", 2, cluster), self.units * 7 // 8, self.units)  # large clusters leave gaps
        share = emit("div", emit("add", blocks, emit("sub", units, 1)), units)
        crowding = emit("div", self.unit_bytes, emit("add", share, 1))
        wanted = emit("max", used, emit("add", crowding, _GRANULE_BYTES - _RESERVED_BYTES))
        is_small = emit("and", emit("lt", 0, share), emit("le", share, _LARGEST_SHARE))
        return emit("where", emit("and", is_small, emit("lt", 0, used)), wanted, used)
