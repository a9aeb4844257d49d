"""NonMaxSuppression."""

from __future__ import annotations

import math

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.frontend.node import Node
from anyshape.frontend.operators.indexing import gather_along
from anyshape.frontend.operators.selection import true_positions
from anyshape.frontend.registry import operator
from anyshape.ops import Suppress, TopK
from anyshape.ops.tracing import Tensor


def _corners(boxes: Tensor, centred: bool) -> Tensor:
    """Each box as its low corner and then its high one."""
    a, b = boxes.slice(2, 0, 2), boxes.slice(2, 2, 2)
    return boxes.tracer.concat([a - b / 2, a + b / 2] if centred else [a.apply("min", b), a.apply("max", b)], 2)


@operator("NonMaxSuppression")
def non_max_suppression(
    node: Node, boxes: Tensor, scores: Tensor, limit: Tensor | None, overlap: Tensor | None, least: Tensor | None
) -> Tensor:
    """Few boxes pass the score threshold, so their number is read back, and only they are sorted."""
    tracer, scores = node.tracer, node.of_rank(scores, "the scores", 3).cast(DType.f32)
    images, classes, count = scores.dims
    boxes = _corners(boxes.cast(DType.f32).assume([images, count, 4], "the boxes"), node.flag("center_point_box"))
    eligible = tracer.full(scores.dims, True, DType.bool)
    if least is not None:
        eligible = scores > least.cast(DType.f32).reshape([])
        most = eligible.cast(DType.i64).reduce("add", [2]).reduce("max", [0, 1])
        count = sym.minimum(count, tracer.read_size(most.apply("max", 0), "candidates"))
    order = tracer(TopK(count), eligible.where(scores, -math.inf))
    kept = tracer(
        Suppress(0 if limit is None else node.read_one(limit, "limit")),
        boxes.gather(0, tracer.iota(images, 0, 3), order),
        gather_along(eligible, 2, order),
        tracer.tensor(overlap or 0, DType.f32).cast(DType.f32).reshape([]),
    )
    places = true_positions(kept.reshape([kept.elements])).unsqueeze(1)
    rows, classes = places / sym.maximum(count, 1), sym.maximum(classes, 1)
    return tracer.concat(
        [rows / classes, rows.apply("rem", classes), order.reshape([kept.elements]).gather(0, places)], 1
    )
