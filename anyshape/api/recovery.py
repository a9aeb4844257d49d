"""Finding a program's weights again among the constants that the passes made of them, so that each is held once.

No pass reports what it did. Wherever the lowered program reads a constant, the views in front of it give the operand
as the op sees it. A source weight is looked for there by its content: as the whole operand or as a run along one axis,
with its own axes in any order. Every find is compared bit for bit. A weight that is not found is kept as it is.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from anyshape import ops
from anyshape.api.stored import Steps, StoredProgram, viewed
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Constant, Instruction, Module, Program
from anyshape.compiler.printer import INLINE_ELEMENTS, Printer
from anyshape.ops.views import view_chain

_Chain: TypeAlias = tuple[tuple[Any, ...], ...]  # steps that can be hashed

_SMALLEST_ROUNDED = 4096  # elements: above this, every target stores a matrix in the precision's type
_MOST_ORDERS = 720  # all those of six axes
_PROBES = np.arange(32) * (5**0.5 - 1) / 2 % 1  # fractions of an array's length, in step with no axis


@dataclass(frozen=True)
class _Read:
    """An operand that is views on a constant. `steps` are those of the views, as far as they only move elements."""

    constant: Constant
    steps: _Chain = ()
    is_whole: bool = True  # whether the steps are all of the views


def _through(read: _Read, view: Instruction) -> _Read:
    step: tuple[Any, ...] | None = None
    match view.op:
        case ops.Reshape(dims):
            step = ("reshape", dims)
        case ops.Transpose(order):
            step = ("transpose", order)
        case ops.Slice(starts, steps, dims) if set(steps) <= {1}:
            step = ("slice", starts, dims)
    if step and read.is_whole and all(isinstance(x, int) for numbers in step[1:] for x in numbers):
        return _Read(read.constant, (*read.steps, step))
    return _Read(read.constant, read.steps, False)


def _reads(module: Module, outer: Mapping[Instruction, _Read]) -> Iterator[tuple[_Read, Instruction | None, int]]:
    """Each read of a constant, with the reader and which operand it is. An output has no reader."""
    known = dict(outer)
    for ins in module.instructions:
        if isinstance(ins.op, Constant):
            known[ins] = _Read(ins.op)
        elif isinstance(ins.op, ops.View):
            if ins.inputs[0] in known:
                known[ins] = _through(known[ins.inputs[0]], ins)
        elif isinstance(ins.op, ops.Fused):
            body = ins.op.body
            yield from _reads(body, {x: known[y] for x, y in zip(body.parameters, ins.inputs) if y in known})
        else:
            yield from ((known[x], ins, at) for at, x in enumerate(ins.inputs) if x in known)
            for inner in ins.op.modules:
                yield from _reads(inner, {})
    yield from ((known[x], None, 0) for x in module.outputs if x in known)


def _bits(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def _probed(x: Array) -> Array:
    return np.asarray(x.flat[(_PROBES * x.size).astype(np.intp)])


def _same_bits(a: Array, b: Array) -> bool:
    return (a.ctypes.data, a.strides) == (b.ctypes.data, b.strides) or np.array_equal(_bits(a), _bits(b))


@dataclass(eq=False)
class _Weight:
    """The content of one or more tensors of the source."""

    value: Array
    uses: int = 0
    may_round: bool = True
    exact: tuple[Array, Steps] | None = None
    rounded: tuple[Array, Steps] | None = None
    rounded_reads: int = 0

    @property
    def found(self) -> tuple[Array, Steps] | None:
        """Its rounded form will do only if every use in the source has become a read of that form."""
        return self.exact or (self.rounded if self.rounded_reads >= self.uses else None)

    def steps_from(self, part: Array) -> Steps | None:
        """What makes this weight of `part`, which has as many elements, if some order of its axes does."""
        value = self.value.squeeze()
        wanted = _probed(part)
        for order in itertools.islice(itertools.permutations(range(value.ndim)), _MOST_ORDERS):
            turned = value.transpose(order)
            if _same_bits(_probed(turned).astype(part.dtype), wanted) and _same_bits(
                turned.astype(part.dtype, copy=False), part.reshape(turned.shape)
            ):
                back = np.argsort(order).tolist()
                return [("reshape", turned.shape), ("transpose", back), ("reshape", self.value.shape)]
        return None


def _in_memory_order(x: Array) -> tuple[Array, Steps]:
    """An array without its repeats and with its axes as they lie, and the steps that lead back."""
    once = x[tuple(slice(1 if stride == 0 else None) for stride in x.strides)]
    order = sorted(range(x.ndim), key=lambda axis: -abs(once.strides[axis]))
    tensor = once.transpose(order)
    return tensor, [("reshape", tensor.shape), ("transpose", np.argsort(order).tolist()), ("broadcast", x.shape)]


def _is_roundable_use(reader: Instruction | None, at: int) -> bool:
    """Whether a pass can make nothing of this operand but its rounded form: it cannot be folded, or used in fp32."""
    if reader is None or all(isinstance(view_chain(x)[0].op, Constant) for x in reader.inputs):
        return False
    return isinstance(reader.op, ops.Dot | ops.Conv) or (isinstance(reader.op, ops.Gather) and at == 0)


def _without_idle(x: Array, steps: Steps) -> Steps:
    """The steps, less those that do nothing to an array of the dims of `x`."""
    kept: list[Any] = []
    dims = x.shape
    for kind, *arguments in steps:
        if kind == "transpose":
            new, idle = tuple(dims[axis] for axis in arguments[0]), list(arguments[0]) == list(range(len(dims)))
        else:
            new = dims if kind == "cast" else tuple(arguments[-1])
            idle = kind != "cast" and new == dims
        if kept and kept[-1][0] == kind == "reshape":
            kept[-1][1] = new
        elif not idle:
            kept.append([kind, *arguments])
        dims = new
    return kept


class _Search:
    def __init__(self, weights: list[_Weight], half: DType | None) -> None:
        self._by_first: dict[tuple[np.dtype[Any], bytes], list[_Weight]] = defaultdict(list)
        self._pending = set(weights)
        for weight in weights:
            x = weight.value
            is_matrix = x.dtype == np.float32 and x.size > _SMALLEST_ROUNDED and x.squeeze().ndim > 1
            for dtype in [x.dtype, *([half.numpy] if half and weight.may_round and is_matrix else [])]:
                self._by_first[dtype, x.flat[:1].astype(dtype).tobytes()].append(weight)

    def look_in(self, constant: Array, steps: _Chain, reads: int) -> None:
        if not self._pending or constant.size <= INLINE_ELEMENTS or not (operand := viewed(constant, steps)).size:
            return
        for axis in reversed(range(operand.ndim)):
            start = 0
            while start < operand.shape[axis] and (size := self._run(constant, steps, operand, axis, start, reads)):
                start += size
            if start:
                return

    def _run(self, constant: Array, steps: _Chain, operand: Array, axis: int, start: int, reads: int) -> int:
        """The length of the weight that begins at `start` along an axis, or 0. Any order of axes has the same ends."""
        starts = [start * (x == axis) for x in range(operand.ndim)]
        section = operand.size // operand.shape[axis]
        for weight in self._by_first.get((operand.dtype, operand[tuple(starts)].tobytes()), ()):
            size, rest = divmod(weight.value.size, section)
            if weight not in self._pending or rest or start + size > operand.shape[axis]:
                continue
            cut = ("slice", starts, [size if x == axis else dim for x, dim in enumerate(operand.shape)])
            if (back := weight.steps_from(viewed(operand, [cut]))) is None:
                continue
            if operand.dtype == weight.value.dtype:
                weight.exact = (constant, [*steps, cut, *back])
            else:
                weight.rounded = (constant, [*steps, cut, *back, ("cast", DType.f32.name)])
                weight.rounded_reads += reads
            if weight.found:
                self._pending.remove(weight)
            return int(size)
        return 0


def stored_source(source: Program, lowered: Program, half: DType | None) -> StoredProgram:
    """`source`, holding on to no weight that `lowered` has too. `half` is the type to which the passes rounded."""
    printer = Printer(stored=True)
    text = printer.program(source)
    alike: dict[object, list[_Weight]] = defaultdict(list)
    positions: dict[object, int] = {}
    tensors: list[_Weight] = []
    constants: dict[str, tuple[int, Steps]] = {}
    weights: dict[Constant, _Weight] = {}
    for name, value in printer.constants.items():
        x, steps = _in_memory_order(value)
        memory = (x.ctypes.data, x.nbytes, x.dtype) if x.flags.c_contiguous else name
        if memory not in positions:
            rivals = alike[x.dtype, x.shape, _probed(x).tobytes()]
            if (weight := next((other for other in rivals if _same_bits(other.value, x)), None)) is None:
                rivals.append(weight := _Weight(x))
            positions[memory] = len(tensors)
            tensors.append(weight)
        weights[Constant(value)] = weight = tensors[positions[memory]]
        constants[name] = (positions[memory], _without_idle(weight.value, steps))
    for read, reader, at in _reads(source.main, {}):
        if weight := weights.get(read.constant):
            weight.uses += 1
            weight.may_round &= _is_roundable_use(reader, at)
    operands = Counter((read.constant, read.steps) for read, _, _ in _reads(lowered.main, {}))
    with np.errstate(all="ignore"):
        search = _Search(list(dict.fromkeys(tensors)), half)
        for (constant, chain), reads in operands.items():
            search.look_in(constant.value, chain, reads)
    held = (weight.found or (weight.value, []) for weight in tensors)
    return StoredProgram(text, [(array, _without_idle(array, steps)) for array, steps in held], constants)
