"""The built-in verify programs, by name. Importing a family's file registers its programs."""

from anyshape.verify.programs import attention, control, convolution, matmul, movement, pointwise, reduction, selection
from anyshape.verify.programs.sample import PROGRAMS, Sample

__all__ = [
    "PROGRAMS",
    "Sample",
    "attention",
    "control",
    "convolution",
    "matmul",
    "movement",
    "pointwise",
    "reduction",
    "selection",
]
