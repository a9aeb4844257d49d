"""Using the equalities that guards enforce to say a module in fewer symbols."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.ir import Guard, Instruction, Module, Result, parameter_name
from anyshape.compiler.shape import Shape
from anyshape.compiler.symbolic import Apply, Atom, Dim, Expr, Symbol
from anyshape.ops.views import Reshape


class Equalities:
    """A substitution that replaces atoms by what the main module's guards make them equal to."""

    def __init__(self) -> None:
        self._values: dict[Atom, Dim] = {}
        self._resolved = sym.Substitution({})
        self._declared: dict[Symbol, int] = {}  # the inputs' symbols, numbered in order

    def declare(self, dims: Sequence[Dim]) -> None:
        for dim in dims:
            for symbol in sym.symbols(dim):
                self._declared.setdefault(symbol, len(self._declared))

    def resolve(self, x: Dim) -> Dim:
        return self._resolved(x) if self._values else x

    def learn(self, left: Dim, right: Dim) -> None:
        """Solve `left == right` for its most complicated atom, or else for the symbol that was declared last."""
        gap = left - right
        late = len(self._declared)
        for atom in sorted(
            sym.atoms(gap), key=lambda a: (-a.depth, -max(self._declared.get(s, late) for s in a.symbols))
        ):
            if (parts := sym.linear_in(gap, atom)) and parts[0] in (1, -1):
                value = -parts[0] * parts[1]
                if self._may_replace(atom, value):
                    step = sym.Substitution({atom: value})
                    self._values = {key: step(old) for key, old in self._values.items()} | {atom: value}
                    self._resolved = sym.Substitution(self._values)
                    return

    def _may_replace(self, atom: Atom, value: Dim) -> bool:
        """The value must be known as early as the atom is, keep its sign, and be no more complicated."""
        nested = any(isinstance(other, Apply) and other.depth >= atom.depth for other in sym.atoms(value))
        early = sym.symbols(value) <= self._declared.keys() | atom.symbols
        return early and not nested and (atom.lo < 0 or sym.lower(value) >= 0)

    def _resolved_guard(self, guard: Guard) -> Guard:
        return replace(guard, left=self.resolve(guard.left), right=self.resolve(guard.right))

    def apply(self, module: Module, *, in_guards: bool = False) -> Module:
        """The module with the substitution made throughout. Its guards stay by default, since they justify it."""
        if not self._values:
            return module
        build = Builder(map(self._resolved_guard, module.guards) if in_guards else module.guards)
        made: dict[Instruction, Instruction] = {}
        for x in module.parameters:
            made[x] = build.parameter(parameter_name(x), Shape.dense(x.dtype, list(map(self.resolve, x.dims))))
        new = dict(made)
        for ins in module.instructions:
            op = ins.op.mapped(Module, partial(self.apply, in_guards=in_guards))
            op = op.mapped(Expr, lambda x, bound=op.binds: x if x in bound else self.resolve(x))  # type: ignore[misc]
            source = made if isinstance(op, Result) else new
            made[ins] = new[ins] = build.copy(ins, [source[x] for x in ins.inputs], op)
            if made[ins].dims != (dims := tuple(map(self.resolve, ins.dims))):  # equal, but in another form
                new[ins] = build(Reshape(dims), made[ins])
        return build.finish(new[x] for x in module.outputs)
