"""The DLPack protocol: reading other libraries' device tensors, and exporting our own."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from anyshape.compiler.dtype import DType
from anyshape.targets.codegen import ir, native
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.ir import Pointer, Value

HOST_DEVICES = (1, 3, 11)  # plain, CUDA-pinned and ROCm-pinned host memory
_NAME, _VERSIONED_NAME = map(ctypes.create_string_buffer, (b"dltensor", b"dltensor_versioned"))
DATA, DEVICE, KIND, SHAPE, STRIDES, OFFSET, OWNER, DELETER = range(8)  # the words of a DLManagedTensor
_VERSION, _VERSIONED_OWNER, _FLAGS, _TENSOR = 0, 1, 3, 4  # and of a DLManagedTensorVersioned
_READ_ONLY, _COPIED = 1, 2
_Words = ctypes.c_int64 * 8


def _python(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_capsule_pointer = _python("PyCapsule_GetPointer", ctypes.c_int64, ctypes.py_object, ctypes.c_char_p)
_is_capsule = _python("PyCapsule_IsValid", ctypes.c_int, ctypes.py_object, ctypes.c_char_p)
_new_capsule = _python("PyCapsule_New", ctypes.py_object, ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64)
_keep = _python("Py_IncRef", None, ctypes.py_object)


def _type_code(dtype: DType) -> int:
    """A DLDataType, as its 32 bits."""
    kind = 2 if dtype.is_float else 0 if dtype.is_signed else 1 if dtype.is_integer else 6
    return {DType.bf16: 4, DType.e4m3: 10, DType.e5m2: 12}.get(dtype, kind) | 8 * dtype.size << 8 | 1 << 16


TYPES = {_type_code(dtype): dtype for dtype in DType}


@cache
def kind_word(dtype: DType, rank: int) -> int:
    """The word of a DLTensor that holds its rank and its element type."""
    return rank | _type_code(dtype) << 32


@dataclass(frozen=True)
class Foreign:
    """Another library's tensor. `owner` keeps its memory alive, and `dtype` is None if we have no such type."""

    owner: object
    address: int
    dtype: np.dtype[Any] | None
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in elements, or None if it is dense
    writable: bool = True  # whether its owner allows writes, and would see them


def read(value: Any, stream: int) -> Foreign:
    """Borrow a tensor, for use on a stream that is numbered as DLPack numbers them."""
    try:
        capsule = value.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # the protocol's own way to find that a producer is older than 1.0
        capsule = value.__dlpack__(stream=stream)
    if _is_capsule(capsule, _VERSIONED_NAME):
        head = _Words.from_address(start := _capsule_pointer(capsule, _VERSIONED_NAME))
        if (major := head[_VERSION] & 0xFFFFFFFF) != 1:
            raise BufferError(f"its capsule is of DLPack {major}, and 1 was asked for")
        words, flags = _Words.from_address(start + 8 * _TENSOR), head[_FLAGS]
    else:
        words, flags = _Words.from_address(_capsule_pointer(capsule, _NAME)), 0
    rank, dtype = words[KIND] & 0xFFFFFFFF, TYPES.get(words[KIND] >> 32)
    shape, strides = (
        tuple((ctypes.c_int64 * rank).from_address(words[at])) if rank and words[at] else () for at in (SHAPE, STRIDES)
    )
    dense, step = True, 1
    for size, stride in zip(shape[::-1], strides[::-1]):
        dense, step = dense and (size == 1 or stride == step), step * size
    address, writable = words[DATA] + words[OFFSET], not flags & (_READ_ONLY | _COPIED)
    return Foreign(capsule, address, dtype and dtype.numpy, shape, None if dense or 0 in shape else strides, writable)


def export(
    owner: object, address: int, device: tuple[int, int], kind: int, shape: Sequence[int], versioned: bool = False
) -> object:
    """A capsule for a dense tensor. `owner` lives until the consumer calls the deleter."""
    words, dims, code = (ctypes.c_int64 * (_TENSOR + OWNER))(), (ctypes.c_int64 * len(shape))(*shape), _library()
    _keep(held := (owner, words, dims))
    tensor = [address, device[0] | device[1] << 32, kind, ctypes.addressof(dims), 0, 0]
    if versioned:
        words[:], name, drop = [1, id(held), code["delete_versioned"], 0, *tensor], _VERSIONED_NAME, "drop_versioned"
    else:
        words[:], name, drop = [*tensor, id(held), code["delete"], 0, 0], _NAME, "drop"
    capsule: object = _new_capsule(ctypes.addressof(words), name, code[drop])
    return capsule


class Exchange:
    """The C exchange API of one tensor type."""

    def __init__(self, kind: type, table: int) -> None:
        words = _Words.from_address(table)
        self.kind, self.describe = kind, words[5]
        self._stream = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)(words[6])

    def current_stream(self, device_type: int, device: int) -> int:
        """The stream on which the type's library is working, which its tensors are ready on."""
        stream = ctypes.c_int64()
        self._stream(device_type, device, ctypes.addressof(stream))
        return stream.value


@cache
def exchange(kind: type) -> Exchange | None:
    if type(capsule := getattr(kind, "__dlpack_c_exchange_api__", None)).__name__ != "PyCapsule":
        return None
    words = _Words.from_address(table := _capsule_pointer(capsule, b"dlpack_exchange_api"))
    return Exchange(kind, table) if words[0] & 0xFFFFFFFF == 1 and words[5] else None


def _delete(suffix: str, owner: int) -> ir.Function:
    """A tensor's deleter, which any thread may call, even after Python has shut down."""
    emit, tensor = Emitter(), Pointer(DType.i64, "tensor")
    with emit.when(emit("lt", 0, emit.call("Py_IsInitialized", DType.i32))):
        state = emit.call("PyGILState_Ensure", DType.i32)
        emit.do("Py_DecRef", emit.load(tensor, owner))
        emit.do("PyGILState_Release", state)
    return emit.function(f"delete{suffix}", [tensor])


def _drop(suffix: str) -> ir.Function:
    """A capsule's destructor. A consumer renames the capsule, and so takes over the duty to delete."""
    emit, capsule = Emitter(), Value(DType.i64, hint="capsule")
    name = emit.allocate("name", DType.u8, len(text := f"dltensor{suffix}\0".encode()))
    for at, byte in enumerate(text):
        emit.store(name, at, byte)
    with emit.when(emit("lt", 0, emit.call("PyCapsule_IsValid", DType.i32, capsule, name))):
        tensor = emit.call("PyCapsule_GetPointer", DType.i64, capsule, name)
        emit.do(f"delete{suffix}", emit.locate(tensor, DType.i64))
    return emit.function(f"drop{suffix}", [capsule])


@cache
def _library() -> dict[str, int]:
    functions = [_delete("", OWNER), _drop(""), _delete("_versioned", _VERSIONED_OWNER), _drop("_versioned")]
    library = native.Library(native.compile_unit(functions).binary)
    addresses = {function.name: library.address(function.name) for function in functions}
    library.pin()  # a consumer may call the deleter at any time
    _keep((_NAME, _VERSIONED_NAME))
    return addresses
