"""Make state of pairs of an output and an input, and let those that only append do so in place.

Where an output is `concat(input, new)`, the input becomes a buffer with room to spare and the output an update of it.
Their readers get slices. Any other output replaces its input as a whole. `state_ports` describes the resulting ports.
"""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from anyshape.compiler import state_ports
from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Guard, Instruction, Module, Program, parameter_name
from anyshape.compiler.kinds import HIDDEN
from anyshape.compiler.shape import Shape
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.errors import InputError
from anyshape.ops import Cast, Concat, Slice, Update
from anyshape.ops.unification import Equalities
from anyshape.ops.views import replaced
from anyshape.passes.simplify import simplify

Request: TypeAlias = str | tuple[tuple[str, str], ...]  # "auto", or pairs of an output's name and an input's

log = logging.getLogger("anyshape")


def _past_of(output: str, inputs: Sequence[str]) -> str | None:
    """`present.0.key` goes with `past.0.key` or `past_key_values.0.key`, and `present_key_0` with `past_key_0`."""
    rest = output.removeprefix("present")
    _, dot, tail = rest.partition(".")
    alike = [name for name in inputs if dot and re.fullmatch(rf"past[^.]*\.{re.escape(tail)}", name)]
    return f"past{rest}" if f"past{rest}" in inputs else alike[0] if len(alike) == 1 else None


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:12]) + ", ..." * (len(names) > 12)


def paired(program: Program, request: Request) -> dict[str, str]:
    """The name of the input for each output that is state."""
    inputs, outputs = {x.name: x for x in program.inputs if x.name not in HIDDEN}, {x.name: x for x in program.outputs}
    ports = f"The model's inputs are {_listed([*inputs])}, and its outputs {_listed([*outputs])}"
    if isinstance(request, str):
        found = {name: _past_of(name, [*inputs]) for name in outputs if name.startswith("present")}
        if not (pairs := {output: name for output, name in found.items() if name}):
            raise InputError(f"state='auto' found no output present.* with an input past*.*: name the pairs. {ports}")
    else:
        pairs = dict(request)
    uses = Counter(pairs.values())
    for output, name in pairs.items():
        if output not in outputs or name not in inputs:
            missing = f"output '{output}'" if output not in outputs else f"input '{name}'"
            raise InputError(f"state maps outputs to inputs, but the model has no {missing}. {ports}")
        if uses[name] > 1:
            raise InputError(f"state gives input '{name}' more than one output")
        y, x = outputs[output], inputs[name]
        fixed = [(a, b) for a, b in zip(x.dims, y.dims) if isinstance(a, int)]
        if (x.dtype, len(x.dims)) != (y.dtype, len(y.dims)) or any(sym.provably_different(a, b) for a, b in fixed):
            raise InputError(f"state cannot pair output {y} with input {x}, which could not take it in the next step")
    return pairs


@dataclass(frozen=True)
class _Pair:
    input: Instruction
    output: Instruction

    @property
    def axis(self) -> int | None:
        """That along which the output appends to the input, if the input's size there is a symbol."""
        match self.output:
            case Instruction(Concat(axis), [first, *rest]) if first is self.input and rest:
                return axis if isinstance(first.dims[axis], Symbol) else None
        return None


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
    return program.with_main(simplify(build.finish(results)))


def _appending(program: Program, pairs: Mapping[str, _Pair]) -> dict[str, int]:
    """The axes of the pairs to keep in place. They share one length, so all must grow by what the caller's dims say."""
    known = sym.symbols(*(dim for port in program.inputs if port.name not in pairs for dim in port.dims))
    axes = {name: axis for name, pair in pairs.items() if (axis := pair.axis) is not None}
    growths = {name: pairs[name].output.dims[axis] - pairs[name].input.dims[axis] for name, axis in axes.items()}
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
    program = _in_own_types(program.with_main(simplify(program.main)), names)
    length: Dim | None = None
    if axes := _appending(program, pairs := _pairs(program, names)):
        main, length = _with_one_length(program, pairs, axes)
        pairs = _pairs(program := program.with_main(main), names)
    _report(names, pairs, axes)
    main, capacity = program.main, Symbol("state_capacity", 1)
    build, new = Builder(main.guards), dict[Instruction, Instruction]()
    declared = {port.name: port.dims for port in program.inputs if port.name not in pairs}
    for x in main.parameters:
        if parameter_name(x) in declared:
            new[x] = build.parameter(parameter_name(x), x.shape)
    declared[state_ports.LENGTH] = (0,) if length is None else (0, length)
    build.parameter(state_ports.LENGTH, Shape.dense(DType.u8, declared[state_ports.LENGTH]))

    def filled(buffer: Instruction, axis: int, size: Dim) -> Instruction:
        return build(Slice.along(buffer.dims, axis, 0, size), buffer)

    buffers: dict[Instruction, Instruction] = {}  # by the concats that become their updates
    for port, x in zip(program.inputs, main.parameters):
        if (axis := axes.get(port.name)) is not None:
            declared[port.name] = replaced(port.dims, axis, capacity)
            buffer = build.parameter(port.name, Shape.dense(x.dtype, replaced(x.dims, axis, capacity)))
            buffers[pairs[port.name].output], new[x] = buffer, filled(buffer, axis, x.dims[axis])
        elif port.name in pairs:
            declared[port.name], new[x] = port.dims, build.parameter(port.name, x.shape)
    updates: dict[Instruction, Instruction] = {}
    for ins in main.instructions:
        inputs, build.nodes = [new[x] for x in ins.inputs], ins.nodes
        if ins in buffers and isinstance(ins.op, Concat):
            axis, (past, *parts) = ins.op.axis, inputs
            appended = build(ins.op, *parts) if parts[1:] else parts[0]
            updates[ins] = build(Update(axis, past.dims[axis]), buffers[ins], appended)
            new[ins] = filled(updates[ins], axis, ins.dims[axis])
            build.guards[Guard(ins.dims[axis], "<=", capacity, state_ports.ROOM)] = None
        else:
            new[ins] = build.copy(ins, inputs)
    outputs = [(name, new[x]) for name, x in zip(program.output_names, main.outputs) if name not in names]
    for name, pair in pairs.items():
        if pair.output is not pair.input:
            outputs.append((state_ports.next_value(name), (updates if name in axes else new)[pair.output]))
    return Program(build.finish(x for _, x in outputs), tuple(declared.values()), tuple(name for name, _ in outputs))


def _report(names: Mapping[str, str], pairs: Mapping[str, _Pair], axes: Mapping[str, int]) -> None:
    kept = {name for name, pair in pairs.items() if name in axes or pair.output is pair.input}
    for how, in_place in (("in place", True), ("copied at each step", False)):
        if own := [f"{output} -> {name}" for output, name in names.items() if (name in kept) == in_place]:
            log.info("state %s: %s", how, ", ".join(own))
