"""Letting groups that differ only in their sizes share one kernel, which takes those sizes as arguments.

Layers that each shorten an axis, or the parts of a split, would otherwise cost a compile each. The host plan computes
the arguments, so this also keeps a deeply nested size out of a kernel's code.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Instruction, Module, Parameter, parameter_name
from anyshape.compiler.symbolic import Apply, Atom, Dim, Expr, Symbol
from anyshape.errors import ModelError
from anyshape.targets.codegen.group import Group
from anyshape.targets.plan.choices import Arguments

_FEWEST = 3  # groups for which one general kernel is worth more than what each would know about its own sizes
_DEEPEST = 4  # functions within one another in a size that a kernel works out for itself
_LONGEST = 8  # terms or arguments in such a size
_REACH = 2  # functions between a size and another that follows from it: a convolution's result is max(0, n // 2 - 1)


def share_kernels(groups: Iterable[Group]) -> dict[Group, tuple[Group, Arguments]]:
    """For each of some distinct groups, the one whose kernels it runs, and the values of that one's own symbols."""
    shared: dict[Group, tuple[Group, Arguments]] = {}
    families: dict[str, list[_Member]] = defaultdict(list)
    for group in groups:
        shared[group], member = (group, ()), _Member(group)
        if any(ins.op.binds for ins in group.body.instructions):
            continue  # the host cannot give a loop's counter its values
        symbols = [_symbol(0, at, [value]) for at, value in enumerate(member.inputs)]
        if pattern := member.generalised(symbols, [0] * len(member.offsets)):
            families[pattern.key].append(member)
    worthwhile = (x for x in families.values() if len(x) >= _FEWEST or any(member.is_intricate for member in x))
    for number, family in enumerate(worthwhile):
        shared.update(_merged(family, number))
    return shared


def _merged(family: Sequence[_Member], number: int) -> dict[Group, tuple[Group, Arguments]]:
    columns: list[Sequence[Dim]] = list(zip(*(member.inputs for member in family)))  # each symbol's value in each
    symbols = [_symbol(number, at, values) for at, values in enumerate(columns)]
    offsets: list[Dim] = []
    for values in zip(*(member.offsets for member in family)):
        if len(set(values)) == 1 and isinstance(values[0], int):
            offsets.append(values[0])
        else:  # the common factor stays in sight, for the alignment of loads
            factor = math.gcd(*(c for x in values for c in sym.terms(x).values()))
            columns.append([sym.floordiv(x, factor) for x in values])
            symbols.append(_symbol(number, len(symbols), columns[-1]))
            offsets.append(factor * symbols[-1])
    general = [member.generalised(symbols, offsets) for member in family]
    if general[0] is None or any(x is None or x.key != general[0].key for x in general):
        return {}
    rows = [tuple((symbol, values[at]) for symbol, values in zip(symbols, columns)) for at in range(len(family))]
    return {member.group: (general[0], arguments) for member, arguments in zip(family, rows)}


def _symbol(family: int, number: int, values: Sequence[Dim]) -> Symbol:
    """A symbol that can take any of the values."""
    return Symbol(f"size{family}_{number}'", min(map(sym.lower, values)), max(map(sym.upper, values)))


class _Member:
    """A group, seen as a function of its `inputs`, which are parts of its sizes, and of its operands' `offsets`."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.offsets = [x.shape.offset for x in group.body.parameters]
        sums, self._shorten = _long_sums(group.body)
        visible = dict.fromkeys(atom for size in _sizes(group.body) for atom in sym.atoms(self._shorten(size)))
        deep = any(x.depth > _DEEPEST for x in (*visible, *self.offsets) if isinstance(x, Expr))
        self.is_intricate = deep or bool(sums) or any(len(_arguments(atom)) > _LONGEST for atom in visible)
        self._atoms = _inputs(visible)
        self.inputs = [sym.substitute(atom, sums) for atom in self._atoms]

    def generalised(self, symbols: Sequence[Symbol], offsets: Sequence[Dim]) -> Group | None:
        """The group in these terms, unless its shape rules need a relation between the sizes that they hide."""
        rename = sym.Substitution(dict(zip(self._atoms, symbols)))
        try:
            body = _restated(self.group.body, lambda x: rename(self._shorten(x)), offsets)
        except ModelError:
            return None
        return replace(self.group, body=body)


def _long_sums(body: Module) -> tuple[dict[Symbol, Dim], sym.Substitution]:
    """A symbol for each operand's dim that is a long sum of symbols, and the change of variables to them."""
    sums: dict[Symbol, Dim] = {}
    solved: dict[Symbol, Dim] = {}
    for dim in dict.fromkeys(dim for x in body.parameters for dim in x.dims if len(sym.terms(dim)) > _LONGEST):
        first = sym.atoms(dim)[0]
        apart = sym.symbols(dim).isdisjoint(sym.symbols(*sums.values()))
        if apart and isinstance(first, Symbol) and (line := sym.linear_in(dim, first)) and line[0] == 1:
            symbol = Symbol(f"sum{len(sums)}'", sym.lower(dim), sym.upper(dim))
            sums[symbol], solved[first] = dim, symbol - line[1]
    return sums, sym.Substitution(solved)


def _sizes(module: Module) -> list[Dim]:
    found: list[Dim] = []
    for ins in module.walk():
        found += ins.dims + (ins.shape.strides if isinstance(ins.op, Parameter) else ())
        found += ins.op.expressions
    return found


def _arguments(atom: Atom) -> list[Atom]:
    return [inner for arg in atom.args for inner in sym.atoms(arg)] if isinstance(atom, Apply) else []


def _inputs(visible: Collection[Atom]) -> list[Atom]:
    """The atoms for the host to compute. The others stay functions of them, so the kernel sees how its sizes relate."""
    heights: dict[Atom, int] = {}  # how many functions the kernel applies to get each visible atom

    def height(atom: Atom, reach: int) -> int:
        """0 unless a visible atom lies within `reach` functions beneath this one."""
        if reach == 0 or len(_arguments(atom)) > _LONGEST:
            return 0
        below = [heights[x] + 1 if x in heights else (h := height(x, reach - 1)) and h + 1 for x in _arguments(atom)]
        return max(below, default=0)

    def leaves(atom: Atom, reach: int) -> Iterator[Atom]:
        if heights[atom] if atom in heights else height(atom, reach):
            yield from (leaf for x in _arguments(atom) if x not in heights for leaf in leaves(x, reach - 1))
        else:
            yield atom

    for atom in sorted(visible, key=lambda atom: atom.depth):
        heights[atom] = h if (h := height(atom, _REACH)) <= _DEEPEST else 0
    return list(dict.fromkeys(leaf for atom in visible for leaf in leaves(atom, _REACH)))


def _restated(module: Module, restate: Callable[[Dim], Dim], offsets: Sequence[Dim]) -> Module:
    new: dict[Instruction, Instruction] = {}
    for x, offset in zip(module.parameters, offsets, strict=True):
        dims, strides = (tuple(map(restate, sizes)) for sizes in (x.dims, x.shape.strides))
        new[x] = Instruction(Parameter(parameter_name(x), replace(x.shape, dims=dims, strides=strides, offset=offset)))
    for ins in module.instructions:
        op = ins.op.mapped(Module, lambda inner: _restated(inner, restate, [0] * len(inner.parameters)))
        new[ins] = Instruction(op.mapped(Expr, restate), tuple(new[x] for x in ins.inputs), ins.nodes)
        if new[ins].dims != tuple(map(restate, ins.dims)):
            raise ModelError(f"{ins} has other dims in general")
    parameters, instructions = (tuple(new[x] for x in xs) for xs in (module.parameters, module.instructions))
    return Module(parameters, instructions, tuple(new[x] for x in module.outputs))
