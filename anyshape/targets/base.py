"""What every target offers: a pipeline, a build of the program that comes out of it, and a way to run the build."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Program
from anyshape.compiler.pipeline import Pass
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim
from anyshape.targets.storage import Storage

if TYPE_CHECKING:
    from anyshape.targets.plan.abi import Plan
    from anyshape.targets.plan.costs import CostTable
    from anyshape.targets.plan.runner import LentPlan

PRECISIONS = ("tf32", "fp16", "bf16")


@dataclass(frozen=True)
class Options:
    precision: str | None = None
    keep_io_types: bool = True
    all_variants: bool = False  # also compile the variants that the built-in costs would never pick
    skip_padding: str | None = None  # the input whose zeros mark the tokens that need not be computed
    wide: tuple[str, ...] = ()  # the nodes whose operands a 16-bit precision leaves in fp32


@dataclass(frozen=True)
class Cost:
    """A time in nanoseconds, roughly: the sum of some counts, each at its rate in sixteenths of a nanosecond."""

    counts: Dims
    rates: tuple[int, ...]

    @staticmethod
    def of(nanoseconds: Dim) -> Cost:
        return Cost((nanoseconds,), (16,))

    @property
    def nanoseconds(self) -> Dim:
        return sym.total(rate * count for rate, count in zip(self.rates, self.counts, strict=True)) // 16


@dataclass(frozen=True, eq=False)
class Kernel:
    """One variant of a site's kernel. Of the variants that are valid at a run's sizes, the cheapest runs.

    It is launched once for each of its `phases`. The target's launcher gets that phase's geometry and then the group's
    arguments, each as a 64-bit word. The expressions here are over the group's sizes.
    """

    name: str  # unique in a build, and the name of the entry point
    source: str = field(repr=False)
    binary: bytes = field(repr=False)
    phases: tuple[Dims, ...] = field(repr=False)
    valid: Dim = field(default=0, repr=False)  # nonnegative where the variant may run; one variant always may
    estimate: Cost = field(default=Cost((), ()), repr=False)  # at the built-in rates, which a cost table may replace
    workspace: Dim = field(default=0, repr=False)  # in bytes
    variant: str = field(default="", repr=False)  # the same in every build, such as "gemm_wgmma/64x64_r2"
    overreach: int = field(default=0, repr=False)  # the bytes past the end of a weight that it may read
    notes: tuple[str, ...] = field(default=(), repr=False)  # the slow paths that it takes, each as "what: why"
    regret: Dim = field(default=0, repr=False)  # if its cost only ranks it: the nanoseconds that its absence may cost

    @property
    def geometry(self) -> Dims:
        return self.phases[0]

    @property
    def cost(self) -> Dim:
        return self.estimate.nanoseconds


@dataclass(frozen=True, eq=False)
class Launch:
    """A site: the ONNX nodes that it computes, and the variants of its kernel.

    The last site of a region also lists the kernels of the sequences that may replace the plain one.
    """

    name: str
    nodes: tuple[str, ...]
    kernels: tuple[Kernel, ...]


@dataclass(frozen=True, eq=False)
class Build:
    """All that compiling makes. It holds no live resource, so it needs no device."""

    target: str
    options: Options
    program: Program  # after the last pass
    launches: tuple[Launch, ...] = ()
    plan: Plan | None = None
    notes: tuple[str, ...] = ()  # the slow paths of a run as a whole

    @property
    def kernels(self) -> list[Kernel]:
        """The distinct kernels, in the order by which the plan numbers them."""
        return list(dict.fromkeys(kernel for launch in self.launches for kernel in launch.kernels))


@dataclass(frozen=True)
class Timing:
    """One launch of a run. `site` and `kernel` are positions in a build's `launches` and `kernels`."""

    site: int
    kernel: int
    seconds: float
    symbols: tuple[int, ...] = ()  # the values of the plan's symbols at the time, which a loop or a read-back changes


class Executable(ABC):
    """A build that is loaded and ready. Several threads may call it at once."""

    units: int = 1  # the threads or multiprocessors that the choice of variants counts on
    absence: str = ""  # why it cannot run here, if it is for a card that is not
    costs: CostTable  # by which it chooses them; only a build with a plan has one

    @abstractmethod
    def run(self, inputs: Sequence[Any], out: Sequence[Any] | None, stream: Any) -> list[Any]:
        """Run on inputs in the program's order, checking their types and sizes."""

    def synchronize(self) -> None:  # noqa: B027 - only a target with streams has anything to wait for
        """Wait for the runs that were enqueued on a stream, and raise any fault that they found."""

    def lend_plan(self) -> LentPlan | None:
        """The host plan, for native code that calls it with no Python between. Only a compiled target has one."""
        return None

    def storage(self) -> Storage:
        """Where a state keeps its tensors."""
        return Storage()

    def poison(self) -> None:  # noqa: B027 - only a target with an arena has anything to fill
        """Set every bit of the memory that runs reuse, so that reading what no kernel wrote gives NaN."""

    def profile(self, inputs: Sequence[Any]) -> list[Timing]:
        """Run once, launch by launch, and time each."""
        return []

    def notes(self) -> list[str]:
        """The slow paths that the runs so far have taken, beyond those that the build foresaw."""
        return []

    def run_each_way(self, inputs: Sequence[Any], decoy: Sequence[Any]) -> tuple[set[int], list[list[Any]]]:
        """The kernels that a run launches, and its outputs in each way that the target has of running it.

        A GPU's are plain launches, twice; a graph that held the inputs `decoy` and is patched; and its replay.
        """
        return {timing.kernel for timing in self.profile(inputs)}, [self.run(inputs, None, None)]


class Target(ABC):
    name: str  # in full, such as "gpu:sm_90"

    @abstractmethod
    def passes(self, options: Options) -> list[Pass]: ...

    @abstractmethod
    def build(self, program: Program, options: Options) -> Build:
        """Generate and compile the code for a program that has been through the passes."""

    @abstractmethod
    def load(self, build: Build, *, threads: int | None, device: int) -> Executable: ...
