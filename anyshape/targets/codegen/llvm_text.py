"""The spelling of LLVM IR, and arithmetic in it. An 8- or 16-bit float is held as its bits, in an integer."""

from __future__ import annotations

import itertools
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from anyshape.compiler.dtype import DType

_REGISTER = re.compile(r"%[\w.]+")


def element_type(dtype: DType) -> str:
    return {DType.bool: "i1", DType.f32: "float", DType.f64: "double"}.get(dtype) or f"i{8 * dtype.size}"


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def mangled(element: str, lanes: int) -> str:
    """A type as the name of an intrinsic spells it."""
    return (f"v{lanes}" if lanes > 1 else "") + {"float": "f32", "double": "f64", "ptr": "p0"}.get(element, element)


def global_name(name: str) -> str:
    """A function's name, which may hold any characters."""
    escaped = re.sub(rb"[^\w.$-]", lambda match: b"\\%02X" % match[0][0], name.encode(errors="backslashreplace"))
    return f'@"{escaped.decode()}"'


class Typed(NamedTuple):
    """A register or a constant. It prints with its type, as most instructions want it."""

    name: str
    element: str
    lanes: int = 1

    @property
    def type(self) -> str:
        return vector_type(self.element, self.lanes)

    @property
    def is_constant(self) -> bool:
        return not self.name.startswith("%")

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __format__(self, _: str) -> str:
        return str(self)


def constant(number: int | float, element: str = "i64") -> Typed:
    if element in ("float", "double"):
        return Typed(f"0x{struct.pack('>d', number).hex()}", element)
    if element == "i1":
        return Typed("true" if number else "false", element)
    half = 1 << int(element[1:]) - 1
    return Typed(str((int(number) + half) % (2 * half) - half), element)


def listed(numbers: Sequence[object], element: str) -> Typed:
    return Typed(f"<{', '.join(f'{element} {number}' for number in numbers)}>", element, len(numbers))


@dataclass
class _Scope:
    """The body of a function, a branch or a loop."""

    preheader: list[str] | None  # a loop's: what runs once before it, if it runs at all
    values: dict[str, Typed] = field(default_factory=dict)  # the pure instructions that it can reuse, by their text
    unbroken: bool = True  # nothing so far may have left it


class Writer:
    """Appends instructions to a function's text. Uniform operands are spread over the lanes as needed.

    A pure instruction is written once, outside every loop that does not change its operands. LLVM offers that motion
    only within its whole pipeline, which takes longer than all the rest of a compile.
    """

    def __init__(self, globals_: dict[str, str]) -> None:
        self.globals = globals_  # the declarations and definitions that the unit needs, by name
        self.block = "entry"
        self._chunks: list[list[str]] = [[]]
        self._scopes = [_Scope(None)]
        self._levels: dict[str, int] = {}  # the scope that defines each register; parameters are in the first
        self._numbers = itertools.count()

    @property
    def lines(self) -> list[str]:
        return list(itertools.chain.from_iterable(self._chunks))

    def fresh(self, hint: str) -> str:
        return f"{re.sub(r'[^A-Za-z_]', '', hint)[:24] or 'v'}.{next(self._numbers)}"

    def do(self, text: str) -> None:
        self._chunks[-1].append(f"  {text}")

    def label(self, name: str) -> None:
        self._chunks[-1].append(f"{name}:")
        self.block = name

    @contextmanager
    def scope(self, *, loop: bool = False) -> Iterator[None]:
        """For a loop, the instructions that are moved out of it go where this is entered."""
        self._scopes.append(_Scope(self._chunks[-1] if loop else None))
        self._chunks.append([])
        yield
        self._scopes.pop()

    def leave_scopes(self, text: str) -> None:
        """Jump or return."""
        self.do(text)
        self.label(self.fresh("unreached"))
        for scope in self._scopes:
            scope.unbroken = False

    def effect(self, text: str, element: str, lanes: int = 1, name: str = "") -> Typed:
        """An instruction that stays where it is."""
        self.do(f"{(name := name or f'%t{next(self._numbers)}')} = {text}")
        self._levels[name] = len(self._scopes) - 1
        return Typed(name, element, lanes)

    def make(self, text: str, element: str, lanes: int = 1, *, may_fault: bool = False) -> Typed:
        """A pure instruction. One that may fault moves only out of a loop whose first turn would run it."""
        for scope in self._scopes:
            if known := scope.values.get(text):
                return known
        level = max((self._levels.get(name, 0) for name in _REGISTER.findall(text)), default=0)
        if may_fault:
            level = max(level, len(self._scopes) - 1 - self._scopes[-1].unbroken)
        for outer, scope in enumerate(self._scopes[level + 1 :], level):
            if scope.preheader is not None:
                x = scope.values[text] = Typed(f"%t{next(self._numbers)}", element, lanes)
                scope.preheader.append(f"  {x.name} = {text}")
                self._levels[x.name] = outer
                return x
        x = self._scopes[-1].values[text] = self.effect(text, element, lanes)
        return x

    def is_invariant(self, x: Typed) -> bool:
        """Whether it was computed before the innermost loop around this point."""
        return any(scope.preheader is not None for scope in self._scopes[self._levels.get(x.name, 0) + 1 :])

    def splat(self, x: Typed, lanes: int) -> Typed:
        if x.lanes == lanes:
            return x
        assert x.lanes == 1, f"{x} does not have {lanes} lanes"
        if x.is_constant:
            return Typed(f"splat ({x})", x.element, lanes)
        kind = vector_type(x.element, lanes)
        one = self.make(f"insertelement {kind} poison, {x}, i64 0", x.element, lanes)
        return self.make(f"shufflevector {one}, {kind} poison, <{lanes} x i32> zeroinitializer", x.element, lanes)

    def spread(self, *xs: Typed) -> list[Typed]:
        lanes = max(x.lanes for x in xs)
        return [self.splat(x, lanes) for x in xs]

    def binary(self, opcode: str, a: Typed, b: Typed | int | float) -> Typed:
        """An instruction of two operands, such as `add` or `icmp slt`."""
        a, b = self.spread(a, b if isinstance(b, Typed) else constant(b, a.element))
        return self.make(f"{opcode} {a}, {b.name}", "i1" if "cmp" in opcode else a.element, a.lanes)

    def select(self, condition: Typed, a: Typed, b: Typed | int | float) -> Typed:
        b = b if isinstance(b, Typed) else constant(b, a.element)
        lanes = max(condition.lanes, a.lanes, b.lanes)
        return self.make(f"select {condition}, {self.splat(a, lanes)}, {self.splat(b, lanes)}", a.element, lanes)

    def convert(self, opcode: str, x: Typed, element: str) -> Typed:
        if x.element == element:
            return x
        return self.make(f"{opcode} {x} to {vector_type(element, x.lanes)}", element, x.lanes)

    def declared(self, callee: str, element: str, lanes: int, arguments: Sequence[Typed]) -> str:
        """A function's name in the text. It is declared if nothing defines it. `element` may be "void"."""
        kind, name = vector_type(element, lanes), global_name(callee)
        self.globals.setdefault(callee, f"declare {kind} {name}({', '.join(x.type for x in arguments)})")
        return name

    def call(self, callee: str, element: str, lanes: int, *arguments: Typed, may_fault: bool = False) -> Typed:
        """Call a pure function."""
        name = self.declared(callee, element, lanes, arguments)
        text = f"call {vector_type(element, lanes)} {name}({', '.join(map(str, arguments))})"
        return self.make(text, element, lanes, may_fault=may_fault)

    def invoke(self, callee: str | Typed, element: str, lanes: int, *arguments: Typed) -> Typed:
        """Call any function, by its name or a pointer."""
        name = self.declared(callee, element, lanes, arguments) if isinstance(callee, str) else callee.name
        text = f"call {vector_type(element, lanes)} {name}({', '.join(map(str, arguments))})"
        if element != "void":
            return self.effect(text, element, lanes)
        self.do(text)
        return Typed("", element)

    def intrinsic(self, name: str, *xs: Typed) -> Typed:
        """An intrinsic whose operands and result have one type."""
        first, *rest = self.spread(*xs)
        return self.call(f"llvm.{name}.{mangled(first.element, first.lanes)}", first.element, first.lanes, first, *rest)

    def any(self, mask: Typed) -> Typed:
        return mask if mask.lanes == 1 else self.call(f"llvm.vector.reduce.or.v{mask.lanes}i1", "i1", 1, mask)

    def all(self, mask: Typed) -> Typed:
        return mask if mask.lanes == 1 else self.call(f"llvm.vector.reduce.and.v{mask.lanes}i1", "i1", 1, mask)

    def extract(self, x: Typed, lane: int) -> Typed:
        return x if x.lanes == 1 else self.make(f"extractelement {x}, i64 {lane}", x.element)

    def assemble(self, xs: Sequence[Typed]) -> Typed:
        result = Typed("poison", xs[0].element, len(xs)) if len(xs) > 1 else xs[0]
        for lane, x in enumerate(xs if len(xs) > 1 else ()):
            result = self.make(f"insertelement {result}, {x}, i64 {lane}", x.element, len(xs))
        return result

    def shuffle(self, x: Typed, order: Sequence[int]) -> Typed:
        if 1 in (x.lanes, len(order)):
            return self.splat(self.extract(x, order[0]), len(order))
        return self.make(f"shufflevector {x}, {x.type} poison, {listed(order, 'i32')}", x.element, len(order))

    def halves(self, x: Typed) -> tuple[Typed, Typed]:
        assert x.lanes % 2 == 0
        return self.shuffle(x, range(x.lanes // 2)), self.shuffle(x, range(x.lanes // 2, x.lanes))

    # The scalar table

    def arithmetic(self, name: str, dtype: DType, *xs: Typed) -> Typed:
        """A row of the scalar table that is no call of the maths library. `dtype` is that of the last operand."""
        x, sign = xs[0], "s" if dtype.is_signed else "u"
        match name:
            case "where":
                return self.select(*xs)
            case "add" | "sub" | "mul":
                return self.binary(f"f{name}" if dtype.is_float else name, *xs)
            case "div" | "rem":
                if dtype.is_float:
                    return self.binary(f"f{name}", *xs)
                a, b = self.spread(*xs)  # only a branch around it may keep the divisor from being zero
                return self.make(f"{sign}{name} {a}, {b.name}", a.element, a.lanes, may_fault=True)
            case "fma" if dtype.is_float:
                return self.intrinsic("fmuladd", *xs)
            case "fma":
                return self.binary("add", self.binary("mul", x, xs[1]), xs[2])
            case "and" | "or" | "xor" | "shl":
                return self.binary(name, *xs)
            case "shr":
                return self.binary("ashr" if dtype.is_signed else "lshr", *xs)
            case "not":
                return self.binary("xor", x, -1)
            case "eq" | "lt" | "le":
                return self.binary(f"fcmp o{name}" if dtype.is_float else f"icmp {sign * (name != 'eq')}{name}", *xs)
            case "neg":
                return self.make(f"fneg {x}", x.element, x.lanes) if dtype.is_float else self.binary("mul", x, -1)
            case "abs" if dtype.is_float:
                return self.intrinsic("fabs", x)
            case "abs":
                return self.intrinsic("smax", x, self.binary("mul", x, -1)) if dtype.is_signed else x
            case "min" | "max":
                return self._extreme(name, *xs) if dtype.is_float else self.intrinsic(sign + name, *xs)
            case "floor" | "ceil" | "sqrt" | "round":
                return self.intrinsic("rint" if name == "round" else name, x)
        raise NotImplementedError(f"the scalar op '{name}' has no LLVM form")

    def _extreme(self, name: str, a: Typed, b: Typed) -> Typed:
        """NaN wins. LLVM's own intrinsic also orders signed zeros, which costs several instructions on x86."""
        a, b = (b, a) if b.is_constant else (a, b)
        chosen = self.select(self.binary("fcmp ogt" if name == "max" else "fcmp olt", a, b), a, b)
        return self.select(self.binary("fcmp uno", a, a), a, chosen)

    def cast(self, x: Typed, old: DType, new: DType) -> Typed:
        """Convert between types other than the 8- and 16-bit floats."""
        element = element_type(new)
        if new == DType.bool:
            return self.binary("fcmp une" if old.is_float else "icmp ne", x, 0)
        if old.is_float and new.is_float:
            return self.convert("fpext" if new.size > old.size else "fptrunc", x, element)
        if new.is_float:
            return self.convert("sitofp" if old.is_signed else "uitofp", x, element)
        if not old.is_float:
            return self.convert("trunc" if new.size < old.size else "sext" if old.is_signed else "zext", x, element)
        if new.size >= 4:
            name = f"llvm.fpto{'s' if new.is_signed else 'u'}i.sat.{mangled(element, x.lanes)}"
            return self.call(f"{name}.{mangled(x.element, x.lanes)}", element, x.lanes, x)
        # The saturating intrinsic goes a lane at a time on x86, and narrow results are those of quantisation.
        x = self.select(self.binary("fcmp ord", x, x), x, 0) if new.is_signed else x  # else NaN becomes the lowest
        for comparison, limit in (("fcmp ogt", new.lowest), ("fcmp olt", new.highest)):
            x = self.select(self.binary(comparison, x, limit), x, limit)
        return self.convert("trunc", self.convert("fptosi", x, "i32"), element)

    # Indices

    def index_function(self, name: str, xs: list[Typed], *, unsigned: bool) -> Typed:
        """A function of the symbolic integers. `unsigned` says that no argument is negative."""
        result, *rest = xs
        if name in ("floordiv", "mod"):
            return self._divide(name == "mod", result, rest[0], unsigned)
        for x in rest:
            if name == "broadcast":
                result = self.select(self.binary("icmp eq", result, 1), x, result)
            else:
                result = self.intrinsic(f"s{name}", result, x)
        return result

    def _divide(self, remainder: bool, a: Typed, b: Typed, unsigned: bool) -> Typed:
        """Flooring division that never traps."""
        if unsigned:
            return self.binary("urem" if remainder else "udiv", a, self.intrinsic("umax", b, constant(1)))
        if b.is_constant and (divisor := int(b.name)) > 0 and divisor.bit_count() == 1:
            return self.binary("and", a, divisor - 1) if remainder else self.binary("ashr", a, divisor.bit_length() - 1)
        traps = self.binary("icmp ule", self.binary("add", b, 1), 1)  # 0 always does, and -1 may
        a, b = self.select(traps, self.binary("mul", a, -1), a), self.select(traps, constant(1), b)
        rest = self.binary("srem", a, b)
        opposed = self.binary("icmp slt", self.binary("xor", rest, b), 0)
        rounded = self.binary("and", self.binary("icmp ne", rest, 0), opposed)
        if remainder:
            return self.binary("add", rest, self.select(rounded, b, 0))
        return self.binary("add", self.binary("sdiv", a, b), self.convert("sext", rounded, "i64"))
