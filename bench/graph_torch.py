"""Check every node of the Graph API against PyTorch on the CPU in float64, with autograd for the gradients.

    python bench/graph_torch.py TARGET [NAME...]

It runs the cases of test/graph/cases.py whose names start with a NAME, or all of them. Each is built twice: with fixed
dims, and with overrides, which it also runs at smaller dims. The exit status is 1 if any differs.
"""

import sys
import traceback
from pathlib import Path

import torch
from torch.nn import functional as F

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from graph import cases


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
        xs = [torch.from_numpy(x).requires_grad_() for x in arrays]
        y = forward(*xs)

        def backward(dy, count):
            return [x.numpy() for x in torch.autograd.grad(y, xs[:count], torch.from_numpy(dy))] if count else []

        return y.detach().numpy(), backward

    return reference


def compare(name, target):
    if name == "pointwise":
        return f"{cases.check_modes(target, {x: mode(x) for x in cases.FORMULAS})} modes"
    reference = by_autograd(FORWARD[name])
    errors = [cases.check(cases.CASES[name], target, reference, overridden=flag) for flag in (False, True)]
    return f"largest difference {max(errors):.1e}"


def main(target, *prefixes):
    names, failed = [name for name in ["pointwise", *cases.CASES] if name.startswith(prefixes or "")], 0
    for name in names:
        try:
            print(f"{name:36} ok, {compare(name, target)}", flush=True)
        except Exception:
            failed += 1
            print(f"{name:36} FAILED\n{traceback.format_exc(-3)}", flush=True)
    print(f"{len(names) - failed} of {len(names)} agree with PyTorch {torch.__version__} on {target}")
    return int(failed > 0 or not names)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
