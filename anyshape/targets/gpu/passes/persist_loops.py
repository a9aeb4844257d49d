"""Make a recurrent loop one group, for a kernel that runs all its rounds and keeps the weights on chip.

The product must be in 16 bits, as the model has it or as the precision allows. The states keep their types.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from itertools import pairwise

from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import HALVES, DType
from anyshape.compiler.ir import Constant, Instruction, Module, merged_nodes
from anyshape.compiler.rewrite import annotate, transform
from anyshape.ops import Cast, Fused, Loop
from anyshape.passes.precision import narrowed_products
from anyshape.passes.shared.outline import Body, is_free
from anyshape.targets.codegen.recurrence import Recurrence, descendants
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.kernels.gemm.recurrence import fits


def _grouped(build: Builder, layer: Recurrence, operands: list[Instruction], half: DType) -> list[Instruction]:
    """A group's weights are among its operands, so the body's constants become parameters."""
    old, step = layer.loop.body, Builder()
    weights = [x for x in old.instructions if isinstance(x.op, Constant) and not is_free(x)]
    new = {x: step.parameter(f"x{at}", x.shape) for at, x in enumerate((*old.parameters, *weights))}
    for ins in (x for x in old.instructions if x not in weights):
        inputs = [new[x] for x in ins.inputs]
        if ins is layer.product:
            inputs = [x if x.dtype == half else step(Cast(half), x) for x in inputs]
        new[ins] = step.copy(ins, inputs)
    loop, body = replace(layer.loop, body=step.finish(new[x] for x in old.outputs)), Body()
    inner = [body.operand(x) for x in (*operands, *(build.copy(x, []) for x in weights))]
    return body.close(build, "loop", body.results(body(loop, *inner)))


def _form(ins: Instruction) -> object:
    """That of the layer in a loop's group, and otherwise None."""
    inner = ins.op.body.instructions if isinstance(ins.op, Fused) else ()
    return next((layer.form for layer in map(Recurrence.of, inner) if layer), None)


def _paired(module: Module) -> Module:
    """Join independent groups of one form in twos, such as the directions of a layer. Their readers move after both."""
    order, firsts = list(module.instructions), dict[Instruction, Instruction]()
    for first, second in pairwise(filter(_form, module.instructions)):
        start, stop, later = order.index(first), order.index(second) + 1, descendants(module, [first])
        free = first not in firsts and second not in later and not any(x.op.binds for x in order[start:stop])
        if free and _form(first) == _form(second):
            order[start + 1 : stop] = sorted(order[start + 1 : stop], key=later.__contains__)
            firsts[second] = first
    alone: dict[Instruction, list[Instruction]] = {}

    def join(ins: Instruction, inputs: list[Instruction], build: Builder) -> list[Instruction]:
        alone[ins] = build.results(build.copy(ins, inputs))
        if not (first := firsts.get(ins)):
            return alone[ins]
        body, build.nodes, count = Body(), merged_nodes([first, ins]), len(first.shapes)
        groups = (alone[first][0], alone[ins][0])
        results = [y for x in groups for y in body.inline(x.op.modules[0], list(map(body.operand, x.inputs)))]
        results = body.close(build, "loop", results)
        alone[first][:] = results[:count]  # in the very list from which its readers will be served
        return results[count:]

    return transform(replace(module, instructions=tuple(order)), join)


def persist_loops(module: Module, card: Card, precision: str | None, wide: Collection[str] = ()) -> Module:
    if not any(isinstance(ins.op, Loop) for ins in module):
        return module
    allowed = HALVES.get(precision)
    narrowed = narrowed_products(module, allowed, wide) if allowed else set()

    def persist(ins: Instruction, inputs: list[Instruction], build: Builder) -> list[Instruction] | None:
        if not (layer := Recurrence.of(ins)):
            return None
        dtype = layer.product.inputs[0].dtype
        half = dtype if dtype.is_half else allowed if layer.product in narrowed else None
        if half and fits(layer, card):
            return _grouped(build, layer, inputs, half)
        if not card.wgmma:
            need = f"clusters, which {card.name} lacks"
        else:
            need = f"weights that fit on chip, and {layer.units} units are too many" if half else "a 16-bit precision"
        note = f"launches in every round: one kernel for a whole recurrent layer needs {need}"
        body = annotate(layer.loop.body, lambda x: [note] * (x is layer.product))
        return build.results(build(replace(layer.loop, body=body), *inputs))

    return _paired(transform(module, persist))
