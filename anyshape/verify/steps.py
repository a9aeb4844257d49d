"""Judging a model with state over several steps, beside a reference whose tensors are carried by hand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from anyshape.api.model import Model
from anyshape.api.recipe import Recipe
from anyshape.api.state import State
from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Port, Program
from anyshape.errors import Error, InputError
from anyshape.passes.place_state import paired
from anyshape.verify.comparison import Difference
from anyshape.verify.harness import ATTEMPTS, Harness, Trial, chosen_kernels
from anyshape.verify.padding import without_padding
from anyshape.verify.sizes import Sizes, SizeSpace, sizes_text

_LATER_SIZES = (1, 1, 3)  # wished of the free symbols in the steps after the first: decoding, and then a short run


def primed(model: Model, program: Program, inputs: Sequence[Array]) -> tuple[list[Array], State | None]:
    """The inputs of the program without state, as those of the caller and a state that holds the others."""
    if model._layout is None:
        return list(inputs), None
    state, named = model.new_state(), dict(zip((port.name for port in program.inputs), inputs))
    for name in state:
        state[name] = named.pop(name)
    return list(named.values()), state


def for_recipe(harness: Harness, recipe: Recipe) -> Harness:
    request, mask = recipe.options.state, recipe.options.skip_padding
    harness = harness if mask is None else without_padding(harness, mask)
    return Stepping(**vars(harness), pairs=paired(harness.program, request)) if request else harness


def _with_dead_rows(expected: Array, before: Array, got: Array) -> Array:
    """A step in place leaves the rows past a sequence's end as they were, where GroupQueryAttention gives zeros."""
    result, head = np.array(expected), tuple(map(slice, before.shape))
    if got.shape == expected.shape:
        kept = (expected[head] == 0) & (got[head] == before)
        result[head][kept] = before[kept]
    return result


@dataclass(frozen=True, kw_only=True)
class Stepping(Harness):
    """A trial starts from a generated state of its sizes. After each step it compares the outputs and the state."""

    pairs: Mapping[str, str]  # the input for each output

    def trial(self, model: Model, sizes: Sizes) -> Trial:
        trial, state = Trial(sizes, kernels=chosen_kernels(model, sizes)), None
        here, carried = sizes, dict[str, Array]()
        for step, wish in enumerate((*_LATER_SIZES, None), 1):
            try:
                inputs, expected = self._case(here, carried, step)
            except InputError as refusal:  # a model need not go on for ever
                return trial if state else replace(trial, refusal=str(refusal))
            try:
                if state is None:
                    _, state = primed(model, self.program, inputs)
                assert state
                differences = self._step(model, state, inputs, expected)
            except Error as error:
                return replace(trial, error=f"step {step}, at {sizes_text(here)}, failed: {error}")
            if any(x.fault for x in differences):
                return replace(trial, differences=differences, error=f"step {step}, at {sizes_text(here)}, is wrong")
            trial = replace(trial, differences=trial.differences + differences)
            carried = {name: expected[output] for output, name in self.pairs.items()}
            if wish is None or (after := self._next_sizes(carried, wish)) is None:
                break
            here = after
        return trial

    def _case(self, sizes: Sizes, carried: Mapping[str, Array], step: int) -> tuple[list[Array], dict[str, Array]]:
        """Inputs that the reference accepts, and its outputs by name."""
        types = {port.name: port.dtype for port in self.program.inputs}
        arrays = {**self.feeds.arrays, **{name: x.astype(types[name], copy=False) for name, x in carried.items()}}
        feeds = replace(self.feeds, arrays=arrays, seed=self.feeds.seed + step - 1)
        for attempt in range(ATTEMPTS):
            inputs = feeds.at(sizes, attempt)
            try:
                return inputs, dict(zip(self.program.output_names, self.reference.run(inputs)))
            except InputError as error:
                refusal = error
        raise refusal

    def _step(
        self, model: Model, state: State, inputs: Sequence[Array], expected: dict[str, Array]
    ) -> tuple[Difference, ...]:
        """`expected` gains the dead rows of the state, so that the reference goes on from the same cache."""
        given = [x for port, x in zip(self.program.inputs, inputs) if port.name not in self.pairs.values()]
        overwritten = model._layout.saved if model._layout else {}
        before = {output: state[name] for output, name in self.pairs.items() if name in overwritten}
        got = dict(zip((port.name for port in model.outputs), model.run(given, state=state)))
        got |= {output: state[name] for output, name in self.pairs.items()}
        expected |= {name: _with_dead_rows(expected[name], old, got[name]) for name, old in before.items()}
        ports = [*model.outputs, *(Port(output, got[output].dtype, ()) for output in self.pairs)]
        return self.differences([got[x.name] for x in ports], [expected[x.name] for x in ports], ports)

    def _next_sizes(self, carried: Mapping[str, Array], wish: int) -> Sizes | None:
        """Sizes that the guards allow beside the tensors that a step has left."""
        arrays = {**self.feeds.arrays, **carried}
        try:
            space = SizeSpace(self.program, replace(self.feeds, arrays=arrays).sizes)
            return space.near(dict.fromkeys(space.free[:1], wish))
        except InputError:
            return None
