"""What the final IR says about each launch: what it reads, why that is another kernel's work, and where it writes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anyshape import ops
from anyshape.compiler.ir import Instruction, Module, Program
from anyshape.driver.profiling import Measured
from anyshape.ops.control import Control
from anyshape.ops.region import Tenant, buffers, without_regions
from anyshape.ops.views import view_chain
from anyshape.passes import everywhere
from anyshape.passes.shared.outline import CONTRACTIONS, matrix_operands
from anyshape.targets.base import Build
from anyshape.targets.plan.abi import host_instructions, site_groups
from anyshape.verify.sizes import Sizes, estimate

_PRODUCTS = tuple(kind.mnemonic for kind in CONTRACTIONS)
_LOOPS = ("pointwise", "reduce")


def _numbered(main: Module) -> dict[Instruction, int]:
    """The launches, numbered as `Build.launches` has them."""
    return {ins: number for number, ins in enumerate(site_groups(main))}


def _plain(module: Module) -> Module:
    """With no region, in branches and loops too."""
    return everywhere(without_regions)(Program(module, (), ())).main


def launches_json(build: Build, ran: Sequence[Measured]) -> list[dict[str, Any]]:
    main = _plain(build.program.main)
    within = {main: ""} | {
        module: f"{'loop' if isinstance(ins.op, ops.Loop) else 'branch'} {', '.join(ins.nodes)}".strip()
        for ins in host_instructions(main)
        if isinstance(ins.op, Control)
        for module in ins.op.modules
    }
    place = {ins: text for module, text in within.items() for ins in module.instructions}
    numbers = _numbered(main)
    runs: dict[int, dict[str, str]] = {}
    for each in ran:
        runs.setdefault(each.site, {}).setdefault(each.kernel, each.shapes)
    readers: dict[Instruction, set[Instruction | None]] = {}
    for ins in numbers:
        for writer in (writer for x in ins.inputs for writer in _writers(x)):
            readers.setdefault(writer, set()).add(ins)
    for writer in (writer for module in within for x in module.outputs for writer in _writers(x)):
        readers.setdefault(writer, set()).add(None)
    described = []
    for ins, launch in zip(numbers, build.launches, strict=True):
        assert isinstance(ins.op, ops.Fused)
        reads: dict[int, str] = {}
        for operand, x in enumerate(ins.inputs):
            for producer in filter(numbers.__contains__, _writers(x)):
                reads.setdefault(numbers[producer], why_apart(producer, ins, operand, len(readers[producer]) > 1))
        described.append(
            {
                "name": launch.name,
                "kind": ins.op.kind,
                "shapes": ", ".join(map(str, ins.shapes)),
                "nodes": launch.nodes,
                "body": str(ins.op.body),
                "kernels": [kernel.name for kernel in launch.kernels],
                "reads": list(reads.items()),
                "within": place[ins],
                "runs": list(runs.get(numbers[ins], {}).items()),
            }
        )
    return described


def _writers(x: Instruction) -> list[Instruction]:
    """The instructions whose results a value is a view of."""
    while isinstance(x.op, ops.View | ops.Bind | ops.Result):
        x = x.inputs[0]
    return [writer for part in x.inputs[1:] for writer in _writers(part)] if isinstance(x.op, ops.Joined) else [x]


def why_apart(producer: Instruction, consumer: Instruction, operand: int, shared: bool) -> str:
    """The rule of fusion that keeps two adjacent kernels apart, inferred from what they are."""
    first, second = producer.op, consumer.op
    assert isinstance(first, ops.Fused) and isinstance(second, ops.Fused)
    x = second.body.parameters[operand]
    users = [ins for ins in second.body.instructions if any(view_chain(y)[0] is x for y in ins.inputs)]
    between = [*view_chain(consumer.inputs[operand])[1], *users]
    if alone := {first.kind, second.kind} - {*_PRODUCTS, *_LOOPS}:
        return f"{min(alone)} is a kernel of its own, since its elements depend on one another"
    if any(view_chain(y)[0] is x for ins in users for y in matrix_operands(ins)):
        return "a product reads each element of its operands many times, so they are stored first"
    if second.kind in _PRODUCTS:
        return "an epilogue takes in only the ops that come after its own product"
    if first.kind in _PRODUCTS and second.kind == "reduce":
        return "a reduction needs whole rows, and a product's epilogue sees one tile at a time"
    if first.kind in _PRODUCTS and shared:
        return "an epilogue ends at the first value that several kernels need"
    if any(isinstance(ins.op, ops.Broadcast | ops.Window | ops.Gather) for ins in between):
        return "the reader wants each element many times, so fusing would repeat the work"
    if any(isinstance(ins.op, ops.Slice | ops.Concat | ops.Pad) for ins in between):
        return "the reader slices, joins or pads the value, so it does not visit each element once"
    if shared:
        return "other kernels need the value too, and this reader does not visit it in step with its own results"
    if first.kind == second.kind == "reduce":
        return "the two reductions run over different rows"
    return "the reader visits the value in another order, or the kernel would grow past its size limit"


def tenants_json(main: Module, sizes: Sizes) -> list[dict[str, Any]]:
    """Each result that lies in the arena: its slot, its bytes at `sizes`, and the launches between which it lives."""
    main = _plain(main)
    numbers, home = _numbered(main), buffers(main)
    last = {home[x]: numbers[ins] for ins in main.instructions if ins in numbers for x in ins.inputs}
    last |= {home[x]: len(numbers) - 1 for x in main.outputs}
    first = {home[x]: numbers[ins] for ins in reversed(main.instructions) if ins in numbers for x in ins.inputs}
    first |= {(ins, at): number for ins, number in numbers.items() for at in range(len(ins.shapes))}
    return [
        {
            "slot": slot,
            "first": first[ins, at],
            "last": last.get((ins, at), first[ins, at]),
            "bytes": estimate(ins.shapes[at].bytes, sizes),
            "shape": str(ins.shapes[at]),
        }
        for ins in main.instructions
        if isinstance(ins.op, Tenant)
        for at, slot in enumerate(ins.op.slots)
        if slot is not None
    ]
