"""Files of format version 1 still open, and give the results that they gave.

saved/version1.tar.xz was written by release 0.1.0. Never make it anew: it stands for the files that users hold. Each
NAME-TARGET[-PRECISION] in it has an .npz with `RUN/input/PORT` and `RUN/output/PORT`, from that release. To keep the
archive small, most files have zeros in place of their kernels, which no later release reads.
"""

import json
import os
import re
import struct
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest

import anyshape
from anyshape.api import container, saving
from anyshape.compiler.dtype import DType
from anyshape.graph import Graph
from anyshape.verify.comparison import Tolerance, compare

ARCHIVE = Path(__file__).with_name("saved") / "version1.tar.xz"
with tarfile.open(ARCHIVE) as archive:
    FILES = {member.name: archive.extractfile(member).read() for member in archive}
MODELS = [name.removesuffix(".anyshape") for name in FILES if name.endswith(".anyshape")]
GRAPHS = [name.removesuffix(".plan") for name in FILES if name.endswith(".plan")]
QUICK = ["winograd-cpu", "tied_decoder-ref", "narrow_io-cpu-bf16", "dot_of_normed_rows_layer_k40_f32-emu_gfx942"]
TOOLS = {"emu_gfx942": ["g++"], "gpu_gfx942": ["hiprtc"], "gpu_sm_90": ["nvrtc"]}

# All that version 1 could hold. An attribute with a default is written as `name=`.
OPS = """constant iota sizes bind reshape transpose broadcast slice window pointwise cast bitcast concat pad gather
    scatter reduce cumulative top_k suppress dot conv attention if loop fused result"""
ATTRIBUTES = "dims stride dilation combiner largest groups zero_nan_rows symbols stacked proceed slots deferred"
SCALARS = """add sub mul div rem pow neg abs min max and or xor not shl shr eq lt le where isnan relu sigmoid floor ceil
    round sqrt exp expm1 log log1p erf sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"""
TYPES = "bool i8 i16 i32 i64 u8 u16 u32 u64 f16 bf16 f32 f64"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("version1")
    for name, content in FILES.items():
        (path / name).write_bytes(content)
    return path


def runs(path):
    """The inputs and the outputs of each recorded run, by name."""
    found = {}
    with np.load(path) as arrays:
        for key, value in arrays.items():
            run, role, port = key.split("/", 2)
            found.setdefault(run, {"input": {}, "output": {}})[role][port] = value
    assert found
    return [(run["input"], run["output"]) for run in found.values()]


def check(model, folder, name):
    arithmetic = DType.bf16 if "bf16" in name else DType.f16 if re.search("fp?16", name) else DType.f32
    for inputs, expected in runs(folder / f"{name}.npz"):
        outputs = model.run([inputs[port.name].astype(port.dtype) for port in model.inputs])
        assert [port.name for port in model.outputs] == list(expected)
        for port, got in zip(model.outputs, outputs):
            want = expected[port.name].astype(port.dtype) if port.dtype.name == "bfloat16" else expected[port.name]
            assert not (difference := compare(port.name, got, want, Tolerance(arithmetic=arithmetic))).fault, difference


def test_the_samples_hold_every_op_attribute_and_type():
    text = ""
    for name in MODELS:
        content = FILES[f"{name}.anyshape"]
        magic, version, _, start, length = struct.unpack_from("<8sIIQQ", content)
        assert (magic, version) == (container.MAGIC, 1)
        start, length = json.loads(content[start : start + length])["ir"]
        text += zlib.decompress(content[start : start + length]).decode()
    assert set(re.findall(r"%\d+ = (\w+)", text)) == set(OPS.split())
    assert set(re.findall(r"(\w+)=", text)) == set(ATTRIBUTES.split())
    assert set(re.findall(r"= pointwise\[(\w+)", text)) == set(SCALARS.split())
    assert set(TYPES.split()) <= set(re.findall(r"\w+", text))


@pytest.mark.parametrize("name", MODELS)
def test_the_program_in_a_file_gives_its_results(folder, name):
    program = saving.sole_program(container.mapped(folder / f"{name}.anyshape")).source()
    check(anyshape.compile(program, "ref"), folder, name)


@pytest.mark.parametrize("name", MODELS if os.environ.get("CI") == "true" else QUICK)
def test_a_file_is_compiled_again_for_its_target(folder, name, require, caplog):
    target = name.split("-")[1]
    require(*TOOLS.get(target, []))
    model = anyshape.load(folder / f"{name}.anyshape")
    assert "compiled again" in caplog.text
    if target.startswith("gpu"):  # there may be no card to run it
        assert model.target.startswith("gpu:") and all(k.binary for x in model.launches for k in x.kernels)
        assert model.launches
    else:
        assert model.target == target.replace("_", ":")
        check(model, folder, name)


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("kind", ["graph", "plan"])
def test_a_graph_and_its_plan_give_their_results(folder, name, kind, require):
    if kind == "plan":
        require(*TOOLS.get(name.split("-")[1], []))
        graph = Graph.from_compiled_plan_binary(FILES[f"{name}.plan"])
    else:
        (graph := Graph.deserialize(FILES[f"{name}.graph"], target="ref")).build()
    for inputs, expected in runs(folder / f"{name}.npz"):
        outputs = {uid: np.full_like(x, np.nan) for uid, x in expected.items()}
        graph.execute({int(uid): x for uid, x in (inputs | outputs).items()})
        for uid, got in outputs.items():
            np.testing.assert_allclose(got, expected[uid], rtol=1e-4, atol=1e-5)
