"""A machine's ceilings, probed with the kernels that suit it best: a sum over a huge buffer, and a large product."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np

from anyshape.api.model import Model, build_of, executable_of
from anyshape.api.recipe import Recipe
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Program
from anyshape.driver.floors import Floor

STREAMED_BYTES = 512 << 20  # several times the largest caches
SIDES = {"cpu": 1024, "gpu": 4096}  # K and N of the product
_ROW = 4096  # floats
_LONG_ENOUGH = 5e-3  # seconds of a product, beside which its start and its tail are nothing
_FEWEST, _MOST, _SECONDS = 3, 40, 0.1  # tries, of which the fastest counts, since other work can only slow one


@dataclass(frozen=True)
class Ceilings:
    """Each is probed when it is first asked for. `peaks` has those of the types that have been."""

    target: str
    threads: int | None = None
    device: int = 0
    tf32: bool = False
    peaks: dict[DType, float] = field(default_factory=dict, compare=False)

    @cached_property
    def bandwidth(self) -> float:
        """Bytes a second, read from main memory."""
        x = np.ones((STREAMED_BYTES // 4 // _ROW, _ROW), np.float32)
        return x.nbytes / _seconds(self._sum, [x])

    @cached_property
    def latency(self) -> float:
        """The seconds that a launch with next to no work is measured to take."""
        return _seconds(self._sum, [np.ones((1, _ROW), np.float32)])

    def peak(self, dtype: DType) -> float:
        """Operations a second, in a product whose first operand has this type."""
        if dtype not in self.peaks:
            side, rng = SIDES[self.target[:3]], np.random.default_rng(0)
            other = DType.i8 if dtype == DType.u8 else dtype
            weights = rng.integers(0 if other.is_integer and not other.is_signed else -127, 128, (side, side), np.int8)
            text = f"main(x: {dtype}[rows, {side}]) {{ %0 = constant[@w](); %1 = dot(x, %0); return %1 }}"
            model = self._compiled(Program.parse(text, {"w": weights.astype(other.numpy)}))
            for rows in (side // 16, side // 4, side, 2 * side):
                x = np.resize(weights, (rows, side)).astype(dtype.numpy)
                seconds = _seconds(model, [x])
                self.peaks[dtype] = max(self.peaks.get(dtype, 0), 2 * rows * side**2 / seconds)
                if seconds > _LONG_ENOUGH:
                    break
        return self.peaks[dtype]

    def limit(self, floor: Floor) -> tuple[float, str]:
        """The least seconds that the work can take, and whether "bandwidth" or "peak" decides that."""
        computing = floor.operations / self.peak(floor.dtype) if floor.dtype and floor.operations else 0.0
        return max((floor.bytes / self.bandwidth, "bandwidth"), (computing, "peak"))

    @cached_property
    def _sum(self) -> Model:
        return self._compiled(Program.parse(f"main(x: f32[rows, {_ROW}]) {{ %0 = reduce[add, [1]](x); return %0 }}"))

    def _compiled(self, program: Program) -> Model:
        precision = "tf32" if self.tf32 else None
        return Recipe.of(self.target, precision, threads=self.threads, device=self.device).compile(program)


_shared = cache(Ceilings)


def ceilings_of(model: Model) -> Ceilings | None:
    """Those of the machine and threads on which a model runs. The emulator and `ref` have none."""
    if model.target[:3] not in SIDES:
        return None
    return _shared(model.target, model._threads, model._device, build_of(model).options.precision == "tf32")


def _seconds(model: Model, inputs: Sequence[Array]) -> float:
    times, deadline = list[float](), time.perf_counter() + _SECONDS
    while len(times) < _FEWEST or (len(times) < _MOST and time.perf_counter() < deadline):
        times.append(sum(x.seconds for x in executable_of(model).profile(inputs)))
    return min(times)
