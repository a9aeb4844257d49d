"""Starting loads early, so that their latency passes while a kernel waits for something else.

The vendors' compilers will not do it: they move no load across a wait, a store or a branch.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

from anyshape.compiler import symbolic as sym
from anyshape.compiler.symbolic import Symbol
from anyshape.targets.codegen import ir
from anyshape.targets.gpu.printer import type_name
from anyshape.targets.gpu.source import Source


def _flow(statement: ir.Statement) -> tuple[object, set[object] | None]:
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


def loads_first(body: ir.Block, wanted: Callable[[ir.Load], bool], room: int) -> tuple[ir.Block, ir.Block]:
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
                pending += [movable[x] for x in _flow(next_one)[1] or () if x in movable]
        early.update({x: None for x in movable.values() if x in taken})

    def visit(block: ir.Block) -> None:
        nonlocal room
        for statement in block:
            made, needed = _flow(statement)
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
        made, needed = _flow(statement)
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
