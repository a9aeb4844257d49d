"""Moving instructions into the bodies of fused groups."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Constant, Instruction, Module, Op, Parameter, merged_nodes
from anyshape.ops import (
    Attention,
    Broadcast,
    Cast,
    Conv,
    Dequantize,
    Dot,
    Fused,
    Iota,
    Pointwise,
    Reduce,
    Sizes,
    View,
    Window,
)
from anyshape.ops.folding import uniform_value
from anyshape.ops.views import view_chain

CONTRACTIONS = (Dot, Conv, Attention)


def is_free(ins: Instruction) -> bool:
    """Whether a kernel can make this value out of nothing, so that each has its own copy."""
    return isinstance(ins.op, Iota | Sizes) or (isinstance(ins.op, Constant) and ins.shape.elements == 1)


def _is_count(ins: Instruction) -> bool:
    """Whether it is one size as a float, such as a mean's divisor, which is not worth a launch."""
    return isinstance(ins.op, Cast) and isinstance(view_chain(ins.inputs[0])[0].op, Sizes) and ins.shape.elements == 1


def dequantizes(ins: Instruction) -> bool:
    """Whether it only widens, shifts or scales bytes, which each of its readers had better load for itself."""
    for _ in range(4):  # more steps than any dequantisation takes; a longer chain is not walked again for each member
        if ins.op in (Pointwise("sub"), Pointwise("mul")) and uniform_value(ins.inputs[1]) is not None:
            ins = ins.inputs[0]
    return isinstance(ins.op, Cast) and ins.dtype.is_float and ins.inputs[0].dtype.is_byte


def is_repeatable(ins: Instruction) -> bool:
    """Whether each kernel that reads it had better compute it for itself."""
    return dequantizes(ins) or _is_count(ins)


def rounds_to_codes(ins: Instruction) -> bool:
    """Whether it is the step of a quantisation that rounds."""
    return ins.op == Pointwise("round") or (isinstance(ins.op, Cast) and ins.dtype.is_fp8)


def is_byte_product(ins: Instruction) -> bool:
    return isinstance(ins.op, Dot | Conv) and ins.inputs[0].dtype.is_byte


def unscaled_product(x: Instruction) -> Instruction | None:
    """The product of bytes whose sums `x` is, with no more than a bias and zero points applied."""
    if isinstance(x.op, Cast):
        (x,) = x.inputs
    while x.dtype.is_integer and x.op in (Pointwise("add"), Pointwise("sub")):
        x = x.inputs[0]
    return x if is_byte_product(x) else None


def weighs_windows(ins: Instruction) -> bool:
    """Whether it is a depthwise convolution, written as a reduction."""
    match ins:
        case Instruction(Reduce("add"), [Instruction(Pointwise("mul"), [x, weights])]) if x is not weights:
            return isinstance((x.inputs[0] if isinstance(x.op, Cast) else x).op, Window)
    return False


def matrix_operands(ins: Instruction) -> tuple[Instruction, ...]:
    """The operands that go to the matrix units."""
    return ins.inputs[: 3 if isinstance(ins.op, Attention) else 2] if isinstance(ins.op, CONTRACTIONS) else ()


def is_one_matrix(x: Instruction) -> bool:
    """Whether its whole batch repeats the same matrix."""
    return all(dim == 1 or stride == 0 for dim, stride in zip(x.dims[:-2], x.shape.strides))


def repeated_constant(x: Instruction, rank: int) -> Array | None:
    """The constant that gives `x` its last `rank` dims and is repeated along the others."""
    source = x.inputs[0] if isinstance(x.op, Broadcast) else x
    if isinstance(source.op, Constant) and source.dims == (1,) * (x.shape.rank - rank) + x.dims[-rank:]:
        return source.op.value
    return None


def repeated(build: Builder, value: Array, like: Instruction) -> Instruction:
    """A constant with the dims of `like`, but for its own last one."""
    constant, dims = build.constant(value), (*like.dims[:-1], value.shape[-1])
    return constant if constant.dims == dims else build(Broadcast(dims), constant)


def with_views(build: Builder, x: Instruction, views: Iterable[Instruction]) -> Instruction:
    for view in views:
        x = build.copy(view, [x])
    return x


class Body(Builder):
    """Builds the body of a fused group, making a parameter of each outer value that it reads."""

    def __init__(self) -> None:
        super().__init__()
        self._operands: dict[Instruction, Instruction] = {}

    def operand(self, outer: Instruction) -> Instruction:
        if outer not in self._operands:
            self._operands[outer] = self.parameter("", outer.shape)
        return self._operands[outer]

    def close(self, build: Builder, kind: str, outputs: Sequence[Instruction]) -> list[Instruction]:
        """Add the group to the outer module, without the operands that turned out unused, and return its results."""
        draft = self.finish(outputs)
        used = {outer: x for outer, x in self._operands.items() if draft.uses(x)}
        final = Builder()
        named = {x: final.parameter(f"x{number}", x.shape) for number, x in enumerate(used.values())}
        body = final.finish(final.inline(replace(draft, parameters=tuple(named)), list(named.values())))
        return build.results(build(Fused(kind, body), *used))


@dataclass(eq=False)
class Cluster:
    """Instructions that run together, where the last of them stood. With no `kind` they only move there.

    A body takes in the views and free values that its members need, and the dequantisations that are in no cluster.
    """

    members: list[Instruction]
    kind: str | None = None


def outline(module: Module, clusters: Iterable[Cluster]) -> Module:
    """Replace each cluster by a fused group. No instruction outside a cluster may need it before its last member."""
    position = {ins: number for number, ins in enumerate(module.instructions)}
    home = {ins: cluster for cluster in clusters for ins in cluster.members}
    for cluster in set(home.values()):
        cluster.members.sort(key=position.__getitem__)
    build = Builder(module.guards)
    build.parameters = list(module.parameters)
    new = {x: x for x in module.parameters}

    def outer(x: Instruction) -> Instruction:
        base, views = view_chain(x)
        if base not in new:  # a constant, a free value or a later result
            new[base] = build.copy(base, [new[y] for y in base.inputs])
        return with_views(build, new[base], views)

    def inside(body: Body, inner: dict[Instruction, Instruction], x: Instruction, reread: bool = False) -> Instruction:
        base, views = view_chain(x)
        if base in inner:
            return with_views(body, inner[base], views)
        is_load = isinstance(base.op, Dequantize) or (is_repeatable(base) and not reread)
        if is_free(base) or (is_load and base not in home):
            return with_views(body, body.copy(base, [inside(body, inner, y) for y in base.inputs]), views)
        return body.operand(outer(x))

    for ins in module.instructions:
        cluster = home.get(ins) or Cluster([ins])
        if (
            isinstance(ins.op, View)
            or not (ins.inputs or ins.op.binds or ins in home)
            or ins is not cluster.members[-1]
        ):
            continue
        if cluster.kind is None:
            for member in cluster.members:
                new[member] = build.copy(member, [outer(x) for x in member.inputs])
            continue
        body, inner, members = Body(), dict[Instruction, Instruction](), set(cluster.members)
        for member in cluster.members:
            matrices, body.nodes = matrix_operands(member), member.nodes
            inner[member] = _absorb(body, member.op, [inside(body, inner, x, x in matrices) for x in member.inputs])
        escaping = [x for x in reversed(cluster.members) if _escapes(module, x, members)] or cluster.members[-1:]
        build.nodes = merged_nodes(cluster.members)
        new.update(zip(escaping, body.close(build, cluster.kind, [inner[x] for x in escaping])))
    return build.finish(map(outer, module.outputs))


def _absorb(body: Body, op: Op, operands: list[Instruction]) -> Instruction:
    assert not isinstance(op, Parameter)
    if isinstance(op, Fused):
        (result,) = body.inline(op.body, operands)
        return result
    return body(op, *operands)


def _escapes(module: Module, x: Instruction, members: set[Instruction]) -> bool:
    pending = [x]
    while pending:
        if (x := pending.pop()) in module.returned:
            return True
        for user in module.users[x]:
            if isinstance(user.op, View):
                pending.append(user)
            elif user not in members:
                return True
    return False
