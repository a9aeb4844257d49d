"""What a fused group's kernels have in common: a name and an argument list."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.symbolic import Atom, Dim, Symbol
from anyshape.targets.codegen.ir import Pointer

UNITS = Symbol("units'", 1, 1 << 16)  # the threads of a CPU or the multiprocessors of a GPU, known at load
SITE = Symbol("site'", 0, 1 << 24)  # the number of the launch site, which a kernel reports with a fault


def is_small(weights: Array) -> bool:
    """Whether they are signed bytes of which two products with unsigned ones fit 16 bits, as with `reduce_range`."""
    return bool(weights.dtype == DType.i8.numpy and -64 <= weights.min(initial=0) <= weights.max(initial=0) <= 64)


def holds_unless_empty(condition: Dim, elements: Dim) -> bool:
    """Whether a condition is provably nonnegative wherever there are elements, and so wherever a kernel is launched."""
    needed: list[Atom] = [x for x in sym.atoms(elements) if sym.divides(x, elements)]
    needed += [x for x in sorted(sym.symbols(elements), key=lambda x: x.order) if sym.substitute(elements, {x: 0}) == 0]
    positive = {x: Symbol(f"positive{at}'", 1, x.hi) for at, x in enumerate(needed) if x.lo == 0 < x.hi}
    return sym.provably_nonnegative(sym.substitute(condition, positive))


@dataclass(frozen=True, eq=False)
class Group:
    """A fused group as code generation sees it. Launch sites with equal `key`s share their kernels.

    A kernel's arguments are the `inputs`, the `outputs`, the `fault` word and `workspace`, then the `sizes`.
    """

    kind: str
    body: Module
    constant: tuple[bool, ...]  # which inputs are weights, which no kernel ever writes
    alignment: int  # of every buffer's start, in bytes; 1 promises only that of the element
    small: tuple[int, ...] = ()  # the inputs that are weights which are `is_small`
    looped: bool = False  # whether it is a product that runs in each round of a loop

    @staticmethod
    def of(op: ops.Fused) -> Group:
        """For a pass that asks a family what it takes. Nothing is known of the operands."""
        return Group(op.kind, op.body, (False,) * len(op.body.parameters), 1)

    @cached_property
    def key(self) -> str:
        return f"{self.kind}{self.constant}{self.small}{self.looped}{self.body}"

    @cached_property
    def anchor(self) -> Instruction:
        """The instruction that the kernel is built around."""
        return next(ins for ins in self.body.instructions if ins.op.mnemonic == self.kind.rpartition("+")[2])

    @cached_property
    def inputs(self) -> list[Pointer]:
        return [Pointer(x.dtype, f"in{i}", False, self.alignment) for i, x in enumerate(self.body.parameters)]

    @property
    def reads(self) -> int:
        """How many operands it loads that are no weights."""
        return self.constant.count(False) - sum(isinstance(x.op, ops.Fill) for x in self.body.outputs)

    @cached_property
    def outputs(self) -> list[Pointer]:
        return [Pointer(x.dtype, f"out{i}", True, self.alignment) for i, x in enumerate(self.body.outputs)]

    @cached_property
    def fault(self) -> Pointer:
        return Pointer(DType.i32, "fault", writable=True)

    @cached_property
    def workspace(self) -> Pointer:
        """Scratch memory of the size that the variant asks for. It keeps nothing from one launch to the next."""
        return Pointer(DType.u8, "workspace", True, 64)

    @cached_property
    def sizes(self) -> list[Symbol]:
        found: set[Symbol] = set()
        for ins in self.body.walk():
            found.update(ins.shape.symbols, sym.symbols(*ins.dims, *ins.op.expressions))
        found.difference_update(*(ins.op.binds for ins in self.body.instructions))
        return [*sorted(found, key=lambda symbol: symbol.name), UNITS, SITE]

    @property
    def parameters(self) -> list[Pointer | Symbol]:
        return [*self.inputs, *self.outputs, self.fault, self.workspace, *self.sizes]

    @cached_property
    def name(self) -> str:
        """A name for the work, such as `dot_add_erf`. It need not be unique."""
        words = []
        for ins in self.body.instructions:
            match ins.op:
                case ops.Pointwise(name):
                    words.append(name)
                case ops.Reduce(combiner):
                    words.append({"add": "sum", "mul": "prod"}.get(combiner, f"reduce_{combiner}"))
                case ops.View() | ops.Constant() | ops.Sizes() | ops.Cast() | ops.Result() | ops.Fill():
                    pass
                case op:
                    words.append(op.mnemonic)
        words = list(dict.fromkeys(words))
        if len(words) > 4:
            words = [word for word in words if word not in ("sub", "mul", "div", "neg")]
        casts = any(isinstance(ins.op, ops.Cast) for ins in self.body.instructions)
        return "_".join(words[:5]) or ("cast" if casts else "copy")
