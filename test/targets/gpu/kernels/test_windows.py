"""Depthwise convolutions and poolings in which a thread takes a tile of windows, on an emulated card that allows it."""

from dataclasses import replace

import numpy as np
import pytest
from models import normal, onnx_model

import anyshape
from anyshape.api.model import build_of, executable_of
from anyshape.targets.gpu.cards import CARDS

pytestmark = pytest.mark.needs("g++")


@pytest.fixture(autouse=True)
def deep_unrolling(monkeypatch):
    monkeypatch.setitem(CARDS, "gfx1100", replace(CARDS["gfx1100"], deep_unrolling=True))


def graph(nodes, channels, rank, last, **constants):
    """`nodes` make y of x, which are channels-first, whichever way the model's input and output lie."""
    sizes = ", ".join("dhw"[-rank:])
    if not last:
        return onnx_model(f"(float[n, {channels}, {sizes}] x) => (float[] y) {{ {nodes} }}", **constants)
    there, back = [0, rank + 1, *range(1, rank + 1)], [0, *range(2, rank + 2), 1]
    nodes = f"x = Transpose<perm = {there}>(a)  {nodes}  b = Transpose<perm = {back}>(y)"
    return onnx_model(f"(float[n, {sizes}, {channels}] a) => (float[] b) {{ {nodes} }}", **constants)


def check(model, channels, last, *images):
    """Each variant is right on every image, and runs on the first."""
    compiled, reference = anyshape.compile(model, "emu:gfx1100"), anyshape.compile(model, "ref")
    kernels, executable = build_of(compiled).kernels, executable_of(compiled)
    tiles = [x for x in kernels if x.variant.startswith("windows")]
    assert tiles
    for kernel in tiles:
        executable.costs.pin([kernel])
        for sizes in images:
            x = normal(2, *sizes, channels) if last else normal(2, channels, *sizes)
            executable.poison()
            np.testing.assert_allclose(compiled.run([x])[0], reference.run([x])[0], rtol=1e-4, atol=1e-5)
            assert sizes != images[0] or kernel in [kernels[timing.kernel] for timing in executable.profile([x])]


@pytest.mark.parametrize(
    ("channels", "taps", "stride", "pad", "last"),
    [
        (96, 3, 1, 1, True),
        (6, 5, 2, 2, True),
        (5, 3, 1, 0, True),
        (4, 9, 1, 4, True),
        (3, 3, 1, 1, False),
        (3, 5, 2, 2, False),
    ],
)
def test_a_depthwise_convolution(channels, taps, stride, pad, last):
    nodes = f"c = Conv<group = {channels}, strides = {[stride] * 2}, pads = {[pad] * 4}>(x, k, bias)  y = Relu(c)"
    model = graph(nodes, channels, 2, last, k=normal(channels, 1, taps, taps) / taps, bias=normal(channels))
    check(model, channels, last, (17, 19), (16, 16), (3, 3), (3, 20))


@pytest.mark.parametrize(
    ("options", "taps"),
    [("pads = [3, 0, 3, 0]", (7, 1)), ("strides = [1, 2], dilations = [2, 1], pads = [2, 0, 1, 3]", (2, 4))],
)
def test_a_window_that_differs_between_the_axes(options, taps):
    check(graph(f"y = Conv<group = 8, {options}>(x, k)", 8, 2, True, k=normal(8, 1, *taps)), 8, True, (17, 19), (2, 3))


@pytest.mark.parametrize("last", [False, True])
def test_a_causal_convolution_over_a_sequence(last):
    model = graph("y = Conv<group = 8, pads = [14, 0]>(x, k)", 8, 1, last, k=normal(8, 1, 15))
    check(model, 8, last, (301,), (1,), (16,))


@pytest.mark.parametrize(
    ("nodes", "rank", "last"),
    [
        ("y = MaxPool<kernel_shape = [5, 5], pads = [2, 2, 2, 2]>(x)", 2, False),
        ("y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(x)", 2, True),
        ("y = AveragePool<kernel_shape = [3, 3, 3], pads = [1, 1, 1, 1, 1, 1]>(x)", 3, True),
        ("y = LRN<size = 5>(x)", 2, False),
    ],
)
def test_a_pooling(nodes, rank, last):
    check(graph(nodes, 12, rank, last), 12, last, (2, 17, 18)[-rank:], (1, 3, 4)[-rank:])


def test_an_overflow_beneath_a_window_is_reported_though_a_clip_hides_it(caplog):
    nodes = "e = Conv(x, m)  c = Conv<group = 8, pads = [1, 1, 1, 1]>(e, k)  y = Clip(c, low, high)"
    weights = {"m": np.eye(8, dtype="f").reshape(8, 8, 1, 1) * 4, "k": np.ones((8, 1, 3, 3), "f")}
    model = graph(nodes, 8, 2, True, low=np.array(0, "f"), high=np.array(6, "f"), **weights)
    compiled, x = anyshape.compile(model, "emu:gfx1100", precision="fp16"), normal(1, 9, 9, 8)
    compiled.run([x])
    assert not caplog.text
    x[0, 4, 5, 3] = 30000
    compiled.run([x])
    assert "fp16 overflows, first at node 'e'" in caplog.text
