"""Pointwise ops, gathers, concats and reductions gather into loop kernels.

One backward sweep places each instruction: it joins the kernel of its earliest reader, or else starts a kernel. A
kernel runs where its last member stood, so no cycle can arise. fuse_reduce keeps the kernels that have a reduction,
and fuse_pointwise then makes the rest.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import TypeAlias

from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Constant, Instruction, Module
from anyshape.compiler.shape import Dims
from anyshape.ops import (
    Attention,
    Broadcast,
    Cast,
    Concat,
    Dequantize,
    Elementwise,
    Fused,
    Gather,
    Pad,
    Pointwise,
    Reduce,
    Reshape,
    Update,
    View,
    Window,
)
from anyshape.ops.update import written
from anyshape.ops.views import view_chain
from anyshape.passes.shared.outline import CONTRACTIONS, Cluster, is_repeatable, outline, weighs_windows

_MAX_OPERANDS = 160  # of all members together; this bounds a kernel's code and its arguments
_MAX_PARTS = 16  # of all concats together, since a kernel tests each part for each element
_MAX_DEPTH = 60  # lowering recurses along a chain
_RESHAPE_DEPTH = 12  # what a reshape counts for where it must divide the index, whose size it then multiplies
_STRETCH_DEPTH = 6  # and a broadcast of a size that may or may not be 1, which adds a factor to the index
_STRETCHED_OPERANDS = 8  # what such an operand counts for, since its loads are compiled for each stride
_MAX_COPIES = 4  # how many different elements of one value a kernel may compute for each of its own

Rows: TypeAlias = tuple[Dims, tuple[int, ...]]  # dims, and the axes among them that are reduced


@dataclass(frozen=True)
class _Role:
    """Which element of a value a kernel wants, in row-major order.

    "root" is the one at the same place as the last member's, "element" the one at its place in `rows`, and "row"
    the one for its row of them. "other" is any other, and "repeated" any other that is wanted many times over.
    """

    name: str
    rows: Rows | None = None


_ROOT, _OTHER, _REPEATED = _Role("root"), _Role("other"), _Role("repeated")


@dataclass(eq=False)
class _Kernel:
    position: int
    members: list[Instruction] = field(default_factory=list)
    operands: int = 0
    root: _Role = _ROOT  # what "root" has turned out to mean, once a reduction has joined
    first_read: float = float("inf")  # the position of the earliest kernel that reads one of its results

    def meaning(self, role: _Role) -> _Role:
        return self.root if role == _ROOT else role


def _stretches(ins: Instruction) -> bool:
    """Whether it is a broadcast of a size that may or may not be 1."""
    return isinstance(ins.op, Broadcast) and bool(sym.symbols(*ins.op.steps(ins.inputs[0].dims)))


def _cuts_rows_by_a_symbol(reshape: Instruction) -> bool:
    old, new = reshape.inputs[0].dims, reshape.dims
    if not old or len(new) <= len(old) or isinstance(new[-1], int):
        return False
    return old[-1] != new[-1] and sym.divides(new[-1], old[-1])


@dataclass(frozen=True)
class _Read:
    """A read of a value by a kernel, or by something else (None) that needs it stored."""

    position: int
    kernel: _Kernel | None = None
    role: _Role = _OTHER
    depth: int = 0
    copies: int = 1
    borrowed: bool = False  # it comes through a dequantisation that several kernels repeat, so the bytes are stored

    def through(self, ins: Instruction, operand: int) -> _Read:
        """The read of an operand that reading `ins` comes to."""
        role, depth = self.role, self.depth + 1
        if _stretches(ins):
            depth += _STRETCH_DEPTH
        match ins.op:
            case Reshape() if role in (_OTHER, _REPEATED) and ins.op.regroups(ins.inputs[0].dims):
                depth += _RESHAPE_DEPTH
            case Reshape() if ins.shape.elements != ins.inputs[0].shape.elements:
                # Only a guard says that the counts agree, and a kernel tells its outputs apart by their counts.
                role = _REPEATED if role == _REPEATED else _OTHER
            case Reshape() if _cuts_rows_by_a_symbol(ins):  # a walk along those rows would divide at each element
                role = _REPEATED if role == _REPEATED else _OTHER
            case Elementwise() | Reshape():
                pass
            case Broadcast(dims) if role.name in ("root", "element"):
                pairs = list(zip(ins.inputs[0].dims, dims))
                axes = tuple(axis for axis, (old, new) in enumerate(pairs) if old != new)
                role = _Role("row", (dims, axes)) if all(pairs[axis][0] == 1 for axis in axes) else _REPEATED
            case Broadcast() | Window():
                role = _REPEATED
            case Gather() if operand == 0 or ins.inputs[operand].shape.elements != ins.shape.elements:
                role = _REPEATED
            case _:
                role = _REPEATED if role == _REPEATED else _OTHER
        return replace(self, role=role, depth=depth)


def _parts(members: list[Instruction]) -> int:
    return sum(len(x.inputs) for x in members if isinstance(x.op, Concat))


def _admit(ins: Instruction, reads: list[_Read]) -> _Read | None:
    """How the earliest reader's kernel would read the operands of `ins`, if `ins` may join it."""
    first = min(reads, key=lambda read: read.position)
    if (kernel := first.kernel) is None or any(read.borrowed for read in reads):
        return None
    inside = [read for read in reads if read.kernel is kernel]
    roles = {kernel.meaning(read.role) for read in inside}
    role = next(iter(roles)) if len(roles) == 1 else _REPEATED if _REPEATED in roles else _OTHER
    copies = sum(read.copies for read in inside) if role in (_OTHER, _REPEATED) else 1
    depth = max(read.depth for read in inside)
    if copies > _MAX_COPIES or depth > _MAX_DEPTH or kernel.operands + len(ins.inputs) > _MAX_OPERANDS:
        return None
    if isinstance(ins.op, Concat) and kernel.members and _parts([ins, *kernel.members]) > _MAX_PARTS:
        return None
    in_step = role == _ROOT or (role.rows is not None and role.rows == kernel.root.rows)
    if len(inside) < len(reads) and not in_step:
        return None  # the others need it stored, and this kernel does not visit each element once
    if isinstance(ins.op, Reduce):
        rows = (ins.inputs[0].dims, ins.op.axes)
        if role not in (_ROOT, _Role("row", rows)) or kernel.root.rows not in (None, rows):
            return None
        if kernel.root == _ROOT:
            kernel.root = _Role("row" if role == _ROOT else "element", rows)
        return _Read(kernel.position, kernel, _Role("element", rows), depth)
    if role in (_OTHER, _REPEATED) and _quantizes_reduction(ins):
        return None  # the reduction's kernel is to store bytes
    if role == _REPEATED and isinstance(ins.op, Pointwise) and ins.op.scalar.is_costly and ins.shape.elements != 1:
        return None
    return _Read(kernel.position, kernel, role, depth, copies)


def _are_several_loads(reads: list[_Read]) -> bool:
    kernels = {read.kernel for read in reads}
    return None not in kernels and (len(kernels) > 1 or any(read.borrowed for read in reads))


def _quantizes_reduction(ins: Instruction) -> bool:
    if not (isinstance(ins.op, Cast) and ins.dtype.is_byte):
        return False
    while isinstance((ins := ins.inputs[0]).op, Pointwise | Reshape):
        pass
    return isinstance(ins.op, Reduce)


def _follows_reduction(x: Instruction) -> bool:
    return isinstance(view_chain(x)[0].op, Reduce)


def _window_epilogues(module: Module) -> set[Instruction]:
    """What follows a depthwise convolution element by element, with no other operands than constants."""
    found: set[Instruction] = set()
    for ins in module.instructions:
        variable = [x for x in ins.inputs if not isinstance(view_chain(x)[0].op, Constant)]
        if weighs_windows(ins) or (
            isinstance(ins.op, Elementwise | Reshape) and variable and found.issuperset(variable)
        ):
            found.add(ins)
    return found


def _read_once(ins: Instruction) -> set[int]:
    """The operands of a dot, conv or attention kernel that are read once, so that making them inside costs nothing.

    They are the epilogue's, and attention's queries and computed key ranges.
    """
    if not (isinstance(ins.op, Fused) and ins.op.kind in ("dot", "conv", "attention") and len(ins.shapes) == 1):
        return set()
    body = ins.op.body
    anchor = next(x for x in body.instructions if isinstance(x.op, CONTRACTIONS))
    operands = anchor.inputs
    if isinstance(anchor.op, Attention):
        extras, key_range = anchor.op.split(operands[3:])
        outer = dict(zip(body.parameters, ins.inputs))
        reduced = any(_follows_reduction(outer.get(x, x)) for x in key_range)  # its reductions then share one kernel
        operands = (*operands[1:3], *extras, *(key_range if reduced else ()))
    decoded = [y for x in body.instructions if isinstance(x.op, Dequantize) for y in x.inputs]
    reread = {view_chain(x)[0] for x in (*operands, *decoded)}
    return {at for at, x in enumerate(body.parameters) if x not in reread and len(body.users[x]) == 1}


def _deadlines(module: Module) -> dict[Instruction, int]:
    """For each update, the position of the next of other dims. A state's journal relies on their keeping this order."""
    updates = [(position, ins) for position, ins in enumerate(module.instructions) if isinstance(ins.op, Update)]
    found, deadline = dict[Instruction, int](), len(module.instructions)
    for _, run in groupby(reversed(updates), lambda pair: written(pair[1]).dims):
        positions, alike = zip(*run)
        found |= dict.fromkeys(alike, deadline)
        deadline = positions[-1]
    return found


def _partition(module: Module) -> list[_Kernel]:
    reads: dict[Instruction, list[_Read]] = defaultdict(list)
    for x in module.outputs:
        reads[x].append(_Read(len(module.instructions)))
    kernels, deadlines, epilogues = [], _deadlines(module), _window_epilogues(module)
    for position, ins in reversed(list(enumerate(module.instructions))):
        if isinstance(ins.op, View):
            reads[ins.inputs[0]] += [read.through(ins, 0) for read in reads.pop(ins, [])]
        elif is_repeatable(ins) and _are_several_loads(reads[ins]):
            reads[ins.inputs[0]] += [replace(read, role=_OTHER, borrowed=True) for read in reads.pop(ins)]
        elif isinstance(ins.op, Elementwise | Reduce | Concat | Pad | Gather):
            first = min(reads[ins], key=lambda read: read.position).kernel
            is_parted = ins in epilogues and first and first.root.rows  # from its window, by a norm or a pooling
            if is_parted or not (read := _admit(ins, reads[ins])):
                kernels.append(kernel := _Kernel(position))
                read = _admit(ins, [_Read(position, kernel, _ROOT)]) or _Read(position, kernel)
            assert read.kernel
            read.kernel.members.append(ins)
            read.kernel.operands += sum(_STRETCHED_OPERANDS if _stretches(x) else 1 for x in ins.inputs)
            outside = [other.position for other in reads.pop(ins) if other.kernel is not read.kernel]
            read.kernel.first_read = min([read.kernel.first_read, *outside])
            for operand, x in enumerate(ins.inputs):
                reads[x].append(read if isinstance(ins.op, Reduce) else read.through(ins, operand))
        elif isinstance(ins.op, Update):  # its readers want the whole buffer, so it is always a kernel's root
            kernels.append(_Kernel(position, [ins], len(ins.inputs)))
            kernels[-1].first_read = min(deadlines[ins], *(read.position for read in reads.pop(ins)))
            reads[ins.inputs[0]].append(_Read(position))
            for x in ins.inputs[1:]:
                reads[x].append(_Read(position, kernels[-1], _ROOT, depth=1))
        else:
            if once := _read_once(ins):
                kernels.append(_Kernel(position, [ins], operands=len(ins.inputs)))
            for at, x in enumerate(ins.inputs):
                reads[x].append(_Read(position, kernels[-1] if at in once else None))
    return kernels[::-1]


def _merge_siblings(kernels: list[_Kernel]) -> None:
    """Let a pointwise kernel wait for a later one of the same dims, where nothing needs it sooner."""
    latest: dict[Dims, _Kernel] = {}
    for kernel in kernels:
        if kernel.root == _ROOT and not isinstance(kernel.members[0].op, Fused):
            earlier = latest.get(dims := written(kernel.members[0]).dims)
            if earlier and earlier.first_read > kernel.position and earlier.operands + kernel.operands <= _MAX_OPERANDS:
                kernel.members += earlier.members
                kernel.operands += earlier.operands
                kernel.first_read = min(kernel.first_read, earlier.first_read)
                earlier.members = []
            latest[dims] = kernel


def fuse_reduce(module: Module) -> Module:
    """A softmax, a norm or a pooling, with its neighbours, is one kernel."""
    return outline(module, [Cluster(k.members, "reduce" if k.root.rows else None) for k in _partition(module)])


def fuse_pointwise(module: Module) -> Module:
    kernels = _partition(module)
    _merge_siblings(kernels)
    clusters = []
    for kernel in kernels:
        if kernel.members:
            op = kernel.members[0].op
            kind = op.kind if isinstance(op, Fused) else "reduce" if kernel.root.rows else "pointwise"
            clusters.append(Cluster(kernel.members, kind))
    return outline(module, clusters)
