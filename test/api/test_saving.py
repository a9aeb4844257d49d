import json
import multiprocessing
import os
import pickle
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import TABLE, WEIGHT, check_tagger, normal, onnx_model, tagger, tagger_inputs

import anyshape
from anyshape import targets
from anyshape.api import container, saving
from anyshape.api.model import build_of
from anyshape.compiler.ir import Constant
from anyshape.driver.demo import encoder
from anyshape.verify.harness import Harness


@pytest.fixture(scope="module")
def saved(target, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "tagger.anyshape"
    (model := anyshape.compile(tagger(), target, dims={"batch": (1, 64)})).save(path)
    return model, path


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    path = tmp_path_factory.mktemp("content") / "tagger.anyshape"
    anyshape.compile(tagger(), "cpu").save(path)
    return path.read_bytes()


def sites(model):
    return [(x.name, x.nodes, [(k.name, k.source, k.binary, k.cost) for k in x.kernels]) for x in model.launches]


def test_a_loaded_model_is_the_one_that_was_saved(saved, monkeypatch, caplog):
    model, path = saved
    monkeypatch.setattr(type(targets.resolve(model.target)), "build", lambda *_: pytest.fail("it compiled"))
    loaded = anyshape.load(path)
    assert (loaded.target, loaded.inputs, loaded.outputs) == (model.target, model.inputs, model.outputs)
    assert sites(loaded) == sites(model) and not caplog.records
    for inputs in (tagger_inputs(1, 1), tagger_inputs(3, 37)):
        check_tagger(outputs := loaded.run(inputs), inputs)
        assert all(map(np.array_equal, outputs, model.run(inputs)))
    with pytest.raises(anyshape.Error, match="outside its bounds"):
        loaded.run(tagger_inputs(65, 1))


def test_weights_are_mapped_and_stored_once(saved):
    _, path = saved
    assert path.read_bytes().count(TABLE.tobytes()) == 1
    stored = [x.op.value for x in build_of(anyshape.load(path)).program.main.walk() if isinstance(x.op, Constant)]
    large = [x for x in stored if x.size >= WEIGHT.size]
    assert len(large) == 2 and all(not x.flags.owndata and x.ctypes.data % 256 == 0 for x in large)


def test_loading_and_running_import_neither_onnx_nor_networkx(saved):
    script = """if True:
        import sys, anyshape
        anyshape.load(sys.argv[1]).run([[[1, 2]], [[[1.0], [2.0]]]])
        sys.exit(", ".join({"onnx", "networkx", "typer", "ml_dtypes"} & sys.modules.keys()) or 0)
    """
    subprocess.run([sys.executable, "-c", script, saved[1]], check=True)


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_file_of_another_release_is_compiled_again_as_well_as_before(tmp_path, monkeypatch, caplog, precision):
    program = anyshape.parse_onnx(encoder())
    (model := anyshape.compile(program, "cpu", precision=precision)).save(tmp_path / "old.anyshape")
    monkeypatch.setattr(saving, "source_digest", lambda: "another")
    loaded = anyshape.load(tmp_path / "old.anyshape")
    assert "another version of anyshape" in caplog.text and "compiled again" in caplog.text
    assert len(loaded.launches) == len(model.launches)
    assert Harness.of(program, precision).sweep(loaded, 3).passed


def test_a_file_for_another_cpu_is_compiled_again(tmp_path, monkeypatch, caplog):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(saving, "host_machine", lambda here=saving.host_machine(): [*here, "avx4096"])  # noqa: B008
        anyshape.compile(tagger(), "cpu").save(tmp_path / "other.anyshape")
    check_tagger(anyshape.load(tmp_path / "other.anyshape").run(tagger_inputs()), tagger_inputs())
    assert "another CPU, with avx4096" in caplog.text


@pytest.mark.needs("nvrtc", "g++")
def test_a_file_for_another_card_is_compiled_again(tmp_path, monkeypatch, caplog):
    anyshape.compile(tagger(), "gpu:sm_90").save(tmp_path / "other.anyshape")
    resolve = targets.resolve
    monkeypatch.setattr(targets, "resolve", lambda name, device: resolve("emu:gfx942" if name == "gpu" else name))
    check_tagger(anyshape.load(tmp_path / "other.anyshape").run(tagger_inputs()), tagger_inputs())
    assert "compiled for gpu:sm_90, and the card here is emu:gfx942" in caplog.text


def test_narrow_inputs_and_odd_constants_survive(tmp_path):
    proto = onnx_model(
        "(float[n, 20] x) => (float[n, 20] y) { kept = Where(flags, x, row) y = Add(kept, x) }",
        flags=normal(20) > 0,
        row=normal(1, 20),
    )
    model = anyshape.compile(proto, "cpu", precision="bf16", keep_io_types=False)
    model.save(tmp_path / "m.anyshape")
    x = normal(3, 20).astype(model.inputs[0].dtype)
    assert anyshape.load(tmp_path / "m.anyshape").run([x])[0].tobytes() == model.run([x])[0].tobytes()


def test_saving_over_a_loaded_file_leaves_the_loaded_model_whole(tmp_path, content):
    (path := tmp_path / "m.anyshape").write_bytes(content)
    loaded = anyshape.load(path)
    anyshape.compile(onnx_model("(float[n] x) => (float[n] y) { y = Neg(x) }"), "ref").save(path)
    check_tagger(loaded.run(tagger_inputs()), tagger_inputs())


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "m.anyshape").write_bytes(b"old")
    model = anyshape.compile(tagger(), "ref")
    with pytest.raises(anyshape.Error, match=r"cannot write .*No such file"):
        model.save(tmp_path / "nowhere" / "m.anyshape")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(anyshape.Error, match="No space left"):
        model.save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: tagger().SerializeToString(), "not a saved anyshape model"),
        (lambda data: data[:12], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + b"\n", "corrupt"),
        (lambda data: data[:8] + b"\x63" + data[9:], "format version 99.*upgrade"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, content, damage, complaint):
    (tmp_path / "m.anyshape").write_bytes(damage(content))
    with pytest.raises(anyshape.Error, match=complaint):
        anyshape.load(tmp_path / "m.anyshape")


@given(st.integers(0, 31) | st.integers(0, 10**6), st.integers(1, 255))
def test_any_changed_byte_is_noticed(content, position, bits):
    damaged = bytearray(content)
    damaged[position % len(content)] ^= bits
    with pytest.raises(anyshape.Error):
        container.copied(bytes(damaged), "it")


junk = st.sampled_from([None, -1, 0, 2**70, 1.5, "", "f16", "tpu", [], [0, 0], [256, 7], [-1, 5], [[]], {}, {"a": 1}])


@given(st.data())
def test_a_wrong_manifest_under_a_good_checksum_loads_or_raises_our_error(content, data):
    start = struct.unpack_from("<Q", content, 16)[0]
    place = manifest = json.loads(content[start:])
    while True:
        key = data.draw(st.sampled_from(sorted(place) if isinstance(place, dict) else range(len(place))))
        if not (place[key] and isinstance(place[key], dict | list) and data.draw(st.integers(0, 5))):
            break
        place = place[key]
    place[key] = data.draw(junk)
    body = content[32:start] + (text := json.dumps(manifest).encode())
    forged = struct.pack("<8sIIQQ", b"ANYSHAPE", container.VERSION, zlib.crc32(body), start, len(text)) + body
    try:
        saved = saving.sole_program(container.copied(forged, "it"))
        programs = [saved.source(), saved.read(0)[1].program]
    except anyshape.Error:
        return
    assert [program.output_names for program in programs] == [("scores", "odds")] * 2


def test_a_pickled_model_is_the_same_model(saved):
    copy = pickle.loads(pickle.dumps(saved[0]))
    assert sites(copy) == sites(saved[0])
    check_tagger(copy.run(tagger_inputs()), tagger_inputs())


def test_a_model_runs_in_a_worker_process():
    model, inputs = anyshape.compile(tagger(), "cpu", threads=1), tagger_inputs(3, 9)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        check_tagger(pool.submit(model.run, inputs).result(), inputs)


@pytest.mark.parametrize("version", range(1, container.VERSION + 1))
def test_a_file_of_each_format_version_opens(version):
    """Never make these files anew: they stand for those that users hold."""
    model = anyshape.load(Path(__file__).with_name(f"version{version}.anyshape"))
    for inputs in (tagger_inputs(1, 1), tagger_inputs(3, 20)):
        check_tagger(model.run(inputs), inputs)
