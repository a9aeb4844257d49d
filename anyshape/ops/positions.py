"""The elements of i64 tensors that depend on nothing but their index and the sizes, as symbolic integers."""

from __future__ import annotations

from collections.abc import Callable

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Constant, Instruction
from anyshape.compiler.shape import Index, flatten
from anyshape.compiler.symbolic import Dim
from anyshape.ops import Iota, Pointwise, Sizes, View
from anyshape.ops.folding import uniform_value


def symbolic_element(ins: Instruction, index: Index, operand: Callable[[Instruction, Index], Dim | None]) -> Dim | None:
    """`operand` gives the same for an input. It lets the caller remember answers, since values may be shared."""
    if ins.dtype != DType.i64:
        return None
    match ins:
        case Instruction(Iota()):
            return index[0]
        case Instruction(Sizes(values)) if isinstance(position := flatten(index, ins.dims), int):
            return values[min(max(position, 0), len(values) - 1)]
        case Instruction(Constant()) if abs(number := uniform_value(ins) or 0) < 1 << 31:
            return int(number)
        case Instruction(View() as view, [x]):
            return operand(x, view.source_index(index, x.dims))
        case Instruction(Pointwise("add" | "sub" | "mul" as name), [x, y]):
            if (a := operand(x, index)) is not None and (b := operand(y, index)) is not None:
                if name != "mul":
                    return a + b if name == "add" else a - b
                modest = len(sym.terms(a)) * len(sym.terms(b)) <= 8 and len(next(iter(sym.terms(a * b)), ())) <= 3
                return a * b if modest and all(abs(c) < 1 << 31 for c in sym.terms(a * b).values()) else None
    return None
