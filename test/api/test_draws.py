"""Random ops draw afresh in each round and each run, and a seed makes the whole sequence repeatable."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from frontend.onnx_cases import parse
from models import normal

import anyshape
from anyshape.errors import InputError
from anyshape.verify import verify

X = [np.ones(64, np.float32)]
DROPOUT = "(float[n] x) => (z) <float rate = {0.5}, bool yes = {1}> {z = Dropout(x, rate, yes)}"
NOISE = "(float[n] x) => (z) {z = RandomUniformLike(x)}"
LOOP = """Loop(trips, "") <body = b (int64 {0}, bool c{0}) => (bool d{0}, float[] e{0})
    {{d{0} = Identity(c{0}) e{0} = {1}}}>"""
INNER = LOOP.format("j", "RandomUniformLike(x)")
LOOPS = f"(float[n] x) => (y, z) <int64 trips = {{3}}> {{y = {LOOP.format('i', INNER)} z = {LOOP.format('i', INNER)}}}"


def draws(model, count=3, inputs=X):
    return [model.run(inputs)[0].tobytes() for _ in range(count)]


def test_dropout_differs_between_runs():
    model = anyshape.compile(parse(DROPOUT), "ref")
    assert [port.name for port in model.inputs] == ["x"]
    assert len(set(draws(model) + draws(anyshape.compile(parse(DROPOUT), "ref")))) == 6
    assert set(model.run({"x": X[0]})[0]) == {0, 2}


def test_noise_differs_between_rounds_and_between_loops(target):
    outputs = anyshape.compile(parse(LOOPS), target, seed=1).run(X)
    assert len({row.tobytes() for row in np.reshape(outputs, (18, 64))}) == 18
    np.testing.assert_array_equal(outputs, anyshape.compile(parse(LOOPS), "ref", seed=1).run(X))


def test_every_target_draws_one_sequence_even_where_it_replays_a_graph(target):
    graph = "(float[n] x) => (z) <int64[1] k = {8}> {u = RandomUniformLike(x) z, at = TopK(u, k)}"
    ours, reference = (draws(anyshape.compile(parse(graph), name, seed=5), 6) for name in (target, "ref"))
    assert ours == reference and len(set(ours)) == 6


def test_a_seed_repeats_the_sequence_across_saving(tmp_path):
    first = draws(model := anyshape.compile(parse(NOISE), "ref", seed=np.int64(7)))
    model.save(tmp_path / "noise.anyshape")
    from_ir = anyshape.compile(anyshape.parse_onnx(parse(NOISE)), "ref", seed=7)
    for copy in (anyshape.load(tmp_path / "noise.anyshape"), pickle.loads(pickle.dumps(model)), from_ir):
        assert draws(copy) == first


def test_another_seed_gives_another_sequence_in_spite_of_the_cache():
    assert len({x for seed in (7, 8, None) for x in draws(anyshape.compile(parse(NOISE), "cpu", seed=seed))}) == 9


def test_copies_of_a_model_with_no_seed_share_nothing():
    content = pickle.dumps(anyshape.compile(parse(NOISE), "ref"))
    assert not set(draws(pickle.loads(content))) & set(draws(pickle.loads(content)))


def test_a_nodes_own_seed_repeats_its_sequence():
    seeded = parse(NOISE.replace("Like", "Like<seed = 3.0>"))
    first, second = draws(anyshape.compile(seeded, "ref")), draws(anyshape.compile(seeded, "ref", seed=9))
    assert first == second and len(set(first)) == 3


def test_threads_share_out_the_sequence():
    model = anyshape.compile(parse(NOISE), "cpu", seed=2)
    with ThreadPoolExecutor(4) as pool:
        found = [x for part in pool.map(lambda _: draws(model, 50), range(4)) for x in part]
    assert sorted(found) == sorted(draws(anyshape.compile(parse(NOISE), "ref", seed=2), 200))


def test_a_run_that_tries_several_variants_draws_once():
    graph = "(float[b,n] x) => (z) {u = RandomUniformLike(x) z = Squeeze(u)}"
    model, plain = (anyshape.compile(parse(text), "ref", seed=4) for text in (graph, graph.replace("Squeeze", "Abs")))
    copy = pickle.loads(pickle.dumps(model))
    for batch in (2, 1, 1, 3, 1):
        inputs = [normal(batch, 5)]
        assert draws(model, 1, inputs) == draws(plain, 1, inputs) == draws(copy, 1, inputs)


@pytest.mark.parametrize("seed", [-1, 1.5, "1", 2**64])
def test_a_bad_seed_is_named(seed):
    with pytest.raises(InputError, match="seed must be None or an integer"):
        anyshape.compile(parse(NOISE), "ref", seed=seed)


def test_verify_gives_both_sides_the_same_draws():
    report = verify(parse(DROPOUT), "cpu", shapes=3)
    assert report.passed and all(
        trial.differences[0].compared for trial in report.trials if 0 not in trial.sizes.values()
    )


def test_a_model_with_random_ops_can_be_calibrated():
    graph = "(float[n,64] x, float[64,64] w) => (z) {u = RandomUniformLike(x) z = MatMul(u, w)}"
    inputs = {"x": normal(32, 64)}
    sources = anyshape.quantize(parse(graph), [inputs]), parse(graph)
    rough, exact = (anyshape.compile(source, "ref", seed=0).run(inputs)[0] for source in sources)
    assert 0 < np.linalg.norm(rough - exact) < 0.02 * np.linalg.norm(exact)
