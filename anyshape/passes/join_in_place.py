"""Have the kernels that make a concat's parts write them side by side, so that nothing is copied.

One part may be left over, such as an input or a resized image, and gets a kernel in the concat's stead. A concat of
parts that lie side by side already, as each but the widest does in a densely connected block, is only a view.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.ir import Instruction, Module, Result
from anyshape.compiler.rewrite import transform
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim
from anyshape.ops import Allocate, Cast, Concat, Dequantize, Fill, Fused, Joined, Reshape, Slice, Transpose, View
from anyshape.ops.region import producer, updated_operand
from anyshape.ops.views import view_chain
from anyshape.passes.shared.outline import Body, with_views
from anyshape.passes.shared.stores import STORES_THROUGH_VIEWS, scattering_views

_SECTOR = 32  # bytes. Parts start at multiples of it, so their vectors stay aligned and no two kernels share a sector


@dataclass(frozen=True)
class _Part:
    """An operand of a concat's group, or else a value that the body of `group` computes."""

    value: Instruction
    group: Instruction | None = None


@dataclass(frozen=True)
class _Place:
    buffer: Allocate
    axis: int
    start: Dim
    size: Dim

    @property
    def _slice(self) -> Slice:
        return Slice.along(self.buffer.dims, self.axis, self.start, self.size)

    def view(self, build: Builder, dims: Dims) -> Instruction:
        x = build(self._slice, build(self.buffer))
        return x if x.dims == dims else build(Reshape(dims), x)

    def folded(self, part: _Part) -> list[Instruction]:
        """The views that a part's producer must store it through: none, if the place can take the producer's dims."""
        base, views = view_chain(part.value)
        reshapes = all(isinstance(view.op, Reshape) for view in views)
        return [] if reshapes and self._slice.shape(self.buffer.shape()).reshaped(base.dims) else views

    def adjoins(self, after: _Place) -> bool:
        return (self.buffer, self.axis, self.start + self.size) == (after.buffer, after.axis, after.start)


def _beneath_casts(x: Instruction) -> tuple[Instruction, list[Instruction]]:
    casts: list[Instruction] = []
    while isinstance(x.op, Cast):
        x, casts = x.inputs[0], [x, *casts]
    return x, casts


def _concat_of(ins: Instruction) -> Instruction | None:
    """The concat that is a group's one result, but for casts."""
    if not (isinstance(ins.op, Fused) and ins.op.kind == "pointwise" and len(ins.shapes) == 1):
        return None
    root = _beneath_casts(ins.op.body.outputs[0])[0]
    return root if isinstance(root.op, Concat) else None


class _Layout:
    """Chooses the places, from the last concat to the first, since later ones tend to hold the earlier ones."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.joins: dict[Instruction, tuple[_Place, list[_Part]]] = {}
        self.places: dict[_Part, _Place] = {}  # where each part is first put
        self.stores: dict[Instruction, dict[int, _Part]] = defaultdict(dict)  # the results of groups that are parts
        self.watched: set[_Part] = set()  # those at which the concat's kernel looked for an fp16 overflow
        counts = accumulate(bool(ins.op.binds) for ins in module.instructions)
        self._stage: dict[Instruction | Allocate, int] = dict(zip(module.instructions, counts))
        for ins in reversed(module.instructions):
            if (concat := _concat_of(ins)) and ins not in self.stores and self._stays_in_kernels(ins):
                assert isinstance(concat.op, Concat)
                self._join(ins, concat.op.axis)

    def _join(self, ins: Instruction, axis: int) -> None:
        parts = self._parts(ins, axis)
        known = [self.places[x] for x in parts if x in self.places]
        if len(known) == len(parts) and all(a.adjoins(b) for a, b in pairwise(known)):
            if known[0].axis == axis and self._stage[known[0].buffer] == self._stage[ins]:
                self.joins[ins] = replace(known[0], size=ins.dims[axis]), parts
            return
        sizes = [x.value.dims[axis] for x in parts]
        step = sym.product(ins.dims[axis + 1 :]) * ins.dtype.size
        if known or len(set(parts)) < len(parts) or not all(sym.divides(_SECTOR, size * step) for size in sizes):
            return
        buffer = Allocate(ins.dtype, ins.dims, len(self.joins))
        places = {x: _Place(buffer, axis, *span) for x, *span in zip(parts, accumulate(sizes, initial=0), sizes)}
        stores = {producer(view_chain(x.value)[0]): x for x in parts if self._can_be_placed(x, places[x], ins)}
        if len(stores) >= max(1, len(parts) - 1):
            self.places.update(places)
            for (maker, at), part in stores.items():
                self.stores[maker][at] = part
            self.joins[ins], self._stage[buffer] = (_Place(buffer, axis, 0, ins.dims[axis]), parts), self._stage[ins]

    def _parts(self, ins: Instruction, axis: int) -> list[_Part]:
        """A part that is itself a concat along that axis gives its own parts."""
        assert isinstance(ins.op, Fused)
        outer, parts = dict(zip(ins.op.body.parameters, ins.inputs)), []
        concat, last_casts = _beneath_casts(ins.op.body.outputs[0])
        for x in concat.inputs:
            source, casts = _beneath_casts(x)
            casts += last_casts
            unchanged = source.dtype == ins.dtype and all(y.dtype in (ins.dtype, ins.dtype.arithmetic) for y in casts)
            if source not in outer or not unchanged:
                parts.append(_Part(x, ins))
                continue
            inner = _concat_of(operand := outer[source])
            nests = inner and inner.op == concat.op and self._stage[operand] == self._stage[ins]
            own = self._parts(operand, axis) if nests else []
            own = own if own and not any(part.group for part in own) else [_Part(operand)]
            if any(y.op == Cast(y.dtype, watched=True) for y in casts):
                self.watched.update(own)
            parts += own
        return parts

    def _can_be_placed(self, part: _Part, place: _Place, concat: Instruction) -> bool:
        """Whether its producer can store it elsewhere, at no loss of speed."""
        base, views = view_chain(part.value)
        ins, at = producer(base)
        if part.group or not (isinstance(ins.op, Fused) and ins.op.kind in STORES_THROUGH_VIEWS):
            return False
        return (
            self._stage[ins] == self._stage[concat]  # the buffer's size is known by then
            and at not in self.stores.get(ins, ())
            and (not place.folded(part) or all(len(self._readers(x)) == 1 for x in (base, *views[:-1])))
            and all(isinstance(view.op, Reshape | Transpose) for view in views)
            and not (scattering_views(part.value) or scattering_views(ins.op.body.outputs[at]))
            and not any(isinstance(x.op, Dequantize) for x in ins.op.body)  # it may become a region
            and not updated_operand(ins, at)
            and self._stays_in_kernels(base)
        )

    def _readers(self, x: Instruction) -> list[Instruction]:
        return [user for user in self.module.users[x] if not isinstance(user.op, Result)]

    def _stays_in_kernels(self, x: Instruction) -> bool:
        """Whether only groups read it. Anything else wants a buffer of its own."""
        return x not in self.module.returned and all(
            isinstance(user.op, Fused) or (isinstance(user.op, View) and self._stays_in_kernels(user))
            for user in self._readers(x)
        )


def join_in_place(module: Module) -> Module:
    if not (layout := _Layout(module)).joins:
        return module
    stores = layout.stores
    folded = {view for own in stores.values() for part in own.values() for view in layout.places[part].folded(part)}
    made: dict[_Part, Instruction] = {}
    renamed: dict[Instruction, Instruction] = {}

    def filled(part: _Part, x: Instruction, body: Body, build: Builder) -> Instruction:
        if part in layout.watched:
            base, views = view_chain(x)
            x = with_views(body, body(Cast(x.dtype, watched=True), base), views)
        return body(Fill(), body.operand(layout.places[part].view(build, x.dims)), x)

    def produce(ins: Instruction, inputs: list[Instruction], build: Builder) -> list[Instruction]:
        assert isinstance(ins.op, Fused)
        body = Body()
        outputs = body.inline(ins.op.body, [body.operand(x) for x in inputs])
        for at, part in sorted(stores[ins].items()):
            outputs[at] = filled(part, with_views(body, outputs[at], layout.places[part].folded(part)), body, build)
        results = body.close(build, ins.op.kind, outputs)
        for at, part in stores[ins].items():
            y, dims = results[at], part.value.dims
            made[part] = y if y.dims == dims else build(Reshape(dims), y)
        return results

    def left_over(part: _Part, build: Builder) -> Instruction:
        body = Body()
        if part.group and isinstance(op := part.group.op, Fused):
            operands = [body.operand(renamed[x]) for x in part.group.inputs]
            (x,) = body.inline(replace(op.body, outputs=(part.value,)), operands)
            x = with_views(body, x, _beneath_casts(op.body.outputs[0])[1])
        else:
            x = body.operand(renamed[part.value])
        return body.close(build, "pointwise", [filled(part, x, body, build)])[0]

    def rewrite(ins: Instruction, inputs: list[Instruction], build: Builder) -> Instruction | list[Instruction] | None:
        renamed.update(zip(ins.inputs, inputs))
        if ins in stores:
            return produce(ins, inputs, build)
        if ins not in layout.joins:
            return inputs[0] if ins in folded else None
        place, parts = layout.joins[ins]
        made.update({part: left_over(part, build) for part in parts if part not in made})
        return build(Joined(place.axis), place.view(build, ins.dims), *(made[part] for part in parts))

    return transform(module, rewrite)
