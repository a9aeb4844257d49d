"""The rewriter. It applies rules until none fires, merging equal instructions and dropping dead ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from anyshape.compiler.builder import Builder
from anyshape.compiler.ir import Instruction, Module, Op, Result

RuleFunction: TypeAlias = "Callable[[Instruction, Rewriter], Instruction | None]"

_MAX_SWEEPS = 8
_MAX_NESTING = 48  # rules firing on what rules build; past this the next sweep takes over, so no stack overflows


@dataclass(frozen=True)
class Rule:
    kinds: tuple[type[Op], ...]
    apply: RuleFunction


def rule(*kinds: type[Op]) -> Callable[[RuleFunction], Rule]:
    """Make a rule of a function that, given an instruction of one of `kinds`, builds its replacement or returns None.

    The replacement has the same type and dims; its strides may differ.
    """
    return lambda function: Rule(kinds, function)


class Rewriter(Builder):
    """A builder that tries the rules on everything built, so a rule always sees inputs that are already rewritten."""

    def __init__(self, rules: Sequence[Rule], like: Module | None = None) -> None:
        super().__init__(like.guards if like else ())
        self.parameters = list(like.parameters if like else ())
        self.fired = False
        self._rules = rules
        self._by_kind: dict[type[Op], list[RuleFunction]] = {}
        self._replaced: dict[tuple[Op, tuple[Instruction, ...]], Instruction] = {}
        self._uses: Counter[Instruction] = Counter()
        self._nesting = 0

    def uses(self, ins: Instruction) -> int:
        """How many readers an instruction has. An estimate: fit to judge whether a rewrite pays, not if it is right."""
        return self._uses[ins] or 1

    def add(self, ins: Instruction) -> Instruction:
        key = (ins.op, ins.inputs)
        if (known := self._replaced.get(key)) is not None:
            return known
        if (kind := type(ins.op)) not in self._by_kind:
            self._by_kind[kind] = [rule.apply for rule in self._rules if issubclass(kind, rule.kinds)]
        if self._nesting < _MAX_NESTING and (new := self._first_rewrite(ins, self._by_kind[kind])) is not None:
            assert (new.dtype, new.dims) == (ins.dtype, ins.dims), f"{ins} was rewritten to {new}"
            self.fired = True
            self._replaced[key] = new
            return new
        return super().add(ins)

    def _first_rewrite(self, ins: Instruction, rules: Iterable[RuleFunction]) -> Instruction | None:
        outer, self.nodes = self.nodes, ins.nodes
        self._nesting += 1
        try:
            for apply in rules:
                if (new := apply(ins, self)) is not None:
                    return new
            return None
        finally:
            self.nodes = outer
            self._nesting -= 1

    def sweep(self, module: Module) -> Module:
        new = {x: x for x in module.parameters}
        self._uses.update({x: module.uses(x) for x in module.parameters})
        for ins in module.instructions:
            new[ins] = self.copy(ins, [new[x] for x in ins.inputs])
            self._uses[new[ins]] += module.uses(ins)
        return self.finish(new[x] for x in module.outputs)


def rewrite(module: Module, rules: Sequence[Rule]) -> Module:
    for _ in range(_MAX_SWEEPS):
        rewriter = Rewriter(rules, module)
        module = rewriter.sweep(module)
        if not rewriter.fired:
            break
    return module


Replacer: TypeAlias = "Callable[[Instruction, list[Instruction], Builder], Instruction | list[Instruction] | None]"


def transform(module: Module, replace: Replacer) -> Module:
    """Rebuild a module in one sweep, for passes that decide from an analysis of the whole.

    `replace` gets each old instruction with its new inputs. It returns the replacement, a list with one for each
    result, or None to keep the instruction.
    """
    build = Builder(module.guards)
    build.parameters = list(module.parameters)
    new = {x: [x] for x in module.parameters}
    for ins in module.instructions:
        if isinstance(ins.op, Result):
            new[ins] = [new[ins.inputs[0]][ins.op.position]]
            continue
        inputs, build.nodes = [new[x][0] for x in ins.inputs], ins.nodes
        made = replace(ins, inputs, build) or build.copy(ins, inputs)
        new[ins] = made if isinstance(made, list) else build.results(made) if len(ins.shapes) > 1 else [made]
    return build.finish(new[x][0] for x in module.outputs)


def annotate(module: Module, why: Callable[[Instruction], Iterable[str]]) -> Module:
    """The same module, in which each instruction also carries the notes that `why` gives for it."""
    if not (found := {ins: notes for ins in module.instructions if (notes := tuple(why(ins)))}):
        return module

    def noted(ins: Instruction, inputs: list[Instruction], build: Builder) -> Instruction | None:
        build.note(*found.get(ins, ()))
        return build(ins.op, *inputs) if ins in found else None

    return transform(module, noted)
