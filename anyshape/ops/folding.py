"""Evaluating ops at compile time, on constants and on tensors of symbolic integers."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Constant, Instruction
from anyshape.compiler.symbolic import Dim, Expr
from anyshape.errors import InputError
from anyshape.ops.dequantize import Dequantize, is_compressed_weight
from anyshape.ops.indexing import Concat, Gather, Pad
from anyshape.ops.interpreter import Nested
from anyshape.ops.pointwise import Cast, Pointwise
from anyshape.ops.reduction import Reduce
from anyshape.ops.sizes import Sizes
from anyshape.ops.views import Broadcast, View, Window, is_alias, view_chain
from anyshape.ops.widths import fits, overflow_guards

SMALL = 64  # the most elements that a tensor of symbolic integers has
_MOST_TERMS = 256  # in one of them: each choice or product can double the count, where a kernel's code only adds
_GROWTH = 1 << 20  # the most elements that folding may make beyond those that it was given
_SMALLEST_WEIGHT = 4096  # elements; widening fewer is not worth a note


def _is_symbolic(ins: Instruction) -> bool:
    """A slice's start need not show in its shape: not along an axis that repeats one element."""
    return bool(ins.shape.symbols or ins.op.expressions)


def constant_value(ins: Instruction) -> Array | None:
    """The value of a constant, or of static views on one."""
    base, views = view_chain(ins)
    if not isinstance(base.op, Constant) or any(_is_symbolic(view) or isinstance(view.op, Window) for view in views):
        return None
    value = base.op.value
    for view in views:
        if view.inputs[0].shape.reshaped(view.dims) is None and sym.upper(view.shape.elements) > value.size + _GROWTH:
            return None if not isinstance(view.op, Broadcast) or view is not views[-1] else view.op.evaluate(value)
        value = np.asarray(view.op.evaluate(value))
    return value


def constant_operands(ins: Instruction) -> tuple[Array, ...]:
    """Their values, or nothing unless all are known."""
    values = tuple(value for x in ins.inputs if (value := constant_value(x)) is not None)
    return values if len(values) == len(ins.inputs) else ()


def decompressed(x: Instruction, build: Builder) -> Instruction:
    """`x` as views of a plain constant, if it is views of a compressed weight."""
    base, views = view_chain(x)
    if not (isinstance(base.op, Dequantize) and (values := constant_operands(base))):
        return x
    with np.errstate(all="ignore"):
        x = build.constant(base.op.evaluate(*values))
    for view in views:
        x = build.copy(view, [x])
    return x


def uniform_value(ins: Instruction) -> int | float | None:
    """The number that every element is, for views on a constant of one element."""
    base = view_chain(ins)[0].op
    if isinstance(base, Constant) and base.value.size == 1:
        number: int | float = base.value.astype(ins.dtype.arithmetic.numpy).item()
        return number
    return None


def symbolic_value(ins: Instruction) -> Array | None:
    """The elements of a small tensor of whole numbers, as an array of `Dim` objects, where they are known."""
    if not all(isinstance(dim, int) for dim in ins.dims) or sym.upper(ins.shape.elements) > SMALL:
        return None
    match ins:
        case Instruction(Sizes(values, dims)):
            return np.array(values, object).reshape(dims)
        case Instruction(Cast(to), [Instruction(Sizes(values)) as sizes]) if all(fits(x, to) for x in values):
            return symbolic_value(sizes)
        case Instruction(Broadcast() as op, [x]) if (inner := symbolic_value(x)) is not None:
            return op.evaluate(inner)
    value = constant_value(ins)
    if value is None or (
        ins.dtype.is_float and not all(float(x).is_integer() and abs(x) < 1 << 24 for x in value.flat)
    ):
        return None
    return np.array([int(x) for x in value.flat], object).reshape(value.shape)


def build_symbolic(build: Builder, values: Array, dtype: DType = DType.i64) -> Instruction:
    """A tensor with the given `Dim` elements."""
    if not any(isinstance(x, Expr) for x in values.flat):
        wrapped = [(int(x) + (1 << 63)) % (1 << 64) - (1 << 63) for x in values.flat]
        return build.constant(np.array(wrapped, np.int64).reshape(values.shape).astype(dtype.numpy))
    sizes = build(Sizes(tuple(values.flat), values.shape))
    return sizes if dtype == DType.i64 else build(Cast(dtype), sizes)


def _truncating_quotient(a: Dim, b: Dim) -> Dim | None:
    if sym.lower(a) >= 0 and sym.lower(b) > 0:
        return sym.floordiv(a, b)
    if isinstance(b, int) and b != 0:
        return (sym.floordiv(sym.maximum(a, 0), abs(b)) - sym.floordiv(sym.maximum(-a, 0), abs(b))) * (b // abs(b))
    return sym.exact_quotient(a, b) if sym.lower(b) >= 0 else None


def _remainder(a: Dim, b: Dim) -> Dim | None:
    quotient = _truncating_quotient(a, b)
    return None if quotient is None else sym.mod(a, b) if min(sym.lower(a), sym.lower(b)) >= 0 else a - b * quotient


_WHOLE: dict[str, Callable[..., Dim | None]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "neg": lambda a: -a,
    "abs": lambda a: sym.maximum(a, -a),
    "min": sym.minimum,
    "max": sym.maximum,
    "relu": lambda a: sym.maximum(a, 0),
    "eq": lambda a, b: sym.is_zero(a - b),
    "lt": lambda a, b: sym.is_nonnegative(b - a - 1),
    "le": lambda a, b: sym.is_nonnegative(b - a),
    "where": sym.choose,
}
_BY_TYPE: dict[str, dict[str, Callable[..., Dim | None]]] = {
    "bool": _WHOLE | {"and": sym.minimum, "or": sym.maximum, "not": lambda a: 1 - a},
    "integer": _WHOLE | {"div": _truncating_quotient, "rem": _remainder},
    "float": _WHOLE | dict.fromkeys(("floor", "ceil", "round"), lambda a: a),
}
_HOLDS_SIZES = (DType.bool, DType.i32, DType.i64, DType.f32, DType.f64)


def _fold_symbolic(ins: Instruction, operands: list[Array]) -> Array | None:
    op, dtype = ins.op, ins.inputs[-1].dtype
    match op:
        case View() | Concat() | Pad():
            return np.asarray(op.evaluate(*operands), object)
        case Gather() if not any(isinstance(i, Expr) for index in operands[1:] for i in index.flat):
            return op.evaluate(operands[0], *(index.astype(np.int64) for index in operands[1:]))
        case Cast(to) if not isinstance(ins.inputs[0].op, Sizes):
            function = (lambda a: 1 - sym.is_zero(a)) if to == DType.bool else (lambda a: a)
        case Cast(DType.bool) if not all(fits(x, DType.bool) for x in operands[0].flat):
            function = lambda a: 1 - sym.is_zero(a)  # noqa: E731
        case Pointwise(name):
            table = _BY_TYPE["float" if dtype.is_float else "integer" if dtype.is_integer else "bool"]
            if name not in table:
                return None
            function = table[name]
        case Reduce(combiner, axes) if operands[0].size:
            combine = np.frompyfunc(_WHOLE[combiner], 2, 1)
            result = operands[0]
            for axis in axes:
                result = combine.reduce(result, axis, keepdims=True)
            return result
        case _:
            return None
    results = [function(*elements) for elements in zip(*(x.flat for x in operands))]
    return None if any(x is None for x in results) else np.array(results, object).reshape(operands[0].shape)


def _ratio(ins: Instruction) -> tuple[Array, int] | None:
    """The numerators and the denominator of floats that are sizes, scaled once, plus or minus whole numbers."""
    match ins:
        case Instruction(Pointwise("mul" | "div" as name), [a, b]):
            a, b = (b, a) if name == "mul" and uniform_value(a) is not None else (a, b)
            factor, sizes = uniform_value(b), symbolic_value(a)
            if sizes is None or factor is None or not 0 < factor < 1 << 24:
                return None
            up, down = float(factor).as_integer_ratio()
            if down > 256:  # a factor such as 0.7 is not what it seems, and the product is rounded
                return None
            up, down = (up, down) if name == "mul" else (down, up)
            return np.asarray(sizes * up, object), down
        case Instruction(Pointwise("add" | "sub" as name), [a, b]):
            for scaled, whole, order in ((a, b, 1), (b, a, -1)):
                if (addends := symbolic_value(whole)) is not None and (found := _ratio(scaled)):
                    terms = (found[0], addends * found[1])[::order]
                    return np.asarray(_WHOLE[name](*terms), object), found[1]
    return None


def _rounded_ratio(ins: Instruction) -> Array | None:
    """`floor(size / k + 1)` and its kin, which exporters compute in floats. Floats are exact here below 2²³."""
    divide: Callable[[Dim, Dim], Dim | None]
    match ins:
        case Instruction(Pointwise("floor" | "ceil" as rounding), [x]):
            divide = sym.floordiv if rounding == "floor" else sym.ceildiv
        case Instruction(Cast(DType.i32 | DType.i64), [x]) if x.dtype.is_float:
            divide = _truncating_quotient
        case _:
            return None
    if x.dtype not in _HOLDS_SIZES or not (found := _ratio(x)):
        return None
    if not all(fits(size, x.dtype) for size in found[0].flat):  # the floats would round
        return None
    return np.array([divide(size, found[1]) for size in found[0].flat], object).reshape(found[0].shape)


def _if_it_fits(build: Builder, values: Array, dtype: DType) -> Instruction | None:
    """A bool is 0 or 1 by construction, though its bounds may not show it."""
    if any(len(sym.terms(x)) > _MOST_TERMS or not (dtype == DType.bool or fits(x, dtype)) for x in values.flat):
        return None
    return build_symbolic(build, values, dtype)


def _widening(ins: Instruction, bases: list[Instruction]) -> list[str]:
    """The notes of a constant that is folded from `bases`."""
    inherited, stored = [note for x in bases for note in x.notes], bases[0].dtype
    if inherited or not isinstance(ins.op, Cast):
        return inherited if ins.dtype.size > 1 else []
    is_weight = stored != DType.bool and stored.size <= 2 and sym.upper(bases[0].shape.elements) > _SMALLEST_WEIGHT
    note = f"weights widened: the model has them as {stored}, and their cast is folded at compile time"
    return [note] if is_weight and ins.dtype.size > stored.size else []


def fold(ins: Instruction, build: Builder) -> Instruction | None:
    """What `ins` comes to, where its operands are known. A broadcast stays a view, so constants stay small."""
    op = ins.op
    if not ins.inputs or isinstance(op, Broadcast | Window | Nested | Dequantize) or op.binds or len(ins.shapes) > 1:
        return None
    if _is_symbolic(ins):
        return None
    if (rounded := _rounded_ratio(ins)) is not None:
        return _if_it_fits(build, rounded, ins.dtype)
    match ins:
        case Instruction(Cast(to), [Instruction(Sizes(sizes))]) if all(fits(x, to) for x in sizes):
            build.guards.update({guard: None for x in sizes for guard in overflow_guards(x, to, ins.nodes)})
    bases = [view_chain(x)[0] for x in ins.inputs]
    variable = [x for x in bases if not isinstance(x.op, Constant)]
    if variable and not isinstance(op, View) and all(map(is_compressed_weight, variable)):
        build.note(f"weights widened: '{op.mnemonic}' of them is folded at compile time")
        ins = Instruction(op, tuple(decompressed(x, build) for x in ins.inputs))
        bases = [view_chain(x)[0] for x in ins.inputs]
    if not all(isinstance(x.op, Constant | Sizes | Cast) for x in bases):
        return None
    try:
        if all(isinstance(x.op, Constant) for x in bases):
            given = sum(sym.upper(x.shape.elements) for x in bases)
            if sym.upper(ins.shape.elements) > given + (SMALL if is_alias(ins) else _GROWTH):
                return None
            if max(sym.upper(x.shape.elements) for x in ins.inputs) > 4 * given + _GROWTH:
                return None
            build.note(*_widening(ins, bases))
            with np.errstate(all="ignore"):
                return build.constant(op.evaluate(*known)) if (known := constant_operands(ins)) else None
        if sym.upper(ins.shape.elements) > SMALL or any(x.dtype not in _HOLDS_SIZES for x in (ins, *ins.inputs)):
            return None
        values = [value for x in ins.inputs if (value := symbolic_value(x)) is not None]
        folded = _fold_symbolic(ins, values) if len(values) == len(ins.inputs) else None
    except InputError:  # a bad index or a zero divisor is an error of the run that reaches it
        return None
    return None if folded is None else _if_it_fits(build, folded, ins.dtype)
