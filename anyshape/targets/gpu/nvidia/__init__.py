"""NVIDIA: NVRTC, the CUDA driver, and the kernels that use its matrix cores."""

from anyshape.targets.gpu.nvidia.compiler import compile_sources
from anyshape.targets.gpu.nvidia.driver import open_driver

__all__ = ["compile_sources", "open_driver"]
