"""A program as a saved file holds it: text, and constants that are views of stored arrays.

The steps of a view are plain lists, and part of the file format. docs/file-format.md specifies them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeAlias

import numpy as np

from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Program
from anyshape.targets.base import Build

Steps: TypeAlias = Sequence[Sequence[Any]]


def viewed(x: Array, steps: Steps) -> Array:
    for step in steps:
        match step:
            case ["reshape", dims]:
                x = x.reshape(dims)
            case ["transpose", order]:
                x = x.transpose(order)
            case ["broadcast", dims]:
                x = np.broadcast_to(x, dims)
            case ["slice", starts, dims]:
                x = x[tuple(slice(start, start + size) for start, size in zip(starts, dims, strict=True))]
            case ["take", axis, start, counts, strides]:
                x = x[(slice(None),) * axis + (lattice(start, counts, strides),)]
            case ["cast", name]:
                x = x.astype(DType[name].numpy)
            case _:
                raise ValueError(f"{step} is no step of a view")
    return x


def lattice(start: int, counts: Sequence[int], strides: Sequence[int]) -> Array:
    positions = np.array([start])
    for count, stride in zip(counts, strides, strict=True):
        positions = (positions[:, None] + np.arange(count) * stride).reshape(-1)
    return positions


def dims_after(dims: Sequence[int], step: Sequence[Any]) -> tuple[int, ...]:
    match step:
        case ["cast", _]:
            return tuple(dims)
        case ["transpose", order]:
            return tuple(dims[axis] for axis in order)
        case ["take", axis, _, counts, _]:
            return (*dims[:axis], math.prod(counts), *dims[axis + 1 :])
    return tuple(step[-1])


def _type_and_dims(dtype: np.dtype[Any], dims: Sequence[int], steps: Steps) -> tuple[np.dtype[Any], Sequence[int]]:
    for step in steps:
        dtype, dims = DType[step[1]].numpy if step[0] == "cast" else dtype, dims_after(dims, step)
    return dtype, dims


@dataclass(frozen=True, eq=False)
class StoredProgram:
    """Each tensor is an array under some steps, and each constant is a tensor, by its position, under some more.

    Constants that shared memory, as tied weights do, are views of one tensor, and so share it again when restored.
    """

    text: str
    tensors: Sequence[tuple[Array, Steps]]
    constants: Mapping[str, tuple[int, Steps]]

    def outline(self) -> Program:
        """The program with zeros for its named constants, which takes no memory."""
        kinds = [_type_and_dims(array.dtype, array.shape, steps) for array, steps in self.tensors]
        blanks = {name: _type_and_dims(*kinds[position], steps) for name, (position, steps) in self.constants.items()}
        constants = {name: np.broadcast_to(np.zeros((), dtype), dims) for name, (dtype, dims) in blanks.items()}
        return Program.parse(self.text, constants)

    def restored(self) -> Program:
        tensors: dict[int, Array] = {}  # by address
        for array, steps in self.tensors:
            tensor = np.require(viewed(array, steps), requirements="C")
            if tensor.ctypes.data in tensors:  # passes take constants in the same memory for one
                tensor = tensor.copy()
            tensors[tensor.ctypes.data] = tensor
        dense = list(tensors.values())
        constants = {name: viewed(dense[position], steps) for name, (position, steps) in self.constants.items()}
        return Program.parse(self.text, constants)


@dataclass(frozen=True, eq=False)
class SourcedBuild(Build):
    """A build that can be saved, since it has the program from before the first pass."""

    source: StoredProgram = field(kw_only=True)

    @staticmethod
    def of(build: Build, source: StoredProgram) -> SourcedBuild:
        return SourcedBuild(**{x.name: getattr(build, x.name) for x in fields(Build)}, source=source)
