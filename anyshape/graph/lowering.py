"""From a description to a program. Validating is the same walk, for the sake of the dims that it infers.

The program's ports are packed tensors, with their axes in the order of the declared strides. Only an input with fixed
strides that leave gaps or repeat is a flat buffer, under views. Compiled plans are saved, so the ports are a format.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Program
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Symbol
from anyshape.errors import Error, InputError, ModelError
from anyshape.graph import checking
from anyshape.graph.description import Description
from anyshape.graph.nodes.attention import Ragged, sdpa, sdpa_backward
from anyshape.graph.nodes.operation import Context, Node, Value, declared, sizes
from anyshape.graph.placement import Layout
from anyshape.graph.tensor import Attributes, Tensor
from anyshape.ops.tracing import Tracer
from anyshape.ops.views import Window


def port_name(tensor: Tensor, part: str = "") -> str:
    """`part` is "lengths" for those of a ragged input, or "dims" for an empty array that only carries the last dims."""
    return f"{tensor.get_name() or 'tensor'}#{tensor._number}{part and '.'}{part}"


@dataclass(frozen=True)
class Lowered:
    program: Program
    known: dict[Tensor, Attributes]  # of the tensors that the nodes use


def lower(graph: Description, overridable: bool) -> Lowered:
    return _Lowering(graph, overridable).run()


def _strided(flat: Value, layout: Layout) -> Value:
    """Each window picks the positions along one axis, and leaves the span of the remaining axes as the last."""
    span = layout.span
    for axis, (dim, stride) in enumerate(zip(layout.dims, layout.strides)):
        span -= (dim - 1) * stride
        flat = flat.tracer(Window(axis, dim, span, stride), flat)
    return flat.squeeze(-1)


class _Lowering:
    def __init__(self, graph: Description, overridable: bool) -> None:
        self.graph, self.overridable, self.tracer = graph, overridable, Tracer()
        self.values: dict[Tensor, Value] = {}
        self.known: dict[Tensor, Attributes] = {}
        self.made = [x for node in graph._nodes for x in node.outputs if x]

    def run(self) -> Lowered:
        if not self.graph._nodes:
            raise ModelError("the graph has no nodes")
        for number, node in enumerate(self.graph._nodes):
            name = node.name or f"{node.operation.name}_{number}"
            self.tracer.build.nodes, self.tracer.reason = (name,), f"node '{name}'"
            try:
                self.node(node)
            except Error as error:
                raise ModelError(f"node '{name}' ({node.operation.name}): {error}") from None
        if not (outputs := [x for x in self.made if not x.get_is_virtual()]):
            raise ModelError("the graph has no output: call set_output(True) on a node's result")
        named = [(port_name(x), self.values[x].transpose(self.known[x].layout.order)) for x in outputs]
        return Lowered(self.tracer.program(named), self.known)

    def node(self, node: Node) -> None:
        written = node.operation.written
        arguments = {key: x if key in written else self.argument(x) for key, x in node.arguments.items()}
        operands = [item for x in arguments.values() for item in (x if isinstance(x, tuple) else [x])]
        if node.operation not in (sdpa, sdpa_backward) and any(isinstance(x, Ragged) for x in operands):
            raise ModelError("only attention takes a ragged tensor")
        compute = node.compute_data_type.value or self.graph._compute.value
        assert compute
        stated = [x._stated.dim if x else () for x in node.outputs]
        context = Context(self.tracer, compute, stated, partial(self.carried, node.outputs[0]))
        results = node.operation.lower(context, **arguments)
        for tensor, value in zip(node.outputs, results if isinstance(results, list) else [results]):
            if tensor:
                self.output(tensor, value)

    def argument(self, x: Any) -> Any:
        if isinstance(x, tuple):
            return tuple(map(self.argument, x))
        if not isinstance(x, Tensor):
            return x
        if x not in self.values:
            self.values[x] = self.input(x)
        value = self.values[x]
        # An axis that is declared 1 broadcasts, so it must be 1 by its very form.
        same = value.assume([1 if declared(dim) == 1 else self.tracer.equalities.resolve(dim) for dim in value.dims])
        return Ragged(same, value.lengths) if isinstance(value, Ragged) else same

    def symbols(self, tensor: Tensor) -> Dims:
        return tuple(
            Symbol(f"{port_name(tensor)}[{axis}]", 1, dim) if self.overridable and dim > 1 else dim
            for axis, dim in enumerate(tensor._stated.dim)
        )

    def carried(self, tensor: Tensor | None, first: int) -> Dims:
        assert tensor
        dims = self.symbols(tensor)[first:]
        if self.overridable:
            self.tracer.parameter(port_name(tensor, "dims"), DType.u8, (0, *dims))
        return dims

    def settle(self, tensor: Tensor, dims: tuple[int, ...], *, written: bool) -> Attributes:
        stated = tensor._stated
        default = self.graph._intermediate if stated.is_virtual else self.graph._io
        data_type = stated.data_type if stated.data_type.value else default
        known = replace(stated, dim=dims, stride=stated.stride or Layout.packed(dims).strides, data_type=data_type)
        known.layout.check(str(tensor), written=written, ragged=tensor.has_ragged_offset())
        self.known[tensor] = known
        if offset := stated.ragged_offset:
            if offset in self.made or offset.get_is_virtual() or offset.has_ragged_offset() or stated.is_virtual:
                raise InputError(f"{tensor} is ragged, so it and its offsets must lie in the caller's buffers")
            table = self.settle(offset, offset._stated.dim, written=False)
            if offset.get_volume() != dims[0] + 1 or table.dtype not in (DType.i32, DType.i64):
                raise InputError(f"{offset} must hold {dims[0] + 1} ragged offsets, as INT32 or INT64")
        return known

    def input(self, tensor: Tensor) -> Value:
        if tensor in self.made:
            raise InputError(f"{tensor} is read before the node that writes it")
        if tensor.get_is_virtual():
            raise InputError(f"{tensor} is virtual, but no node makes it")
        if not (dims := tensor._stated.dim):
            raise InputError(f"{tensor} has no dims: call set_dim")
        if tensor.get_is_pass_by_value() and (max(dims) > 1 or tensor.has_ragged_offset()):
            raise InputError(f"{tensor} is passed by value, so it must be a scalar, but has dims {list(dims)}")
        known, name = self.settle(tensor, dims, written=False), port_name(tensor)
        if tensor.get_has_compile_time_constant():
            return self.tracer.constant(checking.scalar(known.value, known.dtype, str(tensor)).reshape(dims))
        if is_viewed(known, self.overridable):
            return _strided(self.tracer.parameter(name, known.dtype, [known.layout.span]), known.layout)
        order, symbols = known.layout.order, self.symbols(tensor)
        x = self.tracer.parameter(name, known.dtype, [symbols[axis] for axis in order])
        x = x.transpose([order.index(axis) for axis in range(x.rank)])
        if known.ragged_offset:
            return Ragged(x, self.tracer.parameter(port_name(tensor, "lengths"), DType.i32, symbols[:1]))
        return x

    def output(self, tensor: Tensor, value: Value) -> None:
        if tensor in self.values:
            raise InputError(f"{tensor} is written by two nodes")
        if tensor.get_is_pass_by_value():
            raise InputError(f"{tensor} is a node's output, so it cannot be passed by value")
        if (stated := list(tensor._stated.dim)) and stated != sizes(value):
            raise InputError(f"{tensor} is given the dims {stated}, but the node makes {sizes(value)}")
        self.values[tensor] = value.cast(self.settle(tensor, tuple(sizes(value)), written=True).dtype)


def is_viewed(known: Attributes, overridable: bool) -> bool:
    """Whether an input's port is its whole buffer."""
    return not (overridable or known.ragged_offset or known.layout.is_packed)
