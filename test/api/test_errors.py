"""Bad files, options and inputs give an anyshape.Error that names the cause, and the model works afterwards."""

import numpy as np
import pytest
from models import check_tagger, onnx_model, tagger, tagger_inputs

import anyshape


@pytest.fixture(scope="module")
def model(target):
    return anyshape.compile(tagger(), target, dims={"batch": (1, 4)})


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "cannot read .*model.onnx.*No such file"),
        (b"", "model.onnx' is empty"),
        (b"not a model at all", "model.onnx' is not a valid ONNX model"),
        (tagger().SerializeToString()[:3000], "cut short"),
        (onnx_model("(float[n] x) => (float[n] y) { y = Frobnicate(x) }").SerializeToString(), "Frobnicate: node 'y'"),
    ],
    ids=["missing", "empty", "junk", "cut", "unknown op"],
)
def test_a_bad_file_is_named(tmp_path, content, complaint):
    if content is not None:
        (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(anyshape.Error, match=complaint):
        anyshape.compile(tmp_path / "model.onnx", "ref")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"target": "tpu"}, "unknown target 'tpu'"),
        ({"precision": "fp8"}, "unknown precision 'fp8'"),
        ({"keep_io_types": False}, "needs precision"),
        ({"threads": 0}, "threads must be a positive integer"),
        ({"dims": {"length": 3}}, "no symbol 'length'"),
        ({"input_dims": {"ids": [1]}}, "has rank 2"),
    ],
)
def test_a_bad_option_is_named(options, complaint):
    with pytest.raises(anyshape.Error, match=complaint):
        anyshape.compile(tagger(), **{"target": "ref"} | options)


GOOD = tagger_inputs()


@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [
        ({"tokens": GOOD["ids"], "gain": GOOD["gain"]}, "unknown input 'tokens'; missing input 'ids'"),
        ([GOOD["ids"]], "has 2 inputs .* but 1 were given"),
        (GOOD["ids"], "must be a dict by name or a list"),
        (GOOD | {"ids": GOOD["ids"].astype(np.float32)}, "'ids' must be int64, but is float32"),
        (GOOD | {"ids": "hello"}, "'ids' must be int64"),
        (GOOD | {"ids": GOOD["ids"][0]}, "'ids' must have rank 2"),
        (GOOD | {"gain": np.ones((2, 5, 3), np.float32)}, "'gain' must have size 1 along axis 2, but has 3"),
        (GOOD | {"gain": GOOD["gain"][:, :4]}, "'gain' has seq = 4, but 'ids' has seq = 5"),
        (tagger_inputs(batch=5), "batch = 5, outside its bounds of 1:4"),
        (GOOD | {"ids": GOOD["ids"] + 2**40}, "'words'.*out of range|out of range.*'words'"),
    ],
    ids=["name", "count", "container", "type", "text", "rank", "size", "symbol", "bounds", "index"],
)
def test_a_bad_input_is_named_and_the_model_still_works(model, inputs, complaint):
    with pytest.raises(anyshape.Error, match=complaint):
        model.run(inputs)
    check_tagger(model.run(GOOD), GOOD)


def misaligned(x):
    moved = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


class OnlyDlpack:
    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        lambda x: x.repeat(2, 1)[:, ::2],
        lambda x: x.astype(x.dtype.newbyteorder()),
        misaligned,
        read_only,
        OnlyDlpack,
        np.ndarray.tolist,
    ],
    ids=["fortran", "strided", "swapped", "misaligned", "read-only", "dlpack", "list"],
)
def test_any_layout_gives_the_result_of_a_clean_array(model, disguise):
    for got, clean in zip(model.run({name: disguise(x) for name, x in GOOD.items()}), model.run(GOOD)):
        np.testing.assert_array_equal(got, clean)


def test_outputs_belong_to_the_caller(model):
    first = model.run(GOOD)
    model.run(GOOD | {"gain": -GOOD["gain"]})
    check_tagger(first, GOOD)
