"""Finding where a program first overflows fp16, by its NumPy meaning."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.symbolic import Symbol
from anyshape.ops.fused import Fused
from anyshape.ops.interpreter import evaluate_module
from anyshape.ops.pointwise import Cast, Pointwise
from anyshape.ops.reduction import Reduce
from anyshape.ops.sequential import Cumulative
from anyshape.ops.views import view_chain

LIMIT = 65520  # from here on, a number rounds to fp16's infinity


@dataclass(frozen=True)
class Overflow:
    op: str
    nodes: tuple[str, ...]
    count: int
    peak: float

    def __str__(self) -> str:
        return f"{self.count} values of up to {self.peak:.3g}, where 65504 is the most"


@dataclass(frozen=True)
class Diagnosis:
    overflow: Overflow | None
    is_finite: bool  # whether the watched casts met only finite numbers


class _Found(Exception):
    pass


def _beyond(x: Array) -> Array:
    sizes = np.abs(x)
    return sizes[(sizes >= LIMIT) & (sizes < np.inf)]


def _origin(group: Instruction, operands: Sequence[Array], sizes: dict[Symbol, int], ins: Instruction) -> Instruction:
    """The instruction from which a value has been too large, in a kernel that only finds out when it stores it."""
    large: set[Instruction] = set()

    def note(inner: Instruction, _: list[Array], results: list[Array]) -> None:
        if inner.nodes and inner.inputs and inner.dtype == DType.f32 and _beyond(results[0]).size:
            large.add(inner)

    evaluate_module(group.op.modules[0], operands, sizes, note)
    while earlier := [base for x in ins.inputs if (base := view_chain(x)[0]) in large]:
        ins = earlier[0]
    return ins


def diagnose(module: Module, inputs: Sequence[Array], sizes: dict[Symbol, int]) -> Diagnosis:
    """Run a module until a finite value becomes infinite by being stored as fp16."""
    groups: list[tuple[Instruction, list[Array]]] = []  # the latest
    found, is_finite = None, True

    def inspect(ins: Instruction, operands: list[Array]) -> None:
        nonlocal found, is_finite
        if isinstance(ins.op, Fused):
            groups[:] = [(ins, operands)]
        elif ins.dtype == DType.f16 and isinstance(ins.op, Cast | Pointwise | Reduce | Cumulative):
            wide = [x if x.dtype in (np.bool, np.float32) else x.astype(np.float64) for x in operands]
            exact = wide[0] if isinstance(ins.op, Cast) else np.asarray(ins.op.evaluate(*wide))
            if (lost := _beyond(exact)).size:
                source, nodes = ins, ins.nodes
                if groups and ins in groups[0][0].op.modules[0].instructions:
                    source = _origin(*groups[0], dict(sizes), ins)
                    nodes = source.nodes or groups[0][0].nodes
                found = Overflow(ins.op.mnemonic, nodes, lost.size, float(lost.max()))
                raise _Found
        if isinstance(ins.op, Cast) and ins.op.watched:
            is_finite = is_finite and bool(np.isfinite(operands[0]).all())

    try:
        evaluate_module(module, inputs, sizes, inspect=inspect)
    except _Found:
        return Diagnosis(found, False)
    return Diagnosis(None, is_finite)
