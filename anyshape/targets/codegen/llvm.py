"""Printing kernel IR as LLVM IR."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Callable, Collection, Sequence
from functools import cache, lru_cache, reduce

import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Apply, Dim, Symbol
from anyshape.ops.scalar import SCALARS
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.llvm_math import EXPANSIONS
from anyshape.targets.codegen.llvm_text import (
    Typed,
    Writer,
    constant,
    element_type,
    global_name,
    listed,
    mangled,
    vector_type,
)

_INSTRUCTIONS = ("floor", "ceil", "sqrt", "round")  # the rows of the maths library that machines have built in
_ZEROS = "@anyshape.zeros = private constant [1024 x i8] zeroinitializer, align 256"
_CACHE_LINE = 64
_NEAR = 1 << 30
_DEEP = 32  # functions within one another
_LONGEST_STRETCH = 4  # in vectors
_PERMUTES = {16: ("avx512f", "avx512.permvar.si.512"), 8: ("avx2", "avx2.permd")}  # of so many 32-bit lanes
_I64 = (-1 << 63, (1 << 63) - 1)


def unit_text(
    functions: Sequence[ir.Function], prelude: str = "", *, converts_half: bool = False, features: Collection[str] = ()
) -> str:
    """A module of LLVM IR, for a machine with some `features`. With `converts_half` it converts between f16 and f32."""
    given = re.findall(r'^\s*(?:define|declare)\b[^@]*@"?([\w.$-]+)', prelude, re.MULTILINE)
    needed = dict.fromkeys([*given, *(function.name for function in functions)], "")
    bodies = [_Printer(needed, converts_half, features).function(function) for function in functions]
    return "\n\n".join(filter(None, [*bodies, prelude, *needed.values()])) + "\n"


@cache
def _expansion(name: str, dtype: DType, lanes: int, count: int) -> tuple[str, DType, dict[str, str]]:
    """The name and type of the function for one of the `EXPANSIONS`, and the globals that define it."""
    emit, xs = Emitter(), [ir.Value(dtype, lanes, "x") for _ in range(count)]
    emit.leave(result := EXPANSIONS[name](emit, *xs))
    function = emit.function(f"anyshape.{name}.v{lanes}", xs, result)
    needed: dict[str, str] = {}
    needed[function.name] = _Printer(needed, False).function(function, inline=True)
    return function.name, result.dtype, needed


@lru_cache(maxsize=1024)
def _distances(x: Dim, lane: Symbol) -> list[Dim]:
    return [sym.substitute(x, {lane: number}) for number in range(int(lane.hi) + 1)]


def _stored_type(dtype: DType) -> str:
    return "i8" if dtype == DType.bool else element_type(dtype)


class _Printer(Writer):
    """Prints one function."""

    def __init__(self, globals_: dict[str, str], converts_half: bool, features: Collection[str] = ()) -> None:
        super().__init__(globals_)
        self._converts_half, self._features = converts_half, features
        self._allocas: list[str] = []
        self._operands: dict[ir.Value | ir.Variable | ir.Pointer, Typed] = {}
        self._dims: ChainMap[Dim, Typed] = ChainMap()
        self._indices: dict[ir.Value, Dim] = {}
        self._depths: dict[Symbol, int] = {}
        self._exits: list[str] = []

    def function(self, function: ir.Function, inline: bool = False) -> str:
        parameters = []
        for x in function.parameters:
            if isinstance(x, Symbol):
                operand = self._dims[x] = Typed(f"%{self.fresh(x.name)}", "i64")
            else:
                kind = ("ptr", 1) if isinstance(x, ir.Pointer) else (element_type(x.dtype), x.lanes)
                operand = self._operands[x] = Typed(f"%{self.fresh(x.hint)}", *kind)
            parameters.append(str(operand))
        returns = function.returns
        self._returns = Typed("zeroinitializer", element_type(returns.dtype), returns.lanes) if returns else None
        self._block(function.body)
        self.do(f"ret {self._returns or 'void'}")
        head = (
            f"{self._returns.type if self._returns else 'void'} {global_name(function.name)}({', '.join(parameters)})"
        )
        head = f"internal {head} alwaysinline" if inline else f"{head} noinline"
        return "\n".join([f"define {head} nounwind {{", "entry:", *self._allocas, *self.lines, "}"])

    def _get(self, x: ir.Value | ir.Pointer) -> Typed:
        if not isinstance(x, ir.Literal):
            return self._operands[x]
        bits = (
            np.asarray(x.number, x.dtype.numpy).view(f"i{x.dtype.size}").item() if x.dtype.is_short_float else x.number
        )
        return self.splat(constant(bits, element_type(x.dtype)), x.lanes)

    def _set(self, result: ir.Value, x: Typed) -> None:
        self._operands[result] = self.splat(x, result.lanes)

    def _alloca(self, hint: str, kind: str) -> Typed:
        self._allocas.append(f"  {(name := f'%{self.fresh(hint)}')} = alloca {kind}")
        return Typed(name, "ptr")

    # Statements

    def _block(self, block: ir.Block, index: tuple[Symbol, Typed] | None = None) -> None:
        outer, self._dims = self._dims, self._dims.new_child()
        if index:
            self._define(*index)
        for statement in block:
            self._statement(statement)
        self._dims = outer

    def _define(self, symbol: Symbol, x: Typed) -> None:
        self._dims[symbol], self._depths[symbol] = x, len(self._dims.maps)

    def _statement(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Compute(result, "lt" | "le" as name, (a, b)) if result.lanes > 1 and (
                holds := self._ordered(name, a, b)
            ):
                self._set(result, holds)
            case ir.Compute(result, name, operands):
                self._set(result, self._compute(name, operands[-1].dtype, result.dtype, *map(self._get, operands)))
            case ir.Evaluate(result, dim):
                self._indices[result] = dim
                self._set(result, self._dim(dim))
            case ir.Load(result, pointer, offset, mask):
                x = self._load(pointer, offset, self._get(mask) if mask else None)
                self._set(result, self.binary("icmp ne", x, 0) if pointer.dtype == DType.bool else x)
            case ir.Store(pointer, offset, value, mask):
                x = self.convert("zext", self._get(value), _stored_type(pointer.dtype))
                self._store(pointer, offset, x, self._get(mask) if mask else None)
            case ir.Read(result, variable):
                kind = Typed("", element_type(variable.dtype), variable.lanes)
                self._set(
                    result, self.effect(f"load {kind.type}, {self._operands[variable]}", kind.element, kind.lanes)
                )
            case ir.Declare(variable, value) | ir.Assign(variable, value):
                x = self.splat(self._get(value), variable.lanes)
                if isinstance(statement, ir.Declare):
                    self._operands[variable] = self._alloca(variable.hint, x.type)
                self.do(f"store {x}, {self._operands[variable]}")
            case ir.Define(symbol, value):
                self._define(symbol, self.cast(self._get(value), value.dtype, DType.i64))
            case ir.Combine(result, combiner, value):
                x = self._get(value)
                if value.dtype == DType.bool and combiner == "max":
                    x = self.any(x)
                while x.lanes > 1:
                    x = self.arithmetic(combiner, value.dtype, *self.halves(x))
                self._set(result, x)
            case ir.Allocate(pointer, count):
                kind_text = f"[{count} x {_stored_type(pointer.dtype)}], align {max(pointer.alignment, 8)}"
                self._operands[pointer] = self._alloca(pointer.hint, kind_text)
            case ir.Locate(pointer, address):
                self._operands[pointer] = self.convert("inttoptr", self._get(address), "ptr")
            case ir.Address(result, pointer, offset):
                self._set(result, self.convert("ptrtoint", self._address(pointer, offset), "i64"))
            case ir.Call():
                self._call(statement)
            case ir.Loop():
                self._loop(statement)
            case ir.Forever(body):
                head, done = self.fresh("forever"), self.fresh("done")
                with self.scope(loop=True):
                    self._jump(head, head)
                    self._exits.append(done)
                    self._block(body)
                    self._jump(head, self._exits.pop())
            case ir.Break():
                self.leave_scopes(f"br label %{self._exits[-1]}")
            case ir.If(condition, then, otherwise):
                self._branch(self._get(condition), lambda: self._block(then), lambda: self._block(otherwise))
            case ir.Return(value):
                returned = self.splat(self._get(value), self._returns.lanes) if value and self._returns else "void"
                self.leave_scopes(f"ret {returned}")

    def _jump(self, target: str, following: str) -> None:
        self.do(f"br label %{target}")
        self.label(following)

    def _branch(
        self, condition: Typed, then: Callable[[], Typed | None], otherwise: Callable[[], Typed | None]
    ) -> Typed:
        """Print both arms, and give the value of the one taken if they have one."""
        first, second, joined = self.fresh("then"), self.fresh("else"), self.fresh("joined")
        self.do(f"br {condition}, label %{first}, label %{second}")
        self.label(first)
        arms = []
        for arm, following in ((then, second), (otherwise, joined)):
            outer, self._dims = self._dims, self._dims.new_child()
            with self.scope():
                arms.append((arm(), self.block))
            self._dims = outer
            self._jump(joined, following)
        if (x := arms[0][0]) is None:
            return Typed("", "void")
        return self.effect(f"phi {x.type} {', '.join(f'[{y.name}, %{at}]' for y, at in arms if y)}", x.element, x.lanes)

    def _loop(self, loop: ir.Loop) -> None:
        start, stop, step = map(self._dim, (loop.start, loop.stop, loop.step))
        before, body, latch, done = map(self.fresh, ("before", "loop", "next", "done"))
        self.do(f"br {self.binary('icmp slt', start, stop)}, label %{before}, label %{done}")
        self.label(before)
        with self.scope(loop=True):
            self._jump(body, body)
            name = f"%{self.fresh(loop.index.name)}"
            index = self.effect(f"phi i64 [{start.name}, %{before}], [{name}.next, %{latch}]", "i64", name=name)
            self._exits.append(done)
            self._block(loop.body, (loop.index, index))
            self._jump(latch, latch)
            following = self.effect(f"add nsw {index}, {step.name}", "i64", name=f"{name}.next")
            self.do(f"br {self.binary('icmp slt', following, stop)}, label %{body}, label %{done}")
        self.label(self._exits.pop())

    def _call(self, call: ir.Call) -> None:
        kind = (element_type(call.result.dtype), call.result.lanes) if call.result else ("void", 1)
        arguments = [self._get(x) for x in call.arguments]
        callee = (
            call.callee if isinstance(call.callee, str) else self.convert("inttoptr", self._get(call.callee), "ptr")
        )
        x = self.invoke(callee, *kind, *arguments)
        if call.result:
            self._set(call.result, x)

    # Arithmetic

    def _compute(self, name: str, old: DType, new: DType, *xs: Typed) -> Typed:
        if name == "bitcast":
            return self.convert("bitcast", xs[0], element_type(new))
        if name == "cast":
            if DType.f16 in (old, new) and self._converts_half:
                if old == DType.f16:
                    return self.convert("fpext", self.convert("bitcast", xs[0], "half"), "float")
                return self.convert("bitcast", self.convert("fptrunc", xs[0], "half"), "i16")
            if old.is_short_float or new.is_short_float:
                return self._expand(f"{old}_to_{new}", old, xs[0])
            return self.cast(xs[0], old, new)
        if name in EXPANSIONS and old == DType.f32:
            return self._expand(name, old, *self.spread(*xs))
        if name == "pow" or (name in SCALARS and SCALARS[name].libm and name not in _INSTRUCTIONS):
            return self._library((SCALARS[name].libm or name) + "f" * (old == DType.f32), *self.spread(*xs))
        return self.arithmetic(name, old, *xs)

    def _expand(self, name: str, dtype: DType, *xs: Typed) -> Typed:
        function, returns, needed = _expansion(name, dtype, xs[0].lanes, len(xs))
        self.globals.update({key: text for key, text in needed.items() if key not in self.globals})
        return self.call(function, element_type(returns), xs[0].lanes, *xs)

    def _library(self, name: str, *xs: Typed) -> Typed:
        """Call the C maths library, a lane at a time."""
        element, lanes = xs[0].element, xs[0].lanes
        return self.assemble([self.call(name, element, 1, *(self.extract(x, i) for x in xs)) for i in range(lanes)])

    # Indices

    def _dim(self, x: Dim) -> Typed:
        if isinstance(x, int):
            return constant(min(max(x, _I64[0]), _I64[1]))
        if (known := self._dims.get(x)) is None:
            if x.depth > _DEEP:  # from the inside out, so that no stack overflows
                for part in sym.subexpressions(x, self._dims)[:-1]:
                    self._dims[part] = self._evaluate(part)
            known = self._dims[x] = self._evaluate(x)
        return known

    def _evaluate(self, x: sym.Expr) -> Typed:
        if isinstance(x, Symbol):
            assert ir.is_lane(x), f"the symbol {x} has no value here"
            return listed(range(int(x.hi) + 1), "i64")
        if isinstance(x, Apply):
            unsigned = x.function in ("floordiv", "mod") and all(map(sym.provably_nonnegative, x.args))
            return self.index_function(x.function, [self._dim(arg) for arg in x.args], unsigned=unsigned)
        if shift := x.terms.get((), 0):
            return self.binary("add", self._dim(x - shift), shift)
        # What changes least often is combined first, so that it can be hoisted out of loops.
        terms = [
            self._in_order("mul", [(constant(c), 0)] * (c != 1) + [(self._dim(a), self._depth(a)) for a in monomial])
            for monomial, c in x.terms.items()
        ]
        return self._in_order("add", terms)[0]

    def _depth(self, x: sym.Expr) -> int:
        return max(self._depths.get(symbol, 0) for symbol in x.symbols)

    def _in_order(self, opcode: str, parts: list[tuple[Typed, int]]) -> tuple[Typed, int]:
        parts.sort(key=lambda part: (part[0].lanes, part[1]))
        return reduce(lambda a, b: (self.binary(opcode, a[0], b[0]), max(a[1], b[1])), parts)

    # Memory

    def _address(self, pointer: ir.Pointer, offset: Dim, base: Dim = 0) -> Typed:
        """A pointer, or a vector of them. It may lie outside the buffer, where a mask is false."""
        address, shift = (
            self._address(pointer, base) if base != 0 else self._operands[pointer],
            sym.terms(offset).get((), 0),
        )
        for part in (offset - shift, shift):
            if part != 0:
                step = self._dim(part)
                text = f"getelementptr {_stored_type(pointer.dtype)}, {address}, {step}"
                address = self.make(text, "ptr", max(address.lanes, step.lanes))
        return address

    def _walk(self, x: Dim) -> tuple[Dim, list[Dim]] | None:
        """`x` as a uniform start and each lane's uniform distance from it, unless the lanes depend on data."""
        varying = [s for s in sym.symbols(x) if ir.is_lane(s) or self._dim(s).lanes > 1]
        if not varying:
            return x, [0]
        if len(varying) > 1 or not ir.is_lane(lane := varying[0]):
            return None
        start = sym.polynomial({term: c for term, c in sym.terms(x).items() if lane not in sym.symbols(*term)})
        if sym.symbols(x - start) != {lane} and not sym.linear_in(x, lane):
            return None
        return start, _distances(x - start, lane)

    def _ordered(self, name: str, *values: ir.Value) -> Typed | None:
        """Compare two indices in 32-bit lanes, if the lanes of their difference lie fixed distances apart."""
        small: dict[ir.Value, Dim] = {
            x: int(x.number) for x in values if isinstance(x, ir.Literal) and abs(x.number) < _NEAR
        }
        a, b = (small.get(x, self._indices.get(x)) for x in values)
        if a is None or b is None:
            return None
        start, steps = self._walk(b - a - (name == "lt")) or (0, [])
        if len(steps) <= 1 or not all(isinstance(step, int) and abs(step) < _NEAR for step in steps):
            return None
        near = self.intrinsic("smin", self.intrinsic("smax", self._dim(-start), constant(-_NEAR)), constant(_NEAR))
        return self.binary("icmp sge", listed(steps, "i32"), self.convert("trunc", near, "i32"))

    def _read(self, pointer: ir.Pointer, address: Typed, lanes: int) -> Typed:
        element = _stored_type(pointer.dtype)
        text = f"load {vector_type(element, lanes)}, {address}, align {pointer.dtype.size}"
        return (
            self.effect(text, element, lanes) if pointer.writable else self.make(text, element, lanes, may_fault=True)
        )

    def _zeros(self) -> Typed:
        self.globals["anyshape.zeros"] = _ZEROS
        return Typed("@anyshape.zeros", "ptr")

    def _masked(self, kind: str, pointer: ir.Pointer, address: Typed, mask: Typed | None, x: Typed) -> Typed:
        """A load or a gather, whose dead lanes get `x`, or a store or a scatter of `x`."""
        if mask and mask.lanes > 1:
            # LLVM mishandles masks that it finds to be constant: it may load an all-false part of a split vector, or
            # store the whole of a vector of which one lane is live. So the mask goes through zeros that it cannot see.
            zeros = self.make(f"load volatile <{mask.lanes} x i32>, {self._zeros()}", "i32", mask.lanes)
            mask = self.binary("or", mask, self.binary("icmp slt", zeros, 0))
        name = f"llvm.masked.{kind}.{mangled(x.element, x.lanes)}.{mangled('ptr', address.lanes)}"
        access = address, constant(pointer.dtype.size, "i32"), self.splat(mask or constant(1, "i1"), x.lanes)
        if kind in ("load", "gather") and not pointer.writable:
            return self.call(name, x.element, x.lanes, *access, x, may_fault=True)
        if kind in ("load", "gather"):
            return self.invoke(name, x.element, x.lanes, *access, x)
        return self.invoke(name, "void", 1, x, *access)

    def _load(self, pointer: ir.Pointer, offset: Dim, mask: Typed | None) -> Typed:
        zero = constant(0, _stored_type(pointer.dtype))

        def gathered() -> Typed:
            address = self._address(pointer, offset)
            return self._masked("gather", pointer, address, mask, self.splat(zero, address.lanes))

        def contiguous() -> Typed:
            address = self._address(pointer, start)
            if mask and mask.lanes > 1 and len(steps) > 1:
                return self._masked("load", pointer, address, mask, self.splat(zero, len(steps)))
            if mask:  # reading zeros from elsewhere needs no branch
                address = self.select(self.any(mask), address, self._zeros())
            x = self._read(pointer, address, len(steps))
            return self.select(mask, x, 0) if mask and mask.lanes > 1 else x

        def spaced() -> Typed:
            near = (n for n in range(2, _LONGEST_STRETCH + 1) if steps == list(range(0, n * len(steps), n)))
            if mask and (stride := next(near, None)):
                return self._spaced_under(pointer, start, stride, self.splat(mask, len(steps)))
            if mask:
                return self._branch(self.all(mask), lambda: self._spaced(pointer, start, steps), gathered)
            return self._spaced(pointer, start, steps)

        if not (walk := self._walk(offset)):
            return self._computed(pointer, offset, mask, gathered)
        start, steps = walk
        if steps == list(range(len(steps))):
            return contiguous()
        if isinstance(steps[1], int):
            return spaced()
        return self._branch(self.binary("icmp eq", self._dim(steps[1]), 1), contiguous, spaced)

    def _computed(self, pointer: ir.Pointer, offset: Dim, mask: Typed | None, gathered: Callable[[], Typed]) -> Typed:
        """Read lanes whose places are computed. Loading them one by one beats a gather, which serves only under a mask.

        Places that a loop does not change often lie close together, as in a resize. That is tested once, before
        the loop, and each turn then takes a load and a permute for each vector that they span.
        """
        terms = sym.terms(offset).items()
        start = sym.polynomial({term: c for term, c in terms if all(self._dim(atom).lanes == 1 for atom in term)})
        places, base = self._dim(offset - start), self._address(pointer, start)
        element, lanes = _stored_type(pointer.dtype), places.lanes

        def at(place: Typed) -> Typed:
            return self.make(f"getelementptr {element}, {base}, {place}", "ptr")

        def singly() -> Typed:
            return self.assemble([self._read(pointer, at(self.extract(places, i)), 1) for i in range(lanes)])

        def scattered() -> Typed:
            if not mask:
                return singly()
            return self._branch(self.all(mask), singly, gathered if mask.lanes > 1 else lambda: zeros)

        zeros, (feature, permute) = self.splat(constant(0, element), lanes), _PERMUTES.get(lanes, ("", ""))
        if not (feature in self._features and pointer.dtype.size == 4 and self.is_invariant(places)):
            return scattered()
        live = mask if mask and mask.lanes > 1 else constant(1, "i1")
        low, high = (
            self.call(f"llvm.vector.reduce.{name}.v{lanes}i64", "i64", 1, self.select(live, places, dead))
            for name, dead in (("smin", 1 << 61), ("smax", -1 << 61))
        )
        span = self.binary("sub", high, low)

        def permuted(vectors: int) -> Typed:
            order, result = self.convert("trunc", self.binary("sub", places, low), "i32"), zeros
            for first in range(0, vectors * lanes, lanes):
                wanted = self.binary("icmp sle", listed(range(first, first + lanes), "i64"), span)
                wanted = self.binary("and", wanted, mask) if mask and mask.lanes == 1 else wanted
                stretch = self._masked("load", pointer, at(self.binary("add", low, first)), wanted, zeros)
                x = self.call(f"llvm.x86.{permute}", "i32", lanes, self.convert("bitcast", stretch, "i32"), order)
                reached = self.binary("and", live, self.binary("icmp sge", order, first)) if first else live
                result = self.select(reached, self.convert("bitcast", x, element), result)
            return result

        def within(vectors: int, otherwise: Callable[[], Typed]) -> Typed:
            return self._branch(self.binary("icmp slt", span, vectors * lanes), lambda: permuted(vectors), otherwise)

        return within(1, lambda: within(_LONGEST_STRETCH, scattered))

    def _spaced(self, pointer: ir.Pointer, start: Dim, steps: list[Dim]) -> Typed:
        """Read lanes that lie close together as one stretch, and others one by one. Both beat a gather."""
        fixed = [step for step in steps if isinstance(step, int)]
        if fixed == steps and (span := max(fixed) - min(fixed) + 1) <= _LONGEST_STRETCH * len(steps):
            stretch = self._read(pointer, self._address(pointer, start + min(fixed)), span)
            return self.shuffle(stretch, [step - min(fixed) for step in fixed])
        return self.assemble([self._read(pointer, self._address(pointer, step, start), 1) for step in steps])

    def _spaced_under(self, pointer: ir.Pointer, start: Dim, stride: int, mask: Typed) -> Typed:
        """Read lanes a few elements apart as one stretch, in which only the live lanes' own elements are touched."""
        places = range(stride * mask.lanes)
        own = listed([str(i % stride == 0).lower() for i in places], "i1")
        wanted = self.binary("and", self.shuffle(mask, [i // stride for i in places]), own)
        zeros = self.splat(constant(0, _stored_type(pointer.dtype)), len(places))
        return self.shuffle(
            self._masked("load", pointer, self._address(pointer, start), wanted, zeros), places[::stride]
        )

    def _store(self, pointer: ir.Pointer, offset: Dim, x: Typed, mask: Typed | None) -> None:
        start, steps = self._walk(offset) or (0, [])

        def write(y: Typed, step: Dim) -> None:
            """LLVM would store the lines of a wide vector last first, which defeats the hardware's prefetcher."""
            line = min(y.lanes, _CACHE_LINE // pointer.dtype.size)
            for first in range(0, y.lanes, line):
                part = y if line == y.lanes else self.shuffle(y, range(first, min(first + line, y.lanes)))
                address, order = self._address(pointer, step + first, start), "volatile " * (line < y.lanes)
                self.do(f"store {order}{part}, {address}, align {pointer.dtype.size}")

        def scattered() -> None:
            address, *values = self.spread(self._address(pointer, offset), x)
            self._masked("scatter", pointer, address, mask, *values)

        if mask and (mask.lanes == 1 or len(steps) == x.lanes == 1):
            self._branch(self.any(mask), lambda: self._store(pointer, offset, x, None), lambda: None)
        elif len(steps) < x.lanes:
            scattered()
        elif steps == list(range(len(steps))) and mask:
            self._masked("store", pointer, self._address(pointer, start), mask, self.splat(x, len(steps)))
        elif steps == list(range(len(steps))):
            write(self.splat(x, len(steps)), 0)
        elif mask:
            self._branch(self.all(mask), lambda: self._store(pointer, offset, x, None), scattered)
        else:
            for number, step in enumerate(steps):
                write(self.extract(x, number), step)
