"""Each case's meaning in PyTorch, with autograd for the gradients."""

import torch
from graph import cases, image_cases, sequence_cases
from graph.checking import by_differences, listed
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


def convolution(before, after, stride, dilation, flips):
    def forward(x, w):
        x = F.pad(x, [amount for pair in zip(before[::-1], after[::-1]) for amount in pair])
        w = w.flip(list(range(2, w.ndim))) if flips else w
        return getattr(F, f"conv{len(stride)}d")(x, w, None, stride, 0, dilation, x.shape[1] // w.shape[1])

    return forward


def attention(sees):
    def forward(q, k, v, bias):
        mask = bias.masked_fill(~torch.from_numpy(cases.visible(sees, q.shape[2], k.shape[2])), -torch.inf)
        return F.scaled_dot_product_attention(q, k, v, mask, scale=0.6, enable_gqa=True)

    return forward


def batchnorm(x, scale, bias):
    return F.batch_norm(x, None, None, scale.flatten().expand(x.shape[1]), bias.flatten(), training=True, eps=1e-3)


def inference(x, mean, variance, scale, bias):
    return F.batch_norm(x, mean.detach(), variance.detach().flatten(), scale.flatten(), bias.flatten(), eps=1e-3)


def extreme(mode):
    def forward(x):
        rows = (x.abs() if mode == "AMAX" else x).transpose(0, 1).flatten(1)[None]
        return tuple(rows.min(2, True) if mode == "MIN" else rows.max(2, True))

    return forward


def resampling(mode, corners):
    options = {} if mode == "nearest" else {"mode": "trilinear", "align_corners": corners}
    return lambda x: F.interpolate(x, image_cases.RESIZED[x.shape[2:]], **options)


def affine_grid(corners):
    return lambda theta: F.affine_grid(theta, [len(theta), 1, *image_cases.GRIDS[theta.shape]], corners)


def recurrent(network):
    def forward(*inputs):
        x, starts, weights, lengths = network.split(inputs)
        options = {"bias": network.has_bias, "bidirectional": network.directions == 2}
        if network.mode in ("relu", "tanh"):
            options["nonlinearity"] = network.mode
        kind = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}.get(network.mode, torch.nn.RNN)
        module = kind(x.shape[2], starts[0].shape[2], network.layers, **options)
        named = dict(zip(dict(module.named_parameters()), weights, strict=True))
        packed = x if lengths is None else pack_padded_sequence(x, lengths, enforce_sorted=False)
        y, last = torch.func.functional_call(module, named, (packed, starts if len(starts) > 1 else starts[0]))
        return y if lengths is None else pad_packed_sequence(y, total_length=len(x))[0], *listed(last)

    return forward


def ctc(blank):
    return lambda x, *integers: F.ctc_loss(x.log_softmax(2), *integers, blank, "none")[:, None]


AXES, POOL = {"dim": (0, 2), "keepdim": True}, ((3, 2), (2, 3), (1, 0))
FORWARD = {
    "matmul": torch.matmul,
    **{f"conv_{name}": convolution(*row[2:]) for name, row in cases.CONVOLUTIONS.items()},
    "reduction_ADD": lambda x: x.sum(**AXES),
    "reduction_MUL": lambda x: x.prod(0, True).prod(2, True),
    "reduction_MIN": lambda x: x.amin(**AXES),
    "reduction_MAX": lambda x: x.amax(**AXES),
    "reduction_AMAX": lambda x: torch.linalg.vector_norm(x, torch.inf, **AXES),
    "reduction_AVG": lambda x: x.mean(**AXES),
    "reduction_NORM1": lambda x: torch.linalg.vector_norm(x, 1, **AXES),
    "reduction_NORM2": lambda x: torch.linalg.vector_norm(x, 2, **AXES),
    "reduction_MUL_NO_ZEROS": lambda x: x.where(x > 0, 1).prod(0, True).prod(2, True),
    "pooling_MAXPOOL": lambda x: F.max_pool2d(x, *POOL),
    "pooling_AVGPOOL_INCLUDE_PADDING": lambda x: F.avg_pool2d(x, *POOL),
    "pooling_AVGPOOL_EXCLUDE_PADDING": lambda x: F.avg_pool2d(x, *POOL, count_include_pad=False),
    "softmax": lambda x: x.softmax(1),
    "lrn_3": lambda x: F.local_response_norm(x, 3, 0.7, 0.6, 1.5),
    # PyTorch puts the larger half of an even window behind a channel, and cuDNN puts it ahead.
    "lrn_4": lambda x: F.local_response_norm(x.flip(1), 4, 0.7, 0.6, 1.5).flip(1),
    **{f"batchnorm_{name}": batchnorm for name in ("full", "flat", "shared")},
    "batchnorm_inference": lambda x, mean, log, *rest: inference(x, mean, (-2 * log).exp() - 1e-3, *rest),
    "batchnorm_inference_variance": lambda x, mean, log, *rest: inference(x, mean, log.exp(), *rest),
    "layernorm": lambda x, scale, bias: F.layer_norm(x, x.shape[1:], scale[0], bias[0], 1e-3),
    "rmsnorm": lambda x, scale, bias: F.rms_norm(x, scale.shape, scale, 1e-3) + bias,
    **{f"sdpa_{name}": attention(row[2]) for name, row in cases.ATTENTIONS.items()},
    "softmax_log": lambda x: x.log_softmax(1),
    **{f"indices_{mode}": extreme(mode) for mode in ("MIN", "MAX", "AMAX")},
    "im2col": lambda x: F.unfold(F.pad(x, (0, 1, 2, 1)), (3, 2), dilation=(1, 2), stride=(2, 1)),
    "instancenorm": lambda x, scale, bias: F.instance_norm(x, weight=scale.flatten(), bias=bias.flatten(), eps=1e-3),
    "groupnorm": lambda x, scale, bias: F.group_norm(x, 2, scale, bias, 1e-3),
    **{f"resample_{name}": resampling(*row) for name, row in image_cases.RESAMPLINGS.items()},
    "affine_grid_corners": affine_grid(True),
    "affine_grid_volume": affine_grid(False),
    **{
        f"grid_sample_{name}": lambda x, grid, row=row: F.grid_sample(x, grid, *row[:3])
        for name, row in image_cases.SAMPLINGS.items()
    },
    **{f"rnn_{name}": recurrent(network) for name, network in sequence_cases.NETWORKS.items()},
    **{f"ctc_{name}": ctc(blank) for name, blank in sequence_cases.BLANKS.items()},
}
ACTIVATIONS = {
    "RELU": lambda x: (F.leaky_relu(x + 0.5, 0.1) - 0.5).clamp(max=1),
    "TANH": torch.tanh,
    "SIGMOID": torch.sigmoid,
    "ELU": lambda x: F.elu(x, 0.7),
    "GELU": F.gelu,
    "GELU_APPROX_TANH": lambda x: F.gelu(x, approximate="tanh"),
    "SOFTPLUS": lambda x: F.softplus(x, 2.0),
    "SWISH": lambda x: F.silu(1.5 * x) / 1.5,
}
MODES = {
    **{f"{name}_FWD": f for name, f in ACTIVATIONS.items()},
    **{
        f"{name}_BWD": lambda dy, x, f=f: torch.func.vjp(f, x.expand_as(dy).clone())[1](dy)[0]
        for name, f in ACTIVATIONS.items()
    },
    "IDENTITY": torch.clone,
    "GEN_INDEX": lambda x: torch.arange(x.shape[1]).expand_as(x),
    "ADD_SQUARE": lambda a, b: torch.addcmul(a, b, b),
    "MOD": torch.fmod,
    "CMP_NEQ": torch.ne,
    "BINARY_SELECT": lambda a, b, mask: torch.where(mask.bool(), a, b),
}


def mode(name):
    formula = MODES.get(name) or getattr(torch, name.removeprefix("CMP_").lower())
    return lambda *xs: formula(*map(torch.from_numpy, xs)).numpy()


def by_autograd(forward):
    def reference(arrays):
        xs = [torch.from_numpy(x).requires_grad_(x.dtype.kind == "f") for x in arrays]
        ys = listed(forward(*xs))

        def backward(dys, count):
            gradients = torch.autograd.grad(ys, xs[:count], list(map(torch.from_numpy, dys))) if count else []
            return [x.numpy() for x in gradients]

        return [y.detach().numpy() for y in ys], backward

    return reference


def reference(name):
    """PyTorch has no divisive normalisation, so that has cuDNN's formula and finite differences."""
    return by_differences(image_cases.CASES[name].numpy) if name.startswith("divisive") else by_autograd(FORWARD[name])
