"""Fold views into loads and stores, and copy only where a matrix unit or an output needs a layout.

Afterwards every computation is a fused group, every view outside a group is described by strides, and a group's
parameters have the strides of its operands.
"""

from __future__ import annotations

from collections.abc import Iterator

from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.ir import Instruction, Module, Result
from anyshape.compiler.rewrite import rewrite, transform
from anyshape.ops import (
    Attention,
    Broadcast,
    Concat,
    Conv,
    Cumulative,
    Dequantize,
    Dot,
    Elementwise,
    Fused,
    Gather,
    Joined,
    Pad,
    Reduce,
    Reshape,
    Scatter,
    Suppress,
    TopK,
    Transpose,
    Update,
    View,
    WriteCache,
)
from anyshape.ops.decompositions.caches import decompose_cache_write
from anyshape.ops.region import producer
from anyshape.ops.views import is_alias, view_chain
from anyshape.passes.shared.outline import (
    CONTRACTIONS,
    Body,
    Cluster,
    is_free,
    is_one_matrix,
    matrix_operands,
    outline,
    with_views,
)
from anyshape.passes.shared.stores import STORES_THROUGH_VIEWS

_MANY_COLUMNS = 256


def _kind_alone(ins: Instruction) -> str | None:
    if isinstance(ins.op, Elementwise | Concat | Pad | Gather | Update):
        return "pointwise"
    return ins.op.mnemonic if isinstance(ins.op, (*CONTRACTIONS, Reduce, Cumulative, Scatter, Suppress, TopK)) else None


def _is_stored(x: Instruction) -> bool:
    base, views = view_chain(x)
    return x.shape.is_dense and all(map(is_alias, views)) and not is_free(base)


def _scattered_bias(x: Instruction) -> Instruction | None:
    """A term for each query and key, before it is broadcast, if its keys do not lie side by side."""
    source = x.inputs[0] if isinstance(x.op, Broadcast) else x
    strides = source.shape.strides[-2:]
    return source if 1 not in source.dims[-2:] and 0 not in strides and strides[-1] != 1 else None


def _is_scattered(x: Instruction) -> bool:
    """Whether no two elements of a matrix lie side by side, since its batch is innermost."""
    return 1 in x.shape.strides[:-2] and 1 not in x.dims[-2:] and {0, 1}.isdisjoint(x.shape.strides[-2:])


def _scattered_tables(ins: Instruction) -> Iterator[Instruction]:
    """The scattered matrices that a pointwise group repeats, and reads in the order of its result."""
    for view in (view for x in ins.inputs for view in view_chain(x)[1] if isinstance(view.op, Broadcast)):
        if _is_scattered(table := view.inputs[0]) and all(x.dims[-2:] == table.dims[-2:] for x in ins.shapes):
            yield table


def _has_shuffled_rows(x: Instruction, weights: Instruction) -> bool:
    """Whether no strides describe the rows of a product that is wide enough to repay a copy of them."""
    is_wide = sym.lower(weights.dims[-1]) >= _MANY_COLUMNS
    return is_wide and is_one_matrix(weights) and not all(map(is_alias, view_chain(x)[1]))


def _needed_dense(module: Module, relay_inputs: bool, even_rows: bool) -> set[Instruction]:
    """The views and free values that must lie densely in memory."""
    needed = {x for x in module.outputs if not _is_stored(x)}
    for ins in module.instructions:
        if isinstance(ins.op, Fused):
            outer = dict(zip(ins.op.body.parameters, ins.inputs))
            for inner in ins.op.body.instructions:
                for x in (outer[x] for x in matrix_operands(inner) if x in outer):
                    mixes = [v for v in view_chain(x)[1] if not is_alias(v) and v.dims[-2:] != v.inputs[0].dims[-2:]]
                    scattered = isinstance(inner.op, Conv) and x.dims[-1] != 1 and x.shape.strides[-1] != 1
                    scattered &= relay_inputs or view_chain(x)[0] not in module.parameters
                    scattered |= not isinstance(inner.op, Conv) and _is_scattered(x)
                    needed.update([x] if scattered else mixes[-1:])
                if even_rows and isinstance(inner.op, Dot) and (rows := outer.get(inner.inputs[0])):
                    needed.update([rows] if _has_shuffled_rows(rows, inner.inputs[1]) else [])
                if isinstance(inner.op, Attention):
                    needed.update(filter(None, (_scattered_bias(outer[x]) for x in inner.inputs[3:] if x in outer)))
            if ins.op.kind == "pointwise":
                needed.update(_scattered_tables(ins))
        elif not isinstance(ins.op, View | Result | Joined):
            needed.update(x for x in ins.inputs if not _is_stored(x))
    return needed


def _store_views(module: Module, x: Instruction) -> list[Instruction] | None:
    """The views between `x` and the kernel that makes it, if that kernel can store through them."""
    base, views = view_chain(x)
    kernel = producer(base)[0].op
    if not (isinstance(kernel, Fused) and kernel.kind in STORES_THROUGH_VIEWS):
        return None
    known = base.shape.symbols.union(*(parameter.shape.symbols for parameter in module.parameters))
    if not all(view.shape.symbols <= known for view in views):  # a size may be read back after the kernel has run
        return None
    readers = sum(not isinstance(user.op, Result) for user in module.users[base]) + (base in module.returned)
    private = readers == 1 and all(module.uses(view) == 1 for view in views[:-1])
    return views if private and all(isinstance(view.op, Reshape | Transpose) for view in views) else None


def _loaded(body: Body, x: Instruction) -> Instruction:
    """`x` inside a body, which takes in the views that strides cannot describe."""
    base, views = view_chain(x)
    if is_free(base):
        return with_views(body, body.copy(base, []), views)
    cut = next((at for at, view in enumerate(views) if not is_alias(view)), len(views))
    return with_views(body, body.operand([base, *views][cut]), views[cut:])


def dense_copy(build: Builder, x: Instruction) -> Instruction:
    body = Body()
    return body.close(build, "pointwise", [_loaded(body, x)])[0]


def lower_contiguous(module: Module, relay_inputs: bool = True, even_rows: bool = False) -> Module:
    """Without `relay_inputs`, a convolution reads a parameter where it lies even if its channels are not innermost.

    `even_rows` says that the fastest products take only rows at a fixed stride.
    """
    if any(isinstance(ins.op, WriteCache) for ins in module.instructions):  # simplify was left out
        module = rewrite(module, [decompose_cache_write])
    module = outline(module, [Cluster([ins], kind) for ins in module.instructions if (kind := _kind_alone(ins))])
    if stored := [ins for ins in module.instructions if isinstance(ins.op, Dequantize)]:  # no kernel took these in
        module = outline(module, [Cluster([ins], "pointwise") for ins in stored])
    needed = _needed_dense(module, relay_inputs, even_rows)
    chains = sorted(filter(None, (_store_views(module, x) for x in needed)), key=len)
    stores = {producer(views[0].inputs[0]): views for views in chains}  # the longer of two holds the other
    skipped = {view for views in stores.values() for view in views}
    lazy = {x for x in needed if is_free(view_chain(x)[0])}  # kernels keep making these for themselves

    def replace(ins: Instruction, inputs: list[Instruction], build: Builder) -> Instruction | list[Instruction] | None:
        if ins in skipped:
            return inputs[0]
        if isinstance(ins.op, Fused):
            body = Body()
            outputs = body.inline(ins.op.body, [_loaded(body, x) for x in inputs])
            outputs = [with_views(body, x, stores.get((ins, at), ())) for at, x in enumerate(outputs)]
            return body.close(build, ins.op.kind, outputs)
        if not isinstance(ins.op, View):
            inputs = [dense_copy(build, x) if old in lazy else x for old, x in zip(ins.inputs, inputs)]
        new = build.copy(ins, inputs)
        return dense_copy(build, new) if ins in needed and ins not in lazy and not _is_stored(new) else new

    return _with_own_outputs(transform(module, replace))


def _with_own_outputs(module: Module) -> Module:
    """Give each output a buffer that a kernel writes whole, and that no other output, input or constant shares."""
    build = Builder.continuing(module)
    taken: set[Instruction] = set()
    outputs = []
    for x in module.outputs:
        base = view_chain(x)[0]
        whole = _is_stored(x) and x.shape.elements == base.shape.elements
        if base in taken or not whole or not isinstance(producer(base)[0].op, Fused):
            build.nodes = x.nodes
            x = dense_copy(build, x)
            while x in taken:  # equal copies are one instruction, so copy the copy
                x = dense_copy(build, x)
            base = x
        taken.add(base)
        outputs.append(x)
    return build.finish(outputs)
