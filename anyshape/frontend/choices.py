"""Questions about sizes whose answers shape the program itself, such as whether a Squeeze drops an axis.

The importer settles on an answer and guards it. A run that breaks such a guard is no error: it needs the program for
the other answer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Guard, Module
from anyshape.compiler.symbolic import Symbol
from anyshape.ops.tracing import Tracer


@dataclass
class Choices:
    """The answers of one import. Each goes by the reason of its guard, which names the node and the question."""

    known: Mapping[str, bool] = field(default_factory=dict)  # from the guards that a run broke
    sizes: Mapping[Symbol, int] = field(default_factory=dict)  # of the inputs of that run
    made: dict[str, bool] = field(default_factory=dict)
    guessed: list[str] = field(default_factory=list)  # those that neither `known` nor `sizes` settled
    remote: set[str] = field(default_factory=set)  # those whose other answer hardly any model meets
    _asked: dict[str, list[Guard]] = field(default_factory=lambda: defaultdict(list))

    def decide(self, tracer: Tracer, claim: Guard, guess: bool, *, remote: bool = False) -> bool:
        """Whether the program is to take `claim` as true. Its reason is the question, as in "axis 0 is 1"."""
        if (answer := settled(tracer, claim)) is not None:
            return answer
        what = f"depending on whether {claim.reason}"
        if claim not in (asked := self._asked[f"{tracer.reason}, {what}"]):  # names may repeat in subgraphs
            asked.append(claim)
        what += f" (question {number + 1})" if (number := asked.index(claim)) else ""
        reason = f"{tracer.reason}, {what}"
        if claim.symbols <= self.sizes.keys():
            answer = sym.evaluate(claim.slack, self.sizes) >= 0
        elif (answer := self.known.get(reason)) is None:
            answer = guess
            self.guessed += [] if remote else [reason]
        self.made[reason] = answer
        self.remote |= {reason} if remote else set()
        guard = claim if answer else _denied(claim)
        tracer.require(guard.left, guard.relation, guard.right, what)
        return answer

    def guarded_in(self, main: Module) -> dict[str, bool]:
        """The answers that a program rests on. The others were given in traces that were abandoned."""
        modules = [main, *(module for ins in main.walk() for module in ins.op.modules)] if self.made else []
        reasons = {guard.reason for module in modules for guard in module.guards}
        return {reason: answer for reason, answer in self.made.items() if reason in reasons}


def settled(tracer: Tracer, claim: Guard) -> bool | None:
    """The truth of a claim, if a proof or an earlier guard gives it."""
    resolve = tracer.equalities.resolve
    for guard, answer in ((claim, True), (_denied(claim), False)):
        if sym.provably_nonnegative(Guard(resolve(guard.left), guard.relation, resolve(guard.right)).slack):
            return answer
        if any(guard in scope.build.guards for scope in tracer.scopes()):
            return answer
    return None


def _denied(claim: Guard) -> Guard:
    if claim.relation == "<=":
        return Guard(claim.right + 1, "<=", claim.left)
    return Guard(1, "<=", sym.maximum(claim.left - claim.right, claim.right - claim.left))
