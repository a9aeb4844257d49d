"""What recurrent networks and the CTC loss make of padding, of lengths at their limits, and of bad labels."""

import numpy as np
import pytest
from graph import sequence_cases

import anyshape
from anyshape.graph import Graph

normal = np.random.default_rng(3).standard_normal
inf = np.inf


def runner(g, inputs, outputs):
    """What runs the built graph on arrays, and checks that it leaves the memory around each output alone."""
    g.build()

    def run(*arrays):
        fenced = [np.full(y.get_volume() + 32, -77, np.float32) for y in outputs]
        g.execute(dict(zip([*inputs, *outputs], [*arrays, *(y[16:-16] for y in fenced)], strict=True)))
        assert all((y[:16] == -77).all() and (y[-16:] == -77).all() for y in fenced)
        return [flat[16:-16].reshape(y.get_dim()) for flat, y in zip(fenced, outputs)]

    return run


def ctc(target, label_dims):
    g = Graph(target=target)
    inputs = [g.tensor([4, 2, 3]), *(g.tensor(dims, data_type="int64") for dims in (label_dims, [2], [2]))]
    return runner(g, inputs, [y.set_output(True) for y in g.ctc_loss(*inputs)])


IMPOSSIBLE = [  # the second sample's label, frames and label length
    ([1, 3, 1], 4, 2),
    ([-1, 1, 1], 4, 1),
    ([2**62, 1, 1], 4, 3),
    ([1, 0, 1], 4, 2),  # the blank
    ([1, 2, 1], 2, 3),
    ([1, 1, 1], 4, 3),  # each repeat needs a blank
    ([1, 2, 1], 0, 1),
    *(([1, 2, 1], frames, 1) for frames in (5, -1, 2**63 - 1, -(2**63))),
    *(([1, 2, 1], 4, length) for length in (4, -1, 2**63 - 1, -(2**63))),
]


@pytest.mark.parametrize("target", ["ref", "cpu"])
def test_a_sample_with_no_alignment_costs_infinity_and_spares_the_others(target):
    run, x = ctc(target, [2, 3]), normal((4, 2, 3), np.float32)
    good, gradients = run(x, np.int64([[2, 1, 99], [1, 2, 1]]), np.int64([3, 4]), np.int64([2, 3]))
    np.testing.assert_allclose(
        good, sequence_cases.ctc_costs(x, np.int64([[2, 1, 0], [1, 2, 1]]), [3, 4], [2, 3], 0)[:, 0], 1e-5
    )
    gradients[:, 1], x[3, 0] = 0, np.nan
    for label, frames, length in IMPOSSIBLE:
        costs, found = run(x, np.int64([[2, 1, 99], label]), np.int64([3, frames]), np.int64([2, length]))
        assert costs.tolist() == [good[0], inf] and (found == gradients).all(), (label, frames, length)


def test_labels_end_to_end_must_lie_within_their_tensor():
    run, x = ctc("ref", [3]), normal((4, 2, 3), np.float32)
    for lengths, finite in [([2, 1], [1, 1]), ([2, 2], [1, 0]), ([-1, 1], [0, 0]), ([2**63 - 1] * 2, [0, 0])]:
        assert np.isfinite(run(x, np.int64([1, 2, 1]), np.int64([4, 4]), np.int64(lengths))[0]).tolist() == finite


def test_ctc_takes_empty_samples_and_classes_of_no_probability_and_passes_a_nan_on():
    run, x = ctc("ref", [2, 1]), np.zeros((4, 2, 3), np.float32)
    x[0, 1, 1:] = -inf
    operands = np.int64([[1], [1]]), np.int64([0, 2]), np.int64([0, 1])
    costs, gradients = run(x, *operands)
    np.testing.assert_allclose(costs, [0, np.log(3)], 1e-6)
    np.testing.assert_allclose(gradients[:2, 1], [[0, 0, 0], [1 / 3, -2 / 3, 1 / 3]], 1e-6)
    assert np.count_nonzero(gradients) == 3
    x[1, 1, 2] = np.nan
    assert np.isnan(run(x, *operands)[0]).tolist() == [False, True]


def test_a_network_ignores_its_padding_and_checks_its_lengths():
    network, g = sequence_cases.Network("tanh", directions=2, has_bias=False, has_lengths=True), Graph(target="ref")
    inputs, losses, outputs = network.case().describe(g)
    run = runner(g, [*losses, *inputs], outputs)
    dy, dhy, x, hx, *weights = (normal(x.get_dim(), np.float32) for x in [*losses, *inputs[:-1]])
    lengths = np.int32([2, 4, 0])
    y, hy, dx, dhx, *_ = clean = run(dy, dhy, x, hx, *weights, lengths)
    is_padding = np.arange(4)[:, None] >= lengths
    assert not (y[is_padding].any() or dx[is_padding].any()) and (hy == hx)[:, 2].all() and (dhx == dhy)[:, 2].all()
    x[is_padding], dy[is_padding] = np.nan, np.nan
    assert all((a == b).all() for a, b in zip(run(dy, dhy, x, hx, *weights, lengths), clean))
    for bad, message in [([2, 5, 0], "longest seq_len"), ([2, -1, 0], "shortest seq_len")]:
        with pytest.raises(anyshape.Error, match=message):
            run(dy, dhy, x, hx, *weights, np.int32(bad))
