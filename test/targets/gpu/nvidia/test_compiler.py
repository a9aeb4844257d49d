"""NVRTC builds each kernel family with no card present."""

import numpy as np
import pytest

import anyshape
from anyshape import ops
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Symbol, evaluate
from anyshape.ops.tracing import Tracer
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.gpu import abi
from anyshape.targets.gpu.cards import CARDS
from anyshape.targets.gpu.codegen import costs
from anyshape.targets.gpu.kernels.gemm.wgmma_tiles import TILES, GemmWork, shortlist

BATCH, SEQ = Symbol("batch"), Symbol("seq")


def block():
    """A stem convolution, a projection, attention and a norm."""
    tracer, rng = Tracer(), np.random.default_rng(0)
    x = tracer.parameter("x", DType.f32, [BATCH, 3, 8, SEQ]).transpose((0, 2, 3, 1))
    y = tracer(ops.Conv((2, 2), (1, 1), (1, 1), (1, 1)), x, tracer.constant(rng.standard_normal((32, 3, 3, 3), "f")))
    y = y.reshape((BATCH, y.dims[1] * y.dims[2], 32)) @ tracer.constant(rng.standard_normal((32, 32), "f"))
    y = (y @ y.transpose((0, 2, 1))).softmax([-1]) @ y
    return tracer.program([("y", y - y.mean([-1]))])


def ptx(kernel, card):
    """What is left of a kernel's source once the headers' unused functions are gone."""
    from cuda.bindings import nvrtc

    program = nvrtc.nvrtcCreateProgram(kernel.source.encode(), b"kernel.hip", 0, [], [])[1]
    options = [f"-arch=compute_{card[3:]}{'a' * CARDS[card].wgmma}".encode(), b"--std=c++17", b"-default-device"]
    assert not int(nvrtc.nvrtcCompileProgram(program, len(options), options)[0])
    nvrtc.nvrtcGetPTX(program, text := bytes(nvrtc.nvrtcGetPTXSize(program)[1]))
    nvrtc.nvrtcDestroyProgram(program)
    return text.decode()


@pytest.mark.needs("nvrtc")
@pytest.mark.parametrize(
    ("card", "precision", "instruction"), [("sm_90", "fp16", "wgmma.mma_async"), ("sm_80", "bf16", "mma.sync")]
)
def test_products_compile_for_the_matrix_cores(card, precision, instruction):
    model = anyshape.compile(block(), f"gpu:{card}", precision=precision)
    by_kind = {launch.name.split("_")[0]: launch.kernels for launch in model.launches}
    assert all(kernel.binary.startswith(b"\x7fELF") for launch in model.launches for kernel in launch.kernels)
    for kind, wanted in (("conv", instruction), ("dot", instruction), ("attention", "mma.sync")):
        assert any(wanted in ptx(kernel, card) for kernel in by_kind[kind]), kind
    assert not any("mma" in ptx(kernel, card) for kernel in model.launches[-1].kernels[:1])
    for launch in model.launches:
        assert all(kernel.geometry[abi.SHARED] <= CARDS[card].shared for kernel in launch.kernels)
        for batch, seq in [(1, 1), (3, 77), (512, 4096)]:
            sizes = {BATCH: batch, SEQ: seq, UNITS: 132}
            assert any(evaluate(kernel.valid, sizes) >= 0 for kernel in launch.kernels), (launch.name, sizes)


@pytest.mark.parametrize(("n", "steps"), [(8, 1), (64, 9), (768, 48), (1000, 32), (4096, 64)])
def test_a_few_tiles_are_nearly_as_good_as_all(n, steps):
    work = GemmWork(1, SEQ, n, steps, wide=n % 32 == 0, epilogue=4, reads=0)
    chosen, suitable = shortlist(work, card := CARDS["sm_90"]), [tile for tile in TILES if tile.suits(work)]
    assert all(tile.shared_bytes(work, card) * tile.resident <= card.shared for tile in suitable)
    for m in (1, 100, 1000, 30000):
        best, ours = (
            min(evaluate(costs.cost(t, work, card.units).nanoseconds, {SEQ: m}) for t in tiles)
            for tiles in (suitable, chosen)
        )
        assert ours <= 1.25 * best
