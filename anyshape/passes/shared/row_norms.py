"""Reading a fused group as a norm of rows, however it is spelled."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from anyshape import ops
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Constant, Instruction
from anyshape.ops.folding import uniform_value
from anyshape.ops.tracing import Tensor
from anyshape.ops.views import view_chain


class _NoNorm(Exception):
    pass


@dataclass(frozen=True)
class _Affine:
    """`(x - shift) * scale * gamma + beta`. The shift and the scale are values of the body, one for each row."""

    gamma: Array
    beta: Array
    shift: Instruction | None = None
    scale: Instruction | None = None
    divides: bool = False  # whether the scale is a divisor instead

    @property
    def is_shift_alone(self) -> bool:
        return self.scale is None and bool((self.gamma == 1).all()) and not self.beta.any()


class RowNorm:
    """A group whose result is affine in its input `x`, by factors that follow from each row's sum and sum of squares.

    `powers` says which of those it needs: 1 for the first, and 2 for the second.
    """

    def __init__(self, group: Instruction) -> None:
        assert isinstance(group.op, ops.Fused)
        body, self.powers = group.op.body, set[int]()
        self._outer = dict(zip(body.parameters, group.inputs))
        varying = [x for x, outer in self._outer.items() if not isinstance(view_chain(outer)[0].op, Constant)]
        if not (len(varying) == len(body.outputs) == 1 and group.shape.rank == 2 and varying[0].dims == group.dims):
            raise _NoNorm
        if not isinstance(width := group.dims[1], int) or any(x.dtype.size > 4 for x in body.instructions):
            raise _NoNorm
        self._x, self.x, self.width = varying[0], self._outer[varying[0]], width
        self._summed: dict[Instruction, tuple[int, Instruction | None]] = {}  # the power and the shift of each sum
        self._affine = self._parse(body.outputs[0])
        self.gamma, self.beta, self.is_centred = self._affine.gamma, self._affine.beta, bool(self._affine.shift)
        if self._affine.scale is None or not np.isfinite([self.gamma, self.beta]).all():
            raise _NoNorm

    @staticmethod
    def of(group: Instruction) -> RowNorm | None:
        try:
            return RowNorm(group) if isinstance(group.op, ops.Fused) and group.op.kind == "reduce" else None
        except _NoNorm:
            return None

    def factors(self, sums: Mapping[int, Tensor]) -> tuple[Tensor | None, Tensor]:
        """The shift and the scale of each row, given its sums of `powers`."""
        (tracer,), found = {x.tracer for x in sums.values()}, dict[Instruction, Tensor]()

        def value(x: Instruction) -> Tensor:
            if x not in found and x in self._summed:
                power, shift = self._summed[x]
                m = shift and value(shift)
                found[x] = (sums[2] - m * (sums[1] * 2 - m * self.width)).apply("max", 0) if m else sums[power]
            return found.get(x) or found.setdefault(x, tracer(x.op, *map(value, x.inputs)))

        shift, scale = self._affine.shift, self._affine.scale
        assert scale
        return value(shift) if shift else None, 1 / value(scale) if self._affine.divides else value(scale)

    def _parse(self, x: Instruction) -> _Affine:
        match x:
            case _ if x is self._x:
                return _Affine(np.ones(self.width, np.float32), np.zeros(self.width, np.float32))
            case Instruction(ops.Cast(dtype), [y]) if dtype.is_float and not dtype.is_fp8:
                return self._parse(y)
            case Instruction(ops.Pointwise("add" | "mul" as name), [a, b]) if self._is_factor(a):
                return self._applied(name, self._parse(b), a)
            case Instruction(ops.Pointwise("add" | "sub" | "mul" | "div" as name), [a, b]):
                return self._applied(name, self._parse(a), b)
        raise _NoNorm

    def _is_factor(self, x: Instruction) -> bool:
        return isinstance(x.op, ops.Broadcast) or self._columns(x) is not None

    def _applied(self, name: str, to: _Affine, factor: Instruction) -> _Affine:
        if (columns := self._columns(factor)) is not None:
            if name in ("mul", "add"):
                beta = to.beta * columns if name == "mul" else to.beta + columns
                return replace(to, gamma=to.gamma * columns if name == "mul" else to.gamma, beta=beta)
        elif isinstance(factor.op, ops.Broadcast) and (row := factor.inputs[0]).dims == (self._x.dims[0], 1):
            self._check_row(row)
            if name == "sub" and to.is_shift_alone and to.shift is None and row.dtype == DType.f32:
                return replace(to, shift=row)
            if name in ("mul", "div") and to.scale is None and not to.beta.any() and row.dtype == DType.f32:
                return replace(to, scale=row, divides=name == "div")
        raise _NoNorm

    def _columns(self, x: Instruction) -> Array | None:
        """The value of each column, if it is a constant that all rows share."""
        if (number := uniform_value(x)) is not None:
            return np.full(self.width, number, np.float32)
        if isinstance(x.op, ops.Cast) and x.dtype == DType.f32:
            return self._columns(x.inputs[0])
        source = view_chain(self._outer[x])[0].op if x in self._outer else None
        is_row = x.shape.strides == (0, 1) and x.shape.offset == 0
        if isinstance(source, Constant) and is_row and source.value.size == self.width:
            return source.value.ravel().astype(np.float32)
        return None

    def _check_row(self, x: Instruction) -> None:
        """It must follow from constants and from sums, which are noted."""
        if x.op == ops.Reduce("add", (1,)) and x.dtype == DType.f32:
            match x.inputs[0]:
                case Instruction(ops.Pointwise("mul"), [a, b]) if a is b:
                    power, term = 2, self._parse(a)
                case other:
                    power, term = 1, self._parse(other)
            if not term.is_shift_alone or (power == 1 and term.shift):
                raise _NoNorm
            self._summed[x] = power, term.shift
            self.powers |= {power, 1} if term.shift else {power}
        elif isinstance(x.op, ops.Elementwise | ops.Broadcast | Constant) and x.dims[-1:] in ((), (1,)):
            for operand in x.inputs:
                self._check_row(operand)
        else:
            raise _NoNorm
