"""Follow the tokens through a graph, and refuse it if a padded one can reach a live one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np

from anyshape.compiler.ir import Instruction, Module, parameter_name
from anyshape.errors import InputError, ModelError
from anyshape.ops import (
    Attention,
    Broadcast,
    Concat,
    Constant,
    Conv,
    Cumulative,
    Dot,
    Elementwise,
    Gather,
    Iota,
    Pad,
    Pointwise,
    Reduce,
    Reshape,
    Slice,
    TopK,
    Transpose,
    Window,
)
from anyshape.passes.skip_padding.axes import Digit, Tokens, merged, repeated_axes
from anyshape.passes.skip_padding.probe import Probe


@dataclass(frozen=True)
class Role:
    """What an instruction is to the tokens."""

    tokens: Tokens | None = None
    clean: bool = True  # even its padded places can be had without computing the padded tokens, so any op may read it
    packs: bool = False  # its op may run on packed operands
    picks: frozenset[Instruction] = frozenset()  # those upstream that take one token of each row, live or not


def _touched_axes(ins: Instruction) -> set[int] | None:
    """For an op that leaves the other axes as they are, those along which it moves or combines elements."""
    changed = {axis for axis, (old, new) in enumerate(zip(ins.inputs[0].dims, ins.dims)) if old != new}
    match ins.op:
        case Elementwise() | Broadcast() | Reduce():
            return changed
        case Slice(starts, steps):
            return changed | {axis for axis, cut in enumerate(zip(starts, steps)) if cut != (0, 1)}
        case Pad(before):
            return changed | {axis for axis, amount in enumerate(before) if amount != 0}
        case Concat(axis) | Window(axis):
            return {axis}
        case Cumulative() | TopK():
            return {ins.shape.rank - 1}
    return None


def _counted_axis(index: Instruction) -> int | None:
    """The axis along which an index counts up from zero, if that is all that it does."""
    line = index.inputs[0] if isinstance(index.op, Broadcast) else index
    axes = [axis for axis, dim in enumerate(line.dims) if dim != 1]
    base = (line.inputs[0] if isinstance(line.op, Reshape) else line).op
    counts = isinstance(base, Constant) and np.array_equal(base.value.ravel(), np.arange(base.value.size))
    return axes[0] if len(axes) == 1 and (counts or isinstance(base, Iota)) else None


def find_mask(module: Module, name: str) -> Instruction:
    inputs = {parameter_name(x): x for x in module.parameters}
    if name not in inputs:
        raise InputError(f"skip_padding names '{name}', which is no input. The inputs are: {', '.join(inputs)}")
    if (mask := inputs[name]).shape.rank != 2 or mask.dims[1] in (0, 1) or mask.dims[0] == 0:
        raise InputError(
            f"skip_padding needs a mask of [batch, seq] with room for padding, but '{name}' is {mask.shape}"
        )
    return mask


class Flow:
    """The role of each instruction. The tokens start in the inputs whose dims begin with the mask's."""

    def __init__(self, module: Module, name: str) -> None:
        self.mask = find_mask(module, name)
        self.batch, self.seq = self.mask.dims
        self.tokens = Tokens(None if self.batch == 1 else Digit(0, self.batch), frozenset([Digit(1, self.seq)]))
        sources = [x for x in module.parameters if x is not self.mask and x.dims[:2] == self.mask.dims]
        if not sources:
            raise ModelError(
                f"skip_padding found no tokens: no other input's dims begin with those of '{name}', "
                f"{list(self.mask.dims)}. If some do under other names, rename them with `input_dims`"
            )
        self._probe = Probe(module, self.mask)
        self.roles = {x: Role(self.tokens, not x.dtype.is_float) if x in sources else Role() for x in module.parameters}
        for ins in module.instructions:
            picks = frozenset[Instruction]().union(*(self.roles[x].picks for x in ins.inputs))
            role = self._role(ins) if any(self.roles[x].tokens for x in ins.inputs) else Role()
            if picks and role.tokens:
                self._refuse(ins, "gives every token a value from one place, which may be padded")
            self.roles[ins] = replace(role, picks=role.picks | picks)
        for x in module.outputs:
            if (tokens := self.roles[x].tokens) and not tokens.is_packable:
                self._refuse(x, "gives an output for each pair of tokens")

    def _refuse(self, ins: Instruction, reason: str) -> NoReturn:
        nodes = ", ".join(f"'{node}'" for node in ins.nodes) or f"'{ins.op.mnemonic}'"
        raise ModelError(
            f"cannot skip the padding that '{parameter_name(self.mask)}' marks, since padded tokens may affect live "
            f"ones: node{'s' * (len(ins.nodes) > 1)} {nodes} {reason}"
        )

    def _role(self, ins: Instruction) -> Role:
        if isinstance(ins.op, Attention):
            return self._attention(ins)
        if tokens := self._tokenwise(ins):
            return Role(tokens, self._stays_clean(ins), tokens.is_packable and self._packs(ins, tokens))
        if all(self.roles[x].clean for x in ins.inputs):
            return Role(self._after_mixing(ins))
        if self._is_masked_sum(ins):
            return Role()
        if self._is_pick(ins):
            return Role(picks=frozenset([ins]))
        operands = " and ".join(str(list(x.dims)) for x in ins.inputs if not self.roles[x].clean)
        self._refuse(ins, f"mixes or moves tokens that are not masked ({ins.op.mnemonic} of {operands})")

    def _tokenwise(self, ins: Instruction) -> Tokens | None:
        """The result's tokens, if each of its elements is made from its own tokens alone."""
        given, last = [self.roles[x].tokens for x in ins.inputs], ins.shape.rank - 1
        match ins.op, given:
            case Reshape(dims), [Tokens() as tokens]:
                return tokens.mapped(lambda digit: digit.reshaped(ins.inputs[0].dims, dims))
            case Transpose(order), [Tokens() as tokens]:
                return tokens.moved(order.index)
            case Dot(), [a, b]:
                return None if (a and last in a.axes) or (b and last - 1 in b.axes) else merged(given)
            case Gather(axis), _:
                return self._gathered(ins, axis)
        touched, result = _touched_axes(ins), merged(given)
        return result if result and touched is not None and touched.isdisjoint(result.axes) else None

    def _gathered(self, ins: Instruction, first: int) -> Tokens | None:
        data, *indices = ins.inputs
        rank, counted = indices[0].shape.rank, [_counted_axis(index) for index in indices]

        def destination(axis: int) -> int | None:
            if not first <= axis < first + len(indices):
                return axis if axis < first else axis + rank - len(indices)
            along = counted[axis - first]
            return first + along if along is not None and indices[0].dims[along] == data.dims[axis] else None

        parts = [tokens.moved(lambda axis: first + axis) for x in indices if (tokens := self.roles[x].tokens)]
        if tokens := self.roles[data].tokens:
            if not (moved := tokens.moved(destination)):
                return None
            # A token that looks up something for every place, as in relative attention, makes a matrix of pairs.
            others = [axis for axis in range(first, first + rank) if axis not in moved.axes]
            pairs = {Digit(axis, self.seq) for axis in others if ins.dims[axis] == self.seq and len(indices) > 1}
            parts.append(replace(moved, seqs=moved.seqs | pairs))
        return merged(parts)

    def _packs(self, ins: Instruction, tokens: Tokens) -> bool:
        """Not where an operand differs between the rows of the batch in a way that no gather can follow."""
        match ins.op:
            case Dot():
                lead = {axis for axis in tokens.axes if axis < ins.shape.rank - 2}
                return all(self.roles[x].tokens or lead <= repeated_axes(x) for x in ins.inputs)
            case Gather(axis) if own := self.roles[ins.inputs[0]].tokens:
                indexed = range(axis, axis + len(ins.inputs) - 1)
                return own.axes.isdisjoint(indexed) and not any(self.roles[x].tokens for x in ins.inputs[1:])
        return True

    def _stays_clean(self, ins: Instruction) -> bool:
        """Arithmetic on ids is clean, since positions are counted from them. So is whatever the mask blanks out."""
        roles = [self.roles[x] for x in ins.inputs]
        match ins.op, roles:
            case Pointwise("mul"), _:
                pairs = zip(roles, ins.inputs[::-1])
                if any(role.tokens and self._probe.is_at_padding(other, 0, role.tokens) for role, other in pairs):
                    return True
            case Pointwise("where"), [_, a, b]:
                for hidden, shown, choice in ((a, b, 0), (b, a, 1)):
                    if (
                        shown.clean
                        and hidden.tokens
                        and self._probe.is_at_padding(ins.inputs[0], choice, hidden.tokens)
                    ):
                        return True
            case Dot(), _:
                return False
        embeds = ins.dtype.is_float and any(role.tokens and not x.dtype.is_float for x, role in zip(ins.inputs, roles))
        return not embeds and all(role.clean for role in roles)

    def _after_mixing(self, ins: Instruction) -> Tokens | None:
        """A scan or a convolution along the sequence still gives a result for each token."""
        x = ins.inputs[0]
        if isinstance(ins.op, Conv | Cumulative) and (tokens := self.roles[x].tokens):
            return tokens.moved(lambda axis: axis if ins.dims[axis] == x.dims[axis] else None)
        return None

    def _is_masked_sum(self, ins: Instruction) -> bool:
        """Whether it is a product along the sequence, with weights that are zero at the padding."""
        if not isinstance(ins.op, Dot):
            return False
        (a, b), last = ins.inputs, ins.shape.rank - 1
        for x, summed, weights, along in ((a, last, b, last - 1), (b, last - 1, a, last)):
            if (tokens := self.roles[x].tokens) and tokens.seqs == {Digit(summed, self.seq)}:
                turned = tokens.moved(({axis: axis for axis in range(last - 1)} | {summed: along}).get)
                return turned is not None and self._probe.is_at_padding(weights, 0, turned)
        return False

    def _is_pick(self, ins: Instruction) -> bool:
        """Whether it takes one token of each row, as a classifier takes the first."""
        x, tokens = ins.inputs[0], self.roles[ins.inputs[0]].tokens
        if not (tokens and tokens.is_packable and all(self.roles[index].clean for index in ins.inputs[1:])):
            return False
        (seq,) = tokens.seqs
        if isinstance(ins.op, Slice):
            alone = (_touched_axes(ins) or set()) & tokens.axes == {seq.axis}
            return alone and (x.dims[seq.axis], ins.dims[seq.axis]) == (self.seq, 1)
        one_each = ins.dims[:1] == (self.batch,) and ins.shape.elements * self.seq == x.shape.elements
        return isinstance(ins.op, Gather) and one_each

    def _attention(self, ins: Instruction) -> Role:
        last = ins.shape.rank - 1
        q, k, v, *extras = (self.roles[x].tokens for x in ins.inputs)
        key = Digit(last, self.seq)
        as_columns = [x.moved(lambda axis: last if axis == last - 1 else axis) for x in (k, v) if x]
        scores = merged([q, *as_columns, *extras])
        if not scores or any(x and last in x.axes for x in (q, k, v)):
            self._refuse(ins, "attend across the batch or across features")
        queries = replace(scores, seqs=scores.seqs - {key})
        if last in queries.axes or (key in scores.seqs and ins.inputs[1].dims[-2] != self.seq):
            self._refuse(ins, "attend to keys that are not one sequence's tokens")
        if key in scores.seqs and not self._probe.hides_padding(ins, queries, key):
            self._refuse(ins, "attend to padded keys")
        if not queries.seqs:
            return Role()
        among_themselves = q == k == v == queries and queries.seqs == {Digit(last - 1, self.seq)}
        alike = among_themselves and ins.dims[-2] == self.seq and all(self.roles[x].clean for x in ins.inputs[3:])
        return Role(queries, clean=False, packs=alike)
