"""Weights of 2 to 8 bits stay compressed, and give onnxruntime's results."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from frontend.onnx_cases import Case, assert_same, feeds, parse, peer, sizes

import anyshape
from anyshape import ops
from anyshape.api.model import build_of
from anyshape.ops.storage import STORAGE
from anyshape.targets.gpu.passes import decode_weights

ROWS = sizes("m", 1, 5, 29)


def n_bits(bits, block, k, n, zeros="", more=""):
    blocks = -(-k // block)
    packed = {"": "", "packed": f", uint8[{n},{-(-blocks * bits // 8)}] wz", "float": f", float[{n},{blocks}] wz"}
    return f"""(float[m,{k}] x, uint8[{n},{blocks},{block * bits // 8}] w, float[{n},{blocks}] ws {packed[zeros]})
        => (y) {{y = com.microsoft.MatMulNBits<K = {k}, N = {n}, bits = {bits}, block_size = {block} {more}>
              (x, w, ws {", wz" * bool(zeros)})}}"""


def bitsandbytes(kind, k, n):
    return f"""(float[m,{k}] x, uint8[{(n * k + 1) // 2}] w, float[{-(-n * k // 16)}] ws) => (y)
        {{y = com.microsoft.MatMulBnb4<K = {k}, N = {n}, block_size = 16, quant_type = {kind}>(x, w, ws)}}"""


PRODUCTS = {
    "4 bits": n_bits(4, 32, 96, 70),
    "4 bits, zero points and a short block": n_bits(4, 16, 40, 7, "packed"),
    "2 bits": n_bits(2, 32, 70, 20, "packed"),
    "8 bits": n_bits(8, 16, 48, 33, "packed"),
    "zero points in floats": n_bits(4, 16, 32, 5, "float"),
    "nf4": bitsandbytes(1, 32, 9),
    "fp4": bitsandbytes(0, 48, 3),
    "bytes by channel": """(float[m,37] x, int8[37,21] w, float[21] ws) => (y)
        {d = DequantizeLinear(w, ws) y = MatMul(x, d)}""",
    "bytes with one scale": """(float[m,37] x, uint8[37,21] w, float ws, uint8 wz) => (y)
        {d = DequantizeLinear(w, ws, wz) y = MatMul(x, d)}""",
    "a part of the columns": """(float[m,37] x, int8[37,20] w, float[20] ws) => (y)
        {d = DequantizeLinear(w, ws) low, high = Split<axis = 1, num_outputs = 2>(d) y = MatMul(x, high)}""",
    "blocks along K": """(float[m,40] x, int8[40,6] w, float[3,6] ws) => (y)
        {d = DequantizeLinear<axis = 0, block_size = 16>(w, ws) y = MatMul(x, d)}""",
    "odd blocks along N": """(float[m,9] x, int8[9,20] w, float[9,4] ws) => (y)
        {d = DequantizeLinear<axis = 1, block_size = 5>(w, ws) y = MatMul(x, d)}""",
}


def relative_error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def mnemonics(model):
    return {ins.op.mnemonic for ins in build_of(model).program.main.walk()}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_reads_its_weights_compressed(name, target):
    source = parse(PRODUCTS[name])
    model, session = anyshape.compile(source, target), peer(source)
    assert "dequantize" in mnemonics(model)
    for inputs in (feeds(source, given) for given in ROWS):
        assert relative_error(model.run(inputs)[0], session.run(None, inputs)[0]) < 1e-6


@pytest.mark.parametrize(
    "case", [(4, 32, 96, 70), (4, 16, 40, 7, "packed"), (2, 32, 70, 20), (8, 64, 128, 9, "packed")]
)
def test_rounded_rows_lose_no_more_than_onnxruntimes(case):
    exact, source = peer(parse(n_bits(*case))), parse(n_bits(*case, more=", accuracy_level = 4"))
    model = anyshape.compile(source, "cpu")
    for inputs in (feeds(source, given) for given in ROWS):
        (x,), block = inputs.values(), case[1]
        blocks = np.pad(x, [(0, 0), (0, -x.shape[1] % block)]).reshape(len(x), -1, block)
        step = abs(blocks).max(-1, keepdims=True) / 127
        rounded = (np.rint(blocks / step) * step).reshape(len(x), -1)[:, : x.shape[1]]
        (got,), wanted = model.run(inputs), [exact.run(None, {"x": rows})[0] for rows in (rounded, x)]
        assert min(relative_error(got, want) for want in wanted) < 1e-6  # some CPUs have no use for the rounding
    x[3, 5], x[4, 0], x[6] = np.nan, np.inf, 0
    (got,) = model.run([x])
    assert np.isnan(got[3]).all() and not np.isfinite(got[4]).any() and not got[6].any() and np.isfinite(got[5]).all()


@pytest.mark.parametrize("k, n", [(32, 5), (7, 2)])
def test_bitsandbytes_weights_multiply_untransposed(k, n):
    """onnxruntime is wrong there, so it only decodes the weights."""
    forward = bitsandbytes(1, k, n)
    (transposed,) = peer(parse(forward)).run(None, {"x": np.eye(k, dtype=np.float32)})
    source = parse(forward.replace(f"[m,{k}]", f"[m,{n}]").replace("<K", "<transB = 0, K"))
    inputs = feeds(source, {"m": 3})
    assert relative_error(anyshape.compile(source, "cpu").run(inputs)[0], inputs["x"] @ transposed.T) < 1e-6


def with_codes(graph, dtype, **arrays):
    model = parse(graph, 24)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x.astype(dtype), name) for name, x in arrays.items())
    return model


NARROW = {name: getattr(ml_dtypes, name.replace("8e", "8_e").replace("4e2m1", "4_e2m1fn"), None) for name in STORAGE}
NARROW = {name: dtype for name, dtype in NARROW.items() if dtype}


def test_each_code_of_a_narrow_type_has_its_value(target):
    """Every type is a table of one model, and all of each is looked up."""
    nodes = " ".join(f"d{name} = DequantizeLinear(t{name}, two) y{name} = Gather(d{name}, i)" for name in NARROW)
    model = parse(f"(int64[n] i) => ({', '.join(f'y{name}' for name in NARROW)}) <float two = {{2}}> {{{nodes}}}", 25)
    tables = [(np.arange(256, dtype=np.uint8) & (1 << STORAGE[x].bits) - 1).view(NARROW[x]) for x in NARROW]
    for name, table in zip(NARROW, tables):
        model.graph.initializer.append(onnx.numpy_helper.from_array(table.reshape(4, 64), f"t{name}"))
    stored = [x.op.storage for x in anyshape.parse_onnx(model).main.instructions if isinstance(x.op, ops.Dequantize)]
    assert stored == list(NARROW)
    for got, table in zip(anyshape.compile(model, target).run([np.arange(4)]), tables, strict=True):
        np.testing.assert_array_equal(got.ravel(), 2 * table.astype(np.float32))


LOOKUP = "com.microsoft.GatherBlockQuantized<block_size = 16 %s>"
LOOKUPS = f"""(int32[m] i, uint8[5,20] w, float[5,3] ws, uint8[5,2] wz, uint8[5,2,16] wb, float[5,2,1] wbs,
               float[5,2] wts) => (four, eight, two, tied)
    {{four = {LOOKUP % ""}(w, i, ws, wz)
      eight = {LOOKUP % ", bits = 8, quantize_axis = -1"}(wb, i, wbs)
      two = {LOOKUP % ", bits = 2"}(w, i, wfive)
      signed = {LOOKUP % ", gather_axis = 1, quantize_axis = 0"}(nibbles, i, wts)
      tied = Identity(signed)}}"""


def test_a_lookup_reads_its_table_compressed(target):
    graph = LOOKUPS.replace("float[5,2] wts", "float[2,5] wts, float[5,5] wfive")
    source = with_codes(graph, ml_dtypes.int4, nibbles=np.arange(100).reshape(20, 5) % 16 - 8)
    inputs = {"i": np.int32([4, 0, -2, 7, -6])}  # the op gives zeros for the last two
    model = anyshape.compile(source, target)
    assert_same(model.run(inputs), peer(source).run(None, inputs), 1e-6)
    assert "dequantize" in mnemonics(model)


TIED = """(int64[m] i, uint8[2048,8,16] w, float[2048,8] ws) => (y) <int64[2] dims = {2048, 128}> {
    table = Reshape(w, dims)
    x = com.microsoft.GatherBlockQuantized<block_size = 32>(table, i, ws)
    y = com.microsoft.MatMulNBits<K = 256, N = 2048, block_size = 32>(x, w, ws)}"""


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_tied_table_is_saved_once_and_compressed(target, precision, tmp_path):
    source, inputs = parse(TIED), {"i": np.int64([3, 2047])}
    anyshape.compile(source, target, precision=precision).save(tmp_path / "m")
    model = anyshape.load(tmp_path / "m")
    assert relative_error(model.run(inputs)[0], peer(source).run(None, inputs)[0]) < (1e-3 if precision else 1e-6)
    stored = {x.ctypes.data: x.nbytes for x, _ in build_of(model).source.tensors}
    stored |= {
        x.op.value.ctypes.data: x.op.value.nbytes for x in build_of(model).program.main if x.op.mnemonic == "constant"
    }
    assert sum(stored.values()) < 1.01 * 2048 * 8 * (16 + 4)


def test_products_of_one_input_are_joined_and_gated(target):
    product = "com.microsoft.MatMulNBits<K = 32, N = 24, block_size = 16>"
    ports = ", ".join(f"uint8[24,2,8] w{x}, float[24,2] ws{x}" for x in "abcd")
    nodes = " ".join(f"{x} = {product}(x, w{x}, ws{x})" for x in "abcd")
    graph = f"(float[1,m,32] x, {ports}) => (y, c, d) {{{nodes} s = Sigmoid(a) g = Mul(a, s) y = Mul(g, b)}}"
    source = parse(graph)
    model, inputs = anyshape.compile(source, target), feeds(source, {"m": 3})
    for got, want in zip(model.run(inputs), peer(source).run(None, inputs)):
        assert relative_error(got, want) < 1e-5
    assert target == "ref" or sum("dot" in x.name for x in model.launches) <= 2


@pytest.mark.parametrize(("rows", "decodes"), [((1, 8), False), ((1, 999), True), (40, True)])
def test_a_gpu_decodes_a_whole_matrix_only_for_many_rows(rows, decodes, require):
    require("g++")
    model = anyshape.compile(source := parse(PRODUCTS["4 bits"]), "emu:gfx942", dims={"m": rows})
    assert ("dequantize" in [x.name for x in model.launches]) == decodes
    inputs = feeds(source, {"m": 40 if decodes else 7})
    assert relative_error(model.run(inputs)[0], peer(source).run(None, inputs)[0]) < 1e-6


def test_a_matrix_that_is_too_large_for_the_arena_is_decoded_by_the_products_loads(monkeypatch, require):
    require("g++")
    monkeypatch.setattr(decode_weights, "_LARGEST", 70 * 96 - 1)
    model = anyshape.compile(source := parse(PRODUCTS["4 bits"]), "emu:gfx942", dims={"m": 40})
    assert [x.name for x in model.launches] == ["dequantize_dot"]
    inputs = feeds(source, {"m": 40})
    assert relative_error(model.run(inputs)[0], peer(source).run(None, inputs)[0]) < 1e-6


def test_weights_stay_compressed_inside_a_loop(target):
    graph = """(float[m,16] x, int8[16,16] w) => (y) <float s = {0.005}, int64 three = {3}> {
        d = DequantizeLinear(w, s)
        y = Loop(three, , x) <body = b (int64 i, bool go, float[m,16] old) => (bool on, float[m,16] new) {
            on = Identity(go) new = MatMul(old, d)}>}"""
    assert "dequantize" in mnemonics(Case(graph, ROWS[:2]).check(target))


def test_a_float_convolution_widens_its_weights_and_says_so(target):
    graph = """(float[m,4,5,5] x, int8[6,4,3,3] w) => (y, d) <float s = {0.01}>
        {d = DequantizeLinear(w, s) y = Conv(x, d)}"""
    model = Case(graph, ROWS[:1]).check(target)
    notes = [note for ins in build_of(model).program.main.instructions for note in ins.notes]
    assert target == "ref" or "weights widened: a float convolution cannot read them compressed" in notes


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("float[70,3] ws", "float[3,70] ws", "the rows of the scales: 3 must equal 70"),
        ("float[70,3] ws", "float[70] ws", "the size of the scales: 70 must equal 210"),
        ("uint8[70,3,16] w", "uint8[70,3,8] w", "the size of the weights"),
        ("uint8[70,3,16] w", "int8[70,3,16] w", "must be bytes"),
        ("bits = 4", "bits = 3", "2, 4 or 8 bits, not 3"),
        ("bits = 4", "weight_prepacked = 1", "prepacked"),
    ],
)
def test_an_unknown_packing_is_refused(old, new, complaint):
    with pytest.raises(anyshape.Error, match=f"(?s)MatMulNBits.*{complaint}"):
        anyshape.parse_onnx(parse(PRODUCTS["4 bits"].replace(old, new)))
