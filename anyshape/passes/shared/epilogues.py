"""Finding the instructions that a product's kernel can take in as its epilogue."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import TypeAlias

from anyshape.compiler.ir import Instruction, Module
from anyshape.ops import Cast, Elementwise, Reshape, Transpose, View
from anyshape.passes.shared.outline import dequantizes

_LONGEST_EPILOGUE = 48
_LONGEST_ROUTE = 6  # views, each of which may multiply the size of the index arithmetic

Route: TypeAlias = tuple[View, ...]  # how an element of the anchor gets to its place in a later value


def _widens(ins: Instruction) -> bool:
    return isinstance(ins.op, Cast) and ins.dtype.size > ins.inputs[0].dtype.size


def epilogue(
    module: Module, anchors: Sequence[Instruction], position: dict[Instruction, int], taken: set[Instruction]
) -> list[Instruction]:
    """The longest run of instructions from `anchors` on of which the rest of the module needs only the last.

    Several anchors have equal dims, and a kernel has their elements at one index together.
    """
    routes: dict[Instruction, Route] = {}
    waiting: dict[Instruction, int] = {}  # how many users each value in the run still has outside it
    run: list[Instruction] = []
    queue, length = sorted(position[x] for x in anchors), 1
    while queue and len(run) < _LONGEST_EPILOGUE:
        ins = module.instructions[heapq.heappop(queue)]
        if ins in routes:
            continue
        sources = {x for x in ins.inputs if x in routes}
        arrivals = {routes[x] for x in sources} or {()}
        if isinstance(ins.op, Reshape | Transpose) and max(map(len, arrivals)) < _LONGEST_ROUTE:
            routes[ins] = (*arrivals.pop(), ins.op)
        elif ins in anchors or (isinstance(ins.op, Elementwise) and len(arrivals) == 1 and ins not in taken):
            routes[ins] = arrivals.pop()
        else:
            break
        for x in sources:
            waiting[x] -= 1
        run.append(ins)
        if not any(waiting.values()) and not isinstance(ins.op, View) and not (_widens(ins) or dequantizes(ins)):
            length = len(run)
        waiting[ins] = module.uses(ins)
        for user in module.users[ins]:
            heapq.heappush(queue, position[user])
    members = [ins for ins in run[:length] if ins in anchors or not isinstance(ins.op, View)]
    loads = {
        x: None
        for ins in members
        if ins not in anchors
        for x in ins.inputs
        if x not in routes and module.sole_user(x) is ins
    }
    return members + [x for x in loads if _widens(x) and x not in taken]  # widening an operand is part of loading it
