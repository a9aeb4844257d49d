"""The interface between a compiled plan and whoever runs it: the frame, the host's functions and the statuses.

A plan has two entry points, each `int64 f(int64 *frame)`. `measure` binds the symbols from the input dims, checks
the guards and writes the output dims. `run` then launches every kernel. Both return 0 or a status.

The host supplies these C functions, which take the frame's CONTEXT word first and return 0 or an error code:

    launch(context, kernel, words, count)   start the kernel of that number, with its geometry and arguments
    read(context, host, device, bytes)      wait for the launches so far, then copy to host memory
    copy(context, to, source, bytes)        copy between buffers, in order with the launches

Two more are Python's, and return 0 or 1:

    grow(frame)   make the block WANTED_BLOCK of the arena at least WANTED_BYTES large
    poll(frame)   run the handlers of pending signals. A loop calls it once a second, so that Ctrl-C stops it
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from anyshape.compiler.ir import Constant, Guard, Instruction, Module
from anyshape.compiler.symbolic import Symbol
from anyshape.ops import Fused, Region
from anyshape.ops.region import groups_of
from anyshape.targets.plan.choices import Arguments, Choice

# The words at the start of every frame.
CONTEXT, LAUNCH, READ, COPY, GROW = range(5)
UNITS = 5  # the value of that symbol
FAULT = 6  # the address of two int32s, in which kernels report faults and possible fp16 overflows
CONSTANTS = 7  # the address of a table of the constants' addresses
BLOCKS = 8  # the address of a table with an (address, capacity) pair for each block of the arena
COSTS = 9  # the address of the cost table
DETAIL = 10  # the error code of the host function that failed
POLL, WANTED_BLOCK, WANTED_BYTES = range(11, 14)
HEADER = 14

# Statuses. FIRST_GUARD + i says that guard i does not hold.
BAD_SHAPES, TOO_LARGE, HOST_FAILED, FIRST_GUARD = range(1, 5)

BAD_INDEX, ZERO_DIVISOR = 1, 2  # a kernel reports a fault by storing `4 * site + kind` in the fault word
NOT_FINITE = 3  # is stored in the overflow word, which follows the fault word, so that it hides no fault
FAULTS = {BAD_INDEX: "an index is out of range", ZERO_DIVISOR: "integer division by zero"}

WORKSPACE_BLOCK = 0
ALIGNMENT = 256  # of blocks and of the slots in them


@dataclass(frozen=True)
class Plan:
    """A compiled plan, with what its runner must know about it.

    After the header, a frame holds the inputs' addresses, the outputs' addresses, the inputs' dims, the outputs'
    dims, their offsets and total size if they are laid end to end, and the symbols' values. An output is `late` if its
    size depends on data: it counts as empty there, and `run` leaves it in the arena and writes its address and dims.
    """

    source: str
    binary: bytes
    input_ranks: tuple[int, ...]
    output_ranks: tuple[int, ...]
    late: tuple[bool, ...]
    symbols: tuple[Symbol, ...]
    guards: tuple[Guard, ...]
    blocks: int
    sites: tuple[tuple[int, Choice, Arguments], ...]  # with the number of each one's first launch
    reads_back: bool

    @cached_property
    def has_late(self) -> bool:
        return any(self.late)

    @cached_property
    def uses(self) -> tuple[tuple[Choice, Arguments], ...]:
        """The distinct ones among its sites."""
        return tuple(dict.fromkeys((choice, arguments) for _, choice, arguments in self.sites))

    @cached_property
    def outputs_at(self) -> int:
        return HEADER + len(self.input_ranks)

    @cached_property
    def input_dims_at(self) -> int:
        return self.outputs_at + len(self.output_ranks)

    @cached_property
    def output_dims_at(self) -> int:
        return self.input_dims_at + sum(self.input_ranks)

    @cached_property
    def offsets_at(self) -> int:
        return self.output_dims_at + sum(self.output_ranks)

    @cached_property
    def choices(self) -> tuple[Choice, ...]:
        return tuple(dict.fromkeys(choice for choice, _ in self.uses))

    @cached_property
    def symbols_at(self) -> int:
        return self.offsets_at + len(self.output_ranks) + 1

    @cached_property
    def words(self) -> int:
        return self.symbols_at + len(self.symbols)


def host_instructions(module: Module) -> Iterator[Instruction]:
    """The instructions that the plan itself carries out: all but those within groups and regions."""
    for ins in module.instructions:
        yield ins
        for inner in () if isinstance(ins.op, Fused | Region) else ins.op.modules:
            yield from host_instructions(inner)


def site_groups(module: Module) -> list[Instruction]:
    """The group of each of a build's `launches`."""
    found: dict[Instruction, list[Instruction]] = {}
    for ins in host_instructions(module):
        if isinstance(ins.op, Fused | Region):
            found[ins] = [ins] if isinstance(ins.op, Fused) else [x for x, _ in groups_of(ins.op.sequences[0])]
    return [x for groups in found.values() for x in groups]


def stored_constants(module: Module) -> list[Constant]:
    """The constants that need a buffer, in the order of the CONSTANTS table."""
    return list(dict.fromkeys(ins.op for ins in host_instructions(module) if isinstance(ins.op, Constant)))
