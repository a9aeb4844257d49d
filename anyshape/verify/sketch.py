"""Writing small ONNX models in Python, for the built-in programs and the fuzzer.

Each node is imported as it is added, so a value knows its type and symbolic dims, and a bad node is refused at once.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, TypeAlias, overload

import numpy as np
import onnx
from onnx import helper

from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.frontend.importer import Model, Scope
from anyshape.frontend.loading import ModelFile
from anyshape.frontend.ordering import needed_nodes
from anyshape.frontend.values import tensors_of
from anyshape.ops.tracing import Tracer

OPSET = 23

Argument: TypeAlias = "Term | float | Sequence[int] | None"


def _code(dtype: DType) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype.numpy)


@dataclass(frozen=True, eq=False)
class Term:
    """A value of a sketch, with NumPy's arithmetic operators."""

    sketch: Sketch
    name: str
    dtype: DType
    dims: Dims

    @property
    def rank(self) -> int:
        return len(self.dims)

    def _operator(self, op: str, other: Term | float) -> Term:
        return self.sketch.node(op, self, other)

    def __add__(self, other: Term | float) -> Term:
        return self._operator("Add", other)

    def __sub__(self, other: Term | float) -> Term:
        return self._operator("Sub", other)

    def __mul__(self, other: Term | float) -> Term:
        return self._operator("Mul", other)

    def __truediv__(self, other: Term | float) -> Term:
        return self._operator("Div", other)

    def __matmul__(self, other: Term) -> Term:
        return self._operator("MatMul", other)

    def __lt__(self, other: Term | float) -> Term:
        return self._operator("Less", other)

    def __gt__(self, other: Term | float) -> Term:
        return self._operator("Greater", other)

    def cast(self, dtype: DType) -> Term:
        return self if dtype == self.dtype else self.sketch.Cast(self, to=_code(dtype))

    def transpose(self, *order: int) -> Term:
        return self.sketch.Transpose(self, perm=order)

    def size(self, axis: int) -> Term:
        """One dim, as a vector of one element."""
        return self.sketch.Shape(self, start=axis % self.rank, end=axis % self.rank + 1)

    def reshape(self, *sizes: Term | int) -> Term:
        return self.sketch.Reshape(self, self.sketch.vector(*sizes), allowzero=1)


class _Op(Protocol):
    @overload
    def __call__(self, *arguments: Argument, results: None = None, **attributes: Any) -> Term: ...
    @overload
    def __call__(self, *arguments: Argument, results: int, **attributes: Any) -> list[Term]: ...


class Sketch:
    """A graph under construction. `sketch.Relu(x)` adds a node, and keywords are its attributes.

    Among a node's inputs, a number is a constant of the type of the last value there, and a list is a vector of int64.
    """

    def __init__(self, seed: int = 0, dtype: DType = DType.f32) -> None:
        self.dtype = dtype  # of inputs and weights, unless they say otherwise
        self._random = np.random.default_rng(seed)
        self._numbers = itertools.count()
        self._graph = onnx.GraphProto(name="main")
        self._scope = Scope(Model(ModelFile(self.model([]))), Tracer(), {"": OPSET})

    def __getattr__(self, op: str) -> _Op:
        if not op[0].isupper():
            raise AttributeError(op)
        return partial(self._node, op)

    def node(self, op: str, *arguments: Argument, **attributes: Any) -> Term:
        return self.__getattr__(op)(*arguments, results=None, **attributes)

    def input(self, *dims: Dim | str, dtype: DType | None = None, name: str = "x") -> Term:
        name, dtype = f"{name}{next(self._numbers)}", dtype or self.dtype
        sizes = tuple(Symbol(dim) if isinstance(dim, str) else dim for dim in dims)
        declared = [dim if isinstance(dim, int) else dim.name if isinstance(dim, Symbol) else None for dim in sizes]
        self._graph.input.append(helper.make_tensor_value_info(name, _code(dtype), declared))
        self._scope.values[name] = self._scope.tracer.parameter(name, dtype, sizes)
        return Term(self, name, dtype, sizes)

    def constant(self, value: object, dtype: DType | None = None) -> Term:
        return self.Constant(value=onnx.numpy_helper.from_array(np.asarray(value, (dtype or self.dtype).numpy)))

    def weight(self, *dims: int, dtype: DType | None = None, terms: int = 1) -> Term:
        """A random constant, of a size that keeps a sum of so many `terms` near 1."""
        if (dtype := dtype or self.dtype).is_float:
            return self.constant(self._random.standard_normal(dims) / max(terms, 1) ** 0.5, dtype)
        lowest, highest = int(max(dtype.lowest, -9)), int(min(dtype.highest, 9))
        return self.constant(self._random.integers(lowest, highest, dims, endpoint=True), dtype)

    def vector(self, *sizes: Term | int) -> Term:
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes, DType.i64)
        return self.Concat(*([size] if isinstance(size, int) else size for size in sizes), axis=0)

    def _node(self, op: str, *arguments: Argument, results: int | None = None, **attributes: Any) -> Any:
        """The node's result, or a list of so many `results`."""
        dtype = next((x.dtype for x in reversed(arguments) if isinstance(x, Term)), self.dtype)
        inputs = [
            x if x is None or isinstance(x, Term) else self.constant(x, DType.i64 if isinstance(x, Sequence) else dtype)
            for x in arguments
        ]
        names = [f"v{next(self._numbers)}" for _ in range(results or 1)]
        proto = helper.make_node(op, [x.name if x else "" for x in inputs], names, f"{op}_{names[0]}", **attributes)
        made = self._scope.run_graph(
            onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in names]), [proto]
        )
        self._graph.node.append(proto)
        terms = [Term(self, name, y.dtype, y.dims) for name, y in zip(names, tensors_of(made))]
        return terms if results else terms[0]

    def subgraph(
        self, draw: Callable[..., Sequence[Term]], *inputs: tuple[DType, Sequence[Dim | str]]
    ) -> onnx.GraphProto:
        """A branch or a loop's body. `draw` gets inputs of these types and dims, and may read any outer value."""
        outer, scope = self._graph, self._scope
        self._graph, self._scope = onnx.GraphProto(name="body"), replace(scope, values=dict(scope.values))
        try:
            outputs = draw(*(self.input(*dims, dtype=dtype) for dtype, dims in inputs))
            return self._closed([self.Identity(y) for y in outputs])
        finally:
            self._graph, self._scope = outer, scope

    def _closed(self, outputs: Sequence[Term]) -> onnx.GraphProto:
        ports = [helper.make_tensor_value_info(y.name, _code(y.dtype), [None] * y.rank) for y in outputs]
        nodes = needed_nodes(self._graph.node, [y.name for y in outputs])
        return helper.make_graph(nodes, self._graph.name, self._graph.input, ports)

    def model(self, outputs: Sequence[Term]) -> onnx.ModelProto:
        return helper.make_model(self._closed(outputs), opset_imports=[helper.make_opsetid("", OPSET)], ir_version=11)
