"""The cache of whole compiled models."""

import json
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from models import check_tagger, normal, onnx_model, tagger, tagger_inputs

import anyshape
from anyshape.api import caching, fingerprints
from anyshape.driver import main
from anyshape.targets import cache
from anyshape.targets.cpu.target import CpuTarget

X = normal(3, 40)


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    """The folder of an empty cache of models. The kernels are still those of the whole test run."""
    kernels = cache._path
    shared = os.environ["ANYSHAPE_CACHE"]
    monkeypatch.setenv("ANYSHAPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_path", lambda key: (x := kernels(key)) and type(x)(shared, x.parent.name, x.name))
    monkeypatch.setattr(cache, "MODEL_LIMIT", 1 << 30)
    return tmp_path / "cache" / "models"


@pytest.fixture
def builds(monkeypatch):
    """A list that grows with each compile."""
    made, build = [], CpuTarget.build
    monkeypatch.setattr(CpuTarget, "build", lambda *arguments: (made.append(1), build(*arguments))[1])
    return made


def shift(seed=0):
    return onnx_model("(float[n, 40] x) => (float[n, 40] y) { y = Add(x, w) }", w=normal(1, 40, seed=seed))


def check_shift(model, seed=0):
    assert np.array_equal(model.run([X])[0], X + normal(1, 40, seed=seed))


@pytest.mark.parametrize("form", ["path", "bytes", "proto", "program"])
def test_a_second_compile_is_found_and_another_weight_is_not(form, tmp_path, builds):
    def source(seed):
        proto, path = shift(seed), tmp_path / "m.onnx"
        onnx.save(proto, path)
        os.utime(path, (0, 0))
        return {"bytes": path.read_bytes(), "proto": proto, "program": anyshape.parse_onnx(path)}.get(form, path)

    for seed, compiles in [(0, 1), (0, 1), (1, 2), (0, 2)]:
        check_shift(anyshape.compile(source(seed), "cpu"), seed)
        assert len(builds) == compiles


def test_external_data_counts(tmp_path, builds):
    for seed, compiles in [(0, 1), (0, 1), (1, 2), (0, 2)]:
        (tmp_path / "w.bin").unlink(missing_ok=True)
        onnx.save(shift(seed), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
        check_shift(anyshape.compile(tmp_path / "m.onnx", "cpu"), seed)
        assert len(builds) == compiles
    (tmp_path / "w.bin").unlink()
    with pytest.raises(anyshape.Error, match=r"w\.bin"):
        anyshape.compile(tmp_path / "m.onnx", "cpu")


def test_all_that_decides_a_model_is_in_its_key(builds, monkeypatch):
    asked = [{}, {"precision": "bf16"}, {"dims": {"n": 3}}, {"dims": {"n": (1, 9)}}, {"input_dims": {"x": ["m", 40]}}]
    asked.append({"precision": "bf16", "keep_io_types": False})
    for options in [*asked, *asked, {"threads": 1}]:
        anyshape.compile(shift(), "cpu", **options)
    assert len(builds) == len(asked)
    monkeypatch.setenv("ANYSHAPE_WINOGRAD", "off")
    anyshape.compile(shift(), "cpu")
    monkeypatch.setattr(fingerprints, "_installation", fingerprints._installation.__wrapped__)
    for name, other in [("source_digest", "other code"), ("host_machine", ["another CPU"])]:
        monkeypatch.setattr(fingerprints, name, lambda other=other: other)
        anyshape.compile(shift(), "cpu")
    assert len(builds) == len(asked) + 3


def test_a_found_model_still_compiles_for_a_new_kind_of_input_and_that_is_cached_too(tmp_path, builds):
    onnx.save(onnx_model("(float[n] a, float[n] b) => (y) { y = Concat<axis = 0>(a, b) }"), tmp_path / "m.onnx")
    anyshape.compile(tmp_path / "m.onnx", "cpu")
    for _ in range(2):
        assert anyshape.compile(tmp_path / "m.onnx", "cpu").run([[1.0], [2.0, 3.0]])[0].tolist() == [1, 2, 3]
        assert len(builds) == 2


def test_a_found_model_can_be_saved(tmp_path, builds):
    anyshape.compile(tagger(), "cpu")
    anyshape.compile(tagger(), "cpu").save(tmp_path / "m.anyshape")
    check_tagger(anyshape.load(tmp_path / "m.anyshape").run(tagger_inputs()), tagger_inputs())
    assert len(builds) == 1


def test_the_warnings_of_a_compile_are_given_again(monkeypatch, builds, caplog):
    build = CpuTarget.build
    monkeypatch.setattr(CpuTarget, "build", lambda *x: (logging.getLogger("anyshape").warning("100%%"), build(*x))[1])
    for _ in range(2):
        anyshape.compile(shift(), "cpu")
    assert caplog.messages == ["100%%"] * 2 and len(builds) == 1


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "swapped"])
def test_a_damaged_entry_is_replaced(models, builds, damage, caplog):
    anyshape.compile(shift(1), "cpu")
    (other,) = models.iterdir()
    anyshape.compile(shift(), "cpu")
    (entry,) = set(models.iterdir()) - {other}
    data = entry.read_bytes()
    flipped = data[:300] + bytes([data[300] ^ 1]) + data[301:]
    entry.write_bytes({"empty": b"", "cut": data[:-9], "flipped": flipped, "swapped": other.read_bytes()}[damage])
    for _ in range(2):
        check_shift(anyshape.compile(shift(), "cpu"))
    assert len(builds) == 3 and not caplog.records


def test_a_file_that_changes_during_its_compile_is_not_cached(tmp_path, models, monkeypatch):
    def of_contents(contents, original=fingerprints.of_contents):
        digest = original(contents)
        os.replace(tmp_path / "new.onnx", tmp_path / "m.onnx")
        return digest

    onnx.save(shift(0), tmp_path / "m.onnx")
    onnx.save(shift(1), tmp_path / "new.onnx")
    monkeypatch.setattr(fingerprints, "of_contents", of_contents)
    check_shift(anyshape.compile(tmp_path / "m.onnx", "cpu"), 1)
    assert not list(models.glob("*"))


def test_the_models_used_longest_ago_go_and_those_in_use_still_run(models, builds, monkeypatch):
    anyshape.compile(shift(0), "cpu")
    (entry,) = models.iterdir()
    monkeypatch.setattr(cache, "MODEL_LIMIT", limit := entry.stat().st_size * 5 // 2)
    found = anyshape.compile(shift(0), "cpu")
    for seed in (1, 2, 1, 3, 1):
        anyshape.compile(shift(seed), "cpu")
        assert sum(path.stat().st_size for path in models.iterdir()) <= limit
    assert len(builds) == 4 and not entry.exists()
    check_shift(found)


def test_threads_may_fill_one_entry_at_once(models):
    with ThreadPoolExecutor(4) as pool:
        for model in pool.map(lambda _: anyshape.compile(shift(), "cpu"), range(8)):
            check_shift(model)
    assert len(list(models.iterdir())) == 1


def test_a_large_file_is_hashed_once_and_a_write_that_leaves_its_times_is_still_seen(tmp_path, builds, monkeypatch):
    hashed, of_contents = [], fingerprints.of_contents
    monkeypatch.setattr(fingerprints, "_PIECE", 100)
    monkeypatch.setattr(fingerprints, "of_contents", lambda contents: hashed.append(1) or of_contents(contents))
    monkeypatch.setattr(caching, "_stamps", lambda paths: list(map(str, paths)))
    for seed, count in [(0, 1), (0, 1), (1, 2), (0, 2)]:
        onnx.save(shift(seed), tmp_path / "m.onnx")
        check_shift(anyshape.compile(tmp_path / "m.onnx", "cpu"), seed)
        assert len(hashed) == len(builds) == count


def test_a_folder_that_cannot_be_made_only_costs_a_compile(models):
    models.parent.write_text("a file is in the way")
    check_shift(anyshape.compile(shift(), "cpu"))


def test_another_process_finds_a_model_without_onnx_a_pass_or_a_kernel_generator(tmp_path):
    onnx.save(tagger(), tmp_path / "m.onnx")
    anyshape.compile(tmp_path / "m.onnx", "cpu")
    script = """if True:
        import sys, anyshape
        anyshape.compile(sys.argv[1], "cpu").run([[[1, 2]], [[[1.0], [2.0]]]])
        unwanted = {"onnx", "networkx", "anyshape.passes", "anyshape.targets.building"}
        sys.exit(", ".join(unwanted & sys.modules.keys()) or 0)
    """
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.onnx"], check=True)


def test_the_command_shows_and_clears_only_what_is_ours(models, capsys, monkeypatch):
    def shown(*flags):
        assert main(["cache", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    anyshape.compile(shift(), "cpu")
    (entry,) = models.iterdir()
    (kernel := models.parent / "a" / ("a" * 64)).parent.mkdir()
    kernel.write_bytes(bytes(5000))
    (notes := models / "notes.txt").write_text("not an entry")
    usage = shown()
    assert [(usage[x]["entries"], usage[x]["bytes"]) for x in ("kernels", "models")] == [
        (1, 5000),
        (1, entry.stat().st_size),
    ]
    assert main(["cache"]) == 0 and str(models.parent) in capsys.readouterr().out
    assert shown("--clear")["models"]["entries"] == 0
    assert [path for path in models.parent.rglob("*") if path.is_file()] == [notes]
    monkeypatch.setenv("ANYSHAPE_CACHE", "off")
    assert shown("--clear") == {"folder": None}
