"""NVIDIA: NVRTC, the CUDA driver, and the kernels that use its matrix cores."""

from anyshape.targets.gpu.nvidia.compiler import compile_sources
from anyshape.targets.gpu.nvidia.device import open_device

__all__ = ["compile_sources", "open_device"]
