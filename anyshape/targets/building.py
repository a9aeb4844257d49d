"""The part of a build that the compiled targets share: finding the distinct kernels, and planning their launches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from anyshape.compiler.ir import Constant, Instruction, Program
from anyshape.errors import ModelError
from anyshape.ops import Fused
from anyshape.ops.views import view_chain
from anyshape.targets.base import Build, Kernel, Launch, Options
from anyshape.targets.codegen.group import Group
from anyshape.targets.plan.layout import host_instructions
from anyshape.targets.plan.writer import Site, compile_plan

Generate: TypeAlias = Callable[[dict[str, Group]], dict[str, Sequence[Kernel]]]


def build_program(target: str, program: Program, options: Options, alignment: int, generate: Generate) -> Build:
    """`generate` gets all the distinct groups at once, each under a unique name, and returns their variants."""
    groups: dict[Instruction, Group] = {}
    distinct: dict[str, Group] = {}
    for ins in host_instructions(program.main):
        if isinstance(ins.op, Fused):
            if [x.shape for x in ins.inputs] != [x.shape for x in ins.op.body.parameters]:
                raise ModelError(
                    "a kernel does not know its operands' strides: lower_contiguous must run before a build"
                )
            constant = tuple(isinstance(view_chain(x)[0].op, Constant) for x in ins.inputs)
            group = Group(ins.op.kind, ins.op.body, constant, alignment)
            groups[ins] = distinct.setdefault(group.key, group)
    names = {group: f"{group.name}_{number}" for number, group in enumerate(distinct.values())}
    variants = generate({name: group for group, name in names.items()})
    numbers = {kernel: n for n, kernel in enumerate(kernel for name in names.values() for kernel in variants[name])}
    launches: list[Launch] = []
    sites = {}
    for ins, group in groups.items():
        kernels = tuple(variants[names[group]])
        sites[ins] = Site(len(launches), group, {kernel: numbers[kernel] for kernel in kernels})
        launches.append(Launch(group.name, ins.nodes, kernels))
    return Build(target, options, program, tuple(launches), compile_plan(program, sites))
