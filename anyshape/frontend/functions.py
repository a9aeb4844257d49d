"""Ops that are defined by a body of other ops: a model's own functions, and those of the ONNX standard."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

import onnx
from onnx import FunctionProto, NodeProto, defs

from anyshape.errors import ModelError
from anyshape.frontend.node import Node
from anyshape.frontend.tensors import code_of
from anyshape.frontend.values import tensor_of


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opset_versions(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


@cache
def schema_of(domain: str, op_type: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, opset, domain)
    except (defs.SchemaError, TypeError):
        return None


def has_standard_body(domain: str, op_type: str, opset: int) -> bool:
    schema = schema_of(domain, op_type, opset)
    if schema is None:
        return False
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def standard_body(node: Node, domain: str) -> FunctionProto:
    """The body that the standard gives an op, for this node's attributes and input types."""
    schema = schema_of(domain, node.op_type, node.opset)
    assert schema is not None
    names = ["" if x is None else f"x{position}" for position, x in enumerate(node.inputs)]
    call = NodeProto(op_type=node.op_type, domain=domain, input=names, output=node.outputs)
    for name, attribute in node.attributes.items():
        call.attribute.append(attribute)
        call.attribute[-1].name = name
    tensors = [None if x is None else tensor_of(x, f"its input {at}") for at, x in enumerate(node.inputs)]
    types = [
        onnx.TypeProto()
        if x is None
        else onnx.helper.make_tensor_type_proto(code_of(x), [d if isinstance(d, int) else None for d in x.dims])
        for x in tensors
    ]
    try:
        if versions := schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
            text = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                min(versions), call.SerializeToString(), [x.SerializeToString() for x in types]
            )
        else:
            text = schema.get_function_with_opset_version(min(schema.function_opset_versions))  # type: ignore[attr-defined]
    except (RuntimeError, ValueError, IndexError, defs.SchemaError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(f"its attributes or inputs are not valid: {error}") from None
    body: FunctionProto = FunctionProto.FromString(text)
    node.check(bool(body.node), "its attributes are not valid, or it needs more of its inputs' dims to be fixed")
    body.attribute_proto.extend(x.default_value for x in schema.attributes.values() if x.default_value.name)
    return body
