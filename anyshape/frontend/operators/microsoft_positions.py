"""Position encodings of onnxruntime's domain, other than the plain rotary one that attention shares."""

from __future__ import annotations

import numpy as np

from anyshape.compiler.dtype import Array, DType
from anyshape.frontend.node import Node
from anyshape.frontend.operators.attention import merge_heads, rotate, split_heads
from anyshape.frontend.operators.rearranging import quotient
from anyshape.frontend.registry import MICROSOFT, operator
from anyshape.ops.tracing import Tensor


def _streams(node: Node) -> Array:
    """For each frequency, which of a token's three positions turns it: in time, in height or in width."""
    sections = node.integers("mrope_section")
    node.check(len(sections) == 3 and min(sections) >= 0, "mrope_section must be three sizes")
    node.check((layout := node.integer("mrope_layout", 0)) in (0, 1), f"there is no mrope_layout {layout}")
    if layout == 0:
        return np.repeat(np.arange(3), sections)
    turn, stream = np.divmod(np.arange(sum(sections)), 3)
    return np.where(turn < np.take(sections, stream), stream, 0)


@operator("MRotaryEmbedding", domain=MICROSOFT, limits="no packed batching")
def multimodal_rotary_embedding(node: Node, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    node.refuse("is_packed_batching")
    heads, half = node.of_rank(x, "the input", 3, 4), len(streams := _streams(node))
    if x.rank == 3:
        heads = split_heads(x, node.positive("num_heads") if node.flag("num_heads") else quotient(x.dims[2], 2 * half))
    rotated = node.integer("rotary_embedding_dim", 0) or heads.dims[3]
    node.tracer.require(2 * half, "==", rotated, "twice the sum of mrope_section")
    positions = positions.assume([3, heads.dims[0], heads.dims[2]], "the dims of the positions").moveaxis(0, 2)
    rows = positions.gather(2, node.tracer.constant(streams, DType.i64)).unsqueeze(1)
    caches = (node.of_rank(t, "a rotary cache", 2).assume([t.dims[0], half]) for t in (cos, sin))
    cos, sin = (t.gather(0, rows, node.tracer.iota(half)).widen() * node.number("scale", 1.0) for t in caches)
    y = rotate(heads, cos, sin, node.flag("interleaved"))
    return y if x.rank == 4 else merge_heads(y)


@operator("RelativePositionBias", domain=MICROSOFT)
def relative_position_bias(node: Node, table: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """T5's bias. Near distances have a bucket each, and the buckets of the others grow geometrically."""
    count, heads = node.static(node.of_rank(table, "the table", 2).dims[0], "the number of buckets"), table.dims[1]
    both_ways, farthest = node.flag("is_bidirectional"), node.positive("max_distance")
    each_way = count // 2 if both_ways else count
    node.check(0 < (near := each_way // 2) < farthest, f"{count} buckets do not suit a max_distance of {farthest}")
    distances = np.arange(near, farthest + 1, dtype=np.float32)
    growth = np.log(distances / near) / np.float32(np.log(farthest / near)) * (each_way - near)
    buckets = np.concatenate([np.arange(near), np.minimum(near + growth.astype(np.int64), each_way - 1)])
    rows, columns = (node.size(node.read_one(x, "length"), "a length") for x in (queries, keys))
    behind = node.tracer.iota(rows, 0, 2) - node.tracer.iota(columns, 1, 2)
    distance = (behind.apply("abs") if both_ways else behind.apply("max", 0)).apply("min", farthest)
    bucket = node.tracer.constant(buckets, DType.i64).gather(0, distance)
    bucket = (behind < 0).where(bucket + each_way, bucket) if both_ways else bucket
    return table.reshape([heads, count]).gather(1, bucket).unsqueeze(0)  # the table is column-major
