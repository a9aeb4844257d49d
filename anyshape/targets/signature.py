"""Checking a call's host arrays against a program's inputs and outputs, and explaining what is wrong with them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Port
from anyshape.compiler.symbolic import Symbol
from anyshape.errors import InputError


def check_type(role: str, port: Port, dtype: np.dtype[Any]) -> None:
    if dtype.newbyteorder("=") != port.dtype and dtype.name != port.dtype.name:
        raise InputError(f"{role} '{port.name}' must be {port.dtype.name}, but is {dtype.name}")


def on_host(name: str, x: Any) -> Any:
    """A tensor that the host can read, which for one on a device is a copy."""
    if isinstance(x, np.ndarray) or not hasattr(x, "__dlpack_device__"):
        return x
    try:
        return np.from_dlpack(x, device="cpu")
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        try:
            return x.__array__()
        except (AttributeError, TypeError, RuntimeError):
            raise InputError(f"the host must read '{name}', and cannot: {error}") from None


def host_array(port: Port, value: Any) -> Array:
    """An input as a dense, aligned array of the port's type in native byte order, copied only if need be."""
    if not isinstance(value, np.ndarray):
        try:
            if hasattr(value, "__dlpack__"):
                value = np.from_dlpack(value)
            elif isinstance(value, list | tuple | int | float) and not isinstance(value, np.generic):
                plain = np.asarray(value)  # Python's numbers have no width, so any of the right kind will do
                whole = plain.dtype.kind in "iu" and port.dtype.kind in "iu"  # NumPy refuses one that is out of range
                fits = whole or np.can_cast(plain.dtype, port.dtype, "same_kind") or not plain.size
                value = np.asarray(value, port.dtype) if fits else plain
            else:
                value = np.asarray(value)
        except (TypeError, ValueError, BufferError, RuntimeError, OverflowError) as error:
            raise InputError(f"input '{port.name}' is not an array in host memory: {error}") from None
    if value.dtype != port.dtype:
        check_type("input", port, value.dtype)
    elif (flags := value.flags).c_contiguous and flags.aligned:
        return np.asarray(value)
    return np.array(value, port.dtype, order="C")


def output_array(port: Port, value: Any, dims: tuple[int, ...] | None) -> Array:
    """A caller's own output buffer, checked, against `dims` too if they are known."""
    try:
        array: Array = value if isinstance(value, np.ndarray) else np.from_dlpack(value)
    except (AttributeError, TypeError, ValueError, BufferError, RuntimeError) as error:
        raise InputError(f"the buffer for output '{port.name}' is not an array in host memory: {error}") from None
    check_type("the buffer for output", port, array.dtype)
    if dims is not None:
        check_output_dims(port, array.shape, dims)
    if not (array.flags.c_contiguous and array.flags.aligned and array.flags.writeable and array.dtype.isnative):
        raise InputError(f"the buffer for output '{port.name}' must be writable, contiguous and aligned")
    return array


def check_output_dims(port: Port, given: tuple[int, ...], dims: tuple[int, ...]) -> None:
    if given != dims:
        raise InputError(f"the buffer for output '{port.name}' must have shape {list(dims)}, but has {list(given)}")


def rank_error(role: str, port: Port, shape: Sequence[int]) -> InputError:
    wanted = f"rank {len(port.dims)}, {list(port.dims)}"
    return InputError(f"{role} '{port.name}' must have {wanted}, but has rank {len(shape)}, {list(shape)}")


def bind(ports: Sequence[Port], shapes: Sequence[Sequence[int]]) -> dict[Symbol, int]:
    """The values that input shapes give the symbols."""
    sizes: dict[Symbol, int] = {}
    origins: dict[Symbol, Port] = {}
    for port, shape in zip(ports, shapes, strict=True):
        if len(shape) != len(port.dims):
            raise rank_error("input", port, shape)
        for axis, (dim, size) in enumerate(zip(port.dims, shape)):
            if not isinstance(dim, Symbol):
                continue
            if not dim.lo <= size <= dim.hi:
                raise InputError(f"input '{port.name}' has {dim} = {size}, outside its bounds of {dim.lo}:{dim.hi}")
            if sizes.setdefault(dim, size) != size:
                renamed = [str(d) if isinstance(d, Symbol) else d for d in port.dims]
                renamed[axis] = f"{dim.name}2"
                raise InputError(
                    f"input '{port.name}' has {dim} = {size}, but '{origins[dim].name}' has {dim} = {sizes[dim]}\n"
                    f"  The model gives both dims the name '{dim.name}'. If they may differ, rename one:\n"
                    f"  input_dims={ {port.name: renamed} }"
                )
            origins.setdefault(dim, port)
    for port, shape in zip(ports, shapes):
        for axis, (dim, size) in enumerate(zip(port.dims, shape)):
            if sym.evaluate(dim, sizes) != size:
                raise InputError(
                    f"input '{port.name}' must have size {dim} along axis {axis}, but has {size}: "
                    f"its shape is {list(shape)}, and the model takes {list(port.dims)}"
                )
    return sizes
