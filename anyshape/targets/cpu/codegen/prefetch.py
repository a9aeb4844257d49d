"""Fetching into the cache what a piece of lowered code will read and write."""

from __future__ import annotations

from collections.abc import Callable

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.symbolic import Dim
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.lowering import Lowering


def fetch_for(lower: Lowering, write: Callable[[Lowering], object], moving: Dim, *, stores_only: bool = False) -> None:
    """Prefetch the addresses that `write` would use and that change with `moving`.

    It is emitted only on trial. An address that is masked or comes from data is left alone, as it may be invalid.
    """
    trial = Lowering(Emitter(), lower.group)
    trial.given = {x: ir.Value(x.dtype.arithmetic) for x in lower.group.body if isinstance(x.op, ops.Reduce)}
    write(trial)
    private = {x.symbol for x in trial.emit.body if isinstance(x, ir.Define)}
    for access in trial.emit.body:
        if (isinstance(access, ir.Store) or (isinstance(access, ir.Load) and not stores_only)) and access.mask is None:
            used = sym.symbols(access.offset)
            if used & sym.symbols(moving) and not used & private and not any(map(ir.is_lane, used)):
                lower.emit.do("prefetch", lower.emit.address(access.pointer, access.offset))
