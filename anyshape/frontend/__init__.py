"""The ONNX front end: it turns a model into a Program of primitive ops with symbolic shapes."""

from anyshape.frontend import operators as operators  # registers every op
from anyshape.frontend.importer import Imported, import_kind, import_model
from anyshape.frontend.loading import Source
from anyshape.frontend.node import NeedsValues

__all__ = ["Imported", "NeedsValues", "Source", "import_kind", "import_model"]
