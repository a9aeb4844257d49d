"""Convert an fp32 graph to 16 bits.

This runs after fusion, so it decides only how tensors are stored between kernels and what the matrix units are fed.
Arithmetic within a kernel stays fp32, which keeps every norm and softmax safe. A stored tensor stays fp32 unless it
descends from a matrix product or a large weight, and also if it is a sum or may hold a huge mask constant.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from enum import Flag, auto

import numpy as np

from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Constant, Instruction, Module, Parameter, Result, parameter_name
from anyshape.compiler.pipeline import Pass
from anyshape.compiler.shape import Shape
from anyshape.ops import Cast, Dequantize, Fused, Loop, Pointwise, Reduce, Update, View
from anyshape.ops.control import Control
from anyshape.ops.region import updated_operand
from anyshape.ops.views import view_chain
from anyshape.passes.shared.outline import CONTRACTIONS, Body, matrix_operands, with_views

_SMALLEST_WEIGHT = 4096  # elements; biases and scales are smaller, and stay exact
_LARGEST = {DType.f16: (2 - 2**-10) * 2.0**15, DType.bf16: (2 - 2**-7) * 2.0**127}
_BOUNDED = tuple(map(Pointwise, ("exp", "sigmoid", "tanh", "erf", "sin", "cos")))


class _Nature(Flag):
    ACTIVATION = auto()
    HUGE = auto()  # may hold a finite constant that the narrow type would turn into an infinity
    SUM = auto()  # a reduction's result, not yet put back beside the elements


def _natures(module: Module, given: Sequence[_Nature], half: DType) -> dict[Instruction, list[_Nature]]:
    found = {x: [nature] for x, nature in zip(module.parameters, given)}
    for ins in module.instructions:
        inputs, nature = [found[x][0] for x in ins.inputs], _Nature(0)
        for each in inputs:
            nature |= each
        match ins.op:
            case Fused(_, body):
                inner = _natures(body, inputs, half)
                found[ins] = [inner[x][0] for x in body.outputs]
                continue
            case Control() as op:
                nature = _through_control(op, inputs, half)[1]
            case Result(position):
                nature = found[ins.inputs[0]][position]
            case Constant(value) if ins.dtype == DType.f32 and value.size:
                limit = _LARGEST[half]
                if not -limit <= value.min() <= value.max() <= limit and (abs(value[np.isfinite(value)]) > limit).any():
                    nature = _Nature.HUGE
                elif value.size > _SMALLEST_WEIGHT and sum(dim > 1 for dim in value.shape) > 1:
                    nature = _Nature.ACTIVATION
            case op if isinstance(op, CONTRACTIONS):
                nature = _Nature.ACTIVATION
            case Reduce("add" | "mul"):
                nature |= _Nature.SUM
            case op if op in _BOUNDED:
                nature &= _Nature.ACTIVATION
            case Pointwise() if _Nature.ACTIVATION in inputs:
                nature &= ~_Nature.SUM
        found[ins] = [nature if shape.dtype.is_float else _Nature(0) for shape in ins.shapes]
    return found


def _through_control(op: Control, operands: Sequence[_Nature], half: DType) -> tuple[list[_Nature], _Nature]:
    """The natures of its modules' parameters, and that of its results. All stay fp32, so only a mask matters."""
    given, carried = [nature & _Nature.HUGE for nature in operands], op.carried if isinstance(op, Loop) else 0
    returned = given[:carried]
    for module in op.modules:
        found = _natures(module, given, half)
        returned += [found[x][0] & _Nature.HUGE for x in module.outputs]
    results = _Nature.HUGE if any(returned) else _Nature(0)
    return [results] * carried + given[carried:], results


def _source(x: Instruction) -> tuple[Instruction, int]:
    return (x.inputs[0], x.op.position) if isinstance(x.op, Result) else (x, 0)


def _updates(module: Module) -> dict[Instruction, Instruction]:
    """The result that lies in each of a state's buffers, by the buffer."""
    unfused = {x.inputs[0]: x for x in module.outputs if isinstance(x.op, Update)}
    return unfused | {buffer: x for x in module.outputs if (buffer := updated_operand(*_source(x)))}


class _Narrowing:
    """Keeps up to two versions of each fp32 tensor, and gives each reader the one that it should have.

    A state's buffer has only one, since a step must touch no more of it than it needs.
    """

    def __init__(self, module: Module, half: DType, keep_io_types: bool, given: Sequence[_Nature]) -> None:
        self.module, self.half, self.keep_io_types = module, half, keep_io_types
        self.build = Builder()
        self.natures = _natures(module, given, half)
        self.versions: dict[tuple[Instruction, bool], Instruction] = {}
        self.in_place = {x for pair in _updates(module).items() for x in pair}
        self.wanted: set[tuple[Instruction, bool]] = set()
        self.controls = {ins: self.control(ins) for ins in module.instructions if isinstance(ins.op, Control)}

    def control(self, ins: Instruction) -> Control:
        assert isinstance(ins.op, Control)
        given, _ = _through_control(ins.op, [self.natures[x][0] for x in ins.inputs], self.half)
        return ins.op.mapped(Module, lambda module: _Narrowing(module, self.half, True, given).result())

    def stored_narrow(self, base: Instruction) -> bool:
        return base.dtype == DType.f32 and self.natures[base][0] == _Nature.ACTIVATION

    def narrows_product(self, ins: Instruction, inner: Instruction) -> bool:
        """Whether an instruction in the body of `ins` is an fp32 product whose operands fit the narrow type."""
        assert isinstance(ins.op, Fused)
        outer = dict(zip(ins.op.body.parameters, ins.inputs))
        sources = [outer.get(view_chain(x)[0]) for x in matrix_operands(inner)]
        fits = not any(x and _Nature.HUGE in self.natures[x][0] for x in sources)
        return bool(sources) and inner.inputs[0].dtype == DType.f32 and fits

    def get(self, x: Instruction, narrow: bool | None = None) -> Instruction:
        """The narrow or the wide version of a value, or by default the one that it is meant to be stored as."""
        base, views = view_chain(x)
        key = (base, self.stored_narrow(base) if narrow is None else narrow and base.dtype == DType.f32)
        dtype = self.half if key[1] else base.dtype
        if base in self.in_place and key[1] != self.stored_narrow(base):
            return self.converted(self.get(x), dtype)
        self.wanted.add(key)
        if key not in self.versions:
            if isinstance(base.op, Constant):
                self.versions[key] = self.build.constant(base.op.value.astype(dtype.numpy, copy=False))
            else:
                self.versions[key] = self.converted(self.versions[base, not key[1]], dtype)
        return with_views(self.build, self.versions[key], views)

    def converted(self, x: Instruction, dtype: DType) -> Instruction:
        body = Body()
        return body.close(self.build, "pointwise", [body(Cast(dtype), body.operand(x))])[0]

    def group(self, ins: Instruction, results: list[Instruction | None], wanted: set[tuple[Instruction, bool]]) -> None:
        assert isinstance(ins.op, Fused)
        old, body = ins.op.body, Body()
        outer = dict(zip(old.parameters, ins.inputs))
        new: dict[Instruction, Instruction] = {}

        def cast(x: Instruction, dtype: DType) -> Instruction:
            return x if x.dtype == dtype else body(Cast(dtype), x)

        def value(x: Instruction, narrow: bool = False) -> Instruction:
            base, views = view_chain(x)
            if isinstance(base.op, Parameter):
                source = with_views(body, body.operand(self.get(outer[base], narrow or None)), views)
            elif narrow and isinstance(base.op, Dequantize):
                source = with_views(body, body.copy(base, new[base].inputs, replace(base.op, dtype=self.half)), views)
            else:
                source = with_views(body, new[base], views)
            return cast(source, self.half if narrow else x.dtype)

        for inner in old.instructions:
            if isinstance(inner.op, Update):
                buffer = body.operand(self.get(outer[inner.inputs[0]]))
                new[inner] = body.copy(inner, [buffer, cast(value(inner.inputs[1]), buffer.dtype)])
            elif isinstance(inner.op, Dequantize):  # its scales stay as they are
                inputs = [body.operand(self.get(outer[x], False)) if x in outer else value(x) for x in inner.inputs]
                new[inner] = body.copy(inner, inputs)
            elif not isinstance(inner.op, View):
                count = len(matrix_operands(inner)) if self.narrows_product(ins, inner) else 0
                new[inner] = body.copy(inner, [value(x, at < count) for at, x in enumerate(inner.inputs)])
        outputs = {
            (result, narrow): cast(value(x), self.half) if narrow else value(x)
            for result, x in zip(results, old.outputs)
            for narrow in (False, True)
            if result and result not in self.in_place and ((result, narrow) in wanted if wanted else not narrow)
        }
        for result, x in zip(results, old.outputs):
            if result and result in self.in_place:
                outputs[result, self.stored_narrow(result)] = new[x]
        self.build.nodes = ins.nodes
        if outputs:
            self.versions.update(zip(outputs, body.close(self.build, ins.op.kind, list(outputs.values()))))

    def run(self, wanted: set[tuple[Instruction, bool]]) -> Module:
        module, build = self.module, Builder(self.module.guards)
        self.build = build
        self.versions = {key: build.add(x) for key, x in self.versions.items() if isinstance(x.op, Constant)}
        for x in module.parameters:
            narrow = self.stored_narrow(x) if x in self.in_place else x.dtype == DType.f32 and not self.keep_io_types
            shape = Shape.dense(self.half, x.dims) if narrow else x.shape
            self.versions[x, narrow] = build.parameter(parameter_name(x), shape)
        for ins in module.instructions:
            if isinstance(ins.op, View | Constant | Result):
                continue
            later = {user.op.position: user for user in module.users[ins] if isinstance(user.op, Result)}
            results = [ins, *(later.get(position) for position in range(1, len(ins.shapes)))]
            if isinstance(ins.op, Fused):
                self.group(ins, results, wanted)
            elif isinstance(ins.op, Update):
                narrow = self.stored_narrow(ins)
                self.versions[ins, narrow] = build.copy(ins, [self.get(x, narrow) for x in ins.inputs])
            else:
                made = build.results(build.copy(ins, [self.get(x, False) for x in ins.inputs], self.controls.get(ins)))
                self.versions.update({(old, False): x for old, x in zip(results, made) if old})
        return build.finish(
            [self.get(x, None if x in self.in_place else not self.keep_io_types) for x in module.outputs]
        )

    def result(self) -> Module:
        """A first run learns which versions are read, and a second has each kernel write just those."""
        self.run(set())
        return self.run(set(self.wanted))


def narrow(module: Module, half: DType, keep_io_types: bool = True) -> Module:
    """Convert a main module, with its branches and loop bodies."""
    given = [_Nature(0) if keep_io_types else _Nature.ACTIVATION] * len(module.parameters)
    if updates := _updates(module):  # a buffer is narrow unless what is appended to it must not be
        natures = _natures(module, given, half)
        own = {buffer: natures[x][0] | _Nature.ACTIVATION for buffer, x in updates.items()}
        given = [own.get(x, nature) for x, nature in zip(module.parameters, given)]
    return _Narrowing(module, half, keep_io_types, given).result()


def precision_pass(precision: str | None, keep_io_types: bool = True) -> Pass | None:
    """The pass for a precision, if it is a 16-bit one."""
    if not (half := {"fp16": DType.f16, "bf16": DType.bf16}.get(precision or "")):
        return None
    return Pass("precision", lambda program: program.with_main(narrow(program.main, half, keep_io_types)))
