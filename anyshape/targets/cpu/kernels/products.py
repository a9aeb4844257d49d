"""Which schedules serve a dot or a convolution that is run as a matrix product: on vectors, on AMX, or both."""

from __future__ import annotations

from dataclasses import replace

from anyshape.compiler import symbolic as sym
from anyshape.ops.views import view_chain
from anyshape.targets.codegen.native import AMX, Machine
from anyshape.targets.codegen.problems import Matmul
from anyshape.targets.cpu.codegen.schedule import Schedule
from anyshape.targets.cpu.codegen.vectors import Registers
from anyshape.targets.cpu.kernels import amx
from anyshape.targets.cpu.kernels.compressed import PanelDecoder, in_registers
from anyshape.targets.cpu.kernels.copies import Packed
from anyshape.targets.cpu.kernels.gemm import Gemm
from anyshape.targets.cpu.kernels.gemv import vector_products
from anyshape.targets.cpu.kernels.resident import resident_product
from anyshape.targets.cpu.kernels.tiles import Panel


def _panels(problem: Matmul, machine: Machine) -> tuple[Panel | None, Panel | None]:
    """The forms in which vectors and in which AMX take B. One of them at least does."""
    group, (_, _, n, k), a, b = problem.group, problem.sizes, problem.a.dtype, problem.b.dtype
    tiled = None if PanelDecoder.of(problem, machine) else amx.tiled_panel(a, b, n, k, machine)
    if tiled and Packed.of(problem.b, tiled):
        return amx.for_vectors(tiled, machine), tiled
    small = any(view_chain(problem.b.ins)[0] is group.body.parameters[at] for at in group.small)
    return Panel.of(a, b, n, machine, small), tiled


def _thin_products(problem: Matmul, panel: Panel | None, machine: Machine) -> list[Schedule]:
    if decoder := PanelDecoder.of(problem, machine):
        return in_registers(problem, decoder, machine)
    return vector_products(problem, Registers.of(machine)) + (resident_product(problem, panel) if panel else [])


def _missing_amx(problem: Matmul, machine: Machine) -> tuple[str, ...]:
    """The note for a product on vectors, if the CPU has AMX for it."""
    _, rows, _, depth = problem.sizes
    if sym.upper(rows) <= amx.FEW_ROWS or not amx.suits(problem.a.dtype, problem.b.dtype, depth):
        return ()
    reason = "its weights are compressed" if machine.features >= AMX else machine.amx_refusal
    return (f"a product without AMX: {reason}",) if reason else ()


def products(problem: Matmul, machine: Machine) -> list[Schedule]:
    (panel, tiled), rows = _panels(problem, machine), problem.a.rows
    thin = _thin_products(problem, panel, machine) if problem.group.kind == "dot" else []
    if always := [x for x in thin if sym.provably_nonnegative(x.valid)]:
        return always
    if panel and (not tiled or sym.upper(rows) <= amx.FEW_ROWS):
        return [replace(Gemm(problem, panel, machine).schedule(), notes=_missing_amx(problem, machine)), *thin]
    assert tiled
    if panel and sym.lower(rows) <= amx.FEW_ROWS:
        thin.append(Gemm(problem, panel, machine, most_rows=amx.FEW_ROWS).schedule())
    return [Gemm(problem, tiled, machine, amx.AmxKernel).schedule(cost=2), *thin]
