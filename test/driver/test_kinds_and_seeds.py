"""The command line on models that are compiled for each kind of input, and on those with random ops."""

import numpy as np
import onnx
from api.test_draws import NOISE
from api.test_kinds import JOIN, SUM, join, summed
from frontend.onnx_cases import parse

from anyshape import compile, load


def test_a_saved_model_runs_on_another_kind_of_input(anyshape):
    onnx.save(parse(JOIN), "join.onnx")
    np.savez("uneven.npz", **join(3, 1))
    anyshape("compile join.onnx --ref -o join.anyshape")
    anyshape("compile join.anyshape --ref --fp16 -o half.anyshape")
    for name in ("join.onnx --ref", "join.anyshape", "half.anyshape"):
        result = anyshape(f"run {name} -i uneven.npz --json").json
        assert (result["target"], result["outputs"][0]["shape"]) == ("ref", [1, 4, 2])


def test_a_model_that_waits_for_its_inputs_can_be_saved(anyshape):
    onnx.save(parse(SUM), "sum.onnx")
    assert "save it with -o" in anyshape("compile sum.onnx --ref", status=2).err
    anyshape("compile sum.onnx --ref -o sum.anyshape")
    model = load("sum.anyshape")
    for axis in (0, 1):
        np.savez(f"axis{axis}.npz", **(inputs := summed((2, 3), [axis])))
        model.run(inputs)
    model.save("sum.anyshape")
    shapes = [anyshape(f"run sum.anyshape -i axis{axis}.npz --json").json["outputs"][0]["shape"] for axis in (0, 1)]
    assert shapes == [[1, 3], [1, 2]]
    assert "--input" in anyshape("run sum.anyshape", status=2).err


def test_a_size_picks_the_kind(anyshape):
    onnx.save(parse("(float[b,2] x) => (y) {y = Squeeze(x)}"), "squeeze.onnx")
    shapes = [anyshape(f"run squeeze.onnx --ref --dim b={b} --json").json["outputs"][0]["shape"] for b in (1, 3)]
    assert shapes == [[2], [3, 2]]


def test_the_seed_is_that_of_compile(anyshape):
    def drawn(arguments):
        return anyshape(f"run {arguments} --dim n=8 --json").json["outputs"][0]["first"]

    onnx.save(parse(NOISE), "noise.onnx")
    anyshape("compile noise.onnx --ref --seed 3 -o noise.anyshape")
    expected = compile("noise.onnx", "ref", seed=3).run([np.ones(8, np.float32)])[0].tolist()
    assert drawn("noise.onnx --ref --seed 3") == drawn("noise.anyshape") == expected
    assert drawn("noise.onnx --ref") != drawn("noise.onnx --ref")
    anyshape("verify noise.onnx --cpu --shapes 2 --per-instruction")
