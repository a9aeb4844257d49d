import logging
import random

import numpy as np
import pytest
from passes.rewriting import applied, assert_same_meaning, parse

import anyshape
from anyshape import ops
from anyshape.api.model import build_of
from anyshape.api.recipe import Recipe
from anyshape.passes import fuse_gemm_pointwise, fuse_pointwise, join_in_place
from anyshape.verify.diagnosis import first_wrong_kernel
from anyshape.verify.harness import Harness
from anyshape.verify.programs import PROGRAMS
from anyshape.verify.sketch import Sketch

PRODUCTS = "main(x: f32[n, 8], w: f32[8, 8]) { %a = dot(x, w); %b = dot(%a, w); %c = dot(%b, w); BODY }"


def count(module, kind):
    return sum(isinstance(ins.op, kind) for ins in module.walk())


@pytest.mark.parametrize(
    ("body", "buffers", "copies", "concats"),
    [
        ("%j = concat[1](%a, %b, %c)", 1, 0, 0),
        ("%j = concat[0](%a, %b, %c)", 1, 0, 0),
        ("%j = concat[1](x, %c)", 1, 1, 0),
        ("%t = pointwise[tanh](x); %j = concat[1](%t, %c)", 1, 1, 0),
        ("%t = transpose[[1, 0]](%c); %u = transpose[[1, 0]](x); %j = concat[0](%t, %u)", 0, 1, 1),
        ("%t = pointwise[tanh](x); %j = concat[1](x, %t, %c)", 0, 1, 1),
        ("%j = concat[1](%c, %c)", 0, 1, 1),
        ("%s = slice[[0, 0], [1, 1], [n, 3]](x); %j = concat[1](%s, %c)", 0, 1, 1),
    ],
    ids=["columns", "rows", "an input", "a computed part", "transposed", "two left over", "twice", "unaligned"],
)
def test_at_most_one_part_gets_a_kernel(body, buffers, copies, concats):
    program = parse(PRODUCTS.replace("BODY", f"{body}; %r = transpose[[1, 0]](%j); %y = dot(%r, %j); return %y"))
    result = applied([fuse_gemm_pointwise, fuse_pointwise, join_in_place], program)
    kinds = [ins.op.kind for ins in result.main if isinstance(ins.op, ops.Fused)]
    assert (count(result.main, ops.Allocate), kinds.count("pointwise"), count(result.main, ops.Concat)) == (
        buffers,
        copies,
        concats,
    )
    assert_same_meaning(program, result)


def test_a_dense_block_is_one_buffer_and_no_copy():
    main = build_of(anyshape.compile(PROGRAMS["joined_in_place_f32"].onnx(), "cpu")).program.main
    assert (count(main, ops.Allocate), count(main, ops.Joined), count(main, ops.Concat)) == (1, 2, 0)


def test_its_launches_are_checked_one_by_one():
    harness = PROGRAMS["joined_in_place_f32"].harness(None)
    inputs = [np.random.default_rng(0).standard_normal((2, 16, 5, 7), np.float32)]
    assert "is right on its own operands" in first_wrong_kernel(harness, Recipe.of("cpu"), inputs).text


def test_it_is_saved(tmp_path):
    model = anyshape.compile(PROGRAMS["joined_in_place_f32"].onnx(), "cpu")
    model.save(tmp_path / "m.anyshape")
    inputs = [np.random.default_rng(0).standard_normal((2, 16, 5, 7), np.float32)]
    np.testing.assert_array_equal(anyshape.load(tmp_path / "m.anyshape").run(inputs), model.run(inputs))


def test_an_overflow_in_a_part_is_still_seen(caplog):
    g = Sketch()
    x = g.input("n", 16)
    joined = g.Concat(x @ g.weight(16, 16), g.Tanh(x) @ g.weight(16, 16), axis=1)
    model = anyshape.compile(g.model([g.ArgMax(joined @ g.weight(32, 16), axis=1)]), "cpu", precision="fp16")
    assert count(build_of(model).program.main, ops.Joined) == 1
    with caplog.at_level(logging.WARNING):
        model.run([np.full((3, 16), 6e4, np.float32)])
    assert "overflow" in caplog.text


def tangle(seed):
    """Concats of products, norms, slices and one another, which share parts in every order."""
    g, choose = Sketch(seed), random.Random(seed)
    values = [g.input("batch", "seq", 16)]

    def product(x, width):
        return x @ g.weight(x.dims[-1], width, terms=x.dims[-1])

    def step(x):
        recent = values[-choose.randint(2, 4) :]
        match choose.randrange(10):
            case 0 | 1 | 2:
                return g.Tanh(product(x, choose.choice([16, 32, 24])))
            case 3:
                return g.Softmax(x)
            case 4:
                return g.Slice(x, [x.dims[-1] // 2], [x.dims[-1]], [2])
            case 5:
                return product(x.reshape(-1, x.dims[-1]), 16).reshape(x.size(0), x.size(1), 16)
            case 6:
                twice = g.Concat(product(x, 16), g.Relu(product(x, 16)), axis=choose.randrange(2))
                return g.Slice(product(twice, 16), [0, 0], g.vector(x.size(0), x.size(1)), [0, 1])
        parts = choose.choice([recent, recent[::-1], [x, g.Neg(recent[-1])]])
        values.append(g.Concat(*parts, axis=2))
        return product(values[-1], 16)

    for _ in range(10):
        values.append(step(choose.choice([x for x in values[-3:] if x.dims[-1] < 200])))
    return g.model([product(x, 8) for x in (values[-1], *choose.sample(values[1:-1], 2))])


@pytest.mark.parametrize(("seed", "precision"), [(0, None), (1, "fp16"), (2, None), (3, "bf16")])
def test_tangled_concats_agree_with_the_reference(seed, precision):
    harness = Harness.of(anyshape.parse_onnx(tangle(seed)), precision)
    report = harness.sweep(Recipe.of("cpu", precision).compile(harness.program), 4)
    assert report.passed, report
