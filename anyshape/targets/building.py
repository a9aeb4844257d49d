"""The part of a build that the compiled targets share: finding the distinct kernels, and planning their launches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from anyshape.compiler.ir import Constant, Instruction, Program
from anyshape.errors import ModelError
from anyshape.ops import Fused
from anyshape.ops.views import view_chain
from anyshape.passes.shared.deferral import deferred_readers, joint_body
from anyshape.targets.base import Build, Kernel, Launch, Options
from anyshape.targets.codegen.group import Group, is_small
from anyshape.targets.plan.abi import host_instructions, host_modules
from anyshape.targets.plan.writer import Site, compile_plan

Generate: TypeAlias = Callable[[dict[str, Group]], dict[str, Sequence[Kernel]]]


def build_program(target: str, program: Program, options: Options, alignment: int, generate: Generate) -> Build:
    """`generate` gets all the distinct groups at once, each under a unique name, and returns their variants."""
    sites = _sites(program, alignment)
    distinct = dict.fromkeys(group for site in sites.values() for group in site.groups)
    names = {group: f"{group.name}_{number}" for number, group in enumerate(distinct)}
    generated = generate({name: group for group, name in names.items()})
    variants = {group: [replace(x, joint=group.joint) for x in generated[name]] for group, name in names.items()}
    launches = [
        Launch(site.group.name, ins.nodes, tuple(kernel for group in site.groups for kernel in variants[group]))
        for ins, site in sites.items()
    ]
    return _planned(Build(target, options, program, tuple(launches)), sites)


def replanned(build: Build, alignment: int, launches: Sequence[Launch]) -> Build:
    """The same program under another host plan, for launches that offer other variants or other costs."""
    return _planned(replace(build, launches=tuple(launches)), _sites(build.program, alignment))


def _planned(build: Build, sites: dict[Instruction, Site]) -> Build:
    return replace(build, plan=compile_plan(build, sites))


def _sites(program: Program, alignment: int) -> dict[Instruction, Site]:
    before = {reader: ins for module in host_modules(program.main) for ins, reader in deferred_readers(module).items()}
    distinct: dict[str, Group] = {}
    sites: dict[Instruction, Site] = {}

    def shared(group: Group) -> Group:
        return distinct.setdefault(group.key, group)

    for ins in host_instructions(program.main):
        if not isinstance(ins.op, Fused) or ins in sites:
            continue
        if [x.shape for x in ins.inputs] != [x.shape for x in ins.op.body.parameters]:
            raise ModelError("a kernel does not know its operands' strides: lower_contiguous must run before a build")
        sources = [view_chain(x)[0].op for x in ins.inputs]
        constant = tuple(isinstance(op, Constant) for op in sources)
        small = tuple(at for at, op in enumerate(sources) if isinstance(op, Constant) and is_small(op.value))
        site = Site(len(sites), shared(Group(ins.op.kind, ins.op.body, constant, alignment, small=small)))
        if ins in before:
            first = sites[before[ins]]
            joint = Group(ins.op.kind, joint_body(before[ins], ins), first.group.constant + constant, alignment, True)
            site = replace(site, deferred=first, joint=shared(joint))
        sites[ins] = site
    return sites
