"""Make state of pairs of an output and an input, and let a cache be written in place.

Where an output is `concat(input, new)` or a `write_cache` of its input, it becomes an update of that input, which has
room to spare if it grows. Their readers get slices. Any other output replaces its input as a whole. `state_ports`
describes the resulting ports.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from anyshape.compiler import state_ports
from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Guard, Instruction, Module, Program, parameter_name
from anyshape.compiler.shape import Shape
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.ops import Cast, Concat, Slice, Update, WriteCache
from anyshape.ops.unification import Equalities
from anyshape.ops.views import replaced
from anyshape.passes.place_state.naming import Request, paired
from anyshape.passes.place_state.overwriting import Overwriter
from anyshape.passes.place_state.stacking import grow_stacks
from anyshape.passes.simplify import simplify

__all__ = ["paired", "place_state"]

log = logging.getLogger("anyshape")

_LENGTH = Symbol("length'")


@dataclass(frozen=True)
class _Pair:
    input: Instruction
    output: Instruction

    @property
    def axis(self) -> int | None:
        """That along which the output is longer than the input, if the input's size there is a symbol."""
        match self.output:
            case Instruction(Concat(axis) | WriteCache(axis), [first, _, *_]) if first is self.input:
                before = first.dims[axis]
                return axis if isinstance(before, Symbol) and before != self.output.dims[axis] else None
        return None

    def growth(self, axis: int) -> Dim:
        """In terms of `_LENGTH`, so that it compares with that of a tensor whose length has another name."""
        before = self.input.dims[axis]
        assert isinstance(before, Symbol)
        return sym.substitute(self.output.dims[axis] - before, {before: _LENGTH})


def _pairs(program: Program, names: Mapping[str, str]) -> dict[str, _Pair]:
    """By the inputs' names."""
    inputs = {parameter_name(x): x for x in program.main.parameters}
    outputs = dict(zip(program.output_names, program.main.outputs))
    return {name: _Pair(inputs[name], outputs[output]) for output, name in names.items()}


def _in_own_types(program: Program, names: Mapping[str, str]) -> Program:
    """A 16-bit model may have fp32 ports. A pair that is only cast on its way in and out takes the type within."""
    main, inner = program.main, dict[Instruction, Instruction]()
    outputs = dict(zip(program.output_names, main.outputs))
    for output, pair in zip(names, _pairs(program, names).values()):
        match main.sole_user(pair.input), pair.output:
            case Instruction(Cast(dtype)) as narrowed, Instruction(Cast(DType.f32), [y]):
                if dtype.is_half and y.dtype == dtype:
                    inner[pair.input], outputs[output] = narrowed, y
    if not inner:
        return program
    build = Builder()
    operands = [build.parameter(parameter_name(x), inner.get(x, x).shape) for x in main.parameters]
    results = build.inline(replace(main, outputs=tuple(outputs.values())), operands)
    return program.with_main(simplify(build.finish(results), keep_cache_writes=True))


def _callers_symbols(program: Program, pairs: Collection[str]) -> frozenset[Symbol]:
    return sym.symbols(*(dim for port in program.inputs if port.name not in pairs for dim in port.dims))


def _overwriting(program: Program, pairs: Mapping[str, _Pair]) -> set[str]:
    """The pairs whose rows may be written over: nothing else reads them, and the caller's dims say how many."""
    known, main, found = _callers_symbols(program, pairs), program.main, set()
    for name, pair in pairs.items():
        match pair.output:
            case Instruction(WriteCache(axis), [cache, new, _]) if cache is pair.input and main.uses(cache) == 1:
                found.update([name] if sym.symbols(new.dims[axis]) <= known else [])
    return found


def _growing(program: Program, pairs: Mapping[str, _Pair]) -> dict[str, int]:
    """The axes of the pairs to grow in place. They share one length, so all must grow by what the caller's dims say."""
    known, overwriting = _callers_symbols(program, pairs) | {_LENGTH}, _overwriting(program, pairs)
    able = {name: pair for name, pair in pairs.items() if isinstance(pair.output.op, Concat) or name in overwriting}
    axes = {name: axis for name, pair in able.items() if (axis := pair.axis) is not None}
    growths = {name: pairs[name].growth(axis) for name, axis in axes.items()}
    usual = Counter(x for x in growths.values() if sym.symbols(x) <= known).most_common(1)
    return {name: axis for name, axis in axes.items() if usual and growths[name] == usual[0][0]}


def _with_one_length(program: Program, pairs: Mapping[str, _Pair], axes: Mapping[str, int]) -> tuple[Module, Dim]:
    """The main module with one symbol for the lengths of all that grows in place, whatever the model calls them."""
    declared = {port.name: port.dims for port in program.inputs}
    lengths = [x for name, axis in axes.items() for x in (pairs[name].input.dims[axis], declared[name][axis])]
    length, equalities = lengths[0], Equalities()
    equalities.declare([length])
    for other in dict.fromkeys(lengths):
        equalities.learn(other, length)
    main = equalities.apply(program.main, in_guards=True)
    elsewhere = {dim for name, dims in declared.items() for at, dim in enumerate(dims) if at != axes.get(name)}
    ties = [Guard(x, "==", length, "the state's length") for x in dict.fromkeys(lengths) if x in elsewhere - {length}]
    lowest, highest = max(map(sym.lower, lengths)), min(map(sym.upper, lengths))  # which the importer has relied on
    ties += [Guard(int(lowest), "<=", length, "the state's length")] if lowest > sym.lower(length) else []
    ties += [Guard(length, "<=", int(highest), "the state's length")] if highest < sym.upper(length) else []
    return replace(main, guards=(*main.guards, *ties)), length


def place_state(program: Program, request: Request) -> Program:
    names = paired(program, request)
    program = _in_own_types(program.with_main(simplify(program.main, keep_cache_writes=True)), names)
    ends = [(pair.input, pair.output) for pair in _pairs(program, names).values()]
    program = program.with_main(grow_stacks(program.main, ends))
    length: Dim | None = None
    if axes := _growing(program, pairs := _pairs(program, names)):
        main, length = _with_one_length(program, pairs, axes)
        pairs = _pairs(program := program.with_main(main), names)
    fixed = [name for name in _overwriting(program, pairs) if pairs[name].axis is None]
    in_place = {pair.output: name for name, pair in pairs.items() if name in axes or name in fixed}
    _report(names, [name for name, pair in pairs.items() if pair.output is pair.input or name in in_place.values()])
    main, capacity = program.main, Symbol("state_capacity", 1)
    build, new = Builder(main.guards), dict[Instruction, Instruction]()
    declared = {port.name: port.dims for port in program.inputs if port.name not in pairs}
    for x in main.parameters:
        if parameter_name(x) in declared:
            new[x] = build.parameter(parameter_name(x), x.shape)
    declared[state_ports.LENGTH] = (0,) if length is None else (0, length)
    build.parameter(state_ports.LENGTH, Shape.dense(DType.u8, declared[state_ports.LENGTH]))

    def filled(buffer: Instruction, like: Instruction) -> Instruction:
        rank = buffer.shape.rank
        return buffer if buffer.dims == like.dims else build(Slice((0,) * rank, (1,) * rank, like.dims), buffer)

    buffers: dict[str, Instruction] = {}
    for port, x in zip(program.inputs, main.parameters):
        if (axis := axes.get(port.name)) is not None:
            declared[port.name] = replaced(port.dims, axis, capacity)
            buffers[port.name] = build.parameter(port.name, Shape.dense(x.dtype, replaced(x.dims, axis, capacity)))
            new[x] = filled(buffers[port.name], x)
            build.guards[Guard(pairs[port.name].output.dims[axis], "<=", capacity, state_ports.ROOM)] = None
        elif port.name in pairs:
            declared[port.name] = port.dims
            buffers[port.name] = new[x] = build.parameter(port.name, x.shape)
    overwriter = Overwriter(build, {x: buffers[name] for x, name in in_place.items() if isinstance(x.op, WriteCache)})
    updates: dict[str, Instruction] = {}
    for ins in main.instructions:
        inputs, build.nodes = [new[x] for x in ins.inputs], ins.nodes
        if not (name := in_place.get(ins, "")):
            new[ins] = build.copy(ins, inputs)
            continue
        if isinstance(ins.op, Concat):
            axis, (past, *parts) = ins.op.axis, inputs
            appended = build(ins.op, *parts) if parts[1:] else parts[0]
            updates[name] = build(Update(axis, past.dims[axis]), buffers[name], appended)
        else:
            updates[name] = overwriter.write(ins, *inputs[1:])
        new[ins] = filled(updates[name], ins)
    outputs = [(name, new[x]) for name, x in zip(program.output_names, main.outputs) if name not in names]
    nexts = {name: new[pair.output] for name, pair in pairs.items() if pair.output is not pair.input}
    outputs += [(state_ports.next_value(name), x) for name, x in (nexts | updates | overwriter.journal).items()]
    input_dims = (*declared.values(), *(x.dims for x in build.parameters[len(declared) :]))
    return Program(build.finish(x for _, x in outputs), input_dims, tuple(name for name, _ in outputs))


def _report(names: Mapping[str, str], kept: Collection[str]) -> None:
    for how, in_place in (("in place", True), ("copied at each step", False)):
        if own := [f"{output} -> {name}" for output, name in names.items() if (name in kept) == in_place]:
            log.info("state %s: %s", how, ", ".join(own))
