"""AMD cards, through hip-python: hipRTC compiles, and the HIP runtime launches."""

from anyshape.targets.gpu.amd.compiler import compile_sources
from anyshape.targets.gpu.amd.device import open_device

__all__ = ["compile_sources", "open_device"]
