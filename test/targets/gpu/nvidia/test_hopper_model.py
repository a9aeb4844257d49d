"""The templates for NVIDIA's matrix cores, run on hopper_model.hpp: every tile, with no card."""

import ctypes
import re
from importlib import resources
from pathlib import Path

import numpy as np
import pytest

from anyshape import ops, targets
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.pipeline import run_passes
from anyshape.ops.decompositions.recurrent import Elman, Gru, Lstm, Sweep, Weights
from anyshape.ops.interpreter import evaluate_module
from anyshape.ops.subgraphs import Round, loop
from anyshape.ops.tracing import Tracer
from anyshape.ops.views import view_chain
from anyshape.targets import signature
from anyshape.targets.base import Options
from anyshape.targets.codegen.group import SITE, UNITS, Group
from anyshape.targets.gpu import abi, emulator
from anyshape.targets.gpu.cards import CARDS
from anyshape.targets.gpu.codegen import source
from anyshape.targets.gpu.emulator.compiler import build_library
from anyshape.targets.gpu.kernels.families import Request, variants
from anyshape.targets.gpu.kernels.gemm import gemm_wgmma
from anyshape.targets.gpu.kernels.gemm.wgmma_tiles import TILES
from anyshape.targets.gpu.nvidia import tensor_map

pytestmark = pytest.mark.needs("g++")
B, M, N = map(sym.Symbol, "bmn")
RNG = np.random.default_rng(0)


def interpreted(text):
    """Source in which each asm statement calls the model."""
    wgmma = r'asm volatile\("\{ \.reg.*wgmma\S*\.t?(\w+)\.t?(\w+) .*(\w); \}".*\);'
    text = re.sub(wgmma, lambda x: f"wgmma<{x[1]}, {x[2]}>(d, a, b, accumulate, {int(x[3] == '1')});", text)

    def call(statement):
        instruction, operands = re.split(r":", statement[1].replace("\\\n", " "), maxsplit=1)
        operands = re.sub(r'"[=+]?[rfh]"|:\s*"memory"', "", operands).replace(":", ",")
        return f"ptx({instruction}, {operands});"

    return re.sub(r"\basm(?: volatile)?\((.*?)\);", call, text, flags=re.DOTALL)


def modelled(drafts, tmp_path, card):
    """A library with a function for each draft, which takes the words of a launch."""
    model = "".join(Path(__file__).with_name(f"{name}_model.hpp").read_text() for name in ("hopper", "ptx"))
    parts = [
        resources.files(emulator).joinpath("fiber.hpp").read_text(),
        f"#define WAVE 32\n#define __CUDA_ARCH__ {card[3:]}0",
        source.header("codegen/types"),
    ]
    native = interpreted(source.header("nvidia/fp8")) * CARDS[card].fp8
    parts.append(model.replace('#include "common.hpp"', native + source.header("codegen/common")))
    for draft in drafts:
        maps, count = draft.geometry[abi.MAPS], re.search(rf"^{draft.name}\((.*)\) {{", draft.source, re.M)[1]
        first = abi.GEOMETRY_WORDS + maps * tensor_map.WORDS
        arguments = [f"m[{i}]" for i in range(maps)]
        arguments += [f"Argument{{u64(w[{first + i}])}}" for i in range(count.count(",") + 1 - maps)]
        parts.append(interpreted(draft.source.replace(source.prelude(CARDS[card]), "")))
        parts.append(f"""extern "C" __attribute__((visibility("default"))) int run_{draft.name}(i64* w) {{
            TensorMap* m = (TensorMap*)(w + {abi.GEOMETRY_WORDS});
            for (int i = 0; i < {maps}; ++i) m[i].address = w[{first} + m[i].address];
            return simulate(w, [=] {{ {draft.name}({", ".join(arguments)}); }}); }}""")
    (path := tmp_path / "model.so").write_bytes(build_library("\n".join(parts), ["-Og"]))
    return ctypes.CDLL(path)


def check(
    tracer,
    y,
    shapes,
    tmp_path,
    expected_variants,
    kind="gemm_wgmma|gemm_narrow|attention_mma",
    every=False,
    precision="tf32",
    card="sm_90",
    draw=None,
    tolerance=1e-2,
    last=None,
):
    """Run the variants that match `kind`, of the program's loop or else its last launch, beside the interpreter.

    For a list of results, those of as many last launches run, or else the `last` so many.
    `draw` makes an input, in place of `random`.
    """
    target, options = targets.resolve(f"gpu:{card}"), Options(precision, all_variants=every)
    results = y if isinstance(y, list) else [y]
    program = run_passes(tracer.program((f"y{at}", x) for at, x in enumerate(results)), target.passes(options))
    (sites, buffer_of), cases = last_sequences(program.main), []
    for number, site in enumerate(
        [ins for ins in sites if ins.op.kind == "loop"][:1] or sites[-(last or len(results)) :]
    ):
        constant = tuple(isinstance(buffer_of(x).op, ops.Constant) for x in site.inputs)
        group = Group(site.op.kind, site.op.body, constant, 16)
        drafts = variants(Request(f"kernel{number}", group, target.card, options))
        cases += [(site, group, draft) for draft in drafts if re.search(kind, draft.source)]
    assert len(cases) >= expected_variants
    library = modelled([draft for _, _, draft in cases], tmp_path, card)
    for shape in shapes:
        sizes = dict(zip((B, M, N), shape))
        dims = [[sym.evaluate(dim, sizes) for dim in port.dims] for port in program.inputs]
        inputs = [(draw or random)(port.dtype, d) for d, port in zip(dims, program.inputs)]
        values, sizes = dict(zip(program.main.parameters, inputs)), signature.bind(program.inputs, dims)
        values = {x: [value] for x, value in values.items()}
        evaluate_module(program.main, inputs, sizes, note := lambda x, _, results, to=values: to.update({x: results}))
        for region in [x for x in program.main if isinstance(x.op, ops.Region)]:
            evaluate_module(region.op.sequences[-1], [values[x][0] for x in region.inputs], sizes, note)
        sizes = sizes | {UNITS: 2, SITE: 0}
        for site, group, draft in (case for case in cases if sym.evaluate(case[2].valid, sizes) >= 0):
            buffers = [followed(values[buffer_of(x)][0], draft.overreach) for x in site.inputs]
            got = [
                np.array(~x if x.dtype.kind in "iu" else x.astype("f") * np.nan, x.dtype, order="C")
                for x in values[site]
            ]
            workspace = np.empty(sym.evaluate(draft.workspace, sizes), np.uint8)
            for phase in draft.phases:
                words = [*phase, *(x.ctypes.data for x in (*buffers, *got)), 0, workspace.ctypes.data, *group.sizes]
                launch = np.array([sym.evaluate(word, sizes) for word in words], np.int64)
                assert getattr(library, f"run_{draft.name}")(ctypes.c_void_p(launch.ctypes.data)), f"{draft.name} hangs"
            for x, wanted in zip(got, values[site]):
                where = f"{draft.name} at {shape}"
                if x.dtype.kind in "iu":
                    np.testing.assert_array_equal(x, wanted, err_msg=where)
                else:
                    np.testing.assert_allclose(
                        x.astype("f"), wanted.astype("f"), tolerance, 0.4 * tolerance, err_msg=where
                    )


def last_sequences(module):
    """The groups that the interpreter runs, and a function from an operand of one to the value that holds it."""
    sites, outer = [], {}
    for ins in module:
        inner = ins.op.sequences[-1] if isinstance(ins.op, ops.Region) else None
        outer.update(zip(inner.parameters, ins.inputs) if inner else ())
        sites += [x for x in inner or [ins] if isinstance(x.op, ops.Fused)]
    return sites, lambda x: view_chain(outer.get(base := view_chain(x)[0], base))[0]


def followed(x, overreach):
    """A copy, with as many bytes after it that are NaN in every type of float."""
    return np.concatenate([np.frombuffer(x.tobytes(), np.uint8), np.full(overreach, 255, np.uint8)])


def random(dtype, dims):
    """Integers span their whole range."""
    if np.dtype(dtype).kind in "iu":
        return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, dims, dtype, endpoint=True)
    return RNG.standard_normal(dims).astype(dtype)


def weight(tracer, dtype, *dims):
    return tracer.constant(RNG.standard_normal(dims) / np.prod(dims[1:]) ** 0.5, dtype)


def test_every_gemm_tile(tmp_path):
    tracer = Tracer()
    y = tracer.parameter("x", DType.f16, [M, 1592]).dot(weight(tracer, DType.f16, 152, 1592).transpose((1, 0)))
    y = y + weight(tracer, DType.f32, 152) + tracer.parameter("residual", DType.f16, [M, 152]).widen()
    check(tracer, y.cast(DType.f16), [(1, 261)], tmp_path, sum(not x.tf32x3 for x in TILES), every=True)


def test_short_rows_whose_weights_stay_in_shared_memory(tmp_path):
    tracer = Tracer()
    y = tracer.parameter("x", DType.f16, [M, 24]).dot(weight(tracer, DType.f16, 136, 24).transpose((1, 0)))
    kinds = r"KEEPS_B = true[\s\S]*_(64x32|128x128_pingpong_paired)_r\d\("
    check(tracer, y.cast(DType.f16), [(1, 3400)], tmp_path, 2, kinds, every=True)


def test_tiles_in_bands(tmp_path, monkeypatch):
    monkeypatch.setattr(gemm_wgmma, "_CACHED_BYTES", 0)
    monkeypatch.setattr(gemm_wgmma, "_BAND_ROWS", 256)
    tracer = Tracer()
    y = tracer.parameter("x", DType.f16, [M, 448]).dot(weight(tracer, DType.f16, 288, 448).transpose((1, 0)))
    check(tracer, y.cast(DType.f16), [(1, 330)], tmp_path, 2)


@pytest.mark.parametrize("dtype", [DType.bf16, DType.f32])
def test_a_batch_of_products_with_an_odd_width(dtype, tmp_path):
    tracer = Tracer()
    a, b = tracer.parameter("a", dtype, [B, M, 72]), tracer.parameter("b", dtype, [B, 37, 72])
    y = a.dot(b.transpose((0, 2, 1))).transpose((1, 0, 2))
    check(
        tracer, y, [(3, 70)], tmp_path, 1, draw=lambda kind, dims: random(np.float16, dims).astype(kind)
    )  # tf32's bits


def test_quads_trade_rows_for_columns_where_the_width_is_odd(tmp_path):
    tracer = Tracer()
    y = tracer.parameter("x", DType.f16, [M, 72]).dot(weight(tracer, DType.f16, 203, 72).transpose((1, 0)))
    y = y + weight(tracer, DType.f32, 203) + tracer.parameter("residual", DType.f16, [M, 203]).widen()
    kinds = r"SPREAD = [48][\s\S]*_(64x32|128x96_pingpong|128x192)_r\d\("
    check(tracer, y.cast(DType.f16), [(1, 141)], tmp_path, 3, kinds, every=True)


def test_tma_reads_heads_that_lie_within_rows(tmp_path):
    tracer = Tracer()
    a = tracer.parameter("a", DType.f16, [B, M, 3, 24]).transpose((0, 2, 1, 3))
    b = tracer.parameter("b", DType.f16, [1, N, 3, 24]).transpose((0, 2, 3, 1))
    check(tracer, a.dot(b), [(2, 70, 45)], tmp_path, 1, "gemm_wgmma")


@pytest.mark.parametrize(("groups", "channels", "outputs"), [(32, 4, 4), (4, 24, 24), (2, 80, 40)])
def test_a_tile_and_its_halo_in_groups(groups, channels, outputs, tmp_path):
    tracer = Tracer()
    x = tracer.parameter("x", DType.f16, [B, M, N, groups * channels])
    w = weight(tracer, DType.f16, groups * outputs, 3, 2, channels)
    y = tracer(ops.Conv((1, 1), (1, 1), (1, 1), (1, 0), groups), x, w) + weight(tracer, DType.f32, groups * outputs)
    check(tracer, y.cast(DType.f16), [(2, 5, 19)], tmp_path, 1, "conv_halo", precision="fp16")


@pytest.mark.parametrize(
    ("channels", "taps", "conv"),
    [
        (72, (3, 2), ops.Conv((2, 1), (1, 2), (1, 2), (0, 1))),
        (3, (7, 7), ops.Conv((2, 2), (1, 1), (3, 3), (3, 3))),
        (16, (5,), ops.Conv((3,), (2,), (4,), (4,))),
        (1, (10,), ops.Conv((5,), (1,), (0,), (0,))),
        (24, (2, 3, 2), ops.Conv((2, 1, 2), (1, 1, 2), (1, 1, 0), (0, 1, 2))),
        (3, (3, 3, 3), ops.Conv((1, 2, 1), (1, 1, 1), (1, 1, 1), (1, 1, 1))),
    ],
)
def test_convolutions(channels, taps, conv, tmp_path):
    tracer = Tracer()
    x = tracer.parameter("x", DType.f16, [B, *(M, N, 5)[: len(taps)], channels])
    y = tracer(conv, x, weight(tracer, DType.f16, 32, *taps, channels)).apply("relu")
    check(tracer, y, [(3, 11, 9)], tmp_path, 1)


@pytest.mark.parametrize(("channels", "outputs"), [(48, 48), (128, 32)])
def test_a_group_multiplies_only_its_own_channels(channels, outputs, tmp_path):
    tracer = Tracer()
    x = tracer.parameter("x", DType.f16, [B, M, 3 * channels])
    y = tracer(ops.Conv((1,), (1,), (1,), (1,), 3), x, weight(tracer, DType.f16, 3 * outputs, 3, channels))
    check(tracer, y, [(2, 37)], tmp_path, 1, "gemm_wgmma")


def test_fp32_as_three_products_keeps_its_precision_and_its_infinities(tmp_path):
    def with_extremes(dtype, dims):
        x = random(dtype, dims)
        x[:4, 5] = np.inf, -np.inf, np.nan, np.finfo(dtype).min
        return x

    tracer, w = Tracer(), RNG.standard_normal((200, 72)) / 200**0.5
    w[5, :2], w[9, 2] = (0.5, 0), -np.inf
    y = tracer.parameter("x", DType.f32, [M, 200]).dot(tracer.constant(w, DType.f32))
    options = {"every": True, "precision": None, "draw": with_extremes, "tolerance": 4e-6}
    check(tracer, y, [(1, 140)], tmp_path, 6, "TF32X3 = true", **options)


@pytest.mark.parametrize(
    ("channels", "outs", "taps", "conv"),
    [
        (16, 3, (3, 3), ops.Conv((1, 1), (1, 1), (1, 1), (1, 1))),
        (24, 48, (3, 1), ops.Conv((2, 1), (1, 1), (0, 0), (1, 0), groups=3)),
        (5, 40, (7,), ops.Conv((1,), (3,), (9,), (9,))),
    ],
)
def test_narrow_convolutions(channels, outs, taps, conv, tmp_path):
    tracer = Tracer()
    x = tracer.parameter("x", DType.f16, [B, *(M, N)[: len(taps)], channels])
    y = tracer(conv, x, weight(tracer, DType.f16, outs, *taps, channels // conv.groups))
    y = y + weight(tracer, DType.f32, outs)
    check(tracer, y.cast(DType.f16), [(3, 23, 19), (1, 2, 1)], tmp_path, 1, kind="gemm_narrow")


@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (3, 2), (7, 1)])
def test_a_thread_takes_several_depthwise_windows(taps, stride, tmp_path):
    tracer, conv = Tracer(), ops.Conv((stride, stride), (1, 1), (taps // 2,) * 2, (taps // 2,) * 2, groups=16)
    y = tracer(conv, tracer.parameter("x", DType.f16, [B, M, N, 16]), weight(tracer, DType.f16, 16, taps, taps, 1))
    check(tracer, y.cast(DType.f16), [(2, 3, 8), (1, 5, 13)], tmp_path, 1, kind=r"const int tile\d")


@pytest.mark.parametrize(("d", "e"), [(64, 64), (24, 40), (80, 128), (36, 13)])
def test_attention_with_grouped_heads_and_fully_masked_rows(d, e, tmp_path):
    tracer = Tracer()
    q = tracer.parameter("q", DType.f16, [B, 2, M, d])
    k, v = (tracer.parameter(name, DType.f16, [B, 1, N, size]) for name, size in (("k", d), ("v", e)))
    hidden = (tracer.parameter("mask", DType.f32, [M, N]) < -1) | (tracer.parameter("rows", DType.f32, [M, 1]) < -0.5)
    scores = q.dot(k.transpose((0, 1, 3, 2))) * d**-0.5 + tracer.parameter("bias", DType.f32, [B, 1, 1, N])
    p = hidden.where(-np.inf, scores).softmax([-1])
    y = p.apply("isnan").where(0, p).cast(DType.f16) @ v
    check(
        tracer,
        y.transpose((0, 2, 1, 3)),
        [(1, 1, 400), (1, 37, 70), (2, 3, 0)],
        tmp_path,
        8,
        "attention_mma",
        every=True,
    )


def test_attention_with_a_bias_inside_solid_ranges(tmp_path):
    tracer = Tracer()
    q, k = tracer.parameter("q", DType.f16, [B, M, 32]), tracer.parameter("k", DType.f16, [B, N, 32])
    scores = q.dot(k.transpose((0, 2, 1))) * 0.25 + tracer.parameter("bias", DType.f16, [B, M, N]).widen()
    p = (tracer.iota(N) <= 3 * tracer.iota(M).unsqueeze(1) + 200).where(scores, -np.inf).softmax([-1])
    check(tracer, p.cast(DType.f16) @ k, [(2, 19, 301), (1, 70, 7)], tmp_path, 2, "READS = true")


def test_attention_that_makes_its_causal_mask(tmp_path):
    tracer = Tracer()
    q, k = tracer.parameter("q", DType.f16, [B, M, 64]), tracer.parameter("k", DType.f16, [B, N, 64])
    seen = (tracer.iota(N) <= tracer.iota(M).unsqueeze(1) + 40) & (tracer.parameter("mask", DType.f32, [B, 1, N]) > -1)
    p = (q.dot(k.transpose((0, 2, 1))) * 0.125 + seen.where(tracer.constant(0, DType.f32), -3e38)).softmax([-1])
    check(tracer, p.cast(DType.f16) @ k, [(1, 70, 150), (2, 1, 300)], tmp_path, 3, kind=r"(?s)struct PerPair {  }")


@pytest.mark.parametrize(
    ("d", "mask", "every"),
    [(64, "causal", True), (40, "window", False), (80, "holes", False), (256, "causal", False), (128, "cap", False)],
)
def test_attention_by_warp_specialisation(d, mask, every, tmp_path):
    """Each block takes several tiles. With holes, the queries are computed in the kernel too."""
    tracer = Tracer()
    q = tracer.parameter("q", DType.f16, [B, M, 2, d]).transpose((0, 2, 1, 3))
    k, v = (tracer.parameter(name, DType.f16, [B, 1, N, d]) for name in "kv")
    scores = (-q if mask == "holes" else q).dot(k.transpose((0, 1, 3, 2))) * d**-0.5
    behind = tracer.iota(M).unsqueeze(1) - tracer.iota(N)
    scores = {
        "causal": lambda: (behind >= 0).where(scores, -np.inf),
        "window": lambda: scores + (behind.apply("abs") <= 30).where(tracer.constant(0, DType.f32), -65504),
        "holes": lambda: (tracer.parameter("mask", DType.f32, [B, 1, 1, N]) > -1).where(scores, -1e4),
        "cap": lambda: scores.apply("tanh") * 30,
    }[mask]()
    y = scores.softmax([-1]).cast(DType.f16).dot(v).transpose((0, 2, 1, 3))
    shapes = [(1, 200, 150), (1, 1, 1)] + [(2, 260, 40)] * (mask == "window")  # the last has too many tiles to sort
    check(tracer, y if mask == "cap" else y.cast(DType.f16), shapes, tmp_path, 1, "attention_wgmma", every)


@pytest.mark.parametrize(
    ("channels", "outs", "taps", "dilation", "pad"),
    [
        (80, 64, (3, 3), 1, 1),
        (16, 3, (2, 5), 2, 3),
        (32, 96, (7,), 3, 0),
        (16, 72, (2, 3, 1), 1, 1),
        (32, 3, (9, 9), 1, 7),
    ],
)
def test_convolutions_from_a_tile_and_its_halo(channels, outs, taps, dilation, pad, tmp_path):
    tracer, rank = Tracer(), len(taps)
    x = tracer.parameter("x", DType.f16, [B, *(2, M, N)[-rank:], channels])
    conv = ops.Conv((1,) * rank, (dilation,) * rank, (pad,) * rank, (1,) * rank)
    y = tracer(conv, x, weight(tracer, DType.f16, outs, *taps, channels)) + weight(tracer, DType.f32, outs)
    y = y + x.widen().slice(-1, 0, 1) if y.dims[:-1] == x.dims[:-1] else y
    check(tracer, y.cast(DType.f16), [(2, 9, 19 if rank > 1 else 300)], tmp_path, 1, "conv_halo")


@pytest.mark.parametrize(
    ("kind", "order", "size", "dtype", "shapes"),
    [
        (Lstm, "iofg", 100, DType.f16, [(11, 5), (1, 0)]),
        (Gru, "zrn", 500, DType.f16, [(2, 3)]),  # some weights are in shared memory
        (Elman, "h", 7, DType.bf16, [(9, 6)]),
    ],
)
def test_a_recurrent_loop(kind, order, size, dtype, shapes, tmp_path):
    tracer, width = Tracer(), len(order) * size
    activations = [lambda x: x.apply("sigmoid"), *[lambda x: x.apply("tanh")] * 2]
    matrix = weight(tracer, dtype, width, size)
    weights = Weights(matrix, matrix, None, weight(tracer, DType.f32, width))
    lengths = (4 * tracer.parameter("lengths", DType.f32, [B, 1]).apply("abs")).cast(DType.i64)
    projected = tracer.parameter("x", DType.f32, [M, B, width])
    starts = [tracer.parameter(name, DType.f32, [B, size]) for name in "hc"[: 1 + (kind is Lstm)]]

    def direction(backwards):
        sweep = Sweep(kind(order, activations), weights, projected, lengths if kind is Lstm else None, backwards)

        def step(body, number, states):
            states, outputs = sweep.round(body.capture, number, states)
            return Round(states, outputs[:1])

        *last, outputs = loop(tracer, M, starts, step)
        outputs = outputs.dot(weight(tracer, DType.f32, size, size))  # so that a precision stores them in 16 bits
        return tracer.concat([outputs, *(x.unsqueeze(0) for x in last)], 0)

    y = direction(False) if kind is Gru else direction(False) + direction(True)
    check(
        tracer,
        y,
        shapes,
        tmp_path,
        1,
        f"LAYERS = {1 if kind is Gru else 2}",
        precision="fp16" if kind is Gru else "tf32",
    )
