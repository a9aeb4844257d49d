"""Merge a kernel's dims where the symbolic strides prove that they are adjacent in memory.

`[batch, seq, 768]` becomes `[batch*seq, 768]`, or `[768*batch*seq]` if nothing tells the last axis apart. A batch of
products with one weight becomes one tall product.
"""

from __future__ import annotations

from itertools import pairwise

from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.ir import Constant, Instruction, Module
from anyshape.compiler.rewrite import transform
from anyshape.compiler.shape import Dims
from anyshape.ops import Broadcast, Dot, Elementwise, Fill, Fused, Reduce, Reshape, Sizes
from anyshape.passes.lower_contiguous import dense_copy
from anyshape.passes.shared.outline import Body

_MANY_ROWS = 128  # of one matrix, which fill a product's tiles by themselves


def _reshaped(build: Builder, x: Instruction, dims: Dims) -> Instruction:
    if isinstance(x.op, Reshape) and x.inputs[0].shape.reshaped(dims):
        x = x.inputs[0]
    return x if x.dims == dims else build(Reshape(dims), x)


def _runs(body: Module) -> list[list[int]] | None:
    """The runs of axes that can merge, for a body all of whose values span its dims or are 1 along them."""
    rank = body.outputs[0].shape.rank
    for ins in body:
        regular = isinstance(ins.op, Elementwise | Reduce | Broadcast | Fill) or not ins.inputs
        leaf = ins.inputs or ins in body.parameters or ins.shape.elements == 1
        if not (regular and leaf and ins.shape.rank == rank):
            return None
    sizes = [{ins.dims[axis] for ins in body} - {1} for axis in range(rank)]
    if any(len(size) > 1 for size in sizes):
        return None
    axes = [axis for axis in range(rank) if sizes[axis]]
    runs = [axes[:1]]
    for a, b in pairwise(axes):
        alike = all((ins.dims[a] == 1) == (ins.dims[b] == 1) for ins in body)
        if alike and all(x.shape.strides[a] == x.shape.strides[b] * x.dims[b] for x in body.parameters):
            runs[-1].append(b)
        else:
            runs.append([b])
    return runs if len(runs) < rank else None


def _merge_loops(op: Fused, inputs: list[Instruction], build: Builder) -> list[Instruction] | None:
    if not (runs := _runs(op.body)):
        return None

    def merged(x: Instruction) -> Dims:
        return tuple(sym.product(x.dims[axis] for axis in run) for run in runs)

    if any(x.shape.reshaped(merged(x)) is None for x in inputs):
        return None
    body = Body()
    new = {old: body.operand(_reshaped(build, x, merged(x))) for old, x in zip(op.body.parameters, inputs)}
    for ins in op.body.instructions:
        match inner := ins.op:
            case Constant(value):
                inner = Constant(value.reshape((1,) * len(runs)))
            case Sizes(values):
                inner = Sizes(values, (1,) * len(runs))
            case Broadcast():
                inner = Broadcast(merged(ins))
            case Reduce(combiner, axes):
                inner = Reduce(combiner, tuple(at for at, run in enumerate(runs) if set(run) & set(axes)))
        new[ins] = body(inner, *(new[x] for x in ins.inputs))
    results = body.close(build, op.kind, [new[x] for x in op.body.outputs])
    return [_reshaped(build, y, x.dims) for y, x in zip(results, op.body.outputs)]


def _merge_batch(op: Fused, inputs: list[Instruction], build: Builder) -> list[Instruction] | None:
    outer = dict(zip(op.body.parameters, inputs))
    dot = next(ins for ins in op.body.instructions if isinstance(ins.op, Dot))
    a, b = dot.inputs
    tall = (sym.product(a.dims[:-1]), a.dims[-1])
    weight = outer.get(b, b)
    weight = weight.inputs[0] if isinstance(weight.op, Broadcast) else weight
    if a.shape.rank == 2 or weight.dims != (1,) * (b.shape.rank - 2) + b.dims[-2:]:
        return None
    body = Body()
    new = {old: body.operand(x) for old, x in outer.items()}
    if not a.shape.reshaped(tall):
        if a not in outer or sym.lower(a.dims[-2]) >= _MANY_ROWS:
            return None
        outer[a] = dense_copy(build, outer[a])  # which costs less than reading the weight again for each few rows
    for ins in op.body.instructions:
        if ins is not dot:
            new[ins] = body.copy(ins, [new[x] for x in ins.inputs])
            continue
        rows = body.operand(_reshaped(build, outer[a], tall)) if a in outer else body(Reshape(tall), new[a])
        if b in outer:
            columns = body.operand(_reshaped(build, weight, b.dims[-2:]))
        else:
            columns = body(Reshape(b.dims[-2:]), new[weight])
        new[ins] = body(Reshape(dot.dims), body(Dot(), rows, columns))
    return body.close(build, op.kind, [new[x] for x in op.body.outputs])


def reduce_dims(module: Module) -> Module:
    def replace(ins: Instruction, inputs: list[Instruction], build: Builder) -> list[Instruction] | None:
        match ins.op:
            case Fused("pointwise" | "reduce") as op:
                return _merge_loops(op, inputs, build)
            case Fused("dot") as op:
                return _merge_batch(op, inputs, build)
        return None

    return transform(module, replace)
