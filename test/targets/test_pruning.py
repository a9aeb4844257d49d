"""A large program leaves out the variants that it can spare."""

import itertools
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from models import normal, onnx_model

import anyshape
from anyshape.api.model import build_of
from anyshape.api.recipe import Recipe
from anyshape.compiler import symbolic as sym
from anyshape.compiler.symbolic import Symbol
from anyshape.targets import pruning
from anyshape.targets.codegen.group import UNITS, holds_unless_empty
from anyshape.targets.gpu import nvidia
from anyshape.targets.gpu.cards import CARDS
from anyshape.targets.plan.costs import CostTable
from anyshape.targets.samples import Samples, sample

A, B = Symbol("a"), Symbol("b")


def build(graph, *, fewest=0, **options):
    recipe = Recipe.of("gpu:sm_90", "fp16")
    with (
        mock.patch.object(nvidia, "compile_sources", lambda card, sources: [b""] * len(sources)),
        mock.patch.object(pruning, "FEWEST", fewest),
    ):
        return replace(recipe, options=replace(recipe.options, **options)).make(anyshape.parse_onnx(graph))


def whole(graph):
    return build(graph, fewest=1 << 20)


def nanoseconds(built, **sizes):
    """By the rule of the host plan, for a program whose sites all differ."""
    values, costs = {x: sizes[x.name] for x in built.plan.symbols} | {UNITS: 132}, CostTable(built.kernels)
    launched = [x for x in built.plan.choices if sym.evaluate(x.elements, values)]
    return sum(x.pick(costs, lambda size: sym.evaluate(size, values))[0] for x in launched)


def variants(built, site):
    return {kernel.variant for kernel in built.launches[site].kernels}


def encoder():
    """Two large products, and a small head that reads the first token alone."""
    return onnx_model(
        """(float[batch, seq, 512] x) => (float[] y, float[] pooled) {
            h = MatMul(x, up)    r = Relu(h)    y = MatMul(r, down)
            zero = Constant<value_int = 0>()    first = Gather<axis = 1>(y, zero)    pooled = MatMul(first, head)
        }""",
        up=normal(512, 1024),
        down=normal(1024, 512),
        head=normal(512, 128),
    )


@pytest.fixture(scope="module")
def encoders():
    return build(encoder()), whole(encoder())


def test_fewer_kernels_lose_little_at_any_size(encoders):
    pruned, full = encoders
    assert len(pruned.kernels) <= len(full.kernels) - 3
    assert {x.source for x in pruned.kernels} < {x.source for x in full.kernels}
    for batch, seq in itertools.product([0, 1, 2, 8, 32, 256], [0, 1, 5, 128, 384, 2048]):
        ours, best = (nanoseconds(x, batch=batch, seq=seq) for x in encoders)
        assert ours <= 1.02 * best if seq else ours < np.inf, (batch, seq)


def test_a_kernel_that_no_sample_needs_stays_if_no_other_is_valid_there(encoders):
    """The head's rows lie `seq` apart, and a tensor map has no stride of 0."""
    assert "gemm_fma/fma64" in variants(encoders[0], -1)


def test_a_small_program_and_one_with_all_variants_keep_them(encoders):
    assert len(build(encoder(), fewest=len(encoders[1].kernels) - 1).kernels) == len(encoders[1].kernels) - 1
    assert variants(build(encoder(), all_variants=True), -1) > variants(encoders[1], -1)


def test_a_card_whose_costs_are_estimates_keeps_more_for_tuning(encoders):
    with mock.patch.dict(CARDS, sm_90=replace(CARDS["sm_90"], cost_error=CARDS["sm_80"].cost_error)):
        assert len(build(encoder()).kernels) > len(encoders[0].kernels)


def test_a_reduction_keeps_its_vectors_where_it_matters_though_its_costs_are_nearly_equal():
    softmax = onnx_model("(float[rows, n] x) => (float[] y) { y = Softmax(x) }")
    assert variants(build(softmax), 0) == variants(whole(softmax), 0)


def beside_a_large_product(nodes):
    return onnx_model(
        f"""(float[16384, 2048] x, float[n, 64] s, bool flag) => (float[] y, float[] z) {{
            y = MatMul(x, w)    {nodes}
        }}""",
        w=normal(2048, 64),
        v=normal(64, 64),
    )


def test_a_branch_is_judged_alone_since_it_may_run_any_number_of_times():
    product = "z = MatMul(s, v)"
    alone = build(onnx_model(f"(float[n, 64] s) => (float[] z) {{ {product} }}", v=normal(64, 64)))
    inline = build(beside_a_large_product(product))
    branches = (
        "then_branch = t() => (float[] p) { p = MatMul(s, v) }, else_branch = e() => (float[] q) { q = Identity(s) }"
    )
    nested = build(beside_a_large_product(f"z = If<{branches}>(flag)"))

    def small(built):
        return next(
            variants(built, site) for site in range(len(built.launches)) if "gemv/gemv1" in variants(built, site)
        )

    assert small(nested) == small(alone) > small(inline)


def test_images_are_sampled_from_the_size_that_the_strides_need_up_to_what_fits_a_card():
    graph = onnx_model(
        "(float[batch, 8, h, w] x) => (float[] y) { y = Conv<strides = [4, 2], pads = [1, 1, 1, 1]>(x, taps) }",
        taps=normal(8, 8, 3, 3),
    )
    with mock.patch.object(pruning, "sample", wraps=sample) as called:
        build(graph)
    sizes = {x.name: values for x, values in sample(*called.call_args.args).values.items()}
    assert [sizes[name].min() for name in ("batch", "h", "w")] == [1, 4, 2]
    assert 1 << 29 < (8 * sizes["batch"] * sizes["h"] * sizes["w"]).max() <= 1 << 30


@pytest.mark.needs("g++")
def test_a_pruned_program_is_right_at_sizes_that_lost_their_variant(monkeypatch):
    w = normal(64, 32)
    graph = onnx_model(
        """(float[n, 64] x, float[n, m] s) => (float[] y, float[] z) {
            r = Relu(x)    y = MatMul(r, w)    z = ReduceSum<keepdims = 0>(s, last)
        }""",
        w=w,
        last=np.array([1]),
    )
    monkeypatch.setattr(pruning, "FEWEST", 0)
    monkeypatch.setattr(pruning, "MOST_LOSS", 1e12)  # so that only validity keeps a kernel
    model = anyshape.compile(graph, "emu:gfx942")
    assert [len(launch.kernels) for launch in build_of(model).launches] == [1, 1, 1]
    for n, m in [(1, 8), (3, 0), (0, 3), (70, 4099)]:
        x, s = normal(n, 64), normal(n, m)
        y, z = model.run([x, s])
        np.testing.assert_allclose(y, np.maximum(x, 0) @ w, atol=1e-4)
        np.testing.assert_allclose(z, s.sum(1), atol=1e-3)


def test_samples_evaluate_as_the_symbols_do():
    size = sym.broadcast(A, B) * sym.maximum(A - 3, 0) + (A * B - 7) // 4 - sym.minimum(A, B, 5) + (A + 20) % (B + 1)
    a, b = np.array(list(itertools.product(range(7), repeat=2)), float).T
    a, b = (x[(a == b) | (a == 1) | (b == 1)] for x in (a, b))
    found = Samples({A: a, B: b, UNITS: a})(size)
    assert found.tolist() == [sym.evaluate(size, {A: int(x), B: int(y)}) for x, y in zip(a, b)]


@pytest.mark.parametrize(
    ("condition", "elements", "holds"),
    [
        (64 * A * B - 1, 8 * A * B, True),
        ((A + 1) // 2 - 1, B * ((A + 3) // 4), True),
        (sym.maximum(A - 2, 0) - 1, B * sym.maximum(A - 2, 0), True),
        (A - 1, B * (A + 1), False),
        (A - 1, A + B, False),
        (A - 2, A * B, False),
    ],
)
def test_what_holds_wherever_there_are_elements(condition, elements, holds):
    assert holds_unless_empty(condition, elements) == holds
