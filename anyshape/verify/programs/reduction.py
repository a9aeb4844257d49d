"""Reductions, norms and pooling."""

from __future__ import annotations

from anyshape.compiler.dtype import DType
from anyshape.verify.programs.sample import Outputs, sample
from anyshape.verify.sketch import Sketch


@sample("f32", "f16", "f64", "i32", launches=1, axis=2)
@sample("f32", "bf16", launches=1, axis=1)
@sample("f32", "i64", launches=1, axis=0)
def sum_(g: Sketch, axis: int) -> Outputs:
    return g.ReduceSum(g.input("a", "b", "c"), [axis], keepdims=0)


@sample("f32", "f16", launches=1)
def mean_of_everything(g: Sketch) -> Outputs:
    return g.ReduceMean(g.Abs(g.input("rows", "n")))


@sample(launches=1)
def sum_of_outer_and_inner_axes(g: Sketch) -> Outputs:
    return g.ReduceSum(g.input("a", 5, "c"), [0, 2])


@sample("f32", "f16", "i8", "bool")
def extremes(g: Sketch) -> Outputs:
    x = g.input("rows", "n")
    return [g.ReduceMax(x, [1]), g.ReduceMin(x, [0])]


@sample()
def other_reductions(g: Sketch) -> Outputs:
    x = g.input("rows", "n")
    return [g.ReduceProd(x * 0.05 + 1, [1]), g.ReduceL1(x, [1]), g.ReduceL2(x, [1]), g.ReduceLogSumExp(x, [1])]


@sample("f32", "i32")
def argmax(g: Sketch) -> Outputs:
    x = g.input("rows", "n")
    return [g.ArgMax(x, axis=1), g.ArgMin(x, axis=0, select_last_index=1)]


@sample("f32", "f16", "bf16", launches=1, axis=2)
@sample(launches=1, axis=1)
def softmax(g: Sketch, axis: int) -> Outputs:
    return g.Softmax(g.input("batch", "rows", "n") * 4, axis=axis)


@sample(launches=1)
def log_softmax_of_a_vocabulary(g: Sketch) -> Outputs:
    return g.LogSoftmax(g.input("rows", 20011))


@sample("f32", "f16", "bf16", launches=1, width=768)
@sample("f32", "f16", launches=1, width=37)
def residual_layer_norm(g: Sketch, width: int) -> Outputs:
    x = g.input("batch", "seq", width) + g.input("batch", "seq", width)
    return [g.LayerNormalization(x, g.weight(width), g.weight(width)), x]


@sample(launches=1)
def layer_norm_spelled_out(g: Sketch) -> Outputs:
    x = g.input("rows", "n") + 30
    centred = x - g.ReduceMean(x, [1])
    return centred / g.Sqrt(g.ReduceMean(g.Pow(centred, 2), [1]) + 1e-2)


@sample("f32", "f16", launches=1)
def rms_norm(g: Sketch) -> Outputs:
    return g.RMSNormalization(g.input("batch", "seq", 72), g.weight(72))


@sample("f32", "f16")
def group_norm(g: Sketch) -> Outputs:
    return g.GroupNormalization(g.input("batch", 12, "h", "w"), g.weight(12), g.weight(12), num_groups=3)


@sample()
def instance_norm(g: Sketch) -> Outputs:
    return g.InstanceNormalization(g.input("batch", 3, "n"), g.weight(3), g.weight(3))


@sample("f32", "f16", groups=4)
@sample("f16", groups=16)
def group_norm_channels_last(g: Sketch, groups: int) -> Outputs:
    x = g.input("batch", "h", "w", 16).transpose(0, 3, 1, 2) + 10
    return g.GroupNormalization(x, g.weight(16), g.weight(16), num_groups=groups).transpose(0, 2, 3, 1)


@sample()
def masked_mean(g: Sketch) -> Outputs:
    mask = g.Unsqueeze(g.input("batch", "seq", dtype=DType.i64, name="mask").cast(DType.f32), [2])
    return g.ReduceSum(g.input("batch", "seq", 20) * mask, [1]) / g.Max(g.ReduceSum(mask, [1]), 1e-9)


@sample()
def centre_rows_and_columns(g: Sketch) -> Outputs:
    x = g.input("n", "n")
    return x - g.ReduceMean(x, [0]) - g.ReduceMax(x, [1]).transpose(1, 0) * g.ReduceMin(x, [1])


@sample("f32", "f16", "u8")
def max_pool(g: Sketch) -> Outputs:
    return g.MaxPool(g.input("batch", 3, "h", "w"), kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])


@sample()
def average_pool(g: Sketch) -> Outputs:
    return g.AveragePool(g.input(2, 3, "h", "w"), kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1], ceil_mode=1)


@sample("f32", "f16", launches=1)
def global_average_pool(g: Sketch) -> Outputs:
    return g.GlobalAveragePool(g.Relu(g.input("batch", 6, "h", "w")))
