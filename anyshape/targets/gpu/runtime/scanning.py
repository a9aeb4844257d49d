"""Native loops over the tensors of a call, of which a decoder has over a hundred.

Each takes the table of one side of a model, whose words are named below.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.targets.codegen import ir, native
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.ir import Pointer, Value
from anyshape.targets.gpu.abi import ALIGNMENT
from anyshape.targets.gpu.runtime import array, dlpack

COUNT, DEVICE, DRIVER = range(3)  # of the values; a DLDevice; and the `id` of our own `Device`
KINDS, ADDRESSES, DIMS, SIZES = range(3, 7)  # the addresses of columns. The kinds are `dlpack.kind_word`s


class Loops(NamedTuple):
    """`scan` and `gather` write the addresses and dims of the values that they take, and return how many they took."""

    scan: Any  # (table, values, type, describe): those of a type with DLPack's C exchange API that are usable in place
    gather: Any  # (table, values, DeviceArray, "_record", stream): those that need no wait, as a state's do
    measure: Any  # (table, dims): fills in the sizes, in bytes
    overlap: Any  # (inputs, outputs): whether an output shares memory with any other buffer


@cache
def loops() -> Loops:
    library = native.Library(native.compile_unit([_scan(), _gather(), _measure(), _overlap()]).binary)
    library.pin()
    word, value = ctypes.c_int64, ctypes.py_object

    def bound(name: str, result: Any, *arguments: Any) -> Any:
        return ctypes.PYFUNCTYPE(result, word, *arguments)(library.address(name))

    return Loops(
        bound("scan", word, value, value, word),
        bound("gather", word, value, value, value, word),
        bound("measure", None, ctypes.c_char_p),
        bound("overlap", word, word),
    )


def _column(emit: Emitter, table: Pointer, word: int) -> Pointer:
    return emit.locate(emit.load(table, word), DType.i64)


@contextmanager
def _each(emit: Emitter, table: Pointer) -> Iterator[tuple[Dim, Value, Dim, Dim]]:
    """Loop over the ports: each one's number, its kind, its rank and the position of its first dim."""
    kinds, position = _column(emit, table, KINDS), emit.variable(emit.value(0))
    with emit.loop(emit.define("count", emit.load(table, COUNT))) as i:
        kind = emit.load(kinds, i)
        rank, at = emit.define("rank", emit("and", kind, 0xFFFFFFFF)), emit.define("at", emit.read(position))
        emit.assign(position, at + rank)
        yield i, kind, rank, at


@contextmanager
def _each_of_type(
    emit: Emitter, table: Pointer, values: Value, kind: Value
) -> Iterator[tuple[Dim, Value, Value, Dim, Dim]]:
    """As `_each`, for the values in a list that are of one type. The value comes second."""
    with _each(emit, table) as (i, wanted, rank, at):
        value = emit.call("PyList_GetItem", DType.i64, values, i)
        actual = emit.call("PyObject_Type", DType.i64, value)
        emit.do("Py_DecRef", actual)
        with emit.when(emit("eq", actual, kind)):
            yield i, value, wanted, rank, at


def _scan() -> ir.Function:
    """It takes those that are on the device, dense, aligned, and of the port's rank and element type."""
    emit, table = Emitter(), Pointer(DType.i64, "table")
    values, kind, describe = (Value(DType.i64, hint=name) for name in ("values", "kind", "describe"))
    addresses, dims, device = _column(emit, table, ADDRESSES), _column(emit, table, DIMS), emit.load(table, DEVICE)
    tensor = emit.allocate("tensor", DType.i64, 8)
    taken = emit.variable(emit.value(0))
    with _each_of_type(emit, table, values, kind) as (i, value, wanted, rank, at):
        described = emit("eq", emit.call(describe, DType.i32, value, tensor), 0)
        with emit.when(emit("not", described)):
            emit.do("PyErr_Clear")
        words = [emit.load(tensor, word) for word in range(dlpack.OWNER)]
        with emit.when(
            emit.both(described, emit("eq", words[dlpack.DEVICE], device), emit("eq", words[dlpack.KIND], wanted))
        ):
            address = emit("add", words[dlpack.DATA], words[dlpack.OFFSET])
            fits, step = emit.variable(emit("eq", emit("and", address, ALIGNMENT - 1), 0)), emit.variable(emit.value(1))
            with emit.loop(rank) as back:
                size = emit.load(emit.locate(words[dlpack.SHAPE], DType.i64), rank - 1 - back)
                emit.store(dims, at + rank - 1 - back, size)
                with emit.when(emit("and", emit("lt", 1, size), emit("lt", 0, words[dlpack.STRIDES]))):
                    stride = emit.load(emit.locate(words[dlpack.STRIDES], DType.i64), rank - 1 - back)
                    emit.assign(fits, emit("and", emit.read(fits), emit("eq", stride, emit.read(step))))
                emit.assign(step, emit("mul", emit.read(step), size))
            with emit.when(emit("or", emit.read(fits), emit("eq", emit.read(step), 0))):  # any strides suit no elements
                emit.store(addresses, i, address)
                emit.assign(taken, emit("add", emit.read(taken), 1))
    emit.leave(emit.read(taken))
    return emit.function("scan", [table, values, kind, describe], Value(DType.i64))


def _gather() -> ir.Function:
    emit, table = Emitter(), Pointer(DType.i64, "table")
    values, kind, name, stream = scalars = [Value(DType.i64) for _ in range(4)]
    addresses, dims, driver = _column(emit, table, ADDRESSES), _column(emit, table, DIMS), emit.load(table, DRIVER)
    taken = emit.variable(emit.value(0))
    with _each_of_type(emit, table, values, kind) as (i, value, wanted, rank, at):
        record = emit.call("PyObject_GetAttr", DType.i64, value, name)
        words = emit.locate(emit.call("PyBytes_AsString", DType.i64, record), DType.i64)
        own, expected = emit.load(words, array.STREAM), {array.KIND: wanted, array.DRIVER: driver}
        ready = emit("or", emit("eq", own, stream), emit("eq", own, array.ANY_STREAM))
        with emit.when(emit.both(ready, *(emit("eq", emit.load(words, word), x) for word, x in expected.items()))):
            emit.store(addresses, i, emit.load(words, array.ADDRESS))
            with emit.loop(rank) as axis:
                emit.store(dims, at + axis, emit.load(words, array.DIMS + axis))
            emit.assign(taken, emit("add", emit.read(taken), 1))
        emit.do("Py_DecRef", record)
    emit.leave(emit.read(taken))
    return emit.function("gather", [table, *scalars], Value(DType.i64))


def _measure() -> ir.Function:
    emit, table, dims = Emitter(), Pointer(DType.i64, "table"), Pointer(DType.i64, "dims")
    sizes = _column(emit, table, SIZES)
    with _each(emit, table) as (i, kind, rank, at):
        size = emit.variable(emit("and", emit("shr", kind, 43), 31))  # an eighth of the DLDataType's bits
        with emit.loop(rank) as axis:
            emit.assign(size, emit("mul", emit.read(size), emit.load(dims, at + axis)))
        emit.store(sizes, i, emit.read(size))
    return emit.function("measure", [table, dims])


def _overlap() -> ir.Function:
    """A buffer that is still on the host has the address 0."""
    emit, inputs, outputs = Emitter(), Pointer(DType.i64, "inputs"), Pointer(DType.i64, "outputs")
    for table in (inputs, outputs):
        emit.do("measure", table, _column(emit, table, DIMS))

    def extent(table: Pointer, at: Dim) -> tuple[Value, Value, Value]:
        start, size = (emit.load(_column(emit, table, word), at) for word in (ADDRESSES, SIZES))
        return start, emit("add", start, size), emit("and", emit("lt", 0, start), emit("lt", 0, size))

    with emit.loop(emit.define("count", emit.load(outputs, COUNT))) as i:
        start, end, exists = extent(outputs, i)
        for table, count in ((inputs, emit.define("count", emit.load(inputs, COUNT))), (outputs, i)):
            with emit.loop(count) as j:
                first, stop, is_there = extent(table, j)
                with emit.when(emit.both(exists, is_there, emit("lt", first, end), emit("lt", start, stop))):
                    emit.leave(1)
    emit.leave(0)
    return emit.function("overlap", [inputs, outputs], Value(DType.i64))
