"""Finding, from sample inputs, the nodes whose operands a 16-bit precision must leave in fp32.

The fused fp32 program runs in the interpreter, which rounds the operands of some nodes as `precision` would. Ranges
decide first. If the outputs are then still too far from fp32's, a search finds the nodes that are to blame.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from anyshape import ops
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Instruction, Module, Result
from anyshape.compiler.symbolic import Symbol
from anyshape.errors import InputError
from anyshape.ops.interpreter import Inspector, evaluate_module
from anyshape.passes.precision import rounded_operands

Sample: TypeAlias = tuple[Sequence[Array], dict[Symbol, int]]  # a module's inputs, and the sizes that they give

_PEAKS = (2.0**-12, 65504 / 4)  # between which fp16 is trusted with a tensor. Other inputs may reach further
_TOLERANCE = {DType.f16: 5e-3, DType.bf16: 3e-2}  # relative L2 error of an output: half of what `verify` allows
_MASKED = -9000  # an output of this or less is a mask, and would hide the error of the rest
_MOST_SPLITS = 24  # each takes two runs
_SMALL_SHARE = 0.25  # of the work
_STEPS = tuple(map(ops.Pointwise, ("floor", "ceil", "round")))


@dataclass(frozen=True)
class Calibration:
    wide: frozenset[str]
    share: float  # of the work on the samples that those nodes do
    error: float  # the largest that is left


def _once(x: Array) -> Array:
    """An array without its repeats."""
    return x[(*(slice(1 if stride == 0 else None) for stride in x.strides), ...)]


def _distance(got: Array, want: Array) -> float:
    if got.shape != want.shape:
        return math.inf
    if not DType.of(want.dtype).is_float:
        return np.count_nonzero(got != want) / max(want.size, 1)
    got, want = got.astype(np.float64), want.astype(np.float64)
    counts = np.isfinite(want) & ((want > _MASKED) | (want.max(initial=0) > -_MASKED) | (want <= _MASKED).all())
    error = float(np.linalg.norm(got[counts] - want[counts])) / max(float(np.linalg.norm(want[counts])), 1e-300)
    return math.inf if math.isnan(error) else error


class _Simulation:
    def __init__(self, module: Module, half: DType, samples: Sequence[Sample]) -> None:
        self._module, self._half, self._samples = module, half, samples
        self._operands = {ins: places for ins, places in rounded_operands(module, half).items() if ins.nodes}
        self.work: Counter[str] = Counter()  # of each node that rounds, in the order of running: multiply-adds or reads
        self._peaks: dict[tuple[Instruction, int], float] = defaultdict(float)
        self._wanted = [self._run(sample, self._measure) for sample in samples]

    def _run(self, sample: Sample, inspect: Inspector) -> list[Array]:
        return evaluate_module(self._module, sample[0], dict(sample[1]), inspect=inspect)

    def _measure(self, ins: Instruction, operands: list[Array]) -> None:
        for at in self._operands.get(ins, ()):
            sizes = np.abs(_once(operands[at]))
            self._peaks[ins, at] = float(sizes.max(initial=self._peaks[ins, at], where=sizes < np.inf))
        if ins in self._operands:
            self.work[ins.nodes[-1]] += _work(ins, operands)

    def out_of_range(self) -> set[str]:
        limits = _PEAKS if self._half == DType.f16 else (0, math.inf)
        return {ins.nodes[-1] for (ins, _), peak in self._peaks.items() if peak and not limits[0] <= peak <= limits[1]}

    def error(self, narrow: Collection[str], number: int) -> float:
        """That of a sample's worst output, when these nodes' operands are rounded."""

        def round_operands(ins: Instruction, operands: list[Array]) -> None:
            for at in self._operands.get(ins, ()) if ins.nodes and ins.nodes[-1] in narrow else ():
                rounded = _once(operands[at]).astype(self._half.numpy).astype(np.float32)
                operands[at] = np.broadcast_to(rounded, operands[at].shape)

        try:
            outputs = self._run(self._samples[number], round_operands)
        except InputError:  # rounding has changed a size or an index
            return math.inf
        return max(map(_distance, outputs, self._wanted[number]), default=0)


def _work(ins: Instruction, operands: Sequence[Array]) -> int:
    match ins.op, operands:
        case ops.Dot(), [a, b]:
            return int(a.size * b.shape[-1])
        case ops.Conv(strides), [x, w]:
            return int(math.prod(x.shape[:-1]) * w.size // math.prod(strides))
        case ops.Attention(), [q, k, v, *_]:
            return int(math.prod(q.shape[:-1]) * k.shape[-2] * (k.shape[-1] + v.shape[-1]))
    return operands[-1].size  # for a gather, its indices


def _before_sizes(module: Module) -> set[str]:
    """The nodes that lead to a number which is rounded and then decides a size, such as a phoneme's duration.

    The samples cannot speak for these: some other input always lies near a step.
    """
    sizing: set[Instruction] = set()
    stepping: set[Instruction] = set()
    for ins in reversed(module.instructions):
        inner = ins.op.body.instructions if isinstance(ins.op, ops.Fused) else ()
        if isinstance(ins.op, ops.Bind) or ins in sizing:
            sizing.update(ins.inputs)
        if ins in stepping or (ins in sizing and any(x.op in _STEPS for x in inner)):
            stepping.update((ins, *ins.inputs))
    return {node for ins in stepping if not isinstance(ins.op, Result) for node in ins.nodes}


def _blamed(simulation: _Simulation, nodes: Sequence[str], number: int, tolerance: float) -> set[str]:
    """Nodes that do little work and cause much of a sample's error, found by halving runs of them.

    The errors of separate roundings add up in squares.
    """
    errors: dict[tuple[str, ...], float] = {tuple(nodes): math.inf}

    def work(part: Sequence[str]) -> int:
        return 1 + sum(simulation.work[node] for node in part)

    def rejected() -> list[tuple[str, ...]]:
        room, found = tolerance**2, []
        for part in sorted(errors, key=lambda part: errors[part] / math.sqrt(work(part))):
            if errors[part] <= tolerance and errors[part] ** 2 <= room:
                room -= errors[part] ** 2
            else:
                found.append(part)
        return found

    for _ in range(_MOST_SPLITS):
        if not (part := max((x for x in rejected() if len(x) > 1), key=work, default=None)):
            break
        del errors[part]
        for half in (part[: len(part) // 2], part[len(part) // 2 :]):
            errors[half] = simulation.error(set(half), number)
    return {node for part in rejected() for node in part}


def calibrate(module: Module, half: DType, samples: Sequence[Sample]) -> Calibration:
    """For a module that is ready for `precision`."""
    simulation = _Simulation(module, half, samples)
    work, tolerance = simulation.work, _TOLERANCE[half]

    def share(nodes: Collection[str]) -> float:
        return sum(work[node] for node in nodes) / max(work.total(), 1)

    wide, aim = simulation.out_of_range(), tolerance
    if share(sizing := _before_sizes(module) & work.keys()) <= _SMALL_SHARE:
        wide |= sizing
    while True:
        narrow = [node for node in work if node not in wide]
        errors = [simulation.error(set(narrow), number) for number in range(len(samples))]
        if max(errors) <= tolerance or not narrow:
            return Calibration(frozenset(wide), share(wide), max(errors))
        aim /= 2  # what is left of the error must not tip another sample over, as each round costs many runs
        wide |= _blamed(simulation, narrow, errors.index(max(errors)), aim) or set(narrow)
