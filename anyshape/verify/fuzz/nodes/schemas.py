"""The ops' schemas. onnxruntime's are in the same form as onnx's, and cover its own domain and the withdrawn ops."""

from __future__ import annotations

import os
from collections import defaultdict
from functools import cache
from typing import Any

import onnx

from anyshape.errors import TargetError

OLDEST_OPSET = 7


@cache
def _histories() -> dict[str, list[Any]]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        from onnxruntime.capi._pybind_state import get_all_operator_schema
    except ImportError:
        raise TargetError("onnxruntime is not installed: pip install onnxruntime") from None
    standard = onnx.defs.get_all_schemas_with_history()
    known = {(schema.domain, schema.name) for schema in standard}
    found = defaultdict(list)
    for schema in (*standard, *(x for x in get_all_operator_schema() if (x.domain, x.name) not in known)):
        found[f"{schema.domain}.{schema.name}".lstrip(".")].append(schema)
    return {name: sorted(history, key=lambda schema: schema.since_version) for name, history in found.items()}


def versions(op: str) -> list[tuple[range, Any]]:
    """Each version of an op, such as "Relu" or "com.microsoft.Gelu", with the supported opsets that it stands at."""
    history = _histories().get(op, [])
    first, newest = (1, 1) if "." in op else (OLDEST_OPSET, onnx.defs.onnx_opset_version())
    ends = [schema.since_version for schema in history[1:]] + [newest + 1]
    spans = [(range(max(schema.since_version, first), end), schema) for schema, end in zip(history, ends)]
    return [(opsets, schema) for opsets, schema in spans if opsets and not schema.deprecated]


def is_optional(parameter: Any) -> bool:
    return bool(parameter.option.name == "Optional")


def type_variable(parameter: Any) -> str:
    return str(getattr(parameter, "type_str", None) or parameter.typeStr)
