"""The pipelines that serve no particular target."""

import anyshape
from anyshape.compiler.pipeline import run_passes
from anyshape.ops import Fused
from anyshape.passes import fusion_pipeline, lowering_pipeline


def test_they_fuse_narrow_and_place():
    text = "main(a: f32[n, 8], b: f32[8, 8]) { %0 = dot(a, b); %1 = pointwise[relu](%0); return %1 }"
    program = run_passes(anyshape.Program.parse(text), fusion_pipeline("fp16", False) + lowering_pipeline())
    assert [(x.op.kind, x.op.slots) for x in program.main if isinstance(x.op, Fused)] == [("dot", (None,))]
    assert program.outputs[0].dtype.name == "float16"
