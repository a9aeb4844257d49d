"""Compile an ONNX model once, and run it at any shape."""

from anyshape import _preload  # noqa: F401 - it must come before NumPy
from anyshape.api.compilation import compile, parse_onnx
from anyshape.api.model import Model, load
from anyshape.api.quantization import quantize
from anyshape.api.session import InferenceSession
from anyshape.api.state import State
from anyshape.compiler.ir import Program
from anyshape.errors import Error

__version__ = "0.1.0"
__all__ = ["Error", "InferenceSession", "Model", "Program", "State", "compile", "load", "parse_onnx", "quantize"]
