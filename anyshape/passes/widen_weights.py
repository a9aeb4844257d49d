"""Decode the compressed weights that no kernel could read at speed. Those of products and lookups stay as they are."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.rewrite import transform
from anyshape.ops import Conv, Dequantize, Dot, Gather, View
from anyshape.ops.dequantize import WHOLE_CELLS, compressed, is_compressed_weight, is_whole, traced_index
from anyshape.ops.folding import constant_operands, decompressed, uniform_value
from anyshape.ops.storage import pack
from anyshape.ops.views import concrete, view_chain
from anyshape.passes.shared.weights import Weights
from anyshape.passes.simplify import simplify


def _is_weight(x: Instruction) -> bool:
    return (source := compressed(x)) is not None and is_compressed_weight(source)


def _along_depth(build: Builder, x: Instruction) -> Instruction:
    """A product's weights whose codes run along N, with them along K instead, if one scale serves them all."""
    source = view_chain(x)[0]
    assert isinstance(source.op, Dequantize)
    if any(uniform_value(y) is None for y in source.inputs[1:]) or not (arrays := constant_operands(source)):
        return x
    (cells, *parameters), op = arrays, source.op
    codes = op.codes(cells).view(cells.dtype if cells.itemsize == 1 else np.uint8).T
    op = replace(op, columns=len(cells), block=concrete(sym.round_up(len(cells), WHOLE_CELLS)))
    spread = (np.broadcast_to(y[:1, :1], (len(codes), 1)) for y in parameters)
    return Weights((pack(codes, op.type.bits), *spread), op).operand(build, x.dims[:-2])


def _own_rows(build: Builder, x: Instruction) -> Instruction | None:
    """A product's weights as a matrix of their own, if they are some adjacent rows of a larger one."""
    source, (index, (row, column)), (depth, count) = view_chain(x)[0], traced_index(x), x.dims[-2:]
    assert isinstance(source.op, Dequantize)
    is_part = isinstance(first := row - index[-1], int) and (column, depth) == (index[-2], source.op.columns)
    if not (is_part and isinstance(count, int) and (arrays := constant_operands(source))):
        return None
    return Weights(tuple(y[first : first + count] for y in arrays), source.op).operand(build, x.dims[:-2])


def _operand(build: Builder, reader: Instruction, at: int, x: Instruction) -> Instruction:
    if not _is_weight(x) or (isinstance(reader.op, Gather) and at == 0):
        return x
    if isinstance(reader.op, Dot) and is_whole(x, transposed=True):
        return x
    if isinstance(reader.op, Dot) and is_whole(x, transposed=False):
        return _along_depth(build, x) if at == 1 else x
    if isinstance(reader.op, Dot):
        if at == 1 and (part := _own_rows(build, x)):
            return part
        build.note("weights widened: a product keeps them compressed only as one matrix with the whole of K")
    else:
        name = "a float convolution" if isinstance(reader.op, Conv) else f"'{reader.op.mnemonic}'"
        build.note(f"weights widened: {name} cannot read them compressed")
    return decompressed(x, build)


def widen_weights(module: Module) -> Module:
    def widen(ins: Instruction, inputs: list[Instruction], build: Builder) -> Instruction | None:
        if isinstance(ins.op, View) or not any(map(_is_weight, inputs)):
            return None
        operands = [_operand(build, ins, at, x) for at, x in enumerate(inputs)]
        return None if operands == inputs else build(ins.op, *operands)

    return simplify(transform(module, widen)) if any(map(is_compressed_weight, module.instructions)) else module
