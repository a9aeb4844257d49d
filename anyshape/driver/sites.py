"""What the tools say about a kernel at a site, whether a run has launched it there or is only expected to."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Instruction
from anyshape.compiler.shape import Shape
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.driver.floors import Work, products
from anyshape.ops.region import groups_of
from anyshape.ops.update import written
from anyshape.passes.shared.outline import matrix_operands
from anyshape.targets.base import Build, Kernel
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.plan.abi import host_instructions, site_groups
from anyshape.targets.plan.costs import CostTable
from anyshape.verify.sizes import Sizes, estimate


@dataclass(frozen=True, eq=False)
class Placed:
    """A kernel at a site. `group` is the site's own, or the one that the kernel computes for a whole region."""

    site: int
    kernel: Kernel
    group: Instruction

    @cached_property
    def work(self) -> Work:
        return Work.of(self.group)

    @property
    def notes(self) -> tuple[str, ...]:
        return (*self.group.notes, *self.kernel.notes)

    @cached_property
    def _shapes(self) -> tuple[list[Shape], list[Shape]]:
        assert isinstance(self.group.op, ops.Fused)
        body = self.group.op.body
        factors = [x.shape for ins, _ in products(self.group.op) for x in matrix_operands(ins)]
        stored = [
            Shape.dense(x.dtype, [1 if stride == 0 else dim for dim, stride in zip(x.dims, x.shape.strides)])
            for x in body.parameters
        ]
        return factors or list(dict.fromkeys(stored)), list(dict.fromkeys(written(x).shape for x in body.outputs))

    def shapes(self, sizes: Mapping[Symbol, int]) -> str:
        """Its operands and results. Of a product only the factors are given, and of the rest each shape once."""

        def size(x: Dim) -> str:
            return str(sym.evaluate(x, sizes) if sym.symbols(x) <= sizes.keys() else x)

        sides = [", ".join(f"{x.dtype}[{', '.join(map(size, x.dims))}]" for x in side) for side in self._shapes]
        return " -> ".join(sides).lstrip()


class Sites:
    def __init__(self, build: Build) -> None:
        self._build, self._groups = build, site_groups(build.program.main)
        regions = [x.op for x in host_instructions(build.program.main) if isinstance(x.op, ops.Region)]
        self._regions = {x: region for region in regions for x, _ in groups_of(region.sequences[0])}
        self._rivals = {
            kernel: (sequence, at)
            for choice in (build.plan.choices if build.plan else ())
            for sequence, option in enumerate(choice.options)
            if sequence and isinstance(option, tuple)
            for at, step in enumerate(option)
            for kernel in step.choice.options
        }
        self.placed = cache(self._placed)

    def _placed(self, site: int, kernel: Kernel) -> Placed:
        group = self._groups[site]
        if group in self._regions and kernel in self._rivals:
            sequence, at = self._rivals[kernel]
            group = groups_of(self._regions[group].sequences[sequence])[at][0]
        return Placed(site, kernel, group)

    def expected(self, costs: CostTable, sizes: Sizes, units: int) -> Iterator[Placed]:
        """What the plan would pick at each site, in both branches and once in a loop."""
        known, launches = sizes | {UNITS: units}, self._build.launches
        for site, choice, arguments in self._build.plan.sites if self._build.plan else ():
            here = known | {symbol: estimate(value, known) for symbol, value in arguments}
            for step, kernel in enumerate(choice.pick(costs, partial(estimate, sizes=here))[1]):
                own = (x for x in range(site + step, len(launches)) if kernel in launches[x].kernels)
                yield self.placed(next(own, site), kernel)
