"""Ops that hold a module and run it."""

from __future__ import annotations

from dataclasses import dataclass

from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.rewrite import rule
from anyshape.compiler.shape import Shape
from anyshape.compiler.symbolic import Symbol
from anyshape.ops.interpreter import Inspector, Nested, evaluate_module
from anyshape.ops.joining import Fill
from anyshape.ops.views import View, is_alias, view_chain

_LONGEST_CHAIN, _MOST_SCRAMBLES = 24, 3


@dataclass(frozen=True)
class Fused(Nested):
    """A group of instructions for which a kernel is generated. Its results are dense, but for fills.

    `kind` is "pointwise", "reduce", or the mnemonic of the one op in the body that the kernel is built around, such
    as "dot". Groups that a region joins have their kinds joined, as in "reduce+dot". After lower_contiguous the body's
    parameters have the operands' very strides. After plan_memory, `slots` gives each result's place in the arena, or
    None for one that the module returns.
    """

    kind: str
    body: Module
    slots: tuple[int | None, ...] = ()
    deferred: bool = False  # has no effect; IR text of release 0.1 may set it

    def shape(self, *operands: Shape) -> tuple[Shape, ...]:
        given, taken = [(x.dtype, x.dims) for x in operands], [(x.dtype, x.dims) for x in self.body.parameters]
        if given != taken:
            self.require(False, f"its body does not take {', '.join(map(str, operands))}")
        outer = dict(zip(self.body.parameters, operands))
        places = [x.inputs[0] if isinstance(x.op, Fill) else None for x in self.body.outputs]
        self.require(all(x in outer for x in places if x), "it fills something other than an operand")
        return tuple(outer[at] if at else Shape.dense(x.dtype, x.dims) for x, at in zip(self.body.outputs, places))

    def run(self, operands: list[Array], sizes: dict[Symbol, int], inspect: Inspector | None = None) -> list[Array]:
        return evaluate_module(self.body, operands, sizes, inspect=inspect)


@rule(View)
def break_chain_of_views(ins: Instruction, build: Builder) -> Instruction | None:
    """Store a tensor part of the way along a long chain, so that every pass may take a chain to be short.

    Each reshape that strides cannot describe multiplies the size of a kernel's index arithmetic.
    """
    views = view_chain(ins)[1]
    if len(views) <= _LONGEST_CHAIN and (len(views) <= _MOST_SCRAMBLES or _scrambles(views) <= _MOST_SCRAMBLES):
        return None
    (x,), body = ins.inputs, Builder()
    copy = body.finish([body.parameter("x0", Shape.dense(x.dtype, x.dims))])
    return build(ins.op, build(Fused("pointwise", copy), x))


def _scrambles(views: list[Instruction]) -> int:
    return sum(not is_alias(view) for view in views)
