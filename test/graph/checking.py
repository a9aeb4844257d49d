"""Checking a node and its gradients against a reference."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from anyshape.graph import Graph


def listed(results):
    return list(results) if isinstance(results, tuple) else [results]


def drawn(all_dims, draw):
    return [x if isinstance(x, np.ndarray) else draw(x) for x in all_dims]


@dataclass
class Case:
    """`dims` has the dims of each input, or the input itself if it holds integers. Overrides reach those of `smaller`.

    `numpy` gives the result, or a tuple of them. `build` gets a graph, a tensor for the gradient of each result, and
    the inputs. It returns the results, and then the gradients of the first inputs.
    """

    dims: list
    smaller: list
    build: Callable
    numpy: Callable

    def describe(self, g):
        xs = drawn(self.dims, lambda dims: np.ones(dims, np.float32))
        inputs = [g.tensor(x.shape, data_type=x.dtype) for x in xs]
        losses = [g.tensor(y.shape) for y in listed(self.numpy(*xs))]
        return inputs, losses, [y.set_output(True) for y in self.build(g, *losses, *inputs)]


def check(case, target, reference, *, overridden):
    """`reference(inputs)` gives the results, and a function from their gradients to the first `count` inputs'."""
    rng, g = np.random.default_rng(0), Graph(target=target, is_override_shape_enabled=overridden)
    inputs, losses, outputs = case.describe(g)
    g.build()
    for all_dims in [case.dims, case.smaller][: 1 + overridden]:
        xs = drawn(all_dims, lambda dims: rng.standard_normal(dims, np.float32))
        ys, backward = reference([x.astype(np.float64) if x.dtype.kind == "f" else x for x in xs])
        dys, count = [rng.standard_normal(y.shape, np.float32) for y in ys], len(outputs) - len(ys)
        expected = [*ys, *backward([dy.astype(np.float64) for dy in dys], count)]
        actual = [np.full(x.shape, -77, y.get_data_type().value.numpy) for x, y in zip(expected, outputs, strict=True)]
        pack = dict(zip([*inputs, *outputs], [*xs, *actual])) | (dict(zip(losses, dys)) if count else {})
        overrides = {"override_uids": list(pack), "override_shapes": [x.shape for x in pack.values()]}
        g.execute(pack, **overrides if overridden else {})
        for at, (got, wanted) in enumerate(zip(actual, expected)):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=2e-5, err_msg=f"output {at} at {all_dims}")


def by_differences(function):
    """A reference whose gradients are central differences, in float64."""

    def reference(xs):
        def backward(dys, count):
            for x in xs[:count]:
                gradient = np.empty_like(x)
                for index in np.ndindex(x.shape):
                    middle, sides = x[index], []
                    for x[index] in (middle + 1e-6, middle - 1e-6):
                        sides.append(sum((y * dy).sum() for y, dy in zip(listed(function(*xs)), dys)))
                    x[index], gradient[index] = middle, (sides[0] - sides[1]) / 2e-6
                yield gradient

        return list(map(np.array, listed(function(*xs)))), backward

    return reference
