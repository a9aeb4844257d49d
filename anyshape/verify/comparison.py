"""Judging a result against the expected one."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Program
from anyshape.ops import Conv, Dequantize, Dot

# For the coarsest float type in use: the relative error allowed in one element, and over a whole output.
DEFAULTS = {DType.bf16: (2e-1, 6e-2), DType.f16: (5e-2, 1e-2), DType.f32: (1e-3, 1e-4), DType.f64: (1e-9, 1e-10)}
_PRECISIONS = {"bf16": DType.bf16, "fp16": DType.f16, "tf32": DType.f16}
_MASKED = -1e3  # values below this, in an output with none so far above zero, are masks and set no scale


@dataclass(frozen=True)
class Tolerance:
    """Each element must have `|got - expected| <= atol + rtol * |expected|`, and the RMS error must be at most `rms`.

    The RMS error is relative to the output's scale. So is the default `atol`, which makes small outputs no easier
    to pass than large ones. A limit that is None follows from `arithmetic` and the output's own type.
    """

    atol: float | None = None
    rtol: float | None = None
    rms: float | None = None
    arithmetic: DType = DType.f64

    def within(self, program: Program, precision: str | None = None) -> Tolerance:
        """These limits, for a program compiled at a precision."""
        used = {ins.dtype for ins in program.main.walk()} | {_PRECISIONS.get(precision or "", DType.f64)}
        if any(isinstance(ins.op, Dequantize) and ins.op.rounds_rows for ins in program.main.walk()):
            used.add(DType.bf16)  # which has eight bits too
        if any(x.is_fp8 for x in used) and any(isinstance(ins.op, Dot | Conv) for ins in program.main.walk()):
            used.add(DType.bf16)  # matrix cores cut their sums short, and a later rounding to fp8 magnifies that
        return Tolerance(
            self.atol, self.rtol, self.rms, next(dtype for dtype in DEFAULTS if dtype in used | {DType.f64})
        )


@dataclass(frozen=True)
class Difference:
    """How one output differs from the expected one. `fault` is empty if it is within tolerance."""

    name: str
    fault: str = ""
    rms: float = 0.0
    largest: float = 0.0  # absolute
    compared: int = 0  # how many finite elements there were

    def __str__(self) -> str:
        return f"output '{self.name}': {self.fault or 'matches'}"


def compare(name: str, got: Array, expected: Array, tolerance: Tolerance, dtype: np.dtype | None = None) -> Difference:
    """`dtype` is the type that `got` should have, if the reference computes in a wider one."""
    dtype = expected.dtype if dtype is None else dtype
    if got.dtype != dtype:
        return Difference(name, f"its type is {got.dtype.name}, not {dtype.name}")
    if got.shape != expected.shape:
        return Difference(name, f"its shape is {list(got.shape)}, not {list(expected.shape)}")
    if not DType.of(dtype).is_float:
        wrong = got.view(np.uint8) != expected if dtype.kind == "b" else got != expected
        gap = np.abs(got.astype(np.float64) - expected.astype(np.float64))
        if tolerance.atol is not None or tolerance.rtol is not None:
            wrong &= gap > (tolerance.atol or 0) + (tolerance.rtol or 0) * np.abs(expected.astype(np.float64))
        fault = _where(wrong, gap, got, expected, "differ") if wrong.any() else ""
        return Difference(name, fault, 0.0, float(gap.max(initial=0)), got.size)
    with np.errstate(all="ignore"):
        rounded = expected.astype(dtype).astype(np.float64)  # a value beyond the output's type is rightly infinite
        exact = np.where(np.isinf(rounded), rounded, expected.astype(np.float64))
        return _compare_floats(name, got.astype(np.float64), exact, tolerance, DType.of(dtype))


def _compare_floats(name: str, got: Array, expected: Array, tolerance: Tolerance, dtype: DType) -> Difference:
    finite = np.isfinite(expected)
    misplaced = np.where(finite, ~np.isfinite(got), (got != expected) & ~(np.isnan(got) & np.isnan(expected)))
    if misplaced.any():
        return Difference(
            name, _where(misplaced, misplaced, got, expected, "differ in NaN or infinity"), np.inf, np.inf
        )
    gap, values = np.where(finite, np.abs(got - expected), 0), np.where(finite, expected, 0)
    ordinary = finite & ((values > _MASKED) | (values.max(initial=0) > -_MASKED))
    # A few elements say little of an output's scale: one that cancels to nearly zero still has its terms' rounding.
    scale = max(_rms(values[ordinary]), 1 / max(int(ordinary.sum()), 1))
    rtol, rms_limit = next(limits for kind, limits in DEFAULTS.items() if kind in (dtype, tolerance.arithmetic))
    tiniest = 2.0**-24 if dtype == DType.f16 else 0  # fp16's least step, which small outputs can be near
    atol = rtol * scale + tiniest if tolerance.atol is None else tolerance.atol
    rtol = rtol if tolerance.rtol is None else tolerance.rtol
    rms_limit = rms_limit if tolerance.rms is None else tolerance.rms
    excess, rms, fault = gap - atol - rtol * np.abs(values), _rms(gap[ordinary]) / scale, ""
    if (excess > 0).any():
        fault = _where(excess > 0, excess, got, expected, f"are beyond atol {atol:.2g} + rtol {rtol:.2g}")
        fault += f"; RMS error {rms:.2g}"
    elif rms > rms_limit:
        fault = f"its RMS error is {rms:.2g}, and the limit is {rms_limit:.2g}"
    return Difference(name, fault, rms, float(gap.max(initial=0)), int(finite.sum()))


def _rms(x: Array) -> float:
    peak = float(np.abs(x).max(initial=0))  # dividing by it keeps the squares from overflowing
    return peak * float(np.sqrt(np.mean(np.square(x / peak)))) if 0 < peak < np.inf else peak


def _where(wrong: Array, badness: Array, got: Array, expected: Array, what: str) -> str:
    """How many elements are wrong, the box that holds them, and the worst."""
    worst = np.unravel_index(np.argmax(np.where(wrong, badness, -1)), wrong.shape)
    spans = [np.flatnonzero(wrong.any(tuple(set(range(wrong.ndim)) - {axis}))) for axis in range(wrong.ndim)]
    box = ", ".join(f"{span[0]}:{span[-1] + 1}" for span in spans)
    values = [f"{x[worst]:.7g}" if x.dtype.kind == "f" else str(x[worst]) for x in (got, expected)]
    return (
        f"{int(wrong.sum())} of {wrong.size} elements {what}, within [{box}] of {list(wrong.shape)}; "
        f"at {list(map(int, worst))} got {values[0]}, expected {values[1]}"
    )
