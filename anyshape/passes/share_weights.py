"""Hold equal weights once. A pass that joins or packs them makes a copy for each layer that shares them."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Constant, Instruction, Program
from anyshape.compiler.rewrite import transform
from anyshape.passes.shared.pipelines import everywhere

_SAMPLES = 256  # elements by which a weight that may be equal is looked up


def _bits(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def share_weights(program: Program) -> Program:
    alike: dict[object, list[Constant]] = defaultdict(list)

    def first_equal(ins: Instruction, _: list[Instruction], build: Builder) -> Instruction | None:
        if not isinstance(op := ins.op, Constant) or (x := op.value).size <= _SAMPLES:
            return None
        known = alike[x.dtype, x.shape, x.flat[:: x.size // _SAMPLES | 1].tobytes()]
        if first := next((y for y in known if y == op or np.array_equal(_bits(y.value), _bits(x))), None):
            return build(first)
        known.append(op)
        return None

    return everywhere(lambda module: transform(module, first_equal), "share_weights")(program)
