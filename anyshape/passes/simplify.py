"""Constants, common subexpressions, algebra and chains of views."""

from __future__ import annotations

from anyshape.compiler.ir import Module, Op
from anyshape.compiler.rewrite import Rule, rewrite
from anyshape.ops.folding import fold
from anyshape.ops.fused import break_chain_of_views
from anyshape.passes.rules import algebra, contractions, loops, views

RULES = [*views.RULES, *algebra.RULES, Rule((Op,), fold), *contractions.RULES, break_chain_of_views]


def simplify(module: Module) -> Module:
    return rewrite(loops.drop_fixed_states(module), RULES)
