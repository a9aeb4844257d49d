"""Which schedules serve each kind of group."""

from __future__ import annotations

from anyshape.errors import ModelError
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.native import Machine
from anyshape.targets.codegen.problems import Matmul
from anyshape.targets.codegen.sequential import KERNELS
from anyshape.targets.cpu.attention import attention
from anyshape.targets.cpu.depthwise import depthwise, is_depthwise
from anyshape.targets.cpu.gemm import Gemm
from anyshape.targets.cpu.loops import pointwise
from anyshape.targets.cpu.reductions import reduce
from anyshape.targets.cpu.schedule import Schedule
from anyshape.targets.cpu.sequential import sequential
from anyshape.targets.cpu.vectors import Registers
from anyshape.targets.cpu.winograd import Winograd, transformed_weights


def schedules(group: Group, machine: Machine) -> list[Schedule]:
    registers = Registers.of(machine)
    match group.kind:
        case "pointwise":
            return pointwise(group, registers)
        case "reduce":
            return reduce(group, registers)
        case "conv" if is_depthwise(group.anchor):
            return depthwise(group, registers)
        case "conv" if weights := transformed_weights(group.anchor):
            return [Winograd(group, weights, machine).schedule()]
        case "dot" | "conv":
            return [Gemm(Matmul.of(group), machine).schedule()]
        case "attention":
            return attention(group, machine)
        case kind if kind in KERNELS:
            return sequential(group)
    raise ModelError(f"the CPU target has no kernel for {group.kind}")


def variants(name: str, group: Group, machine: Machine) -> list[Kernel]:
    return [schedule.compile(group, name, machine) for schedule in schedules(group, machine)]
