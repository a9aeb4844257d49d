"""The commands for a card's owner, on the emulator: verify --all-variants, tune and info --report."""

import re

import numpy as np
import onnx
import pytest
from models import normal, onnx_model

from anyshape import load
from anyshape.api.model import build_of, executable_of
from anyshape.compiler.dtype import DType
from anyshape.driver import workloads
from anyshape.driver.fitting import Measurement, fit, loss
from anyshape.targets.base import Timing
from anyshape.targets.gpu.codegen import source
from anyshape.targets.gpu.emulator.device import EmulatedDevice
from anyshape.targets.gpu.runtime import graphs, tuned
from anyshape.targets.gpu.runtime.executable import GpuExecutable
from anyshape.verify import variants
from anyshape.verify.harness import chosen_kernels
from anyshape.verify.sizes import SizeSpace

pytestmark = pytest.mark.needs("g++")
EMULATED = "--target emu:gfx942"


@pytest.fixture
def product(anyshape):
    graph = onnx_model("(float[m, 32] x) => (float[] y) { z = MatMul(x, w)  y = Relu(z) }", w=normal(32, 72))
    onnx.save(graph, "product.onnx")
    return f"product.onnx {EMULATED}"


def test_every_variant_runs_though_the_costs_would_pick_few(anyshape, product):
    usual = anyshape(f"verify {product} --dim m=130 --json").json["variants"]
    pinned = anyshape(f"verify {product} --dim m=130 --all-variants --json").json["variants"]
    assert not all(usual.values()) and all(pinned.values()) and pinned.keys() >= usual.keys()


def test_a_variant_runs_though_it_is_valid_only_at_sizes_that_the_sweep_passes_over(anyshape, monkeypatch):
    text = "(float[2, n] x) => (float[] y, int64[] i) { y, i = TopK(x, k) }"
    onnx.save(onnx_model(text, k=np.int64([3])), "top.onnx")
    monkeypatch.setattr(variants, "_candidates", lambda harness, _: [harness.space.small])
    ran = anyshape(f"verify top.onnx {EMULATED} --shapes 1 --all-variants --json").json["variants"]
    assert all(ran.values()) and any("filtered" in name for name in ran)


def test_a_fault_in_a_variant_that_is_never_picked_is_found_and_named(anyshape, product, monkeypatch):
    header, loop = source.header, "k0 < stop; k0 +="
    assert loop in header("kernels/gemm/gemm_matrix")
    monkeypatch.setattr(source, "header", lambda x: header(x).replace(loop, f"P::TILE_M != 256 && {loop}"))
    anyshape(f"verify {product} --dim m=70")
    found = anyshape(f"verify {product} --dim m=70 --all-variants", status=1).out
    assert re.findall(r"with these variants: \w+_(mfma_\w+)", found) == ["mfma_256x128"]


def test_a_runtime_that_loses_a_patch_is_found(anyshape, product, monkeypatch):
    replay = graphs.Graph.replay
    monkeypatch.setattr(EmulatedDevice, "free", lambda *_: None)  # a stale node must not write into the host's heap
    monkeypatch.setattr(graphs.Graph, "replay", lambda graph, wait, tape=None: replay(graph, wait))
    found = anyshape(f"verify {product} --dim m=1:3 --shapes 1 --all-variants", status=1).out
    assert "a patched graph gives other results than plain launches" in found


def test_a_saved_model_chooses_by_what_tune_measured(anyshape, product, monkeypatch, tmp_path):
    def profile(executable, inputs):  # a card on which the smallest matrix tile is by far the best
        kernels, timings = executable.runner.build.kernels, executable._watched([x[:1] for x in inputs], None)[0]
        slowness = [1 if kernels[x.kernel].variant.endswith("mfma_32") else 9 for x in timings]
        return [Timing(x.site, x.kernel, 1e-6 * slow * (1 + len(inputs[0]) / 64)) for x, slow in zip(timings, slowness)]

    def chosen():
        model = load("product.anyshape")
        sizes = SizeSpace(build_of(model).program).named({"m": 1}).small
        return [kernel.variant for kernel in chosen_kernels(model, sizes)]

    anyshape(f"compile {product} -o product.anyshape")
    monkeypatch.setenv("ANYSHAPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(GpuExecutable, "profile", profile)
    assert chosen() == ["gemv/gemv1"]
    result = anyshape("tune product.anyshape --json").json
    assert result["loss_before"] > 1 and result["loss_after"] == 0
    assert chosen() == ["gemm_matrix/mfma_32"]
    assert tuned.read("emu:gfx942", executable_of(load("product.anyshape")).units + 1) is None


def test_tune_times_its_own_workloads(anyshape, monkeypatch, tmp_path):
    assert {x.name for x in workloads.TUNING if SizeSpace(x.program()).named(x.sizes[-1]).free} == set()
    small = workloads.Workload("small", lambda g: workloads._linear(g, 32, 40), DType.f32, [{"rows": 1}, {"rows": 70}])
    monkeypatch.setattr(workloads, "TUNING", [small])
    monkeypatch.setenv("ANYSHAPE_CACHE", str(tmp_path / "cache"))
    result = anyshape(f"tune {EMULATED} --json").json
    assert result["cases"] == 2 and result["variants"] >= 3
    assert "measures a GPU" in anyshape("tune --cpu", status=2).err
    monkeypatch.setenv("ANYSHAPE_CACHE", "off")
    assert "ANYSHAPE_CACHE is off" in anyshape(f"tune {EMULATED}", status=2).err


def test_the_fit_recovers_from_scrambled_rates():
    rng, sides = np.random.default_rng(0), (16, 32, 64, 128, 256)
    true = {side: [rng.uniform(800, 1200) + 4 * side, 30 + side**1.8 / 20] for side in sides}
    scrambled = {side: rng.integers(1, 3000, 2).tolist() for side in sides}

    def contest(size):
        counts = {side: [16, 16 * -(-((-(-size // side)) ** 2) // 40)] for side in sides}
        times = {side: np.dot(true[side], counts[side]) / 16 * rng.uniform(0.99, 1.01) for side in sides}
        return {f"tile{side}": Measurement(times[side], counts[side], scrambled[side]) for side in sides}

    seen, unseen = ([contest(int(2**x)) for x in rng.uniform(4, 13, 60)] for _ in range(2))
    assert loss(unseen, {}) > 0.15 and loss(unseen, fit(seen).rates) < 0.02


def test_the_report_has_a_rate_for_each_workload(anyshape, monkeypatch):
    few = workloads.report(1, DType.f32)[-2:]
    monkeypatch.setattr(workloads, "report", lambda *_: few)
    monkeypatch.setattr("anyshape.driver.catalogue._PROBED", ["cpu"])
    families = anyshape("info --report --json").json["rates"]["families"]
    assert [x["gigabytes_a_second"] > 0 for x in families] == [True, True]
