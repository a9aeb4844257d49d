"""Ops that hold a module and run it."""

from __future__ import annotations

from dataclasses import dataclass

from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Module
from anyshape.compiler.shape import Shape
from anyshape.compiler.symbolic import Symbol
from anyshape.ops.interpreter import Nested, evaluate_module


@dataclass(frozen=True)
class Fused(Nested):
    """A group of instructions that is one launch. Its results are dense.

    `kind` is "pointwise", "reduce", or the mnemonic of the one op in the body that the kernel is built around, such
    as "dot". After lower_contiguous the body's parameters have the operands' very strides. After plan_memory,
    `slots` gives each result's place in the arena, or None for one that the module returns.
    """

    kind: str
    body: Module
    slots: tuple[int | None, ...] = ()

    def shape(self, *operands: Shape) -> tuple[Shape, ...]:
        given, taken = [(x.dtype, x.dims) for x in operands], [(x.dtype, x.dims) for x in self.body.parameters]
        if given != taken:
            self.require(False, f"its body does not take {', '.join(map(str, operands))}")
        return tuple(Shape.dense(x.dtype, x.dims) for x in self.body.outputs)

    def run(self, operands: list[Array], sizes: dict[Symbol, int]) -> list[Array]:
        return evaluate_module(self.body, operands, sizes)
