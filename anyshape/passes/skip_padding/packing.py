"""Moving tensors between the padded form, `[batch, seq]`, and the packed one, `[1, tokens]`."""

from __future__ import annotations

from dataclasses import dataclass

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.ops import Bind, Broadcast, Cumulative, Scatter
from anyshape.ops.tracing import Tensor
from anyshape.passes.skip_padding.axes import Tokens, quotient, repeated_axes


@dataclass(frozen=True)
class _Frame:
    """Views between a tensor and `[batch, seq, before, between, after]`, at any batch size and length.

    The last three are the runs of elements that lie around the batch and the sequence.
    """

    dims: Dims
    tokens: Tokens
    runs: Dims
    seq_first: bool

    @staticmethod
    def of(dims: Dims, tokens: Tokens) -> _Frame:
        outer, inner = tokens.digits[0], tokens.digits[-1]
        seq_first = outer != inner and not sym.divides(inner.stride(dims) * inner.extent, outer.stride(dims))
        outer, inner = (inner, outer) if seq_first else (outer, inner)
        before, after = quotient(sym.product(dims), outer.stride(dims) * outer.extent), inner.stride(dims)
        between = quotient(outer.stride(dims), inner.extent * after) if outer != inner else 1
        return _Frame(dims, tokens, (before, between, after), seq_first)

    def opened(self, x: Tensor, batch: Dim, seq: Dim) -> Tensor:
        before, between, after = self.runs
        if self.seq_first:
            return x.reshape((before, seq, between, batch, after)).transpose((3, 1, 0, 2, 4))
        return x.reshape((before, batch, between, seq, after)).transpose((1, 3, 0, 2, 4))

    def closed(self, x: Tensor) -> Tensor:
        order = (2, 1, 3, 0, 4) if self.seq_first else (2, 0, 3, 1, 4)
        return x.transpose(order).reshape(self.tokens.resized(self.dims, *x.dims[:2]))


def laid_over(x: Tensor, dims: Dims, tokens: Tokens) -> Tensor:
    """A tensor of `[batch, seq]`, repeated so that each element of `dims` has its token's value."""
    frame = _Frame.of(dims, tokens)
    return frame.closed(x.reshape((*x.dims, 1, 1, 1)).broadcast((*x.dims, *frame.runs)))


def _shrunk(x: Tensor, axes: set[int]) -> Tensor:
    """The same tensor with size 1 along some of the axes where it repeats."""
    if not isinstance(x.ins.op, Broadcast):
        return x
    dims = tuple(1 if axis in axes else dim for axis, dim in enumerate(x.dims))
    return x.tracer(Broadcast(dims), Tensor(x.tracer, x.ins.inputs[0]))


class Packing:
    """Where the live tokens lie, in both forms. Making it reads their `count` back."""

    def __init__(self, live: Tensor, count: Symbol) -> None:
        tracer, places, seq = live.tracer, live.elements, sym.maximum(live.dims[1], 1)
        flags = live.reshape([places])
        ones = flags.cast(DType.i64)
        seen = tracer(Cumulative("add"), ones)
        tracer(Bind((count,)), ones.reduce("add", [0]))
        tracer.require(count, "<=", places)
        slots = flags.where(seen - 1, count)
        flat = tracer(Scatter(0), tracer.full([count + 1], 0, DType.i64), tracer.iota(places), slots).slice(0, 0, count)
        self.live, self.count = live, count
        self.slots = slots.reshape(live.dims)  # of each place among the packed; the padded share one past the end
        self.rows, self.columns = flat / seq, flat.apply("rem", seq)  # of each live token
        self.narrow_rows = self.rows.cast(DType.i32)

    def gathered(self, x: Tensor, tokens: Tokens) -> Tensor:
        """The live tokens of `x`, with size 1 along the axes where it repeats."""
        ones = repeated_axes(x.ins)
        if tokens.batch and tokens.batch.axis not in ones:
            ones -= tokens.axes  # a value for each row becomes one for each token
        source, own = _shrunk(x, ones), tokens.without(ones)
        if not own.seqs:
            return source
        frame, (batch, seq) = _Frame.of(source.dims, own), self.live.dims
        if own.batch:
            rows = frame.opened(source, batch, seq).gather(0, self.rows, self.columns)
        else:
            rows = frame.opened(source, 1, seq).squeeze(0).gather(0, self.columns)
        return frame.closed(rows.unsqueeze(0))

    def pack(self, x: Tensor, tokens: Tokens) -> Tensor:
        return self.gathered(x, tokens).broadcast(tokens.resized(x.dims, 1, self.count))

    def unpack(self, x: Tensor, dims: Dims, tokens: Tokens, slots: Tensor | None = None) -> Tensor:
        """The tensor of `dims` with zeros at the padded places. Other `slots` give only some places of each row."""
        frame = _Frame.of(dims, tokens)
        rows = frame.opened(x, 1, self.count).squeeze(0).pad((0, 0, 0, 0), (1, 0, 0, 0))
        return frame.closed(rows.gather(0, slots or self.slots))
