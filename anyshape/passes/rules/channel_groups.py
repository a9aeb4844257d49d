"""Rules that do a group norm's work channel by channel.

Exporters reshape `[n, channels, h, w]` to `[n, groups, -1]`, which no strides describe if the tensor is channels-last.
If it is channels-first, a walk along a group would divide each index by the count of pixels to find its channel.
"""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Instruction
from anyshape.compiler.rewrite import Rewriter, rule
from anyshape.ops import Broadcast, Elementwise, Pointwise, Reduce, Reshape, Transpose
from anyshape.ops.tracing import Tensor, Tracer


def _image(x: Instruction) -> Instruction | None:
    """The tensor of which `x` is the groups, if it is, and if that is channels-last or has pixels of unknown count."""
    match x:
        case Instruction(Reshape((batch, int(groups), _)), [image]) if image.shape.rank > 2:
            whole, channels = image.dims[0] == batch, image.dims[1]
            if isinstance(turn := image.op, Transpose):
                suits = all(place <= turn.order[1] or dim == 1 for place, dim in zip(turn.order, image.dims))
            else:
                suits = not isinstance(sym.product(image.dims[2:]), int)
            if whole and suits and isinstance(channels, int) and 0 < groups < channels:
                return image if channels % groups == 0 else None
    return None


def _deviations(image: Instruction, pixels: tuple[int, ...], build: Rewriter) -> Instruction | None:
    """Each channel's sum of `(x - m)²`, if that is the image and `m` has one value a channel.

    It is taken about the channel's own mean `c`, as `sum((x - c)²) + n * (c - m)²`, in which nothing cancels. So one
    kernel gives both sums of a norm, and need not wait for the group's mean.
    """
    is_transposed = isinstance(image.op, Transpose)
    match image.inputs[0] if is_transposed else image:
        case Instruction(Pointwise("mul"), [Instruction(Pointwise("sub"), [source, repeated]) as a, b]) if a is b:
            if not (image.dtype.is_float and isinstance(repeated.op, Broadcast)):
                return None
        case _:
            return None
    operands = (build(image.op, y) if is_transposed else y for y in (source, repeated.inputs[0]))
    x, m = (Tensor(Tracer.on(build), y) for y in operands)
    if any(m.dims[axis] != 1 for axis in pixels):
        return None
    count = sym.product(x.dims[2:])
    centre = x.reduce("add", pixels) / sym.maximum(count, 1)
    near, far = x - centre, centre - m
    return ((near * near).reduce("add", pixels) + far * far * count).ins


@rule(Reduce)
def reduce_channels_first(ins: Instruction, build: Rewriter) -> Instruction | None:
    """Combine each channel's pixels, and then each group's channels."""
    match ins:
        case Instruction(Reduce(combiner, (2,)), [x]) if (image := _image(x)) and not x.dtype.is_half:
            pixels = tuple(range(2, image.shape.rank))
            totals = _deviations(image, pixels, build) if combiner == "add" else None
            totals = totals or build(Reduce(combiner, pixels), image)
            return build(ins.op, build(Reshape((*x.dims[:2], image.dims[1] // x.dims[1])), totals))
    return None


@rule(Elementwise)
def compute_by_channel(ins: Instruction, build: Rewriter) -> Instruction | None:
    """Where the other operands have one value a group, repeat it for each channel."""
    if not (image := next(filter(None, map(_image, ins.inputs)), None)):
        return None

    def ungrouped(x: Instruction) -> Instruction:
        if _image(x):
            return build(Reshape(image.dims), x)
        batch, groups, channels = x.inputs[0].dims[0], x.dims[1], image.dims[1]
        repeated = build(Broadcast((batch, groups, channels // groups)), x.inputs[0])
        return build(Broadcast(image.dims), build(Reshape((batch, channels) + (1,) * (image.shape.rank - 2)), repeated))

    if all(_image(x) or (isinstance(x.op, Broadcast) and x.inputs[0].dims[2] == 1) for x in ins.inputs):
        return build(Reshape(ins.dims), build(ins.op, *map(ungrouped, ins.inputs)))
    return None


RULES = [reduce_channels_first, compute_by_channel]
