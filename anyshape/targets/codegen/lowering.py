"""Lowering a fused group's body to kernel IR, one element (or one vector of them) at a time.

Values are pulled: to get an instruction at an index, get its inputs at the indices that it reads. Views thus become
index arithmetic and cost no memory. Only a template's result is pushed forward, through its epilogue to the stores.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import accumulate

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction, Module, Op
from anyshape.compiler.shape import Index, Shape, flatten
from anyshape.compiler.symbolic import Dim
from anyshape.ops.folding import uniform_value
from anyshape.ops.overflow import LIMIT
from anyshape.ops.positions import symbolic_element
from anyshape.ops.views import replaced, source_index, view_chain
from anyshape.targets.codegen.decoding import decode
from anyshape.targets.codegen.emitter import Emitter, Mask
from anyshape.targets.codegen.group import SITE, Group
from anyshape.targets.codegen.ir import Literal, Pointer, Value, is_lane
from anyshape.targets.plan.abi import BAD_INDEX, NOT_FINITE, ZERO_DIVISOR

_LONGEST_START = 3  # terms in the place where a part of a concat starts; a longer sum is computed once and named


def located(group: Group, ins: Instruction, index: Index) -> tuple[int, Dim] | None:
    """The input and the offset in it at which an element lies, if only views stand between."""
    base, views = view_chain(ins)
    if not isinstance(base.op, ops.Parameter):
        return None
    return group.body.parameters.index(base), base.shape.address(source_index(views, index))


class Lowering:
    """Emits the code for a group's values. A 16-bit float comes back as itself or, after arithmetic, as fp32."""

    def __init__(self, emit: Emitter, group: Group) -> None:
        self.emit, self.group = emit, group
        self.given: dict[Instruction, Value] = {}  # reductions, whose values the schedule supplies for its row
        self.live: Mask = None  # false where a hook is called for no element, and must report nothing
        self.across_threads: Callable[[Value], Value] = lambda x: x  # adds up a sum that an epilogue makes in parts
        self._pointers: dict[Instruction, Pointer] = dict(zip(group.body.parameters, group.inputs))
        self._watched: list[Value] | None = None  # the magnitudes that `reporting_once` is yet to look at
        self._faults: dict[int, Value] | None = None  # and whether there has been a fault of each kind

    def value(self, ins: Instruction, index: Index, mask: Mask = None) -> Value:
        """The element at `index`. Where the mask is false, the index may be out of range and the value is junk."""
        if ins in self.given:
            return self.given[ins]
        return self.emit.once((ins, index, mask), lambda: self._pull(ins, index, mask))

    def _pull(self, ins: Instruction, index: Index, mask: Mask) -> Value:
        emit = self.emit
        if (position := self._symbolic(ins, index)) is not None:
            return emit.value(position)
        match ins:
            case Instruction(ops.Parameter()):
                return self._load(self._pointers[ins], ins.shape.address(index), mask)
            case Instruction(ops.Constant()):
                number = uniform_value(ins)
                assert number is not None, "a body holds only constants of one element"
                return emit.value(number, ins.dtype)
            case Instruction(ops.Sizes(values)):
                result = emit.value(0)
                for position, size in enumerate(values):
                    result = emit("where", emit("eq", flatten(index, ins.dims), position), size, result)
                return result
            case Instruction(ops.View() as view, [x]):
                return self.value(x, view.source_index(index, x.dims), mask)
            case Instruction(ops.Elementwise(), inputs):
                return self.compute(ins, [self.value(x, index, mask) for x in inputs], mask)
            case Instruction(ops.Concat(axis), parts):
                return self._concat(ins, axis, parts, index, mask)
            case Instruction(ops.Pad(before, after), [x, fill]):
                source = tuple(i - amount for i, amount in zip(index, before))
                inside = self.within(source, x, before, after)
                value, filler = self.value(x, source, loading := emit.both(mask, inside)), self.value(fill, ())
                zeroed = _is_loaded(x) and loading and value.lanes >= loading.lanes and _is_plain_zero(filler)
                return value if zeroed else emit.masked(inside, value, filler)
            case Instruction(ops.Gather(axis), [data, *indices]):
                source, valid = self.indexed(axis, data, indices, index, mask)
                return self.value(data, source, emit.both(mask, valid))
            case Instruction(ops.Dequantize() as op, [cells, *parameters]):
                (row, column), count = index, 8 * cells.dtype.size // op.type.bits
                scale, zero = (self.value(x, (row, op.block_of(column)), mask) for x in parameters)
                code = decode(emit, op.type, self.value(cells, (row, column // count), mask), column % count, zero)
                return emit.cast(emit("mul", code, emit.cast(scale, DType.f32)), op.dtype)
        raise NotImplementedError(f"{ins} cannot be computed inside a kernel")

    def _load(self, pointer: Pointer, offset: Dim, mask: Mask) -> Value:
        """A load that is uniform whenever its offset is, so that what is computed from it stays uniform too."""
        if mask and mask.lanes > 1 and self.emit.lanes_of(offset) == 1:
            mask = self.emit.combine("max", mask)
        return self.emit.load(pointer, offset, mask)

    def _symbolic(self, ins: Instruction, index: Index) -> Dim | None:
        """An i64 element as a symbolic integer, where it depends on nothing but its index and the sizes."""
        return self.emit.once(("symbolic", ins, index), lambda: symbolic_element(ins, index, self._symbolic))

    def _concat(self, ins: Instruction, axis: int, parts: Sequence[Instruction], index: Index, mask: Mask) -> Value:
        emit, result = self.emit, None
        start: Dim = 0
        for number, part in enumerate(parts, 1):
            if len(sym.terms(start)) > _LONGEST_START:
                start = emit.define("start", emit.value(start))
            i, size = index[axis] - start, part.dims[axis]
            start = start + size
            inside = emit.both(emit.below(-i, 1), emit.below(i, size) if number < len(parts) else None)
            if not isinstance(inside, Literal):
                x = self.value(part, replaced(index, axis, i), emit.both(mask, inside))
                result = x if result is None else emit.masked(inside, x, result)
        return result or emit.value(0, ins.dtype)

    def within(self, index: Index, x: Instruction, before: Sequence[Dim], after: Sequence[Dim]) -> Mask:
        """The mask of an index that may lie in the padding around `x`."""
        below = self.emit.below
        return self.emit.both(
            *(below(-i, 1) for i, amount in zip(index, before) if sym.upper(amount) > 0),
            *(below(i, dim) for i, dim, amount in zip(index, x.dims, after) if sym.upper(amount) > 0),
        )

    def indexed(
        self, axis: int, data: Instruction, indices: Sequence[Instruction], index: Index, mask: Mask
    ) -> tuple[Index, Mask]:
        """The element of `data` that a gather or scatter addresses at `index`, and whether there is one."""
        emit, end = self.emit, axis + indices[0].shape.rank
        found: list[Dim] = []
        exists: Mask = None
        for x, extent in zip(indices, data.dims[axis:]):
            if (known := self._symbolic(x, index[axis:end])) is not None and _in_range(known, x, extent):
                found.append(known)
                continue
            raw = self.value(x, index[axis:end], mask)
            if self._is_clamped(x, index[axis:end], extent):
                self.report(BAD_INDEX, emit("le", extent, 0), mask)
                found.append(emit.define("at", raw, extent))
            else:
                i = emit("where", emit("lt", raw, 0), emit("add", raw, extent), raw)
                valid = emit("and", emit("le", 0, i), emit("lt", i, extent))
                self.report(BAD_INDEX, emit("not", valid), mask)
                found.append(emit.define("at", emit("where", valid, i, 0), extent))
            exists = emit.both(exists, emit.below(0, extent))
        return (*index[:axis], *found, *index[end:]), exists

    def updated(self, update: Instruction, index: Index, mask: Mask) -> tuple[Index, Mask]:
        """The element of its buffer that an update writes for the new one at `index`, and whether there is one."""
        emit, op = self.emit, update.op
        assert isinstance(op, ops.Update)
        row = index[op.axis]
        if rows := update.inputs[2:]:
            raw, extent = self.value(rows[0], index, mask), update.dims[op.axis] - op.start
            valid = emit("and", emit("le", 0, raw), emit("lt", raw, extent))
            self.report(BAD_INDEX, emit("not", valid), mask)
            row, mask = emit.define("at", emit("where", valid, raw, 0), extent), emit.both(mask, valid)
        return replaced(index, op.axis, op.start + row), mask

    def _is_clamped(self, x: Instruction, index: Index, extent: Dim) -> bool:
        """Whether indices are held to an axis already, as those of a resize are."""
        base, views = view_chain(x)
        match base:
            case Instruction(ops.Pointwise("min"), [Instruction(ops.Pointwise("max"), [_, low]), high]):
                index = source_index(views, index)
                return (self._symbolic(low, index), self._symbolic(high, index)) == (0, extent - 1)
        return False

    def report(self, kind: int, bad: Value, mask: Mask) -> None:
        """Set the fault word, or the overflow word, if `bad` holds in a live lane."""
        bad = self.emit.combine("max", self.emit.both(bad, mask, self.live) or bad)
        if self._faults is not None:
            self._faults[kind] = self.emit("or", self._faults[kind], bad) if kind in self._faults else bad
            return
        with self.emit.when(bad):
            self.emit.store(self.group.fault, int(kind == NOT_FINITE), 4 * SITE + kind)

    @contextmanager
    def reporting_once(self) -> Iterator[None]:
        """Report the faults of straight-line code at its end. No load would pass the branch of an earlier report."""
        self._watched, self._faults = [], {}
        yield
        watched, faults, self._watched, self._faults = self._watched, self._faults, None, None
        for kind, bad in faults.items():
            self.report(kind, bad, None)
        if watched:
            self._watch(reduce(lambda a, b: self.emit("max", a, b), watched), None)

    def _watch(self, size: Value, mask: Mask) -> None:
        if self._watched is None:
            self.report(NOT_FINITE, self.emit("not", self.emit("lt", size, LIMIT)), mask)
        else:
            self._watched.append(self.emit.combine("max", self.emit.masked(mask, size, 0)))

    # Arithmetic

    def compute(self, ins: Instruction, operands: Sequence[Value], mask: Mask = None) -> Value:
        """Apply an elementwise instruction to values."""
        emit, op = self.emit, ins.op
        if isinstance(op, ops.Cast):
            if op.watched:
                self._watch(emit("abs", operands[0]), None if _is_loaded(ins) else mask)
            return emit.cast(operands[0], op.dtype)
        if isinstance(op, ops.Bitcast):
            return emit.bitcast(emit.cast(operands[0], ins.inputs[0].dtype), op.dtype)
        assert isinstance(op, ops.Pointwise)
        if ins.dtype.is_integer and op.name in ("div", "rem", "pow", "shl", "shr"):
            return self._partial(op, *operands, mask=mask)
        return emit(op.name, *operands)

    def _partial(self, op: Op, a: Value, b: Value, *rest: Value, mask: Mask) -> Value:
        """Give the integer ops that machines leave undefined in places their meaning everywhere."""
        assert isinstance(op, ops.Pointwise)
        emit, name, bits, signed = self.emit, op.name, 8 * a.dtype.size, a.dtype.is_signed
        if name == "pow":
            return self._integer_power(a, b)
        if isinstance(b, Literal) and (b.number > 0 if name in ("div", "rem") else 0 <= b.number < bits):
            return emit(name, a, b)
        if name in ("shl", "shr"):
            fits = emit("and", emit("le", 0, b), emit("lt", b, bits))
            shifted = emit(name, a, emit("where", fits, b, bits - 1))
            return shifted if name == "shr" and signed else emit("where", fits, shifted, 0)
        self.report(ZERO_DIVISOR, zero := emit("eq", b, 0), mask)
        if not signed:
            return emit(name, a, emit("where", zero, 1, b))
        flips = emit("eq", b, -1)
        result = emit(name, a, emit("where", emit("or", zero, flips), 1, b))
        return emit("where", flips, emit("neg", a), result) if name == "div" else result

    def _integer_power(self, a: Value, b: Value) -> Value:
        emit, lanes = self.emit, max(a.lanes, b.lanes)
        result, square = emit.variable(emit.value(1, a.dtype), lanes), emit.variable(a, lanes)
        with emit.loop(8 * a.dtype.size) as bit:
            odd = emit("eq", emit("and", emit("shr", b, bit), 1), 1)
            factor = emit.read(square)
            emit.assign(result, emit("mul", emit.read(result), emit("where", odd, factor, 1)))
            emit.assign(square, emit("mul", factor, factor))
        vanishes = emit("and", emit("lt", b, 0), emit("not", emit("eq", emit("abs", a), 1)))
        return emit("where", vanishes, 0, emit.read(result))

    def apply(self, function: Module, arguments: Sequence[Value], mask: Mask = None) -> Value:
        """Call a module of elementwise ops on rank-0 tensors, such as attention's score function."""
        values = dict(zip(function.parameters, arguments, strict=True))
        for ins in function.instructions:
            elementwise = isinstance(ins.op, ops.Elementwise)
            values[ins] = (
                self.compute(ins, [values[x] for x in ins.inputs], mask) if elementwise else self.value(ins, ())
            )
        return values[function.outputs[0]]

    # Results

    def push(self, source: Instruction, index: Index, value: Value, mask: Mask = None) -> None:
        """Take the element of `source` at `index` through all that depends on it, and store the outputs reached."""
        for position, place, result in self.pushed({source: value}, index, mask):
            self.store(position, place, result, mask)

    def pushed(self, sources: Mapping[Instruction, Value], index: Index, mask: Mask) -> list[tuple[int, Index, Value]]:
        """The elements that those of the `sources` become, each with the position of its output and its index there.

        An output has one, or past a concat one for each part.
        """
        reached = {source: [(index, value)] for source, value in sources.items()}
        for ins in self.group.body.instructions:
            if not (known := [reached[x] for x in ins.inputs if x in reached]):
                continue
            if isinstance(ins.op, ops.Reshape | ops.Transpose):
                reached[ins] = [(ins.op.result_index(at, ins.inputs[0].dims), value) for at, value in known[0]]
            elif isinstance(ins.op, ops.Fill):
                reached[ins] = known[0]
            elif isinstance(ins.op, ops.Reduce):  # along the last axis, in which the lanes lie
                ((at, x),) = known[0]
                lanes = dict.fromkeys(filter(is_lane, sym.symbols(*at)), 0)
                row = (sym.substitute(i, lanes) for i in at[:-1])
                reached[ins] = [((*row, 0), self.across_threads(self.emit.combine(ins.op.combiner, x)))]
            elif isinstance(ins.op, ops.Concat):
                axis = ins.op.axis
                parts = zip(known, accumulate((x.dims[axis] for x in ins.inputs), initial=0))
                reached[ins] = [(replaced(at, axis, at[axis] + start), x) for own, start in parts for at, x in own]
            else:
                reached[ins] = []
                for number, (at, _) in enumerate(known[0]):
                    operands = [reached[x][number][1] if x in reached else self.value(x, at, mask) for x in ins.inputs]
                    reached[ins].append((at, self.compute(ins, operands, mask)))
        return [(position, *own) for position, x in enumerate(self.group.body.outputs) for own in reached.get(x, ())]

    def store(self, position: int, index: Index, value: Value, mask: Mask = None) -> None:
        self.emit.store(self.group.outputs[position], output_offset(self.group, position, index), value, mask)


def output_offset(group: Group, position: int, index: Index) -> Dim:
    output = group.body.outputs[position]
    shape = output.shape if isinstance(output.op, ops.Fill) else Shape.dense(output.dtype, output.dims)
    return shape.address(index)


def _is_loaded(x: Instruction) -> bool:
    """Whether only views and casts stand between it and a load, which gives zero under a false mask."""
    base = view_chain(x)[0]
    return isinstance(base.op, ops.Parameter) or (isinstance(base.op, ops.Cast) and _is_loaded(base.inputs[0]))


def _is_plain_zero(x: Value) -> bool:
    return isinstance(x, Literal) and x.number == 0 and math.copysign(1, x.number) > 0


def _in_range(position: Dim, index: Instruction, extent: Dim) -> bool:
    base = view_chain(index)[0].op
    if isinstance(base, ops.Iota):  # also where a tail's masked lanes hide the bound from the position itself
        return sym.provably_nonnegative(extent - base.count)
    return sym.provably_within(position, extent)
