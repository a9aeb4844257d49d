"""The functions of a host plan that pick an option of a choice, and launch it. choices.py explains the rule."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.targets.base import Kernel
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.group import SITE, UNITS
from anyshape.targets.codegen.ir import Value
from anyshape.targets.plan import abi
from anyshape.targets.plan.abi import Plan
from anyshape.targets.plan.choices import Choice
from anyshape.targets.plan.costs import row_starts
from anyshape.targets.plan.function import PlanFunction

_INVALID = 1 << 58  # nanoseconds: above any cost, and a sequence's sum of them still fits
_UNPICKED, _NONE_VALID = -2, -1


def _with_steps(choices: Iterable[Choice]) -> Iterator[Choice]:
    for choice in choices:
        yield choice
        sequences = (option for option in choice.options if not isinstance(option, Kernel))
        yield from _with_steps(step.choice for sequence in sequences for step in sequence)


class Chooser:
    """`fixed` are the symbols that keep their values through a run: a choice that has no others is made once."""

    def __init__(self, plan: Plan, kernels: Sequence[Kernel], fixed: Iterable[Symbol]) -> None:
        self._plan, self._fixed = plan, {*fixed, UNITS, SITE}
        self._kernels, self._rows = {kernel: at for at, kernel in enumerate(kernels)}, row_starts(kernels)
        self._numbers = {choice: at for at, choice in enumerate(dict.fromkeys(_with_steps(plan.choices)))}
        self._picks = ir.Pointer(DType.i64, "picks", writable=True)  # each choice's option, once a run has picked it

    def begin(self, emit: PlanFunction) -> None:
        emit.emit(ir.Allocate(self._picks, max(len(self._numbers), 1)))
        with emit.loop(len(self._numbers)) as at:
            emit.store(self._picks, at, _UNPICKED)

    def launch(self, emit: PlanFunction, choice: Choice, site: Dim, addresses: Sequence[Value]) -> None:
        status = emit.call(f"launch_{self._numbers[choice]}", DType.i64, emit.frame, self._picks, site, *addresses)
        emit.fail_unless(emit("eq", status, 0), status)

    def functions(self) -> list[ir.Function]:
        return [write(choice) for choice in self._numbers for write in (self._picker, self._launcher)]

    def _enter(self, choice: Choice) -> PlanFunction:
        emit = PlanFunction(self._plan)
        emit.recall(symbol for symbol in choice.sizes if symbol not in (UNITS, SITE))
        emit.emit(ir.Define(UNITS, emit.word(abi.UNITS)))
        return emit

    def _pick(self, emit: PlanFunction, choice: Choice) -> Value:
        return emit.call(f"pick_{self._numbers[choice]}", DType.i64, emit.frame, self._picks)

    def _cost(self, emit: PlanFunction, kernel: Kernel) -> Value:
        table, start = emit.locate(emit.word(abi.COSTS), DType.i64, writable=False), self._rows[kernel]
        sixteenths = emit.value(0)
        for at, count in enumerate(kernel.estimate.counts, start + 1):
            sixteenths = emit("add", sixteenths, emit("mul", emit.load(table, at), count))
        cost = emit("add", emit.load(table, start), emit("shr", sixteenths, 4))
        return emit("where", emit("le", 0, kernel.valid), cost, _INVALID)

    def _picker(self, choice: Choice) -> ir.Function:
        """Notes the cheapest valid option, and returns its cost."""
        emit = self._enter(choice)
        picked, lowest = emit.value(_NONE_VALID), emit.value(_INVALID // 2)
        for number, option in enumerate(choice.options):
            if isinstance(option, Kernel):
                cost = self._cost(emit, option)
            else:
                cost = emit.value(0)
                for step in option:
                    cost = emit("add", cost, self._pick(emit, step.choice))
            better = emit("lt", cost, lowest)
            picked, lowest = emit("where", better, number, picked), emit("where", better, cost, lowest)
        emit.store(self._picks, self._numbers[choice], picked)
        emit.leave(emit("where", emit("eq", picked, _NONE_VALID), _INVALID, lowest))
        return emit.function(f"pick_{self._numbers[choice]}", [emit.frame, self._picks], Value(DType.i64))

    def _launcher(self, choice: Choice) -> ir.Function:
        """Takes a site's number and the addresses of the choice's buffers, and returns a status."""
        emit, place = self._enter(choice), self._numbers[choice]
        addresses = [Value(DType.i64, hint="buffer") for _ in range(choice.buffers)]
        with emit.when(emit("eq", choice.elements, 0)):
            emit.leave(0)
        once = set(choice.sizes) <= self._fixed
        with emit.when(emit("eq", emit.load(self._picks, place), _UNPICKED) if once else None):
            self._pick(emit, choice)
        picked = emit.load(self._picks, place)
        longest = max((len(phase) for x in choice.options if isinstance(x, Kernel) for phase in x.phases), default=0)
        words = emit.allocate("words", DType.i64, longest + len(addresses) + 2 + len(choice.sizes))
        for number, option in enumerate(choice.options):
            with emit.when(emit("eq", picked, number)):
                if isinstance(option, Kernel):
                    self._launch_phases(emit, option, words, addresses, choice.sizes)
                else:
                    for step in option:
                        self.launch(emit, step.choice, SITE + step.site, [addresses[at] for at in step.buffers])
                emit.leave(0)
        emit.leave(abi.TOO_LARGE)
        return emit.function(f"launch_{place}", [emit.frame, self._picks, SITE, *addresses], Value(DType.i64))

    def _launch_phases(
        self, emit: PlanFunction, kernel: Kernel, words: ir.Pointer, addresses: Sequence[Value], sizes: Sequence[Dim]
    ) -> None:
        workspace = 0 if kernel.workspace == 0 else emit.reserve(abi.WORKSPACE_BLOCK, emit.value(kernel.workspace))
        for geometry in kernel.phases:
            arguments = [*geometry, *addresses, emit.word(abi.FAULT), workspace, *sizes]
            for at, word in enumerate(arguments):
                emit.store(words, at, word)
            emit.host(abi.LAUNCH, self._kernels[kernel], words, len(arguments))
