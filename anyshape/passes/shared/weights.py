"""A product's constant weights, plain or compressed, for the passes that join products or split them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Instruction
from anyshape.compiler.shape import Dims
from anyshape.ops import Broadcast, Dequantize, Dot, Reshape, Transpose
from anyshape.ops.dequantize import compressed, is_whole, of_arrays
from anyshape.ops.folding import constant_operands
from anyshape.passes.shared.outline import repeated_constant


@dataclass(frozen=True)
class Weights:
    """`arrays` have a row for each of the product's columns. They are the matrix, or the operands of `decoding`."""

    arrays: tuple[Array, ...]
    decoding: Dequantize | None = None

    @staticmethod
    def of(ins: Instruction) -> Weights | None:
        """Those of a product whose batches all have the same."""
        if not isinstance(ins.op, Dot) or 0 in (x := ins.inputs[1]).dims[-2:]:
            return None
        if (value := repeated_constant(x, 2)) is not None:
            return Weights((value.reshape(value.shape[-2:]).T,))
        if (source := compressed(x)) and is_whole(x, transposed=True) and (arrays := constant_operands(source)):
            assert isinstance(source.op, Dequantize)
            return Weights(arrays, source.op)
        return None

    @property
    def columns(self) -> int:
        return len(self.arrays[0])

    @property
    def kind(self) -> Hashable:
        """Weights of one kind can be joined."""
        return self.decoding, *((x.dtype, x.shape[1]) for x in self.arrays)

    @staticmethod
    def joined(parts: Sequence[Weights]) -> Weights:
        return replace(parts[0], arrays=tuple(map(np.concatenate, zip(*(part.arrays for part in parts)))))

    def interleaved(self, other: Weights) -> Weights:
        pairs = zip(self.arrays, other.arrays)
        return replace(self, arrays=tuple(np.stack(pair, 1).reshape(2 * self.columns, -1) for pair in pairs))

    def half(self, number: int) -> Weights:
        return replace(self, arrays=tuple(np.split(x, 2)[number] for x in self.arrays))

    def operand(self, build: Builder, batch: Dims) -> Instruction:
        ones = (1,) * len(batch)
        if self.decoding is None:
            x = build.constant(self.arrays[0].T[(None,) * len(batch)])
        else:
            x = build(Transpose((1, 0)), of_arrays(build, self.decoding, *self.arrays))
            x = build(Reshape(ones + x.dims), x) if batch else x
        return x if batch == ones else build(Broadcast(batch + x.dims[-2:]), x)
