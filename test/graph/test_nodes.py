"""What the nodes compute, and what they refuse."""

import ml_dtypes
import numpy as np
import pytest
from graph import cases, image_cases, sequence_cases
from graph.checking import by_differences, check

import anyshape
from anyshape.graph import DataType, Graph, NanPropagation, PointwiseAttributes, PointwiseMode

normal = np.random.default_rng(1).standard_normal
FAMILIES = ["conv_grouped", "pooling_MAXPOOL", "layernorm", "sdpa_causal"]


def run(g, inputs, *outputs):
    for y in outputs:
        y.set_output(True)
    g.build()
    results = [np.empty(y.get_dim(), y.get_data_type().value.numpy) for y in outputs]
    g.execute(inputs | dict(zip(outputs, results)))
    return results


def given(g, *arrays):
    return {g.tensor(x.shape, data_type=x.dtype): x for x in arrays}


@pytest.mark.parametrize("name", cases.CASES)
@pytest.mark.parametrize(("where", "overridden"), [("ref", False), ("cpu", True)])
def test_each_node_and_its_gradients(name, where, overridden):
    case = cases.CASES[name]
    check(case, where, by_differences(case.numpy), overridden=overridden)


@pytest.mark.parametrize("name", [*image_cases.CASES, *sequence_cases.CASES])
def test_each_image_and_sequence_node_and_its_gradients(name):
    """They take long to compile, so the other targets get them in test_against_torch.py."""
    case = (image_cases.CASES | sequence_cases.CASES)[name]
    check(case, "ref", by_differences(case.numpy), overridden=True)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_node_of_each_family_on_every_target(name, target):
    case = cases.CASES[name]
    check(case, target, by_differences(case.numpy), overridden=False)


def test_all_fifty_pointwise_modes(target):
    assert cases.check_modes(target, cases.FORMULAS) == 50


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["nchw", "nhwc"])
def test_conv_bias_relu_is_one_launch(target, order):
    x, w, b, y = (
        normal(np.take(dims, order), np.float32).transpose(np.argsort(order))
        for dims in [(2, 3, 5, 4), (4, 3, 3, 3), (1, 4, 1, 1), (2, 4, 5, 4)]
    )
    g = Graph(target=target)
    image, weight, bias = (g.tensor(a.shape, np.floor_divide(a.strides, 4)) for a in (x, w, b))
    out = g.relu(g.bias(g.conv_fprop(image, weight, [1, 1]), bias))
    out.set_output(True).set_stride(np.floor_divide(y.strides, 4))
    g.build()
    g.execute({image: x, weight: w, bias: b, out: y})
    np.testing.assert_allclose(y, (cases.CASES["conv_plain"].numpy(x, w) + b).clip(0), atol=1e-5)
    assert len(g.launches) == (target != "ref")


def test_attention_fuses_with_grouped_heads_a_mask_and_overrides():
    g = Graph(target="cpu", is_override_shape_enabled=True)
    q, k, v = (g.tensor([2, heads, 16, 8]) for heads in (4, 2, 2))
    o, stats = g.sdpa(q, k, v, attn_scale=0.6, use_causal_mask=True)
    o.set_output(True)
    g.build()
    mask, fused = g.launches
    assert stats is None and "dot" not in mask.name and fused.name.startswith("attention")


def test_alphas_and_nan_propagation():
    g = Graph(target="cpu")
    a, b = inputs = given(g, np.float32([1, np.nan, -3, 4]), np.float32([2, 5, 1, np.nan]))
    quiet = PointwiseAttributes().set_mode(PointwiseMode.MAX).set_nan_propagation(NanPropagation.NOT_PROPAGATE_NAN)
    outputs = [
        g.pointwise(a, b, PointwiseAttributes("sub"), alpha1=2, alpha2=-3),
        g.max(a, b),
        g.pointwise(a, b, quiet),
        g.relu(a),
        g.relu(a, lower_clip=0.5, nan_propagation="not_propagate_nan"),
        g.leaky_relu(a, 0.5),
        g.leaky_relu_backward(b, a, 0.5),
        g.scale(input=a, scale=b),
    ]
    nan = np.nan
    expected = [[8, nan, -3, nan], [2, nan, 1, nan], [2, 5, 1, 4], [1, nan, 0, 4], [1, 0.5, 0.5, 4]]
    expected += [[1, nan, -1.5, 4], [2, 5, 0.5, nan], [2, nan, -3, nan]]
    np.testing.assert_array_equal(run(g, inputs, *outputs), expected)


def test_compute_types_are_honoured():
    g = Graph(target="cpu")
    big, small = inputs = given(g, np.int64([[2**60 + 1, 7]]), np.int64([[2**60, 7]]))
    inputs |= (narrow := given(g, np.int8([[100, 100]]), np.int8([[127], [127]])))
    outputs = [
        g.sub(big, small, compute_data_type=DataType.INT64).set_data_type(DataType.INT64),
        g.cmp_gt(big, small, compute_data_type=DataType.BOOLEAN).set_data_type(DataType.BOOLEAN),
        g.matmul(*narrow, compute_data_type=DataType.INT32).set_data_type(DataType.INT32),
    ]
    assert [y.tolist() for y in run(g, inputs, *outputs)] == [[[1, 0]], [[True, False]], [[25400]]]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_accumulate_in_fp32(dtype):
    g = Graph(io_data_type=dtype, target="cpu")
    inputs = given(g, np.ones((2, 4096), dtype), np.ones((4096, 3), dtype))
    (y,) = run(g, inputs, g.matmul(*inputs))
    assert y.dtype == dtype and (y == 4096).all()


def test_batchnorm_updates_running_statistics_in_place():
    g, x, mean, variance = Graph(target="cpu"), normal((4, 3, 5), np.float32), *np.float32([[1, 2, 3], [4, 5, 6]])
    inputs = given(g, x, np.ones(3, np.float32), np.zeros(3, np.float32), mean, variance)
    _, *statistics = g.batchnorm(*inputs, momentum=0.25)
    for y in statistics:
        y.set_output(True).set_dim([3])
    seen, inverse = np.empty((2, 3), np.float32)
    expected = [x.mean((0, 2)), (x.var((0, 2)) + 1e-5) ** -0.5]
    expected += [0.75 * mean + 0.25 * x.mean((0, 2)), 0.75 * variance + 0.25 * x.var((0, 2), ddof=1)]
    g.build()
    g.execute(inputs | dict(zip(statistics, [seen, inverse, mean, variance])))
    np.testing.assert_allclose([seen, inverse, mean, variance], expected, rtol=1e-5)


def test_the_first_of_equal_maxima_takes_the_gradient():
    g = Graph(target="cpu")
    inputs = given(g, np.float32([[[1, 10, 100]]]), np.float32([[[5, 5, 5, 5]]]))
    assert run(g, inputs, g.pooling_backward(*inputs, "maxpool", [2]))[0].tolist() == [[[1, 10, 100, 0]]]


def test_the_index_is_that_of_the_first_extreme_or_the_first_nan():
    g = Graph(target="cpu")
    inputs = given(g, np.float32([[1, 5, 5], [9, np.nan, np.nan], [-np.inf] * 3]))
    values, indices = g.reduction(*inputs, "max", generate_indices=True)
    values.set_dim([3, 1])
    (found,) = run(g, inputs, indices)
    assert found.dtype == np.int64 and found.tolist() == [[1], [1], [0]]


def test_dropout_follows_its_seed_and_offset(target):
    def draws(target, *keys):
        g = Graph(target=target)
        x, seed, offset = g.tensor([50, 80]), *(g.tensor([1], None, "int64", is_pass_by_value=True) for _ in "so")
        y, mask = g.dropout(x, 0.25, seed, offset)
        outputs = y, mask, g.dropout_backward(x, mask, 0.25)
        return [run(g, {x: np.full(4000, 3, np.float32), seed: a, offset: b}, *outputs) for a, b in keys]

    (y, mask, dx), (_, reseeded, _), (_, later, _) = draws(target, (1, 0), (2, 0), (1, 1))
    assert abs(mask.mean() - 0.75) < 0.03
    np.testing.assert_allclose([y, dx], [4 * mask] * 2, rtol=1e-6)
    assert all(abs((mask == other).mean() - 0.625) < 0.03 for other in (reseeded, later))  # as for independent masks
    np.testing.assert_array_equal(mask, draws("ref", (1, 0))[0][1])


def attention_with_gradients(g, q, k, v, do, **options):
    o, stats = g.sdpa(q, k, v, False, 0.6, **options)
    return [o, *g.sdpa_backward(q, k, v, o, do, stats, 0.6, **options)]


def expected_attention(function, q, k, v, do):
    (o,), backward = by_differences(function)([x.astype(np.float64) for x in (q, k, v)])
    return [o, *backward([do], 3)]


def test_attention_drops_the_same_weights_forward_and_backward():
    g, arrays = Graph(target="cpu"), normal((4, 1, 2, 3, 3), np.float32)
    inputs = given(g, *arrays)
    outputs = attention_with_gradients(g, *inputs, dropout=(0.5, 7, 0))
    *actual, mask = run(g, inputs, *outputs, g.dropout(next(iter(inputs)), 0.5, 7)[1])
    expected = expected_attention(lambda q, k, v: cases.softmax(q @ k.swapaxes(2, 3) * 0.6, 3) * mask * 2 @ v, *arrays)
    assert 0 < mask.mean() < 1
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_attention_ignores_whatever_lies_in_the_padding():
    g, arrays = Graph(target="cpu"), normal((4, 3, 2, 4, 2), np.float32)
    queries, keys = np.int32([4, 2, 3]).reshape(3, 1, 1, 1), np.int32([3, 4, 0]).reshape(3, 1, 1, 1)
    i, j = np.arange(4)[:, None], np.arange(4)
    seen = (i < queries) & (j < keys) & (j <= i + keys - queries)
    expected = expected_attention(lambda q, k, v: cases.attend(q, k, v, seen=seen), *arrays)
    soiled = [np.where(i < lengths, x, np.nan) for x, lengths in zip(arrays, [queries, keys, keys, queries])]
    *operands, seq_len_q, seq_len_kv = inputs = given(g, *soiled, queries, keys)
    options = {"seq_len_q": seq_len_q, "seq_len_kv": seq_len_kv, "use_causal_mask_bottom_right": True}
    actual = run(g, inputs, *attention_with_gradients(g, *operands, use_padding_mask=True, **options))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def gradients_of_attention(g):
    q, k, v, o = (
        g.tensor([2, 4, 3, 8], [96, 8, 32, 1]),
        g.tensor([2, 2, 5, 8]),
        g.tensor([2, 2, 5, 6]),
        g.tensor([2, 4, 3, 6]),
    )
    return g.sdpa_backward(q, k, v, o, o, g.tensor([2, 4, 3, 1]))


def test_sizes_that_are_not_ambiguous_are_inferred():
    g = Graph(target="ref")
    dx = g.conv_dgrad(g.tensor([2, 4, 5, 5]), g.tensor([4, 3, 3, 2]), [1, 0])
    dw = g.conv_wgrad(g.tensor([2, 3, 9]), g.tensor([2, 4, 3]), stride=[2], dilation=[2]).set_output(True)
    dq, dk, dv = gradients_of_attention(g)
    g.validate()
    assert [y.get_dim() for y in (dx, dw)] == [[2, 3, 5, 6], [4, 3, 3]]
    assert [y.get_dim() for y in (dq, dk, dv)] == [[2, 4, 3, 8], [2, 2, 5, 8], [2, 2, 5, 6]]
    assert [y.get_stride() for y in (dq, dk, dv)] == [[96, 24, 8, 1], [80, 40, 8, 1], [60, 30, 6, 1]]


REFUSED = {
    r"ambiguous, from \[9\] to \[10\]": lambda g, t: g.conv_dgrad(t(1, 4, 4), t(4, 3, 3), stride=[2]),
    "ambiguous, from 2 to 3": lambda g, t: g.conv_wgrad(t(1, 3, 9), t(1, 4, 4), stride=[2]),
    "loss must have dims": lambda g, t: g.conv_dgrad(t(1, 4, 4), t(4, 3, 3), stride=[2]).set_dim([1, 3, 11]),
    "whole groups": lambda g, t: g.conv_fprop(t(1, 4, 9), t(4, 3, 3)),
    "stride must be 1 integers": lambda g, t: g.conv_fprop(t(1, 3, 9), t(4, 3, 3), stride=[0]),
    "within the padded image": lambda g, t: g.conv_fprop(t(1, 3, 2), t(4, 3, 3)),
    r"dims \[2, 4, 5, 8\], but the node makes": lambda g, t: gradients_of_attention(g)[1].set_dim([2, 4, 5, 8]),
    "differ in rank": lambda g, t: gradients_of_attention(g)[0].set_stride([24, 8, 1]),
    "may not overlap": lambda g, t: gradients_of_attention(g)[2].set_stride([60, 30, 5, 1]),
    "cannot share": lambda g, t: g.sdpa(t(1, 3, 2, 4), t(1, 2, 2, 4), t(1, 2, 2, 4))[0],
    "cannot multiply": lambda g, t: g.matmul(t(4, 3), t(5, 6)),
    "do not broadcast": lambda g, t: g.add(t(8, 16), t(4, 4)),
    "call set_dim": lambda g, t: g.reduction(t(2, 3), "add"),
    "each of 3 channels": lambda g, t: g.batchnorm(t(2, 3, 3, 3), t(1, 1, 1, 3), t(3))[0],
    "smaller than its window": lambda g, t: g.pooling(t(1, 1, 4), "maxpool", [2], [2]),
    "probability must be": lambda g, t: g.dropout(t(3), 1.5)[0],
    "not a value of the type int32": lambda g, t: g.relu(t(3), 0.5, compute_data_type="int32"),
    "takes 2 tensors": lambda g, t: g.pointwise(t(3), PointwiseAttributes("add")),
    "axis must be an integer": lambda g, t: g.pointwise(t(3), PointwiseAttributes("gen_index")),
    "at most 16 axes": lambda g, t: g.relu(t(*[1] * 17)),
    "not a value of the type float64": lambda g, t: g.relu(t(3), upper_clip=10**400),
    "must be a DataType": lambda g, t: g.relu(t(3), compute_data_type=np.floating),
    "must be a tensor": lambda g, t: g.add(t(3), 1.0),
    "another graph": lambda g, t: g.relu(Graph().tensor([3])),
    "must be a ReductionMode": lambda g, t: g.reduction(t(3), "sum"),
    "only MIN, MAX and AMAX": lambda g, t: g.reduction(t(3), "add", generate_indices=True)[0].set_dim([1]),
    "do not form 4 whole groups": lambda g, t: g.groupnorm("inference", t(1, 6, 2), 4, t(6))[0],
    r"with \[1, 2\] and the spatial sizes": lambda g, t: g.resample(t(1, 2, 3), "nearest"),
    "align_corners is for BILINEAR": lambda g, t: g.resample(t(1, 2, 3), "nearest", True).set_dim([1, 2, 6]),
    "theta must be": lambda g, t: g.affine_grid(t(1, 2, 2)).set_dim([1, 4, 4, 2]),
    "needs a grid": lambda g, t: g.grid_sample(t(1, 2, 3, 3), t(1, 4, 4, 3)),
    r"loss must have dims \[1, 4, 3\]": lambda g, t: g.im2col_backward(t(1, 4, 2), [2]).set_dim([1, 2, 4]),
    r"weights\[0\] must have dims \[8, 3\]": lambda g, t: g.rnn(t(5, 1, 3), [t(6, 3), t(6, 2)], "lstm")[0],
    "each layer needs 4 weights": lambda g, t: g.rnn(t(5, 1, 3), [t(2, 3), t(2, 2)], "relu", bidirectional=True)[0],
    "only an LSTM takes cx": lambda g, t: g.rnn(t(5, 1, 3), [t(6, 3), t(6, 2)], "gru", cx=t(1, 1, 2))[0],
    "weights must be a list": lambda g, t: g.rnn(t(5, 1, 3), t(30), "gru")[0],
    "seq_len must be integers": lambda g, t: g.rnn(t(5, 1, 3), [t(2, 3), t(2, 2)], "tanh", seq_len=t(1))[0],
    "labels must be integers": lambda g, t: g.ctc_loss(t(5, 1, 3), t(1, 2), t(1), t(1))[0],
    "there are 3 classes": lambda g, t: g.ctc_loss(t(5, 1, 3), *[t(1).set_data_type("int32")] * 3, blank=3)[0],
    "only attention": lambda g, t: g.relu(t(1, 1, 2, 2).set_ragged_offset(t(2).set_data_type("int32"))),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_node_is_refused(message):
    g = Graph(target="ref")
    with pytest.raises(anyshape.Error, match=message):
        REFUSED[message](g, lambda *dims: g.tensor(dims)).set_output(True)
        g.validate()
