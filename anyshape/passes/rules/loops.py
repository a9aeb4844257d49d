"""Simplifying loops."""

from __future__ import annotations

from dataclasses import replace

from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.rewrite import transform
from anyshape.ops import Loop


def _without_fixed_states(ins: Instruction, inputs: list[Instruction], build: Builder) -> list[Instruction] | None:
    if not isinstance(op := ins.op, Loop):
        return None
    body, states = op.body, range(op.carried)
    same = [at for at in states if body.outputs[at] is body.parameters[at] and at not in op.stacked]
    fixed = [at for at in same if sym.symbols(*body.parameters[at].dims).isdisjoint(op.symbols)]
    if not 0 < len(fixed) < len(op.dims):
        return None

    def others(count: int) -> list[int]:
        return [at for at in range(count) if at not in fixed]

    order, outputs, kept = others(len(inputs)) + fixed, others(len(body.outputs)), others(len(op.dims))
    body = replace(
        body,
        parameters=tuple(body.parameters[at] for at in order),
        outputs=tuple(body.outputs[at] for at in outputs),
    )
    dims, stacked = tuple(op.dims[at] for at in kept), tuple(map(outputs.index, op.stacked))
    shorter = replace(op, body=body, carried=op.carried - len(fixed), dims=dims, stacked=stacked)
    results = dict(zip(kept, build.results(build(shorter, *(inputs[at] for at in order)))))
    return [results.get(at) or inputs[at] for at in range(len(op.dims))]


def drop_fixed_states(module: Module) -> Module:
    """A state that the body returns as it came is a plain operand, which no round copies. Keras passes weights so."""
    has_loops = any(isinstance(ins.op, Loop) for ins in module.instructions)
    return transform(module, _without_fixed_states) if has_loops else module
