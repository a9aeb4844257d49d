"""Which schedules serve each kind of group."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.errors import ModelError
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.domain import Domain
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.native import Machine
from anyshape.targets.codegen.problems import Matmul
from anyshape.targets.codegen.sequential import KERNELS
from anyshape.targets.cpu.codegen.schedule import Schedule
from anyshape.targets.cpu.codegen.vectors import Registers
from anyshape.targets.cpu.codegen.walks import Walk
from anyshape.targets.cpu.kernels.attention import attention
from anyshape.targets.cpu.kernels.direct import direct
from anyshape.targets.cpu.kernels.loops import pointwise
from anyshape.targets.cpu.kernels.pooling import pooling
from anyshape.targets.cpu.kernels.products import products
from anyshape.targets.cpu.kernels.reductions import reduce
from anyshape.targets.cpu.kernels.scans import scan_across
from anyshape.targets.cpu.kernels.selection import packed_top_k, suppress_lazily
from anyshape.targets.cpu.kernels.sequential import sequential
from anyshape.targets.cpu.kernels.transposition import transposition
from anyshape.targets.cpu.kernels.winograd import Winograd, transformed_weights


def schedules(group: Group, machine: Machine) -> list[Schedule]:
    registers = Registers.of(machine)
    match group.kind:
        case "pointwise":
            walk = Walk.of(domain := Domain(group), registers.lanes())
            transposed = transposition(domain, walk.axis, registers)
            return [transposed] if transposed else pointwise(domain, walk, registers)
        case "reduce":
            return [lines] if (lines := pooling(Domain(group), registers)) else reduce(group, registers)
        case "conv" if weights := transformed_weights(group.anchor):
            return [Winograd(group, weights, machine).schedule()]
        case "conv" if in_place := direct(group, registers):
            return [in_place]
        case "dot" | "conv":
            return products(Matmul.of(group), machine)
        case "attention":
            return attention(group, machine)
        case "cumulative" if across := scan_across(group, registers):
            return [across]
        case "suppress":
            return [suppress_lazily(group, registers)]
        case "top_k":
            packed = packed_top_k(group, registers)
            return [x for x in packed if sym.provably_nonnegative(x.valid)] or [sequential(group, registers), *packed]
        case kind if kind in KERNELS:
            return [sequential(group, registers)]
    raise ModelError(f"the CPU target has no kernel for {group.kind}")


def variants(name: str, group: Group, machine: Machine) -> list[Kernel]:
    return [schedule.compile(group, name, machine) for schedule in schedules(group, machine)]
