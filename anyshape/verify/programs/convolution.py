"""Convolutions."""

from __future__ import annotations

from anyshape.compiler.dtype import DType
from anyshape.verify.programs.matmul import in_fp8, quantized, small_integers
from anyshape.verify.programs.sample import Outputs, sample
from anyshape.verify.sketch import Sketch, Term


def convolved(
    g: Sketch, x: Term, channels: int, taps: int, stride: int = 1, groups: int = 1, dilation: int = 1
) -> Term:
    depth, rank = x.dims[1], x.rank - 2
    assert isinstance(depth, int)
    w = g.weight(channels, depth // groups, *[taps] * rank, terms=depth // groups * taps**rank)
    strides, dilations, pads = [stride] * rank, [dilation] * rank, [taps // 2 * dilation] * 2 * rank
    return g.Conv(x, w, g.weight(channels), group=groups, strides=strides, dilations=dilations, pads=pads)


@sample("f32", "f16", "bf16", "to_fp16", c=64, o=64, taps=3)
@sample("f32", "f16", c=64, o=128, taps=3, stride=2)
@sample("f32", "f16", c=64, o=96, taps=1)
@sample("f32", "f16", c=64, o=32, taps=1, stride=2)
@sample("f32", "f16", "to_fp16", c=3, o=64, taps=7, stride=2)
@sample("f32", "f16", "f64", c=5, o=7, taps=3)
@sample("f32", "f16", c=8, o=16, taps=3, dilation=2)
@sample("f32", "f16", c=64, o=64, taps=3, groups=4)
@sample("to_fp16", c=128, o=128, taps=3, groups=32)
@sample("f16", c=32, o=3, taps=9)
@sample("to_fp16", c=20, o=16, taps=3)
@sample("f32", c=6, o=9, taps=2, groups=3)
@sample("f32", "f16", c=32, o=32, taps=3, groups=32)
@sample("f32", c=5, o=5, taps=5, stride=2, groups=5)
@sample("f32", "f16", c=4, o=8, taps=3, groups=4)
def conv(g: Sketch, c: int, o: int, taps: int, stride: int = 1, groups: int = 1, dilation: int = 1) -> Outputs:
    return g.Relu(convolved(g, g.input("batch", c, "h", "w"), o, taps, stride, groups, dilation))


@sample("f32", "to_fp16", c=48, taps=7)
@sample("f16", c=96, taps=3, stride=2)
def depthwise_channels_last(g: Sketch, c: int, taps: int, stride: int = 1) -> Outputs:
    x = g.input("batch", "h", "w", c).transpose(0, 3, 1, 2)
    return g.Relu(convolved(g, x, c, taps, stride, groups=c)).transpose(0, 2, 3, 1)


@sample("f32", "f16")
def conv_1d(g: Sketch) -> Outputs:
    return g.Gelu(convolved(g, g.input("batch", 16, "n"), 24, 5, stride=2))


@sample("f32", "to_fp16")
def conv_3d(g: Sketch) -> Outputs:
    return convolved(g, g.input(1, 3, "d", "h", "w"), 4, 3)


@sample("f16")
def conv_3d_strided(g: Sketch) -> Outputs:
    return convolved(g, g.input("batch", 16, "d", 5, "w"), 40, 3, stride=2)


@sample("to_fp16")
def conv_of_samples(g: Sketch) -> Outputs:
    return convolved(g, g.input("batch", 1, "n"), 32, 10, stride=5)


@sample("f32", "f16")
def conv_with_given_weights(g: Sketch) -> Outputs:
    return g.Conv(g.input("batch", 8, "h", "w"), g.input(16, 8, 3, 2), auto_pad="SAME_UPPER", strides=[2, 1])


@sample("f32", "f16")
def patch_embedding(g: Sketch) -> Outputs:
    y = g.Conv(g.input("batch", 3, "h", "w"), g.weight(32, 3, 4, 4, terms=48), strides=[4, 4])
    return y.reshape(y.size(0), 32, y.size(2) * y.size(3)).transpose(0, 2, 1)


@sample("f32", "f16")
def conv_transpose(g: Sketch) -> Outputs:
    return g.ConvTranspose(g.input("batch", 8, "h", "w"), g.weight(8, 6, 4, 4, terms=32), strides=[2, 2], pads=[1] * 4)


@sample("u8")
def integer_conv(g: Sketch) -> Outputs:
    return g.ConvInteger(g.input("batch", 6, "h", "w") * 25, g.weight(10, 6, 3, 3), g.constant(7), pads=[1] * 4)


@sample("u8")
def integer_stem(g: Sketch) -> Outputs:
    x, w = g.input("batch", 3, "h", "w") * 25, g.weight(32, 3, 7, 5, dtype=DType.i8) * 14
    return g.ConvInteger(x, w, pads=[3, 2, 3, 2], strides=[2, 2])


@sample("u8")
def quantized_conv(g: Sketch) -> Outputs:
    x = g.input("batch", "h", "w", 32) * 28
    y = g.ConvInteger(x.transpose(0, 3, 1, 2), g.weight(32, 32, 3, 3, dtype=DType.i8) * 14, pads=[1] * 4)
    return quantized(g, y.cast(DType.f32).transpose(0, 2, 3, 1), 2**10, DType.u8)


@sample()
def quantized_fp8_conv(g: Sketch) -> Outputs:
    x = in_fp8(g, small_integers(g, g.input("batch", "h", "w", 32)), g.constant(0.5)).transpose(0, 3, 1, 2)
    w = in_fp8(g, small_integers(g, g.weight(32, 32, 3, 3)), g.constant([0.25, 1] * 16), axis=0)
    y = g.Conv(x, w, pads=[1] * 4) + 0.3  # which keeps it off the ties, since Winograd's sums are not exact
    return in_fp8(g, g.Relu(y).transpose(0, 2, 3, 1), g.constant(1)).cast(DType.i32)


@sample("f32", "to_fp16")
def bottleneck(g: Sketch) -> Outputs:
    x = g.MaxPool(g.Relu(convolved(g, g.input("batch", 3, "h", "w"), 64, 3)), kernel_shape=[2, 2], strides=[2, 2])
    y = g.Relu(convolved(g, g.Relu(convolved(g, x, 16, 1)), 16, 3))
    return g.Flatten(g.GlobalAveragePool(g.Relu(convolved(g, y, 64, 1) + x))) @ g.weight(64, 10, terms=64)


@sample()
def squeeze_and_excite(g: Sketch) -> Outputs:
    x = convolved(g, g.input("batch", 8, "h", "w"), 8, 3, groups=8)
    return g.Concat(x * g.Sigmoid(convolved(g, g.GlobalAveragePool(x), 8, 1)), x, axis=1)


@sample("f32", "to_fp16", groups=4)
@sample(groups=1)
def group_norm_between_convs(g: Sketch, groups: int) -> Outputs:
    x = g.MaxPool(convolved(g, g.input("batch", 3, "h", "w"), 24, 3), kernel_shape=[2, 2], pads=[1, 1, 0, 0])
    y = g.InstanceNormalization(
        g.Reshape(x, g.constant([0, groups, -1], DType.i64)), g.weight(groups), g.weight(groups)
    )
    return convolved(g, g.Tanh(g.Reshape(y, g.Shape(x)) * g.weight(24, 1, 1)), 8, 1)


@sample("f32", "f16", "to_fp16")
def joined_in_place(g: Sketch) -> Outputs:
    """A densely connected block, whose layers read and write parts of one buffer."""
    parts = [convolved(g, g.input("batch", 16, "h", "w"), 32, 1)]
    for _ in range(2):
        parts.append(g.Relu(convolved(g, g.Concat(*parts, axis=1), 16, 3)))
    return convolved(g, g.Concat(*parts, g.MaxPool(parts[1], kernel_shape=[3, 3], pads=[1] * 4), axis=1), 8, 1)


@sample(mode="nearest")
@sample(mode="linear")
def upsample_and_join(g: Sketch, mode: str) -> Outputs:
    """The sizes that are added may broadcast, and those that are joined agree only by a guard."""
    x = convolved(g, g.input("batch", 3, "h", "w"), 40, 3)
    y = g.Resize(convolved(g, x, 32, 3, stride=2), None, g.constant([1, 1, 2, 2], DType.f32), mode=mode)
    return convolved(g, g.Concat(y + convolved(g, x, 32, 1), x, axis=1), 8, 1)
