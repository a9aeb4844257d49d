"""Weights in 4-bit integers or in 8-bit floats, for products whose inputs stay as they are."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Constant, Instruction, Module
from anyshape.compiler.rewrite import transform
from anyshape.ops import Dequantize, Gather
from anyshape.ops.dequantize import WHOLE_CELLS, of_arrays
from anyshape.ops.storage import pack
from anyshape.ops.views import concrete
from anyshape.passes.quantize.layers import Channels, Layer, Loss, relative_noise
from anyshape.passes.shared.weights import Weights

WORST_LOSS = 0.15
_BLOCK = 32
_SHRINKS = (1, 0.95, 0.9, 0.85)  # of a block's range: clipping its extremes makes the steps finer for the rest
_AT_ONCE = 1 << 17  # weights, whose steps stay in the cache
_SMALLEST_TABLE = 1 << 16  # elements
_TINY = np.finfo(np.float32).tiny


def _fitted(x: Array, importance: Array, largest: int) -> tuple[Array, Array, Array]:
    """Codes up to `largest`, scales and zero points for `[rows, blocks, block]`, with the least weighted error."""
    low, high = np.minimum(x.min(-1, keepdims=True), 0), np.maximum(x.max(-1, keepdims=True), 0)
    trials = []
    for shrink in _SHRINKS if largest < 255 else _SHRINKS[:1]:
        step = np.maximum((high - low) * np.float32(shrink / largest), _TINY)
        zero = np.clip(np.rint(-low * np.float32(shrink) / step), 0, largest)
        levels = np.clip(np.rint(x / step), -zero, largest - zero)
        weighted = levels * importance
        agreement, norm = (np.einsum("rbk,rbk->rb", weighted, y)[..., None] for y in (x, levels))
        scale = agreement / np.maximum(norm, _TINY)  # by least squares
        trials.append((agreement * scale, levels + zero, scale, zero))  # the first is what the error falls by
    best = trials[0]
    for trial in trials[1:]:
        best = tuple(np.where(trial[0] > best[0], new, old) for new, old in zip(trial, best))
    return best[1].astype(np.uint8), best[2][..., 0], best[3][..., 0].astype(np.uint8)


def _in_blocks(rows: Array, power: Array, bits: int, dtype: DType) -> Weights:
    op = Dequantize(f"uint{bits}", rows.shape[1], _BLOCK, dtype, rounds_rows=True)
    spare, step = op.blocks * _BLOCK - op.columns, _AT_ONCE // op.columns + 1
    importance = np.pad(power / power.mean() + 0.1, (0, spare)).astype(np.float32).reshape(-1, _BLOCK)
    chunks = (np.pad(rows[at : at + step].astype(np.float32), [(0, 0), (0, spare)]) for at in range(0, len(rows), step))
    parts = [_fitted(x.reshape(len(x), -1, _BLOCK), importance, (1 << bits) - 1) for x in chunks]
    codes, scales, zeros = map(np.concatenate, zip(*parts))
    halved = scales.astype(np.float16)
    scales = halved if np.allclose(halved, scales, rtol=1e-3, atol=1e-4 * np.median(scales)) else scales
    return Weights((pack(codes.reshape(len(rows), -1), bits), scales, zeros), op)


def in_fp8(rows: Array, dtype: DType) -> Weights:
    op = Dequantize("float8e4m3fn", rows.shape[1], concrete(sym.round_up(rows.shape[1], WHOLE_CELLS)), dtype)
    wide, largest = np.ascontiguousarray(rows, np.float32), np.nanmax(op.type.values)
    scales = np.maximum(np.abs(wide).max(1, keepdims=True) / largest, _TINY)
    codes = (wide / scales).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    return Weights((codes, scales, np.zeros_like(scales, np.uint8)), op)


@dataclass(frozen=True)
class _Coded:
    weights: Weights
    loss: float


class WeightQuantizer:
    """A pass for every module of a program. A matrix that several of them read is coded once."""

    def __init__(self, to: str, main: Module, seen: Mapping[Instruction, Channels]) -> None:
        """`seen` may have the inputs of some products. Their larger channels then get the finer weights."""
        self._to, self._coded = to, dict[Constant, _Coded]()
        self._tables = {table for ins in main.walk() if (table := self._table(ins))}
        self._powers = {
            Constant(plain.arrays[0]): seen[ins.inputs[0]].power
            for ins in main.instructions
            if (plain := self._matrix(ins)) and ins.inputs[0] in seen
        }
        self.losses: list[Loss] = []

    @staticmethod
    def _table(ins: Instruction) -> Constant | None:
        table = ins.inputs[0] if ins.op == Gather(0) and len(ins.inputs) == 2 else None
        if table and isinstance(table.op, Constant) and table.dtype.arithmetic == DType.f32 and table.shape.rank == 2:
            return table.op if table.op.value.size >= _SMALLEST_TABLE and np.isfinite(table.op.value).all() else None
        return None

    @staticmethod
    def _matrix(ins: Instruction) -> Weights | None:
        return Weights.of(ins) if Layer.of(ins) else None

    def is_tied(self, layer: Layer) -> bool:
        """Whether its weights are a table too."""
        return (plain := self._matrix(layer.ins)) is not None and Constant(plain.arrays[0]) in self._tables

    def _code(self, matrix: Constant) -> _Coded:
        """A table keeps 8 bits, since each of its errors reaches every layer, or is a logit's."""
        if matrix not in self._coded:
            rows, dtype, power = matrix.value, DType.of(matrix.value.dtype), self._powers.get(matrix)
            power = power if power is not None and power.any() else np.ones(rows.shape[1])
            bits = 8 if matrix in self._tables else 4
            coded = in_fp8(rows, dtype) if self._to == "fp8" else _in_blocks(rows, power, bits, dtype)
            assert coded.decoding
            errors = replace(coded.decoding, dtype=DType.f32).evaluate(*coded.arrays) - rows
            noise, signal = (power @ np.square(x, dtype=np.float32).sum(0, np.float64) for x in (errors, rows))
            self._coded[matrix] = _Coded(coded, relative_noise(noise, signal))
        return self._coded[matrix]

    def __call__(self, module: Module) -> Module:
        def quantize(ins: Instruction, inputs: list[Instruction], build: Builder) -> Instruction | None:
            plain = self._matrix(ins)
            if not (matrix := Constant(plain.arrays[0]) if plain else self._table(ins)):
                return None
            coded = self._code(matrix)
            self.losses.append(Loss(next(iter(ins.nodes), str(ins)), coded.loss, coded.loss <= WORST_LOSS))
            if coded.loss > WORST_LOSS:
                build.note(f"weights kept in floats: {self._to} would lose {coded.loss:.1%} of its result")
                return build(ins.op, *inputs)
            if plain:
                return build(ins.op, inputs[0], coded.weights.operand(build, ins.dims[:-2]))
            assert coded.weights.decoding
            return build(ins.op, of_arrays(build, coded.weights.decoding, *coded.weights.arrays), inputs[1])

        return transform(module, quantize)
