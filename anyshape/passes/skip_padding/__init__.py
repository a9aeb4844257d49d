"""Compute only the tokens that a mask marks as live, and give zeros at the padded places.

A tensor of `[batch, seq]` tokens becomes one of `[1, count]`. An op that has no packed form reads its operands in the
padded one. Every value is thus on offer in both forms, and the form that nothing reads is dead code.
"""

from __future__ import annotations

from dataclasses import replace

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.pipeline import Pass
from anyshape.compiler.rewrite import Rewriter
from anyshape.compiler.symbolic import Symbol
from anyshape.ops import Attention, Broadcast, Dot, Gather, Pad, Reshape, Slice
from anyshape.ops.tracing import Tensor, Tracer
from anyshape.ops.views import replaced
from anyshape.passes.simplify import RULES as SIMPLIFICATIONS
from anyshape.passes.skip_padding.attention import packed_attention
from anyshape.passes.skip_padding.axes import Tokens
from anyshape.passes.skip_padding.flow import Flow
from anyshape.passes.skip_padding.packing import Packing, laid_over


def _count_symbol(module: Module, most: sym.Bound) -> Symbol:
    taken, name = {symbol.name for ins in module.walk() for symbol in (*ins.shape.symbols, *ins.op.binds)}, "tokens"
    while name in taken:
        name += "_"
    return Symbol(name, 0, most)


class _Padded:
    """A copy of a module under construction, which knows the live places of its outputs."""

    def __init__(self, module: Module, mask: str) -> None:
        self.flow, self.tracer = Flow(module, mask), Tracer.on(Rewriter(SIMPLIFICATIONS, module))
        self.copies = {x: Tensor(self.tracer, x) for x in module.parameters}  # right at the live places, at least
        self.live = self.copies[self.flow.mask].cast(DType.bool)

    def padded(self, x: Instruction) -> Tensor:
        return self.copies[x]

    def copy(self, ins: Instruction) -> Tensor:
        return Tensor(self.tracer, self.tracer.build.copy(ins, [self.padded(x).ins for x in ins.inputs]))

    def live_places(self, x: Instruction) -> Tensor:
        """A place is padded if it is a padded token's, or lies in a row that picked one."""
        role, found = self.flow.roles[x], self.tracer.full(x.dims, True, DType.bool)
        if role.tokens:
            return laid_over(self.live, x.dims, role.tokens)
        if self.flow.batch == 1 or x.dims[:1] == (self.flow.batch,):
            for pick in role.picks:
                found &= self._picks_live(pick).reshape((self.flow.batch, *(1,) * len(x.dims))[: len(x.dims)])
        return found

    def _picks_live(self, pick: Instruction) -> Tensor:
        x, tokens = pick.inputs[0], self.flow.roles[pick.inputs[0]].tokens
        assert tokens
        if isinstance(pick.op, Slice):
            return self.live.slice(1, pick.op.starts[next(iter(tokens.seqs)).axis], 1)
        picked = self.tracer(pick.op, laid_over(self.live, x.dims, tokens), *map(self.padded, pick.inputs[1:]))
        return picked.reduce("min", range(1, picked.rank))


class _Packed(_Padded):
    def __init__(self, module: Module, mask: str) -> None:
        super().__init__(module, mask)
        self.packing = Packing(self.live, _count_symbol(module, sym.upper(self.live.elements)))
        self._packed: dict[Instruction, Tensor] = {}

    def padded(self, x: Instruction) -> Tensor:
        return self.copies.get(x) or self._unpacked(x)

    def packed(self, x: Instruction, tokens: Tokens) -> Tensor:
        return self._packed.get(x) or self.packing.pack(self.copies[x], tokens)

    def _unpacked(self, x: Instruction, slots: Tensor | None = None) -> Tensor:
        tokens = self.flow.roles[x].tokens
        assert tokens
        return self.packing.unpack(self.packed(x, tokens), x.dims, tokens, slots)

    def output(self, x: Instruction) -> Tensor:
        return self._unpacked(x) if self.flow.roles[x].tokens else self.live_places(x).where(self.padded(x), 0)

    def add(self, ins: Instruction) -> None:
        role, self.tracer.build.nodes = self.flow.roles[ins], ins.nodes
        if role.tokens and role.tokens.is_packable and isinstance(ins.op, Attention):
            self._packed[ins] = self._attention(ins, ins.op, role.tokens)
        elif role.tokens and role.packs:
            self._packed[ins] = self._on_packed(ins, role.tokens)
        if ins in role.picks and isinstance(ins.op, Slice):
            self.copies[ins] = self._one_place(ins.inputs[0], ins.op)
        elif role.clean or ins not in self._packed:
            self.copies[ins] = self.copy(ins)

    def _attention(self, ins: Instruction, op: Attention, tokens: Tokens) -> Tensor:
        if self.flow.roles[ins].packs:
            qkv, extras = [self.packed(x, tokens) for x in ins.inputs[:3]], [self.padded(x).ins for x in ins.inputs[3:]]
            if result := packed_attention(op, qkv, extras, tokens, self.packing):
                return result
        return self.packing.pack(self.copy(ins), tokens)

    def _one_place(self, x: Instruction, op: Slice) -> Tensor:
        """Unpack no more than the place that a slice takes."""
        tokens = self.flow.roles[x].tokens
        assert tokens
        (seq,) = tokens.seqs
        place = self._unpacked(x, self.packing.slots.slice(1, op.starts[seq.axis], 1))
        return self.tracer(replace(op, starts=replaced(op.starts, seq.axis, 0)), place)

    def _on_packed(self, ins: Instruction, tokens: Tokens) -> Tensor:
        op = ins.op
        if isinstance(op, Reshape | Broadcast | Slice):
            op = replace(op, dims=tokens.resized(ins.dims, 1, self.packing.count))
        operands = [(x, self._as_operand(ins, position, tokens)) for position, x in enumerate(ins.inputs)]
        return self.tracer(op, *(self.packed(x, own) if own else self.copies[x] for x, own in operands))

    def _as_operand(self, ins: Instruction, position: int, tokens: Tokens) -> Tokens | None:
        """Where the result's tokens lie in an operand, which need not differ between them."""
        if own := self.flow.roles[ins.inputs[position]].tokens:
            return own
        match ins.op:
            case Dot():
                return tokens.without([ins.shape.rank - 2, ins.shape.rank - 1])
            case Gather(first) if position and not self.flow.roles[ins.inputs[0]].tokens:
                return tokens.moved(lambda axis: axis - first)
            case Gather() | Pad():
                return None
        return tokens


def skip_padding(module: Module, mask: str) -> Module:
    packed = _Packed(module, mask)
    for ins in module.instructions:
        packed.add(ins)
    return packed.tracer.finish([packed.output(x) for x in module.outputs])


def live_places(module: Module, mask: str) -> Module:
    """A module with the same inputs, whose outputs are true where `skip_padding` keeps the original's."""
    padded = _Padded(module, mask)
    for ins in module.instructions:
        padded.copies[ins] = padded.copy(ins)
    return padded.tracer.finish([padded.live_places(x) for x in module.outputs])


def skip_padding_pass(mask: str | None) -> Pass | None:
    if mask is None:
        return None
    return Pass("skip_padding", lambda program: program.with_main(skip_padding(program.main, mask)))
