"""The ways in which threads may share the rows of a pointwise or reduce group. rows.py writes a kernel for each."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.ops.dequantize import compressed
from anyshape.ops.scalar import FLOATS
from anyshape.targets.codegen.domain import Domain
from anyshape.targets.codegen.group import UNITS, Group
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.codegen.costs import BANDWIDTH
from anyshape.targets.gpu.kernels.loops.moments import deviations

_HELD = 4  # the 16-byte vectors of a row that one thread holds
_WIDEST_WINDOW = 16  # taps that are unrolled
_LARGEST_WINDOW = 64
_SMALL_TEAM = 16  # threads
SPREAD = 4
LAUNCH = 900  # nanoseconds, in a replayed graph
UNWANTED = 1 << 40  # nanoseconds, more than any other variant costs
_LATENCY = 500  # nanoseconds, of a load and the reduction after it


@dataclass(frozen=True)
class Team:
    """`size` threads take a row, and each takes `steps` vectors of it at a time: once, or in a loop if it `loops`."""

    size: int
    steps: int
    lanes: int
    along: bool = True  # vectors run along the row, and not across adjacent rows
    loops: bool = False
    spread: int | None = None  # an axis cut in `SPREAD` parts: a thread takes a place in each
    transposed: int | None = None  # the axis along which neighbouring threads go, if it is not the last
    multiples: Mapping[Symbol, int] = field(default_factory=dict)  # what must divide a size
    early_weights: int = 64  # the bytes of weights that a thread loads while the kernel before it still runs

    @property
    def threads(self) -> int:
        """A card starts only so many blocks in a microsecond, so a block whose threads do little has more of them."""
        is_busy = self.steps * self.lanes > 8 or (self.steps * self.lanes == 8 and self.size > 1)
        return max(self.size, 128 if is_busy and (self.along or self.size == 1) else 256)

    def cost(self, rows: Dim, vectors: Dim, walks: int) -> Dim:
        """A launch, and what orders one group's teams. It leaves out the memory traffic, which they all share."""
        if self.along:
            return LAUNCH + self._rank(rows, vectors)
        blocks, iterations = sym.ceildiv(rows, self.threads // self.size), sym.ceildiv(vectors, self.size * self.steps)
        if not self.loops:
            return LAUNCH + (40 if self.spread is None else 54) + sym.ceildiv(rows, 128 * UNITS) * (2 * self.steps + 4)
        together = 1 if self.size == 1 else 3  # the blocks of a unit whose latencies overlap
        rounds, further = walks * iterations, sym.maximum(sym.ceildiv(blocks, UNITS) - together, 0)
        block = 12 * self.steps * rounds + 60 if self.size == 1 else 25 * self.steps * rounds + 300
        return LAUNCH + rounds * (300 + 30 * self.steps) + further * block

    def _rank(self, rows: Dim, vectors: Dim) -> Dim:
        """Whole vectors come before single elements, and then the smallest team that holds a row.

        A small team that loops has its place where the rows are short, or are many and not very long. Elsewhere it is
        slower by far more than a `regret`, so its iterations count.
        """
        if not self.loops:
            return (self.size * self.steps).bit_length() + 4 * (self.steps > _HELD)
        if self.size > _SMALL_TEAM:
            return 32 - self.lanes
        span = self.size * self.steps
        many = sym.minimum(rows - 24 * UNITS, 64 * span - vectors)
        is_misplaced = 1 - sym.is_nonnegative(sym.maximum(2 * span - vectors, many))
        return 13 + is_misplaced * 4 * _LATENCY * (vectors // span)


def regret(domain: Domain) -> Dim:
    """How much longer than the best variant the worst may take, generously. Their costs say only which is the best."""
    rows, length = sym.product(domain.row_dims), sym.product(domain.column_dims)
    if not _along(domain):  # twice the memory traffic, and one thread's way through a row
        return rows * length // (8 * UNITS) + _LATENCY * (length // 2)
    steps = (len(domain.stages) + domain.has_element_outputs) * sym.ceildiv(length, 2048)
    return _LATENCY * (steps * (rows + UNITS) // UNITS)  # a block of 512 threads for each row


def decoding_time(group: Group) -> Dim:
    """That of storing decoded weights. It counts, since the other ways to run their product store none."""
    stored = sym.total([x.shape.elements * x.dtype.size for x in group.body.outputs if compressed(x)])
    return stored // BANDWIDTH // UNITS


def _lanes(group: Group) -> int:
    """Enough for 16-byte accesses to the narrowest floats that are not quantised, or else to a gather's indices."""
    sizes = [x.dtype.size for x in (*group.body.parameters, *group.body.outputs) if x.dtype in FLOATS]
    indices = [x.inputs[1].dtype.size for x in group.body if isinstance(x.op, ops.Gather) and x.dtype.size >= 4]
    return 16 // min(sizes or indices, default=4)


def dividing(lanes: int, size: Dim) -> int:
    return lanes if sym.divides(lanes, size) else dividing(lanes // 2, size)


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def _along(domain: Domain) -> bool:
    """Whether a team should go along a row. A window's lines are too short for that, even where they lie that way."""
    windows = len(domain.axes) > 1 or any(isinstance(ins.op, ops.Window) for ins in domain.group.body)
    small = sym.upper(sym.product(domain.column_dims)) <= _LARGEST_WINDOW and sym.product(domain.row_dims) != 1
    return domain.reduces_innermost and not (windows and small)


def teams(domain: Domain, card: Card) -> list[Team]:
    if not _along(domain):
        return _across(domain, card)
    most, full = card.most_threads, _lanes(domain.group)
    lanes = dividing(full, domain.column_dims[-1])
    count = sym.product(domain.column_dims) // lanes
    if not isinstance(count, int):
        return _for_any_length(domain, card, most)
    held = _HELD * min(full // lanes, 2)
    size = min(max(_power_of_two(-(-count // held)), min(_power_of_two(count), 16 if lanes > 2 else 8)), most)
    if count > 2 * held * size:
        return [Team(size, 2, lanes, loops=True)]
    return [Team(size, -(-count // size), lanes, early_weights=256 if card.dependent_launch and size <= 256 else 64)]


def _for_any_length(domain: Domain, card: Card, most: int) -> list[Team]:
    """Whole vectors where the length allows them, and otherwise single elements, many at a time."""
    full, last, length = _lanes(domain.group), domain.column_dims[-1], sym.product(domain.column_dims)
    symbols = sorted(sym.symbols(last), key=str) if not sym.divides(full, last) else []
    multiples = next(({x: full} for x in symbols if sym.divides(full, sym.substitute(last, {x: full * x}))), {})
    lanes = dividing(full, last)
    ladder = [(16, 2), (card.wave, _HELD), (4 * card.wave, _HELD), (512, _HELD)]
    found = []
    if multiples or lanes == full:
        found += [Team(size, steps, full, multiples=multiples) for size, steps in ladder if size <= most]
        found.append(Team(most, 2, full, loops=True, multiples=multiples))
    if lanes < full:  # each element has a mask, which at wave 64 takes two of the hundred scalar registers
        small = Team(_SMALL_TEAM, 8 if card.deep_unrolling else 4, lanes, loops=True)
        found += [small, Team(128, 8, lanes), Team(most // 2, 4, lanes, loops=True)]
    enough = [team for team in found if team.size * team.steps * team.lanes >= sym.upper(length)]
    return [
        team
        for team in found
        if not any(x.lanes == team.lanes and found.index(x) < found.index(team) for x in enough)
        and (team.loops or team.size * team.steps * team.lanes >= sym.lower(length))
    ]


def splitting_teams(domain: Domain, card: Card) -> list[Team]:
    """Teams for rows that several blocks share. Few vectors lie side by side, so the most threads go along a row."""
    usual, steps = teams(domain, card), _HELD if card.deep_unrolling else 2
    if _along(domain):
        return [
            Team(256, steps, x.lanes, loops=True, multiples=x.multiples)
            for x in usual
            if x.loops and x.size > _SMALL_TEAM
        ]
    shapes = [(steps, lanes := usual[0].lanes)]
    if deviations(domain) and card.deep_unrolling and lanes > 2:
        shapes.append((2 * steps, lanes // 2))  # fewer moments to combine, but slower from beyond the cache
    found = []
    for steps, lanes in shapes:
        side_by_side = sym.upper(sym.ceildiv(domain.row_dims[-1] if domain.row_dims else 1, lanes))
        found.append(Team(256 // _power_of_two(int(min(side_by_side, 8))), steps, lanes, along=False, loops=True))
    return found


def _pointwise(domain: Domain, lanes: int) -> list[Team]:
    """Where many of the loads are the same for each pixel, as in a group norm, a thread may also take several."""
    team, dims = Team(1, 1, lanes, along=False), domain.dims
    source = domain.source_axis
    if source is not None and sym.upper(dims[source]) >= 8 and sym.upper(dims[-1]) > 2 * lanes > 2:
        return [replace(team, transposed=source)]
    if len(dims) > 1 and not domain.has_updates and domain.repeated_loads(len(dims) - 2) > 1:
        return [team, replace(team, spread=len(dims) - 2)]
    return [team]


def _across(domain: Domain, card: Card) -> list[Team]:
    rows, columns = domain.row_dims, domain.column_dims
    lanes, last, count = _lanes(domain.group), rows[-1] if rows else 1, sym.product(columns)
    lanes = 2 if domain.reduces_innermost else lanes  # the lanes' loads are then separate, and threads must stay close
    if isinstance(last, int) and (len(rows) > 1 or last < lanes):
        lanes = dividing(lanes, last)
    if not domain.stages:
        return _pointwise(domain, lanes)
    if isinstance(count, int) and count <= _WIDEST_WINDOW:
        return [Team(1, count, lanes, along=False)]
    steps = _HELD if card.deep_unrolling else 2
    line = columns[-1] if card.deep_unrolling and isinstance(columns[-1], int) else steps
    team = Team(1, line if steps < line <= _WIDEST_WINDOW else steps, lanes, along=False, loops=True)
    found = [team, replace(team, size=16, steps=steps)]
    if sym.upper(count) > 128:  # for few rows, which narrower vectors spread over more blocks
        found.append(replace(team, size=64, steps=steps, lanes=lanes // 2 if lanes > 2 else lanes))
    return found
