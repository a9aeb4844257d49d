"""Notes: how they travel, and who makes them."""

import numpy as np
import pytest
from models import normal, onnx_model, tagger
from targets.gpu.drafts import unbuilt_kernels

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


@pytest.mark.parametrize(
    ("card", "dtype", "k", "note"),
    [
        ("sm_90", "float16", "64", None),
        ("sm_90", "float16", "k", "a slower family: gemm_wgmma needs a static K"),
        ("sm_90", "float", "64", "no matrix cores: gemm_matrix has none for f32 on sm_90; a precision of tf32"),
        ("gfx942", "float16", "k", None),
        ("gfx1030", "float16", "64", "no matrix cores: gemm_matrix has none for f16 on gfx1030"),
    ],
)
def test_a_family_says_why_a_better_one_for_the_card_declined(card, dtype, k, note):
    graph = onnx_model(f"({dtype}[m, {k}] a, {dtype}[256, {k}] b) => ({dtype}[] y) {{ y = Gemm<transB = 1>(a, b) }}")
    general = [
        x for x in unbuilt_kernels(card, graph) if x.variant.startswith(("gemm_wgmma", "gemm_matrix", "gemm_fma"))
    ]
    assert general and all([y.startswith(note or "") for y in x.notes] == [True] * bool(note) for x in general)
