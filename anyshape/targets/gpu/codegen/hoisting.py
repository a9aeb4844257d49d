"""Starting loads early, so that their latency passes while a kernel waits for something else.

The vendors' compilers will not do it: they move no load across a wait, a store or a branch.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Symbol
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.group import Group
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.codegen.printer import type_name
from anyshape.targets.gpu.codegen.source import Source

_EARLY_INPUTS = 128  # bytes of a thread's registers


def flow(statement: ir.Statement) -> tuple[object, set[object] | None]:
    """What a statement makes, and what it needs. One with an effect needs None."""
    match statement:
        case ir.Compute(result, _, operands):
            return result, set(operands)
        case ir.Evaluate(result, dim):
            return result, set(sym.symbols(dim))
        case ir.Define(result, value) | ir.Combine(result, _, value):
            return result, {value}
        case ir.Load(result, _, offset, mask):
            return result, set[object](sym.symbols(offset)) | ({mask} if mask else set())
    return getattr(statement, "result", None), None


def _bytes(load: ir.Load) -> int:
    return load.result.lanes * load.result.dtype.size


def _loads_first(body: ir.Block, wanted: Callable[[ir.Load], bool], room: int) -> tuple[ir.Block, ir.Block]:
    """Cut a block in two: the wanted loads, as far as `room` bytes of registers hold them, and the rest.

    Loads also leave the block's branches, so they must be safe by their masks alone.
    """
    movable: dict[object, ir.Statement] = {}
    fixed: set[object] = set()
    early: dict[ir.Statement, None] = {}

    def take(statement: ir.Statement) -> None:
        pending, taken = [statement], set()
        while pending:
            if (next_one := pending.pop()) not in early and next_one not in taken:
                taken.add(next_one)
                pending += [movable[x] for x in flow(next_one)[1] or () if x in movable]
        early.update({x: None for x in movable.values() if x in taken})

    def visit(block: ir.Block) -> None:
        nonlocal room
        for statement in block:
            made, needed = flow(statement)
            load = statement if isinstance(statement, ir.Load) else None
            stays = load and not (wanted(load) and _bytes(load) <= room)
            if isinstance(statement, ir.If):
                visit(statement.then)
            elif stays or needed is None or not fixed.isdisjoint(needed):
                fixed.add(made)
            else:
                movable[made] = statement
                if load:
                    room -= max(_bytes(load), 4)
                    take(load)

    def left(block: ir.Block) -> ir.Block:
        kept = [x for x in block if x not in early]
        return [ir.If(x.condition, left(x.then), x.otherwise) if isinstance(x, ir.If) else x for x in kept]

    visit(body)
    return list(early), left(body)


def _addresses_first(loads: ir.Block) -> tuple[ir.Block, ir.Block]:
    """Cut loads and their arithmetic in two: the addresses that need no loaded value, and the rest.

    Each such address is touched, or the vendor's compiler would sink its arithmetic back to the load.
    """
    first: ir.Block = []
    rest: ir.Block = []
    unknown: set[object] = set()
    for statement in loads:
        made, needed = flow(statement)
        ready = needed is not None and unknown.isdisjoint(needed)
        match statement:
            case ir.Load(_, pointer, offset, mask) if ready and (not mask or mask.lanes == 1):
                start = sym.substitute(offset, {x: 0 for x in sym.symbols(offset) if ir.is_lane(x)})
                first.append(ir.Address(address := ir.Value(DType.i64), pointer, start))
                first.append(ir.Call(None, "touch", (address, mask) if mask else (address,)))
            case ir.Compute(ir.Value(lanes=1)) | ir.Evaluate(ir.Value(lanes=1)) | ir.Define(_, ir.Value(lanes=1)) if (
                ready
            ):
                first.append(statement)
                continue
        unknown.add(made)
        rest.append(statement)
    return first, rest


def _weights(group: Group) -> set[ir.Pointer]:
    return {pointer for pointer, constant in zip(group.inputs, group.constant) if constant}


def inputs_first(body: ir.Block, group: Group) -> ir.Block:
    """Start the loads of a loop's round before its first store."""
    weights = _weights(group)
    loads, rest = _loads_first(body, lambda load: load.pointer not in weights, _EARLY_INPUTS)
    return [*loads, *rest]


def around_the_wait(
    body: ir.Block, group: Group, card: Card, early_weights: int = 64, touches: bool = True
) -> ir.Block:
    """Load so many bytes of weights while the kernel before still runs, wait, and start the other loads at once.

    With `touches`, their addresses are worked out before the wait, which pays in a kernel that is all latency.
    """
    weights = _weights(group)
    before, rest = _loads_first(body, lambda load: load.pointer in weights, early_weights)
    after, rest = _loads_first(rest, lambda load: True, _EARLY_INPUTS)
    addresses, after = _addresses_first(after) if card.dependent_launch and touches else ([], after)
    return [*before, *addresses, ir.Call(None, "wait_for_inputs", ()), *after, *rest]


def fetch_hook(
    source: Source, body: ir.Block, name: str, parameters: list[Symbol], unknown: Collection[object]
) -> tuple[ir.Block, int]:
    """Add `struct Per<Name>`, and the hook `fetch_<name>` that fills it with the loads that need nothing `unknown`.

    Returns the body that reads the struct instead, and a bound on the struct's size.
    """
    fetch: ir.Block = []
    rest: ir.Block = []
    fields: list[str] = []
    sizes, unknown = [], set(unknown)
    for statement in body:
        made, needed = flow(statement)
        if needed is None or not unknown.isdisjoint(needed):
            unknown.add(made)
        else:
            fetch.append(statement)
            if isinstance(statement, ir.Load):
                field = ir.Variable(statement.result.dtype, statement.result.lanes)
                source.printer.call_it(field, f"{name}.x{len(fields)}")
                fields.append(f"{type_name(field)} x{len(fields)};")
                sizes.append(_bytes(statement))
                fetch.append(ir.Assign(field, statement.result))
                statement = ir.Read(statement.result, field)
        rest.append(statement)
    source.member(f"struct Per{name.title()} {{ {' '.join(fields)} }};")
    source.hook(ir.Function(f"fetch_{name}", list(parameters), fetch if fields else []), f"Per{name.title()}& {name}")
    return rest, len(sizes) * max(sizes, default=0)
