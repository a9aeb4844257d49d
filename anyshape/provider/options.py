"""The keywords for `compile`, from `register` and from a session's provider options."""

from __future__ import annotations

import ast
import inspect
import os
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from anyshape.api import calibration
from anyshape.api.compilation import compile
from anyshape.api.recipe import Recipe
from anyshape.errors import InputError

NAME = "AnyshapeExecutionProvider"

_PREFIX = f"ep.{NAME.lower()}."  # under which onnxruntime files provider options among a session's settings
_FIXED_PORTS = ("keep_io_types", "state")  # onnxruntime has settled which tensors come and go, and their types

defaults: dict[str, Any] = {}  # those of the last `register`


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse now what would otherwise fail for each subgraph."""
    known = [name for name in inspect.signature(compile).parameters if name not in ("source", *_FIXED_PORTS)]
    if unknown := [name for name in options if name not in known]:
        raise InputError(f"{NAME} has no option '{unknown[0]}'. Its options are: {', '.join(known)}")
    Recipe.of(**{name: options[name] for name in ("target", "precision", "device") if name in options})
    if (given := options.get("calibration")) is None:
        return dict(options)
    samples = calibration.checked(given if isinstance(given, Mapping) else _read(given), options.get("precision"))
    if not all(isinstance(sample, Mapping) for sample in samples):
        raise InputError(f"{NAME} takes each item of calibration as a dict by name, or as the path of an .npz file")
    return {**options, "calibration": samples}


def _read(samples: Any) -> Iterator[Any]:
    """A session's options are text, in which only a file can stand for arrays."""
    for sample in [samples] if isinstance(samples, str | os.PathLike) else samples:
        try:
            yield dict(np.load(sample)) if isinstance(sample, str | os.PathLike) else sample
        except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"cannot read calibration inputs from an .npz file: {error}") from None


def of_session(entries: Mapping[str, str]) -> dict[str, Any]:
    given = {key.removeprefix(_PREFIX): _value(text) for key, text in entries.items() if key.startswith(_PREFIX)}
    if "device_id" in given:  # as onnxruntime's own providers call it
        given["device"] = given.pop("device_id")
    return checked(defaults | given)


def _value(text: str) -> Any:
    """onnxruntime has passed each value through `str`."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
