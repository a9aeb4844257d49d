"""Files as people save them, and files that are broken."""

import mmap
import random

import numpy as np
import onnx
import pytest
from frontend.onnx_cases import assert_same, feeds, parse, peer

import anyshape
from anyshape.errors import ModelError
from anyshape.ops import Constant

LINEAR = "(float[n,40] x, float[40,40] w, float[40] wb) => (float[n,40] y) {p = MatMul(x, w) y = Add(p, wb)}"


def assert_is_linear(source):
    model = parse(LINEAR)
    inputs = feeds(model, {"n": 3})
    assert_same(anyshape.compile(source, "ref").run(inputs), peer(model).run(None, inputs))


def save_external(folder):
    folder.mkdir(exist_ok=True)
    onnx.save(parse(LINEAR), folder / "model.onnx", save_as_external_data=True, location="model.data")
    return folder / "model.onnx"


def relocate(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


@pytest.mark.parametrize("suffix", [".onnx", ".bin", ".onnxtxt", ".textproto", ".json"])
@pytest.mark.filterwarnings("ignore:The onnxtxt format")
def test_reads_every_format(suffix, tmp_path):
    onnx.save(parse(LINEAR), path := tmp_path / f"model{suffix}")
    assert_is_linear(path)
    assert_is_linear(str(path))


def test_reads_bytes():
    assert_is_linear(parse(LINEAR).SerializeToString())


def test_a_model_outlives_its_file(tmp_path):
    onnx.save(parse(LINEAR), path := tmp_path / "model.onnx")
    program = anyshape.parse_onnx(path)
    path.write_bytes(b"")
    assert_is_linear(program)


def test_external_data_is_mapped_and_may_lie_past_4_gib(tmp_path):
    path, offset = save_external(tmp_path), 5 << 30
    data = (tmp_path / "model.data").read_bytes()
    with (tmp_path / "far.data").open("wb") as file:
        file.seek(offset)
        file.write(data)
    relocate(path, location="far.data", offset=str(offset))
    assert_is_linear(path)
    (owner,) = (x.op.value for x in anyshape.parse_onnx(path).main if isinstance(x.op, Constant) and x.dims == (40, 40))
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(owner.obj, mmap.mmap)


def test_follows_the_links_of_a_hugging_face_cache(tmp_path):
    blobs, snapshot = save_external(tmp_path / "blobs").parent, tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for name, blob in (("model.onnx", "aa"), ("model.data", "bb")):
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    assert_is_linear(snapshot / "model.onnx")


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_refuses_data_outside_the_models_folder(way, tmp_path):
    path = save_external(tmp_path / "inner")
    outside = (path.parent / "model.data").rename(tmp_path / "model.data")
    (path.parent / "link.data").symlink_to(outside)
    relocate(path, location={"parent": "../model.data", "absolute": str(outside), "link": "link.data"}[way])
    with pytest.raises(ModelError, match=r"tensor 'w'.*leaves the model's folder"):
        anyshape.parse_onnx(path)


@pytest.mark.parametrize(
    "damage, complaint",
    [
        (lambda data: data.unlink(), "cannot read the external data file .*model.data"),
        (lambda data: data.write_bytes(b"\0" * 100), "bytes 0 to 6400 of 'model.data', which has only 100"),
        (lambda data: data.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
    ],
)
def test_explains_bad_external_data(damage, complaint, tmp_path):
    path = save_external(tmp_path)
    damage(tmp_path / "model.data")
    with pytest.raises(ModelError, match=complaint):
        anyshape.parse_onnx(path)


def test_external_data_needs_the_path(tmp_path):
    with pytest.raises(ModelError, match="pass the model's path"):
        anyshape.parse_onnx(save_external(tmp_path).read_bytes())


@pytest.mark.parametrize(
    "content, complaint",
    [
        (None, "cannot read the model file .*No such file"),
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"<!doctype html><title>Not found</title>", "not a valid ONNX model"),
        (parse(LINEAR).SerializeToString()[:3000], "cut short"),
        (parse("(float[n] name) => (name) {}").SerializeToString().replace(b"name", b"n\xffme"), "is not UTF-8"),
    ],
    ids=["missing", "empty", "pointer", "text", "cut", "bytes"],
)
def test_explains_a_bad_file(content, complaint, tmp_path):
    path = tmp_path / "model.onnx"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ModelError, match=complaint) as caught:
        anyshape.parse_onnx(path)
    assert str(path) in str(caught.value)


def test_explains_a_source_that_is_no_file(tmp_path):
    with pytest.raises(ModelError, match="is not a file"):
        anyshape.parse_onnx(tmp_path)
    with pytest.raises(anyshape.Error, match=r"expected a path, bytes or an onnx\.ModelProto, but got int"):
        anyshape.parse_onnx(3)


def test_explains_a_tensor_with_too_little_data():
    model = parse(LINEAR)
    model.graph.initializer[0].dims[0] = 1 << 40
    with pytest.raises(ModelError, match=r"tensor 'w'.*but 6400 are stored"):
        anyshape.parse_onnx(model)


def test_a_damaged_file_imports_or_is_refused():
    graph = """(float[n,2,6,6] x, float[2,2,1,1] w, int64[1] k) => (y) <int64[2] s = {0,-1}, int64[1] e = {3}>
               {c = Conv<pads = [1,1,1,1]>(x, w) p = MaxPool<kernel_shape = [2,2]>(c) r = Reshape(p, s)
                t = Transpose<perm = [1,0]>(r) g = Gather(t, k) l = Slice(g, k, e) y = Softmax<axis = 1>(l)}"""
    data, rng, refused = parse(graph).SerializeToString(), random.Random(0), 0
    for _ in range(3000):
        damaged = bytearray(data)
        for _ in range(rng.randint(1, 2)):
            damaged[rng.randrange(len(data))] = rng.choice([0, 1, 2, 3, 7, 127, 255, rng.randrange(256)])
        try:
            anyshape.parse_onnx(bytes(damaged))
        except anyshape.Error:
            refused += 1
    assert 0 < refused < 3000
