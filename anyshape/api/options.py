"""A compile's options as a JSON object. A key that is left out has its default, so a new option needs no new format."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from anyshape.errors import ModelError
from anyshape.targets.base import PRECISIONS, Options


@dataclasses.dataclass(frozen=True)
class RecipeOptions(Options):
    """A target's options, and those that edit its pipeline. All their names and defaults are part of the format."""

    relay_inputs: bool = True  # whether an input may be copied into the layout that a convolution prefers
    disabled_passes: tuple[str, ...] = ()
    state: str | tuple[tuple[str, str], ...] | None = None  # "auto", or pairs of an output's name and an input's


def encode(options: Options) -> dict[str, Any]:
    """Only what differs from the default, so a release that lacks an option reads the files that do not use it."""
    defaults = vars(RecipeOptions())
    return {name: value for name, value in vars(options).items() if value != defaults[name]}


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def check_known(given: Mapping[str, Any], what: str) -> None:
    if unknown := sorted(given.keys() - {field.name for field in dataclasses.fields(RecipeOptions)}):
        names = ", ".join(f"'{name}'" for name in unknown)
        raise ModelError(f"{what} was compiled with options that this anyshape does not know ({names}): upgrade it")


def decode(given: Mapping[str, Any]) -> RecipeOptions:
    values, defaults = {name: _frozen(value) for name, value in given.items()}, vars(RecipeOptions())
    for name, value in values.items():
        if isinstance(defaults[name], bool | tuple) and not isinstance(value, type(defaults[name])):
            raise ValueError(f"the option {name} cannot be {value!r}")
    if (options := RecipeOptions(**values)).precision not in (None, *PRECISIONS):
        raise ValueError(f"unknown precision {options.precision}")
    return options
