"""Storing weights in the order in which the CPU's kernels read them."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from anyshape import ops
from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Instruction, Module
from anyshape.ops.dequantize import along_depth
from anyshape.ops.folding import constant_value
from anyshape.ops.views import concrete
from anyshape.passes.shared.repack import Form, innermost, replace_operands
from anyshape.targets.codegen.group import is_small
from anyshape.targets.codegen.native import Machine
from anyshape.targets.cpu.kernels.amx import tiled_panel
from anyshape.targets.cpu.kernels.compressed import panels_for
from anyshape.targets.cpu.kernels.direct import has_narrow_groups, is_head, is_thin
from anyshape.targets.cpu.kernels.tiles import Panel
from anyshape.targets.cpu.kernels.winograd import Transform
from anyshape.targets.cpu.memory import Slab


def _pack(matrices: Array, panel: Panel, slab: Slab) -> Array:
    """`[batch, N, K]` as `[batch, panel, K / pairing, width, pairing]`."""
    batch, n, k = matrices.shape
    packed = slab.zeros((batch, *concrete(panel.packed_dims(n, k))), matrices.dtype)
    for part in range(panel.pairing):
        source, whole = matrices[..., part :: panel.pairing], n // panel.width
        to = packed[:, :, : source.shape[-1], :, part].swapaxes(2, 3)
        to[:, :whole] = source[:, : whole * panel.width].reshape(to[:, :whole].shape)
        to[:, whole:, : n % panel.width] = source[:, None, whole * panel.width :]
    return packed


def _unpack(build: Builder, packed: Instruction, n: int, k: int) -> Instruction:
    batch, panels, depth, width, pairing = packed.dims
    x = build(ops.Reshape((batch, panels * width, depth * pairing)), build(ops.Transpose((0, 1, 3, 2, 4)), packed))
    return x if x.dims[1:] == (n, k) else build(ops.Slice((0, 0, 0), (1, 1, 1), (batch, n, k)), x)


def _repeated(x: Instruction) -> Array | None:
    """A constant operand, with size 1 along the leading axes over which it is repeated."""
    source = x.inputs[0] if isinstance(x.op, ops.Broadcast) and x.inputs[0].dims[-2:] == x.dims[-2:] else x
    if (value := constant_value(source)) is None or value.size <= 1:
        return None
    return value[tuple(slice(1 if stride == 0 else None) for stride in value.strides[:-2])]


class _Packer:
    def __init__(self, machine: Machine) -> None:
        self._machine, self._slab = machine, Slab()
        self._packed: dict[ops.Constant, dict[Panel, Array]] = {}  # by the matrices, so that shared weights stay shared

    def _panels(self, matrices: Array, user: Instruction, restore: Callable[..., Instruction], *more: Array) -> Form:
        (a, b), (_, n, k) = (x.dtype for x in user.inputs[:2]), matrices.shape
        panel = tiled_panel(a, b, n, k, self._machine) or Panel.of(a, b, n, self._machine, is_small(matrices))
        return self._in(panel, matrices, restore, *more)

    def _in(self, panel: Panel, matrices: Array, restore: Callable[..., Instruction], *more: Array) -> Form:
        _, n, k = matrices.shape
        forms = self._packed.setdefault(ops.Constant(matrices[0] if len(matrices) == 1 else matrices), {})
        if panel not in forms:
            forms[panel] = _pack(matrices, panel, self._slab)
        return [forms[panel], *more], lambda build, x, *xs: restore(build, _unpack(build, x, n, k), *xs)

    def weights(self, user: Instruction, x: Instruction) -> Form | None:
        """The packed form of `x`, if it is the constant second operand of a product."""
        if isinstance(user.op, ops.Dot) and x.dims[-1] != 1 and (value := _repeated(x)) is not None:
            transposed, dims = value.swapaxes(-1, -2), value.shape

            def restore(build: Builder, y: Instruction) -> Instruction:
                y = build(ops.Reshape(dims), build(ops.Transpose((0, 2, 1)), y))
                return y if dims == x.dims else build(ops.Broadcast(x.dims), y)

            return self._panels(transposed.reshape(-1, *transposed.shape[-2:]), user, restore)
        if isinstance(user.op, ops.Conv) and (value := constant_value(x)) is not None and value.size > 1:
            if (winograd := Transform.suiting(user)) and np.isfinite(value).all():
                return self._transformed(value, user, winograd)
            if is_head(user):
                return None
            if has_narrow_groups(user) or is_thin(user):
                return innermost(value, 0, x.dims)
            matrices = value.reshape(user.op.groups, -1, math.prod(value.shape[1:]))
            return self._panels(matrices, user, lambda build, y: build(ops.Reshape(x.dims), y))
        return None

    def codes(self, body: Module, user: Instruction, at: int, x: Instruction) -> Form | None:
        """The packed form of `x`, if it is a constant operand of a product's compressed weights."""
        read = (along_depth(y.inputs[1]) for y in body.instructions if isinstance(y.op, ops.Dot))
        if user not in (found[1] for found in read if found) or (value := constant_value(x)) is None:
            return None
        panel = panels_for(user, self._machine)[at > 0]
        return self._in(panel, value[None], lambda build, y: build(ops.Reshape(x.dims), y))

    def _transformed(self, value: Array, user: Instruction, winograd: Transform) -> Form:
        """Weights for Winograd's algorithm. A left inverse of its transform gives the taps back."""
        *planes, rows, columns, channels = range(1, value.ndim)
        value = (turn := ops.Transpose((0, rows, columns, *planes, channels))).evaluate(value)
        outputs, inputs, (points, taps) = value.shape[0], math.prod(value.shape[3:]), winograd.weights.shape
        matrices = (winograd.weights @ value.reshape(outputs, taps, inputs)).astype(value.dtype).reshape(1, outputs, -1)

        def restore(build: Builder, y: Instruction, inverse: Instruction) -> Instruction:
            left, right = (
                build(ops.Broadcast((outputs, taps, points)), inverse),
                build(ops.Reshape((outputs, points, inputs)), y),
            )
            return build(turn.inverse, build(ops.Reshape(value.shape), build(ops.Dot(), left, right)))

        return self._panels(matrices, user, restore, np.linalg.pinv(winograd.weights)[None].astype(value.dtype))

    def table(self, user: Instruction, at: int, x: Instruction) -> Form | None:
        """The packed form of `x`, if it is an embedding table that a product has packed too."""
        is_table = isinstance(user.op, ops.Dequantize) or (isinstance(user.op, ops.Gather) and at == 0)
        value = constant_value(x) if is_table and x.shape.rank == 2 else None
        if value is None or not (forms := self._packed.get(ops.Constant(value))):
            return None
        return [next(iter(forms.values()))], lambda build, y: build(
            ops.Reshape(x.dims), _unpack(build, y, *value.shape)
        )


def pack_weights(module: Module, machine: Machine) -> Module:
    packer = _Packer(machine)
    module = replace_operands(module, lambda _, user, at, x: packer.weights(user, x) if at == 1 else None)
    module = replace_operands(module, packer.codes)
    return replace_operands(module, lambda _, user, at, x: packer.table(user, at, x))
