"""Simplifying scatters."""

from __future__ import annotations

import numpy as np

from anyshape.compiler.ir import Instruction
from anyshape.compiler.rewrite import Rewriter, rule
from anyshape.ops import Broadcast, Iota, Reshape, Scatter
from anyshape.ops.folding import constant_value


def _source(x: Instruction) -> Instruction:
    return x.inputs[0] if isinstance(x.op, Broadcast) else x


def _counts_along_last_axis(index: Instruction) -> bool:
    source, size = _source(index), index.dims[-1]
    if source.dims != (1,) * (index.shape.rank - 1) + (size,):
        return False
    if (value := constant_value(source)) is not None:
        return np.array_equal(value.ravel(), np.arange(value.size))
    return isinstance((source.inputs[0] if isinstance(source.op, Reshape) else source).op, Iota)


@rule(Scatter)
def scatter_whole_rows(ins: Instruction, build: Rewriter) -> Instruction | None:
    """A ScatterElements whose indices repeat along the last axis moves whole rows, as in a graph network."""
    assert isinstance(ins.op, Scatter)
    data, updates, *others, last = ins.inputs
    if not others or ins.op.axis + len(others) + 1 != data.shape.rank or last.dims[-1:] != data.dims[-1:]:
        return None
    if not (_counts_along_last_axis(last) and all(_source(x).dims[-1] == 1 for x in others)):
        return None
    rows = last.dims[:-1]
    columns = (build(Broadcast((*rows, 1)), _source(x)) for x in others)
    return build(ins.op, data, updates, *(build(Reshape(rows), x) for x in columns))


RULES = [scatter_whole_rows]
