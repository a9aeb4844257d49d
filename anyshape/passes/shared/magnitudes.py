"""Estimating how large a module's values are, from its constants alone, for inputs of about 1.

A magnitude is the base-2 logarithm of a typical element. It is meant to find what lies far from the ordinary, so
factors near 1 count as 1, and an ordinary product forgets a moderate drift. A norm gives 0 by its own arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from anyshape import ops
from anyshape.compiler.dtype import FP8_LARGEST, Array
from anyshape.compiler.ir import Constant, Instruction, Module, Result
from anyshape.ops.control import Control
from anyshape.ops.folding import constant_value
from anyshape.ops.views import concrete, view_chain
from anyshape.passes.shared.outline import unscaled_product

_NEAR_ONE, _MODERATE = 4, 10  # binary orders of magnitude
_SAMPLE = 1 << 14  # elements of a constant that are looked at
_MASK = -9000  # a constant of this or less hides scores, and says nothing of those that count
_SMALLEST_NORMAL, _LARGEST = 2.0**-14, 65504  # of fp16
_ZERO = -math.inf

_SATURATING = ("tanh", "erf", "sin", "atan", "expm1", "log1p")  # these pass a small value, and tame a large one
_KEEPING = ("add", "sub", "neg", "abs", "relu", "where")


def _log(x: float) -> float:
    return math.log2(x) if x else _ZERO


def _notable(magnitude: float) -> float:
    return magnitude if abs(magnitude) > _NEAR_ONE else 0


def _sample(value: Array, axis: int | None) -> Array:
    """Some rows of a constant, as a matrix whose columns lie along `axis`. What is not finite counts as 0."""
    if axis is None:
        rows = value.flat[:: value.size // _SAMPLE | 1][:, None]
    else:
        matrix = np.moveaxis(value, axis, -1)[None]
        count = math.prod(matrix.shape[:-1])
        chosen = np.arange(0, count, count // max(16, _SAMPLE // matrix.shape[-1]) | 1)
        rows = matrix[np.unravel_index(chosen, matrix.shape[:-1])]
    return np.nan_to_num(rows.astype(np.float32), posinf=0, neginf=0)


def _flushed(sample: Array) -> Array:
    """The columns that fp16 would blur, if they are a part of the matrix and not just scattered dead channels.

    Weights that were joined lie side by side, or alternate.
    """
    peaks = np.abs(sample).max(0)
    tiny = (peaks > 0) & (peaks < _SMALLEST_NORMAL)
    edges = np.flatnonzero(np.diff(tiny, prepend=False, append=False))
    is_part = 8 * np.max(edges[1::2] - edges[::2], initial=0) >= tiny.size
    return sample[:, tiny & (is_part or tiny[::2].all() or tiny[1::2].all())]


def _moments(value: Array, axis: int | None) -> tuple[float, float]:
    """The mean and the root mean square of a constant, or of its flushed columns.

    A saved model may hold only the rounded weights, and must come to the same figures, so those are what counts.
    """
    if not value.size:
        return 0, 0
    sample = _sample(value, axis)
    if (tiny := _flushed(sample)).size:
        sample = tiny
    elif np.abs(sample).max() <= _LARGEST:
        sample = sample.astype(np.float16).astype(np.float32)
    return float(sample.mean(dtype=np.float64)), math.sqrt(np.square(sample, dtype=np.float64).mean())


def _of_constant(value: Array) -> float:
    found = _notable(_log(_moments(value, None)[1]))
    return 0 if found > 0 and value.max() <= 0 and value.min() <= _MASK else found


def _of_codes(x: Instruction) -> float:
    """A quantiser fits a tensor to its type's range, so a typical code is about a quarter of the largest."""
    return _log(FP8_LARGEST.get(x.dtype, 128) / 4)


class Magnitudes:
    """Those of a module's values, within its groups, branches and loops too."""

    def __init__(self, module: Module) -> None:
        self._found: dict[Instruction, float] = {}
        self._values: dict[Instruction, Array] = {}  # of the parameters that are given a constant
        self._weights: dict[tuple[Instruction, int], float] = {}  # of a product's constant operands
        self._visit(module, ())

    def __getitem__(self, x: Instruction) -> float:
        """A tensor of zeros is ordinary."""
        return found if math.isfinite(found := self._found[x]) else 0

    def of_operand(self, product: Instruction, at: int) -> float:
        return self._weights.get((product, at), self[product.inputs[at]])

    def _visit(self, module: Module, operands: Sequence[Instruction]) -> list[float]:
        self._found |= dict.fromkeys(module.parameters, 0)
        for x, outer in zip(module.parameters, operands):
            self._found[x] = self._found[outer]
            if (value := self._value(outer)) is not None:
                self._values[x] = value
        results: dict[Instruction, list[float]] = {}
        for ins in module.instructions:
            if isinstance(ins.op, ops.Fused | Control):
                each = [self._visit(inner, ins.inputs) for inner in ins.op.modules]
                results[ins] = [0] * len(ins.shapes) if isinstance(ins.op, ops.Loop) else [max(x) for x in zip(*each)]
                self._found[ins] = results[ins][0]
            elif isinstance(ins.op, Result) and ins.inputs[0] in results:
                self._found[ins] = results[ins.inputs[0]][ins.op.position]
            else:
                self._found[ins] = self._estimate(ins) if ins.dtype.is_float else 0
        return [self._found[x] for x in module.outputs]

    def _value(self, x: Instruction) -> Array | None:
        """The constant that `x` is, less its repeats."""
        base, views = view_chain(x)
        if isinstance(base.op, Constant):
            return next(
                found for y in (*views[::-1], base) if _is_plain(y) and (found := constant_value(y)) is not None
            )
        return self._values.get(base) if all(isinstance(view.op, ops.Broadcast) for view in views) else None

    def _decoded(self, ins: Instruction) -> Array | None:
        """Some rows of a compressed weight."""
        if not isinstance(op := ins.op, ops.Dequantize):
            return None
        rows = slice(None, None, _count(ins.dims[:1]) // max(16, _SAMPLE // (op.columns + 1)) | 1)
        parts = [(self._value(x), concrete(x.dims)) for x in ins.inputs]
        arrays = [np.broadcast_to(value, dims)[rows] for value, dims in parts if value is not None]
        return op.evaluate(*arrays) if len(arrays) == len(parts) else None

    def _estimate(self, ins: Instruction) -> float:
        operands: Mapping[Instruction, float] = {x: self._found[x] for x in ins.inputs if x.dtype.is_float}
        largest = max(operands.values(), default=0)
        match ins:
            case Instruction(Constant(value)):
                return _of_constant(value)
            case Instruction(ops.Dequantize()):
                return 0 if (some := self._decoded(ins)) is None else _of_constant(some)
            case Instruction(ops.Cast(), [x]) if x.dtype.is_integer and (product := unscaled_product(x)):
                return self._estimate(product)
            case Instruction(ops.Dot(), [a, _]):
                return self._product(ins, a.dims[-1:], (-2, -1))
            case Instruction(ops.Conv(), [_, w]):
                return self._product(ins, w.dims[1:], (-1, 0))
            case Instruction(ops.Attention(), [_, _, v, *_]):
                return operands[v]
            case Instruction(ops.Update(), [_, new, *_]):
                return operands[new]
            case Instruction(ops.Reduce("add", axes), [x]):
                return largest + _notable(_log(_count([x.dims[axis] for axis in axes])))
            case Instruction(ops.Pointwise("mul"), [a, b]):
                return operands[a] + operands[b]
            case Instruction(ops.Pointwise("div"), [a, b]):
                return operands[a] - self[b]
            case Instruction(ops.Pointwise("sqrt")):
                return largest / 2
            case Instruction(ops.Pointwise("pow"), [x, y]) if (power := self._value(y)) is not None and power.size == 1:
                return self[x] * float(np.nan_to_num(power.item(), posinf=0, neginf=0))
            case Instruction(ops.Pointwise("min" | "max")):  # a constant is only a limit
                return max((size for x, size in operands.items() if self._value(x) is None), default=largest)
            case Instruction(ops.Pointwise(name)) if name not in _KEEPING:
                return min(largest, 0) if name in _SATURATING else 0
        return largest

    def _product(self, ins: Instruction, summed: Sequence[object], columns: tuple[int, int]) -> float:
        """Terms add up like noise, but for the mean of a weight, whose share adds up in full."""
        count, incoming = _count(summed), 0.0
        gain = math.sqrt(count)
        for at, (x, axis) in enumerate(zip(ins.inputs, columns)):
            decoded = self._decoded(view_chain(x)[0])
            if (value := self._value(x) if decoded is None else decoded) is None or value.ndim < 2:
                incoming += _of_codes(x) if x.dtype.is_byte else self._found[x]
                continue
            mean, rms = _moments(value, axis if decoded is None else 0)
            self._weights[ins, at] = _log(rms) if rms else 0
            gain = math.hypot(math.sqrt(count) * rms, count * mean)
        if notable := _notable(_log(gain)):
            return incoming + notable
        return incoming if abs(incoming) > _MODERATE or ins.inputs[0].dtype.is_byte else 0


def _is_plain(x: Instruction) -> bool:
    return not any(isinstance(view.op, ops.Broadcast) for view in view_chain(x)[1])


def _count(dims: Sequence[object]) -> int:
    """A symbol counts as 1, here and where it divides."""
    return math.prod(dim for dim in dims if isinstance(dim, int))
