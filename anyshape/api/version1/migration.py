"""A version 1 file, in the guise of a current one whose cache is out of date."""

from __future__ import annotations

from functools import cached_property

from anyshape import passes
from anyshape.api.arrays import read_array
from anyshape.api.container import Reader
from anyshape.api.saving import Saved
from anyshape.api.version1 import text
from anyshape.api.version1.unfuse import unfuse
from anyshape.compiler.ir import Program


class SavedVersion1(Saved):
    def __init__(self, reader: Reader) -> None:
        with reader.decoding():
            target, precision = reader.manifest["target"], reader.manifest["precision"]
        # The IR has its 16-bit types already, and narrowing it again would reach tensors that were left in fp32.
        options = {} if precision in ("fp16", "bf16") else {"precision": precision}
        super().__init__(reader, {"target": target, "options": options})

    @cached_property
    def cached(self) -> None:
        return None

    @property
    def is_rounded(self) -> bool:
        return self._reader.manifest["precision"] in ("fp16", "bf16")

    def source(self) -> Program:
        """Simplifying folds the views on the packed weights, which leaves weights as a front end would give them."""
        reader = self._reader
        with reader.decoding():
            constants = {name: read_array(reader, x) for name, x in reader.manifest["constants"].items()}
            final = text.parse(self._text(reader.manifest["ir"]), constants)
        return passes.everywhere(passes.simplify)(final.with_main(unfuse(final.main)))
