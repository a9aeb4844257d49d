"""The Fourier transforms against NumPy's, at lengths of every kind."""

import numpy as np
import pytest
from frontend.onnx_cases import parse

import anyshape

normal = np.random.default_rng(0).standard_normal
LENGTHS = [1, 2, 7, 32, 33, 400, 1024, 6 * 251, 257, 2 * 1009, 7 * 11 * 13]  # the last three need a convolution


def joined(z):
    return np.stack([z.real, z.imag], -1)


def assert_transform(y, wanted):
    assert y.shape == wanted.shape
    np.testing.assert_allclose(y, wanted, rtol=0, atol=1e-13 * np.abs(wanted).max(initial=1))


@pytest.mark.parametrize("length", LENGTHS)
def test_a_fixed_length(length):
    half = length // 2 + 1
    graph = f"""(double[b, {length}, 1] real, double[b, 40, 2] z, double[b, {half}, 2] bins)
        => (double[] forward, double[] inverse, double[] signal) <int64 n = {{{length}}}> {{
            forward = DFT<onesided=1>(real) inverse = DFT<inverse=1>(z, n) signal = DFT<inverse=1, onesided=1>(bins, n)
        }}"""
    real, z, bins = normal((2, length, 1)), normal((2, 40, 2)), normal((2, half, 2))
    forward, inverse, signal = anyshape.compile(parse(graph), "ref").run([real, z, bins])
    assert_transform(forward, joined(np.fft.rfft(real[..., 0])))
    assert_transform(inverse, joined(np.fft.ifft(z @ [1, 1j], length)))
    assert_transform(signal[..., 0], np.fft.irfft(bins @ [1, 1j], length))


def test_one_compile_serves_every_length():
    """A matrix of the longest of them would take 1 TB."""
    model = anyshape.compile(parse("(double[b, m, 2] z, int64 n) => (double[b, k, 2] y) {y = DFT(z, n)}"), "cpu")
    for length, given in [*zip(LENGTHS, LENGTHS), (257, 0), (257, 20), (257, 300), (64, 9), (64, 99), (262147, 262147)]:
        z = normal((1 + (length < 1000), given, 2))
        assert_transform(model.run([z, np.int64(length)])[0], joined(np.fft.fft(z @ [1, 1j], length)))
    assert model.run([z, np.int64(0)])[0].shape == (1, 0, 2)
    assert model.run([z[:0], np.int64(257)])[0].shape == (0, 257, 2)


def test_a_spectrogram(target):
    graph = "(double[b, n, 1] x, double[60] hann) => (double[] y) <int64 hop = {25}> {y = STFT(x, hop, hann)}"
    x, hann = normal((2, 140, 1)), np.hanning(60)
    frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], 60, 1)[:, ::25]
    assert_transform(anyshape.compile(parse(graph), target).run([x, hann])[0], joined(np.fft.rfft(frames * hann)))
