"""`info --report`: the rate that each family of kernels reaches on this machine."""

from __future__ import annotations

from dataclasses import dataclass

from anyshape.api.model import executable_of
from anyshape.api.recipe import Recipe
from anyshape.compiler.dtype import DType
from anyshape.driver import profiling, workloads
from anyshape.driver.output import progress, table
from anyshape.errors import Error
from anyshape.targets.gpu.runtime import tuned
from anyshape.verify.inputs import Feeds
from anyshape.verify.sizes import SizeSpace, sizes_text


@dataclass(frozen=True)
class Rate:
    """Of a workload's slowest launch. If the workload fails, `variant` holds the error."""

    workload: str
    variant: str
    microseconds: float = 0
    gigabytes_a_second: float = 0
    teraflops: float = 0


@dataclass(frozen=True)
class Rates:
    target: str
    units: int
    tuned: bool
    families: list[Rate]

    def __str__(self) -> str:
        rows = [
            [x.workload, x.variant, f"{x.microseconds:.1f}", f"{x.gigabytes_a_second:.0f}", f"{x.teraflops:.2f}"]
            for x in self.families
        ]
        head = f"{self.target}, with {self.units} units and {'tuned' if self.tuned else 'built-in'} costs\n"
        return head + table(["workload", "variant", "us", "GB/s", "TFLOP/s"], rows, right="234")


def measure_rates(target: str) -> Rates:
    recipe, families, units = Recipe.of(target), [], 0
    on_card = recipe.target.name.startswith("gpu")
    with progress("timing the kernels") as doing:
        for workload in workloads.report(8, DType.f16) if on_card else workloads.report(1, DType.f32):
            doing(f"timing {workload.name}")
            sizes = SizeSpace(program := workload.program()).named(workload.sizes[0]).small
            name = f"{workload.name}, {workload.dtype.name}, {sizes_text(sizes)}"
            try:
                model = recipe.compile(program)
                launches = profiling.measure(model, Feeds(program).at(sizes))
            except Error as error:
                families.append(Rate(name, " ".join(str(error).split())))
                continue
            x, units = max(launches, key=lambda x: x.seconds), executable_of(model).units
            bytes_a_second, flops = ((amount or 0) / x.seconds for amount in (x.bytes, x.flops))
            families.append(Rate(name, x.variant, x.seconds * 1e6, bytes_a_second / 1e9, flops / 1e12))
    return Rates(recipe.target.name, units, tuned.read(recipe.target.name, units) is not None, families)
