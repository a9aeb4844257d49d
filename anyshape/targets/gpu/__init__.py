"""The GPU target: one HIP source, built by hipRTC for AMD, by NVRTC for NVIDIA, or by g++ for the emulator."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from anyshape.compiler.ir import Program
from anyshape.compiler.pipeline import Pass
from anyshape.errors import InputError, TargetError
from anyshape.targets.base import Build, Executable, Kernel, Options, Target
from anyshape.targets.gpu.cards import Card, find_card
from anyshape.targets.gpu.driver import ALIGNMENT, Compiler, Driver


def _platform(name: str) -> Any:
    """A package with `compile_sources(card, sources)` and `open_driver(device, card)`."""
    return import_module(f"{__name__}.{name}")


def gpu_target(card: str | None, *, emulated: bool, device: int) -> GpuTarget:
    if card is None and emulated:
        raise InputError("the emulator needs a card to stand in for, as in emu:gfx942")
    if card is not None:
        return GpuTarget(find_card(card), emulated)
    missing = []
    for vendor in ("amd", "nvidia"):
        try:
            return GpuTarget(find_card(_platform(vendor).open_driver(device, None).card), emulated=False)
        except TargetError as error:
            missing.append(str(error))
    raise TargetError(f"no GPU can be used: {'; '.join(missing)}")


class GpuTarget(Target):
    def __init__(self, card: Card, emulated: bool) -> None:
        self.card = card
        self.name = f"{'emu' if emulated else 'gpu'}:{card.name}"
        self._platform = _platform("emulator" if emulated else "nvidia" if card.is_nvidia else "amd")

    def passes(self, options: Options) -> list[Pass]:
        from anyshape.passes import everywhere, fusion_pipeline, lowering_pipeline
        from anyshape.targets.gpu.defer_rows import defer_rows
        from anyshape.targets.gpu.depthwise import depthwise
        from anyshape.targets.gpu.inline_masks import inline_masks
        from anyshape.targets.gpu.pack_weights import pack_weights
        from anyshape.targets.gpu.widen_channels import widen_channels

        passes = [*fusion_pipeline(options.precision, options.keep_io_types), everywhere(pack_weights)]
        passes += lowering_pipeline()

        def follow(name: str, step: Pass) -> None:
            passes.insert([x.name for x in passes].index(name) + 1, step)

        follow("simplify", everywhere(depthwise))
        follow("fuse_attention", everywhere(inline_masks))
        if options.precision and self.card.matrix:
            follow("layout", everywhere(widen_channels))
        follow("reduce_dims", everywhere(defer_rows))
        return passes

    def build(self, program: Program, options: Options) -> Build:
        from anyshape.targets.building import build_program
        from anyshape.targets.codegen.group import Group
        from anyshape.targets.gpu.variants import variants

        def generate(groups: dict[str, Group]) -> dict[str, Sequence[Kernel]]:
            drafts = {name: variants(name, group, self.card, options) for name, group in groups.items()}
            compile_sources: Compiler = self._platform.compile_sources
            binaries = iter(compile_sources(self.card, [draft.source for own in drafts.values() for draft in own]))
            return {name: [Kernel(binary=next(binaries), **vars(d)) for d in own] for name, own in drafts.items()}

        return build_program(self.name, program, options, ALIGNMENT, generate)

    def load(self, build: Build, *, threads: int | None, device: int) -> Executable:
        from anyshape.targets.gpu.executable import GpuExecutable

        try:
            driver: Driver = self._platform.open_driver(device, self.card)
        except TargetError as error:
            return _Absent(f"this model is compiled for {self.name}, which is not here to run it: {error}")
        if driver.card != self.card.name:
            return _Absent(f"this model is compiled for {self.name}, but device {device} is {driver.card}")
        return GpuExecutable(build, driver, self.card.lookahead)


class _Absent(Executable):
    """A model for a card that this machine lacks. It can be inspected and saved."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def run(self, inputs: Sequence[Any], out: Sequence[Any] | None, stream: Any) -> list[Any]:
        raise TargetError(self.reason)
