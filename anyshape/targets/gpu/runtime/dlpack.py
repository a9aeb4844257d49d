"""The DLPack protocol: reading other libraries' device tensors, and exporting our own.

A decoder passes over a hundred tensors a call. Those whose type has DLPack's C exchange API, as PyTorch's has, are
therefore read in one native loop.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.targets.codegen import ir, native
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.ir import Pointer, Value

HOST_DEVICES = (1, 3, 11)  # plain, CUDA-pinned and ROCm-pinned host memory
_NAME, _VERSIONED_NAME = map(ctypes.create_string_buffer, (b"dltensor", b"dltensor_versioned"))
_DATA, _DEVICE, _KIND, _SHAPE, _STRIDES, _OFFSET, _OWNER, _DELETER = range(8)  # the words of a DLManagedTensor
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
    rank, dtype = words[_KIND] & 0xFFFFFFFF, TYPES.get(words[_KIND] >> 32)
    shape, strides = (
        tuple((ctypes.c_int64 * rank).from_address(words[at])) if rank and words[at] else ()
        for at in (_SHAPE, _STRIDES)
    )
    dense, step = True, 1
    for size, stride in zip(shape[::-1], strides[::-1]):
        dense, step = dense and (size == 1 or stride == step), step * size
    address, writable = words[_DATA] + words[_OFFSET], not flags & (_READ_ONLY | _COPIED)
    return Foreign(capsule, address, dtype and dtype.numpy, shape, None if dense or 0 in shape else strides, writable)


def export(
    owner: object, address: int, device: tuple[int, int], kind: int, shape: Sequence[int], versioned: bool = False
) -> object:
    """A capsule for a dense tensor. `owner` lives until the consumer calls the deleter."""
    words, dims, code = (ctypes.c_int64 * (_TENSOR + _OWNER))(), (ctypes.c_int64 * len(shape))(*shape), _library()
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
        self._stream = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_void_p)(words[6])

    def current_stream(self, device_type: int, device: int) -> int:
        """The stream on which the type's library is working, which its tensors are ready on."""
        stream = ctypes.c_int64()
        self._stream(device_type, device, ctypes.byref(stream))
        return stream.value


@cache
def exchange(kind: type) -> Exchange | None:
    if type(capsule := getattr(kind, "__dlpack_c_exchange_api__", None)).__name__ != "PyCapsule":
        return None
    words = _Words.from_address(table := _capsule_pointer(capsule, b"dlpack_exchange_api"))
    return Exchange(kind, table) if words[0] & 0xFFFFFFFF == 1 and words[5] else None


@cache
def scanner() -> Any:
    """`scan(values, type, describe, device, kinds, addresses, dims)`, which returns how many values it took.

    It takes those in the list that are of the type, on the device, dense, aligned, and of the rank and element type
    in `kinds`. For each it writes the address and the dims.
    """
    signature = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.py_object, *[ctypes.c_int64] * 5)
    return signature(_library()["scan"])


@contextmanager
def each_of_type(
    emit: Emitter, values: Value, kind: Value, kinds: Pointer
) -> Iterator[tuple[Dim, Value, Value, Dim, Dim]]:
    """Loop over a list's values of one type: each one's number, itself, its wanted kind and rank, and its first dim."""
    position = emit.variable(emit.value(0))
    with emit.loop(emit.define("count", emit.call("PyList_Size", DType.i64, values))) as i:
        value, wanted = emit.call("PyList_GetItem", DType.i64, values, i), emit.load(kinds, i)
        rank, at = emit.define("rank", emit("and", wanted, 0xFFFFFFFF)), emit.define("at", emit.read(position))
        emit.assign(position, at + rank)
        actual = emit.call("PyObject_Type", DType.i64, value)
        emit.do("Py_DecRef", actual)
        with emit.when(emit("eq", actual, kind)):
            yield i, value, wanted, rank, at


def _scan() -> ir.Function:
    emit = Emitter()
    values, kind, describe, device = (Value(DType.i64, hint=name) for name in ("values", "kind", "describe", "device"))
    kinds, addresses, dims = (Pointer(DType.i64, name, writable=True) for name in ("kinds", "addresses", "dims"))
    tensor = emit.allocate("tensor", DType.i64, 8)
    taken = emit.variable(emit.value(0))
    with each_of_type(emit, values, kind, kinds) as (i, value, wanted, rank, at):
        described = emit("eq", emit.call(describe, DType.i32, value, tensor), 0)
        with emit.when(emit("not", described)):
            emit.do("PyErr_Clear")
        words = [emit.load(tensor, word) for word in range(_OWNER)]
        with emit.when(emit.both(described, emit("eq", words[_DEVICE], device), emit("eq", words[_KIND], wanted))):
            address = emit("add", words[_DATA], words[_OFFSET])
            fits, step = emit.variable(emit("eq", emit("and", address, 15), 0)), emit.variable(emit.value(1))
            with emit.loop(rank) as back:
                size = emit.load(emit.locate(words[_SHAPE], DType.i64), rank - 1 - back)
                emit.store(dims, at + rank - 1 - back, size)
                with emit.when(emit("and", emit("lt", 1, size), emit("lt", 0, words[_STRIDES]))):
                    stride = emit.load(emit.locate(words[_STRIDES], DType.i64), rank - 1 - back)
                    emit.assign(fits, emit("and", emit.read(fits), emit("eq", stride, emit.read(step))))
                emit.assign(step, emit("mul", emit.read(step), size))
            with emit.when(emit("or", emit.read(fits), emit("eq", emit.read(step), 0))):  # any strides suit no elements
                emit.store(addresses, i, address)
                emit.assign(taken, emit("add", emit.read(taken), 1))
    emit.leave(emit.read(taken))
    return emit.function("scan", [values, kind, describe, device, kinds, addresses, dims], Value(DType.i64))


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
    functions = [_scan(), _delete("", _OWNER), _drop(""), _delete("_versioned", _VERSIONED_OWNER), _drop("_versioned")]
    library = native.Library(native.compile_unit(functions).binary)
    addresses = {function.name: library.address(function.name) for function in functions}
    library.pin()  # a consumer may call the deleter at any time
    _keep((_NAME, _VERSIONED_NAME))
    return addresses
