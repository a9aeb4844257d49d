"""The cases of bench/cliffs.py: every family of op, at the sizes at which networks use it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from onnx import helper, numpy_helper, parser


@dataclass(frozen=True)
class Case:
    """`nodes` is ONNX text that ends in `y`. A tensor is `name: dims`, where `h=56` is a symbol that will be 56.

    It holds noise between -1 and 1, or with `<9` after its dims, integers below 9.
    """

    name: str
    nodes: str
    inputs: str
    weights: str = ""
    channels_last: bool = False  # whether the images come and go as they lie between convolutions

    def scaled(self, times: int) -> "Case":
        """With its first symbol, which is mostly a batch or a count of rows, so many times as large."""
        symbol = re.search(r"(\w+)=", self.inputs)[1]
        return replace(
            self, inputs=re.sub(rf"\b{symbol}=(\d+)", lambda x: f"{symbol}={times * int(x[1])}", self.inputs)
        )

    def _tensors(self, text: str) -> Iterator[tuple[str, list[int | str], np.ndarray]]:
        random = np.random.default_rng(len(text))
        for tensor in filter(None, text.split(";")):
            name, _, rest = tensor.strip().partition(": ")
            dims, _, bound = rest.partition("<")
            sizes = [int(dim.rpartition("=")[2]) for dim in dims.split()]
            value = random.integers(int(bound), size=sizes) if bound else 2 * random.random(sizes, np.float32) - 1
            yield name, [dim.rpartition("=")[0] or int(dim) for dim in dims.split()], value

    def build(self) -> tuple[bytes, dict[str, np.ndarray]]:
        """The model, and its inputs."""
        graph = parser.parse_graph(f"g () => () {{ {self.nodes.replace(';', ' ')} }}")
        nodes, ports, feeds, result = list(graph.node), [], {}, "y"
        for name, dims, value in self._tensors(self.inputs):
            if self.channels_last and name.startswith("x"):
                last = value.ndim - 1
                nodes.insert(0, helper.make_node("Transpose", [f"{name}_"], [name], perm=[0, last, *range(1, last)]))
                name, dims, value = f"{name}_", [dims[0], *dims[2:], dims[1]], np.moveaxis(value, 1, -1).copy()
            ports.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), dims))
            feeds[name] = value
        if self.channels_last:
            nodes.append(helper.make_node("Transpose", ["y"], [result := "y_"], perm=[0, *range(2, last + 1), 1]))
        weights = [
            numpy_helper.from_array(x / np.float32(np.sqrt(x.size / min(x.shape[0], x.shape[-1] * 64))), name)
            for name, _, x in self._tensors(self.weights)
        ]
        graph = helper.make_graph(nodes, "case", ports, [helper.make_empty_tensor_value_info(result)], weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
        return model.SerializeToString(), feeds


def ints(name: str, *values: int) -> str:
    return f"{name} = Constant<value_ints={list(values)}>();"


def floats(name: str, *values: float) -> str:
    return f"{name} = Constant<value_floats={list(map(float, values))}>();"


def image(channels: int, *sizes: int, name: str = "x", batch: int = 1) -> str:
    return f"{name}: n={batch} {channels} " + " ".join(
        f"{axis}={size}" for axis, size in zip("whd"[::-1][-len(sizes) :], sizes)
    )


def conv(
    name: str, a: int, b: int, taps: int, *sizes: int, stride: int = 1, groups: int = 1, dilation: int = 1
) -> Case:
    rank, pad = len(sizes), dilation * (taps // 2)
    options = f"strides={[stride] * rank}, pads={[pad] * 2 * rank}, dilations={[dilation] * rank}, group={groups}"
    weights = f"k: {b} {a // groups}{f' {taps}' * rank}; b: {b}"
    return Case(name, f"c = Conv<{options}>(x, k, b); y = Relu(c)", image(a, *sizes), weights)


def deconv(name: str, a: int, b: int, taps: int, stride: int, *sizes: int) -> Case:
    options = f"strides={[stride] * len(sizes)}, pads={[(taps - stride) // 2] * 2 * len(sizes)}"
    weights = f"k: {a} {b}{f' {taps}' * len(sizes)}; b: {b}"
    return Case(name, f"y = ConvTranspose<{options}>(x, k, b)", image(a, *sizes), weights)


def pool(name: str, op: str, taps: int, stride: int, channels: int, *sizes: int) -> Case:
    rank = len(sizes)
    options = f"kernel_shape={[taps] * rank}, strides={[stride] * rank}, pads={[(taps - 1) // 2] * 2 * rank}"
    return Case(name, f"y = {op}<{options}>(x)", image(channels, *sizes))


def resize(name: str, mode: str, scale: float, channels: int, size: int) -> Case:
    nodes = floats("s", 1, 1, scale, scale) + f'y = Resize<mode="{mode}">(x, , s)'
    return Case(name, nodes, image(channels, size, size))


def recurrent(name: str, op: str, size: int, batch: int, steps: int, options: str = "") -> Case:
    gates, ways = {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * size, 1 + ("bidirectional" in options)
    weights = f"k: {ways} {gates} {size}; r: {ways} {gates} {size}; b: {ways} {2 * gates}"
    return Case(name, f"y = {op}<hidden_size={size}{options}>(x, k, r, b)", f"x: t={steps} n={batch} {size}", weights)


def product(name: str, m: int, n: int, k: int) -> Case:
    return Case(name, "p = MatMul(x, k); y = Add(p, b)", f"x: m={m} {k}", f"k: {k} {n}; b: {n}")


def transpose(name: str, dims: str, *order: int) -> Case:
    return Case(name, f"y = Transpose<perm={list(order)}>(x)", f"x: {dims}")


def top_k(name: str, dims: str, count: int, axis: int = -1) -> Case:
    return Case(name, ints("k", count) + f"v, y = TopK<axis={axis}>(x, k)", f"x: {dims}")


def suppression(name: str, boxes: int, classes: int, least: float) -> Case:
    nodes = ints("most", 200) + floats("overlap", 0.5) + floats("least", least) + floats("scale", 300, 300, 60, 60)
    nodes += (
        "a = Abs(x); boxes = Mul(a, scale); y = NonMaxSuppression<center_point_box=1>(boxes, s, most, overlap, least)"
    )
    return Case(name, nodes, f"x: 1 m={boxes} 4; s: 1 {classes} m={boxes}")


_ROWS, _AXIS = "x: m=2048 1024", "a = Constant<value_int={}>();"
_IMAGES = [  # each runs in both layouts
    conv("conv_3x3", 64, 64, 3, 112, 112),
    conv("conv_3x3_deep", 512, 512, 3, 14, 14),
    conv("conv_3x3_stride_2", 64, 128, 3, 112, 112, stride=2),
    conv("conv_3x3_dilated", 128, 128, 3, 56, 56, dilation=2),
    conv("conv_1x1", 96, 192, 1, 112, 112),
    conv("conv_stem", 3, 64, 7, 448, 448, stride=2),
    conv("conv_3_to_32", 3, 32, 3, 360, 320),
    conv("conv_3_to_3", 3, 3, 5, 512, 512),
    conv("conv_32_outputs", 96, 32, 3, 180, 160),
    conv("conv_3_outputs", 64, 3, 3, 360, 320),
    conv("conv_grouped", 256, 256, 3, 56, 56, groups=32),
    conv("conv_depthwise_3x3", 144, 144, 3, 112, 112, groups=144),
    conv("conv_depthwise_5x5_stride_2", 144, 144, 5, 112, 112, stride=2, groups=144),
    conv("conv_depthwise_7x7", 96, 96, 7, 112, 112, groups=96),
    conv("conv_1d", 64, 64, 7, 8000, dilation=3),
    conv("conv_1d_depthwise", 512, 512, 31, 2000, groups=512),
    conv("conv_3d", 32, 32, 3, 24, 24, 24),
    conv("conv_3d_16_outputs", 16, 16, 3, 32, 32, 32),
    deconv("deconv_2x2", 128, 64, 2, 2, 80, 80),
    deconv("deconv_4x4", 64, 32, 4, 2, 80, 80),
    deconv("deconv_3_outputs", 64, 3, 4, 2, 128, 128),
    deconv("deconv_1d", 128, 64, 16, 8, 1000),
    deconv("deconv_3d", 64, 32, 2, 2, 20, 20, 20),
    pool("max_pool_3x3", "MaxPool", 3, 2, 64, 224, 224),
    pool("max_pool_2x2", "MaxPool", 2, 2, 64, 224, 224),
    pool("max_pool_5x5", "MaxPool", 5, 1, 256, 40, 40),
    pool("max_pool_3d", "MaxPool", 2, 2, 32, 48, 48, 48),
    pool("average_pool_3x3", "AveragePool", 3, 1, 192, 70, 70),
    Case("global_pool", "y = GlobalAveragePool(x)", image(1024, 14, 14, batch=16)),
    resize("resize_nearest", "nearest", 2, 64, 112),
    resize("resize_linear", "linear", 2, 64, 112),
    resize("resize_linear_down", "linear", 0.4, 3, 1280),
    resize("resize_cubic", "cubic", 2, 3, 384),
    Case("pad_zeros", ints("p", 0, 0, 3, 3, 0, 0, 3, 3) + "y = Pad(x, p)", image(64, 200, 200)),
    Case("pad_reflect", ints("p", 0, 0, 3, 3, 0, 0, 3, 3) + 'y = Pad<mode="reflect">(x, p)', image(64, 200, 200)),
    Case("grid_sample", "y = GridSample(x, g)", image(32, 160, 160) + "; g: n=1 p=160 q=160 2"),
    Case("space_to_depth", "y = SpaceToDepth<blocksize=2>(x)", image(32, 256, 256)),
    Case("depth_to_space", 'y = DepthToSpace<blocksize=2, mode="CRD">(x)', image(128, 128, 128)),
    Case("pixel_shuffle", 'y = DepthToSpace<blocksize=3, mode="CRD">(x)', image(27, 270, 240)),
    Case("concat_channels", "y = Concat<axis=1>(x, x2)", f"{image(64, 160, 160)}; {image(32, 160, 160, name='x2')}"),
    Case("group_norm", "y = GroupNormalization<num_groups=32>(x, s, b)", image(320, 80, 80), "s: 320; b: 320"),
    Case("instance_norm", "y = InstanceNormalization(x, s, b)", image(32, 256, 256), "s: 32; b: 32"),
    Case("local_response_norm", "y = LRN<size=5>(x)", image(96, 55, 55)),
    Case("softmax_channels", "y = Softmax<axis=1>(x)", image(21, 256, 256)),
    Case("prelu", "y = PRelu(x, s)", image(64, 200, 200), "s: 64 1 1"),
]
_OTHERS = [
    product("product", 384, 768, 768),
    product("product_odd_n", 384, 1001, 768),
    product("product_few_columns", 16384, 10, 256),
    product("product_short_k", 16384, 128, 12),
    product("product_one_row", 1, 4096, 2048),
    Case("product_batched", "y = MatMul(x, z)", "x: n=48 m=128 64; z: n=48 64 m=128"),
    Case("product_small_batched", "y = MatMul(x, z)", "x: n=2048 27 16; z: n=2048 16 27"),
    Case("product_weight_first", "y = MatMul(k, x)", "x: n=16 196 m=384", "k: 256 196"),
    Case("product_transposed", "y = Gemm<transA=1, transB=1>(x, z)", "x: k=512 m=512; z: n=512 k=512"),
    Case(
        "attention",
        "t = Transpose<perm=[0,1,3,2]>(k); s = MatMul(q, t); p = Softmax(s); y = MatMul(p, v)",
        "; ".join(f"{name}: n=1 12 t=384 64" for name in "qkv"),
    ),
    recurrent("rnn", "RNN", 256, 1, 400),
    recurrent("gru", "GRU", 256, 1, 200),
    recurrent("gru_reset_late", "GRU", 512, 1, 100, ", linear_before_reset=1"),
    recurrent("lstm", "LSTM", 256, 1, 200),
    recurrent("lstm_small", "LSTM", 64, 1, 1000),
    recurrent("lstm_both_ways", "LSTM", 256, 1, 100, ', direction="bidirectional"'),
    recurrent("lstm_batch", "LSTM", 256, 16, 50),
    Case("add", "y = Add(x, z)", f"{_ROWS}; z: m=2048 1024"),
    Case("gelu", "y = Gelu(x)", _ROWS),
    Case("mish", "y = Mish(x)", _ROWS),
    Case("sine", "y = Sin(x)", _ROWS),
    Case("power", "a = Exp(x); y = Pow(a, z)", "x: m=512 1024; z: m=512 1024"),
    Case("where", "c = Less(x, z); y = Where(c, x, z)", f"{_ROWS}; z: 1024"),
    Case("softmax", "y = Softmax(x)", _ROWS),
    Case("softmax_short", "y = Softmax(x)", "x: m=200000 8"),
    Case("log_softmax", "y = LogSoftmax(x)", "x: m=64 32000"),
    Case("layer_norm", "y = LayerNormalization(x, s, b)", _ROWS, "s: 1024; b: 1024"),
    Case("sum_rows", ints("a", 1) + "y = ReduceSum(x, a)", "x: m=4096 1024"),
    Case("sum_columns", ints("a", 0) + "y = ReduceSum(x, a)", "x: m=4096 1024"),
    Case("max_all", "y = ReduceMax(x)", "x: m=4096 1024"),
    Case("argmax_rows", "y = ArgMax<axis=1>(x)", "x: m=128 32000"),
    Case("argmax_channels", "y = ArgMax<axis=1>(x)", image(21, 384, 384)),
    Case("cumsum_rows", _AXIS.format(1) + "y = CumSum(x, a)", _ROWS),
    Case("cumsum_outer", _AXIS.format(0) + "y = CumSum(x, a)", _ROWS),
    transpose("transpose", "m=1500 n=1500", 1, 0),
    transpose("transpose_heads", "n=8 t=384 12 64", 0, 2, 1, 3),
    transpose("transpose_to_planes", "n=1 h=720 w=1280 3", 0, 3, 1, 2),
    transpose("transpose_to_pixels", "n=1 3 h=720 w=1280", 0, 2, 3, 1),
    transpose("transpose_small", "n=40000 7 8", 0, 2, 1),
    Case("concat_rows", "y = Concat<axis=0>(x, z)", f"{_ROWS}; z: n=512 1024"),
    Case("concat_columns", "y = Concat<axis=1>(x, z)", "x: m=2048 a=700; z: m=2048 b=300"),
    Case("concat_narrow", "y = Concat<axis=1>(x, z, u)", "x: m=200000 4; z: m=200000 1; u: m=200000 2"),
    Case(
        "slice_strided",
        ints("s", 0, 0) + ints("e", 9999, 9999) + ints("a", 2, 3) + ints("t", 2, 2) + "y = Slice(x, s, e, a, t)",
        image(16, 512, 512),
    ),
    Case("tile", ints("r", 2, 4) + "y = Tile(x, r)", "x: m=1024 n=250"),
    Case("gather_rows", "y = Gather(x, i)", "x: 8000 768; i: m=3000<8000"),
    Case("gather_last_axis", "y = Gather<axis=1>(x, i)", f"{_ROWS}; i: n=700<1024"),
    Case("gather_elements", "y = GatherElements<axis=1>(x, i)", f"{_ROWS}; i: m=2048 n=512<1024"),
    Case("gather_points", "y = GatherND(x, i)", "x: 512 512 4; i: m=200000 2<512"),
    Case(
        "scatter_rows_add",
        'y = ScatterND<reduction="add">(x, i, u)',
        "x: n=10000 64; i: m=40000 1<10000; u: m=40000 64",
    ),
    Case(
        "scatter_elements_add",
        'y = ScatterElements<axis=1, reduction="add">(x, i, u)',
        f"{_ROWS}; i: m=2048 n=256<1024; u: m=2048 n=256",
    ),
    Case(
        "scatter_elements_max",
        'y = ScatterElements<reduction="max">(x, i, u)',
        "x: n=10000 64; i: m=10000 64<10000; u: m=10000 64",
    ),
    Case("one_hot", ints("d", 1000) + floats("v", 0, 1) + "y = OneHot(i, d, v)", "i: m=2048<1000"),
    Case("nonzero", floats("t", 0.8) + "c = Less(t, x); y = NonZero(c)", "x: m=1000 n=1000"),
    top_k("top_k_vocabulary", "n=32 50000", 50),
    top_k("top_k_experts", "n=8192 64", 4),
    top_k("top_k_boxes", "n=1 m=200000", 1000),
    top_k("sort", "n=64 2000", 2000),
    suppression("nms", 8400, 80, 0.9),
    suppression("nms_one_class", 20000, 1, -0.5),
    Case(
        "roi_align",
        floats("o", 0, 0, 25, 25) + floats("s", 25, 25, 25, 25) + "a = Abs(r); m = Mul(a, s); boxes = Add(m, o);"
        "y = RoiAlign<output_height=7, output_width=7, sampling_ratio=2>(x, boxes, i)",
        image(256, 50, 50) + "; r: m=100 4; i: m=100<1",
    ),
    Case("dft", "y = DFT<onesided=1>(x)", "x: n=256 1024 1"),
]
CASES = [*_IMAGES, *(replace(x, name=f"{x.name}/nhwc", channels_last=True) for x in _IMAGES), *_OTHERS]
