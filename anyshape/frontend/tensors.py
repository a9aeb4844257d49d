"""ONNX's element types and stored tensors."""

from __future__ import annotations

import math

import numpy as np
import onnx
from onnx import TensorProto

from anyshape.compiler.dtype import Array, DType
from anyshape.errors import ModelError
from anyshape.frontend.limits import MAX_RANK, MAX_SPARSE_BYTES
from anyshape.frontend.loading import ModelFile
from anyshape.frontend.wire import OWN_FILE
from anyshape.ops.tracing import Tensor, Tracer

_DTYPES: dict[int, DType] = {onnx.helper.np_dtype_to_tensor_dtype(x.numpy): x for x in DType if not x.is_fp8}

# The types that the IR lacks or has no arithmetic for, each with one that holds all its values exactly.
_CARRIERS = {
    code: dtype
    for code, name in ((code, name) for name, code in TensorProto.DataType.items())
    for prefixes, dtype in [
        (("INT2", "INT4"), DType.i8),
        (("UINT2", "UINT4"), DType.u8),
        (("FLOAT4", "FLOAT6", "FLOAT8E4", "FLOAT8E5"), DType.f16),
        (("FLOAT8E8",), DType.f32),
    ]
    if name.startswith(prefixes)
}


class Narrow(Tensor):
    """A tensor of a 2- to 8-bit ONNX type that the IR lacks, with its values held in a wider type."""

    __slots__ = ("code",)

    def __init__(self, x: Tensor, code: int) -> None:
        super().__init__(x.tracer, x.ins)
        self.code = code


def is_narrow(code: int) -> bool:
    return code in _CARRIERS


def type_name(code: int) -> str:
    return TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else str(code)


def dtype_of(code: int) -> DType:
    """The IR's type for an ONNX element type."""
    if code not in _DTYPES:
        raise ModelError(f"the element type {type_name(code)} is not supported{' here' * is_narrow(code)}")
    return _DTYPES[code]


def carrier_of(code: int) -> DType:
    """`dtype_of`, with narrow types widened."""
    return _CARRIERS.get(code) or dtype_of(code)


def code_of(x: Tensor) -> int:
    """A tensor's ONNX element type."""
    return x.code if isinstance(x, Narrow) else onnx.helper.np_dtype_to_tensor_dtype(x.dtype.numpy)


def typed(x: Tensor, code: int) -> Tensor:
    """`x`, which holds values of the ONNX type `code`, marked as such."""
    return Narrow(x, code) if is_narrow(code) else Tensor(x.tracer, x.ins)


def stored_tensor(tracer: Tracer, proto: TensorProto | onnx.SparseTensorProto, file: ModelFile) -> Tensor:
    named = proto if isinstance(proto, TensorProto) else proto.values
    try:
        array = _dense(proto, file) if isinstance(proto, TensorProto) else _sparse(proto, file)
    except (ModelError, ValueError, TypeError, IndexError, OverflowError) as error:
        raise ModelError(f"tensor '{named.name}': {error}") from None
    return typed(tracer.constant(array), named.data_type)


def _dense(proto: TensorProto, file: ModelFile) -> Array:
    dtype, dims = carrier_of(proto.data_type), tuple(proto.dims)
    if min(dims, default=0) < 0 or len(dims) > MAX_RANK:
        raise ModelError(f"its dims {list(dims)} must be at most {MAX_RANK} sizes that are not negative")
    data: bytes | memoryview | None = None
    entries = {entry.key: entry.value for entry in proto.external_data}
    if proto.data_location == TensorProto.EXTERNAL:
        data = b"" if 0 in dims else _external(entries, file)
    elif proto.HasField("raw_data"):
        data = proto.raw_data
    if data is None or is_narrow(proto.data_type):
        packed = proto if data is None else TensorProto(dims=dims, data_type=proto.data_type, raw_data=bytes(data))
        return onnx.numpy_helper.to_array(packed).astype(dtype.numpy, copy=False)
    count = math.prod(dims)
    if len(data) < count * dtype.size or (len(data) > count * dtype.size and (not entries or "length" in entries)):
        raise ModelError(f"{dtype}{list(dims)} takes {count * dtype.size} bytes, but {len(data)} are stored")
    array = np.frombuffer(data, dtype.numpy, count).reshape(dims)
    if dtype == DType.bool:
        return np.asarray(array.view(np.uint8) != 0)  # kernels take a bool to be 0 or 1
    # Only a data file stays mapped: a model file is often written anew while what was compiled from it still runs.
    return array if array.flags.aligned and entries.get("location") != OWN_FILE else array.copy()


def _external(entries: dict[str, str], file: ModelFile) -> memoryview:
    data = file.external(entries.get("location", ""))
    start = int(entries.get("offset", 0))
    stop = start + int(entries["length"]) if "length" in entries else len(data)
    if not 0 <= start <= stop <= len(data):
        raise ModelError(f"it lies at bytes {start} to {stop} of '{entries['location']}', which has only {len(data)}")
    return data[start:stop]


def _sparse(proto: onnx.SparseTensorProto, file: ModelFile) -> Array:
    values, indices = _dense(proto.values, file), _dense(proto.indices, file)
    if math.prod(proto.dims) * values.itemsize > MAX_SPARSE_BYTES or len(proto.dims) > MAX_RANK:
        raise ModelError(f"a sparse tensor of dims {list(proto.dims)} is too large to make dense")
    array = np.zeros(tuple(proto.dims), values.dtype)
    if indices.ndim == 2:
        array[tuple(indices.T)] = values
    else:
        array.flat[indices] = values
    return array
