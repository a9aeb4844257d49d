"""The hooks that every attention template has. See softmax.hpp."""

from __future__ import annotations

from anyshape.compiler.dtype import DType
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.problems import Attention
from anyshape.targets.gpu.codegen import hooks
from anyshape.targets.gpu.codegen.source import Source


def _add_key_range(source: Source, problem: Attention) -> None:
    emit = hooks.Hook(source, problem.sizes[:3], 1, in_range=True)
    for name, value in zip(("first", "stop", "solid"), problem.key_range(emit.lower, *emit.index[:2])):
        source.printer.call_it(field := ir.Variable(DType.i32, 1), f"keys.{name}")
        emit.assign(field, emit.cast(value, DType.i32))
    source.hook(emit.function("key_range", [emit.batch, emit.row]), "KeyRange& keys")


def add_softmax(source: Source, problem: Attention, lanes: int) -> None:
    """`normalized` and the epilogue take so many `lanes`."""
    batch, m, n, _, e = problem.sizes
    source.define(T=problem.q.dtype, RANGED=problem.is_ranged)
    source.sizes(m=m, n=n)
    if problem.is_ranged:
        _add_key_range(source, problem)
    emit, acc, total = Emitter(), ir.Value(DType.f32, lanes, "acc"), ir.Value(DType.f32, 1, "sum")
    emit.leave(result := problem.normalized(emit, acc, total))
    source.hook(emit.function("normalized", [acc, total], result))
    hooks.add_epilogue(source, (batch, m, e), problem.q.place, DType.f32, lanes)
