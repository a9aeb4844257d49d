"""Putting a kernel's source together: the headers that it needs, its hooks, and its entry point.

A kernel's source is whole in itself. Headers have include guards and generated names are unique in a build, so the
sources of one build can also be joined into one unit.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import resources

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.targets.base import Cost, Kernel
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.sequential import KERNELS
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.codegen.printer import Printer

INT_MAX = (1 << 31) - 1
_LARGEST_PREFETCH = 1 << 16  # the bytes of a weight that its own kernel fetches
PHASE = Symbol("phase'", 0, 1 << 10)
CHUNKS = Symbol("chunks'", 1, 256)  # the blocks that share a row
_DISCONTINUOUS = tuple(map(ops.Pointwise, ("floor", "ceil", "round", "rem")))


@dataclass(frozen=True)
class Grid:
    """How a kernel is launched. `shared` is its dynamic shared memory, and `cluster` a count of blocks along x."""

    blocks: Dim
    threads: int
    blocks_y: Dim = 1
    shared: int = 0
    cluster: int = 1
    resident: int = 0  # how many blocks must fit on a multiprocessor, which limits registers; 0 leaves it open
    maps: Mapping[str, Dims] = field(default_factory=dict)  # the words that describe each tensor map, by name
    arguments: Mapping[Symbol, Dim] = field(default_factory=dict)  # symbols that the host works out for the kernel

    @property
    def geometry(self) -> Dims:
        maps = (word for words in self.maps.values() for word in words)
        head = (self.blocks, self.blocks_y, self.threads, self.shared, self.cluster, len(self.maps))
        return (*head, *maps, *self.arguments.values())


def all_nonnegative(*conditions: Dim) -> Dim:
    return sym.minimum(0, *conditions)


@cache
def header(name: str) -> str:
    """The text of a header, by its path in the GPU target without the extension."""
    return (resources.files("anyshape.targets.gpu") / f"{name}.hpp").read_text(encoding="utf-8")


def included(*names: str) -> str:
    """Headers as one text, each once, with those that they include in place. The run-time compilers read no files."""
    seen: set[str] = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        return re.sub(r'^#include "(.*)\.hpp"\n', lambda found: expand(found[1]), header(name), flags=re.MULTILINE)

    return "\n".join(map(expand, names))


def prelude(card: Card, *headers: str) -> str:
    """All that comes before a kernel's own text."""
    return f"#define WAVE {card.wave}\n\n" + included(
        "codegen/types", f"{card.platform}/platform", "codegen/common", *headers
    )


def _tolerates_approximation(group: Group) -> bool:
    """Whether all results are rounded to 16 bits or fewer, with nothing on the way that could magnify a small error.

    Rounding to fp8 does, at a tie. That counts for nothing after a product of short floats, which errs by as much.
    """
    products = (x for x in group.body.instructions if isinstance(x.op, ops.Dot | ops.Conv | ops.Attention))
    is_rough = any(x.inputs[0].dtype.is_short_float for x in products)
    for ins in group.body.walk():
        on_floats = isinstance(ins.op, ops.Elementwise) and ins.inputs[-1].dtype.is_float
        if on_floats and (not ins.dtype.is_float or ins.op in _DISCONTINUOUS or (ins.dtype.is_fp8 and not is_rough)):
            return False
    return all(x.dtype.is_short_float for x in group.body.outputs)


class Source:
    """One variant's source, as it is written."""

    def __init__(self, name: str, group: Group, card: Card, headers: Sequence[str] = ()) -> None:
        self.name, self.group, self.card, self.headers = name, group, card, list(headers)
        self.printer = Printer(_tolerates_approximation(group))
        self._members: list[str] = []
        self._looks_ahead = False  # whether the template does, and not the entry point
        for parameter in group.parameters:
            self.printer.name(parameter)

    def define(self, **members: object) -> None:
        """Add to the hooks' struct: a constant for a number, and a type for anything else."""
        for name, value in members.items():
            if isinstance(value, bool | int):
                self._members.append(
                    f"static constexpr {'bool' if isinstance(value, bool) else 'int'} {name} = {str(value).lower()};"
                )
            else:
                self._members.append(f"typedef {value} {name};")

    def sizes(self, **sizes: Dim) -> None:
        """Add a method that returns each size as an int, which the variant's validity must allow."""
        self._members += [f"DEVICE int {name}() const {{ return {self.printer.dim(x)}; }}" for name, x in sizes.items()]

    def member(self, text: str) -> None:
        self._members.append(text)

    def hook(self, function: ir.Function, *more_parameters: str) -> None:
        self._members += ["", *self.printer.method(function, *more_parameters)]

    def add_look_ahead(self) -> None:
        """Add `look_ahead()`, by which one thread fetches the weights after its own once it has no more to load.

        Beside a long stream of its own, that would cost more than it saves.
        """
        ahead, weights, self._looks_ahead = self.card.lookahead, dict(self._weights()), True
        gains = all(size <= 2 * ahead for size in weights.values())
        spans = {name: size - size % 16 for name, size in weights.items() if gains and size > _LARGEST_PREFETCH}
        lines = (f"  prefetch_span({name}, {max(size, ahead)}, {min(size, ahead)});" for name, size in spans.items())
        self._members += ["", "DEVICE void look_ahead() const {", *lines, "}"]

    def draft(
        self,
        body: ir.Block | str,
        *grids: Grid,
        valid: Dim = 0,
        cost: Cost | Dim = 0,
        workspace: Dim = 0,
        overreach: int = 0,
    ) -> Kernel:
        """The variant, yet to be compiled. `body` is kernel IR, or a template that gets the hooks and tensor maps.

        A kernel whose blocks need each other's results runs in phases: one launch for each grid, told apart by `PHASE`.
        A grid of no blocks is skipped.
        """
        launch = grids[0]
        hooks = self._hooks() if isinstance(body, str) else []
        statements = [self._instantiation(body, launch)] if isinstance(body, str) else self.printer.block(body)
        prefetches = list(self._prefetches(launch))
        opening = ["  start_next_kernel();"] * (self.card.dependent_launch and not isinstance(body, str))
        entry = [*self._signature(launch), *opening, *(line for line, _ in prefetches), *statements, "}", ""]
        libm = [f"#ifndef HAS_{f}\n#define HAS_{f}\nDECLARE_LIBM({f})\n#endif\n" for f in self.printer.libm]
        limits = (room for grid in grids for room in (INT_MAX - grid.blocks, 65535 - grid.blocks_y))
        headers = [f"{self.card.platform}/bytes"] * self.printer.uses_bytes + self.headers
        return Kernel(
            self.name,
            "\n".join([prelude(self.card, *headers), *libm, *hooks, *entry]),
            binary=b"",
            phases=tuple(grid.geometry for grid in grids),
            valid=all_nonnegative(valid, *limits),
            estimate=cost if isinstance(cost, Cost) else Cost.of(cost),
            workspace=workspace,
            overreach=max([overreach, self.card.lookahead * self._looks_ahead, *(reach for _, reach in prefetches)]),
        )

    def _hooks(self) -> list[str]:
        members = [*(f"{self.printer.declaration(x)};" for x in self.group.parameters), *self._members]
        return [f"struct {self.name}_hooks {{", *(f"  {line}".rstrip() for line in members), "};", ""]

    def _instantiation(self, template: str, launch: Grid) -> str:
        name, declaration = self.printer.name, self.printer.declaration
        values = [f"int({name(x)})" if declaration(x).startswith("int ") else name(x) for x in self.group.parameters]
        hooks = f"{self.name}_hooks{{{', '.join(values)}}}"
        return f"  {template}({', '.join([hooks, *launch.maps, *map(name, launch.arguments)])});"

    def _signature(self, launch: Grid) -> list[str]:
        """Inputs other than weights are not restrict, or their loads could move above wait_for_inputs."""
        printer, group = self.printer, self.group
        restricted = [pointer for pointer, constant in zip(group.inputs, group.constant) if constant]
        restricted += () if group.kind in KERNELS else group.outputs  # a scatter by tasks reads its result
        parameters = [f"const __grid_constant__ TensorMap {name}" for name in launch.maps]
        for x in (*launch.arguments, *group.parameters):
            parameters.append(
                f"i64 {printer.name(x)}" if isinstance(x, Symbol) else printer.declaration(x, x in restricted)
            )
        return [f"KERNEL({launch.threads}, {launch.resident})", f"{self.name}({', '.join(parameters)}) {{"]

    def _prefetches(self, launch: Grid) -> Iterator[tuple[str, int]]:
        """Statements that fetch weights into the cache, each with the bytes that it reaches past its weight's end.

        Weights lie in the order of their use, so products that each fetch their own share ahead cover them all.
        """
        ahead = self.card.lookahead * (self.group.kind.endswith(("dot", "conv")) and not self._looks_ahead)
        for name, size in self._weights():
            if size <= _LARGEST_PREFETCH:
                yield f"  prefetch<{launch.threads}, {size}>({name});", 0
            elif size <= 2 * ahead:
                yield f"  if (thread_id() == 0) prefetch_span({name}, {ahead}, {size - size % 16});", ahead

    def _weights(self) -> Iterator[tuple[str, int]]:
        """The name and the bytes of each that has any."""
        for pointer, x, constant in zip(self.group.inputs, self.group.body.parameters, self.group.constant):
            size = (x.shape.address([dim - 1 for dim in x.dims]) + 1) * x.dtype.size
            if constant and isinstance(size, int) and size > 0:
                yield self.printer.name(pointer), size
