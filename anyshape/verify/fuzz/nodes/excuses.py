"""The stated causes for which a node that agrees with neither peer is no failure. Each is as narrow as its cause."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from anyshape.compiler.dtype import Array
from anyshape.verify.comparison import Tolerance, compare
from anyshape.verify.fuzz.nodes.draw import Draw
from anyshape.verify.fuzz.nodes.peers import Answer

_ORDERING = {"ArgMax", "ArgMin", "Hardmax", "TopK", "Unique", "MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin"}
_ORDERING |= {"ScatterElements", "ScatterND"}
_POOLS = {"MaxPool", "AveragePool", "LpPool", "QLinearAveragePool"}
_RECURRENT = {"RNN", "GRU", "LSTM"}
_ROUNDING = {"QuantizeLinear", "DynamicQuantizeLinear", "QGemm"}
_NORMS = {"LayerNormalization", "InstanceNormalization", "GroupNormalization", "MeanVarianceNormalization", "LRN"}
_NORMS |= {"SkipLayerNormalization", "BatchNormalization", "LpNormalization", "ReduceLogSumExp", "LogCumSumExp"}
_NORMS |= {"Softmax", "LogSoftmax"}


@dataclass(frozen=True)
class Dispute:
    """A run at which we differ from onnxruntime, or from onnx.reference if that is the only peer that runs it."""

    draw: Draw
    ours: Answer
    theirs: list[Array]
    is_onnxruntime: bool
    tolerance: Tolerance

    @property
    def op(self) -> str:
        return self.draw.op

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.draw.attributes.get(attribute, default)

    def has(self, position: int) -> bool:
        return position < len(self.draw.inputs) and self.draw.inputs[position] is not None

    def value(self, position: int) -> Array:
        given = self.draw.inputs[position]
        assert given
        return given.value

    def holds(self, test: Callable[[Array], Array]) -> bool:
        """Whether an element of a float input passes the test."""
        values = (x.value for x in self.draw.inputs if x and x.value.dtype.kind in "fV")
        return any(test(x.astype(np.float64)).any() for x in values)

    @property
    def is_wild(self) -> bool:
        return self.holds(lambda x: ~np.isfinite(x))

    def agrees(self, forgiven: Callable[[Array, Array], Array]) -> bool:
        """Whether the results agree but for the elements that `forgiven` picks, given ours and theirs."""
        if isinstance(self.ours, str) or [y.shape for y in self.ours] != [y.shape for y in self.theirs]:
            return False
        with np.errstate(all="ignore"):
            masks = [forgiven(*(y.astype(np.float64) for y in pair)) for pair in zip(self.ours, self.theirs)]
        mended = (
            np.where(mask, theirs.astype(ours.dtype), ours) for mask, ours, theirs in zip(masks, self.ours, self.theirs)
        )
        return not any(compare("", y, theirs, self.tolerance, y.dtype).fault for y, theirs in zip(mended, self.theirs))

    def windows(self) -> Iterator[tuple[int, int, int]]:
        """The taps, stride and dilation along each axis."""
        ones = [1] * len(taps := self.get("kernel_shape", []))
        return zip(taps, self.get("strides", ones), self.get("dilations", ones))

    @property
    def pads_itself(self) -> bool:
        return str(self.get("auto_pad")).startswith("SAME")


def _agrees_on_diagonal(x: Dispute) -> bool:
    """Whether 3-D results agree where the channel's index is the depth's. A depth of 1 may have been broadcast."""
    if isinstance(x.ours, str) or x.ours[0].ndim != 5:
        return False
    (ours,), (theirs,) = x.ours, x.theirs
    ours = ours.repeat(ours.shape[1], 2) if ours.shape[2] == 1 else ours
    return ours.shape == theirs.shape and np.array_equal(ours.diagonal(0, 1, 2), theirs.diagonal(0, 1, 2))


CAUSES: dict[str, Callable[[Dispute], object]] = {
    "ONNX does not say how NaN is ordered": lambda x: x.op in _ORDERING and x.holds(np.isnan),
    "a row with NaN or infinity has no defined norm": lambda x: (
        x.op in _NORMS and x.is_wild and x.agrees(lambda a, b: ~np.isfinite(a) | ~np.isfinite(b))
    ),
    "a strided ConvTranspose spreads NaN and infinity by up to a stride": lambda x: (
        x.op == "ConvTranspose" and x.is_wild and max(x.get("strides", [1])) > 1 and x.agrees(lambda a, b: np.isnan(a))
    ),
    "an integer is rounded the other way": lambda x: (
        (x.op in _ROUNDING or x.op.startswith("QLinear"))
        and x.theirs[0].dtype.kind in "iu"
        and x.agrees(lambda a, b: (abs(a - b) == 1) & ((abs(a - b) == 1).sum() <= 2 + a.size // 8))
    ),
    "onnxruntime truncates resized integers, and onnx.reference rounds them": lambda x: (
        x.op in ("Resize", "Upsample") and x.theirs[0].dtype.kind in "iu" and x.agrees(lambda a, b: abs(a - b) <= 1)
    ),
    "onnxruntime truncates each step of an integer ReduceLogSumExp": lambda x: (
        x.op == "ReduceLogSumExp" and x.theirs[0].dtype.kind in "iu" and x.agrees(lambda a, b: a - b == 1)
    ),
    "onnx.reference gives a 1-D QLinearConv with a scale for each channel a 2-D result": lambda x: (
        x.op == "QLinearConv"
        and not x.is_onnxruntime
        and x.theirs[0].ndim == 4
        and not isinstance(x.ours, str)
        and x.ours[0].ndim == 3
    ),
    "onnx.reference applies the channels' scales of a 3-D QLinearConv along its depth": lambda x: (
        x.op == "QLinearConv" and not x.is_onnxruntime and x.value(4).size > 1 and _agrees_on_diagonal(x)
    ),
    "a fractional power of a negative integer is NaN, which has no defined cast": lambda x: (
        x.op == "Pow"
        and x.value(0).dtype.kind == "i"
        and x.agrees(lambda a, b: (x.value(0) < 0) & (x.value(1) % 1 != 0))
    ),
    "the Softplus of onnxruntime's recurrent layers overflows": lambda x: (
        x.op in _RECURRENT
        and x.is_onnxruntime
        and "Softplus" in x.get("activations", ())
        and x.agrees(lambda a, b: np.isfinite(a) & ~np.isfinite(b))
    ),
    "onnxruntime's QLinearSoftmax rounds its scale to a whole number of steps": lambda x: (
        x.op == "QLinearSoftmax" and x.agrees(lambda a, b: abs(a - b) <= 1)
    ),
    "onnxruntime also quantises DynamicQuantizeLSTM's activations": lambda x: (
        x.op == "DynamicQuantizeLSTM" and x.agrees(lambda a, b: abs(a - b) < 0.03 * (1 + abs(b)))
    ),
    "the peers' SAME padding leaves out a pool's dilation, or turns negative": lambda x: (
        x.op in _POOLS | {"ConvTranspose"}
        and x.pads_itself
        and any(stride > (taps - 1) * gap + 1 or (gap > 1 and x.op in _POOLS) for taps, stride, gap in x.windows())
    ),
    "onnx.reference ignores a recurrent layer's clip, activations, lengths or coupling": lambda x: (
        x.op in _RECURRENT
        and not x.is_onnxruntime
        and (x.has(4) or any(map(x.get, ("clip", "activations", "input_forget"))))
    ),
}


def excuse(dispute: Dispute) -> str | None:
    return next((cause for cause, applies in CAUSES.items() if applies(dispute)), None)
