"""The tensor descriptor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from anyshape.compiler.dtype import DType
from anyshape.errors import InputError
from anyshape.graph import checking
from anyshape.graph.enums import DataType, data_type_of
from anyshape.graph.placement import Layout

if TYPE_CHECKING:
    from anyshape.graph.description import Description

Scalar: TypeAlias = bool | int | float


@dataclass(frozen=True)
class Attributes:
    """What is known of a tensor. Empty dims or strides are unknown ones."""

    name: str = ""
    uid: int | None = None
    dim: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    data_type: DataType = DataType.NOT_SET
    is_virtual: bool = False
    alignment: int | None = None
    value: Scalar | None = None
    is_runtime: bool = False
    ragged_offset: Tensor | None = None
    ragged_offset_multiplier: int = 1

    @property
    def dtype(self) -> DType:
        dtype = self.data_type.value
        assert isinstance(dtype, DType)
        return dtype

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.dim, self.stride)


class Tensor:
    """A tensor of a graph, made by `Graph.tensor` or by a node. Setters return the tensor, and undo a build."""

    def __init__(self, graph: Description, number: int) -> None:
        self._graph, self._number = graph, number
        self._stated = Attributes()
        self._known = self._stated  # with what the graph has inferred too

    def _set(self, **changes: Any) -> Tensor:
        if (stated := replace(self._stated, **changes)) != self._stated:
            self._stated = self._known = stated
            self._graph._changed()
        return self

    def __str__(self) -> str:
        stated = self._stated
        if stated.name:
            return f"tensor '{stated.name}'"
        return f"tensor #{self._number}" if stated.uid is None else f"tensor with uid {stated.uid}"

    def __repr__(self) -> str:
        return f"<{self}: {self.get_data_type().name}{self.get_dim()}>"

    def get_name(self) -> str:
        return self._stated.name

    def set_name(self, name: str) -> Tensor:
        return self._set(name=checking.text(name, "a tensor's name"))

    def get_uid(self) -> int | None:
        return self._known.uid

    def has_uid(self) -> bool:
        return self._known.uid is not None

    def set_uid(self, uid: int) -> Tensor:
        return self._set(uid=checking.integer(uid, f"the uid of {self}"))

    def clear_uid(self) -> Tensor:
        return self._set(uid=None)

    def get_dim(self) -> list[int]:
        return list(self._known.dim)

    def set_dim(self, dim: Sequence[int]) -> Tensor:
        return self._set(dim=checking.integers(dim, f"the dims of {self}", least=1))

    def get_volume(self) -> int:
        return math.prod(self._known.dim)

    def get_stride(self) -> list[int]:
        return list(self._known.stride)

    def set_stride(self, stride: Sequence[int]) -> Tensor:
        return self._set(stride=checking.integers(stride, f"the strides of {self}", least=0))

    def get_data_type(self) -> DataType:
        return self._known.data_type

    def set_data_type(self, data_type: Any) -> Tensor:
        chosen, value = data_type_of(data_type), self._stated.value
        return self._set(data_type=chosen) if value is None else self._hold(value, chosen, self._stated.is_runtime)

    def get_is_virtual(self) -> bool:
        return self._stated.is_virtual

    def set_is_virtual(self, is_virtual: bool) -> Tensor:
        return self._set(is_virtual=checking.flag(is_virtual, "is_virtual"))

    def set_output(self, output: bool) -> Tensor:
        return self.set_is_virtual(not checking.flag(output, "the argument of set_output"))

    def get_alignment(self) -> int:
        return self._stated.alignment or 16

    def set_alignment(self, alignment: int) -> Tensor:
        """Promise that the buffer's address is a multiple of so many bytes. Each execution checks it."""
        return self._set(alignment=checking.integer(alignment, f"the alignment of {self}", least=1))

    # Ragged tensors

    def get_ragged_offset(self) -> Tensor | None:
        return self._stated.ragged_offset

    def has_ragged_offset(self) -> bool:
        return self._stated.ragged_offset is not None

    def set_ragged_offset(self, offset: Tensor | None) -> Tensor:
        """`offset` holds the element at which each sequence of the batch starts, and then where the last one ends."""
        return self._set(ragged_offset=None if offset is None else self._graph._own(offset, "a ragged offset"))

    def get_ragged_offset_multiplier(self) -> int:
        return self._stated.ragged_offset_multiplier

    def set_ragged_offset_multiplier(self, multiplier: int) -> Tensor:
        return self._set(ragged_offset_multiplier=checking.integer(multiplier, "the multiplier", least=1))

    # Scalars. A value alone is a compile-time constant; with the run-time flag, it is a parameter's default.

    def set_value(self, value: Scalar, data_type: Any = None) -> Tensor:
        """Make this a compile-time constant of the given type, or else its own, or else the value's."""
        chosen = data_type_of(data_type)
        return self._hold(value, chosen if chosen.value else self._stated.data_type, is_runtime=False)

    set_compile_time_constant = set_value

    def _hold(self, value: object, data_type: DataType, is_runtime: bool) -> Tensor:
        if math.prod(self._stated.dim) != 1:
            raise InputError(f"{self} has dims {list(self._stated.dim)}, but only a scalar can hold a value")
        if not data_type.value:
            plain = {bool: DataType.BOOLEAN, int: DataType.INT64}.get(type(value), DataType.FLOAT)
            data_type = data_type_of(value.dtype) if isinstance(value, np.generic) else plain
        assert data_type.value
        held = checking.scalar(value, data_type.value, f"the value of {self}").item()
        return self._set(value=held, data_type=data_type, is_runtime=is_runtime, dim=self._stated.dim or (1,))

    def clear_value(self) -> Tensor:
        return self._set(value=None)

    def set_as_runtime_parameter(self) -> Tensor:
        return self._set(value=None, is_runtime=True)

    def set_is_pass_by_value(self, is_pass_by_value: bool) -> Tensor:
        return self._set(is_runtime=checking.flag(is_pass_by_value, "is_pass_by_value"))

    def get_is_pass_by_value(self) -> bool:
        return self._stated.is_runtime or self._stated.value is not None

    def get_is_runtime_pass_by_value(self) -> bool:
        return self._stated.is_runtime

    def get_has_compile_time_constant(self) -> bool:
        return self.get_compile_time_constant() is not None

    def get_compile_time_constant(self) -> Scalar | None:
        return None if self._stated.is_runtime else self._stated.value

    def get_pass_by_value(self) -> Scalar | None:
        return self._stated.value if self._stated.is_runtime else None

    def get_value_variant(self) -> Scalar | None:
        return self._stated.value
