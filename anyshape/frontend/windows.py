"""The geometry that convolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from anyshape.compiler import symbolic as sym
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim
from anyshape.frontend.node import Node


@dataclass(frozen=True)
class Sliding:
    """How a window moves along one axis."""

    taps: Dim
    stride: int
    dilation: int
    before: Dim
    after: Dim

    @property
    def span(self) -> Dim:
        return (self.taps - 1) * self.dilation + 1

    def positions(self, size: Dim) -> Dim:
        return sym.maximum(0, sym.floordiv(size + self.before + self.after - self.span, self.stride) + 1)

    def padded(self, total: Dim, extra_after: bool) -> Sliding:
        """With `total` shared between the two ends."""
        half = sym.floordiv(total, 2)
        return (
            replace(self, before=half, after=total - half)
            if extra_after
            else replace(self, before=total - half, after=half)
        )


def auto_pad(node: Node) -> str:
    return node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def stated_sliding(node: Node, taps: Sequence[Dim]) -> list[Sliding]:
    """The node's strides, dilations and explicit pads."""
    rank = len(taps)
    strides, dilations = (node.integers(name, ()) or (1,) * rank for name in ("strides", "dilations"))
    pads = (node.integers("pads", ()) if auto_pad(node) == "NOTSET" else ()) or (0,) * 2 * rank
    fits = rank > 0 and len(strides) == len(dilations) == rank and len(pads) == 2 * rank
    node.check(fits, f"its strides, dilations and pads do not suit {rank} spatial dims")
    node.check(min(*strides, *dilations) > 0 and min(pads) >= 0, "a stride, dilation or pad is out of range")
    for size in taps:
        node.tracer.require(1, "<=", size, "the kernel's size")
    return [Sliding(*axis) for axis in zip(taps, strides, dilations, pads, pads[rank:])]


def sliding(node: Node, spatial: Dims, taps: Sequence[Dim]) -> list[Sliding]:
    """`stated_sliding`, with the padding that `auto_pad` asks for."""
    node.check(len(spatial) == len(taps), f"the kernel has {len(taps)} spatial dims, and the input {len(spatial)}")
    axes = stated_sliding(node, taps)
    if not auto_pad(node).startswith("SAME"):
        return axes
    reaches = [(sym.ceildiv(size, axis.stride) - 1) * axis.stride + axis.span for size, axis in zip(spatial, axes)]
    return [
        axis.padded(sym.maximum(reach - size, 0), auto_pad(node) == "SAME_UPPER")
        for axis, size, reach in zip(axes, spatial, reaches)
    ]
