"""The ONNX front end: it turns a model into a Program of primitive ops with symbolic shapes."""

from anyshape.frontend import operators as operators  # registers every op
from anyshape.frontend.importer import import_model
from anyshape.frontend.loading import Source
from anyshape.frontend.node import NeedsValues

__all__ = ["NeedsValues", "Source", "import_model"]
