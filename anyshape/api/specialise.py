"""Models whose program depends on the kind of their inputs. They are compiled once for each kind, and never for a size.

A kind settles what a symbol cannot stand for: which inputs are given, their ranks, which dims of one name differ, the
values that decide a rank or an axis, and the choices that follow from sizes. A run is matched with the first four
before it starts. The choices are guards of the program, so a run that breaks one moves on to another variant.
"""

from __future__ import annotations

import itertools
import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, BinaryIO

from anyshape.api import calibration
from anyshape.api.calls import Call
from anyshape.api.model import Model, Values, build_of
from anyshape.api.origin import Origin
from anyshape.api.packing import unpacked
from anyshape.api.state import State
from anyshape.api.state_layout import StateError
from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Guard, Port, Program
from anyshape.compiler.kinds import Declared, Kind, Packing
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.errors import BrokenGuard, InputError, ModelError
from anyshape.targets.base import Executable
from anyshape.targets.forking import no_fork

if TYPE_CHECKING:
    from anyshape.api.recipe import Recipe
    from anyshape.frontend import Imported, Source
    from anyshape.frontend.loading import ModelFile
    from anyshape.frontend.signature import DimBounds, InputDims

MAX_VARIANTS = 32

_log = logging.getLogger("anyshape")


def compile_onnx(source: Source, recipe: Recipe, dims: DimBounds | None, input_dims: InputDims | None) -> Model:
    """Compile a model for the kind of input that it declares, or leave that to its runs if it declares too little."""
    from anyshape.frontend import NeedsValues, import_kind  # not at the top, since a saved model must not import onnx
    from anyshape.frontend.loading import load_model
    from anyshape.frontend.signature import declared_inputs, declared_outputs

    file = load_model(source, weights_in_place=True)
    inputs = declared_inputs(file.proto, dims or {}, input_dims or {})
    if recipe.calibration:
        recipe = calibration.for_onnx(recipe, file, inputs)
    try:
        imported = import_kind(file, Kind.declared(inputs))
    except NeedsValues as need:
        if recipe.options.state:
            raise InputError(f"a model with state must be compiled before it runs, but {need}") from None
        _log.warning("%s, so the model is compiled when it runs, once for each kind of input", need)
        imported = None
    if imported and _is_plain(inputs, imported):
        del file  # its pages would count against the compile's peak memory
        return recipe.compile(imported.program)
    expects_more = imported is None or imported.is_contingent or any(port.optional for port in inputs)
    outputs, origin = declared_outputs(file.proto.graph), Origin.of(file, copy=imported is None)
    del file
    variants = [Variant(imported.kind, imported.outputs, recipe.compile(imported.program))] if imported else []
    return SpecialisingModel(
        Family(inputs, outputs, origin, expects_more, lambda: recipe, recipe.target.name), variants
    )


def _is_plain(inputs: Sequence[Declared], imported: Imported) -> bool:
    """Whether a program takes and gives just what its model does, so that there is no other kind and no packing."""
    uses = Counter(dim for port in inputs for dim in port.dims if isinstance(dim, Symbol))
    varies = any(port.stored or port.optional or port.sequence for port in inputs) or imported.kind.choices
    return not varies and max(uses.values(), default=0) <= 1 and set(imported.outputs) == {Packing()}


def import_for(file: ModelFile, call: Call, earlier: Sequence[Kind] = (), known: Mapping[str, bool] = {}) -> Imported:
    """The program for the kind of a run's inputs. `known` has the choices that the run has shown so far."""
    from anyshape.frontend import NeedsValues, import_kind

    kind = Kind(call.signature(earlier), choices=known)
    sizes = call.sizes(kind)
    while True:
        try:
            imported = import_kind(file, kind, sizes if sizes or call.given or not kind.inputs else None)
        except NeedsValues as need:  # an import stops at the first node that needs one
            if not need.names or not set(need.names) <= call.given.keys():
                raise
            kind = replace(kind, values={**kind.values, **{name: call.value(name) for name in need.names}})
            continue
        except ModelError as error:
            if not call.given:
                raise
            raise InputError(f"with {_described(call, kind)}: {error}") from None
        if not (guard := broken_guard(imported.program, sizes)):
            return imported
        if not (doubt := _doubtful(imported.program, imported.kind, guard.reason, kind.choices)):
            raise InputError("\n  ".join([*call.peculiarities(), guard.complaint(sizes)]))  # it is not worth a compile
        kind = replace(kind, choices={**kind.choices, **doubt})


def _doubtful(program: Program, kind: Kind, broken: str, known: Mapping[str, bool]) -> dict[str, bool]:
    """A choice that may be to blame for a broken guard, reversed, or nothing if the inputs are at fault.

    Guards on the inputs' sizes are checked first of all, even those that only follow from a choice about data.
    """
    early, doubt = sym.symbols(*(dim for port in program.inputs for dim in port.dims)), dict[str, bool]()
    for guard in program.main.guards:
        if guard.reason == broken and guard.symbols <= early:
            return doubt
        if guard.reason in kind.choices and guard.reason not in known and not guard.symbols <= early:
            doubt = {guard.reason: not kind.choices[guard.reason]}
    return {}


def broken_guard(program: Program, sizes: Mapping[Symbol, int]) -> Guard | None:
    """The first guard that the inputs' sizes alone show to be broken."""
    known = (guard for guard in program.main.guards if guard.symbols <= sizes.keys())
    return next((guard for guard in known if sym.evaluate(guard.slack, sizes) < 0), None)


def _described(call: Call, kind: Kind) -> str:
    values = [f"{name} = {x.tolist()}" for name, x in kind.values.items()]
    choices = [f"{reason} ({'yes' if answer else 'no'})" for reason, answer in kind.choices.items()]
    facts = call.peculiarities() + ([", ".join(values)] if values else []) + choices
    return "; ".join(facts[:4]) + "; ..." * (len(facts) > 4) or "these inputs"


@dataclass(frozen=True)
class Family:
    """What all the variants of a model share."""

    inputs: tuple[Declared, ...]
    outputs: tuple[Declared, ...]
    origin: Origin
    expects_more: bool  # whether ordinary use is likely to bring kinds other than the first
    recipe: Callable[[], Recipe]  # a loaded model makes it only when it needs it
    target: str

    def origin_for(self, call: Call, known: Mapping[str, bool] = {}) -> ModelFile:
        """The ONNX model, for inputs that need a further compile."""
        if fault := self.origin.fault:
            call.sizes(Kind(call.signature([])))  # a wrong rank or size is the better explanation
            wanted = _described(call, Kind((), choices=known))
            raise InputError(f"the model must be compiled again for {wanted}, but {fault}")
        return self.origin.opened()

    def declares(self, kind: Kind) -> bool:
        """Whether a kind takes nothing for granted that the program for it does not check."""
        return not kind.values and kind.inputs == Kind.declared(self.inputs).inputs


@dataclass(frozen=True, eq=False)
class Variant:
    """The model as compiled for one kind of input."""

    kind: Kind
    outputs: tuple[Packing, ...]
    model: Model

    @cached_property
    def gives_tensors(self) -> bool:
        return set(self.outputs) == {Packing()}

    @cached_property
    def turns_on_data(self) -> bool:
        """Whether it rests on a choice that the inputs' dims do not settle."""
        program = build_of(self.model).program
        early = sym.symbols(*(dim for port in program.inputs for dim in port.dims))
        return bool(self.kind.choices.keys() - {x.reason for x in program.main.guards if x.symbols <= early})

    @cached_property
    def held(self) -> set[str]:
        """The inputs that a state holds."""
        return {slot.name for slot in self.model._layout.slots} if self.model._layout else set()

    @cached_property
    def given(self) -> Kind:
        return replace(self.kind, inputs=tuple(port for port in self.kind.inputs if port.name not in self.held))

    def returned(self, declared: Sequence[Declared]) -> list[tuple[Declared, Packing]]:
        """The outputs, less those that a state takes."""
        names = {port.name for port in self.model.outputs}
        return [(port, own) for port, own in zip(declared, self.outputs) if own != Packing() or port.name in names]

    def run(
        self, call: Call, ports: Sequence[Declared], out: Values | None, stream: Any, number: int, state: State | None
    ) -> list[Any]:
        if out is not None and not self.gives_tensors:
            raise InputError("`out` cannot hold a sequence or an optional, and the model gives one")
        tensors = iter(self.model._run(call.tensors(self.given, self.model.inputs), out, stream, number, state))
        return [unpacked(port.name, packing, tensors) for port, packing in self.returned(ports)]

    def ports(self, declared: Sequence[Declared]) -> tuple[Port, ...]:
        """The outputs. A tensor has the dims that were derived for it, and anything else those of the file."""
        derived = {port.name: port for port in self.model.outputs}

        def port(stated: Declared, packing: Packing) -> Port:
            if packing == Packing():
                return derived[stated.name]
            own = [derived[name] for name in packing.names(stated.name)[packing.optional :]]
            sequence = packing.is_sequence if own or not packing.optional else stated.sequence
            dtype = own[0].dtype if own else stated.dtype
            return replace(stated, dtype=dtype, sequence=sequence, optional=packing.optional or stated.optional)

        return self.model.outputs if self.gives_tensors else tuple(port(*x) for x in self.returned(declared))

    @cached_property
    def symbols(self) -> int:
        """Of two variants that serve a run, the one with fewer symbols has the better kernels."""
        return len(sym.symbols(*(dim for port in self.kind.inputs for dim in port.dims)))


@dataclass(frozen=True)
class _Shortcut:
    """A variant that a run tries before its kind is worked out, since the variant's own checks refuse any other.

    They would let through dims that it holds apart and that are equal, for which another variant may be better.
    """

    variant: Variant
    splits: Sequence[
        Sequence[tuple[str, int, int]]
    ]  # for each such name, a place of each symbol: input, position, axis

    @staticmethod
    def of(variant: Variant, declared: Sequence[Declared]) -> _Shortcut | None:
        ports = variant.kind.inputs
        if variant.kind.values or not variant.gives_tensors or any(port.sequence for port in ports):
            return None
        if [port.name for port in ports] != [port.name for port in declared]:
            return None
        places: dict[Dim, dict[Dim, tuple[str, int, int]]] = defaultdict(dict)
        for position, (stated, port) in enumerate(zip(declared, ports)):
            for axis, (name, symbol) in enumerate(zip(stated.dims, port.dims)):
                places[name].setdefault(symbol, (port.name, position, axis))
        return _Shortcut(variant, [list(own.values()) for own in places.values() if len(own) > 1])

    def is_best(self, inputs: Any) -> bool:
        by_name = not isinstance(inputs, list | tuple)
        try:
            sizes = ({inputs[name if by_name else at].shape[axis] for name, at, axis in own} for own in self.splits)
            return all(len(distinct) == len(own) for distinct, own in zip(sizes, self.splits))
        except (LookupError, AttributeError, TypeError):
            return False


class SpecialisingModel(Model):
    """Keeps the most recently used variants. `outputs`, `launches` and the like describe the one that ran last."""

    def __init__(self, family: Family, variants: Sequence[Variant]) -> None:
        self._family = family
        self._variants = list(variants)  # the most recently used first
        self._lock, self._compiling = threading.Lock(), threading.Lock()
        self._runs = itertools.count()
        self._latest: Variant | None = None
        self._layout = variants[0].model._layout if variants else None
        self._shortcut: _Shortcut | None = None  # to the latest variant
        self.inputs: tuple[Port, ...] = Kind.declared(family.inputs).inputs
        self.outputs, self.target, self.launches, self.host_ops = family.outputs, family.target, (), ()
        if variants:
            self.inputs = tuple(port for port in self.inputs if port.name not in variants[0].held)
            self._use(variants[0])

    def __getattr__(self, name: str) -> Any:
        if not (variants := self.__dict__.get("_variants")):
            raise AttributeError(f"the model has no '{name}' until it has run")
        return getattr(variants[0].model, name)

    def _run(self, inputs: Values, out: Values | None, stream: Any, number: int, state: State | None) -> list[Any]:
        refusals = {}
        if (shortcut := self._shortcut) and (not shortcut.splits or shortcut.is_best(self._whole(inputs, state))):
            try:
                return shortcut.variant.model._run(inputs, out, stream, number, state)
            except StateError:
                raise
            except InputError as error:
                refusals[shortcut.variant] = error
        call, tried, known = Call(self._family.inputs, self._whole(inputs, state)), list[Variant](), dict[str, bool]()
        while True:
            tried.append(variant := self._existing(call, tried) or self._compiled(call, tried, known))
            try:
                if variant in refusals:
                    raise refusals.pop(variant)
                outputs = variant.run(call, self._family.outputs, out, stream, number, state)
            except BrokenGuard as broken:
                if broken.reason in variant.kind.choices:
                    known[broken.reason] = not variant.kind.choices[broken.reason]
                elif doubt := _doubtful(build_of(variant.model).program, variant.kind, broken.reason, known):
                    known |= doubt
                else:
                    raise
            else:
                if variant is not self._latest:
                    self._use(variant)
                return outputs

    def _direct(self) -> Executable | None:
        """Its caller makes the outputs' buffers before the run, so no choice about data may change their shapes."""
        steady = (x for x in self._variants if not (x.kind.values or (self._family.expects_more and x.turns_on_data)))
        return next((variant.model._direct() for variant in steady), None)

    def _new_state(self, owner: Model) -> State:
        return self._variants[0].model._new_state(owner)

    def _whole(self, inputs: Values, state: State | None) -> Values:
        """The inputs as the ONNX model declares them."""
        if state is None:
            return inputs
        held = set(state)
        return state._with_stand_ins(Call([x for x in self._family.inputs if x.name not in held], inputs).given)

    def _existing(self, call: Call, tried: Sequence[Variant]) -> Variant | None:
        ranked = sorted(self._variants, key=lambda variant: variant.symbols)
        return next((variant for variant in ranked if variant not in tried and call.is_of(variant.kind)), None)

    @no_fork()
    def _compiled(self, call: Call, tried: Sequence[Variant], known: Mapping[str, bool]) -> Variant:
        from anyshape.api.caching import compile_program  # which imports this module

        with self._compiling:
            if variant := self._existing(call, tried):  # another thread has just made it
                return variant
            file = self._family.origin_for(call, known)
            imported = import_for(file, call, [variant.kind for variant in self._variants], known)
            del file
            self._family.origin.release()
            if any(imported.kind.choices == variant.kind.choices for variant in tried):
                raise InputError(f"{[*known][-1]}: that decides a rank, so it must not change during a run")
            level = logging.INFO if imported.kind.values or not self._variants else logging.WARNING
            _log.log(level, "compiling for %s", _described(call, imported.kind))
            variant = Variant(imported.kind, imported.outputs, compile_program(self._family.recipe(), imported.program))
            with self._lock:
                ranked = [variant, *self._variants]
                self._variants, evicted = ranked[:MAX_VARIANTS], ranked[MAX_VARIANTS:]
        for old in evicted:
            old.model.synchronize()
        return variant

    def _use(self, variant: Variant) -> None:
        """Make a variant the latest."""
        model, kind = variant.model, variant.kind
        with self._lock:
            self._latest, self._shortcut = variant, _Shortcut.of(variant, Kind.declared(self._family.inputs).inputs)
            self._variants = sorted(self._variants, key=lambda other: other is not variant)
            self.target, self.outputs, self.launches = model.target, variant.ports(self._family.outputs), model.launches
            if self._family.declares(kind) and not any(port.sequence for port in kind.inputs):
                # A precision may have changed their types.
                pairs = zip(variant.given.inputs, model.inputs)
                self.inputs = tuple(ours if ours.optional else its for ours, its in pairs)

    def synchronize(self) -> None:
        for variant in self._variants:
            variant.model.synchronize()

    def _write(self, file: BinaryIO) -> None:
        from anyshape.api import family_file  # not at the top, since it builds on this module

        family_file.write(self._family, self._variants, file)

    @property
    def _threads(self) -> int | None:  # type: ignore[override]
        return self._family.recipe().threads

    @property
    def _device(self) -> int:  # type: ignore[override]
        return self._family.recipe().device
