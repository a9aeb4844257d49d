"""Version 1's IR text, read as today's ops.

Each op that passes make, or whose attributes have since changed, has a function here. Its parameters are the
attributes as version 1 wrote them, with the defaults of that time, and must never change. Its body follows the op.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from anyshape import ops
from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Module, Op, Program
from anyshape.compiler.parser import Parser


def _fused(kind: str, body: Module, slots: tuple[int | None, ...] = (), deferred: bool = False) -> Op:
    """Places in the arena and deferral were choices of the old pipeline, and mean nothing for the results."""
    return ops.Fused(kind, body)


def _attention(score: Module, zero_nan_rows: bool = False) -> Op:
    """With `zero_nan_rows`, a row whose softmax is NaN for any reason counts as all zeros."""
    return ops.Attention(score, zero_nan_rows)


_TRANSLATIONS: dict[str, Callable[..., Op]] = {"fused": _fused, "attention": _attention}


class _Version1Parser(Parser):
    def maker(self, mnemonic: str) -> Callable[..., Op] | None:
        return _TRANSLATIONS.get(mnemonic) or super().maker(mnemonic)


def parse(text: str, constants: Mapping[str, Array]) -> Program:
    return _Version1Parser(text, constants).program()
