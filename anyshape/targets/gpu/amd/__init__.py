"""AMD cards, through hip-python: hipRTC compiles, and the HIP runtime launches."""

from anyshape.targets.gpu.amd.compiler import compile_sources
from anyshape.targets.gpu.amd.driver import open_driver

__all__ = ["compile_sources", "open_driver"]
