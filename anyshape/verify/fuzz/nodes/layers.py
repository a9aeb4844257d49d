"""Drawers of products, convolutions, pools, norms, resampling, attention, recurrent layers and transforms."""

from __future__ import annotations

import math

import numpy as np

from anyshape.compiler.dtype import DType
from anyshape.ops.scalar import FLOATS
from anyshape.verify.fuzz.nodes.draw import Draw, draws

_EQUATIONS = "ij,jk->ik bij,bkj->bik ij->ji ii->i ii ij,ij-> i,j->ij ...ij,...jk->...ik ij,jk,kl->li ijk->j kj,ij"
_ACTIVATIONS = {"Relu": 0, "Tanh": 0, "Sigmoid": 0, "Softsign": 0, "Softplus": 0, "LeakyRelu": 1, "Elu": 1}
_ACTIVATIONS |= {"HardSigmoid": 2, "ScaledTanh": 2, "Affine": 2}  # and how many of alpha and beta each takes


def product_dims(d: Draw) -> tuple[list[int], list[int]]:
    batch, inner = d.dims(0, 2), d.size(d.pick([0, 1, 1, 1]), 9)
    left, right = [*d.broadcasting(batch), d.size(), inner], [*d.broadcasting(batch), inner, d.size()]
    return [inner] if d.chance(0.1) else left, [inner] if d.chance(0.1) else right


@draws("MatMul")
def matmul(d: Draw) -> None:
    for dims in product_dims(d):
        d.data(*dims)


@draws("Gemm")
def gemm(d: Draw) -> None:
    m, n, k = d.dims(3, 3)
    d.data(*((k, m) if d.flag("transA") else (m, k)))
    d.data(*((n, k) if d.flag("transB") else (k, n)))
    d.data(*d.broadcasting([m, n]))


@draws("Einsum")
def einsum(d: Draw) -> None:
    d.set(equation=(equation := d.pick(_EQUATIONS.split())))
    sizes = {letter: d.size() for letter in "bijkl."}
    for term in equation.partition("->")[0].replace("...", ".").split(","):
        d.data(*(sizes[letter] for letter in term))


@draws("Det")
def determinant(d: Draw) -> None:
    d.data(*d.dims(0, 2), *[d.size(1, 4)] * 2, finite=True)


def sliding(d: Draw, rank: int, modes: bool = True) -> tuple[list[int], list[int]]:
    """Draw a window's attributes, and return its taps and an input's sizes that it fits in."""
    taps, strides, dilations = ([d.integer(1, most) for _ in range(rank)] for most in (3, 3, 2))
    mode = d.choose("auto_pad", "NOTSET", *["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"] * modes)
    pads = [d.integer(0, size - 1) for size in taps * 2] if mode == "NOTSET" and d.chance(0.7) else None
    d.set(kernel_shape=taps, strides=d.pick([strides, None]), dilations=d.pick([dilations, None]), pads=pads)
    return taps, [d.size(5, 9) for _ in range(rank)]


def positions(d: Draw, taps: list[int], spatial: list[int]) -> list[int]:
    """The output's sizes, under explicit pads."""
    rank = len(taps)
    strides, dilations = (d.attributes.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads = d.attributes.get("pads", [0] * 2 * rank)
    reaches = [spatial[k] + pads[k] + pads[rank + k] - (taps[k] - 1) * dilations[k] - 1 for k in range(rank)]
    return [reach // stride + 1 for reach, stride in zip(reaches, strides)]


def convolution_dims(d: Draw) -> tuple[list[int], list[int]]:
    (taps, spatial), groups = sliding(d, d.pick([1, 2, 2, 3])), d.choose("group", 1, 2, 3)
    if d.op not in ("Conv", "ConvTranspose") and d.attributes.get("auto_pad", "").startswith("SAME"):
        d.attributes.pop("dilations", None)  # neither peer runs the two together
    each, outputs = d.integer(1, 3), d.integer(1, 3)
    return [d.size(1, 2), groups * each, *spatial], [groups * outputs, each, *taps]


@draws("Conv")
def conv(d: Draw) -> None:
    x, w = convolution_dims(d)
    d.data(*x)
    d.data(*w, finite=True)
    d.data(w[0])


@draws("ConvTranspose")
def conv_transpose(d: Draw) -> None:
    x, (outputs, _, *taps) = convolution_dims(d)
    strides = d.attributes.get("strides", [1] * len(taps))
    d.set(output_padding=d.pick([None, [d.integer(0, stride - 1) for stride in strides]]))
    if "pads" not in d.attributes and d.chance(0.25):
        x[2:] = [5] * len(taps)
        d.set(output_shape=[4 * stride + size - d.integer(0, 2) for stride, size in zip(strides, taps)])
    d.data(*x)
    d.data(x[1], outputs // d.attributes.get("group", 1), *taps, finite=True)
    d.data(outputs)


@draws("DeformConv")
def deform_conv(d: Draw) -> None:
    (taps, spatial), groups, fields = sliding(d, 2), d.choose("group", 1, 2), d.choose("offset_group", 1, 2)
    batch, counts = d.size(1, 2), positions(d, taps, spatial)
    d.data(batch, 4, *spatial, finite=True)
    d.data(2, 4 // groups, *taps, finite=True)
    d.data(batch, 2 * fields * math.prod(taps), *counts, within=(-2, 2))
    d.data(2)
    d.data(batch, fields * math.prod(taps), *counts, within=(0, 1))


@draws("Col2Im")
def col_to_im(d: Draw) -> None:
    taps, spatial = sliding(d, d.integer(1, 3))
    d.data(d.size(1, 2), d.size(1, 2) * math.prod(taps), math.prod(positions(d, taps, spatial)))
    d.value(spatial)
    d.value(taps)


@draws("MaxPool AveragePool LpPool")
def pool(d: Draw) -> None:
    d.data(d.size(1, 2), d.size(1, 3), *sliding(d, d.pick([1, 2, 2, 3]))[1])
    d.choose("p", 2, 1, 3)


@draws("GlobalMaxPool GlobalAveragePool GlobalLpPool")
def global_pool(d: Draw) -> None:
    d.data(*d.dims(3, 5))
    d.choose("p", 2, 1, 3)


@draws("MaxUnpool")
def max_unpool(d: Draw) -> None:
    side, dims = d.integer(2, 3), d.dims(3, 4, lo=2)
    d.set(kernel_shape=[side] * (len(dims) - 2), strides=[side] * (len(dims) - 2))
    d.data(*dims)
    d.value(np.arange(math.prod(dims)).reshape(dims) * 2 + d.integer(0, 1))
    d.value([*dims[:2], *(side * dim for dim in dims[2:])])


@draws("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def layer_norm(d: Draw) -> None:
    d.data(*(dims := d.dims(lo=2)))
    d.set(axis=(axis := d.axis(len(dims))), stash_type=d.pick([None, 1]))
    d.data(*dims[axis:], like=d.dtype)
    d.data(*dims[axis:])


@draws("BatchNormalization InstanceNormalization GroupNormalization")
def channel_norm(d: Draw) -> None:
    groups = d.integer(1, 3)
    channels = groups * d.integer(1, 2)
    d.data(d.size(), channels, *d.dims(1, 2, lo=2))
    d.set(num_groups=groups, stash_type=d.pick([None, 1]), spatial=d.pick([None, 1]))
    count = groups if d.op == "GroupNormalization" and d.opset < 21 else channels
    for within in (None, None, None, (0.1, 2)):
        d.data(count, within=within, like=d.dtype, finite=True)
    d.outputs[1:] = [bool(d.flag("training_mode"))] * len(d.outputs[1:])


@draws("LRN LpNormalization MeanVarianceNormalization")
def other_norm(d: Draw) -> None:
    d.data(*d.dims(4, 4, lo=2))
    d.set(size=d.pick([1, 3, 5, 2]), axis=d.axis(4), p=d.pick([None, 1, 2]), axes=d.pick([None, sorted(d.axes(4))]))


@draws("Resize Upsample")
def resize(d: Draw) -> None:
    mode = d.choose("mode", "nearest", "linear", *["cubic"] * (d.opset >= 11))
    d.type_of(d.schema.inputs[0], *FLOATS, *[DType.u8, DType.i8, DType.i32] * (mode != "cubic"))
    forms = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"]
    form = d.choose("coordinate_transformation_mode", *forms, *["half_pixel_symmetric"] * (d.opset >= 19))
    d.choose("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    d.set(cubic_coeff_a=d.pick([None, -0.5]), exclude_outside=d.pick([None, 1]) if mode == "cubic" else None)
    d.set(antialias=d.pick([None, 1]) if mode != "nearest" else None)
    # onnxruntime does not crop an axis that keeps its size, and onnx.reference, which then decides, spreads NaNs.
    finite = mode != "nearest" or form == "tf_crop_and_resize"
    d.data(*(dims := [d.size(1, 2), d.size(1, 2), d.size(2, 8), d.size(2, 8)]), finite=finite)
    d.set(axes=(axes := d.pick([None, [2, 3], [3, 2]]) if d.opset >= 18 else None))
    kept, sized = [] if axes else [1.0, 1.0], d.opset >= 11 and d.chance()
    scales = kept + [d.pick([1.0, 2.0, 1.5, 3.0, *[0.5, 0.75] * (d.op == "Resize")]) for _ in range(2)]
    if d.opset >= 11:
        region = [0.0] * len(kept) + [0.13, -0.21] + kept + [0.87, 1.09]
        d.value(region if form == "tf_crop_and_resize" else [], form == "tf_crop_and_resize")
    if sized or d.opset < 9:
        d.setting("scales", ([] if d.opset < 13 else None) if sized else scales)
    else:
        d.value(scales, True)
    d.value([*dims[: len(kept)], d.size(1, 9), d.size(1, 9)], sized)
    d.choose("keep_aspect_ratio_policy", "stretch", *["not_larger", "not_smaller"] * bool(sized and axes))


@draws("GridSample")
@draws("GridSample", "com.microsoft")
def grid_sample(d: Draw) -> None:
    linear, cubic = ("linear", "cubic") if d.opset >= 20 else ("bilinear", "bicubic")
    rank = 2 if d.choose("mode", linear, "nearest", cubic) == cubic or d.opset < 20 else d.integer(2, 3)
    d.choose("padding_mode", "zeros", "border", "reflection")
    d.type_of(d.schema.inputs[0], *FLOATS)  # ONNX does not say how a sample of integers is rounded
    d.data(batch := d.size(1, 2), d.size(1, 2), *d.dims(rank, rank), finite=True)
    d.data(batch, *d.dims(rank, rank), rank, within=(-1.6, 1.6), like=d.dtype)


@draws("AffineGrid")
def affine_grid(d: Draw) -> None:
    batch, rank = d.size(), d.integer(2, 3)
    d.data(batch, rank, rank + 1, finite=True)
    d.value([batch, 2, *d.dims(rank, rank)])


@draws("RoiAlign")
def roi_align(d: Draw) -> None:
    batch, count = d.size(1, 2), d.size(1, 3)
    d.data(batch, d.size(1, 2), d.size(4, 8), d.size(4, 8), finite=True)
    d.value([[0.3 + k, 0.1 - k, 3.4 + 2 * k, 2.7 + k] for k in range(count)])
    d.data(count, within=(0, batch - 1))
    d.choose("mode", "avg", "max")
    d.set(coordinate_transformation_mode=d.pick([None, "half_pixel", "output_half_pixel"]))
    d.set(output_height=d.integer(1, 3), output_width=d.integer(1, 3), sampling_ratio=d.integer(0, 2))


@draws("MaxRoiPool")
def max_roi_pool(d: Draw) -> None:
    batch, count = d.size(1, 2), d.size(1, 4)
    d.data(batch, d.size(1, 2), d.size(3, 8), d.size(3, 8), finite=True)
    d.value([[k % batch, 0.5 + k, 1.25 - k, 3.5 + 2 * k, 2.75 + k] for k in range(count)])
    d.set(pooled_shape=[d.integer(1, 3), d.integer(1, 3)])


@draws("NonMaxSuppression")
def suppression(d: Draw) -> None:
    batch, count = d.size(1, 2), d.size(1, 9)
    d.data(batch, count, 4, within=(0.1, 2))
    d.data(batch, d.size(1, 3), count, within=(0, 1))
    d.value([d.size(0, 4)])
    d.value([d.pick([0.1, 0.4])])
    d.value([d.pick([0.2, 0.5])])


@draws("Attention")
def attention(d: Draw) -> None:
    batch, count, new, past, width, deep = d.size(1, 2), d.size(), d.size(), d.size(0), d.integer(1, 5), d.integer(1, 5)
    shared, merged, cached = d.integer(1, 2), d.chance(), d.chance(0.4)
    heads, keys = shared * d.integer(1, 2), new + past * cached
    d.set(q_num_heads=heads if merged else None, kv_num_heads=shared if merged else None)
    for h, length, size in ((heads, count, width), (shared, new, width), (shared, new, deep)):
        d.data(*((batch, length, h * size) if merged else (batch, h, length, size)), like=d.dtype, finite=True)
    d.data(*d.broadcasting([batch, heads]), count, keys, like=d.pick([DType.bool, d.dtype]), finite=True)
    for size in (width, deep):
        d.data(batch, shared, past, size, given=cached, finite=True)
    d.data(batch, within=(1, keys), given=not cached and d.chance(0.4))
    d.set(qk_matmul_output_mode=d.integer(0, 3), softmax_precision=d.pick([None, 1]))
    d.set(left_window_size=d.pick([None, 0, 2]), right_window_size=d.pick([None, None, 1]))
    d.outputs[1:3] = [cached, cached]


@draws("RotaryEmbedding")
def rotary(d: Draw) -> None:
    batch, count, heads, half = d.size(1, 2), d.size(), d.integer(1, 3), d.integer(1, 3)
    merged, part, indexed = d.chance(), d.chance(), d.chance()
    d.data(*((batch, count, heads * (2 * half + 2 * part)) if merged else (batch, heads, count, 2 * half + 2 * part)))
    d.set(num_heads=heads if merged else None, rotary_embedding_dim=2 * half if part else None)
    for _ in range(2):
        d.data(*((9,) if indexed else (batch, count)), half, within=(-1, 1))
    d.data(batch, count, within=(0, 8), given=indexed)


def recurrence(d: Draw, functions: int) -> tuple[int, int]:
    """Draw a recurrent layer's attributes, and return its number of directions and its hidden size."""
    count = 1 + (d.choose("direction", "forward", "reverse", "bidirectional") == "bidirectional")
    d.set(hidden_size=(hidden := d.integer(1, 4)))
    if d.chance(0.4):
        names = [d.pick(list(_ACTIVATIONS)) for _ in range(functions * count)]
        alphas, betas = ([d.pick([0.3, 0.6]) for name in names if _ACTIVATIONS[name] >= k] or None for k in (1, 2))
        d.set(activations=names, activation_alpha=alphas, activation_beta=betas)
    return count, hidden


@draws("RNN GRU LSTM")
def recurrent(d: Draw) -> None:
    gates, functions = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[d.op]
    (count, hidden), (steps, batch, width) = recurrence(d, functions), d.dims(3, 3)
    batch_first, small = d.choose("layout", *[0] * 6, 1), (-0.7, 0.7)
    d.data(*((batch, steps) if batch_first else (steps, batch)), width, finite=True)
    d.data(count, gates * hidden, width, within=small)
    d.data(count, gates * hidden, hidden, within=small)
    d.data(count, 2 * gates * hidden, within=small)
    d.data(batch, within=(1, steps), given=d.chance(0.3))
    for _ in range(2):
        d.data(*((batch, count) if batch_first else (count, batch)), hidden, within=small)
    d.data(count, 3 * hidden, within=small)


@draws("DFT")
def dft(d: Draw) -> None:
    dims, inverse, onesided = d.dims(2, 3, lo=2), d.flag("inverse"), d.flag("onesided")
    d.data(*dims, 1 + inverse if onesided else d.integer(1, 2), finite=True)
    d.value(d.size(2, 9))
    d.setting("axis", d.integer(1, len(dims) - 1), fixed=True)


@draws("STFT")
def stft(d: Draw) -> None:
    length, windowed = d.size(2), d.chance()
    d.data(d.size(1, 2), d.size(8, 20), 1 if d.flag("onesided", 1) else d.integer(1, 2), finite=True)
    d.value(d.size(1, 3))
    d.data(length, given=windowed, finite=True)
    d.value(length, None if windowed else True)


@draws("MelWeightMatrix")
def mel(d: Draw) -> None:
    d.value(d.size(2))
    d.value(d.size(16, 40))
    d.value(8192)
    d.value(20)
    d.value(d.pick([3000, 4000]))
    d.set(output_datatype=d.pick([None, d.code(DType.f32, DType.f64)]))


@draws("CausalConvWithState")
def causal_conv(d: Draw) -> None:
    batch, channels, taps, dilation = d.size(1, 2), d.integer(1, 4), d.integer(2, 4), d.choose("dilation", 1, 2)
    d.data(batch, channels, d.size(), finite=True)
    d.data(channels, 1, taps, finite=True)
    d.data(channels)
    d.data(batch, channels, (taps - 1) * dilation, finite=True)
    d.choose("activation", "none", "silu")
