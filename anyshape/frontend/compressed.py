"""Quantised weights in the IR's one form: a matrix whose codes and blocks run along its rows."""

from __future__ import annotations

import numpy as np
import onnx

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import Array, DType
from anyshape.frontend.tensors import code_of, type_name
from anyshape.ops.dequantize import WHOLE_CELLS, Dequantize, repeated
from anyshape.ops.storage import STORAGE, pack, unpack
from anyshape.ops.tracing import Tensor
from anyshape.ops.views import Transpose, concrete, replaced


def is_weight(x: Tensor, dtype: DType) -> bool:
    """Whether it is a constant of a storage type that a product or a lookup might read as `dtype`."""
    stored = type_name(code_of(x)) in STORAGE and dtype.arithmetic == DType.f32
    return stored and x.rank > 1 and x.value is not None and x.value.size > 1


def _matrix(op: Dequantize, cells: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    def spread(parameter: Tensor) -> Tensor:
        dims = [cells.dims[0], op.blocks]
        x = parameter.reshape([1, 1]).broadcast(dims) if parameter.elements == 1 else parameter.reshape(dims)
        return x if x.value is None else Tensor(x.tracer, repeated(x.tracer.build, x.value))

    return cells.tracer(op, cells, spread(scale), spread(zero_point or cells.tracer.constant(0, DType.u8)))


def _cells(x: Tensor, rows: Array) -> Tensor:
    """`rows` has the values of `x`."""
    codes = rows.astype(onnx.helper.tensor_dtype_to_np_dtype(code_of(x))).view(np.uint8) if x.dtype.is_float else rows
    return x.tracer.constant(pack(codes, STORAGE[type_name(code_of(x))].bits))


def by_slices(x: Tensor, axis: int, dtype: DType, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    """A weight with a scale for each position along an axis, or with one for all of them.

    The next axis goes last, which is where a convolution has its input channels.
    """
    second, *rest = (other for other in range(x.rank) if other != axis)
    moved = concrete(x.value).transpose(order := (axis, *rest, second))
    rows = moved.reshape(len(moved), -1)
    op = Dequantize(type_name(code_of(x)), rows.shape[1], concrete(sym.round_up(rows.shape[1], WHOLE_CELLS)), dtype)
    return (
        _matrix(op, _cells(x, rows), scale, zero_point).reshape(moved.shape).transpose(Transpose(order).inverse.order)
    )


def by_blocks(
    x: Tensor, axis: int, block: int, dtype: DType, scale: Tensor, zero_point: Tensor | None = None
) -> Tensor:
    """A weight with a scale for each block along an axis."""
    moved = np.moveaxis(concrete(x.value), axis, -1)
    op = Dequantize(type_name(code_of(x)), moved.shape[-1], block, dtype)
    dims, what = replaced(x.dims, axis, op.blocks), "the dims of a blocked scale or zero point"
    scale, zero_point = scale.assume(dims, what), zero_point and zero_point.assume(dims, what)
    cells = _cells(x, moved.reshape(-1, op.columns))
    y = _matrix(op, cells, scale.moveaxis(axis, -1), zero_point and zero_point.moveaxis(axis, -1))
    return y.reshape(moved.shape).moveaxis(-1, axis)


def of_bytes(op: Dequantize, packed: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    """A matrix whose codes are packed into the bytes of its rows already. They need not be constants."""
    if (value := packed.value) is not None and op.type.bits < 8:
        is_whole = value.shape[1] % 4 == 0 and value.flags.c_contiguous
        words = np.require(value.view(np.uint32), requirements="A") if is_whole else None
        packed = packed.tracer.constant(pack(unpack(value, op.type.bits), op.type.bits) if words is None else words)
    return _matrix(op, packed, scale, zero_point)
