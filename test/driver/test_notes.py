"""Notes: how they travel, and who makes them."""

import numpy as np
from models import normal, onnx_model, tagger

import anyshape
from anyshape import ops
from anyshape.api.model import build_of
from anyshape.compiler.rewrite import annotate
from anyshape.targets.plan.abi import site_groups


def site_notes(model):
    return [x.notes for x in site_groups(build_of(model).program.main)]


def test_a_note_follows_its_instruction_through_text_passes_and_a_saved_file(tmp_path):
    program = anyshape.parse_onnx(
        onnx_model("(float[m, 8] x) => (float[] y) { z = MatMul(x, x2)  y = Softmax(z) }", x2=normal(8, 2))
    )
    program = program.with_main(annotate(program.main, lambda ins: ['slow: "why"'] * isinstance(ins.op, ops.Dot)))
    model = anyshape.compile(anyshape.Program.parse(str(program)), "cpu", precision="fp16")
    model.save(tmp_path / "noted.anyshape")
    for each in (model, anyshape.load(tmp_path / "noted.anyshape")):
        noted = [site.nodes for site, notes in zip(each.launches, site_notes(each)) if notes == ('slow: "why"',)]
        assert noted == [("z",)]


def test_a_product_says_that_its_weights_were_widened():
    text = "(float[m, 80] x) => (float[] y) { wide = Cast<to = 1>(w)  t = Transpose(wide)  y = MatMul(x, t) }"
    ((note,),) = site_notes(anyshape.compile(onnx_model(text, w=normal(72, 80).astype(np.float16)), "cpu"))
    assert note.startswith("weights widened: the model has them as f16")
    assert not any(site_notes(anyshape.compile(tagger(), "cpu")))
