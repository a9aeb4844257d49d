"""Drawers of the quantised ops, those of com.microsoft included."""

from __future__ import annotations

from anyshape.compiler.dtype import DType
from anyshape.verify.fuzz.nodes.draw import Draw, draws
from anyshape.verify.fuzz.nodes.layers import convolution_dims, product_dims, sliding

MICROSOFT = "com.microsoft"


def scale(d: Draw, *dims: int, given: bool | None = True, about: float = 0.05) -> None:
    d.data(*dims, within=(about / 2, about * 2), given=given, like=DType.f32)


def weights(d: Draw, *dims: int) -> None:
    """Seven bits of codes, since without VNNI onnxruntime's products of whole bytes saturate."""
    d.data(*dims, within=(-60, 60))


def _codes(d: Draw, *dims: int) -> None:
    """A tensor, its scale and its zero point."""
    d.data(*dims)
    scale(d)
    d.data(given=True)


@draws("QuantizeLinear DequantizeLinear")
@draws("QuantizeLinear DequantizeLinear", MICROSOFT)
def linear(d: Draw) -> None:
    d.data(*(dims := d.dims(2)), finite=True)
    axis, block = d.axis(len(dims)), d.choose("block_size", 0, 0, 2, 4)
    along = "axis" in d.schema.attributes and d.chance(0.6)
    d.set(axis=axis if block or along else None, output_dtype=None, precision=None)
    dims[axis] = -(-dims[axis] // max(block, 1))
    own = dims if block else [dims[axis]] * along
    d.data(*own, within=(0.02, 0.1), like=d.dtype)
    d.data(*own, given=False if d.dtype == DType.i32 and d.op == "DequantizeLinear" else None)


@draws("DynamicQuantizeLinear")
def dynamic(d: Draw) -> None:
    d.data(*d.dims(), finite=True)


@draws("MatMulInteger")
def matmul_integer(d: Draw) -> None:
    a, b = product_dims(d)
    d.data(*a)
    weights(d, *b)
    d.data()
    d.data(*b[-1:] * (len(b) == 2 and d.chance()))


@draws("QLinearMatMul QLinearConv")
@draws("QLinearConv", MICROSOFT)
def qlinear_product(d: Draw) -> None:
    a, b = product_dims(d) if d.op == "QLinearMatMul" else convolution_dims(d)
    own = (b[:1] if d.op == "QLinearConv" else b[-1:] * (len(b) == 2)) * d.chance()
    _codes(d, *([a[0], *a[2:], a[1]] if d.flag("channels_last") else a))
    weights(d, *b)
    scale(d, *own)
    d.data(*own, within=(0, 0) if own and d.chance() else None)
    scale(d, about=1)
    d.data(like=d.dtype)
    d.data(b[0], within=(-999, 999))


@draws("ConvInteger")
def conv_integer(d: Draw) -> None:
    x, w = convolution_dims(d)
    d.data(*x)
    weights(d, *w)
    d.data()
    d.data(*w[:1] * d.chance(0.3))


@draws("QLinearAdd QLinearMul QLinearWhere", MICROSOFT)
def binary(d: Draw) -> None:
    dims = d.dims()
    if d.op == "QLinearWhere":
        d.data(*dims)
    _codes(d, *d.broadcasting(dims))
    _codes(d, *d.broadcasting(dims))
    scale(d, about=0.2)
    d.data(given=True)


@draws("QLinearSigmoid QLinearLeakyRelu QLinearGlobalAveragePool QLinearSoftmax", MICROSOFT)
def unary(d: Draw) -> None:
    _codes(d, *(dims := d.dims(3)))
    scale(d, about=0.01)
    d.data(given=True)
    d.set(axis=d.axis(len(dims)), opset=d.pick([11, 13]))


@draws("QLinearAveragePool", MICROSOFT)
def average_pool(d: Draw) -> None:
    spatial, channels = sliding(d, d.integer(1, 3))[1], [d.size(1, 3)]
    _codes(d, d.size(1, 2), *(spatial + channels if d.flag("channels_last") else channels + spatial))
    scale(d)
    d.data(given=True)


@draws("QLinearConcat", MICROSOFT)
def concat(d: Draw) -> None:
    dims, dtype = d.dims(), d.type_of(d.schema.inputs[1])
    d.set(axis=(axis := d.axis(len(dims))))
    scale(d)
    d.data()
    for _ in range(d.integer(1, 3)):
        dims[axis] = d.size()
        d.data(*dims, exactly=dtype)
        d.data(within=(0.03, 0.1), exactly=DType.f32)
        d.data(exactly=dtype)


@draws("QGemm", MICROSOFT)
def gemm(d: Draw) -> None:
    m, n, k = d.dims(3, 3)
    d.type_of(d.schema.inputs[0], *[DType.u8] * d.chance())
    own, requantized = [n] * d.chance(), d.chance()
    _codes(d, *((k, m) if d.flag("transA") else (m, k)))
    weights(d, *((n, k) if d.flag("transB") else (k, n)))
    scale(d, *own)
    d.data(*own)
    d.data(*d.broadcasting([m, n]))
    scale(d, given=requantized, about=1)
    d.data(given=requantized, like=d.dtype)


@draws("MatMulIntegerToFloat DynamicQuantizeMatMul", MICROSOFT)
def to_float(d: Draw) -> None:
    inner, columns, static = d.size(), d.size(), d.op == "MatMulIntegerToFloat"
    own = [columns] * d.chance()
    d.data(*d.dims(1, 3), inner, finite=True, like=d.pick([DType.u8, None]))
    weights(d, inner, columns)
    for dims in [[], own][not static :]:
        scale(d, *dims)
    for dims in [[], own][not static :]:
        d.data(*dims)
    d.data(columns)


@draws("MatMulNBits", MICROSOFT)
def n_bits(d: Draw) -> None:
    bits, block, columns, inner = d.pick([2, 4, 4, 8]), d.pick([16, 32]), d.integer(1, 5), d.pick([16, 32, 40, 96])
    blocks = -(-inner // block)
    d.set(K=inner, N=columns, bits=bits, block_size=block, accuracy_level=d.pick([None, 1]), weight_prepacked=None)
    d.data(*d.dims(1, 2), inner, finite=True)
    d.data(columns, blocks, block * bits // 8, like=DType.u8)
    scale(d, columns, blocks)
    # Given both packed zero points and an order of groups, onnxruntime disagrees with itself.
    is_reordered = bits == 4 and inner % block == 0 and d.chance(0.3)
    if d.chance() and not is_reordered:
        d.data(columns, -(-blocks * bits // 8), like=DType.u8)
    else:
        d.data(columns, blocks, within=(0, 3), like=d.dtype)
    d.data(inner, within=(0, blocks - 1), given=is_reordered)
    d.data(columns)


@draws("MatMulBnb4", MICROSOFT)
def bitsandbytes(d: Draw) -> None:
    block, columns, inner = d.pick([16, 32]), d.integer(1, 5), d.pick([7, 32, 40, 96])
    d.set(K=inner, N=columns, block_size=block)
    d.set(transB=d.pick([None, 1]))  # at 0, onnxruntime's CPU kernel still transposes, and reads beyond its weights
    d.data(*d.dims(1, 2), inner, finite=True)
    d.data((columns * inner + 1) // 2)
    scale(d, -(-columns * inner // block))


@draws("GatherBlockQuantized", MICROSOFT)
def gather_blocks(d: Draw) -> None:
    bits, block, length = d.choose("bits", 4, 2, 8), d.pick([16, 32]), d.pick([16, 24, 64])
    outer, blocks = [d.integer(1, 5) for _ in range(d.integer(1, 2))], -(-length // block)
    d.set(block_size=block, gather_axis=d.pick([None, 0]), quantize_axis=d.pick([len(outer), -1]))
    d.data(*outer, length * bits // 8, like=DType.u8)
    d.data(*d.dims(0, 2), within=(-outer[0] - 1, outer[0]))
    scale(d, *outer, blocks)
    d.data(*outer, -(-blocks * bits // 8))
