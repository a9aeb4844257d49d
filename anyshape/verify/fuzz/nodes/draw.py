"""Drawing one node: its opset, types, attributes and inputs.

A drawer is called once for each run, with the same choices but other sizes and data. So it works with plain integers
and arrays, and the dims that differ between its runs become the model's symbols.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from onnx import helper

from anyshape.compiler.dtype import Array, DType
from anyshape.verify.fuzz.nodes.schemas import is_optional, type_variable, versions

T = TypeVar("T")
Drawer = Callable[["Draw"], None]

DRAWERS: dict[str, Drawer] = {}
_TYPES = {
    f"tensor({helper.tensor_dtype_to_string(helper.np_dtype_to_tensor_dtype(x.numpy)).split('.')[1].lower()})": x
    for x in DType
    if not x.is_fp8
}
_LIKELIER = {DType.f32: 12, DType.f16: 2, DType.f64: 2, DType.i32: 2, DType.i64: 2, DType.i8: 2, DType.u8: 2}
_NUMBERS = (0.5, 2.0, 0.25, 1.0, 1.5, 0.1)


def draws(names: str, domain: str = "") -> Callable[[Drawer], Drawer]:
    """Register the drawer of some ops, whose names have spaces between them."""

    def register(drawer: Drawer) -> Drawer:
        DRAWERS.update({f"{domain}.{name}".lstrip("."): drawer for name in names.split()})
        return drawer

    return register


@dataclass(frozen=True)
class Input:
    value: Array
    constant: bool  # it is an initialiser, if it is the same in every run
    settings: bool = False  # it holds sizes, axes or the like, and not data


class Draw:
    """One run of one node. Inputs are added in order, each of the type that the schema gives it."""

    def __init__(self, op: str, seed: int, run: int) -> None:
        self._choices, self._sizes = random.Random(seed), random.Random(f"{seed} {run}")
        self._seed, self._run = seed, run
        opsets, self.schema = self.pick(versions(op))
        self.opset: int = self.pick([opsets[0], self.pick(opsets[:-1] or opsets)])  # onnxruntime lags by one or more
        self.op: str = self.schema.name
        self.attributes: dict[str, Any] = {}
        self.inputs: list[Input | None] = []
        self.outputs = [not is_optional(y) or self.chance(0.6) for y in self.schema.outputs]
        self.outputs[0] |= not any(self.outputs)
        self._types: dict[str, DType] = {}
        self._settled: set[str] = set()
        self._wild = self.chance(0.25)  # whether data holds NaN and infinities

    # Choices, which are the same in every run

    def pick(self, options: Sequence[T]) -> T:
        return self._choices.choice(options)

    def chance(self, probability: float = 0.5) -> bool:
        return self._choices.random() < probability

    def integer(self, lo: int, hi: int) -> int:
        return self._choices.randint(lo, hi)

    def shuffled(self, items: Sequence[T]) -> list[T]:
        return self._choices.sample(items, len(items))

    def axis(self, rank: int, lo: int = 0) -> int:
        """From opset 11 on, it may count from the end."""
        return self.integer(lo, rank - 1) - rank * (self.chance(0.4) and (self.opset >= 11 or bool(self.schema.domain)))

    def axes(self, rank: int) -> list[int]:
        chosen = self.shuffled(range(rank))[: self.integer(1, rank)]
        return [axis - rank * (self.chance(0.3) and self.opset >= 11) for axis in chosen]

    # Sizes, which may differ between runs

    def size(self, lo: int = 1, hi: int = 6) -> int:
        fixed, free = self.integer(lo, hi), self._sizes.randint(lo, hi)
        return free if self.chance() else fixed

    def dims(self, least: int = 1, most: int = 4, lo: int = 1) -> list[int]:
        return [self.size(lo) for _ in range(self.integer(least, most))]

    def broadcasting(self, dims: Sequence[int]) -> list[int]:
        return [1 if self.chance(0.3) else dim for dim in dims[self.integer(0, len(dims)) * self.chance() :]]

    # Attributes

    def set(self, **values: Any) -> None:
        """Set those attributes that this version has. None leaves one at its default."""
        self._settled.update(values)
        self.attributes.update({k: v for k, v in values.items() if v is not None and k in self.schema.attributes})

    def choose(self, name: str, *options: T) -> T:
        """Set an attribute to one of the options and return it. The first is its default, which is often left out."""
        value = self.pick(options) if name in self.schema.attributes else options[0]
        self.set(**{name: value if value != options[0] or self.chance() else None})
        return value

    def flag(self, name: str, default: int = 0) -> int:
        return self.choose(name, default, 1 - default)

    def finish(self) -> None:
        """Draw the attributes that the drawer left alone, taking an integer for a flag."""
        for name, attribute in sorted(self.schema.attributes.items()):
            options = {"INT": (0, 1), "FLOAT": _NUMBERS}.get(attribute.type.name)
            if name not in self._settled and options and (attribute.required or self.chance(0.6)):
                self.attributes[name] = self.pick(options)

    # Inputs

    def allowed(self, parameter: Any) -> list[DType]:
        variable = type_variable(parameter)
        constraints = {x.type_param_str: x.allowed_type_strs for x in self.schema.type_constraints}
        return [dtype for name, dtype in _TYPES.items() if name in constraints.get(variable, [variable])]

    def type_of(self, parameter: Any, *preferred: DType) -> DType:
        """A parameter's type, which is drawn once for all that share it."""
        if (variable := type_variable(parameter)) not in self._types:
            allowed = self.allowed(parameter)
            allowed = [x for x in allowed if x in preferred] or allowed or [DType.f32]
            self._types[variable] = self.pick([x for x in allowed for _ in range(_LIKELIER.get(x, 1))])
        return self._types[variable]

    @property
    def dtype(self) -> DType:
        return self.type_of(self.schema.inputs[0])

    def code(self, *preferred: DType) -> int:
        """The ONNX number of the first output's type."""
        return helper.np_dtype_to_tensor_dtype(self.type_of(self.schema.outputs[0], *preferred).numpy)

    def skip(self, count: int = 1) -> None:
        self.inputs += [None] * count

    def _next(self, given: bool | None) -> Any:
        """The next input's parameter; or None, having skipped it, if it is left out or this version lacks it."""
        formal, at = self.schema.inputs, len(self.inputs)
        exists = at < len(formal) or (formal and formal[-1].option.name == "Variadic")
        if exists and (
            not is_optional(x := formal[min(at, len(formal) - 1)]) or (self.chance(0.6) if given is None else given)
        ):
            return x
        self.skip()
        return None

    def data(
        self,
        *dims: int,
        within: tuple[float, float] | None = None,
        given: bool | None = None,
        like: DType | None = None,
        exactly: DType | None = None,
        finite: bool = False,
    ) -> bool:
        """Add a random input, and say whether it is there: an optional one may not be, unless `given` settles it."""
        if (parameter := self._next(given)) is None:
            return False
        dtype = exactly or self.type_of(parameter, *filter(None, [like]))
        constant = self.chance(0.35) and bool(self.inputs)
        rng = np.random.default_rng([self._seed, len(self.inputs), 0 if constant else self._run + 1])
        value: Array
        if not dtype.is_float:
            lo, hi = within or ((dtype.lowest, dtype.highest) if dtype.size == 1 else (-9, 9))
            value = rng.integers(int(max(lo, dtype.lowest)), int(max(lo, hi)), dims, endpoint=True)
        elif within:
            value = rng.uniform(*within, dims)
        else:
            value = rng.standard_normal(dims) * self.pick([1, 1, 3])
            value = np.round(value * 2) / 2 if self.chance(0.2) else value  # for ties, halves and zeros
            if self._wild and not finite:
                value = np.where(rng.random(dims) < 0.08, rng.choice([np.nan, np.inf, -np.inf], dims), value)
        self.inputs.append(Input(np.asarray(value).astype(dtype.numpy), constant))
        return True

    def value(self, value: object, given: bool | None = None, fixed: bool = False) -> bool:
        """Add an input with this value. One that is `fixed` decides a rank or an axis, and is mostly an initialiser."""
        if (parameter := self._next(given)) is None:
            return False
        constant = self.chance(0.9 if fixed else 0.6)
        self.inputs.append(Input(np.asarray(value).astype(self.type_of(parameter).numpy), constant, not fixed))
        return True

    def setting(self, name: str, value: Sequence[float] | int | None, fixed: bool = False) -> None:
        """What older opsets have as an attribute, and newer ones as the next input."""
        if name in self.schema.attributes:
            self.set(**{name: value})
        else:
            self.value(value, value is not None, fixed)
