"""Merge the narrow groups of a convolution into wider ones with block-diagonal weights, which fill the tiles.

An infinity or a NaN in the input then meets zero weights, and so also reaches the groups that were merged with its own.
Floats are therefore merged only under a `precision` of fp16 or bf16.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Constant, Instruction, Module
from anyshape.compiler.rewrite import Rewriter, rewrite, rule
from anyshape.ops import Conv
from anyshape.targets.gpu.cards import Card


def _factor(groups: int, weights: Array, widest: int) -> int:
    """How many groups become one: the most whose channels are whole instructions, and at most `widest` each way."""
    inputs, outputs = weights.shape[-1], len(weights) // groups
    step = 32 if weights.itemsize == 1 else 16  # of K, in one instruction on bytes or 16-bit floats
    counts = range(2, widest // max(inputs, outputs, 1) + 1)
    return max((x for x in counts if groups % x == 0 and x * inputs % step == 0), default=1)


def _block_diagonal(weights: Array, groups: int, factor: int) -> Array:
    outputs, *taps, inputs = weights.shape
    merged = np.zeros((outputs, *taps, factor, inputs), weights.dtype)
    merged[np.arange(outputs), ..., np.arange(outputs) // (outputs // groups) % factor, :] = weights
    return merged.reshape(outputs, *taps, factor * inputs)


def merge_groups(module: Module, card: Card, precision: str | None) -> Module:
    widest = 64 if card.wgmma else 32  # the columns of the narrowest tile that runs at full rate

    def suits(ins: Instruction) -> bool:
        if not (isinstance(ins.op, Conv) and ins.op.groups > 1):
            return False
        dtype = ins.inputs[0].dtype
        return dtype in card.matrix_bytes if dtype.is_integer else precision in ("fp16", "bf16")

    @rule(Conv)
    def merge(ins: Instruction, build: Rewriter) -> Instruction | None:
        match ins:
            case Instruction(Conv(groups=groups) as conv, [x, Instruction(Constant(weights))]) if suits(ins):
                if (factor := _factor(groups, weights, widest)) > 1:
                    merged = build.constant(_block_diagonal(weights, groups, factor))
                    return build(replace(conv, groups=groups // factor), x, merged)
        return None

    return rewrite(module, [merge]) if any(map(suits, module.instructions)) else module
