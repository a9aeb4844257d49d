"""anyshape as an `onnx.backend`: pass this module wherever a backend is wanted.

import anyshape.backend
outputs = anyshape.backend.prepare(model, "CPU").run(inputs)
"""

from anyshape.api.onnx_backend import Backend as _Backend

is_compatible = _Backend.is_compatible
prepare = _Backend.prepare
run_model = _Backend.run_model
run_node = _Backend.run_node
supports_device = _Backend.supports_device

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]
