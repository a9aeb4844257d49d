"""The variants of a product of a few rows with compressed weights, on every card. See gemv_compressed.hpp."""

from __future__ import annotations

import math
from dataclasses import dataclass

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction
from anyshape.compiler.symbolic import Symbol
from anyshape.ops.dequantize import along_depth
from anyshape.ops.views import view_chain
from anyshape.targets.base import Kernel
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.decoding import decode
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.group import UNITS, Group
from anyshape.targets.codegen.problems import Matmul, matrices
from anyshape.targets.gpu.codegen import costs, hooks
from anyshape.targets.gpu.codegen.source import Grid, Source
from anyshape.targets.gpu.kernels.families import Declined, Request, Tier, family
from anyshape.targets.gpu.kernels.gemm.gemv import make_rows

KIND = "dequantize+dot"
_ROWS = (1, 4)  # that a block takes, for each variant
_COLUMNS = 4  # of a team, which share each load and conversion of A
_THREADS, _MOST_STEPS = 256, 4
_MOST_ROWS = 32  # up to which it is offered; the matrix cores are faster by then
_SHARED = 32 << 10  # bytes of the rows that a block makes for itself


@dataclass(frozen=True)
class Runs:
    """How K is cut into runs of at most 16 bytes, and shared out."""

    op: ops.Dequantize
    source: Instruction

    @staticmethod
    def of(problem: Matmul) -> Runs | None:
        runs = Runs(*found) if (found := along_depth(problem.b.ins)) else None
        return runs if runs and 0 < runs.steps <= _MOST_STEPS else None

    @property
    def length(self) -> int:
        return math.gcd(self.op.block, 128 // self.op.type.bits)

    @property
    def team(self) -> int:
        return min(max(1 << ((self.op.columns - 1) // self.length).bit_length(), _ROWS[-1]), _THREADS)

    @property
    def steps(self) -> int:
        return -(-self.op.columns // (self.length * self.team))

    def is_constant(self, group: Group) -> bool:
        operands = (view_chain(x)[0] for x in self.source.inputs)
        return all(group.constant[group.body.parameters.index(x)] for x in operands if x in group.body.parameters)


def takes(problem: Matmul) -> bool:
    return Runs.of(problem) is not None and costs.fewest(problem.a.rows) <= _MOST_ROWS


def can_make_rows(problem: Matmul) -> bool:
    """Whether the group that makes a product's rows may be joined to it. Every block then repeats that group."""
    batch, m, _, k = problem.sizes
    runs, size = Runs.of(problem), sym.upper(k) * problem.a.dtype.size
    if not runs or batch != 1 or costs.fewest(m) > _ROWS[-1]:
        return False
    return 4 * runs.team <= _THREADS and size % 16 == 0 and _ROWS[-1] * size <= _SHARED


def _add_code_loads(source: Source, runs: Runs) -> None:
    """What `CodeRun` needs."""
    (cells, scales, zeros), group, storage = runs.source.inputs, source.group, runs.op.type
    source.define(WORDS=runs.length * storage.bits // 32, CODES=32 // storage.bits, B_IS_WEIGHT=runs.is_constant(group))
    source.define(RUNS_IN_BLOCK=runs.op.block // runs.length, Scale=scales.dtype, Zero=zeros.dtype)
    hooks.add_load(source, "load_cells", matrices(group, cells), runs.length * storage.bits // 8 // cells.dtype.size)
    hooks.add_load(source, "load_scale", matrices(group, scales), 1)
    hooks.add_load(source, "load_zero", matrices(group, zeros), 1)


def _add_decode(source: Source, runs: Runs) -> None:
    storage, zeros = runs.op.type, runs.source.inputs[2]
    emit, word, zero = Emitter(), ir.Value(DType.u32, hint="word"), ir.Value(zeros.dtype, hint="zero")
    emit.leave(number := decode(emit, storage, word, position := Symbol("position'", extent=32 // storage.bits), zero))
    source.hook(emit.function("decode", [word, position, zero], number))


@family(KIND, "pointwise+dot", "reduce+dot", tier=Tier.SPECIAL)
def gemv_compressed(request: Request) -> list[Kernel]:
    problem, drafts = Matmul.of(request.group), []
    (batch, m, n, k), joined, lanes = problem.sizes, request.group.kind != KIND, 16 // problem.a.dtype.size
    if not (runs := Runs.of(problem)):
        raise Declined("needs compressed weights whose codes run along a K of moderate length")
    for rows in _ROWS:
        if (rows == 1 and costs.fewest(m) > 2) or (rows > 1 and m == 1):
            continue
        source = request.source(f"decoding{rows}", "kernels/gemm/gemv_compressed")
        source.define(A=problem.a.dtype, K=k, ROWS=rows, LANES_A=lanes, LANES_N=_COLUMNS, MAKES_ROWS=joined)
        source.define(TEAM=runs.team, STEPS=runs.steps, THREADS=_THREADS)
        source.sizes(m=m)
        if joined:
            source.hook(make_rows(problem, rows, request.card))
        else:
            hooks.add_load(source, "load_a", problem.a, lanes)
        _add_code_loads(source, runs)
        _add_decode(source, runs)
        hooks.add_product_epilogue(source, problem, _COLUMNS)
        passes = sym.ceildiv(m, rows)
        grid = Grid(batch * sym.ceildiv(n, _THREADS // runs.team * _COLUMNS), _THREADS, blocks_y=passes)
        # By the disassembly, a weight takes five instructions and two for each row. A unit issues 200 in a nanosecond.
        streaming = batch * n * k * runs.op.type.bits // (7 * costs.BANDWIDTH)  # with the scales
        work = (
            sym.maximum(batch * n * k * (5 + 2 * rows) // 200, streaming, 300 * grid.blocks)
            + 900 * grid.blocks * joined
        )
        valid, cost = sym.minimum(hooks.fit(m, n), _MOST_ROWS - m), 1000 + 130 * rows + passes * work // UNITS
        drafts.append(source.draft("gemv_compressed", grid, valid=valid, cost=cost))
    return drafts
