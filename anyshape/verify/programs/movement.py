"""Views, copies, joins and gathers."""

from __future__ import annotations

from anyshape.compiler.dtype import DType
from anyshape.verify.programs.sample import Outputs, sample
from anyshape.verify.sketch import Sketch


@sample("f32", "f16", "u8", "i64", launches=1)
def transposed_output(g: Sketch) -> Outputs:
    return g.input("batch", "rows", "columns").transpose(0, 2, 1)


@sample("f32", "bf16", launches=1)
def add_transposed(g: Sketch) -> Outputs:
    return g.Relu(g.input("m", "n") + g.input("n", "m").transpose(1, 0))


@sample("f32", "f16", launches=1)
def split_heads(g: Sketch) -> Outputs:
    x = g.input("batch", "seq", 48)
    return (x + g.weight(48)).reshape(x.size(0), x.size(1), 3, 16).transpose(0, 2, 1, 3)


@sample(launches=1)
def reshape_of_transpose(g: Sketch) -> Outputs:
    x = g.input("a", "b", "c")
    return g.Neg(x.transpose(2, 0, 1).reshape(x.size(0), x.size(1) * x.size(2)))


@sample()
def outputs_that_are_inputs(g: Sketch) -> Outputs:
    x = g.input("rows", 6)
    y = g.Exp(x)
    return [g.Identity(x), g.Flatten(x, axis=0), y, g.Identity(y), g.Slice(y, [1], [4], [1]), g.weight(3, 2)]


@sample("f32", "i16")
def slices(g: Sketch) -> Outputs:
    x = g.input("rows", "n")
    return [
        g.Slice(x, [1], [1 << 62], [1], [2]),
        g.Slice(x, [-1, -2], [-1 << 62, 0], [0, 1], [-1, -3]),
        g.Slice(x, [2], [-3], [0]),
    ]


@sample("f32", "f16", launches=1)
def append_to_cache(g: Sketch) -> Outputs:
    return g.Concat(g.input("batch", 2, "past", 16), g.input("batch", 2, "seq", 16) * 2, axis=2)


@sample("f32", "u8", launches=1)
def concat_innermost(g: Sketch) -> Outputs:
    return g.Concat(g.input("rows", "a"), g.input("rows", 3), g.input("rows", "b"), axis=1)


@sample()
def concat_many(g: Sketch) -> Outputs:
    x = g.input("rows", 3)
    return g.Concat(*(x + float(k) for k in range(35)), axis=1)


@sample("f32", "f16", launches=1)
def rotary(g: Sketch) -> Outputs:
    x = g.input("batch", 2, "seq", 32)
    low, high = g.Split(x, axis=3, num_outputs=2, results=2)
    return x * g.input("seq", 32) + g.Concat(g.Neg(high), low, axis=3) * g.input("seq", 32)


@sample(mode="constant")
@sample(mode="edge")
@sample(mode="reflect")
@sample(mode="wrap")
def pad(g: Sketch, mode: str) -> Outputs:
    return g.Pad(g.input(2, "h", "w"), [0, 1, 2, 0, 2, 1], mode=mode) + 1


@sample()
def tile_and_expand(g: Sketch) -> Outputs:
    x = g.input("rows", 1, "n")
    return [g.Tile(x, [2, 1, 3]), g.Expand(x, [1, 5, 1])]


@sample("f32", "f16", launches=1)
def planes_of_pixels(g: Sketch) -> Outputs:
    return g.Relu(g.input("batch", "h", "w", 40) + g.weight(40)).transpose(0, 3, 1, 2)


@sample(launches=1)
def space_to_depth(g: Sketch) -> Outputs:
    return g.SpaceToDepth(g.input("batch", 16, 6, 72), blocksize=2)


@sample()
def depth_to_space(g: Sketch) -> Outputs:
    return g.DepthToSpace(g.input("batch", 8, "h", "w"), blocksize=2, mode="CRD")


@sample(mode="nearest")
@sample("f32", "f16", mode="linear")
@sample(mode="cubic")
def resize(g: Sketch, mode: str) -> Outputs:
    return g.Resize(g.input(1, 2, "h", "w"), None, g.constant([1, 1, 2, 1.5], DType.f32), mode=mode)


@sample("f32", "f16", channels=12)
@sample(channels=32)
def grid_sample(g: Sketch, channels: int) -> Outputs:
    return g.GridSample(g.input("batch", channels, "h", "w"), g.input("batch", "rows", "columns", 2))


@sample("f16")
def roi_align(g: Sketch) -> Outputs:
    x, boxes = g.input(2, 16, "h", "w"), g.Abs(g.input("regions", 4)) * 4
    images = g.Mod(g.input("regions", dtype=DType.i64), g.constant(2, DType.i64))
    return g.RoiAlign(x, boxes, images, output_height=2, output_width=3, sampling_ratio=2)


@sample("f32", "f16", "to_fp16", launches=1)
def embedding(g: Sketch) -> Outputs:
    words = g.Gather(g.weight(200, 40), g.input("batch", "seq", dtype=DType.i64))
    return g.LayerNormalization(words + g.input("seq", 40), g.weight(40), g.weight(40))


@sample("f32", "i8")
def gather_innermost(g: Sketch) -> Outputs:
    return g.Gather(g.input("rows", "n"), g.input("picks", dtype=DType.i32), axis=1)


@sample()
def gather_elements(g: Sketch) -> Outputs:
    return g.GatherElements(g.input("rows", 9), g.input("rows", "picks", dtype=DType.i64) - 4, axis=1)


@sample("f16")
def relative_positions(g: Sketch) -> Outputs:
    """As DeBERTa has them: two gathers, one of them transposed, with the same indices for every head."""
    x, places = g.input("batch", 3, "seq", 16), g.input(1, "seq", "seq", dtype=DType.i64)
    x = x.reshape(-1, x.size(2), 16)
    shape = g.Concat(x.size(0), [1, 1], axis=0)
    scores = [g.GatherElements(x, g.Expand(i, shape), axis=2) for i in (places, g.Neg(places))]
    return scores[0] + scores[1].transpose(0, 2, 1)


@sample("f16")
def joined_resizes(g: Sketch) -> Outputs:
    x = g.input("batch", "h", "w", 64)
    scales = g.constant([1, 2, 2, 1], DType.f32)
    return g.Concat(*(g.Resize(x, None, scales, mode=mode) for mode in ("nearest", "linear")), axis=3)


@sample()
def gather_nd(g: Sketch) -> Outputs:
    return g.GatherND(g.input("batch", 4, 6, 5), g.input("batch", "picks", 2, dtype=DType.i64), batch_dims=1)
