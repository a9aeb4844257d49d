"""The part of onnxruntime's C API that Python calls. An object of onnxruntime's is known by its address."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

from anyshape.errors import TargetError

# Each function's slot in the OrtApi table, as of version 24. Every argument that we pass fits a register.
_SLOTS = {
    "CreateStatus": 0,
    "GetErrorMessage": 2,
    "CastTypeInfoToTensorInfo": 55,
    "GetOnnxTypeFromTypeInfo": 56,
    "GetTensorElementType": 60,
    "GetDimensionsCount": 61,
    "GetDimensions": 62,
    "GetSymbolicDimensions": 63,
    "ReleaseStatus": 93,
    "ReleaseValue": 96,
    "ReadOpAttr": 272,
    "GetValueInfoName": 289,
    "GetValueInfoTypeInfo": 290,
    "GetKeyValuePairs": 298,
    "ReleaseKeyValuePairs": 300,
    "GetEpApi": 317,
    "GetTensorSizeInBytes": 318,
    "ValueInfo_GetInitializerValue": 326,
    "ValueInfo_IsConstantInitializer": 331,
    "Graph_GetOnnxIRVersion": 335,
    "Graph_GetNumOperatorSets": 336,
    "Graph_GetOperatorSets": 337,
    "Graph_GetNumInputs": 338,
    "Graph_GetInputs": 339,
    "Graph_GetNumOutputs": 340,
    "Graph_GetOutputs": 341,
    "Graph_GetNumInitializers": 342,
    "Graph_GetInitializers": 343,
    "Graph_GetNumNodes": 344,
    "Graph_GetNodes": 345,
    "Graph_GetParentNode": 346,
    "Node_GetName": 349,
    "Node_GetOperatorType": 350,
    "Node_GetDomain": 351,
    "Node_GetNumInputs": 353,
    "Node_GetInputs": 354,
    "Node_GetNumOutputs": 355,
    "Node_GetOutputs": 356,
    "Node_GetNumImplicitInputs": 357,
    "Node_GetImplicitInputs": 358,
    "Node_GetNumAttributes": 359,
    "Node_GetAttributes": 360,
    "OpAttr_GetTensorAttributeAsOrtValue": 362,
    "OpAttr_GetType": 363,
    "OpAttr_GetName": 364,
    "Node_GetNumSubgraphs": 365,
    "Node_GetSubgraphs": 366,
    "Node_GetEpName": 368,
    "GetTensorData": 378,
    "GetSessionOptionsConfigEntries": 379,
    "TensorTypeAndShape_HasShape": 390,
    "GetTensorElementTypeAndShapeDataReference": 414,
}
_ADD_NODES_TO_FUSE = 2  # in the OrtEpApi table
_VERSION = 24

FAIL, INVALID_ARGUMENT = 1, 2  # error codes


class _FusionOptions(ctypes.Structure):
    _fields_ = (("version", ctypes.c_uint32), ("drop_constant_initializers", ctypes.c_bool))


@cache
def _function(table: int, slot: int, arity: int, result: Any = ctypes.c_void_p) -> Any:
    address = ctypes.c_size_t.from_address(table + 8 * slot).value
    return ctypes.CFUNCTYPE(result, *[ctypes.c_void_p] * arity)(address)


def decoded(text: bytes | None) -> str:
    return (text or b"").decode()


class Api:
    """Calls functions by their names in onnxruntime's header."""

    def __init__(self, table: int) -> None:
        self._table = table

    def unchecked(self, name: str, *arguments: Any, result: Any = ctypes.c_void_p) -> Any:
        return _function(self._table, _SLOTS[name], len(arguments), result)(*arguments)

    def message(self, status: int) -> str:
        """What a status says. This is the end of it."""
        text: bytes = self.unchecked("GetErrorMessage", status, result=ctypes.c_char_p)
        self.unchecked("ReleaseStatus", status)
        return text.decode(errors="replace")

    def check(self, status: int | None) -> None:
        if status:
            raise TargetError(f"onnxruntime says: {self.message(status)}")

    def call(self, name: str, *arguments: Any) -> None:
        self.check(self.unchecked(name, *arguments))

    def get(self, name: str, owner: int, kind: Any = ctypes.c_size_t) -> Any:
        """What a function stores through its second argument."""
        self.call(name, owner, ctypes.byref(result := kind()))
        return result.value

    def text(self, name: str, owner: int) -> str:
        return decoded(self.get(name, owner, ctypes.c_char_p))

    def items(self, name: str, owner: int) -> list[int]:
        """What a function such as Node_GetInputs lists. An optional input that is left out is 0."""
        count = self.get(name.replace("_Get", "_GetNum"), owner)
        self.call(name, owner, found := (ctypes.c_size_t * count)(), count)
        return list(found)

    def config_entries(self, session_options: int) -> dict[str, str]:
        pairs = self.get("GetSessionOptionsConfigEntries", session_options)
        keys, values = ctypes.POINTER(ctypes.c_char_p)(), ctypes.POINTER(ctypes.c_char_p)()
        self.unchecked("GetKeyValuePairs", pairs, *map(ctypes.byref, (keys, values, count := ctypes.c_size_t())))
        try:
            return {decoded(keys[at]): decoded(values[at]) for at in range(count.value)}
        finally:
            self.unchecked("ReleaseKeyValuePairs", pairs)

    def fuse(self, claims: int, nodes: Sequence[int]) -> None:
        """Claim nodes as one. We have our own copy of their weights, so onnxruntime may free its own."""
        add = _function(self.unchecked("GetEpApi"), _ADD_NODES_TO_FUSE, 4)
        options = _FusionOptions(_VERSION, True)
        self.check(add(claims, (ctypes.c_size_t * len(nodes))(*nodes), len(nodes), ctypes.byref(options)))

    def status(self, code: int, message: str) -> int:
        return int(self.unchecked("CreateStatus", code, message.encode(errors="replace")))
