"""The emulator: an AMD card's HIP source, built by g++ and run on the host with a fiber for each thread."""

from anyshape.targets.gpu.emulator.compiler import compile_sources
from anyshape.targets.gpu.emulator.device import open_device

__all__ = ["compile_sources", "open_device"]
