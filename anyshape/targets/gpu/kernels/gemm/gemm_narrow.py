"""The variant of a product or a convolution with few output columns. See gemm_narrow.hpp."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.shape import Dims, flatten, unflatten
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.targets.base import Kernel
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.problems import Matmul
from anyshape.targets.gpu.codegen import hooks
from anyshape.targets.gpu.codegen.source import INT_MAX, Grid, Source
from anyshape.targets.gpu.kernels.families import Declined, Request, Tier, family

_THREADS, _ROWS = 256, 32  # of a block, and of a warp's tile
_WIDEST = 64
_COORDINATES = 4  # an image, and up to three positions


def _add_row_hooks(source: Source, problem: Matmul, extents: Dims) -> None:
    """A row's coordinates take divisions, so they are worked out once and not for each load."""
    extents, emit = (*(1,) * (_COORDINATES - len(extents)), *extents), Emitter()
    row = Symbol("row'", 0, INT_MAX, extent=problem.a.rows)
    found = ", ".join(f"int({source.printer.dim(x)})" for x in unflatten(row, extents))
    source.member(f"DEVICE Vec<int, 4> locate({source.printer.declaration(row)}) const {{ return {{{found}}}; }}")
    batch, vector = Symbol("batch'", 0, INT_MAX, extent=problem.a.batch), Symbol("vector'", 0, INT_MAX // 8 - 1)
    place = [Symbol(f"at{axis}'", 0, INT_MAX, extent=extent) for axis, extent in enumerate(extents)]
    index = flatten(tuple(0 if extent == 1 else x for x, extent in zip(place, extents)), extents)
    column = 8 * vector + ir.lane(8)
    inside = None if sym.divides(32, problem.a.columns) else emit.below(column, problem.a.columns)
    x = problem.a.load(Lowering(emit, problem.group), 0 if problem.a.batch == 1 else batch, index, column, inside)
    emit.leave(result := emit.read(emit.variable(x, 8, "result")))
    source.hook(emit.function("load_a", [batch, *place, vector], result))


@family("dot", "conv", tier=Tier.SPECIAL)
def gemm_narrow(request: Request) -> list[Kernel]:
    problem, card = Matmul.of(request.group), request.card
    (batch, m, n, k), dtype, anchor = problem.sizes, problem.a.dtype, problem.group.anchor
    if card.matrix != "mma" or not (dtype in card.matrix_types and isinstance(n, int) and isinstance(k, int)):
        raise Declined("needs mma.sync, 16-bit floats and a static N and K")
    extents = anchor.dims[:-1] if problem.group.kind == "conv" else (m,)
    weights = problem.b.layout and problem.group.constant[problem.b.layout.input]
    fragments, chunks = 1 << (-(-n // 8) - 1).bit_length(), -(-k // 32)
    shared = 512 * fragments * chunks
    if not (weights and 0 < n <= _WIDEST and 0 < shared <= card.shared // 2 and len(extents) <= _COORDINATES):
        raise Declined("needs a few columns of weights that fit in shared memory")
    depth = anchor.inputs[1].dims[-1] if problem.group.kind == "conv" else k
    if sym.upper(m) < _ROWS or hooks.lies_along_rows(problem.a) or (n > 32 and sym.upper(depth) >= 64):
        raise Declined("gains nothing where wider tiles fill, or where A is transposed")
    source = request.source("narrow", "kernels/gemm/gemm_narrow")
    source.define(T=dtype, THREADS=_THREADS, FRAGMENTS=fragments, CHUNKS=chunks)
    source.sizes(m=m)
    _add_row_hooks(source, problem, extents)
    hooks.add_load(source, "load_b", problem.b, 8)
    hooks.add_product_epilogue(source, problem, 2 * fragments)
    tiles, warps = sym.ceildiv(m, _ROWS), _THREADS // 32
    resident = 4 if fragments * chunks <= 2 else 2  # so little work a tile needs more loads under way
    units: Dim = sym.maximum(UNITS // sym.maximum(batch, 1), 1)
    blocks = sym.minimum(sym.maximum(sym.ceildiv(tiles, warps), sym.minimum(tiles, units)), resident * units)
    each = sym.ceildiv(batch * tiles, UNITS)
    cost = 1200 + chunks * (90 + 60 * fragments) + each * (40 + 15 * fragments + chunks * (16 + 5 * fragments))
    grid = Grid(blocks, _THREADS, batch, shared, resident=resident)
    return [source.draft("gemm_narrow", grid, valid=hooks.fit(m), cost=cost)]
