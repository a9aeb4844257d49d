"""The variants of a product for a few rows, on every card. See gemv.hpp."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import unflatten
from anyshape.compiler.symbolic import Symbol
from anyshape.targets.base import Kernel
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.domain import Domain
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.problems import Matmul
from anyshape.targets.gpu.cards import BYTES, Card
from anyshape.targets.gpu.codegen import costs, hooks
from anyshape.targets.gpu.codegen.hoisting import around_the_wait
from anyshape.targets.gpu.codegen.source import INT_MAX, Grid
from anyshape.targets.gpu.kernels.families import Declined, Request, Tier, family
from anyshape.targets.gpu.kernels.loops.rows import RowWriter
from anyshape.targets.gpu.kernels.loops.teams import Team

_ROWS = (1, 4)  # that a block takes, for each variant
_STEPS = 6  # the most vectors of weights that one thread holds
_THREADS = 256
_MOST_JOINED_WEIGHTS = 1 << 23  # beyond this, a launch is too small a part of the time to be worth more kernels


def _lanes(problem: Matmul) -> int:
    return 16 // problem.b.dtype.size


def _columns(problem: Matmul) -> int:
    """That a team takes: a gate goes with its value."""
    return 2 if problem.gates else 1


def _team(problem: Matmul) -> int | None:
    """The threads that share out K, for a static K that is innermost in B."""
    k, b = problem.a.columns, problem.b
    known = b.dtype.accumulator == DType.f32 or b.dtype in BYTES
    if not (known and isinstance(k, int) and b.layout and b.layout.column_stride == 1):
        return None
    team = max(1 << (-(-k // (_lanes(problem) * _STEPS // _columns(problem))) - 1).bit_length(), 16)
    return team if k >= 32 and team <= 256 else None


def _shares_rows(problem: Matmul) -> bool:
    """Whether a block has enough columns to gain by putting its rows of A in shared memory."""
    return 4 * (_team(problem) or _THREADS) <= _THREADS * _columns(problem) and sym.divides(
        _lanes(problem), problem.a.columns
    )


def can_make_rows(problem: Matmul) -> bool:
    """Whether the group that makes a product's rows may be joined to it."""
    batch, m, n, k = problem.sizes
    small = batch == 1 and costs.fewest(m) <= _ROWS[-1] and sym.upper(n * k) <= _MOST_JOINED_WEIGHTS
    return small and _shares_rows(problem)


def make_rows(problem: Matmul, rows: int, card: Card) -> ir.Function:
    """`void make_rows(batch, m0, to)`: the block computes rows of A, with any reductions, into shared memory."""
    emit, domain, (batches, m, _, k), lanes = (
        Emitter(),
        Domain(problem.group),
        problem.sizes,
        16 // problem.a.dtype.size,
    )
    assert isinstance(k, int)
    batch, m0 = Symbol("batch'", 0, INT_MAX, extent=batches), Symbol("m0'", 0, INT_MAX)
    to, steps = ir.Pointer(problem.a.dtype, "to", True, 16), -(-k // (lanes * _THREADS))
    thread = emit.define("thread", emit.call("thread_id", DType.i32), _THREADS)
    numbers = {Lowering(emit, problem.group): emit.define("row", emit("min", m0 + i, m - 1), m) for i in range(rows)}
    opening = len(emit.body)
    if domain.stages:
        places = {lower: unflatten(number, domain.row_dims) for lower, number in numbers.items()}
        RowWriter(domain, Team(_THREADS, steps, lanes), emit).reduce(places, None, thread)
    for i, (lower, number) in enumerate(numbers.items()):
        for step in range(steps):
            inside = emit.below(vector := step * _THREADS + thread, k // lanes)
            column = vector * lanes + ir.lane(lanes)
            x = problem.a.load(lower, 0 if batches == 1 else batch, number, column, inside)
            emit.store(to, i * k + column, x, inside)
    body = [*emit.body[:opening], *around_the_wait(emit.body[opening:], problem.group, card)]
    return ir.Function("make_rows", [batch, m0, to], body)


@family("dot", "pointwise+dot", "reduce+dot", tier=Tier.SPECIAL)
def gemv(request: Request) -> list[Kernel]:
    problem, card = Matmul.of(request.group), request.card
    (batch, m, n, k), dtype = problem.sizes, problem.b.dtype
    if not (team := _team(problem)) or not problem.b.layout:
        raise Declined("needs floats or bytes, and a static K of moderate length that is innermost in B")
    if request.group.kind != "dot" and not can_make_rows(problem):
        raise Declined("makes only a few rows for itself")
    drafts, lanes, shares = [], _lanes(problem), _shares_rows(problem)
    for rows in _ROWS:
        if costs.fewest(m) > 2 * rows or (rows > 1 and m == 1):
            continue
        source = request.source(f"gemv{rows}", "kernels/gemm/gemv")
        source.define(A=problem.a.dtype, B=dtype, ROWS=rows, K=k, LANES_K=lanes, TEAM=team, THREADS=_THREADS)
        source.define(B_IS_WEIGHT=problem.group.constant[problem.b.layout.input], SHARES_ROWS=shares)
        source.define(Sum=dtype.accumulator, LANES_N=_columns(problem))
        if dtype in BYTES:
            source.printer.uses_bytes = True
            source.member(f"static DEVICE i32 dot4(u32 a, u32 b, i32 c) {{ return {card.dot4}(a, b, c, A(), B()); }}")
        source.sizes(m=m)
        if shares:
            source.hook(make_rows(problem, rows, card))
        else:
            hooks.add_load(source, "load_a", problem.a, lanes)
        hooks.add_load(source, "load_b", problem.b, lanes)
        hooks.add_product_epilogue(source, problem, _columns(problem))
        passes = sym.ceildiv(m, rows)
        grid = Grid(batch * sym.ceildiv(n, _THREADS // team * _columns(problem)), _THREADS, blocks_y=passes)
        work = sym.maximum(batch * n * k * (2 * dtype.size + rows - 1) // 62, 300 * grid.blocks)
        cost = 1000 + 130 * rows + passes * work // UNITS
        drafts.append(source.draft("gemv", grid, valid=hooks.fit(m, n), cost=cost))
    return drafts
