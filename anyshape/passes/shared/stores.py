"""What a kernel can store, and how fast."""

from __future__ import annotations

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Instruction
from anyshape.compiler.shape import Index, flatten
from anyshape.compiler.symbolic import Symbol

STORES_THROUGH_VIEWS = ("pointwise", "reduce", "dot", "conv", "attention")  # the kinds of group that can
WIDE = 8  # elements that must lie side by side to be worth a vector


def scattering_views(output: Instruction) -> list[Instruction]:
    """The views through which an output is stored, from the one after which neighbours are no longer side by side."""
    views: list[Instruction] = []
    while isinstance(output.op, ops.Reshape | ops.Transpose):
        views, output = [output, *views], output.inputs[0]
    if not views or not output.dims or sym.upper(output.dims[-1]) <= 1:
        return []
    symbols = tuple(Symbol(f"i{axis}'", extent=dim) for axis, dim in enumerate(output.dims))
    index: Index = symbols
    kept, last = 0, int(min(sym.upper(output.dims[-1]), WIDE)) - 1
    for count, view in enumerate(views, 1):
        assert isinstance(view.op, ops.Reshape | ops.Transpose)
        index = view.op.result_index(index, view.inputs[0].dims)
        distance = sym.substitute(flatten(index, view.dims), dict.fromkeys(symbols, 0) | {symbols[-1]: last})
        kept = count if distance == last else kept
    return views[kept:]
