"""onnxruntime's products and lookups with weights of 2 to 8 bits in blocks. The weights stay compressed."""

from __future__ import annotations

import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.frontend import compressed
from anyshape.frontend.node import Node
from anyshape.frontend.operators.convolution import add_bias
from anyshape.frontend.operators.quantization import decoded, dequantized
from anyshape.frontend.operators.rearranging import merge_axes
from anyshape.frontend.registry import MICROSOFT, operator
from anyshape.frontend.tensors import Narrow, code_of
from anyshape.ops.dequantize import Dequantize
from anyshape.ops.storage import unpack
from anyshape.ops.tracing import Tensor
from anyshape.ops.views import replaced

_INT8_ROWS = 4  # the accuracy_level that lets a product round its input to 8 bits


def code_bits(node: Node, name: str = "bits", default: int = 4) -> int:
    node.check((bits := node.positive(name, default)) in (2, 4, 8), f"codes have 2, 4 or 8 bits, not {bits}")
    return bits


def _bytes(node: Node, x: Tensor) -> Tensor:
    node.check(x.dtype == DType.u8 and not isinstance(x, Narrow), f"packed codes must be bytes, but are {x}")
    return x


def unpacked(node: Node, x: Tensor, bits: int) -> Tensor:
    """The codes in bytes along the last axis, the lowest bits first."""
    if (value := _bytes(node, x).value) is not None:
        return x.tracer.constant(unpack(value, bits))
    parts = [(x.apply("shr", shift) & ((1 << bits) - 1)).unsqueeze(-1) for shift in range(0, 8, bits)]
    return merge_axes(x.tracer.concat(parts, -1), x.rank - 1, x.rank + 1)


def zero_points(node: Node, packed: Tensor | None, bits: int, scales: Tensor) -> Tensor:
    """One for each scale. By default they are the middle code."""
    dims = scales.dims
    if packed is None:
        return scales.tracer.full(dims, 1 << bits - 1, DType.u8)
    packed = packed.assume((*dims[:-1], sym.ceildiv(dims[-1] * bits, 8)), "the dims of the packed zero points")
    return unpacked(node, packed, bits).slice(-1, 0, dims[-1])


def _rows(x: Tensor, what: str, rows: int, length: int) -> Tensor:
    """A tensor that may be flat, as a matrix."""
    if x.rank > 1:
        x.tracer.require(x.dims[0], "==", rows, f"the rows of {what}")
    x.tracer.require(x.elements, "==", rows * length, f"the size of {what}")
    return x.reshape([rows, length])


@operator("MatMulNBits", domain=MICROSOFT, limits="no prepacked weights; reordered ones (g_idx) are decoded to floats")
def matmul_n_bits(
    node: Node, a: Tensor, b: Tensor, scales: Tensor,
    zeros: Tensor | None = None, groups: Tensor | None = None, bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    node.check(not node.flag("weight_prepacked"), "prepacked weights are not supported")
    rows, columns, block, bits = *map(node.positive, ("N", "K", "block_size")), code_bits(node)
    node.check(block * bits % 8 == 0, f"a block of {block} codes does not fill whole bytes")
    op = Dequantize(f"uint{bits}", columns, block, a.dtype, node.integer("accuracy_level", 0) == _INT8_ROWS)
    b = _rows(_bytes(node, b), "the weights", rows, op.blocks * block * bits // 8)
    scales = _rows(scales, "the scales", rows, op.blocks)
    if zeros and zeros.dtype.is_float:
        zeros = _rows(zeros, "the zero points", rows, op.blocks)
    else:
        packed = zeros and _rows(zeros, "the zero points", rows, -(-op.blocks * bits // 8))
        zeros = zero_points(node, packed, bits, scales)

    def reordered(codes: Tensor, order: Tensor, *parameters: Tensor) -> Tensor:
        return dequantized(a.dtype, codes, *(x.gather(1, order.reshape([columns])) for x in parameters))

    if groups is None or (groups.value is not None and np.array_equal(groups.value, np.arange(columns) // block)):
        w = compressed.of_bytes(op, b, scales, zeros)
    else:
        w = decoded(reordered, unpacked(node, b, bits).slice(1, 0, columns), groups, scales, zeros)
    return add_bias(a.dot(w.transpose([1, 0])), bias).cast(a.dtype)


@operator("MatMulBnb4", domain=MICROSOFT, limits="weights whose blocks straddle their rows are decoded to floats")
def matmul_bitsandbytes(node: Node, a: Tensor, b: Tensor, scales: Tensor) -> Tensor:
    """The blocks run through the flattened weights, and a byte has its first code in its high bits."""
    rows, columns, block = map(node.positive, ("N", "K", "block_size"))
    node.check((kind := node.integer("quant_type")) in (0, 1), f"quant_type is 0 for FP4 or 1 for NF4, but is {kind}")
    count, length = (rows, columns) if columns % block == columns % 2 == 0 else (1, rows * columns)
    op = Dequantize(("fp4", "nf4")[kind], length, block, a.dtype)
    b = _rows(_bytes(node, b).reshape([b.elements]), "the weights", count, -(-length // 2))
    scales = _rows(scales.reshape([scales.elements]), "the scales", count, op.blocks)
    w = compressed.of_bytes(op, decoded(lambda x: x.apply("shr", 4) | x.apply("shl", 4), b), scales, None)
    w = w.reshape([rows, columns])
    return a @ (w.transpose([1, 0]) if node.flag("transB", True) else w)


def _table(node: Node, data: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    axis, bits = data.axis(node.integer("quantize_axis", 1)), 8 if isinstance(data, Narrow) else code_bits(node)
    node.check(scales.rank == data.rank, f"the scales {scales} must have the rank of the data {data}")
    node.check(zeros is None or code_of(zeros) == code_of(data), "the zero points must have the type of the data")
    dims = (*data.dims[:-1], data.dims[-1] * 8 // bits)
    length = node.static(dims[axis], "the length of the quantised axis")
    node.check((block := node.integer("block_size", 128) or length) > 0, "the size of a block must be positive")
    wanted = replaced(dims, axis, -(-length // block))
    scales = scales.broadcast(wanted) if data.dtype.is_float else scales.assume(wanted, "the dims of the scales")
    if isinstance(data, Narrow):
        node.check(compressed.is_weight(data, scales.dtype), "data of a 4-bit or a float type must be a constant")
        return compressed.by_blocks(data, axis, block, scales.dtype, scales, zeros)
    zeros = zero_points(node, zeros, bits, scales)
    if axis < data.rank - 1:  # its codes are packed across its blocks
        data, bits = unpacked(node, data, bits), 8
    data, scales, zeros = (x.moveaxis(axis, -1) for x in (_bytes(node, data), scales, zeros))
    op, outer = Dequantize(f"uint{bits}", length, block, scales.dtype), data.dims[:-1]
    table = compressed.of_bytes(op, data.reshape([sym.product(outer), data.dims[-1]]), scales, zeros)
    return table.reshape((*outer, length)).moveaxis(-1, axis)


@operator("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    node: Node, data: Tensor, indices: Tensor, scales: Tensor, zeros: Tensor | None = None
) -> Tensor:
    """Unlike Gather, it is defined to give zeros for an index that is out of range."""
    table, indices = _table(node, data, scales, zeros), indices.cast(DType.i64)
    extent = table.dims[axis := table.axis(node.integer("gather_axis", 0))]
    exists = (indices >= -extent) & (indices < extent)
    y = table.gather(axis, exists.where(indices, 0))
    return exists.reshape((*indices.dims, *(1,) * (table.rank - axis - 1))).where(y, 0)
