"""A file and a compiled model hold each weight once, and still give the source back."""

import gc
import io
import json
import struct
import weakref
import zlib
from pathlib import Path

import numpy as np
import pytest
from models import normal, onnx_model

import anyshape
from anyshape.api import container, saving
from anyshape.api.options import RecipeOptions
from anyshape.api.recipe import Recipe
from anyshape.api.recovery import stored_source
from anyshape.api.stored import viewed
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Constant
from anyshape.compiler.printer import Printer
from anyshape.driver import main
from anyshape.ops.tracing import Tracer
from anyshape.targets.base import Build

N = 96
NETWORKS = {
    "tied_decoder": onnx_model(
        """(int64[b, s] ids) => (y) {
            x = Gather(table, ids)  q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
            a = Attention<q_num_heads = 2, kv_num_heads = 2>(q, k, v)
            turned = Transpose(table)  y = MatMul(a, turned)
        }""",
        table=normal(200, N),
        **{name: normal(N, N, seed=seed) for seed, name in enumerate(["wq", "wk", "wv"])},
    ),
    "gates": onnx_model(
        """(float[n, 96] x) => (y) {
            g = MatMul(x, gate)  u = MatMul(x, up)  s = Sigmoid(g)  h = Mul(s, u)
            both = Gemm<transB = 1>(h, halves)  a, b = Split<axis = 1, num_outputs = 2>(both)
            t = Tanh(a)  y = Mul(t, b)
        }""",
        gate=normal(N, N),
        up=normal(N, N, seed=1),
        halves=normal(2 * N, N),
    ),
    "convolutions": onnx_model(
        """(float[n, 48, h, w] x) => (y) {
            a = Conv<strides = [2, 2]>(x, w3)  b = Conv(a, w1)  c = Conv<group = 2, strides = [2, 2]>(b, wg)
            p = GlobalAveragePool(c)  f = Flatten(p)  y = Gemm<transB = 1>(f, wf)
        }""",
        w3=normal(N, 48, 3, 3),
        w1=normal(N, N, 1, 1),
        wg=normal(N, 48, 3, 2),
        wf=normal(N, N, seed=1),
    ),
}


@pytest.fixture
def make(monkeypatch):
    """A build without kernels, so that a file is little but weights."""

    def made(program, target="cpu", precision=None):
        recipe = Recipe.of(target, precision)
        monkeypatch.setattr(type(recipe.target), "build", lambda self, x, options: Build(self.name, options, x))
        return recipe.make(program)

    return made


def written(*builds, **extras):
    saving.write_all(builds, file := io.BytesIO(), extras)
    return file.getvalue()


def source_in(content, position=0):
    return saving.programs(container.copied(content, "it"))[position].source()


def weights(program):
    (printer := Printer()).program(program)
    return list(printer.constants.values())


def held_bytes(program):
    return sum({x.ctypes.data: x.nbytes for x in weights(program)}.values())


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("where", ["cpu", "gpu:sm_90"])
@pytest.mark.parametrize("precision", [None, "fp16", "bf16"])
def test_a_file_is_as_large_as_the_packed_weights(make, name, where, precision):
    program = anyshape.parse_onnx(NETWORKS[name])
    content = written(build := make(program, where, precision))
    smallest = min(x.size * 2 for x in weights(program))
    assert len(content) < held_bytes(build.program) + smallest
    half = weights(build.program)[0].dtype
    for restored, original in zip(weights(source := source_in(content)), weights(program), strict=True):
        assert restored.dtype == np.float32 and np.array_equal(restored, original.astype(half))
    assert held_bytes(source) == held_bytes(program)  # a tied weight is still one


def test_a_compiled_model_lets_go_of_the_weights_that_it_has_packed():
    text = "main(x: f32[n, 64]) { %w = constant[@w](); %y = dot(x, %w); return %y }"
    alive = weakref.ref(weight := normal(64, 80))
    model = anyshape.compile(anyshape.Program.parse(text, {"w": weight}), "cpu")
    del weight
    gc.collect()
    assert alive() is None
    assert np.array_equal(weights(source_in(written(model._build)))[0], normal(64, 80))


@pytest.mark.parametrize("name", ["w", "twin"])
def test_a_weight_is_kept_whole_if_a_pass_computes_with_it_or_with_its_twin(make, name):
    text = f"""main(x: f32[n, {N}]) {{
        %w = constant[@w](); %y = dot(x, %w)
        %other = constant[@{name}](); %z = pointwise[exp](%other)
        return %y, %z
    }}"""
    program = anyshape.Program.parse(text, {"w": normal(N, N), "twin": normal(N, N)})
    assert all(np.array_equal(x, normal(N, N)) for x in weights(source_in(written(make(program, "cpu", "fp16")))))


@pytest.mark.parametrize("fill", [0, np.nan, -0.0])
def test_weights_that_differ_in_one_element_are_told_apart(make, fill):
    first, second = np.full((2, N, N), fill, np.float32)
    second[37, 11] = 1
    text = f"(float[n, {N}] x, float[n, {N}] v) => (y, z) {{ y = MatMul(x, a)  z = MatMul(v, b) }}"
    source = source_in(written(make(anyshape.parse_onnx(onnx_model(text, a=first, b=second)))))
    assert [x.tobytes() for x in weights(source)] == [first.tobytes(), second.tobytes()]


def test_a_weight_that_repeats_one_element_is_kept(make):
    vector, tracer = normal(N), Tracer()
    y = (tracer.parameter("x", DType.f32, [N]) + tracer.constant(vector)) * tracer.constant(
        np.broadcast_to(np.float32(3), N)
    )
    source = source_in(written(make(tracer.program([("y", y)]))))
    x = normal(N, seed=1)
    np.testing.assert_array_equal(anyshape.compile(source, "ref").run([x])[0], (x + vector) * 3)


@pytest.mark.parametrize("order", [(0, 2, 1), (2, 1, 0), (1, 0, 2)])
def test_a_weight_is_found_however_its_columns_were_interleaved(order):
    def product(w):
        text = "main(x: f32[n, 40]) { %w = constant[@w](); %y = dot(x, %w); return %y }"
        return anyshape.Program.parse(text, {"w": w})

    weight = normal(40, 48)
    shuffled = weight.reshape(40, 3, 2, 8).transpose(0, *np.add(order, 1)).reshape(40, 48)
    packed = np.concatenate([normal(40, 5), shuffled, normal(40, 7)], 1)
    stored = stored_source(product(weight), product(packed), None)
    assert stored.tensors[0][0] is packed and np.array_equal(weights(stored.restored())[0], weight)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([["reshape", [4, 2]]], [[0, 1], [2, 3], [4, 5], [6, 7]]),
        ([["reshape", [2, 2, 2]], ["transpose", [1, 2, 0]]], [[[0, 4], [1, 5]], [[2, 6], [3, 7]]]),
        ([["slice", [1, 1], [1, 2]], ["broadcast", [2, 2]]], [[5, 6], [5, 6]]),
        ([["take", 1, 1, [2, 2], [-1, 2]]], [[1, 3, 0, 2], [5, 7, 4, 6]]),
    ],
)
def test_the_steps_mean_what_the_format_says(steps, expected):
    got = viewed(np.arange(8, dtype=np.float16).reshape(2, 4), [*steps, ["cast", "f32"]])
    assert got.dtype == np.float32 and got.tolist() == expected


def test_equal_weights_stay_apart_so_that_no_pass_merges_their_products(make):
    text = f"(float[n, {N}] x) => (y, z) {{ y = MatMul(x, a)  z = MatMul(x, b) }}"
    source = source_in(written(make(anyshape.parse_onnx(onnx_model(text, a=normal(N, N), b=normal(N, N))))))
    assert len({x.op for x in source.main if isinstance(x.op, Constant)}) == 2


def test_the_programs_of_a_file_share_their_weights(make):
    programs = [anyshape.parse_onnx(NETWORKS["convolutions"], dims={"n": n}) for n in (1, 2)]
    content = written(*map(make, programs), note=b"some bytes")
    assert len(content) < 1.1 * len(written(make(programs[0])))
    assert [str(source_in(content, at)) for at in (0, 1)] == list(map(str, programs))
    assert saving.extras(container.copied(content, "it")) == {"note": b"some bytes"}


def test_an_unknown_option_is_refused_by_name(tmp_path, make):
    content = written(make(anyshape.parse_onnx(NETWORKS["convolutions"])))
    start = struct.unpack_from("<Q", content, 16)[0]
    manifest = json.loads(content[start:])
    manifest["programs"][0]["options"]["telepathy"] = True
    body = content[32:start] + (text := json.dumps(manifest).encode())
    (tmp_path / "m").write_bytes(struct.pack("<8sIIQQ", b"ANYSHAPE", 2, zlib.crc32(body), start, len(text)) + body)
    with pytest.raises(anyshape.Error, match=r"does not know \('telepathy'\): upgrade it"):
        anyshape.load(tmp_path / "m")


def test_the_format_gives_every_option_with_its_default():
    text = (Path(__file__).parents[2] / "docs" / "file-format.md").read_text()
    for name, default in vars(RecipeOptions()).items():
        assert f"| `{name}` | `{json.dumps(default)}` |" in text


def test_a_disabled_pass_stays_disabled_and_rounded_weights_are_owned_up_to(tmp_path, monkeypatch, capsys):
    onnx_path, saved = tmp_path / "m.onnx", tmp_path / "m.anyshape"
    text = f"(float[n, {N}] x) => (y) {{ p = MatMul(x, w)  y = Relu(p) }}"
    onnx_path.write_bytes(onnx_model(text, w=normal(N, N)).SerializeToString())
    flags = ["--cpu", "--disable-pass", "fuse_gemm_pointwise", "-o", str(saved)]
    assert main(["compile", str(onnx_path), *flags]) == 0
    launches = [x.name for x in anyshape.load(saved).launches]
    monkeypatch.setattr(saving, "source_digest", lambda: "another")
    assert [x.name for x in anyshape.load(saved).launches] == launches and "dot" in launches
    assert main(["compile", str(onnx_path), "--cpu", "--fp16", "-o", str(saved)]) == 0
    for flag, warns in [("--fp16", False), ("--bf16", True)]:
        capsys.readouterr()
        assert main(["passes", str(saved), flag]) == 0
        assert ("16 bits" in capsys.readouterr().err) == warns


def test_a_constant_that_repeats_one_number_is_stored_as_that():
    text = "main(x: f32[32]) { %a = constant[@a](); %b = constant[@b](); %s = pointwise[add](x, %a); return %s, %b }"
    program = anyshape.Program.parse(text, {"a": normal(1, 32)[0], "b": np.broadcast_to(np.float32(3), 32)})
    wide = anyshape.Program.parse("main() { %a = constant[@a](); return %a }", {"a": normal(32)})
    assert [x.size for x, _ in stored_source(program, wide, None).tensors] == [32, 1]
