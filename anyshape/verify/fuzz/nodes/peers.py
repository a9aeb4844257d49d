"""Running a sample on onnxruntime and on onnx.reference."""

from __future__ import annotations

import multiprocessing
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Self, TypeAlias

import numpy as np
import onnx

from anyshape.compiler.dtype import Array
from anyshape.verify.references import onnxruntime_runner

Answer: TypeAlias = "list[Array] | str"  # the outputs of a run, or why there are none


def attempt(run: Callable[..., Any], *arguments: Any) -> Answer:
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return [np.asarray(y) for y in run(*arguments)]
    except Exception as error:  # the peers raise every kind
        return f"{type(error).__name__}: {error}"[:400]


def reference_answer(model: onnx.ModelProto, feed: Mapping[str, Array]) -> Answer:
    from onnx.reference import ReferenceEvaluator

    return attempt(lambda: ReferenceEvaluator(model).run(None, {name: x.copy() for name, x in feed.items()}))


def _onnxruntime_answers(model: bytes, feeds: Sequence[Mapping[str, Array]]) -> list[Answer]:
    try:
        run = onnxruntime_runner(model, list(feeds[0]), threads=1)
    except Exception as error:
        return [str(error)[:400]] * len(feeds)
    return [attempt(run, list(feed.values())) for feed in feeds]


def _be_quiet() -> None:
    """Its warnings and last words bypass Python."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


class Onnxruntime:
    """onnxruntime in a process of its own, since an odd node can crash it."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    def answers(self, model: onnx.ModelProto, feeds: Sequence[Mapping[str, Array]]) -> list[Answer]:
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _be_quiet)
        try:
            return self._pool.submit(_onnxruntime_answers, model.SerializeToString(), feeds).result()
        except BrokenProcessPool:
            self.close()
            return ["onnxruntime crashed"] * len(feeds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()
        self._pool = None
