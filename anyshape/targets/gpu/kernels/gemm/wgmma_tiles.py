"""The tiles of the Hopper GEMM, and the model of their cost by which a run picks one."""

from __future__ import annotations

from dataclasses import dataclass, replace

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.symbolic import Dim
from anyshape.ops.views import view_chain
from anyshape.targets.codegen.problems import Matmul
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.codegen import costs
from anyshape.targets.gpu.kernels.gemm.tma_operands import STEP_BYTES
from anyshape.targets.gpu.nvidia.instructions import LONGEST_FP8_SUM
from anyshape.targets.gpu.nvidia.rates import RATES

_RESERVED_BYTES = 1024  # of shared memory, by each block on a multiprocessor
_MOST_VARIANTS = 9
_MBARRIER_BYTES = 256
_FEWEST_STAGES = 6  # of A, beside a B that is kept
_LARGEST_TEAM = 12  # blocks across N that keep their B. The grid is a multiple of them, so more would leave units idle
_CACHED_KIB = 8 << 10  # of weights, that the cache or a prefetch is likely to supply


@dataclass(frozen=True)
class GemmWork:
    """What the choice of a tile depends on. `steps` counts steps of `row_bytes` along K."""

    batch: Dim
    m: Dim
    n: Dim
    steps: int
    wide: bool  # the epilogue takes eight columns at a time
    epilogue: int  # instructions an element, roughly
    reads: int  # the epilogue's operands that are as large as its result
    longest_span: int | None = None  # of steps that the matrix cores may sum by themselves
    tf32x3: bool = False
    row_bytes: int = STEP_BYTES

    @staticmethod
    def of(problem: Matmul, steps: int, wide: bool, tf32x3: bool, row_bytes: int) -> GemmWork:
        steps_of_elements = (ins for ins in problem.group.body.instructions if ins.dims[-1:] != (1,))
        rows = [ins.op.scalar for ins in steps_of_elements if isinstance(ins.op, ops.Pointwise)]
        epilogue, reads = 2 + sum(6 if row.is_costly else 1 for row in rows), _streamed_reads(problem)
        longest_span = LONGEST_FP8_SUM // STEP_BYTES if problem.a.dtype.is_fp8 else 1 if tf32x3 else None
        return GemmWork(*problem.sizes[:3], steps, wide, epilogue, reads, longest_span, tf32x3, row_bytes)


def _streamed_reads(problem: Matmul) -> int:
    group, operands = problem.group, {view_chain(x)[0] for x in problem.group.anchor.inputs}
    places = {x.inputs[0] for x in group.body.outputs if isinstance(x.op, ops.Fill)}
    others = (x for x, is_weight in zip(group.body.parameters, group.constant) if not is_weight)
    dense = [x for x in others if all(stride != 0 or dim == 1 for stride, dim in zip(x.shape.strides, x.dims))]
    places |= {x.inputs[0] for x in group.body if isinstance(x.op, ops.Reduce)}
    return len(set(dense) - operands - places)


@dataclass(frozen=True)
class Tile:
    """The fields are explained in gemm_wgmma.hpp. `resident` blocks share a multiprocessor."""

    rows: int
    columns: int
    groups: int = 1
    resident: int = 2
    ping_pong: bool = False
    split: int = 1
    paired: bool = False
    tf32x3: bool = False

    def __str__(self) -> str:
        marks = "_pingpong" * self.ping_pong + "_paired" * self.paired + f"_split{self.split}" * (self.split > 1)
        return f"{self.height}x{self.columns}{marks}{'_tf32x3' * self.tf32x3}_r{self.resident}"

    @property
    def rates(self) -> tuple[int, ...]:
        return RATES[f"gemm_wgmma/{self}"]

    @property
    def height(self) -> int:
        return self.rows if self.ping_pong else self.rows * self.groups

    @property
    def cluster(self) -> int:
        return self.split * (1 + self.paired)

    @property
    def accumulators(self) -> int:
        """Of one thread."""
        return self.rows * self.columns // 128

    @property
    def moves_registers(self) -> bool:
        """Whether the producer is a whole warpgroup, which hands most of its registers to the others."""
        return self.groups == 2 and self.accumulators >= 96

    @property
    def threads(self) -> int:
        return 128 * self.groups + (128 if self.moves_registers or self.tf32x3 else 32)

    def span(self, work: GemmWork) -> int:
        """The steps between promotions, in spans as equal as they can be."""
        steps = work.steps // self.split
        return -(-steps // -(-steps // work.longest_span)) if steps and work.longest_span else steps

    def promotes(self, work: GemmWork) -> bool:
        return self.span(work) < work.steps // self.split

    def prefetch_bytes(self, work: GemmWork) -> int:
        """For the epilogue's operands. After promoting they all start at once, and their addresses take room too."""
        return 4 * self.spare_registers * (2 if self.promotes(work) else 3) // 3

    @property
    def spare_registers(self) -> int:
        warps = -(-self.threads // 32 * self.resident // 4)  # on the fullest of the four schedulers
        return max((232 if self.moves_registers else min(512 // warps // 8 * 8, 255)) - self.accumulators - 40, 0)

    @property
    def _inbox_bytes(self) -> int:
        return 4 * self.height * self.columns * (self.split > 1)

    def _room(self, card: Card) -> int:
        return (card.shared + _RESERVED_BYTES) // self.resident - _RESERVED_BYTES - _MBARRIER_BYTES - self._inbox_bytes

    def keeps_b(self, work: GemmWork, card: Card) -> bool:
        """Where K is short, all blocks would otherwise read the same few lines of the cache for every tile."""
        if not (work.batch == 1 and self.split == 1 and isinstance(work.n, int) and not work.longest_span):
            return False
        fits = work.row_bytes * (work.steps * self.columns + _FEWEST_STAGES * self.height) <= self._room(card)
        return fits and -(-work.n // self.columns) * self.cluster <= _LARGEST_TEAM * self.resident

    def _layout(self, work: GemmWork, card: Card) -> tuple[int, int]:
        """The bytes of a stage, and those of a B that is kept."""
        a, b = work.row_bytes * self.height, work.row_bytes * self.columns
        return (a, work.steps * b) if self.keeps_b(work, card) else ((a + b) * (1 + self.tf32x3), 0)

    def stages(self, work: GemmWork, card: Card) -> int:
        stage, kept = self._layout(work, card)
        useful = work.steps // self.split * (1 if self.split > 1 else 3 * STEP_BYTES // work.row_bytes)
        return max(min((self._room(card) - kept) // stage, useful, 12), 2)

    def shared_bytes(self, work: GemmWork, card: Card) -> int:
        stage, kept = self._layout(work, card)
        return self.stages(work, card) * stage + kept + self._inbox_bytes + _MBARRIER_BYTES

    def suits(self, work: GemmWork) -> bool:
        if self.tf32x3 != work.tf32x3:
            return False
        if self.promotes(work) and self.spare_registers < self.accumulators:
            return False  # promoting takes a second set of accumulators
        fits = sym.upper(work.n) > self.columns // 2 or self.columns <= 64
        splits = work.steps >= 3 * self.split
        return fits and (self.cluster == 1 or (work.wide and (self.paired or splits)))

    def count(self, work: GemmWork) -> Dim:
        """How many tiles, or shares of tiles, there are."""
        down = sym.ceildiv(work.m, self.height * (1 + self.paired))
        return work.batch * down * sym.ceildiv(work.n, self.columns) * self.cluster

    def blocks(self, work: GemmWork, card: Card, units: Dim) -> Dim:
        if self.split > 1:
            return self.count(work)
        team = self.cluster * (sym.ceildiv(work.n, self.columns) if self.keeps_b(work, card) else 1)
        return sym.minimum(self.count(work), sym.maximum(units * self.resident // team, 1) * team)

    def counts(self, work: GemmWork, units: Dim) -> list[Dim]:
        """A start, and one tile's steps. The busiest unit's tiles, steps and epilogues. An average unit's steps, its
        reads, and its KiB of weights that come from memory.
        """
        steps, count = -(-work.steps // self.split), self.count(work)
        busiest, average = 16 * sym.ceildiv(count, units), 16 * count // units
        cold = 16 * sym.maximum(work.n * work.steps * work.row_bytes // 1024 - _CACHED_KIB, 0) // units
        busy = [busiest * each for each in (1, steps, work.epilogue)]
        return [16, 16 * steps, *busy, average * steps, average * work.reads, cold]


TILES = [
    Tile(64, 32),
    Tile(64, 32, split=2),
    Tile(64, 64),
    Tile(64, 64, split=2),
    Tile(64, 64, split=4),
    Tile(64, 64, groups=2, resident=1),
    Tile(64, 96, groups=2, resident=1),
    Tile(64, 128, groups=2, resident=1),
    Tile(64, 128, groups=2, resident=1, ping_pong=True),
    Tile(64, 192, groups=2, resident=1),
    Tile(64, 192, groups=2, resident=1, paired=True),
    Tile(64, 256, groups=2, resident=1, paired=True),
    Tile(128, 96, groups=2, resident=1, ping_pong=True),
    Tile(128, 128, groups=2, resident=1, ping_pong=True, paired=True),
    Tile(64, 64, resident=3),
    Tile(64, 160, groups=2, resident=1),
    Tile(64, 160, groups=2, resident=1, ping_pong=True),
    Tile(64, 128, groups=2, resident=1, split=4),
    Tile(64, 32, tf32x3=True),
    Tile(64, 64, tf32x3=True),
    Tile(64, 64, split=2, tf32x3=True),
    Tile(64, 64, split=4, tf32x3=True),
    Tile(64, 64, groups=2, resident=1, tf32x3=True),
    Tile(64, 96, groups=2, resident=1, tf32x3=True),
    Tile(64, 128, groups=2, resident=1, tf32x3=True),
]


def shortlist(work: GemmWork, card: Card, most_rows: int = 1 << 20) -> list[Tile]:
    heights = [size << octave for octave in range(14) for size in (16, 24)]
    cases = [
        replace(work, batch=batch, m=m, n=n)
        for batch in costs.samples(work.batch, [1, 16])
        for m in costs.samples(work.m, [min(x, most_rows) for x in heights])
        for n in costs.samples(work.n, [64, 512, 4096])
    ]
    return costs.shortlist([tile for tile in TILES if tile.suits(work)], cases, _MOST_VARIANTS, card.units)
