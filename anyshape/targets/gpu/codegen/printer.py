"""Printing kernel IR as HIP C++. common.hpp defines what the text calls."""

from __future__ import annotations

import math
import re
from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Mapping

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Apply, Dim, Symbol
from anyshape.ops.scalar import SCALARS
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.ir import Literal, Pointer, Value, Variable
from anyshape.targets.gpu.cards import BYTES

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
_OPERATORS |= {"shl": "<<", "shr": ">>", "eq": "==", "lt": "<", "le": "<="}
_FUNCTIONS = {"min": "minimum", "max": "maximum", "pow": "power", "fma": "multiply_add"}
_APPROXIMATIONS = {"exp": "fast_exp({})", "erf": "fast_erf({})", "tanh": "fast_tanh({})", "sqrt": "fast_sqrt({})"}
_APPROXIMATIONS |= {"div": "{} * fast_reciprocal({})"}
_INT_MAX = (1 << 31) - 1
_WRITTEN_OUT = 4  # lanes. The time to unroll a loop grows with the whole function, and short vectors come by thousands


def _is_small(x: Dim) -> bool:
    return sym.lower(x) >= -_INT_MAX and sym.upper(x) <= _INT_MAX


def _is_words(x: Value) -> bool:
    """Whether it is bytes that fill whole words."""
    return x.dtype in BYTES and x.lanes % 4 == 0


def type_name(x: Value | Variable) -> str:
    return f"Vec<{x.dtype}, {x.lanes}>" if x.lanes > 1 else str(x.dtype)


class Printer:
    """Prints the functions of one kernel, which share their names for pointers and symbols.

    `approximate` allows the fast forms of fp32 functions.
    """

    def __init__(self, approximate: bool = False) -> None:
        self.approximate = approximate
        self.multiples: Mapping[Symbol, int] = {}  # what is known to divide a size, wherever this kernel runs
        self.libm: dict[str, None] = {}  # the functions that must be declared before the text
        self.uses_bytes = False  # whether the platform's bytes.hpp must come before it too
        self._computed: dict[Value, ir.Compute] = {}
        self._names: dict[object, str] = {}
        self._counts: Counter[str] = Counter()
        self._varying: set[Symbol] = set()
        self._quotients: ChainMap[str, str] = ChainMap()  # the names of those in scope, by their text
        self._lines: list[str] | None = None  # of the block that is being printed

    def name(self, x: Value | Variable | Pointer | Symbol) -> str:
        """A model's symbol gets a trailing underscore, which keeps it apart from keywords and from our own names."""
        if x not in self._names:
            if not isinstance(x, Symbol):
                stem = x.hint
            elif x.name.endswith("'"):
                stem = re.sub(r"\W", "", x.name, flags=re.ASCII)[:24]
            else:
                stem = re.sub(r"^(?=[^a-z])", "n", "_".join(re.findall("[A-Za-z0-9]+", x.name))[:24] or "n") + "_"
            stem = stem if stem[:1].isalpha() else f"n{stem}"
            name = stem if stem != "v" and not self._counts[stem] else ""
            while not name or self._counts[name]:
                self._counts[stem] += 1
                name = f"{stem}{self._counts[stem]}"
            self._counts[name] += 1
            self._names[x] = name
        return self._names[x]

    def call_it(self, x: Variable, name: str) -> None:
        self._names[x] = name

    def declaration(self, x: Value | Pointer | Symbol, restrict: bool = False) -> str:
        if isinstance(x, Pointer):
            return f"{'' if x.writable else 'const '}{x.dtype}* {'__restrict__ ' * restrict}{self.name(x)}"
        if isinstance(x, Symbol):
            return f"{'int' if _is_small(x) else 'i64'} {self.name(x)}"
        return f"{type_name(x)} {self.name(x)}"

    def method(self, function: ir.Function, *more: str) -> list[str]:
        returns = type_name(function.returns) if function.returns else "void"
        parameters = ", ".join([*map(self.declaration, function.parameters), *more])
        return [f"DEVICE {returns} {function.name}({parameters}) const {{", *self.block(function.body), "}"]

    def block(self, block: ir.Block) -> list[str]:
        outer, lines = (self._lines, self._quotients), list[str]()
        self._lines, self._quotients = lines, self._quotients.new_child()
        for statement in block:
            lines += list(self._statement(statement))
        self._lines, self._quotients = outer
        return [f"  {line}" for line in lines]

    # Expressions

    def dim(self, x: Dim) -> str:
        """A C expression for a symbolic integer: an int where its bounds allow, and otherwise an i64."""
        match x:
            case int():
                return str(x) if _is_small(x) else f"i64({x % (1 << 64)}ull)"
            case Symbol():
                return "lane" if ir.is_lane(x) else self.name(x) + ("[lane]" if x in self._varying else "")
            case Apply("floordiv" | "mod" as function, (a, b)):
                text = self._division(function, a, b)
            case Apply(function, args):
                text = self.dim(args[0])
                width = "int" if all(map(_is_small, args)) else "i64"
                call = {"min": f"minimum<{width}>", "max": f"maximum<{width}>"}.get(function, function)
                for arg in args[1:]:
                    text = f"{call}({text}, {self.dim(arg)})"
                if width == "int" and function != "broadcast":
                    return text
            case _:
                return self._polynomial(x)
        return f"int({text})" if _is_small(x) else text

    def offset(self, x: Dim) -> str:
        """A C expression for an element's position in its buffer."""
        return self.dim(x)

    def _division(self, function: str, a: Dim, b: Dim) -> str:
        operator, left, right = "/" if function == "floordiv" else "%", self.dim(a), self.dim(b)
        natural = sym.lower(b) >= 0 and sym.provably_nonnegative(a)
        if isinstance(b, int) and b & (b - 1) == 0:
            return f"(({left}) >> {b.bit_length() - 1})" if function == "floordiv" else f"(({left}) & {b - 1})"
        if natural and _is_small(a):
            return f"u32({left}) {operator} " + (
                f"{b}u" if isinstance(b, int) and _is_small(b) else f"small_divisor({right})"
            )
        if natural and isinstance(b, int):
            return f"i64(u64({left}) {operator} {right})"
        quotient = f"{'quotient' if natural else 'floor_quotient'}({left}, {right})"
        if self._lines is not None and not any(ir.is_lane(x) or x in self._varying for x in sym.symbols(a, b)):
            quotient = self._named(quotient, self._lines)
        return quotient if function == "floordiv" else f"({left} - ({right}) * {quotient})"

    def _named(self, quotient: str, lines: list[str]) -> str:
        """Work a quotient out once. It holds a branch, which keeps the vendors' compilers from seeing the repeats."""
        if quotient not in self._quotients:
            self._quotients[quotient] = self.name(Value(DType.i64, hint="q"))
            lines.append(f"const i64 {self._quotients[quotient]} = {quotient};")
        return self._quotients[quotient]

    def _polynomial(self, x: Dim) -> str:
        reach = sum(max(-sym.lower(t), sym.upper(t)) for t in (sym.polynomial({m: c}) for m, c in sym.terms(x).items()))
        text = ""
        for monomial, c in sym.terms(x).items():
            factors = [self.dim(abs(c))] * (abs(c) != 1 or not monomial) + [self.dim(atom) for atom in monomial]
            wide_term = not _is_small(sym.polynomial({monomial: c}))
            if reach > _INT_MAX and (wide_term or not text) and not (monomial and not _is_small(monomial[0])):
                factors[0] = f"i64({factors[0]})"
            text += ((" - " if c < 0 else " + ") if text else "-" * (c < 0)) + " * ".join(factors)
        return f"int({text})" if reach > _INT_MAX and _is_small(x) else text

    def _literal(self, x: Literal) -> str:
        number, dtype = x.number, x.dtype
        if dtype == DType.bool:
            return "true" if number else "false"
        if dtype.is_integer:
            small = abs(number) <= _INT_MAX
            return (
                str(number)
                if dtype == DType.i32 and small
                else f"{dtype}({number if small else f'{number % (1 << 64)}ull'})"
            )
        if dtype.is_fp8:
            return f"{dtype}{{{dtype.numpy.type(number).tobytes()[0]}}}"
        if math.isfinite(number):
            text = repr(float(number)) if dtype == DType.f64 else f"{dtype.arithmetic.numpy.type(number)!s}f"
        else:
            text = "bit_cast<float>(0x7fc00000u)" if math.isnan(number) else "-" * (number < 0) + "infinity()"
            text = f"f64({text})" if dtype == DType.f64 else text
        return f"to_{dtype}({text})" if dtype.is_half else f"({text})" if text[0] == "-" else text

    def _whole(self, x: Value | Pointer) -> str:
        return self._literal(x) if isinstance(x, Literal) else self.name(x)

    def _lane(self, x: Value, lane: str = "[lane]") -> str:
        return self._whole(x) + (lane if x.lanes > 1 else "")

    def _compute(self, name: str, result: DType, operands: tuple[Value, ...], lane: str = "[lane]") -> str:
        args, dtype = [self._lane(x, lane) for x in operands], operands[-1].dtype
        if name == "cast":
            if dtype.is_short_float or result.is_short_float:
                return f"to_{result}({args[0]})"
            if dtype.is_float and result.is_integer:
                ends = (self._literal(Literal(result, number=end)) for end in (result.lowest, result.highest))
                return f"saturated<{result}>({args[0]}, {', '.join(ends)})"
            return f"{result}({args[0]})"
        if name == "bitcast":
            return f"bit_cast<{result}>({args[0]})"
        if name == "where":
            return "{} ? {} : {}".format(*args)
        if self.approximate and dtype == DType.f32 and name in _APPROXIMATIONS:
            if name == "div" and isinstance(divisor := operands[1], Literal) and 1e-30 < abs(divisor.number) < 1e30:
                return f"{args[0]} * {self._literal(Literal(dtype, number=1 / divisor.number))}"
            return _APPROXIMATIONS[name].format(*args)
        if name in _FUNCTIONS and (dtype.is_float or name != "fma"):
            return f"{_FUNCTIONS[name]}({', '.join(args)})"
        if dtype.is_float:
            if name in ("abs", "rem"):
                return f"{'magnitude' if name == 'abs' else 'remainder_of'}({', '.join(args)})"
            if libm := SCALARS[name].libm:
                self.libm[libm] = None
                return f"libm_{libm}({args[0]})"
        elif name in ("add", "sub", "mul", "fma", "neg", "abs", "shl"):  # unsigned arithmetic wraps, as these must
            wrapping = [f"{'u64' if dtype.size == 8 else 'u32'}({arg})" for arg in args]
            forms = {"fma": "{} * {} + {}", "neg": "0 - {}", "abs": f"{args[0]} < 0 ? 0 - {{0}} : {{0}}"}
            return f"{dtype}({(forms.get(name) or f'{{}} {_OPERATORS[name]} {{}}').format(*wrapping)})"
        if name in ("neg", "not"):
            return f"{'-' if name == 'neg' else '!' if dtype == DType.bool else '~'}{args[0]}"
        return f"{args[0]} {_OPERATORS[name]} {args[1]}"

    def _to_bytes(self, x: Value, dtype: DType) -> str:
        """The conversion saturates and may round, so it takes the place of the steps before it that do no more."""
        self.uses_bytes = True
        match self._computed.get(x := self._unclamped(x, dtype)):
            case ir.Compute(_, "add", (inner, Literal(number=number))) if (
                number in range(-255, 256) and (step := self._computed.get(inner)) and step.name == "round"
            ):
                return f"to_bytes<{dtype}, false>(rounded_plus({self.name(step.operands[0])}, {int(number)}))"
            case ir.Compute(_, "round", (inner,)):
                return f"to_bytes<{dtype}, true>({self.name(self._unclamped(inner, dtype))})"
        return f"to_bytes<{dtype}, false>({self.name(x)})"

    def _unclamped(self, x: Value, dtype: DType) -> Value:
        match self._computed.get(x):
            case ir.Compute(_, "relu", (inner,)) if not dtype.is_signed:
                return self._unclamped(inner, dtype)
            case ir.Compute(_, name, (inner, Literal(number=number)) | (Literal(number=number), inner)) if (
                (name == "min" and number >= dtype.highest)
                or (name == "max" and number <= dtype.lowest)
                or (name == "add" and number == 0)
            ):
                return self._unclamped(inner, dtype) if inner.lanes == x.lanes else x
        return x

    # Statements

    def _set(self, result: Value | Variable, expression: str, declare: bool = True) -> str:
        name = self.name(result)
        if result.lanes == 1:
            qualifier = "const " if isinstance(result, Value) else ""
            return f"{f'{qualifier}{result.dtype} ' * declare}{name} = {expression};"
        return f"{f'{type_name(result)} {name}; ' * declare}LANES({result.lanes}) {name}[lane] = {expression};"

    def _contiguous(self, pointer: Pointer, offset: Dim, mask: Value | None, lanes: int) -> tuple[str, str, str] | None:
        """The suffix of the helper, the address and the mask argument for an access to adjacent elements."""
        lane = ir.lane(lanes)
        parts = sym.linear_in(offset, lane) if isinstance(lane, Symbol) else None
        if not parts or parts[0] != 1 or sym.symbols(parts[1]) & self._varying:
            return None
        address = f"{self.name(pointer)} + ({self.offset(parts[1])})" if parts[1] != 0 else self.name(pointer)
        needed = min(16, lanes * pointer.dtype.size)
        start = sym.substitute(parts[1], {symbol: symbol * step for symbol, step in self.multiples.items()})
        aligned = pointer.alignment >= needed and sym.divides(needed, start * pointer.dtype.size)
        if aligned and (mask is None or mask.lanes == 1):
            return "", address, f", {self._whole(mask)}" if mask else ""
        return "_any", address, f", {self._whole(mask) if mask else 'true'}"

    def _statement(self, statement: ir.Statement) -> Iterable[str]:
        match statement:
            case ir.Compute(result, "cast", (x,)) if result.dtype.is_short_float and result.lanes > 1:
                return [f"const auto {self.name(result)} = narrowed<{result.dtype}>({self.name(x)});"]
            case ir.Compute(result, "cast", (x,)) if x.dtype == DType.f32 and _is_words(result):
                return [f"const auto {self.name(result)} = {self._to_bytes(x, result.dtype)};"]
            case ir.Compute(result, "cast", (x,)) if result.dtype == DType.f32 and _is_words(x):
                self.uses_bytes = True
                return [f"const auto {self.name(result)} = from_bytes({self.name(x)});"]
            case ir.Compute(result, name, operands):
                self._computed[result] = statement
                if result.dtype == DType.f32 and 1 < result.lanes <= _WRITTEN_OUT:
                    lanes = (self._compute(name, result.dtype, operands, f".e[{at}]") for at in range(result.lanes))
                    # Not const: clang would try to fold each lane through all those before it, in exponential time.
                    return [f"{self.declaration(result)} = {{{', '.join(lanes)}}};"]
                return [self._set(result, self._compute(name, result.dtype, operands))]
            case ir.Evaluate(result, dim):
                return [self._set(result, self.dim(dim))]
            case ir.Define(symbol, value) if value.lanes == 1:
                return [f"const {self.declaration(symbol)} = {self._whole(value)};"]
            case ir.Define(symbol, value):
                self._varying.add(symbol)
                return [f"const auto& {self.name(symbol)} = {self.name(value)};"]
            case ir.Combine(result, combiner, x):
                name, source = self.name(result), self.name(x)
                step = f"if (lane) {name} = {combiner.title()}()({name}, {source}[lane]);"
                return [f"{result.dtype} {name} = {source}[0]; LANES({x.lanes}) {step}"]
            case ir.Load(result, pointer, offset, mask):
                if found := self._contiguous(pointer, offset, mask, result.lanes):
                    return [f"const auto {self.name(result)} = load{found[0]}<{result.lanes}>({found[1]}{found[2]});"]
                element = f"{self.name(pointer)}[{self.offset(offset)}]"
                return [self._set(result, f"{self._lane(mask)} ? {element} : {result.dtype}()" if mask else element)]
            case ir.Store(pointer, offset, value, mask, lanes):
                if value.lanes > 1 and (found := self._contiguous(pointer, offset, mask, lanes)):
                    return [f"store{found[0]}({found[1]}, {self.name(value)}{found[2]});"]
                prefix = (f"LANES({lanes}) " if lanes > 1 else "") + (f"if ({self._lane(mask)}) " if mask else "")
                return [f"{prefix}{self.name(pointer)}[{self.offset(offset)}] = {self._lane(value)};"]
            case ir.Allocate(pointer, count):
                return [f"alignas(16) SHARED {pointer.dtype} {self.name(pointer)}[{count}];"]
            case ir.Address(result, pointer, offset):
                return [self._set(result, f"i64({self.name(pointer)} + ({self.offset(offset)}))")]
            case ir.Locate(pointer, address):
                return [f"{self.declaration(pointer)} = reinterpret_cast<{pointer.dtype}*>({self._whole(address)});"]
            case ir.Declare(variable, value):
                return [self._set(variable, self._lane(value))]
            case ir.Assign(variable, value):
                return [self._set(variable, self._lane(value), declare=False)]
            case ir.Read(result, variable):
                return [f"const auto {self.name(result)} = {self.name(variable)};"]
            case ir.Call(result, str(callee), arguments):
                call = f"{callee}({', '.join(map(self._whole, arguments))});"
                return [f"const {self.declaration(result)} = {call}" if result else call]
            case ir.Return(value):
                return [f"return {self._whole(value)};" if value else "return;"]
            case ir.Break():
                return ["break;"]
            case ir.Loop() | ir.Forever() | ir.If():
                return self._nested(statement)
        raise NotImplementedError(f"{type(statement).__name__} is for host code")

    def _nested(self, statement: ir.Loop | ir.Forever | ir.If) -> Iterator[str]:
        match statement:
            case ir.Loop(index, start, stop, step, body):
                i, width = self.name(index), "int" if _is_small(index) and _is_small(stop + step) else "i64"
                yield f"for ({width} {i} = {self.dim(start)}; {i} < {self.dim(stop)}; {i} += {self.dim(step)}) {{"
            case ir.Forever(body):
                yield "for (;;) {"
            case ir.If(condition, body, otherwise):
                yield f"if ({self._whole(condition)}) {{"
                if otherwise:
                    yield from self.block(body)
                    yield "} else {"
                    body = otherwise
        yield from self.block(body)
        yield "}"
