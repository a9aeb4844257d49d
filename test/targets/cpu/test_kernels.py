"""The CPU's schedules, at sizes on both sides of their tiles, blocks and tasks."""

import ctypes
import mmap
import re

import numpy as np
import pytest

import anyshape
from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.pipeline import run_passes
from anyshape.compiler.symbolic import Symbol
from anyshape.ops.subgraphs import Round, loop
from anyshape.ops.tracing import Tracer
from anyshape.targets.base import Options
from anyshape.targets.codegen.native import AMX, Machine, host
from anyshape.targets.cpu.codegen import intrinsics
from anyshape.targets.cpu.codegen.vectors import Registers
from anyshape.targets.cpu.target import CpuTarget
from anyshape.verify.harness import poisoned_run

b, m, n, k = map(Symbol, "bmnk")
TOLERANCES = {DType.f16: 2e-3, DType.bf16: 2e-2, DType.f32: 1e-5, DType.f64: 1e-13}  # of the largest value


def noise(dims, dtype=DType.f32):
    rng = np.random.default_rng(dims)
    if dtype.is_float:
        return rng.standard_normal(dims).astype(dtype.numpy)
    return rng.integers(dtype.lowest, dtype.highest, dims, dtype.numpy, endpoint=True)


def fenced(x):
    """A copy that ends where unreadable memory begins, so that reading past it crashes."""
    size = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = memory[size - x.nbytes : size].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def traced(function, *shapes, dtype=DType.f32):
    """The program of a function, which gets one tensor for each list of dims and a constant for each array."""
    tracer = Tracer()
    results = function(
        *(
            tracer.constant(x) if isinstance(x, np.ndarray) else tracer.parameter(f"x{i}", dtype, x)
            for i, x in enumerate(shapes)
        )
    )
    return tracer.program((f"y{i}", y) for i, y in enumerate(results if isinstance(results, tuple) else [results]))


def check(program, *all_sizes, adjust=lambda inputs: None):
    """Compare one compile with the reference, at each assignment of sizes to the symbols in alphabetical order."""
    model, reference = anyshape.compile(program, "cpu", threads=3), anyshape.compile(program, "ref")
    symbols = sorted(sym.symbols(*(dim for port in model.inputs for dim in port.dims)), key=str)
    for sizes in all_sizes:
        known = dict(zip(symbols, sizes, strict=True))
        inputs = [noise([sym.evaluate(dim, known) for dim in x.dims], DType.of(x.dtype)) for x in model.inputs]
        adjust(inputs)
        inputs = list(map(fenced, inputs))
        outputs, overrun = poisoned_run(model, inputs, model.run(inputs))
        assert not overrun
        for got, want in zip(outputs, reference.run(inputs), strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            if tolerance := TOLERANCES.get(DType.of(want.dtype)):
                got, want = got.astype(float), want.astype(float)
                scale = np.abs(want[np.isfinite(want)]).max(initial=0)
                np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale, err_msg=str(sizes))
            else:
                np.testing.assert_array_equal(got, want, str(sizes))
    return model


def kernel_names(model):
    return " ".join(kernel.name for launch in model.launches for kernel in launch.kernels)


def reads_packed_weights(model):
    sources = [kernel.source for launch in model.launches for kernel in launch.kernels]
    return any("%ahead" in source for source in sources)  # only packed panels are fetched ahead


def dot(x, y):
    """In the type of the sums, where `@` would round."""
    return x.tracer(ops.Dot(), x, y)


def conv(x, w, stride=1, pad=1, groups=1, dilation=1):
    rank = x.rank - 2
    return x.tracer(ops.Conv((stride,) * rank, (dilation,) * rank, (pad,) * rank, (pad,) * rank, groups), x, w)


def attend(q, key, v, mask):
    return (q @ key.transpose([0, 2, 1]) * 0.25 + mask).softmax([2]) @ v


# Matrix products


def test_the_spine_product_is_one_launch():
    program = traced(lambda x, w, bias: (x @ w + bias).apply("relu"), [b, 3, k], [b, k, 5], [1, 3, 5])
    assert len(check(program, (4, 4), (3, 24), (2, 16), (1, 1), (9, 131), (2, 0), (0, 3)).launches) == 1


@pytest.mark.parametrize("dtype", [DType.f32, DType.f16, DType.f64, DType.i8, DType.u8, DType.i32], ids=str)
def test_packed_weights_at_every_height_of_tile(dtype):
    def layer(x, w, residual):
        return dot(x, w) + residual.cast(dtype.accumulator)

    program = traced(layer, [m, 803], noise([803, 149], dtype), [m, 149], dtype=dtype)
    assert reads_packed_weights(check(program, *((rows,) for rows in (0, 1, 2, 3, 4, 5, 6, 7, 151))))


@pytest.mark.parametrize("dtype", [DType.f32, DType.bf16, DType.i8], ids=str)
def test_columns_that_suit_panels_of_three_vectors(dtype):
    def products(x, given, w):
        return dot(x, w), dot(x, given.transpose([1, 0]))

    check(traced(products, [m, 403], [96, 403], noise([403, 139], dtype), dtype=dtype), (1,), (5,), (40,))


@pytest.mark.parametrize("reach", [64, 65])
def test_products_of_bytes_never_saturate(reach, monkeypatch):
    """Without VNNI, only weights up to 64 may be taken four at a time."""
    machine = Machine(host().triple, frozenset(x for x in host().features - AMX if "vnni" not in x))
    monkeypatch.setattr(CpuTarget.__init__, "__defaults__", (machine,))
    weights = np.clip(noise([403, 70], DType.i8), -reach, reach)
    weights[:, :2] = reach, -reach
    model = check(traced(dot, [m, 403], weights, dtype=DType.u8), (1,), (50,), adjust=lambda xs: xs[0][0].fill(255))
    assert ("pmadd.ub" in (source := model.launches[0].kernels[-1].source) or "pmaddubs" in source) == (
        reach == 64 and "avx2" in machine.features
    )


@pytest.mark.parametrize("dtype", [DType.f32, DType.bf16, DType.i8, DType.i64], ids=str)
@pytest.mark.parametrize("turned", [False, True])
def test_products_of_two_inputs(dtype, turned):
    order = [0, 2, 1] if turned else [0, 1, 2]
    shapes = ([dims[axis] for axis in order] for dims in ([b, m, k], [b, k, n]))
    program = traced(lambda x, y: dot(x.transpose(order), y.transpose(order)), *shapes, dtype=dtype)
    check(
        program,
        (1, 1, 1, 1),
        (2, 0, 3, 4),
        (3, 9, 7, 17),
        (1, 801, 150, 35),
        (2, 33, 2, 600),
        (1, 777, 1, 70),
        (2, 99, 1, 2100),
        (2, 45, 9, 1),
    )


@pytest.mark.parametrize("codes", [DType.u8, DType.i8], ids=str)
@pytest.mark.parametrize("in_fours", [False, True])
def test_bytes_that_differ_in_sign(codes, in_fours, monkeypatch):
    """Machines without the instruction run the schedule for fours with a spelled-out one in its place."""
    other, real = DType.i8 if codes == DType.u8 else DType.u8, intrinsics.add_products
    monkeypatch.setattr(CpuTarget.__init__, "__defaults__", (vectors := Machine(host().triple, host().features - AMX),))
    if not (in_fours and intrinsics.multiplies_bytes(host())):
        monkeypatch.setattr(intrinsics, "multiplies_bytes", lambda machine: in_fours and machine == vectors)
        monkeypatch.setattr(intrinsics, "add_products", lambda _, *rest: real(Machine("elsewhere"), *rest))

    def products(x, y, w, taps):
        given = x.tracer(ops.Bitcast(other), y)
        return dot(x, w), dot(x.slice(1, 0, 1599), given), conv(x.reshape([m, 16, 20, 5]), taps, stride=2)

    program = traced(products, [m, 1600], [1599, 19], noise([1600, 33], other), noise([9, 3, 3, 5], other), dtype=codes)
    check(program, (1,), (11,))


def test_products_with_a_vector():
    program = traced(lambda x, y, w: (x @ y.transpose([1, 0]), x @ w), [m, 70], [n, 70], noise([70, 1]))
    assert "_dots" in kernel_names(check(program, (1, 1), (1, 900), (901, 1), (2, 3)))


def test_tied_embeddings_are_stored_once():
    table = noise([100, 40])

    def tied(x, weights):
        ids = (x.apply("abs") * 20).cast(DType.i64)
        return weights.gather(0, ids) @ weights.transpose([1, 0])

    model = check(traced(tied, [m], table), (1,), (9,))
    stored = [ins.shape.elements for ins in model._build.program.main.instructions if isinstance(ins.op, ops.Constant)]
    assert table.size <= sum(stored) < 2 * table.size


@pytest.mark.parametrize(("size", "dtype"), [(333, DType.f32), (37, DType.f16)])
def test_one_row_in_a_loop_sweeps_its_weights_both_ways(size, dtype):
    weights = (noise([size, size]) / size**0.5).astype(dtype.numpy)

    def recur(x):
        def step(body, _, states):
            (h,) = states
            return Round([dot(h, h.tracer.constant(weights)).apply("tanh").cast(dtype)], [])

        return loop(x.tracer, 3, [x], step)[0]

    assert "_resident" in kernel_names(check(traced(recur, [m, size], dtype=dtype), (1,), (2,), (0,)))
    assert "_resident" not in kernel_names(check(traced(dot, [m, size], weights, dtype=dtype)))


def test_a_transposed_result_is_stored_by_a_copy():
    program = traced(lambda x, w: (x @ w).reshape([b, m, 2, 20]).transpose([0, 3, 1, 2]), [b, m, 9], noise([9, 40]))
    product, _ = check(program, (1, 1), (2, 37), (0, 3)).launches
    assert "scatter" not in product.kernels[0].source


# Convolutions


@pytest.mark.parametrize(
    ("channels", "weights", "options", "dtype"),
    [
        (3, (80, 7, 7, 3), {"stride": 2, "pad": 3}, DType.f32),
        (3, (220, 4, 4, 3), {"stride": 4, "pad": 0}, DType.f32),
        (70, (18, 3, 3, 70), {"stride": 2}, DType.f32),
        (400, (19, 2, 2, 400), {"dilation": 2}, DType.f32),
        (12, (900, 3, 3, 4), {"groups": 3}, DType.f32),
        (101, (20, 3, 3, 101), {}, DType.i8),
    ],
)
def test_convolutions_by_taps(channels, weights, options, dtype):
    program = traced(lambda x, w: conv(x, w, **options), [b, m, n, channels], noise(weights, dtype), dtype=dtype)
    assert reads_packed_weights(check(program, (1, 1, 1), (2, 9, 14), (1, 31, 29), (0, 4, 4)))


@pytest.mark.parametrize(
    ("channels", "weights", "options", "dtype"),
    [
        (3, (20, 7, 7, 3), {"stride": 2, "pad": 3}, DType.f32),
        (3, (70, 4, 4, 3), {"stride": 4, "pad": 0}, DType.f32),
        (1, (16, 1, 9, 1), {"pad": 5}, DType.f16),
        (400, (5, 2, 2, 400), {"dilation": 3}, DType.f32),
        (37, (3, 3, 3, 37), {}, DType.f32),
        (32, (1, 5, 5, 32), {"stride": 2}, DType.f16),
        (5, (1, 3, 3, 5), {}, DType.f32),
        (12, (60, 3, 3, 4), {"groups": 3}, DType.f64),
        (21, (21, 3, 3, 1), {"groups": 21}, DType.i8),
    ],
)
def test_convolutions_that_read_their_input_where_it_lies(channels, weights, options, dtype):
    program = traced(lambda x, w: conv(x, w, **options), [b, m, n, channels], noise(weights, dtype), dtype=dtype)
    assert "_direct" in kernel_names(check(program, (1, 1, 1), (2, 9, 14), (1, 5, 403), (0, 4, 4), (1, 3, 0)))


def test_padding_is_zero_whatever_lies_beside_it_in_memory():
    program = traced(conv, [1, m, n, 3], noise([16, 3, 3, 3]))
    check(program, (6, 20), adjust=lambda xs: xs[0].put([3 * 39, 3 * 60], np.inf))


@pytest.mark.parametrize("widths", [(32, 64), (17, 40, 23), (5, 64)])
def test_concats_of_channels(widths):
    program = traced(lambda *xs: xs[0].tracer.concat([x.apply("exp") for x in xs], 1), *([m, w] for w in widths))
    (launch,) = check(program, (1,), (300,)).launches
    assert widths != (32, 64) or "llvm.masked" not in launch.kernels[0].source


@pytest.mark.parametrize(
    ("groups", "inputs", "outputs", "stride"), [(64, 1, 1, 1), (13, 1, 1, 2), (9, 1, 2, 1), (32, 4, 4, 1), (3, 5, 8, 2)]
)
def test_depthwise_and_narrow_groups(groups, inputs, outputs, stride):
    weights = noise([groups * outputs, 3, 3, inputs])
    program = traced(lambda x, w: conv(x, w, stride, groups=groups), [b, m, n, groups * inputs], weights)
    (launch,) = check(program, (1, 1, 1), (2, 19, 24)).launches
    assert not re.search(r"insertelement <\d+ x float> %", launch.kernels[0].source)  # nothing is read lane by lane


@pytest.mark.parametrize(("channels", "outputs", "pad"), [(21, 37, 1), (64, 32, 0), (275, 260, 2)])
def test_winograd(channels, outputs, pad):
    program = traced(
        lambda x, w: conv(x, w, pad=pad).apply("relu"), [b, m, n, channels], noise([outputs, 3, 3, channels])
    )
    model = check(program, (1, 3, 3), (3, 7, 10), (1, 30, 33), (0, 5, 5))
    assert "winograd" in kernel_names(model)
    x = noise([1, 5, 6, channels])
    before, after = (anyshape.compile(p, "ref").run([x])[0] for p in (program, model._build.program))
    np.testing.assert_allclose(after, before, atol=1e-5 * before.max())


@pytest.mark.parametrize(
    ("taps", "strides", "dilations"), [((3, 3), (1, 1), (2, 3)), ((2, 3, 3), (2, 1, 1), (2, 1, 1))], ids=str
)
def test_winograd_under_a_dilation_and_in_a_volume(taps, strides, dilations):
    op = ops.Conv(strides, dilations, dilations, (2,) * len(taps), 1)
    program = traced(lambda x, w: x.tracer(op, x, w), [2, b, m, n, 19][-2 - len(taps) :], noise([17, *taps, 19]))
    model = check(program, (1, 2, 2), (4, 7, 10), (2, 17, 25))
    assert "winograd" in kernel_names(model)
    x = noise([2, 3, 9, 14, 19][-2 - len(taps) :])
    (want,) = anyshape.compile(program, "ref").run([x])
    for each in (model, anyshape.compile(model._build.program, "ref")):
        np.testing.assert_allclose(each.run([x])[0], want, atol=1e-5 * want.max())


def test_winograd_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("ANYSHAPE_WINOGRAD", "off")
    program = traced(conv, [1, m, n, 16], noise([16, 3, 3, 16]))
    assert "winograd" not in kernel_names(check(program, (9, 9), adjust=lambda xs: xs[0].put(700, np.inf)))


# Attention


@pytest.mark.parametrize(("d", "e", "dtype"), [(64, 64, DType.f32), (13, 21, DType.f32), (32, 32, DType.f16)])
def test_attention_across_blocks_of_keys(d, e, dtype):
    def half_aware(q, key, v, mask):
        scores = (dot(q, key.transpose([0, 2, 1])) * 0.25 + mask.widen()).softmax([2])
        return (scores.cast(dtype) @ v).cast(dtype)

    def hide(inputs):
        inputs[3][:, 1::3, :260] = -np.inf  # whole blocks, and whole rows where the keys are few
        inputs[3][:, 4:5, 2:3] = np.nan

    program = traced(half_aware, [b, m, d], [b, n, d], [b, n, e], [b, m, n], dtype=dtype)
    sizes = (1, 1, 1), (2, 2, 700), (3, 1, 0), (2, 5, 0), (2, 7, 9), (1, 300, 256), (2, 13, 531)
    assert "attention" in kernel_names(check(program, *sizes, adjust=hide))


# Loops


def test_sigmoid_is_accurate_out_to_its_limits():
    x = np.concatenate([np.linspace(-87, 40, 100_001), [-np.inf, -1e30, -89, 1e30, np.inf, np.nan]]).astype(np.float32)
    (y,) = anyshape.compile(traced(lambda x: x.apply("sigmoid"), [n]), "cpu").run([x])
    np.testing.assert_allclose(y[:-6], 1 / (1 + np.exp(-x[:-6].astype(float))), rtol=3 * 2.0**-23)
    np.testing.assert_array_equal(y[-6:], [0, 0, 0, 1, 1, np.nan])


def test_powers_are_within_an_ulp():
    odd = np.array([0, -0.0, 1, -1, 2, -3, 0.5, 1e-42, 3e38, 1 + 2.0**-23, 7e8, np.inf, -np.inf, np.nan], np.float32)
    x = np.concatenate([np.exp(noise([9001]) * 8), np.repeat(odd, odd.size)])
    y = np.concatenate([noise([9001])[::-1] * 6, np.tile(odd, odd.size)])
    (got,) = anyshape.compile(traced(lambda x, y: x.apply("pow", y), [n], [n]), "cpu").run([x, y])
    with np.errstate(all="ignore"):
        want = np.power(x.astype(float), y.astype(float)).astype(np.float32)
    np.testing.assert_allclose(got, want, rtol=2.0**-23, atol=2.0**-149)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def test_pointwise_chains_broadcasts_and_transposed_outputs():
    program = traced(lambda x, y: ((x * y).apply("tanh") + x, (x + 1).transpose([0, 2, 1])), [b, m, n], [b, 1, n])
    check(program, (1, 1, 1), (2, 0, 3), (3, 5, 7), (2, 130, 67), (1, 3, 9001))


@pytest.mark.parametrize("dtype", [DType.f32, DType.i32, DType.u8], ids=str)
def test_inputs_that_lie_the_other_way(dtype):
    program = traced(lambda x, y: y.apply("max", x.transpose([1, 2, 0])), [n, b, m], [b, m, 1], dtype=dtype)
    copy = traced(lambda x: x.transpose([0, 2, 1]).slice(1, 0, m // 2), [b, n, m], dtype=dtype)
    for each in (program, copy):
        check(each, (1, 1, 1), (2, 0, 3), (3, 16, 32), (2, 35, 301))


@pytest.mark.parametrize("axes", [[2], [1], [0, 2], [0, 1, 2]], ids=str)
def test_reductions_along_and_across_rows(axes):
    program = traced(lambda x: (x.softmax(axes), x.reduce("max", axes)), [b, m, n])
    sizes = (1, 1, 1), (2, 0, 3), (2, 3, 0), (3, 37, 70), (1, 2, 40001), (2, 20001, 9), (90, 2, 301)
    assert "_split" in kernel_names(check(program, *sizes))


def test_short_rows_and_strided_windows():
    def pooled(x):
        padded = x.pad([0, 1], [0, 1], -np.inf)
        return x.tracer(ops.Window(1, (n + 1) // 2, 3, stride=2), padded).reduce("max", [2])

    check(traced(pooled, [m, n]), (1, 1), (3, 17), (2, 112))
    check(traced(lambda x: x.softmax([1]) + x.slice(1, 2, 3, -1), [m, 3]), (1,), (8,), (1001,))


@pytest.mark.parametrize(
    ("channels", "axes", "taps", "stride", "combiner", "dtype"),
    [
        ([], [1, 2], 3, 2, "max", DType.f32),
        ([], [0, 1, 2], 2, 1, "add", DType.i32),
        ([150], [1, 2], 5, 1, "add", DType.f16),
    ],
)
def test_pooling_by_lines(channels, axes, taps, stride, combiner, dtype):
    def pooled(x):
        pads = [taps // 2 * (axis in axes) for axis in range(x.rank)]
        y = x.pad(pads, pads, -3)
        for axis in axes:
            y = x.tracer(ops.Window(axis, (y.dims[axis] - taps) // stride + 1, taps, stride), y)
        return y.reduce(combiner, range(x.rank, y.rank))

    def spoil(inputs):
        inputs[0].flat[-1:] = np.nan if dtype == DType.f32 else 0

    model = check(traced(pooled, [b, m, n, *channels], dtype=dtype), (1, 1, 1), (2, 5, 35), (1, 2, 531), adjust=spoil)
    assert "_lines" in kernel_names(model)


@pytest.mark.parametrize("dtype", [DType.f32, DType.i64], ids=str)
@pytest.mark.parametrize("spread", [0.3, 1.1, -0.9])
def test_gathers_along_the_last_axis(spread, dtype):
    """Places that lie within a vector of each other are read by a load and a permute, and others one by one."""

    def resized(x, _):
        places = (x.tracer.iota(k).cast(DType.f32) * spread).cast(DType.i64).apply("rem", n)
        return x.gather(1, places).pad([0, 3], [0, 0], 1)

    check(traced(resized, [m, n], [k], dtype=dtype), (1, 1, 1), (70, 11, 40), (33, 3, 7), (0, 2, 5), (5, 0, 5))


def test_many_gathers_of_strided_rows_read_a_copy():
    def sampled(x, at):
        places = (at.apply("abs") * 3).cast(DType.i64)
        taps = [x.transpose([1, 0]).gather(0, (places + i).apply("rem", n)) for i in range(4)]
        return (taps[0] + taps[1] * taps[2] - taps[3]).transpose([2, 0, 1])

    names = [x.name for x in check(traced(sampled, [20, n], [2, m]), (1, 1), (50, 37)).launches]
    assert names.count("copy") == 2


@pytest.mark.parametrize(("dims", "order"), [([m, 7, 8], [0, 2, 1]), ([m, 2, n, 2, 19], [0, 4, 1, 3, 2])])
def test_copies_walk_the_axis_that_suits_their_addresses(dims, order):
    def turned(x):
        return x.apply("neg").reshape([m, x.elements // m]).reshape(dims).transpose(order)

    program = traced(turned, dims)
    check(program, *(sizes[: len(sym.symbols(*dims))] for sizes in [(1, 1), (3, 37), (0, 2)]))


@pytest.mark.parametrize("dtype", [DType.f32, DType.f16, DType.i64], ids=str)
def test_scans_along_an_outer_axis(dtype):
    program = traced(
        lambda x: x.tracer(ops.Cumulative("add"), x.moveaxis(1, -1)).moveaxis(-1, 1), [b, m, n], dtype=dtype
    )
    (launch,) = check(program, (1, 1, 1), (2, 0, 3), (2, 9, 37), (1, 3, 2100)).launches
    assert launch.kernels[0].name.endswith("_across")


@pytest.mark.parametrize("dtype", [DType.f32, DType.bf16, DType.i8, DType.u32], ids=str)
@pytest.mark.parametrize("largest", [False, True])
def test_top_k_orders_ties_zeros_and_nans(dtype, largest):
    def spoil(inputs):
        row = inputs[0][0]
        odd = [np.nan, -0.0, np.inf, 0.0, -np.nan, -np.inf, -0.0] if dtype.is_float else [dtype.lowest, dtype.highest]
        row[::2] = np.resize(np.array(odd, dtype.numpy), row[::2].shape)

    program = traced(lambda x, y: x.tracer(ops.TopK(k, largest), x), [2, n], [k], dtype=dtype)
    assert "_packed" in kernel_names(
        check(program, (0, 9), (1, 1), (3, 100), (40, 41), (9, 2101), (203, 203), adjust=spoil)
    )


def test_suppression_keeps_more_than_a_vector_of_boxes():
    def kept(corners, scores, limit):
        boxes = corners.tracer.concat([corners * 3, corners * 3 + 1], 2)
        return corners.tracer(ops.Suppress(k), boxes, scores > -1, corners.tracer.constant(0.3, DType.f32))

    check(traced(kept, [2, n, 2], [2, n], [k]), (0, 5), (1, 1), (3, 0), (17, 90), (500, 200))


@pytest.mark.parametrize("shape", [(1, 1 << 22), (40, 1 << 17), (1 << 20, 3)], ids=str)
def test_long_sums_stay_accurate(shape):
    axis = int(np.argmax(shape))
    model = anyshape.compile(traced(lambda x: x.reduce("add", [axis]), [m, n]), "cpu")
    (total,) = model.run([np.full(shape, 0.1, np.float32)])
    np.testing.assert_allclose(total, float(np.float32(0.1)) * shape[axis], rtol=2e-7)


def test_results_do_not_depend_on_the_threads():
    program = traced(lambda x, w: (x @ w).softmax([0, 1]), [m, 500], noise([500, 300]) / 20)
    x = noise([170, 500])
    one, many = (anyshape.compile(program, "cpu", threads=threads).run([x])[0] for threads in (1, 5))
    np.testing.assert_array_equal(one, many)


# Other machines


def every_schedule():
    def network(x, w, taps, codes):
        y = conv(x, w).reshape([1, m * 5, 70]) * 0.02
        y = attend(y, y, y, 0.0).softmax([2])
        z = dot(conv(x, taps, groups=20).cast(DType.u8).reshape([m * 5, 20]), codes)
        return y, z

    whole = np.rint(noise([20, 3, 3, 1]))
    return traced(network, [1, m, 5, 20], noise([70, 3, 3, 20]), whole, noise([20, 70], DType.i8))


@pytest.mark.parametrize("registers", [Registers(64, 32), Registers(16, 32), None], ids=["avx512", "neon", "portable"])
def test_the_tiles_of_other_machines_are_right(registers, monkeypatch):
    """LLVM splits vectors that are too wide for the host, so other machines' schedules run here too."""
    if registers:
        monkeypatch.setattr(Registers, "of", lambda machine: registers)
    else:
        monkeypatch.setattr(CpuTarget.__init__, "__defaults__", (Machine(host().triple),))
    check(every_schedule(), (1,), (23,), adjust=lambda xs: np.rint(xs[0], out=xs[0]))


@pytest.mark.parametrize(
    ("triple", "features", "elf_machine", "vector"),
    [
        (
            "x86_64-unknown-linux-gnu",
            "avx avx2 fma f16c avx512f avx512vl avx512bw avx512dq avx512vnni",
            62,
            "<16 x float>",
        ),
        ("aarch64-unknown-linux-gnu", "", 183, "<4 x float>"),
    ],
    ids=["avx512", "neon"],
)
def test_compiles_for_other_machines(triple, features, elf_machine, vector):
    target = CpuTarget(Machine(triple, frozenset(features.split())))
    for kernel in target.build(run_passes(every_schedule(), target.passes(Options())), Options()).kernels:
        assert int.from_bytes(kernel.binary[18:20], "little") == elf_machine
        assert vector in kernel.source or vector.replace("float", "i32") in kernel.source
