"""Judging a model that skips padding: it must give the reference's values at the live places, and zeros elsewhere."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from anyshape.compiler.dtype import Array
from anyshape.passes import fuse_attention, simplify
from anyshape.passes.skip_padding import live_places
from anyshape.verify.harness import Harness
from anyshape.verify.references import Reference, interpreted


def without_padding(harness: Harness, mask: str) -> Harness:
    program, reference = harness.program, harness.reference
    live = interpreted(program.with_main(live_places(fuse_attention(simplify(program.main)), mask)))

    def blanked(inputs: Sequence[Array], outputs: list[Array]) -> list[Array]:
        return [np.where(places, y, np.zeros_like(y)) for places, y in zip(live(inputs), outputs, strict=True)]

    expected = Reference(reference.name, lambda inputs: blanked(inputs, reference.run(inputs)), blanked)
    return replace(harness, reference=expected, feeds=replace(harness.feeds, mask=mask))
