"""Offer to join a norm or a pointwise group to the product after it, where it only makes that product's rows.

For a few rows, as in decoding, each block of the product's GEMV then makes them for itself, which saves a launch.
"""

from __future__ import annotations

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Instruction, Module
from anyshape.ops.views import view_chain
from anyshape.passes.shared.regions import join_pairs, sole_readers
from anyshape.targets.codegen.domain import Domain
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.problems import Matmul
from anyshape.targets.gpu.kernels.gemm import gemv, gemv_compressed


def _is_cheap(ins: Instruction) -> bool:
    """Whether many blocks may each repeat it. It must not fault either, since a fault names its launch."""
    arithmetic = isinstance(ins.op, ops.Elementwise | ops.Reduce) and ins.dtype.is_float
    return arithmetic or not ins.inputs or isinstance(ins.op, ops.Broadcast | ops.Reshape | ops.Slice | ops.Concat)


def _makes_rows(ins: Instruction, reader: Instruction) -> bool:
    assert isinstance(ins.op, ops.Fused) and isinstance(reader.op, ops.Fused)
    if ins.op.kind not in ("pointwise", "reduce") or reader.op.kind != "dot":
        return False
    product, domain, body = Matmul.of(Group.of(reader.op)), Domain(Group.of(ins.op)), reader.op.body
    (rows, *others) = [x for x, outer in zip(body.parameters, reader.inputs) if view_chain(outer)[0] is ins]
    feeds_rows = not others and rows is product.a.ins is not product.b.ins and body.uses(rows) == 1
    trailing = domain.axes == tuple(range(len(domain.kept), len(domain.dims)))
    by_rows = trailing and domain.has_element_outputs and sym.product(domain.column_dims) == product.a.columns
    simple = all(map(_is_cheap, ins.op.body.instructions))
    is_offered = gemv.can_make_rows(product) or gemv_compressed.can_make_rows(product)
    return feeds_rows and simple and (by_rows or not domain.stages) and is_offered


def defer_rows(module: Module) -> Module:
    return join_pairs(module, {ins: reader for ins, reader in sole_readers(module).items() if _makes_rows(ins, reader)})
