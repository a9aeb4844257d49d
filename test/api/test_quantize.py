import numpy as np
import pytest

import anyshape
from anyshape import ops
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
