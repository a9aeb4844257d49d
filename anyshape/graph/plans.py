"""A graph's execution plans. They share one set of compiled kernels, and differ in which variants they launch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from anyshape.api.model import Model, executable_of
from anyshape.compiler import symbolic as sym
from anyshape.compiler.symbolic import Dim
from anyshape.errors import ModelError
from anyshape.graph.repacking import Repacker
from anyshape.ops.region import Tenant
from anyshape.targets.base import Build, Kernel, Target
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.plan import abi


@dataclass(frozen=True)
class Compiled:
    """All that a graph compiles: its program, and the `movers` for device tensors of up to `rank` dims."""

    target: Target
    build: Build
    movers: Mapping[str, Build]
    rank: int


class Plans:
    """Plan 0 leaves every choice to the cost model. Each other plan holds one kernel to one of its variants."""

    def __init__(self, compiled: Compiled, threads: int | None, device: int) -> None:
        self.compiled, self._threads, self._device = compiled, threads, device
        families = dict.fromkeys(launch.kernels for launch in compiled.build.launches)
        rivals = [[x for x in family if sym.upper(x.valid) >= 0] for family in families]
        self._pinned: list[Kernel | None] = [None, *{x: None for xs in rivals if len(xs) > 1 for x in xs}]
        self.names = [kernel.name if kernel else "cost_model" for kernel in self._pinned]
        self.built: dict[int, Model] = {}
        self.selected = 0

    def check_support(self) -> None:
        for launch in self.compiled.build.launches:
            if all(sym.upper(kernel.valid) < 0 for kernel in launch.kernels):
                raise ModelError(
                    f"{self.compiled.target.name} has no kernel for {', '.join(launch.nodes)} at this size"
                )

    def build(self, index: int) -> None:
        if index not in self.built:
            self.built[index] = model = self._load(self.compiled.build)
            if pinned := self._pinned[index]:
                executable_of(model).costs.pin([pinned])

    def _load(self, build: Build) -> Model:
        return Model(self.compiled.target, build, threads=self._threads, device=self._device)

    @cached_property
    def repacker(self) -> Repacker:
        gpu = getattr(executable_of(next(iter(self.built.values()))), "device", None)
        movers = {name: self._load(build) for name, build in self.compiled.movers.items()}
        return Repacker(gpu, movers, self.compiled.rank)

    def workspace_size(self, index: int) -> int:
        """The bytes of intermediate tensors and of kernels' scratch memory, at the declared dims."""
        model = self.built[index]

        def size(x: Dim) -> int:
            units = executable_of(model).units
            bytes = sym.evaluate(x, {s: units if s is UNITS else int(s.hi) for s in sym.symbols(x)})
            return bytes + -bytes % abi.ALIGNMENT

        slots: dict[int, int] = {}
        for ins in self.compiled.build.program.main.instructions:
            for slot, shape in zip(ins.op.slots, ins.shapes) if isinstance(ins.op, Tenant) else ():
                if slot is not None:
                    slots[slot] = max(slots.get(slot, 0), size(shape.bytes))
        scratch = [size(kernel.workspace) for launch in model.launches for kernel in launch.kernels]
        return sum(slots.values()) + max(scratch, default=0)
