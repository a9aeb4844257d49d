"""Choose the few casts at which kernels look for the infinities and NaNs that an fp16 overflow leaves.

Most ops pass such a value on, so one watched cast answers for all the narrowings before it. Another is needed only
where nothing would carry the value further: ahead of an output, a comparison or a function that saturates. A loop
kernel's load is taken where there is one, so that few products have to look in their epilogues.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum, auto

import numpy as np

from anyshape import ops
from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Constant, Instruction, Module, Result
from anyshape.compiler.rewrite import transform
from anyshape.ops.region import updated_operand
from anyshape.ops.views import view_chain

# relu, max and exp lose only minus infinity, for which they give what they would for the true value.
_PASSING = ("add", "sub", "mul", "neg", "abs", "sqrt", "relu", "max", "exp", "expm1", "log", "log1p", "sin", "cos")
_MOVING = (ops.Reshape, ops.Transpose, ops.Broadcast, ops.Concat, ops.Pad)
_BOUNDED = tuple(map(ops.Pointwise, ("sigmoid", "tanh", "erf", "sin", "cos")))
_LOOP_KERNELS = ("pointwise", "reduce")


class _Fate(IntEnum):
    """What becomes of the elements of a value that are not finite. Of those that its readers give, the last counts."""

    HARMLESS = auto()  # each is dropped, or reaches a watched cast
    COLUMNS = auto()  # likewise, and those of some whole columns do reach one
    UNSEEN = auto()  # one may change an output and reach none
    SEEN = auto()  # each reaches one


def _fate_of_operand(ins: Instruction, at: int, result: _Fate) -> _Fate:
    x = ins.inputs[at]
    if result == _Fate.COLUMNS:
        if isinstance(ins.op, ops.Dot) and at == 0:  # one element spoils its whole row of the product
            return _Fate.SEEN
        in_line = isinstance(ins.op, ops.Elementwise | ops.Reshape) and x.dims[-1:] == ins.dims[-1:]
        result = result if in_line else _Fate.HARMLESS
    match ins.op:
        case ops.Slice() if result == _Fate.SEEN and x.dims[:-1] == ins.dims[:-1]:
            return _Fate.COLUMNS
        case ops.Pointwise("where") if all(view_chain(y)[0].inputs for y in ins.inputs[1:]):  # as in a leaky ReLU
            passes = True
        case ops.Pointwise("where") | ops.Slice() | ops.Window() | ops.Gather() | ops.Update():
            return result if result == _Fate.UNSEEN else _Fate.HARMLESS
        case ops.Pointwise(name):
            passes = name in _PASSING or (name in ("div", "pow") and at == 0)
        case ops.Attention():
            passes = at == 2 or (at < 2 and not ins.op.zero_nan_rows)
        case ops.Reduce(combiner):
            passes = combiner != "min"
        case op:
            passes = isinstance(op, (ops.Dot, ops.Conv, ops.Cast, *_MOVING))
    return result if passes and ins.dtype.is_float and not ins.dtype.is_fp8 else _Fate.UNSEEN


def _is_bounded(x: Instruction) -> bool:
    """Whether it has just been through a function that saturates, or a clip to constants."""
    match base := view_chain(x)[0]:
        case Instruction(ops.Pointwise("min"), [Instruction(ops.Pointwise("max"), [_, low]), high]):
            limits = [view_chain(limit)[0].op for limit in (low, high)]
            return all(isinstance(op, Constant) and (abs(op.value) <= 65504).all() for op in limits)
    return base.op in _BOUNDED


def _masked(module: Module, given: Sequence[bool], found: set[Instruction]) -> list[bool]:
    """Add to `found` the values in which an infinity is no news, such as scores under a mask of minus infinity."""
    found.update(x for x, is_masked in zip(module.parameters, given) if is_masked)
    results: dict[Instruction, list[bool]] = {}
    for ins in module.instructions:
        inputs = [x in found for x in ins.inputs]
        match ins.op:
            case ops.Fused(_, body):
                results[ins] = _masked(body, inputs, found)
                is_masked = results[ins][0]
            case Result(position) if ins.inputs[0] in results:
                is_masked = results[ins.inputs[0]][position]
            case Constant(value):
                is_masked = ins.dtype == DType.f32 and bool(np.isinf(value).any())
            case ops.Pointwise("exp" | "max" | "relu") | ops.Reduce("max") | ops.Dot() | ops.Conv() | ops.Attention():
                is_masked = False
            case op:
                is_masked = any(inputs) and op not in _BOUNDED and ins.dtype.is_float
        if is_masked:
            found.add(ins)
    return [x in found for x in module.outputs]


class _Watching:
    def __init__(self, module: Module) -> None:
        self._masked: set[Instruction] = set()
        _masked(module, (), self._masked)
        self.watched: set[Instruction] = set()
        sources = ((x.inputs[0], x.op.position) if isinstance(x.op, Result) else (x, 0) for x in module.outputs)
        self._sweep(module, [_Fate.HARMLESS if updated_operand(*x) else _Fate.UNSEEN for x in sources], "")

    def _sweep(self, module: Module, outputs: Sequence[_Fate], kind: str) -> list[_Fate]:
        """Go backwards from the fates of the outputs to those of the parameters."""
        fates: dict[tuple[Instruction, int], _Fate] = defaultdict(lambda: _Fate.HARMLESS)

        def meet(values: Sequence[Instruction], found: Sequence[_Fate]) -> None:
            for x, fate in zip(values, found):
                key = (x.inputs[0], x.op.position) if isinstance(x.op, Result) else (x, 0)
                fates[key] = max(fates[key], fate)

        meet(module.outputs, outputs)
        for ins in reversed(module.instructions):
            if fates[ins, 0] == _Fate.UNSEEN and self._suits(ins, kind):
                self.watched.add(ins)
                fates[ins, 0] = _Fate.SEEN
            if isinstance(ins.op, ops.Fused) and ins.op.kind != "loop":
                results = [fates[ins, at] for at in range(len(ins.shapes))]
                meet(ins.inputs, self._sweep(ins.op.body, results, ins.op.kind))
            elif not isinstance(ins.op, Result):
                meet(ins.inputs, [_fate_of_operand(ins, at, fates[ins, 0]) for at in range(len(ins.inputs))])
        return [fates[x, 0] for x in module.parameters]

    def _suits(self, ins: Instruction, kind: str) -> bool:
        if not isinstance(ins.op, ops.Cast) or ins in self._masked:
            return False
        types = ins.inputs[0].dtype, ins.dtype
        narrows = types == (DType.f32, DType.f16) and not _is_bounded(ins.inputs[0])
        return narrows or (types == (DType.f16, DType.f32) and kind in _LOOP_KERNELS)


def watch_overflow(module: Module) -> Module:
    watched = _Watching(module).watched

    def mark(ins: Instruction, inputs: list[Instruction], build: Builder) -> list[Instruction] | None:
        if ins in watched:
            return [build(ops.Cast(ins.dtype, watched=True), *inputs)]
        if any(not watched.isdisjoint(inner.walk()) for inner in ins.op.modules):
            return build.results(build(ins.op.mapped(Module, lambda inner: transform(inner, mark)), *inputs))
        return None

    return transform(module, mark)
