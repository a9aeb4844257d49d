"""Finding a program's weights again among the constants that the passes made of them, so that each is held once.

No pass reports what it did. Wherever the lowered program reads a constant, the views in front of it give the operand
as the op sees it. A source weight is looked for there by its content: as the whole operand or as some positions along
one axis, with its own axes in any order. Every find is compared bit for bit. A weight that is not found stays as it is.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from anyshape import ops
from anyshape.api.placement import bits, hashes, lattice_of, run_of
from anyshape.api.stored import Steps, StoredProgram, dims_after, lattice, viewed
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Constant, Instruction, Module, Program
from anyshape.compiler.printer import INLINE_ELEMENTS, Printer
from anyshape.ops.views import view_chain

_Chain: TypeAlias = tuple[tuple[Any, ...], ...]  # steps that can be hashed

_SMALLEST_ROUNDED = 4096  # elements: above this, every target stores a matrix in the precision's type
_MOST_ORDERS = 720  # all those of six axes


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
        elif isinstance(ins.op, ops.Fused | ops.Region):
            body = ins.op.modules[0]  # a region's other sequences repeat its reads
            yield from _reads(body, {x: known[y] for x, y in zip(body.parameters, ins.inputs) if y in known})
        else:
            yield from ((known[x], ins, at) for at, x in enumerate(ins.inputs) if x in known)
            for inner in ins.op.modules:
                yield from _reads(inner, {})
    yield from ((known[x], None, 0) for x in module.outputs if x in known)


def _same_bits(a: Array, b: Array) -> bool:
    return (a.ctypes.data, a.strides) == (b.ctypes.data, b.strides) or np.array_equal(bits(a), bits(b))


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

    def orders(self) -> Iterator[tuple[Array, Steps]]:
        """It with its axes in each order, and the steps that lead back."""
        value = np.atleast_1d(self.value.squeeze())
        for order in itertools.islice(itertools.permutations(range(value.ndim)), _MOST_ORDERS):
            turned, back = value.transpose(order), np.argsort(order).tolist()
            yield turned, [("reshape", turned.shape), ("transpose", back), ("reshape", self.value.shape)]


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
    for step in steps:
        kind, new = step[0], dims_after(dims, step)
        keeps_order = list(step[1]) == sorted(step[1]) if kind == "transpose" else kind not in ("cast", "take")
        if kept and kept[-1][0] == kind == "reshape":
            kept[-1] = step
        elif new != dims or not keeps_order:
            kept.append(step)
        dims = new
    return kept


_Candidate: TypeAlias = tuple[_Weight, Array, Steps]  # a weight, in one of its `orders`


class _Search:
    def __init__(self, weights: list[_Weight], half: DType | None) -> None:
        self._pending, self._half = dict.fromkeys(weights), half.numpy if half else None
        self._tables: dict[object, dict[int, list[_Candidate]]] = {}

    def _may_be(self, weight: _Weight, dtype: np.dtype[Any]) -> bool:
        x = weight.value
        is_matrix = x.dtype == np.float32 and x.size > _SMALLEST_ROUNDED and x.squeeze().ndim > 1
        return x.dtype == dtype or (self._half is not None and dtype == self._half and is_matrix and weight.may_round)

    def _table(self, dtype: np.dtype[Any], dims: tuple[int, int, int]) -> dict[int, list[_Candidate]]:
        """The weights that would fit along the middle axis of an operand, by the hash at their first position."""
        if (table := self._tables.get((dtype, dims))) is None:
            table = self._tables[dtype, dims] = defaultdict(list)
            for weight in self._pending:
                length, rest = divmod(weight.value.size, dims[0] * dims[2])
                fits = not rest and length <= dims[1] and self._may_be(weight, dtype)
                for turned, back in weight.orders() if fits else ():
                    (first,) = hashes(turned, (dims[0], length, dims[2]), dtype, 1).tolist()
                    table[first].append((weight, turned, back))
        return table

    def look_in(self, constant: Array, steps: _Chain, reads: int) -> None:
        dims = functools.reduce(dims_after, steps, constant.shape)
        operand = None  # making it may take a copy
        for axis in reversed(range(len(dims))) if math.prod(dims) > INLINE_ELEMENTS else ():
            split = math.prod(dims[:axis]), dims[axis], math.prod(dims[axis + 1 :])
            if dims[axis] == 1 or not (table := self._table(constant.dtype, split)):
                continue
            operand = viewed(constant, steps) if operand is None else operand
            found, free = hashes(operand, split, operand.dtype), np.ones(dims[axis], bool)
            for first in filter(table.__contains__, dict.fromkeys(found.tolist())):
                for weight, turned, back in table[first]:
                    while weight in self._pending and (cut := _cut(operand, axis, turned, found, free)):
                        self._note(weight, constant, [*steps, cut, *back], reads)
            if not free.all():
                return

    def _note(self, weight: _Weight, constant: Array, steps: Steps, reads: int) -> None:
        if constant.dtype == weight.value.dtype:
            weight.exact = (constant, steps)
        else:
            weight.rounded = (constant, [*steps, ("cast", DType.f32.name)])
            weight.rounded_reads += reads
        if weight.found:
            del self._pending[weight]


def _cut(operand: Array, axis: int, turned: Array, found: Array, free: Array) -> Sequence[Any] | None:
    """The step that takes a weight out of the free positions along an axis, which are then free no more."""
    outer, inner = math.prod(operand.shape[:axis]), math.prod(operand.shape[axis + 1 :])
    if (length := turned.size // (outer * inner)) > free.sum():
        return None
    wanted, cut = hashes(turned, (outer, length, inner), operand.dtype), list[Any]()
    if (start := run_of(wanted, found, free)) is not None:
        starts, dims = [0] * operand.ndim, list(operand.shape)
        starts[axis], dims[axis] = start, length
        cut, positions = ["slice", starts, dims], np.arange(start, start + length)
    elif place := lattice_of(wanted, found, free):
        cut, positions = ["take", axis, *place], lattice(*place)
    if not cut or not _same_bits(
        turned.astype(operand.dtype, copy=False), viewed(operand, [cut]).reshape(turned.shape)
    ):
        return None
    free[positions] = False
    return cut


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
            rivals = alike[x.dtype, x.shape, hashes(x, (x.size, 1, 1), x.dtype).item()]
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
        search = _Search([weight for weight in dict.fromkeys(tensors) if weight.value.size > 1], half)
        for (constant, chain), reads in operands.items():
            search.look_in(constant.value, chain, reads)
    held = (weight.found or (weight.value, []) for weight in tensors)
    return StoredProgram(text, [(array, _without_idle(array, steps)) for array, steps in held], constants)
