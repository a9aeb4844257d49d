"""The hooks that every attention template has. See softmax.hpp."""

from __future__ import annotations

import math

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.symbolic import Dim
from anyshape.ops.folding import uniform_value
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.problems import Attention
from anyshape.targets.gpu.codegen import hooks
from anyshape.targets.gpu.codegen.source import Source


def reads_for_score(problem: Attention) -> bool:
    """Whether the score of a key that no mask touches needs more than its product."""
    return any(map(problem.unmasked.uses, problem.unmasked.parameters[1:]))


def keys_swept(queries: Dim, keys: Dim, sloped: bool, window: int | None, height: int) -> tuple[Dim, Dim]:
    """A guess at how many keys a tile of `height` queries sweeps, at most and on average.

    A sloped range is taken for a causal one, unless its window is narrow beside the keys: that may look both ways.
    """
    mean = keys - sym.minimum(keys, queries) // 2 if sloped else keys
    if window is None:
        return keys, mean
    band = sym.minimum(keys, window + sym.minimum(height, queries) - 1)
    return band, sym.minimum(band, sym.maximum(mean, keys - window // 2))


def _is_scaling(x: Instruction) -> bool:
    """Whether a score is a positive multiple of the product. Roundings on the way are left out."""
    match x:
        case Instruction(ops.Cast(dtype), [source]):
            return dtype.is_float and _is_scaling(source)
        case Instruction(ops.Pointwise("mul" | "div" as name), [a, b]):
            value, factor = (b, a) if name == "mul" and uniform_value(a) is not None else (a, b)
            return 0 < (uniform_value(factor) or 0) < math.inf and _is_scaling(value)
    return isinstance(x.op, ops.Parameter)


def add_unmasked(source: Source, function: Module) -> None:
    """The hook `unmasked(product)`, for a score function that reads nothing else."""
    emit, product, scaled = Emitter(), ir.Value(DType.f32, 1, "product"), _is_scaling(function.outputs[0])
    lower, values = Lowering(emit, source.group), {function.parameters[0]: product}
    for ins in function.instructions:
        operands = [values[x] for x in ins.inputs]
        if scaled and isinstance(ins.op, ops.Cast):
            values[ins] = operands[0]
        else:
            values[ins] = lower.compute(ins, operands) if operands else lower.value(ins, ())
    emit.leave(result := emit.cast(values[function.outputs[0]], DType.f32))
    source.define(SCALED=scaled)
    source.hook(emit.function("unmasked", [product], result))


def add_fragment_score(source: Source, problem: Attention) -> hooks.Fetched:
    """What fragment_scores.hpp needs."""
    source.define(READS=reads_for_score(problem))
    if reads_for_score(problem):
        source.define(SCALED=False)
    else:
        add_unmasked(source, problem.unmasked)
    return hooks.add_score(source, problem, 1, may_be_solid=True)


def _add_key_range(source: Source, problem: Attention) -> None:
    emit = hooks.Hook(source, problem.sizes[:3], 1, in_range=True)
    for name, value in zip(("first", "stop", "solid"), problem.key_range(emit.lower, *emit.index[:2])):
        source.printer.call_it(field := ir.Variable(DType.i32, 1), f"keys.{name}")
        emit.assign(field, emit.cast(value, DType.i32))
    source.hook(emit.function("key_range", [emit.batch, emit.row]), "KeyRange& keys")


def add_softmax(source: Source, problem: Attention, lanes: int, may_round: bool = False) -> None:
    """`normalized` and the epilogue take so many `lanes`.

    With `may_round`, an epilogue that starts by rounding to T leaves that to the template, and is then ROUNDED.
    """
    batch, m, n, _, e = problem.sizes
    source.define(T=problem.q.dtype, RANGED=problem.is_ranged)
    source.sizes(m=m, n=n)
    if problem.is_ranged:
        _add_key_range(source, problem)
    emit, acc, total = Emitter(), ir.Value(DType.f32, lanes, "acc"), ir.Value(DType.f32, 1, "sum")
    emit.leave(result := emit.read(emit.variable(problem.normalized(emit, acc, total), lanes, "result")))
    source.hook(emit.function("normalized", [acc, total], result))
    anchor, body = problem.group.anchor, problem.group.body
    rounded = (
        may_round and [x.op for x in body.users[anchor]] == [ops.Cast(problem.q.dtype)] and anchor not in body.outputs
    )
    start = body.users[anchor][0] if rounded else anchor
    source.define(ROUNDED=rounded)
    hooks.add_finish(source, (batch, m, e), problem.q.place, {start: ir.Value(start.dtype, lanes, "acc")})
