"""Judging a random node by onnxruntime, with onnx.reference to break ties."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from anyshape.api.compilation import compile
from anyshape.compiler.dtype import Array, DType
from anyshape.errors import Error
from anyshape.verify.comparison import Tolerance, compare
from anyshape.verify.fuzz.nodes.draw import Draw
from anyshape.verify.fuzz.nodes.excuses import Dispute, excuse
from anyshape.verify.fuzz.nodes.peers import Answer, Onnxruntime, reference_answer
from anyshape.verify.fuzz.nodes.samples import Sample
from anyshape.verify.fuzz.verdicts import FAILED, PASSED, Verdict

_BY_REFERENCE = "passed by onnx.reference, as onnxruntime does not run it"
_TIE_BROKEN = "passed by onnx.reference, against onnxruntime"
_NO_PEER = "run by neither peer"
_REFUSED = "refused, as by onnxruntime"
_NO_KERNEL = re.compile("NOT_IMPLEMENTED|does not support double|InputError: (RuntimeError|Numpy_type)|bfloat16")


def judge_sample(sample: Sample, target: str, peer: Onnxruntime) -> Verdict:
    """The verdict on the first run that fails, or else on the first that is not a plain pass."""
    answers = peer.answers(sample.model, sample.feeds)
    if stands_in := all(isinstance(x, str) and _NO_KERNEL.search(x) for x in answers):
        answers = peer.answers(*sample.in_fp32())
    runs = zip(sample.draws, sample.feeds, _our_answers(sample, target), answers)
    verdicts = [_judged(sample, *run, stands_in) for run in runs]
    worst = min(verdicts, key=lambda verdict: (verdict.outcome != FAILED, verdict.outcome == PASSED))
    return Verdict(worst.outcome, worst.detail and f"{sample}\n{worst.detail}", sum(x.shapes for x in verdicts))


def _our_answers(sample: Sample, target: str) -> list[Answer]:
    """Only anyshape's own errors are answers. Any other exception is a failure, whatever the peers say."""
    model = None

    def answer(feed: dict[str, Array]) -> Answer:
        nonlocal model
        try:
            model = model or compile(sample.model, target, threads=1)
            return model.run(feed)
        except Error as error:
            return str(error)

    return list(map(answer, sample.feeds))


def _judged(
    sample: Sample, draw: Draw, feed: dict[str, Array], ours: Answer, theirs: Answer, stands_in: bool
) -> Verdict:
    used = {DType.of(x.value.dtype) for x in draw.inputs if x}
    tolerance = Tolerance(arithmetic=next((x for x in (DType.bf16, DType.f16) if x in used), DType.f32))
    if stands_in and not isinstance(theirs, str) and not isinstance(ours, str):
        theirs = [y.astype(like.dtype) if y.dtype == np.float32 else y for y, like in zip(theirs, ours)]
    if not (fault := _fault(ours, theirs, tolerance)):
        return Verdict(PASSED, shapes=1)
    reference = reference_answer(sample.model, feed)
    if not isinstance(reference, str) and not isinstance(ours, str):  # it lets NumPy widen its results
        reference = [y.astype(like.dtype) if y.dtype.kind == like.dtype.kind else y for y, like in zip(reference, ours)]
    if not (second := _fault(ours, reference, tolerance)):
        return Verdict(_BY_REFERENCE if isinstance(theirs, str) else _TIE_BROKEN, f"against onnxruntime: {fault}", 1)
    detail = f"against onnxruntime: {fault}\nagainst onnx.reference: {second}"
    if isinstance(ours, str) and (isinstance(theirs, str) or stands_in):
        return Verdict(_REFUSED, detail)
    if isinstance(expected := reference if isinstance(theirs, str) else theirs, str):
        return Verdict(_NO_PEER, detail)
    cause = excuse(Dispute(draw, ours, expected, expected is theirs, tolerance))
    return Verdict(f"excused: {cause}" if cause else FAILED, detail)


def _fault(ours: Answer, theirs: Answer, tolerance: Tolerance) -> str:
    if isinstance(theirs, str) or isinstance(ours, str):
        return f"anyshape refuses: {ours}" if isinstance(ours, str) else f"it fails: {theirs}"
    return _difference(ours, theirs, tolerance)


def _difference(ours: Sequence[Array], theirs: Sequence[Array], tolerance: Tolerance) -> str:
    if len(ours) != len(theirs) or any(y.dtype == np.dtype(object) for y in theirs):
        return f"it gives {len(theirs)} outputs, not {len(ours)}"
    differences = (compare(f"y{at}", *pair, tolerance) for at, pair in enumerate(zip(ours, theirs)))
    return next((str(x) for x in differences if x.fault), "")
