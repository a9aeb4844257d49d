import logging

import numpy as np
import pytest

import anyshape
from anyshape import ops
from anyshape.api import quantization
from anyshape.api.model import build_of
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Symbol
from anyshape.driver import main
from anyshape.ops.tracing import Tracer

RNG = np.random.default_rng(0)


def network():
    """Inputs that are signed and padded, never negative, and signed with a zero point; and channels of unlike scale."""
    tracer = Tracer()
    x = tracer.parameter("x", DType.f32, [Symbol("n"), Symbol("side"), Symbol("side"), 4])
    for outs, pad, activation in [(8, 1, "relu"), (6, 1, "neg"), (8, 0, "neg")]:
        weights = tracer.constant(RNG.standard_normal((outs, 3, 3, x.dims[-1])), DType.f32)
        x = tracer(ops.Conv((1, 1), (1, 1), (pad, pad), (pad, pad)), x, weights).apply(activation)
    y = x @ tracer.constant(RNG.standard_normal((8, 5)) * [1e-3, 1e-1, 1, 10, 1e3], DType.f32)
    return tracer.program([("y", y)])


def images(n, side):
    return [RNG.standard_normal((n, side, side, 4), np.float32)]


def test_every_channel_stays_close_to_the_float_model(target):
    program = network()
    quantized = anyshape.quantize(program, [images(4, 16) for _ in range(4)])
    products = [ins for ins in quantized.main if isinstance(ins.op, ops.Dot | ops.Conv)]
    assert [ins.inputs[0].dtype for ins in products] == [DType.i8, DType.u8, DType.u8, DType.u8]
    assert {ins.inputs[1].dtype for ins in products} == {DType.i8}
    model, exact = anyshape.compile(quantized, target), anyshape.compile(program, "ref")
    for inputs in (images(1, 9), images(3, 6)):
        got, want = (m.run(inputs)[0].reshape(-1, 5) for m in (model, exact))
        errors = np.linalg.norm(got - want, axis=0) / np.linalg.norm(want, axis=0)
        assert ((errors > 1e-4) & (errors < 0.06)).all()


@pytest.mark.parametrize(
    ("calibration", "complaint"),
    [
        ([], "at least one"),
        ([images(0, 5)], "at least one"),
        ({"x": images(1, 5)[0]}, "in a list"),
        ([{"wrong": 0}], "unknown input"),
        ([[np.full((1, 5, 5, 4), np.nan, np.float32)]], "NaN"),
    ],
)
def test_bad_calibration_is_refused(calibration, complaint):
    with pytest.raises(anyshape.Error, match=complaint):
        anyshape.quantize(network(), calibration)


def test_a_model_with_no_weights_is_refused():
    with pytest.raises(anyshape.Error, match="nothing to quantise"):
        anyshape.quantize(anyshape.Program.parse("main(x: f32[n]) { %0 = pointwise[neg](x); return %0 }"), [])


def test_verify_reports_the_loss_and_judges_it(capsys, tmp_path):
    np.savez(
        file := tmp_path / "inputs.npz", input_ids=RNG.integers(0, 100, (4, 40)), attention_mask=np.ones((4, 40), int)
    )
    command = ["verify", "demo", "--cpu", "--int8", "--shapes", "2"]
    assert main(command) == 0
    captured = capsys.readouterr()
    assert "int8 loss against the float model" in captured.out and "generated inputs" in captured.err
    assert main([*command, "--calibrate", str(file), "--rms-tol", "1e-4"]) == 1
    assert main(["run", "demo", "--calibrate", str(file)]) == 2


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def with_outliers(size):
    """A layer whose input has one large channel, which its weights all but ignore."""
    tracer, gains = Tracer(), np.float32([size, *[1] * 63])
    x = tracer.parameter("x", DType.f32, [Symbol("n"), 64])
    tracer.build.nodes = ("layer",)
    y = x @ tracer.constant(RNG.standard_normal((64, 16)) / gains[:, None], DType.f32)
    return tracer.program([("y", y)]), lambda: [RNG.standard_normal((200, 64), np.float32) * gains]


def test_an_outlying_channel_does_not_drown_the_others():
    program, rows = with_outliers(60)  # under one scale, the others would lose over half
    quantized, inputs = anyshape.quantize(program, [rows(), rows()]), rows()
    assert [x.inputs[0].dtype for x in quantized.main if isinstance(x.op, ops.Dot)] == [DType.u8]
    assert error(*(anyshape.compile(x, "cpu").run(inputs)[0] for x in (quantized, program))) < 0.04


def test_a_layer_that_would_lose_much_stays_in_floats_and_is_reported(caplog):
    program, rows = with_outliers(1e5)
    with caplog.at_level(logging.INFO, "anyshape"):
        quantized = anyshape.quantize(program, [rows()])
    (product,) = (x for x in quantized.main if isinstance(x.op, ops.Dot))
    assert product.dtype == DType.f32 and product.notes[0].startswith("computed in floats: int8 would lose")
    assert "%  layer (left in floats)" in caplog.text and "0 of 1 layers are quantised" in caplog.text


def test_a_residual_network_stores_only_bytes():
    tracer = Tracer()
    x = tracer.parameter("x", DType.f32, [Symbol("n"), 6, 6, 4])

    def conv(x):
        weights = tracer.constant(RNG.standard_normal((8, 3, 3, x.dims[-1])) / 8, DType.f32)
        return tracer(ops.Conv((1, 1), (1, 1), (1, 1), (1, 1)), x, weights)

    x = conv(x).apply("relu")
    x = (x + conv(conv(x).apply("relu"))).apply("relu")
    program = tracer.program([("y", conv(x))])
    model, inputs = anyshape.compile(anyshape.quantize(program, [images(8, 6)]), "cpu"), images(2, 6)
    stored = [y.dtype.size for x in build_of(model).program.main if isinstance(x.op, ops.Fused) for y in x.shapes]
    assert stored == [1, 1, 1, 1, 4]
    assert error(model.run(inputs)[0], anyshape.compile(program, "ref").run(inputs)[0]) < 0.05


def language_model(dtype):
    """A table that is tied to the output layer, and a layer between."""
    tracer, table = Tracer(), RNG.standard_normal((1024, 72)).astype(dtype.numpy)
    x = tracer.constant(table).gather(0, tracer.parameter("ids", DType.i64, [1, Symbol("n")]))
    x = x @ tracer.constant(RNG.standard_normal((72, 72)) / 8, dtype)
    return tracer.program([("y", x @ tracer.constant(table).transpose([1, 0]))])


@pytest.mark.parametrize(
    ("to", "dtype", "storages", "limit"),
    [("int4", DType.f32, ["uint8", "uint4"], 0.08), ("fp8", DType.f16, ["float8e4m3fn"] * 2, 0.05)],
)
def test_weights_alone_are_quantised_with_no_calibration(to, dtype, storages, limit, tmp_path):
    program, inputs = language_model(dtype), [np.arange(0, 1024, 8)[None]]
    quantized = anyshape.quantize(program, to=to)
    assert [x.op.storage for x in quantized.main if isinstance(x.op, ops.Dequantize)] == storages
    anyshape.compile(quantized, "cpu").save(tmp_path / "m")
    got, want = (
        m.run(inputs)[0].astype("f") for m in (anyshape.load(tmp_path / "m"), anyshape.compile(program, "ref"))
    )
    assert 0.01 < error(got, want) < limit


@pytest.mark.needs("g++")
def test_calibrated_fp8_codes_inputs_too_and_survives_saving(tmp_path):
    program, inputs = network(), images(2, 7)
    model = anyshape.compile(anyshape.quantize(program, [images(4, 16)], "fp8"), "emu:gfx1201")
    products = [x for x in build_of(model).program.main.walk() if isinstance(x.op, ops.Dot | ops.Conv)]
    assert {x.inputs[0].dtype for x in products} == {DType.e4m3}
    model.save(tmp_path / "m")
    got, want = (
        m.run(inputs)[0].reshape(-1, 5) for m in (anyshape.load(tmp_path / "m"), anyshape.compile(program, "ref"))
    )
    errors = np.linalg.norm(got - want, axis=0) / np.linalg.norm(want, axis=0)
    assert ((errors > 0.01) & (errors < 0.12)).all()


def test_fp8_estimates_its_loss_and_bears_an_outlying_channel():
    program, rows = with_outliers(1000)
    (quantized, (loss,)), inputs = quantization.quantized(program, [rows()], "fp8"), rows()
    measured = error(*(anyshape.compile(x, "ref").run(inputs)[0] for x in (quantized, program)))
    assert loss.is_quantized and loss.error == pytest.approx(measured, rel=0.15) and measured < 0.05


def test_a_tied_table_is_stored_once_in_calibrated_fp8():
    quantized = anyshape.quantize(language_model(DType.f16), [[np.arange(0, 1024, 8)[None]]], "fp8")
    assert sum(isinstance(x.op, ops.Dequantize) for x in quantized.main) == 2
    assert sum(x.dtype.is_fp8 for x in quantized.main) == 1


def test_an_unknown_format_is_refused():
    with pytest.raises(anyshape.Error, match="'int8', 'fp8', 'int4', not 'int3'"):
        anyshape.quantize(network(), to="int3")
    with pytest.raises(anyshape.Error, match="as to='int4'"):
        anyshape.quantize(network(), "int4")


def test_the_commands_take_each_format(capsys):
    assert main(["verify", "demo", "--cpu", "--int4", "--shapes", "2"]) == 0
    captured = capsys.readouterr()
    assert "int4 loss against the float model" in captured.out and "layers are quantised" in captured.err
    assert main(["read", "demo", "--fp8"]) == 0 and "float8e4m3fn" in capsys.readouterr().out
    assert main(["read", "demo", "--fp8", "--int4"]) == 2
