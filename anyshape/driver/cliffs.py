"""A run's kernels beside the machine's ceilings, and its slow paths: what `perf` prints and `explain` shows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anyshape.api.model import Model, build_of, executable_of
from anyshape.driver.ceilings import Ceilings, ceilings_of
from anyshape.driver.output import complain, counted, progress, table
from anyshape.driver.profiling import Measured
from anyshape.errors import Error
from anyshape.ops.control import Control
from anyshape.targets.plan.abi import host_instructions

_FAR = 4  # times the least time, with a launch's latency added to that
_BRIEF = {"cpu": 1e-3, "gpu": 20e-6}  # seconds in a run, below which a kernel is no cliff
_MINOR = 0.02  # the same, as a share of all the kernels' time
_NAMED = 3  # nodes or kernels in a line of text


@dataclass(frozen=True)
class Row:
    """All the launches of one kernel in a run. `shapes` are those of the slowest."""

    kernel: str
    variant: str
    launches: int
    sites: list[int]
    shapes: str
    nodes: list[str]
    notes: list[str]
    bytes: int | None
    flops: int | None
    seconds: float | None = None
    of_ceiling: float | None = None  # the least time that its work can take, over `seconds`
    bound: str | None = None  # "bandwidth" or "peak", whichever decides most of that least time
    is_far_below: bool = False


@dataclass(frozen=True)
class Survey:
    kernels: list[Row]  # the slowest first if they were timed, and otherwise in the order of the run
    notes: list[str]  # of the run as a whole
    ceilings: dict[str, Any] | None  # in bytes and operations a second, and seconds

    @staticmethod
    def of(model: Model, launches: Sequence[Measured], *, timed: bool = True) -> Survey:
        """The emulator's times say nothing about a card, so they count as not `timed`."""
        by_kernel: dict[str, list[Measured]] = defaultdict(list)
        for launch in launches:
            by_kernel[launch.kernel].append(launch)
        build, ceilings = build_of(model), ceilings_of(model) if timed and launches else None
        controls = [ins for ins in host_instructions(build.program.main) if isinstance(ins.op, Control)]
        notes = [*build.notes, *executable_of(model).notes(), *(note for ins in controls for note in ins.notes)]
        notes, rows = list(dict.fromkeys(notes)), [_row(own) for own in by_kernel.values()]
        if not ceilings:
            return Survey(rows, notes, None)
        least = max(_BRIEF[model.target[:3]], _MINOR * sum(x.seconds for x in launches))
        try:
            with progress("probing the machine's ceilings"):
                rows = [_row(own, **_standing(own, ceilings, least)) for own in by_kernel.values()]
                types = dict.fromkeys(x.floor.dtype for x in launches if x.floor and x.floor.operations)
                peaks = {dtype.name: ceilings.peak(dtype) for dtype in types if dtype}
                probed = {"bandwidth": ceilings.bandwidth, "peaks": peaks, "latency": ceilings.latency}
        except (Error, MemoryError) as error:
            complain(f"warning: the machine's ceilings could not be probed: {error}")
            rows, probed = [_row(own, seconds=sum(x.seconds for x in own)) for own in by_kernel.values()], None
        return Survey(sorted(rows, key=lambda row: -(row.seconds or 0)), notes, probed)

    @property
    def slow_paths(self) -> dict[str, list[str]]:
        """For each note, the kernels that have it. One about the whole run has none."""
        found: dict[str, list[str]] = {note: [] for note in self.notes}
        for row in self.kernels:
            for note in row.notes:
                found.setdefault(note, []).append(row.kernel)
        return found

    def __str__(self) -> str:
        parts = [self._table()] if self.kernels else []
        if self.ceilings:
            peaks = (f"{rate / 1e9:,.0f} GFLOP/s in {name}" for name, rate in self.ceilings["peaks"].items())
            bandwidth = f"{self.ceilings['bandwidth'] / 1e9:,.0f} GB/s"
            parts.append(f"Ceilings, as probed just now: {', '.join([bandwidth, *peaks])}.")
            far = [
                f"  {x.kernel} takes {(x.seconds or 0) * 1e3:.3f} ms, at {_percent(x.of_ceiling)} of the {x.bound}"
                for x in self.kernels
                if x.is_far_below
            ]
            parts.append("\n".join(["Far below the ceiling:", *far]) if far else "No kernel is far below its ceiling.")
        if slow := self.slow_paths:
            lines = [f"  {note}" + f"\n    in {_some(names)}" * bool(names) for note, names in slow.items()]
            parts.append("\n".join(["Slow paths:", *lines]))
        return "\n\n".join(parts)

    def _table(self) -> str:
        """Under each kernel's figures stand its shapes and its ONNX nodes."""
        total = sum(x.seconds or 0 for x in self.kernels)

        def figures(x: Row) -> list[str]:
            if not total:
                return ["-" if amount is None else f"{amount / 1e6:.3f}" for amount in (x.bytes, x.flops)]
            seconds = x.seconds or 0
            rates = (f"{amount / seconds / 1e9:.1f}" if amount and seconds else "-" for amount in (x.bytes, x.flops))
            standing = _percent(x.of_ceiling), f"{x.bound or ''}{' <- far below' * x.is_far_below}"
            return [f"{seconds * 1e3:.3f}", f"{seconds / total:.0%}", *rates, *standing]

        header = ["ms", "share", "GB/s", "GFLOP/s", "ceiling", "of"] if total else ["MB", "MFLOP"]
        cells = [[x.kernel, x.variant, x.launches, *figures(x)] for x in self.kernels]
        lines = table(["kernel", "variant", "launches", *header], cells, right="234567").split("\n")
        for at, x in enumerate(self.kernels, 1):
            lines[at] += f"\n    {x.shapes}" + f"\n    from {_some(x.nodes)}" * bool(x.nodes)
        return "\n".join(lines)


def _row(own: Sequence[Measured], **standing: Any) -> Row:
    def total(amounts: list[int | None]) -> int | None:
        return None if None in amounts else sum(filter(None, amounts))

    slowest, others = max(own, key=lambda x: x.seconds), len({x.shapes for x in own}) - 1
    return Row(
        slowest.kernel,
        slowest.variant,
        len(own),
        sorted({x.site for x in own}),
        slowest.shapes + f" (and {counted(others, 'other shape')})" * bool(others),
        list(dict.fromkeys(node for x in own for node in x.nodes)),
        list(dict.fromkeys(note for x in own for note in x.notes)),
        total([x.bytes for x in own]),
        total([x.flops for x in own]),
        **standing,
    )


def _standing(own: Sequence[Measured], ceilings: Ceilings, least_cliff: float) -> dict[str, Any]:
    """The fields of a row that say how near the ceiling it is."""
    seconds, floors = sum(x.seconds for x in own), defaultdict[str, float](float)
    for least, bound in (ceilings.limit(x.floor) for x in own if x.floor):
        floors[bound] += least
    if not (seconds and floors):
        return {"seconds": seconds}
    least = sum(floors.values())
    return {
        "seconds": seconds,
        "of_ceiling": least / seconds,
        "bound": max(floors, key=floors.__getitem__),
        "is_far_below": seconds > max(least_cliff, _FAR * (least + len(own) * ceilings.latency)),
    }


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.{int(share < 0.095)}%}"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)
