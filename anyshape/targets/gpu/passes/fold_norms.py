"""Offer to fold a LayerNorm or an RMSNorm into the products on either side of it, which saves a launch and a read.

    norm(x) @ w = ((x * gamma) @ w - shift * (gamma @ w)) * scale + beta @ w

The product that makes `x` also stores `x * gamma`, and the sums of each run of a row. The next finishes those sums, and
corrects its accumulators. The weights stay as they are. A norm whose result has other readers, such as the residual of
BERT, stays apart: storing that result from the product costs what the launch does.

`x * gamma` is rounded once, from fp32, as `x` would have been, and the sums are of unrounded values. So a mean that is
far from zero costs as much as it does with the norm apart.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from anyshape import ops
from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Constant, Instruction, Module, merged_nodes
from anyshape.ops.tracing import Tensor, Tracer
from anyshape.ops.views import view_chain
from anyshape.passes.shared.outline import Body, with_views
from anyshape.passes.shared.regions import either, has_own_results, steps_of
from anyshape.passes.shared.row_norms import RowNorm
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.problems import Matmul
from anyshape.targets.gpu.codegen import costs
from anyshape.targets.gpu.kernels.gemm.row_sums import MOST_ROWS, NORMED, RUN, SUMMING

_WIDEST = 4096  # beyond which a row has too many sums for each tile to add up


def _product(ins: Instruction) -> Matmul | None:
    """If it is a plain product of 16-bit rows with weights."""
    if not (isinstance(ins.op, ops.Fused) and ins.op.kind == "dot" and has_own_results(ins)):
        return None
    problem, outer = Matmul.of(Group.of(ins.op)), dict(zip(ins.op.body.parameters, ins.inputs))
    is_plain = problem.a.ins in outer and problem.a.dtype.is_half and problem.group.anchor.shape.rank == 2
    is_weight = problem.b.ins in outer and isinstance(view_chain(outer[problem.b.ins])[0].op, Constant)
    return problem if is_plain and is_weight else None


def _reshapes(x: Instruction, source: Instruction) -> bool:
    base, views = view_chain(x)
    return base is source and all(isinstance(view.op, ops.Reshape) for view in views)


def _value(x: Instruction) -> Array:
    base, views = view_chain(x)
    assert isinstance(base.op, Constant)
    value = base.op.value
    for view in views:
        assert isinstance(view.op, ops.View)
        value = np.asarray(view.op.evaluate(value))
    return value


class _Tracing:
    """A group's body, as it is traced."""

    def __init__(self, build: Builder) -> None:
        self.build, self.body = build, Body()
        self.tracer = Tracer.on(self.body)

    def operand(self, x: Instruction) -> Tensor:
        return Tensor(self.tracer, self.body.operand(x))

    def columns(self, values: Array, like: Tensor) -> Tensor:
        row = self.build.constant(values.reshape(*(1,) * (like.rank - 1), -1), DType.f32)
        return self.operand(self.build(ops.Broadcast(like.dims), row))


@dataclass(frozen=True)
class _Fold:
    """`unit` is the power of two by which gamma is divided, so that `x * gamma` overflows no sooner than `x`."""

    maker: Instruction
    group: Instruction
    reader: Instruction
    norm: RowNorm
    problem: Matmul  # the reader's
    unit: float

    @staticmethod
    def of(maker: Instruction, group: Instruction, reader: Instruction) -> _Fold | None:
        if not ((first := _product(maker)) and (problem := _product(reader)) and (norm := RowNorm.of(group))):
            return None
        body, stored = first.group.body, view_chain(first.group.body.outputs[0])[0]
        in_order = not any(isinstance(x.op, ops.Transpose | ops.Slice) for x in body) and _reshapes(norm.x, maker)
        is_rounded = isinstance(stored.op, ops.Cast) and (stored.inputs[0].dtype, stored.dtype) == (
            DType.f32,
            group.dtype,
        )
        if not (len(body.outputs) == 1 and in_order and is_rounded and first.sizes[2] == norm.width):
            return None
        read = [(x, y) for x, y in zip(problem.group.body.parameters, reader.inputs) if view_chain(y)[0] is group]
        is_rows = all(x is problem.a.ins and x.dims == group.dims and _reshapes(y, group) for x, y in read)
        is_rows = is_rows and len(read) == problem.group.body.uses(problem.a.ins) == 1
        if not (is_rows and norm.width % RUN == 0 and norm.width <= _WIDEST and norm.gamma.any()):
            return None
        if costs.fewest(group.dims[0]) > MOST_ROWS or any(view_chain(x)[0] is maker for x in reader.inputs):
            return None
        return _Fold(maker, group, reader, norm, problem, 2.0 ** math.ceil(math.log2(abs(norm.gamma).max())))

    def summing(self, build: Builder, keeps_x: bool) -> list[Instruction]:
        """`x * gamma`, the sums as `[runs, rows]`, and then `x` if it is kept."""
        assert isinstance(self.maker.op, ops.Fused) and isinstance(self.group.op, ops.Fused)
        own, (rows, width), half = _Tracing(build), self.group.dims, self.group.dtype
        (stored,) = own.body.inline(self.maker.op.body, [own.body.operand(x) for x in self.maker.inputs])
        cast, views = view_chain(stored)
        casts = (x.op for x in (cast, *self.group.op.body) if isinstance(x.op, ops.Cast))
        narrow = ops.Cast(half, watched=any(op.watched for op in casts))
        x = Tensor(own.tracer, cast.inputs[0]).reshape([rows, width])
        scaled = x * own.columns(self.norm.gamma / self.unit, x)
        runs = x.reshape([rows, width // RUN, RUN])
        sums = [(runs if power == 1 else runs * runs).reduce("add", [2]) for power in sorted(self.norm.powers)]
        outputs = [scaled.cast(half) if keeps_x else own.tracer(narrow, scaled)]
        outputs += [total.squeeze(2).transpose((1, 0)) for total in sums]
        kept = [with_views(own.body, own.body(narrow, cast.inputs[0]), views)] * keeps_x
        return own.body.close(build, SUMMING, [*(y.ins for y in outputs), *kept])

    def normed(self, build: Builder, made: Sequence[Instruction]) -> list[Instruction]:
        """The reader's results, from those of `summing`."""
        own, norm, old, rows = _Tracing(build), self.norm, self.problem.group.body, self.group.dims[0]
        sums = {n: own.operand(x).reduce("add", [0]).reshape([rows, 1]) for n, x in zip(sorted(norm.powers), made[1:])}
        shift, scale = norm.factors(sums)
        outer = dict(zip(old.parameters, self.reader.inputs)) | {self.problem.a.ins: made[0]}
        is_affine = norm.is_centred or norm.beta.any()
        weights = _value(outer[self.problem.b.ins]).astype(np.float32) if is_affine else np.empty(0)

        def corrected(y: Tensor, columns: slice) -> Tensor:
            total = own.columns(norm.beta @ weights[:, columns], y) if norm.beta.any() else None
            terms = [(own.columns(norm.gamma @ weights[:, columns], y), -shift * scale)] if shift else []
            for term, factor in [*terms, (y, scale * self.unit)]:
                factor = factor.reshape([*y.dims[:-1], 1])
                total = term.apply("fma", factor, total) if total else term * factor
            assert total
            return total

        sources, new = self.problem.gates or [self.problem.group.anchor], {x: own.body.operand(outer[x]) for x in outer}
        for ins in old.instructions:
            new[ins] = own.body.copy(ins, [new[x] for x in ins.inputs])
            if ins in sources:
                new[ins] = corrected(Tensor(own.tracer, new[ins]), slice(sources.index(ins), None, len(sources))).ins
        return own.body.close(build, NORMED, [new[x] for x in old.outputs])


def _is_read_by_others(module: Module, x: Instruction, reader: Instruction) -> bool:
    users = (user for user in module.users[x] if user is not reader)
    return x in module.returned or any(
        not isinstance(user.op, ops.View) or _is_read_by_others(module, user, reader) for user in users
    )


def _norm_and_ways(
    module: Module, ins: Instruction, new: Mapping[Instruction, Instruction], before: Instruction, build: Builder
) -> tuple[Instruction | None, list[list[Instruction]]]:
    """The group that only `ins` reads, and the ways to its results. A region holds both groups, and several ways."""
    if not isinstance(ins.op, ops.Region):
        return None if _is_read_by_others(module, before, ins) else new[before], [build.results(new[ins])]
    ways = [build.inline(sequence, new[ins].inputs) for sequence in ins.op.sequences]
    inner = (view_chain(x)[0] for x in ways[0][0].inputs if x not in new[ins].inputs)
    return next(inner, None), ways


def fold_norms(module: Module) -> Module:
    steps, build = steps_of(module), Builder(module.guards)
    before = dict(zip(steps[1:], steps))
    build.parameters, new, has_folded = list(module.parameters), {x: x for x in module.parameters}, False

    def outer(x: Instruction) -> Instruction:
        base, views = view_chain(x)
        return with_views(build, new[base], views)

    for ins in (x for x in module.instructions if not isinstance(x.op, ops.View)):
        new[ins] = build.copy(ins, [outer(x) for x in ins.inputs])
        first = ins if isinstance(ins.op, ops.Region) else before.get(ins, ins)  # the step that has the norm
        if not (maker := before.get(first)):
            continue
        group, ways = _norm_and_ways(module, ins, new, before[ins], build)
        if not (group and (fold := _Fold.of(new[maker], group, ways[0][0]))):
            continue
        keeps_x = _is_read_by_others(module, maker, first)
        build.nodes = merged_nodes([fold.maker, group])
        summed = fold.summing(build, keeps_x)
        build.nodes = merged_nodes([group, fold.reader])
        ways = [way + [fold.maker] * keeps_x for way in ways] + [fold.normed(build, summed) + summed[-1:] * keeps_x]
        build.nodes = merged_nodes([fold.maker, group, fold.reader])
        outside = {view_chain(x)[0] for x in (*fold.maker.inputs, *new[ins].inputs)} - {fold.maker, group}
        results, has_folded = either(build, ways, outside), True
        new |= {ins: results[0]} | ({maker: results[-1]} if keeps_x else {})
    return build.finish(map(outer, module.outputs)) if has_folded else module
