"""Each kind of node, forward and backward, with its meaning in NumPy. test_against_torch.py has them in PyTorch."""

import itertools
import math

import numpy as np
from graph.checking import Case

from anyshape.graph import Graph, PointwiseAttributes, PointwiseMode, ReductionMode, ResampleMode

CASES = {}

# Products

CASES["matmul"] = Case(
    [(2, 1, 5, 7), (3, 7, 4)], [(1, 1, 3, 2), (2, 2, 1)], lambda g, dy, a, b: [g.matmul(a, b)], np.matmul
)


def windows(x, taps, before, after, stride, dilation, fill=0.0):
    """For each tap, its position and the elements that it meets."""
    x = np.pad(x, [(0, 0), (0, 0), *zip(before, after)], constant_values=fill)
    for tap in itertools.product(*map(range, taps)):
        reach = zip(tap, taps, dilation, stride, x.shape[2:])
        yield tap, x[:, :, *(slice(t * d, n - (k - 1 - t) * d, s) for t, k, d, s, n in reach)]


CONVOLUTIONS = {  # the dims, the smaller dims, and then before, after, stride, dilation and whether the filter flips
    "plain": ([(2, 3, 5, 4), (4, 3, 3, 3)], [(1, 2, 3, 4), (3, 2, 3, 3)], (1, 1), (1, 1), (1, 1), (1, 1), False),
    "grouped": ([(2, 4, 7, 6), (6, 2, 3, 2)], [(1, 4, 6, 3), (2, 2, 3, 2)], (1, 0), (2, 1), (2, 3), (2, 1), False),
    "depthwise": ([(2, 3, 8), (3, 1, 3)], [(1, 3, 5), (3, 1, 3)], (3,), (0,), (2,), (1,), True),
    "volume": (
        [(1, 2, 3, 4, 3), (2, 2, 1, 2, 2)],
        [(1, 1, 2, 3, 2), (2, 1, 1, 2, 2)],
        (0, 0, 1),
        (0, 1, 1),
        (2, 1, 1),
        (1, 2, 1),
        True,
    ),
}


def convolution(dims, smaller, before, after, stride, dilation, flips):
    options = {"pre_padding": before, "post_padding": after, "stride": stride, "dilation": dilation}
    options["convolution_mode"] = "convolution" if flips else "cross_correlation"

    def build(g, dy, x, w):
        dx, dw = g.conv_dgrad(dy, w, **options), g.conv_wgrad(x, dy, **options)
        return [g.conv_fprop(x, w, **options), dx.set_dim(x.get_dim()), dw.set_dim(w.get_dim())]

    def numpy(x, w):
        groups, w = x.shape[1] // w.shape[1], np.flip(w, range(2, w.ndim)) if flips else w
        y = sum(
            np.einsum(
                "ngc...,gkc->ngk...",
                seen.reshape(len(x), groups, -1, *seen.shape[2:]),
                w[:, :, *tap].reshape(groups, -1, w.shape[1]),
            )
            for tap, seen in windows(x, w.shape[2:], before, after, stride, dilation)
        )
        return y.reshape(len(x), -1, *y.shape[3:])

    return Case(dims, smaller, build, numpy)


CASES |= {f"conv_{name}": convolution(*row) for name, row in CONVOLUTIONS.items()}

# Reductions

REDUCTIONS = {
    "ADD": np.sum,
    "MUL": np.prod,
    "MIN": np.min,
    "MAX": np.max,
    "AMAX": lambda x, **axes: np.abs(x).max(**axes),
    "AVG": np.mean,
    "NORM1": lambda x, **axes: np.abs(x).sum(**axes),
    "NORM2": lambda x, **axes: np.sqrt((x * x).sum(**axes)),
    "MUL_NO_ZEROS": lambda x, **axes: np.prod(x, where=x != 0, **axes),
}


def reduction(mode):
    has_zeros = mode is ReductionMode.MUL_NO_ZEROS
    return Case(
        [(3, 4, 5)],
        [(2, 3, 1)],
        lambda g, dy, x: [g.reduction(g.relu(x) if has_zeros else x, mode).set_dim([1, 4, 1])],
        lambda x: REDUCTIONS[mode.name](x.clip(0) if has_zeros else x, axis=(0, 2), keepdims=True),
    )


CASES |= {f"reduction_{mode.name}": reduction(mode) for mode in ReductionMode}


def pooling(mode):
    options = {"mode": mode, "window": (3, 2), "padding": (1, 0), "stride": (2, 3)}

    def numpy(x):
        seen = np.stack([part for _, part in windows(x, (3, 2), (1, 0), (1, 0), (2, 3), (1, 1), np.nan)])
        if mode is ResampleMode.AVGPOOL_INCLUDE_PADDING:
            return np.nan_to_num(seen).mean(0)
        return (np.nanmax if mode is ResampleMode.MAXPOOL else np.nanmean)(seen, 0)

    return Case(
        [(2, 2, 6, 7)],
        [(1, 2, 3, 5)],
        lambda g, dy, x: [g.pooling(x, **options), g.pooling_backward(dy, x, **options)],
        numpy,
    )


CASES |= {f"pooling_{mode.name}": pooling(mode) for mode in ResampleMode}


def softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-1e30))
    return weights / np.maximum(weights.sum(axis, keepdims=True), 1e-300)


CASES["softmax"] = Case(
    [(3, 5, 4)],
    [(2, 3, 1)],
    lambda g, dy, x: [y := g.softmax(x, 1), g.softmax_backward(dy, y, 1)],
    lambda x: softmax(x, 1),
)

# Norms


def lrn(size):
    def numpy(x):
        near = [x[:, max(c - (size - 1) // 2, 0) : c + size // 2 + 1] for c in range(x.shape[1])]
        return x / (1.5 + 0.7 / size * np.stack([(part**2).sum(1) for part in near], 1)) ** 0.6

    options = (size, 0.7, 0.6, 1.5)
    return Case(
        [(2, 6, 3, 2)], [(1, 2, 2, 2)], lambda g, dy, x: [g.lrn(x, *options), g.lrn_backward(dy, x, *options)], numpy
    )


CASES |= {"lrn_3": lrn(3), "lrn_4": lrn(4)}


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-3)


def channels(x):
    return x.reshape(1, -1, 1, 1)


def batchnorm(g, dy, x, scale, bias):
    y, mean, inverse, _, _ = g.batchnorm(x, scale, bias, epsilon=1e-3)
    dx, dscale, dbias = g.batchnorm_backward(dy, x, scale, mean, inverse)
    return [y, dx, dscale, dbias.set_dim(bias.get_dim())]


for name, form in {"full": lambda c: (1, c, 1, 1), "flat": lambda c: (c,), "shared": lambda c: (1,)}.items():
    CASES[f"batchnorm_{name}"] = Case(
        [(2, 3, 4, 2), form(3), (3, 1, 1)],
        [(1, 2, 3, 2), form(2), (2, 1, 1)],
        batchnorm,
        lambda x, scale, bias: standardized(x, (0, 2, 3)) * channels(scale) + bias,
    )

INFERENCE = [
    [(2, 3, 4, 2), (3,), (1, 3), (3, 1, 1), (1, 3, 1, 1)],
    [(1, 2, 3, 2), (2,), (1, 2), (2, 1, 1), (1, 2, 1, 1)],
]
CASES["batchnorm_inference"] = Case(
    *INFERENCE,
    lambda g, dy, x, mean, log, *rest: [g.batchnorm_inference(x, mean, g.exp(log), *rest)],
    lambda x, mean, log, scale, bias: (x - channels(mean)) * np.exp(channels(log)) * scale + bias,
)
CASES["batchnorm_inference_variance"] = Case(
    *INFERENCE,
    lambda g, dy, x, mean, log, *rest: [g.batchnorm_inference_variance_ext(x, mean, g.exp(log), *rest, 1e-3)],
    lambda x, mean, log, scale, bias: (x - channels(mean)) / np.sqrt(np.exp(channels(log)) + 1e-3) * scale + bias,
)


def layernorm(g, dy, x, scale, bias):
    y, *statistics = g.layernorm("training", x, scale, bias, g.tensor().set_value(1e-3))
    return [y, *g.layernorm_backward(dy, x, scale, *statistics)]


def rmsnorm(g, dy, x, scale, bias):
    y, inverse = g.rmsnorm("training", x, scale, bias, 1e-3)
    return [y, *g.rmsnorm_backward(dy, x, scale, inverse, has_dbias=True)]


CASES["layernorm"] = Case(
    [(3, 4, 5), (1, 4, 5), (1, 4, 5)],
    [(2, 3, 2), (1, 3, 2), (1, 3, 2)],
    layernorm,
    lambda x, scale, bias: standardized(x, (1, 2)) * scale + bias,
)
CASES["rmsnorm"] = Case(
    [(3, 4, 5), (5,), (5,)],
    [(2, 1, 3), (3,), (3,)],
    rmsnorm,
    lambda x, scale, bias: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-3) * scale + bias,
)

# Attention

ATTENTIONS = {  # the key heads, the options, and whether query i of m sees key j of n
    "plain": (4, {}, lambda i, j, m, n: i + j >= 0),
    "causal": (2, {"use_causal_mask": True}, lambda i, j, m, n: j <= i),
    "from_end": (1, {"use_causal_mask_bottom_right": True}, lambda i, j, m, n: j <= i + n - m),
    "band": (
        2,
        {"diagonal_band_left_bound": 2, "diagonal_band_right_bound": 1},
        lambda i, j, m, n: (i - 2 < j) & (j <= i + 1),
    ),
}


def visible(sees, m, n):
    return sees(np.arange(m)[:, None], np.arange(n), m, n)


def attend(q, k, v, bias=0.0, seen=True):
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return softmax(np.where(seen, q @ k.swapaxes(2, 3) * 0.6 + bias, -np.inf), -1) @ v


def attention(heads, options, sees):
    def build(g, dy, q, k, v, bias):
        o, stats = g.sdpa(q, k, v, attn_scale=0.6, bias=bias, generate_stats=True, **options)
        return [o, *g.sdpa_backward(q, k, v, o, dy, stats, 0.6, bias, dbias := g.tensor(), **options), dbias]

    fewer = max(heads // 2, 1)
    return Case(
        [(2, 4, 3, 4), (2, heads, 5, 4), (2, heads, 5, 2), (1, 4, 3, 5)],
        [(1, 2, 3, 4), (1, fewer, 2, 4), (1, fewer, 2, 2), (1, 2, 3, 2)],
        build,
        lambda q, k, v, bias: attend(q, k, v, bias, visible(sees, q.shape[2], k.shape[2])),
    )


CASES |= {f"sdpa_{name}": attention(*row) for name, row in ATTENTIONS.items()}

# Pointwise modes


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


erf = np.vectorize(math.erf)
SETTINGS = {"relu_lower_clip": -0.5, "relu_upper_clip": 1.0, "relu_lower_clip_slope": 0.1, "axis": 1}
SETTINGS |= {"elu_alpha": 0.7, "softplus_beta": 2.0, "swish_beta": 1.5}
ACTIVATIONS = {
    "RELU": lambda x: np.where(x < -0.5, (x + 0.5) * 0.1 - 0.5, np.minimum(x, 1)),
    "TANH": np.tanh,
    "SIGMOID": sigmoid,
    "ELU": lambda x: np.where(x > 0, x, 0.7 * np.expm1(x)),
    "GELU": lambda x: x / 2 * (1 + erf(x / 2**0.5)),
    "GELU_APPROX_TANH": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "SOFTPLUS": lambda x: np.logaddexp(0, 2 * x) / 2,
    "SWISH": lambda x: x * sigmoid(1.5 * x),
}
FORMULAS = {
    **{name.upper(): getattr(np, name) for name in ("abs", "ceil", "cos", "exp", "floor", "log", "sin", "sqrt", "tan")},
    "NEG": np.negative,
    "ERF": erf,
    "IDENTITY": np.positive,
    "RECIPROCAL": np.reciprocal,
    "RSQRT": lambda x: x**-0.5,
    "LOGICAL_NOT": np.logical_not,
    "GEN_INDEX": lambda x: np.indices(x.shape)[1],
    "ADD": np.add,
    "ADD_SQUARE": lambda a, b: a + b * b,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "DIV": np.divide,
    "MAX": np.maximum,
    "MIN": np.minimum,
    "MOD": np.fmod,
    "POW": np.power,
    "CMP_EQ": np.equal,
    "CMP_NEQ": np.not_equal,
    "CMP_GT": np.greater,
    "CMP_GE": np.greater_equal,
    "CMP_LT": np.less,
    "CMP_LE": np.less_equal,
    "LOGICAL_AND": np.logical_and,
    "LOGICAL_OR": np.logical_or,
    "BINARY_SELECT": lambda a, b, mask: np.where(mask != 0, a, b),
    **{f"{name}_FWD": f for name, f in ACTIVATIONS.items()},
    # The difference is from the left, whose slope is the one that counts at a kink.
    **{f"{name}_BWD": lambda dy, x, f=f: dy * (f(x) - f(x - 1e-8)) / 1e-8 for name, f in ACTIVATIONS.items()},
}


def check_modes(target, formulas):
    """All the modes in one graph, on values with ties and zeros among them."""
    rng, g = np.random.default_rng(0), Graph(target=target)
    xs = [rng.standard_normal(dims, np.float32) for dims in [(3, 9), (1, 9), (3, 1)]]
    xs[0][0, :2], xs[0][1, 3:5], xs[1][0, 5], xs[2][1] = xs[1][0, :2], 0, 0, 0
    inputs, expected = [g.tensor(x.shape) for x in xs], {}
    for mode in PointwiseMode:
        unary = list(FORMULAS).index(mode.name) < list(FORMULAS).index("ADD") or mode.name.endswith("FWD")
        count = 1 if unary else 3 if mode.name == "BINARY_SELECT" else 2
        y = g.pointwise(*inputs[:count], PointwiseAttributes(mode, **SETTINGS)).set_output(True).set_name(mode.name)
        with np.errstate(all="ignore"):
            expected[y] = np.asarray(formulas[mode.name](*(x.astype(np.float64) for x in xs[:count])), np.float64)
    g.build()
    actual = {y: np.full((3, 9), -77, np.float32) for y in expected}
    g.execute(dict(zip(inputs, xs)) | actual)
    for y, wanted in expected.items():
        np.testing.assert_allclose(actual[y], wanted, rtol=1e-5, atol=1e-6, err_msg=y.get_name())
    return len(expected)
