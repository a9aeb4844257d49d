"""Ops that make a tensor from attributes or sizes."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.errors import ModelError
from anyshape.frontend.node import Node
from anyshape.frontend.registry import operator
from anyshape.frontend.tensors import code_of, typed
from anyshape.ops.folding import symbolic_value
from anyshape.ops.tracing import Tensor


@operator("Constant", limits="no strings")
def constant(node: Node) -> Tensor:
    match list(node.attributes):
        case ["value" | "sparse_value" as name]:
            return node.tensor(name)
        case ["value_int" as name]:
            return node.tracer.constant(node.integer(name), DType.i64)
        case ["value_ints" as name]:
            return node.tracer.constant(node.integers(name), DType.i64)
        case ["value_float" as name]:
            return node.tracer.constant(node.number(name), DType.f32)
        case ["value_floats" as name]:
            return node.tracer.constant(node.numbers(name), DType.f32)
    raise ModelError(f"it needs one numeric value, but has the attributes {list(node.attributes)}")


@operator("ConstantOfShape")
def constant_of_shape(node: Node, shape: Tensor) -> Tensor:
    value = node.tensor("value") if node.has("value") else node.tracer.constant(0, DType.f32)
    return typed(value.reshape([]).broadcast(node.sizes(shape, "shape")), code_of(value))


@operator("Shape")
def shape(node: Node, x: Tensor) -> Tensor:
    dims = x.dims[node.integer("start", 0) : node.integer("end", x.rank)]
    return node.tracer.sizes([node.tracer.equalities.resolve(dim) for dim in dims])


@operator("Size")
def size(node: Node, x: Tensor) -> Tensor:
    return node.tracer.sizes(x.elements)


@operator("Range")
def arange(node: Node, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    dtype = start.dtype
    start, limit, delta = (x.reshape([]).widen() for x in (start, limit, delta))
    y = node.tracer.iota(_range_length(node, start, limit, delta)).cast(start.dtype)
    y = y if delta.value == 1 else y * delta
    return (y if start.value == 0 else y + start).cast(dtype)


def _range_length(node: Node, start: Tensor, limit: Tensor, delta: Tensor) -> Dim:
    if start.dtype.is_integer or all(symbolic_value(x.ins) is not None for x in (start, limit, delta)):
        first, last, step = (node.read_one(x, "bound") for x in (start, limit, delta))
        return steps_between(node, first, last, step)
    count = ((limit - start) / delta).apply("ceil").cast(DType.i64)
    return node.tracer.read_size(count.apply("max", 0), "length")


def steps_between(node: Node, start: Dim, stop: Dim, step: Dim) -> Dim:
    """`len(range(start, stop, step))`."""
    stride = sym.maximum(step, -step)
    node.tracer.require(1, "<=", stride, "the size of the step")
    distance = sym.choose(sym.is_nonnegative(step), stop - start, start - stop)
    return sym.ceildiv(sym.maximum(distance, 0), sym.maximum(stride, 1))


@operator("EyeLike")
def eye_like(node: Node, x: Tensor) -> Tensor:
    rows, columns = node.of_rank(x, "the input", 2).dims
    offsets = node.tracer.iota(columns, 1, 2) - node.tracer.iota(rows, 0, 2)
    return offsets.apply("eq", node.integer("k", 0)).cast(node.dtype("dtype", x.dtype))
