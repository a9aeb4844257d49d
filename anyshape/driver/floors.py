"""The least that a kernel must do, as its IR says: the bytes that it moves and the operations of its products."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.ops.update import written
from anyshape.ops.views import view_chain
from anyshape.verify.sizes import multiply_adds


@dataclass(frozen=True)
class Floor:
    bytes: int  # of the distinct elements that are read or written
    operations: int  # two for each multiply-add of a product, a convolution or attention
    dtype: DType | None  # of the products' first operands


@dataclass(frozen=True)
class Work:
    """A floor with symbolic sizes."""

    bytes: Dim
    operations: Dim
    dtype: DType | None

    @staticmethod
    def of(group: Instruction) -> Work:
        assert isinstance(group.op, ops.Fused)
        found = list(products(group.op))
        operations = 2 * sym.total(times * multiply_adds(x) for x, times in found)
        return Work(_traffic(group, group.op.body), operations, found[0][0].inputs[0].dtype if found else None)

    def at(self, sizes: Mapping[Symbol, int]) -> Floor | None:
        """None if it depends on a size that is not given."""
        if not sym.symbols(self.bytes, self.operations) <= sizes.keys():
            return None
        return Floor(sym.evaluate(self.bytes, sizes), sym.evaluate(self.operations, sizes), self.dtype)


def products(group: ops.Fused) -> Iterator[tuple[Instruction, Dim]]:
    """Those that a kernel computes, and how often. A product that only says how weights were packed is none of them."""
    for ins in (x for x in group.body.instructions if x.op.mnemonic in group.kind.split("+")):
        inner, times = (ins.op.body.instructions, ins.op.limit) if isinstance(ins.op, ops.Loop) else ((ins,), 1)
        yield from ((x, times) for x in inner if multiply_adds(x) != 0)


def _traffic(group: Instruction, body: Module) -> Dim:
    """An operand counts no more than its buffer holds, nor more than is gathered from it, if it is only gathered."""
    amounts = [written(x).shape.bytes for x in body.outputs]
    reads: dict[Instruction, list[Dim]] = {}
    for ins in reversed(body.instructions):
        for at, x in enumerate(() if isinstance(ins.op, ops.View) else ins.inputs):
            is_table = at == 0 and isinstance(ins.op, ops.Gather)
            is_updated = at == 0 and isinstance(ins.op, ops.Update | ops.Fill)
            amount = 0 if is_updated else (ins if is_table else x).shape.elements
            if isinstance(ins.op, ops.Dequantize) and ins in reads:  # as many rows of it as are read of the result
                amount = sym.total(reads[ins]) // max(ins.op.columns, 1) * x.dims[1]
            reads.setdefault(view_chain(x)[0], []).append(amount)
    for x in body.outputs:
        reads.setdefault(view_chain(x)[0], []).append(x.shape.elements)
    by_buffer: dict[Instruction, list[Dim]] = {}
    for x, operand in zip(body.parameters, group.inputs):
        distinct = sym.product(dim for dim, stride in zip(x.dims, x.shape.strides) if stride != 0)
        read = sym.minimum(distinct, sym.total(reads.get(x, ())))
        by_buffer.setdefault(view_chain(operand)[0], []).append(read * x.dtype.size)
    return sym.total([*amounts, *(sym.minimum(x.shape.bytes, sym.total(own)) for x, own in by_buffer.items())])
