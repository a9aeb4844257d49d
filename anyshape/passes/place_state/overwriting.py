"""A `write_cache` as updates of a state's buffer, with the journal that `state_ports` describes."""

from __future__ import annotations

from collections.abc import Mapping

from anyshape.compiler import state_ports
from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Guard, Instruction, parameter_name
from anyshape.compiler.shape import Shape
from anyshape.compiler.symbolic import Symbol
from anyshape.ops import Update, WriteCache
from anyshape.ops.decompositions.caches import row_indices, written_rows
from anyshape.ops.decompositions.elements import clamp
from anyshape.ops.tracing import Tensor, Tracer
from anyshape.ops.views import replaced

_IS_MINUS = Symbol("state_sign", 0, 1)


def _op(write: Instruction) -> WriteCache:
    assert isinstance(write.op, WriteCache)
    return write.op


def _rows_key(write: Instruction) -> object:
    """What decides the rows that it writes."""
    op, (_, new, starts) = _op(write), write.inputs
    return starts, new.dims[op.axis], op.size, op.mode


class Overwriter:
    """The first write at some rows saves them for all the caches that share them, so that this takes few launches."""

    def __init__(self, build: Builder, buffers: Mapping[Instruction, Instruction]) -> None:
        """`buffers` has the new parameter for each `write_cache` of the old module."""
        self._build, self._tracer = build, Tracer.on(build)
        self._names = {write: parameter_name(x) for write, x in buffers.items()}
        self._buffers = {write: Tensor(self._tracer, x) for write, x in buffers.items()}
        self._rows: dict[object, Tensor] = {}
        self.journal: dict[str, Instruction] = {}  # the next value of each of its ports
        if buffers:
            build.parameter(state_ports.SIGN, Shape.dense(DType.u8, (0, _IS_MINUS)))

    def write(self, write: Instruction, new: Instruction, starts: Instruction) -> Instruction:
        """The update for an instruction of the old module, given its operands in the new one."""
        op, key, tracer = _op(write), _rows_key(write), self._tracer
        if key not in self._rows:
            self._build.nodes = ()  # what follows serves many nodes
            rows = written_rows(op, Tensor(tracer, starts), new.dims[op.axis])
            self._rows[key] = self._journalled([x for x in self._buffers if _rows_key(x) == key], rows)
            self._build.nodes = write.nodes
        along = [dim if axis in (0, op.axis) else 1 for axis, dim in enumerate(new.dims)]
        rows = self._rows[key].reshape(along).broadcast(new.dims)
        return tracer(Update(op.axis, 0), self._buffers[write], Tensor(tracer, new), rows).ins

    def _journalled(self, writes: list[Instruction], rows: Tensor) -> Tensor:
        """The rows as they are read from the log, so that no write can come before it."""
        number, count = len(self._rows), rows.dims[1]
        for write in writes:
            self._lengthen(write)
        for write in writes:
            axis, buffer = _op(write).axis, self._buffers[write]
            length = write.inputs[0].dims[axis]
            old = clamp(rows.slice(1, 0, sym.minimum(count, length)), 0, buffer.dims[axis] - 1)  # the rest are new
            saved = buffer.gather(0, *row_indices(buffer, axis, old))
            self._keep(state_ports.Saved(number, axis, self._names[write]).name, saved)
        entries = (rows.apply("max", -1) + state_ports.LOG_BIAS) * (1 - 2 * _IS_MINUS)
        return self._keep(state_ports.log(number), entries).apply("abs") - state_ports.LOG_BIAS

    def _lengthen(self, write: Instruction) -> None:
        """Append zeros, since a short sequence of a batch does not write its new rows, and attention may read them."""
        op, buffer = _op(write), self._buffers[write]
        length = write.inputs[0].dims[op.axis]
        if buffer.dims[op.axis] != length:
            zeros = self._tracer.full(replaced(buffer.dims, op.axis, op.size - length), 0, buffer.dtype)
            self._buffers[write] = self._tracer(Update(op.axis, length), buffer, zeros)
        elif op.size != length:
            self._build.guards[Guard(op.size, "<=", length, "the total length, which must fit the cache")] = None

    def _keep(self, name: str, x: Tensor) -> Tensor:
        port = self._build.parameter(name, Shape.dense(x.dtype, x.dims))
        self.journal[name] = self._build(Update(0, 0), port, x.ins)
        return Tensor(self._tracer, self.journal[name])
