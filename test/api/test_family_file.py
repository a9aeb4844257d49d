"""Saving and pickling the models that are compiled for each kind of input."""

import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from api.test_kinds import JOIN, KINDS, SUM, compiles, floats, join  # noqa: F401 - `compiles` is a fixture
from frontend.onnx_cases import assert_same, parse, peer
from frontend.test_sequences import CASES, assert_equal

import anyshape
from anyshape.api import container, family_file, saving
from anyshape.errors import InputError

EVERY = {name: (parse(graph), runs) for name, (graph, runs, _) in KINDS.items()}
EVERY |= {name: (parse(graph, 18), runs) for name, (graph, runs, *_) in CASES.items()}


@pytest.mark.parametrize("name", EVERY)
def test_a_copy_serves_new_kinds_and_then_keeps_them(name, compiles):  # noqa: F811
    proto, runs = EVERY[name]
    expected, model = [peer(proto).run(None, inputs) for inputs in runs], anyshape.compile(proto, "ref")
    for _ in range(2):
        model = pickle.loads(pickle.dumps(model))
        compiles.clear()
        for inputs, outputs in zip(runs, expected):
            assert_equal(model.run(inputs), outputs)
    assert not compiles


def test_the_kinds_in_a_file_run_without_onnx_or_the_passes(tmp_path):
    model = anyshape.compile(parse(JOIN), "cpu")
    model.run(join(3, 1))
    model.save(tmp_path / "join.anyshape")
    script = """if True:
        import sys, numpy as np, anyshape
        model = anyshape.load(sys.argv[1])
        for past in (1, 4):
            assert model.run([np.ones((1, past, 2), "f"), np.ones((1, 1, 2), "f")])[0].shape == (1, past + 1, 2)
        sys.exit(", ".join({"onnx", "anyshape.passes.simplify"} & sys.modules.keys()) or 0)
    """
    subprocess.run([sys.executable, "-c", script, tmp_path / "join.anyshape"], check=True)


def test_a_file_of_another_release_keeps_its_kinds(tmp_path, monkeypatch):
    graph, runs, _ = KINDS["a rank depends on a count in the data"]
    model = anyshape.compile(parse(graph), "ref")
    expected = [model.run(inputs) for inputs in runs]
    model.save(tmp_path / "model.anyshape")
    monkeypatch.setattr(saving, "source_digest", lambda: "another")
    loaded = anyshape.load(tmp_path / "model.anyshape")
    assert_equal([loaded.run(inputs) for inputs in runs], expected)


WEIGHTED = """(float[n,256] a, float[n,256] b, float[256,384] w1, float[128,384] w2) => (z) {
    x = Concat<axis = 0>(a, b) y = MatMul(x, w1) z = Gemm<transB = 1>(y, w2)}"""
UNEVEN = floats(a=(1, 256), b=(2, 256))


@pytest.mark.parametrize(("precision", "external"), [(None, False), ("fp16", True)])
def test_the_onnx_model_adds_no_second_copy_of_the_weights(tmp_path, precision, external):
    onnx.save(parse(WEIGHTED), path := tmp_path / "model.onnx", save_as_external_data=external, location="weights")
    model = anyshape.compile(path, "cpu", precision=precision)
    model.save(saved := tmp_path / "model.anyshape")
    assert sum(map(len, saving.extras(container.mapped(saved)).values())) < 4096
    expected = model.run(UNEVEN)
    for source in (path, tmp_path / "weights"):
        source.unlink(missing_ok=True)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(anyshape.load(saved))).run(UNEVEN), expected)


def test_an_onnx_model_that_would_swell_the_file_is_kept_only_once_it_is_needed(monkeypatch):
    monkeypatch.setattr(family_file, "_SPARE_BYTES", 0)
    model = anyshape.compile(parse(JOIN), "ref")
    with pytest.raises(InputError, match=r"'x' has s = 1, but 'past' has s = 3.*before saving it, run it once"):
        pickle.loads(pickle.dumps(model)).run(join(3, 1))
    model.run(join(3, 1))
    inputs = floats(past=(1, 3, 2), x=(1, 2, 2))
    assert_same(pickle.loads(pickle.dumps(model)).run(inputs), peer(parse(JOIN)).run(None, inputs))


def test_a_copy_keeps_its_bounds_and_precision():
    model = anyshape.compile(parse(SUM), "ref", dims={"n": (1, 4)}, precision="fp16", keep_io_types=False)
    copy, axes = pickle.loads(pickle.dumps(model)), [np.int64([1]), np.int64([0])]
    assert_same(copy.run([np.ones((2, 3), np.float16), *axes]), [np.float16([[3, 3]])])
    with pytest.raises(InputError, match="outside its bounds of 1:4"):
        copy.run([np.ones((5, 3), np.float16), *axes])
