"""The part of a build that the compiled targets share: finding the distinct kernels, and planning their launches."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TypeAlias

from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Constant, Instruction, Module, Op, Program
from anyshape.errors import ModelError
from anyshape.ops import Fused, Loop, Region
from anyshape.ops.region import buffers, groups_of
from anyshape.ops.update import written
from anyshape.ops.views import view_chain
from anyshape.targets.base import Build, Kernel, Launch, Options
from anyshape.targets.codegen.group import Group, is_small
from anyshape.targets.plan.abi import host_instructions
from anyshape.targets.plan.choices import Arguments, Choice, Step
from anyshape.targets.plan.writer import Site, compile_plan
from anyshape.targets.sharing import share_kernels

Generate: TypeAlias = Callable[[dict[str, Group]], dict[str, Sequence[Kernel]]]
Finish: TypeAlias = Callable[[Sequence[Kernel], Mapping[Instruction, Site]], Mapping[Kernel, Kernel]]


@dataclass(frozen=True)
class _Use:
    """A group in a sequence. `buffers` are its operands and results, as positions among those of the whole."""

    group: Group
    buffers: tuple[int, ...]


_Sequences: TypeAlias = tuple[tuple[_Use, ...], ...]


class _Groups:
    """Finds the sequences of groups as which an instruction may run, and keeps one of each distinct group."""

    def __init__(self, alignment: int, main: Module) -> None:
        self.alignment, self.distinct = alignment, dict[str, Group]()
        bodies = [x.op.body for x in host_instructions(main) if isinstance(x.op, Loop)]
        self._looped = {x for body in bodies for x in host_instructions(body)}

    def sequences(self, ins: Instruction) -> _Sequences:
        sources = [view_chain(x)[0].op for x in ins.inputs]
        if not isinstance(region := ins.op, Region):
            return ((_Use(self._group(ins, sources), tuple(range(len(ins.inputs) + len(ins.shapes)))),),)
        found = []
        for module, places in zip(region.sequences, region.places):
            home, outer = buffers(module), dict(zip(module.parameters, sources))
            numbers = {(x, 0): at for at, x in enumerate(outer)} | {x: len(outer) + at for x, at in places.items()}
            uses = []
            for inner, _ in groups_of(module):
                own = [*(home[x] for x in inner.inputs), *((inner, at) for at in range(len(inner.shapes)))]
                group = self._group(inner, [outer.get(home[x][0], x.op) for x in inner.inputs])
                uses.append(_Use(group, tuple(numbers[x] for x in own)))
            found.append(tuple(uses))
        return tuple(found)

    def _group(self, ins: Instruction, sources: Sequence[Op]) -> Group:
        assert isinstance(ins.op, Fused)
        if [x.shape for x in ins.inputs] != [x.shape for x in ins.op.body.parameters]:
            raise ModelError("a kernel does not know its operands' strides: lower_contiguous must run before a build")
        constant = tuple(isinstance(op, Constant) for op in sources)
        small = tuple(at for at, op in enumerate(sources) if isinstance(op, Constant) and is_small(op.value))
        group = Group(
            ins.op.kind, ins.op.body, constant, self.alignment, small, ins.op.kind == "dot" and ins in self._looped
        )
        return self.distinct.setdefault(group.key, group)


def _sharing(sequences: _Sequences, shared: Mapping[Group, tuple[Group, Arguments]]) -> tuple[_Sequences, Arguments]:
    """The same on shared kernels. A region's arguments are set once, so not if two of its groups would share one."""
    arguments = tuple(dict.fromkeys(pair for own in sequences for use in own for pair in shared[use.group][1]))
    if len(dict(arguments)) < len(arguments):
        return sequences, ()
    return tuple(tuple(replace(use, group=shared[use.group][0]) for use in own) for own in sequences), arguments


def _without_updates(program: Program) -> Program:
    """The program less the outputs that lie in its inputs' buffers, where the caller has them already."""
    main, home = program.main, buffers(program.main)
    kept = [at for at, x in enumerate(main.outputs) if home[x][0] not in main.parameters]
    names = tuple(program.output_names[at] for at in kept)
    return replace(program, main=replace(main, outputs=tuple(main.outputs[at] for at in kept)), output_names=names)


def _sites(
    ways: Mapping[Instruction, tuple[_Sequences, Arguments]], variants: Mapping[Group, tuple[Kernel, ...]]
) -> tuple[dict[Instruction, Site], list[Launch]]:
    """A region loses the sequences in which a group has no variant."""

    @cache
    def of_group(group: Group) -> Choice:
        elements = sym.total(written(x).shape.elements for x in group.body.outputs)
        return Choice(variants[group], len(group.inputs) + len(group.outputs), tuple(group.sizes), elements)

    @cache
    def of_region(sequences: _Sequences) -> Choice:
        plain, uses = sequences[0], [use for own in sequences for use in own]
        steps = tuple(
            tuple(
                Step(of_group(x.group), x.buffers, at if own is plain else len(plain) - 1) for at, x in enumerate(own)
            )
            for own in sequences
        )
        sizes = dict.fromkeys(symbol for use in uses for symbol in use.group.sizes)
        elements = sym.total(of_group(use.group).elements for use in plain)
        return Choice(steps, 1 + max(at for use in uses for at in use.buffers), tuple(sizes), elements)

    launches: list[Launch] = []
    sites: dict[Instruction, Site] = {}
    for ins, (sequences, arguments) in ways.items():
        sequences = tuple(own for own in sequences if all(variants[use.group] for use in own))
        plain, *others = sequences
        is_region = isinstance(ins.op, Region)
        sites[ins] = Site(len(launches), of_region(sequences) if is_region else of_group(plain[0].group), arguments)
        members = [x for x, _ in groups_of(ins.op.modules[0])] if is_region else [ins]
        launches += [Launch(use.group.name, tuple(x.nodes), variants[use.group]) for use, x in zip(plain, members)]
        rivals = [kernel for own in others for use in own for kernel in variants[use.group]]
        launches[-1] = replace(launches[-1], kernels=(*rivals, *launches[-1].kernels))
    return sites, launches


def _as_they_are(kernels: Sequence[Kernel], _: object) -> dict[Kernel, Kernel]:
    return {x: x for x in kernels}


def build_program(
    target: str,
    program: Program,
    options: Options,
    alignment: int,
    generate: Generate,
    finish: Finish = _as_they_are,
) -> Build:
    """`generate` gets all the distinct groups at once, each under a unique name, and returns their variants.

    `finish` gets those and the sites that they serve, and returns the final form of the ones that it keeps.
    """
    groups = _Groups(alignment, program.main)
    found = {x: groups.sequences(x) for x in host_instructions(program.main) if isinstance(x.op, Fused | Region)}
    shared = share_kernels(groups.distinct.values())
    ways = {ins: _sharing(sequences, shared) for ins, sequences in found.items()}
    needed = dict.fromkeys(use.group for sequences, _ in ways.values() for own in sequences for use in own)
    names = {group: f"{group.name}_{number}" for number, group in enumerate(needed)}
    generated = generate({name: group for group, name in names.items()})
    drafts = {group: tuple(generated[name]) for group, name in names.items()}
    kept = finish([x for own in drafts.values() for x in own], _sites(ways, drafts)[0])
    sites, launches = _sites(ways, {group: tuple(kept[x] for x in own if x in kept) for group, own in drafts.items()})
    build = Build(target, options, _without_updates(program), tuple(launches))
    return replace(build, plan=compile_plan(build, sites))
