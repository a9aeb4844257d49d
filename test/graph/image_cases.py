"""The nodes that resample, unfold or normalise images, and the variants of softmax and reduction, in NumPy."""

import itertools

import numpy as np
from graph.cases import channels, softmax, standardized, windows
from graph.checking import Case

CASES = {}

CASES["softmax_log"] = Case(
    [(3, 5, 4)],
    [(2, 3, 1)],
    lambda g, dy, x: [y := g.softmax(x, 1, log=True), g.softmax_backward(dy, y, 1, log=True)],
    lambda x: np.log(softmax(x, 1)),
)


def indices(mode):
    def build(g, dy, dindices, x):
        values, places = g.reduction(x, mode, generate_indices=True)
        return [values.set_dim([1, 4, 1]), places]

    def numpy(x):
        rows = (np.abs(x) if mode == "AMAX" else x).swapaxes(0, 1).reshape(1, x.shape[1], -1)
        name = mode.lower().removeprefix("a")
        return tuple(getattr(rows, f)(2, keepdims=True) for f in (name, f"arg{name}"))

    return Case([(3, 4, 5)], [(2, 3, 2)], build, numpy)


CASES |= {f"indices_{mode}": indices(mode) for mode in ("MIN", "MAX", "AMAX")}

UNFOLDING = {"window": (3, 2), "pre_padding": (2, 0), "post_padding": (1, 1), "stride": (2, 1), "dilation": (1, 2)}


def columns(x):
    taps = np.stack([seen for _, seen in windows(x, *UNFOLDING.values())], 2)
    return taps.reshape(len(x), x.shape[1] * 6, -1)


CASES["im2col"] = Case(
    [(2, 3, 5, 4)],
    [(1, 2, 4, 3)],
    lambda g, dy, x: [g.im2col(x, **UNFOLDING), g.im2col_backward(dy, **UNFOLDING).set_dim(x.get_dim())],
    columns,
)

# Norms


def instancenorm(g, dy, x, scale, bias):
    y, *statistics = g.instancenorm("training", x, scale, bias, 1e-3)
    return [y, *g.instancenorm_backward(dy, x, scale, *statistics)]


def groupnorm(g, dy, x, scale, bias):
    y, *statistics = g.groupnorm("training", x, 2, scale, bias, 1e-3)
    return [y, *g.groupnorm_backward(dy, x, 2, scale, *statistics)]


CASES["instancenorm"] = Case(
    [(2, 3, 4, 2), (1, 3, 1, 1), (1, 3, 1, 1)],
    [(1, 2, 3, 2), (1, 2, 1, 1), (1, 2, 1, 1)],
    instancenorm,
    lambda x, scale, bias: standardized(x, (2, 3)) * scale + bias,
)
CASES["groupnorm"] = Case(
    [(2, 6, 3, 2), (6,), (6,)],
    [(1, 4, 2, 1), (4,), (4,)],
    groupnorm,
    lambda x, scale, bias: (
        standardized(x.reshape(len(x), 2, -1), 2).reshape(x.shape) * channels(scale) + channels(bias)
    ),
)


def divisive(size, dims, smaller):
    def numpy(x, means=0.0):
        rank = x.ndim - 2
        taps, before, after, ones = ([n] * rank for n in (size, (size - 1) // 2, size // 2, 1))
        energy = np.nansum([(seen - means) ** 2 for _, seen in windows(x, taps, before, after, ones, ones, np.nan)], 0)
        return x / (1.5 + 0.7 / size**rank * energy) ** 0.6

    def build(g, dy, x, means=None):
        operands = (x, means, size, 0.7, 0.6, 1.5)
        return [g.divisive_normalization(*operands), *filter(None, g.divisive_normalization_backward(dy, *operands))]

    return Case(dims, smaller, build, numpy)


CASES["divisive_means"] = divisive(4, [(2, 2, 5, 3)] * 2, [(1, 2, 2, 3)] * 2)
CASES["divisive_volume"] = divisive(3, [(1, 2, 3, 4, 2)], [(1, 1, 2, 3, 1)])

# Resampling

RESIZED = {(4, 7, 3): (9, 3, 6), (3, 1, 2): (2, 3, 1)}
RESAMPLINGS = {"nearest": ("nearest", False), "linear": ("bilinear", False), "corners": ("bilinear", True)}


def resampling(mode, corners):
    def numpy(x):
        for axis, (old, new) in enumerate(zip(x.shape[2:], RESIZED[x.shape[2:]]), 2):
            i = np.arange(new)
            places = i * (old - 1) / max(new - 1, 1) if corners else (i + 0.5) * old / new - 0.5
            places = i * old // new if mode == "nearest" else places.clip(0, old - 1)
            x = (x.swapaxes(axis, -1) @ (1 - abs(np.arange(old)[:, None] - places)).clip(0)).swapaxes(axis, -1)
        return x

    def build(g, dy, x):
        y, dx = g.resample(x, mode, corners), g.resample_backward(dy, mode, corners)
        return [y.set_dim(dy.get_dim()), dx.set_dim(x.get_dim())]

    return Case([(1, 2, 4, 7, 3)], [(1, 1, 3, 1, 2)], build, numpy)


CASES |= {f"resample_{name}": resampling(*row) for name, row in RESAMPLINGS.items()}

GRIDS = {(3, 2, 3): (4, 5), (2, 2, 3): (1, 3), (2, 3, 4): (3, 2, 4), (1, 3, 4): (2, 2, 3)}  # by the dims of theta


def affine_grid(corners, dims, smaller):
    def numpy(theta):
        lines = [(2 * np.arange(n) + 1 - n) / max(n - corners, 1) for n in GRIDS[theta.shape]]
        points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(GRIDS[theta.shape])], -1)
        return np.einsum("...k,nrk->n...r", points, theta)

    def build(g, dy, theta):
        return [g.affine_grid(theta, corners).set_dim(dy.get_dim()), g.affine_grid_backward(dy, corners)]

    return Case([dims], [smaller], build, numpy)


CASES["affine_grid_corners"] = affine_grid(True, (3, 2, 3), (2, 2, 3))
CASES["affine_grid_volume"] = affine_grid(False, (2, 3, 4), (1, 3, 4))

SAMPLINGS = {  # the mode, the padding, whether the corners align, and the number of spatial axes
    "zeros": ("bilinear", "zeros", True, 2),
    "reflection": ("bilinear", "reflection", False, 2),
    "reflection_corners": ("bilinear", "reflection", True, 2),
    "volume": ("bilinear", "border", False, 3),
    "nearest": ("nearest", "zeros", False, 2),
}


def grid_sample(mode, padding, corners, rank):
    def numpy(x, grid):
        if padding == "reflection":
            grid = 1 - abs((grid + 1) % 4 - 2)
        y = 0
        for pixel in itertools.product(*map(range, x.shape[2:])):
            weight = 1
            for i, n, unit in zip(pixel, x.shape[2:], np.moveaxis(grid, -1, 0)[::-1]):
                place = (unit * (n - corners) + n - 1) / 2
                place = place if padding == "zeros" else place.clip(0, n - 1)
                weight = weight * (1 - abs((place.round() if mode == "nearest" else place) - i)).clip(0)
            y = y + np.einsum("nc,n...->nc...", x[:, :, *pixel], weight)
        return y

    def build(g, dy, *operands):
        options = (mode, padding, corners)
        return [g.grid_sample(*operands, *options), *g.grid_sample_backward(dy, *operands, *options)]

    if rank == 3:
        return Case([(1, 2, 2, 3, 2), (1, 2, 2, 3, 3)], [(1, 1, 2, 2, 1), (1, 1, 2, 2, 3)], build, numpy)
    return Case([(2, 2, 3, 4), (2, 3, 5, 2)], [(1, 1, 2, 3), (1, 2, 3, 2)], build, numpy)


CASES |= {f"grid_sample_{name}": grid_sample(*row) for name, row in SAMPLINGS.items()}
