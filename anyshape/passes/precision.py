"""Convert an fp32 graph to 16 bits.

This runs after fusion, so it decides only how tensors are stored between kernels and what the matrix units are fed.
Arithmetic within a kernel stays fp32, which keeps every norm and softmax safe. A stored tensor stays fp32 unless it
descends from a matrix product or a large weight, and also if it is a sum, is a coordinate or follows from those alone,
may hold a huge mask constant, or is by its estimated magnitude near an end of fp16's range. The nodes that are named
`wide` get their operands unrounded.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from enum import Flag, auto

import numpy as np

from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import HALVES, DType
from anyshape.compiler.ir import Constant, Instruction, Module, Parameter, Result, parameter_name
from anyshape.compiler.pipeline import Pass
from anyshape.compiler.shape import Shape
from anyshape.ops import Cast, Cumulative, Dequantize, Fused, Loop, Pointwise, Reduce, Update, View
from anyshape.ops.control import Control
from anyshape.ops.region import producer, updated_operand
from anyshape.ops.views import view_chain
from anyshape.passes.shared.coordinates import coordinates
from anyshape.passes.shared.magnitudes import Magnitudes
from anyshape.passes.shared.outline import (
    CONTRACTIONS,
    Body,
    matrix_operands,
    unscaled_product,
    weighs_windows,
    with_views,
)

_SMALLEST_WEIGHT = 4096  # elements; biases and scales are smaller, and stay exact
_LARGEST = {DType.f16: (2 - 2**-10) * 2.0**15, DType.bf16: (2 - 2**-7) * 2.0**127}
# The magnitudes, as powers of two, that fp16 is trusted with. An fp32 product costs far more than an fp32 tensor.
_STORABLE, _MULTIPLIABLE = (-12, 12), (-15, 14)
_BOUNDED = tuple(map(Pointwise, ("exp", "sigmoid", "tanh", "erf", "sin", "cos")))


class _Nature(Flag):
    ACTIVATION = auto()
    HUGE = auto()  # may hold a finite constant that the narrow type would turn into an infinity
    SUM = auto()  # a reduction's result, not yet put back beside the elements


def _natures(
    module: Module, given: Sequence[_Nature], half: DType, exact_outputs: Collection[int] = ()
) -> dict[Instruction, list[_Nature]]:
    """`exact_outputs` are the positions of the module's outputs that serve as coordinates outside it."""
    found, exact = {x: [nature] for x, nature in zip(module.parameters, given)}, coordinates(module, exact_outputs)
    for ins in module.instructions:
        inputs, nature = [found[x][0] for x in ins.inputs], _Nature(0)
        for each in inputs:
            nature |= each
        match ins.op:
            case Fused(_, body):
                inner = _natures(body, inputs, half, [at for at in range(len(ins.shapes)) if (ins, at) in exact])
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
            case Cast() if ins.inputs[0].dtype.is_integer and unscaled_product(ins.inputs[0]):
                nature = _Nature.ACTIVATION
            case Reduce("add" | "mul") | Cumulative("add" | "mul") if not weighs_windows(ins):
                nature |= _Nature.SUM
            case op if op in _BOUNDED:
                nature &= _Nature.ACTIVATION
            case Pointwise("min") if clipped := _clipped(ins, _LARGEST[half]):
                nature = found[clipped][0]
            case Pointwise() if _Nature.ACTIVATION in inputs:
                nature &= ~_Nature.SUM
        if (ins, 0) in exact:
            nature &= ~_Nature.ACTIVATION
        found[ins] = [nature if shape.dtype.is_float else _Nature(0) for shape in ins.shapes]
    return found


def _clipped(minimum: Instruction, limit: float) -> Instruction | None:
    """The operand of a clip whose open end is spelled as a huge constant. A huge floor by itself may be a mask's."""

    def bound(x: Instruction) -> float:
        op = view_chain(x)[0].op
        return float(op.value.item()) if isinstance(op, Constant) and op.value.size == 1 else math.nan

    match minimum.inputs:
        case [x, high] if bound(high) > limit:
            return x
        case [Instruction(Pointwise("max"), [x, low]), high] if bound(low) < -limit <= bound(high):
            return x
    return None


def _through_control(op: Control, operands: Sequence[_Nature], half: DType) -> tuple[list[_Nature], _Nature]:
    """The natures of its modules' parameters, and that of its results. All stay fp32, so only a mask matters."""
    given, carried = [nature & _Nature.HUGE for nature in operands], op.carried if isinstance(op, Loop) else 0
    returned = given[:carried]
    for module in op.modules:
        found = _natures(module, given, half)
        returned += [found[x][0] & _Nature.HUGE for x in module.outputs]
    results = _Nature.HUGE if any(returned) else _Nature(0)
    return [results] * carried + given[carried:], results


def _updated(x: Instruction) -> list[Instruction]:
    """`x`, and the earlier contents of the buffer in which it lies, if it is an update."""
    before = x.inputs[0] if isinstance(x.op, Update) else updated_operand(*producer(x))
    return [x, *(_updated(before) if before else ())]


def _updates(module: Module) -> dict[Instruction, Instruction]:
    """The last result that lies in each of a state's buffers, by the buffer."""
    return {buffer: x for x in module.outputs if (buffer := _updated(x)[-1]) is not x}


class _Policy:
    """What the modules of one program share."""

    def __init__(self, main: Module, half: DType, wide: Collection[str]) -> None:
        self.half, self._wide = half, frozenset(wide)
        self._magnitudes = Magnitudes(main) if half == DType.f16 else None  # bf16 has the range of fp32
        self.rounded: dict[Instruction, set[int]] = defaultdict(set)  # the operands that come to be read in 16 bits

    def is_wide(self, ins: Instruction) -> bool:
        return not self._wide.isdisjoint(ins.nodes)

    def can_store(self, x: Instruction) -> bool:
        return not self._magnitudes or _STORABLE[0] <= self._magnitudes[x] <= _STORABLE[1]

    def can_multiply(self, product: Instruction, natures: Sequence[_Nature]) -> bool:
        """Whether an fp32 product, whose operands have these natures, may be fed the narrow type."""
        found = self._magnitudes
        sizes = [found.of_operand(product, at) for at in range(len(natures))] if found else []
        fits = all(_MULTIPLIABLE[0] <= size <= _MULTIPLIABLE[1] for size in sizes)
        is_huge = any(_Nature.HUGE in nature for nature in natures)
        return fits and not is_huge and product.inputs[0].dtype == DType.f32 and not self.is_wide(product)


class _Narrowing:
    """Keeps up to two versions of each fp32 tensor, and gives each reader the one that it should have.

    A state's buffer has only one, since a step must touch no more of it than it needs.
    """

    def __init__(self, module: Module, policy: _Policy, keep_io_types: bool, given: Sequence[_Nature]) -> None:
        self.module, self.policy, self.half, self.keep_io_types = module, policy, policy.half, keep_io_types
        self.build = Builder()
        self.natures = _natures(module, given, self.half)
        self.versions: dict[tuple[Instruction, bool], Instruction] = {}
        self.in_place = {x for last in _updates(module).values() for x in _updated(last)}
        self.wanted: set[tuple[Instruction, bool]] = set()
        self.controls = {ins: self.control(ins) for ins in module.instructions if isinstance(ins.op, Control)}

    def control(self, ins: Instruction) -> Control:
        assert isinstance(ins.op, Control)
        given, _ = _through_control(ins.op, [self.natures[x][0] for x in ins.inputs], self.half)
        return ins.op.mapped(Module, lambda module: _Narrowing(module, self.policy, True, given).result())

    def stored_narrow(self, base: Instruction) -> bool:
        fits = base in self.in_place or self.policy.can_store(base)
        return base.dtype == DType.f32 and self.natures[base][0] == _Nature.ACTIVATION and fits

    def narrows_product(self, ins: Instruction, inner: Instruction) -> bool:
        """Whether an instruction in the body of `ins` is an fp32 product whose operands fit the narrow type."""
        assert isinstance(ins.op, Fused)
        outer = dict(zip(ins.op.body.parameters, ins.inputs))
        sources = [outer.get(view_chain(x)[0]) for x in matrix_operands(inner)]
        return self.policy.can_multiply(inner, [self.natures[x][0] if x else _Nature(0) for x in sources])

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
        body, nodes = Body(), self.build.nodes
        self.build.nodes = (*nodes,)  # those of its first reader, without their notes
        (result,) = body.close(self.build, "pointwise", [body(Cast(dtype), body.operand(x))])
        self.build.nodes = nodes
        return result

    def group(self, ins: Instruction, results: list[Instruction | None], wanted: set[tuple[Instruction, bool]]) -> None:
        assert isinstance(ins.op, Fused)
        old, body = ins.op.body, Body()
        outer = dict(zip(old.parameters, ins.inputs))
        new: dict[Instruction, Instruction] = {}

        def cast(x: Instruction, dtype: DType) -> Instruction:
            return x if x.dtype == dtype else body(Cast(dtype), x)

        def value(x: Instruction, narrow: bool | None = None) -> Instruction:
            base, views = view_chain(x)
            if isinstance(base.op, Parameter):
                source = with_views(body, body.operand(self.get(outer[base], narrow)), views)
            elif narrow and isinstance(base.op, Dequantize):
                source = with_views(body, body.copy(base, new[base].inputs, replace(base.op, dtype=self.half)), views)
            else:
                source = with_views(body, new[base], views)
            return cast(source, self.half if narrow else x.dtype)

        def operand(reader: Instruction, at: int) -> Instruction:
            x, narrow = reader.inputs[at], False if self.policy.is_wide(reader) else None
            if at < len(matrix_operands(reader)):
                narrow = self.narrows_product(ins, reader)
                if not narrow and x.dtype == DType.f32:
                    self.build.note(f"an fp32 product: its constants or the calibration rule out {self.half}")
            stored = outer.get(view_chain(x)[0])
            if narrow or (narrow is None and stored and self.stored_narrow(view_chain(stored)[0])):
                self.policy.rounded[reader].add(at)
            return value(x, narrow)

        for inner in old.instructions:
            if isinstance(inner.op, Update):
                buffer = body.operand(self.get(outer[inner.inputs[0]]))
                rows = map(value, inner.inputs[2:])
                new[inner] = body.copy(inner, [buffer, cast(operand(inner, 1), buffer.dtype), *rows])
            elif isinstance(inner.op, Dequantize):  # its scales stay as they are
                inputs = [body.operand(self.get(outer[x], False)) if x in outer else value(x) for x in inner.inputs]
                new[inner] = body.copy(inner, inputs)
            elif not isinstance(inner.op, View):
                new[inner] = body.copy(inner, [operand(inner, at) for at in range(len(inner.inputs))])
        outputs = {
            (result, narrow): cast(value(x), self.half) if narrow else value(x)
            for result, x in zip(results, old.outputs)
            for narrow in (False, True)
            if result and result not in self.in_place and ((result, narrow) in wanted if wanted else not narrow)
        }
        for result, x in zip(results, old.outputs):
            if result and result in self.in_place:
                outputs[result, self.stored_narrow(result)] = new[x]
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
            build.nodes = ins.nodes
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


def _read_wide(module: Module, policy: _Policy) -> set[Instruction]:
    """The stored tensors that a wide node reads."""
    found: set[Instruction] = set()
    for ins in module.instructions:
        if isinstance(ins.op, Fused):
            inner = _read_wide(ins.op.body, policy)
            found.update(view_chain(y)[0] for x, y in zip(ins.op.body.parameters, ins.inputs) if x in inner)
        elif policy.is_wide(ins) and not isinstance(ins.op, View):
            found.update(view_chain(x)[0] for x in ins.inputs)
    return found


def _narrowing(module: Module, policy: _Policy, keep_io_types: bool) -> _Narrowing:
    given = [_Nature(0) if keep_io_types else _Nature.ACTIVATION] * len(module.parameters)
    if updates := _updates(module):  # a buffer is narrow unless what is appended to it must not be
        natures, needed = _natures(module, given, policy.half), _read_wide(module, policy)
        own = {buffer: natures[x][0] | _Nature.ACTIVATION for buffer, x in updates.items()}
        own |= {buffer: _Nature.HUGE for buffer, x in updates.items() if x in needed or not policy.can_store(x)}
        given = [own.get(x, nature) for x, nature in zip(module.parameters, given)]
        natures = _natures(module, given, policy.half)  # and a journal is as wide as the cache whose rows it saves
        given = [natures[updates.get(x, x)][0] for x in module.parameters]
    return _Narrowing(module, policy, keep_io_types, given)


def narrow(module: Module, half: DType, keep_io_types: bool = True, wide: Collection[str] = ()) -> Module:
    """Convert a main module, with its branches and loop bodies."""
    return _narrowing(module, _Policy(module, half, wide), keep_io_types).result()


def rounded_operands(module: Module, half: DType) -> Mapping[Instruction, set[int]]:
    """For the instructions in a module's groups, which operands `narrow` would round."""
    _narrowing(module, policy := _Policy(module, half, ()), True).run(set())
    return policy.rounded


def narrowed_products(module: Module, half: DType, wide: Collection[str]) -> set[Instruction]:
    """The products in an unfused module's loops that may be fed the narrow type."""
    policy, found = _Policy(module, half, wide), set[Instruction]()
    for body in (ins.op.body for ins in module.instructions if isinstance(ins.op, Loop)):
        natures = _natures(body, [_Nature(0)] * len(body.parameters), half)
        products = (x for x in body.instructions if isinstance(x.op, CONTRACTIONS))
        found.update(x for x in products if policy.can_multiply(x, [natures[y][0] for y in matrix_operands(x)]))
    return found


def precision_pass(precision: str | None, keep_io_types: bool = True, wide: Collection[str] = ()) -> Pass | None:
    """The pass for a precision, if it is a 16-bit one."""
    if not (half := HALVES.get(precision)):
        return None
    return Pass("precision", lambda program: program.with_main(narrow(program.main, half, keep_io_types, wide)))
