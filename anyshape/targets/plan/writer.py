"""Writing a program's host plan in kernel IR. abi.py describes how it is called."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Constant, Guard, Instruction, Module
from anyshape.compiler.shape import Shape
from anyshape.compiler.symbolic import Symbol
from anyshape.errors import ModelError
from anyshape.ops import Allocate, Bind, Fused, If, Joined, Loop, Region, Result, View
from anyshape.ops.region import Buffer, Tenant, buffers, updated_operand
from anyshape.targets.base import Build
from anyshape.targets.codegen import ir, native
from anyshape.targets.codegen.ir import Value
from anyshape.targets.plan import abi, control
from anyshape.targets.plan.abi import Plan, stored_constants
from anyshape.targets.plan.choices import Arguments, Choice
from anyshape.targets.plan.choosing import Chooser
from anyshape.targets.plan.function import PlanFunction

_LARGEST_READ = 1 << 61  # a value that is read back is clamped, so that adding a size to it cannot overflow


@dataclass(frozen=True)
class Site:
    """Where a group or a region stands in the program."""

    number: int  # of its first launch, among a build's
    choice: Choice
    arguments: Arguments = ()


def compile_plan(build: Build, sites: Mapping[Instruction, Site]) -> Plan:
    writer = _PlanWriter(build, sites)
    unit = native.compile_unit([writer.measure(), writer.run(), *writer.chooser.functions()], optimize=False)
    return replace(
        writer.plan, source=unit.source, binary=unit.binary, guards=tuple(writer.guards), blocks=writer.blocks
    )


class _PlanWriter:
    def __init__(self, build: Build, sites: Mapping[Instruction, Site]) -> None:
        program = build.program
        self.program, self.sites, main = program, sites, program.main
        self.declared = list(dict.fromkeys(d for dims in program.input_dims for d in dims if isinstance(d, Symbol)))
        used = sym.symbols(*(dim for dims in program.input_dims for dim in dims))
        if unbound := used - set(self.declared):
            raise ModelError(f"no input has the symbol {min(map(str, unbound))} as a whole dim, so nothing sets it")
        late = dict.fromkeys(symbol for ins in main.walk() for symbol in ins.op.binds)
        passed = dict.fromkeys(symbol for site in sites.values() for symbol, _ in site.arguments)
        home = buffers(main)
        self.plan = Plan(
            source="",
            binary=b"",
            input_ranks=tuple(map(len, program.input_dims)),
            output_ranks=tuple(x.shape.rank for x in main.outputs),
            late=tuple(_slot(home[x]) is not None for x in main.outputs),
            symbols=(*self.declared, *late, *passed),
            guards=(),
            blocks=0,
            sites=tuple((site.number, site.choice, site.arguments) for site in sites.values()),
            reads_back=any(isinstance(ins.op, Bind) for ins in abi.host_instructions(main)),
        )
        self.constants = {op: number for number, op in enumerate(stored_constants(main))}
        self.guards: list[Guard] = []
        self.blocks = abi.WORKSPACE_BLOCK + 1
        self.chooser = Chooser(self.plan, build.kernels, self.declared)

    def measure(self) -> ir.Function:
        emit, main = PlanFunction(self.plan), self.program.main
        dims = [dim for dims in self.program.input_dims for dim in dims]
        given = [emit.word(self.plan.input_dims_at + at) for at in range(len(dims))]
        for symbol in self.declared:
            size = given[dims.index(symbol)]
            for low, high in ((symbol.lo, size), (size, symbol.hi)):
                if not isinstance(low, float) and not isinstance(high, float):
                    emit.fail_unless(emit("le", low, high), abi.BAD_SHAPES)
            emit.bind(symbol, size)
        agree = emit.both(*(emit("eq", size, dim) for size, dim in zip(given, dims)))
        if agree:
            emit.fail_unless(agree, abi.BAD_SHAPES)
        self.check(emit, main.guards, set(self.declared))
        early = [x for x, late in zip(main.outputs, self.plan.late) if not late]
        emit.check_sizes((x.dims, x.dtype.size) for x in early)
        self._write_output_dims(emit, late=False)
        end = emit.value(0)
        for at, (x, late) in enumerate(zip(main.outputs, self.plan.late)):
            end = end if late else emit("add", end, _aligned(emit, emit.value(x.shape.bytes)))
            emit.store(emit.frame, self.plan.offsets_at + at + 1, end)
        emit.leave(0)
        return emit.function("measure", [emit.frame], Value(DType.i64))

    def run(self) -> ir.Function:
        emit, main = PlanFunction(self.plan), self.program.main
        emit.recall(self.declared)
        self.chooser.begin(emit)
        home = buffers(main)
        addresses = {home[x]: emit.word(abi.HEADER + at) for at, x in enumerate(main.parameters)}
        for at, (x, late) in enumerate(zip(main.outputs, self.plan.late)):
            if not late:
                addresses[home[x]] = emit.word(self.plan.outputs_at + at)
        known = set(self.declared)
        results = self.module(emit, main, addresses, known, [g for g in main.guards if not g.symbols <= known])
        for at, address in enumerate(results):
            if self.plan.late[at]:
                emit.store(emit.frame, self.plan.outputs_at + at, address)
        self._write_output_dims(emit, late=True)
        emit.leave(0)
        return emit.function("run", [emit.frame], Value(DType.i64))

    def _write_output_dims(self, emit: PlanFunction, *, late: bool) -> None:
        at = self.plan.output_dims_at
        for x, is_late in zip(self.program.main.outputs, self.plan.late):
            for axis, dim in enumerate(x.dims if is_late == late else ()):
                emit.store(emit.frame, at + axis, dim)
            at += x.shape.rank

    def check(self, emit: PlanFunction, guards: Sequence[Guard], known: set[Symbol]) -> list[Guard]:
        """Check the guards whose symbols are known, and return the rest."""
        for guard in guards:
            if guard.symbols <= known:
                emit.fail_unless(emit("le", 0, guard.slack), abi.FIRST_GUARD + len(self.guards))
                self.guards.append(guard)
        return [guard for guard in guards if not guard.symbols <= known]

    def module(
        self,
        emit: PlanFunction,
        module: Module,
        addresses: dict[Buffer, Value],
        known: set[Symbol],
        guards: Sequence[Guard],
    ) -> list[Value]:
        """Run a module, given the addresses of the buffers that are not its own, and return those of its outputs."""
        home = buffers(module)
        table = emit.locate(emit.word(abi.CONSTANTS), DType.i64, writable=False)
        for stage in _stages(module):
            guards = self.check(emit, guards, known)
            addresses.update(self._place(emit, stage))
            for ins in stage:
                operands = [addresses[home[x]] for x in ins.inputs] if not isinstance(ins.op, View | Result) else []
                match ins.op:
                    case Constant():
                        addresses[ins, 0] = emit.load(table, self.constants[ins.op])
                    case Fused() | Region():
                        site, results = self.sites[ins], []
                        for at in range(len(ins.shapes)):
                            results.append(addresses[home[x] if (x := updated_operand(ins, at)) else (ins, at)])
                        emit.save(dict(site.arguments))
                        self.chooser.launch(emit, site.choice, site.number, operands + results)
                    case Bind(symbols):
                        self._read(emit, symbols, operands[0])
                    case If() as op:
                        results = control.branch(self, emit, op, operands, known)
                        addresses.update({(ins, at): address for at, address in enumerate(results)})
                    case Loop():
                        results = control.loop(self, emit, ins, operands, known)
                        addresses.update({(ins, at): address for at, address in enumerate(results)})
                    case View() | Result() | Allocate() | Joined():
                        pass
                    case _:
                        raise ModelError(f"{ins} is in no kernel: lower_contiguous must run before a build")
                known = known | set(ins.op.binds)
        self.check(emit, guards, known)
        return [addresses[home[x]] for x in module.outputs]

    def submodule(
        self,
        emit: PlanFunction,
        module: Module,
        operands: Sequence[Value],
        known: set[Symbol],
        place: Callable[[int, Shape], Value],
    ) -> list[Value]:
        home, guards = buffers(module), self.check(emit, module.guards, known)
        addresses = {home[x]: address for x, address in zip(module.parameters, operands)}
        for at, x in enumerate(module.outputs):
            if _slot(home[x]) is None:
                emit.check_sizes([(x.dims, x.dtype.size)])
                addresses[home[x]] = place(at, x.shape)
        return self.module(emit, module, addresses, known, guards)

    def new_blocks(self, count: int = 1) -> int:
        self.blocks += count
        return self.blocks - count

    def _place(self, emit: PlanFunction, stage: Sequence[Instruction]) -> dict[Buffer, Value]:
        """Lay a stage's slots out in a block of their own."""
        tenants: dict[int, list[Buffer]] = defaultdict(list)
        for ins in stage:
            for at in range(len(ins.shapes)):
                if (slot := _slot((ins, at))) is not None:
                    tenants[slot].append((ins, at))
        if not tenants:
            return {}
        emit.check_sizes(
            (ins.shapes[at].dims, ins.shapes[at].dtype.size) for own in tenants.values() for ins, at in own
        )
        offsets, end = {}, emit.value(0)
        for slot, own in tenants.items():
            offsets[slot], size = end, emit.value(0)
            for needed in dict.fromkeys(ins.shapes[at].bytes for ins, at in own):
                size = emit("max", size, needed)
            end = emit("add", end, _aligned(emit, size))
        start = emit.reserve(self.new_blocks(), end)
        return {buffer: emit("add", start, offsets[slot]) for slot, own in tenants.items() for buffer in own}

    def _read(self, emit: PlanFunction, symbols: Sequence[Symbol], address: Value) -> None:
        values = emit.allocate("values", DType.i64, max(len(symbols), 1))
        emit.host(abi.READ, values, address, 8 * len(symbols))
        for at, symbol in enumerate(symbols):
            low, high = max(symbol.lo, -_LARGEST_READ), min(symbol.hi, _LARGEST_READ)
            emit.bind(symbol, emit("min", emit("max", emit.load(values, at), low), high))


def _aligned(emit: PlanFunction, size: Value) -> Value:
    return emit("and", emit("add", size, abi.ALIGNMENT - 1), -abi.ALIGNMENT)


def _slot(buffer: Buffer) -> int | None:
    op = buffer[0].op
    if isinstance(op, Tenant) and not op.slots:
        raise ModelError("a kernel's results have no place in memory: plan_memory must run before a build")
    return op.slots[buffer[1]] if isinstance(op, Tenant) else None


def _stages(module: Module) -> list[list[Instruction]]:
    """The instructions, cut after each one that binds symbols."""
    stages: list[list[Instruction]] = [[]]
    for ins in module.instructions:
        stages[-1].append(ins)
        if ins.op.binds:
            stages.append([])
    return stages
