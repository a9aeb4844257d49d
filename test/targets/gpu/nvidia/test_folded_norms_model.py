"""A norm that is folded into the products on either side: when it is offered, what it loses, and its kernels."""

import numpy as np
import pytest
from targets.gpu.nvidia.test_hopper_model import RNG, M, check, weight

from anyshape import ops
from anyshape.api.recipe import Recipe
from anyshape.compiler.dtype import DType
from anyshape.compiler.pipeline import run_passes
from anyshape.ops.decompositions.normalization import inverse_rms, standardize
from anyshape.ops.interpreter import evaluate_module
from anyshape.ops.tracing import Tracer

WIDTH = 416


def layers(norm, mean=0.0, gated=False):
    """The tracer, the norm's input and result, and the second product."""
    tracer = Tracer()
    x = tracer.parameter("x", DType.f16, [M, 64]).dot(weight(tracer, DType.f16, WIDTH, 64).transpose((1, 0)))
    x = x + tracer.constant(RNG.standard_normal(WIDTH) + mean, DType.f32)
    gamma, beta = (tracer.constant(RNG.standard_normal(WIDTH), DType.f32) for _ in range(2))
    y = norm(x, gamma, beta)
    a, b = (y.dot(weight(tracer, DType.f32, 72, WIDTH).transpose((1, 0))) for _ in range(2))
    return tracer, x, y, a.apply("sigmoid") * b if gated else a


def layer_norm(x, gamma, beta):
    return standardize(x, [1], 1e-5)[0] * gamma + beta


def rms_norm(x, gamma, _):
    return gamma * (x * inverse_rms(x, [1], 1e-5))


def divided(x, gamma, beta):
    centred = x - x.mean([1])
    return beta + centred * gamma / ((centred * centred).mean([1]) + 1e-5).apply("sqrt")


def lowered(program, without=None):
    return run_passes(program, [x for x in Recipe.of("gpu:sm_90", "fp16").passes if x.name != without], check=True)


def is_folded(program):
    return any(isinstance(x.op, ops.Fused) and x.op.kind == "normed+dot" for x in program.main.walk())


@pytest.mark.parametrize("octave", [0, 16, 256])
@pytest.mark.parametrize("norm", [layer_norm, rms_norm, divided])
def test_it_loses_no_more_than_a_norm_by_itself(norm, octave):
    """The error of rounding doubles at each power of two, so the rows' means span the way from one to the next."""
    errors = np.zeros(2)
    for mean in octave * 2 ** np.linspace(0.125, 0.875, 4):
        tracer, *_, z = layers(norm, mean)
        program, inputs = tracer.program([("z", z)]), [RNG.standard_normal((50, 64)).astype(np.float16)]
        forms = program, lowered(program), lowered(program, "fold_norms")
        want, *results = (evaluate_module(x.main, inputs, {M: 50})[0] for x in forms)
        assert is_folded(forms[1])
        errors += [np.linalg.norm(y - want) for y in results]
    assert errors[0] < 1.1 * errors[1]


@pytest.mark.parametrize(
    "other",
    [
        lambda x, gamma, beta: layer_norm(x, gamma, beta).apply("relu"),
        lambda x, gamma, beta: (x + beta) * inverse_rms(x, [1], 1e-5),
        lambda x, gamma, beta: x * inverse_rms(x * gamma, [1], 1e-5),
        lambda x, gamma, beta: x / x.apply("abs").reduce("max", [1]),
    ],
)
def test_other_functions_of_a_row_stay_apart(other):
    tracer, x, _, z = layers(other)
    assert not is_folded(lowered(tracer.program([("z", z), ("x", x.softmax([0]))])))


def test_a_norm_with_another_reader_stays_apart():
    tracer, _, y, z = layers(layer_norm)
    assert not is_folded(lowered(tracer.program([("z", z), ("y", y.softmax([0]))])))


@pytest.mark.needs("g++")
@pytest.mark.parametrize(("norm", "gated"), [(layer_norm, False), (rms_norm, True)])
def test_the_kernels(norm, gated, tmp_path):
    tracer, x, _, z = layers(norm, gated=gated)
    results = [z, x.softmax([0])] if gated else [z]
    kinds = r"quad_sum[\s\S]*_(64x32_split2|128x96_pingpong|128x64)_r\d\("
    check(tracer, results, [(1, 5), (1, 140)], tmp_path, 5, kinds, every=True, precision="fp16", last=5)
