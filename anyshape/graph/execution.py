"""One execution: checking a variant pack and its overrides, and only then running a plan on them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from anyshape.api.model import Model
from anyshape.compiler.dtype import DType
from anyshape.errors import InputError
from anyshape.graph import checking
from anyshape.graph.buffers import Buffer, borrow, host_buffer
from anyshape.graph.description import Description
from anyshape.graph.lowering import is_viewed, port_name
from anyshape.graph.placement import Layout
from anyshape.graph.repacking import Placement, Repacker
from anyshape.graph.tensor import Tensor
from anyshape.targets.gpu.runtime.executable import stream_handle


class Call:
    """A checked call. Making one writes to none of the caller's buffers."""

    def __init__(
        self,
        graph: Description,
        ports: Model,
        repacker: Repacker,
        variant_pack: Mapping[Any, Any],
        overrides: Sequence[Any],
        stream: Any = None,
    ) -> None:
        self._graph, self._repacker, self._by_uid = graph, repacker, graph.get_tensors_by_uid()
        if stream is not None and not repacker.gpu:
            raise InputError(f"the {ports.target} target has no streams: leave `stream` out")
        self._stream, self._repacks = None if stream is None else stream_handle(stream), False
        self._values = self._entries(variant_pack)
        self._layouts = self._overrides(*overrides)
        owners = {port_name(x, part): (x, part) for x in graph._tensors for part in ("", "lengths", "dims")}
        self._outputs = [self._place(owners[port.name][0], written=True) for port in ports.outputs]
        self._inputs = [self._input(*owners[port.name], len(port.dims)) for port in ports.inputs]

    def run(self, plan: Model) -> None:
        repacker = self._repacker
        outputs = [x.buffer.shaped(*x.port_dims) if x.is_direct else repacker.blank(x) for x in self._outputs]
        plan.run([x.operand() for x in self._inputs], out=[y.operand() for y in outputs], stream=self._stream)
        if self._stream is not None and (self._repacks or not all(x.is_direct for x in self._outputs)):
            plan.synchronize()  # the packed copies go back to a pool that knows nothing of the stream
        for packed, place in zip(outputs, self._outputs):
            if not place.is_direct:
                repacker.scatter(packed, place)

    def _ready(self, place: Placement) -> Placement:
        """Wait until the repacker, which works on the default stream, may read what the caller's stream writes."""
        if self._stream is not None and (gpu := self._repacker.gpu):
            with gpu.entered():
                gpu.synchronize(self._stream)
            self._repacks = True
        return place

    def _tensor(self, key: object, where: str) -> Tensor:
        if isinstance(key, Tensor):
            return self._graph._own(key, f"a key of {where}")
        if (uid := checking.integer(key, f"a key of {where} that is not a tensor")) not in self._by_uid:
            raise InputError(f"{where} has the uid {uid}, but the graph's uids are {sorted(self._by_uid)}")
        return self._by_uid[uid]

    def _entries(self, variant_pack: Mapping[Any, Any]) -> dict[Tensor, Any]:
        if not isinstance(variant_pack, Mapping):
            raise InputError(f"the variant pack must be a dict by uid or tensor, not {type(variant_pack).__name__}")
        values = {self._tensor(key, "the variant pack"): value for key, value in variant_pack.items()}
        if len(values) != len(variant_pack):
            raise InputError("the variant pack names a tensor twice")
        for tensor in values:
            if tensor.get_is_virtual():
                raise InputError(f"{tensor} is virtual, so it takes no buffer: call set_output(True) before building")
            if tensor.get_has_compile_time_constant():
                raise InputError(f"{tensor} is a compile-time constant, so the variant pack cannot set it")
        return values

    def _overrides(self, *given: Any) -> dict[Tensor, Layout]:
        names = ("override_uids", "override_shapes", "override_strides")
        uids, shapes, strides = ([] if x is None else checking.items(x, name) for x, name in zip(given, names))
        if len(uids) != len(shapes) or (given[2] is not None and len(strides) != len(uids)):
            raise InputError(f"{', '.join(names)} have {len(uids)}, {len(shapes)} and {len(strides)} items")
        if uids and not self._graph.is_override_shape_enabled():
            raise InputError("overrides need a graph that is built with is_override_shape_enabled=True")
        layouts = {}
        for at, (uid, shape) in enumerate(zip(uids, shapes)):
            if (tensor := self._tensor(uid, "override_uids")) in layouts:
                raise InputError(f"override_uids names {tensor} twice")
            dims, declared = checking.integers(shape, f"the dims of {tensor}", least=1), tensor._known.layout
            if len(dims) != len(declared.dims) or any(a > b for a, b in zip(dims, declared.dims)):
                raise InputError(f"the override of {tensor}, {list(dims)}, is not within its dims {tensor.get_dim()}")
            steps = checking.integers(strides[at], f"the strides of {tensor}", least=0) if strides else ()
            layouts[tensor] = Layout(dims, steps) if strides else Layout.packed(dims, declared.order)
        return layouts

    def _layout(self, tensor: Tensor) -> Layout:
        return self._layouts.get(tensor) or tensor._known.layout

    def _input(self, tensor: Tensor, part: str, rank: int) -> Buffer:
        known = tensor._known
        if part == "dims":  # it has no elements, so it lies with an output, where a stream need not wait for it
            return replace(self._outputs[0].buffer, dtype=DType.u8, shape=(0, *self._layout(tensor).dims[1 - rank :]))
        if part == "lengths":
            return host_buffer(np.array([length for _, length in self._sequences(tensor)], np.int32))
        if known.is_runtime and isinstance(value := self._values.get(tensor, known.value), int | float | np.generic):
            return host_buffer(checking.scalar(value, known.dtype, f"the value of {tensor}").reshape(known.dim))
        place = self._place(tensor, written=False)
        if is_viewed(known, self._graph.is_override_shape_enabled()):
            return place.buffer
        return place.buffer.shaped(*place.port_dims) if place.is_direct else self._repacker.gather(self._ready(place))

    def _place(self, tensor: Tensor, *, written: bool) -> Placement:
        if tensor not in self._values:
            raise InputError(f"the variant pack lacks {tensor} (uid {tensor.get_uid()})")
        known, layout, who = tensor._known, self._layout(tensor), str(tensor)
        if tensor in self._layouts:
            layout.check(f"the override of {who}", written=written, ragged=tensor.has_ragged_offset())
        sequences, span = None, layout.span
        if known.ragged_offset:
            sequences = self._sequences(tensor)
            span = max((start + layout.sequence(length).span for start, length in sequences if length), default=0)
        value, gpu = self._values[tensor], self._repacker.gpu
        buffer = borrow(value, who, known.dtype, None if sequences else layout, span, written, gpu, self._stream or 0)
        if buffer.address % (known.alignment or 1):
            raise InputError(f"the buffer for {who} is not aligned to {known.alignment} bytes")
        return Placement(buffer, layout, known.layout.order, sequences)

    def _sequences(self, tensor: Tensor) -> list[tuple[int, int]]:
        """The start and length of each. The host reads the offsets, since it must check the buffer against them."""
        known, layout = tensor._known, self._layout(tensor)
        assert known.ragged_offset
        layout.check(str(tensor), written=False, ragged=True)
        offsets = self._ready(self._place(known.ragged_offset, written=False))
        table = self._repacker.read(offsets)[: layout.dims[0] + 1].tolist()
        starts, step = [offset * known.ragged_offset_multiplier for offset in table], layout.strides[2]
        lengths = [-((start - end) // step) for start, end in pairwise(starts)]
        rising = starts == sorted(starts) and 0 <= starts[0] <= starts[-1] < 1 << 56
        if len(lengths) != layout.dims[0] or not rising or max(lengths) > layout.dims[2]:
            raise InputError(
                f"{tensor} needs {layout.dims[0] + 1} ragged offsets that rise from 0 or more, by at most "
                f"{layout.dims[2]} tokens of {step} elements, but has {starts}"
            )
        return list(zip(starts, lengths))
