"""Constants, common subexpressions, algebra and chains of views."""

from __future__ import annotations

from anyshape.compiler.ir import Constant, Instruction, Module, Op
from anyshape.compiler.rewrite import Rule, annotate, rewrite
from anyshape.ops.decompositions.caches import decompose_cache_write
from anyshape.ops.folding import fold
from anyshape.ops.fused import break_chain_of_views
from anyshape.ops.views import View, view_chain
from anyshape.passes.rules import algebra, contractions, loops, scatters, views

RULES = [*views.RULES, *algebra.RULES, Rule((Op,), fold), *contractions.RULES, *scatters.RULES, break_chain_of_views]


def _notes_of_weights(ins: Instruction) -> list[str]:
    """A constant is in no kernel, so its notes go to its readers."""
    bases = [] if isinstance(ins.op, View) else [view_chain(x)[0] for x in ins.inputs]
    return [note for x in bases if isinstance(x.op, Constant) for note in x.notes if note not in ins.notes]


def simplify(module: Module, keep_cache_writes: bool = False) -> Module:
    rules = RULES if keep_cache_writes else [*RULES, decompose_cache_write]
    return annotate(rewrite(loops.drop_fixed_states(module), rules), _notes_of_weights)
