"""The GPU's pipeline, and how its programs are built and loaded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from anyshape.compiler.ir import Instruction, Program
from anyshape.compiler.pipeline import Pass
from anyshape.errors import InputError, TargetError
from anyshape.targets.base import Build, Executable, Kernel, Options, Target
from anyshape.targets.gpu.abi import ALIGNMENT
from anyshape.targets.gpu.cards import Card, find_card
from anyshape.targets.gpu.runtime.device import Compiler, Device
from anyshape.targets.plan.costs import CostTable


def _platform(name: str) -> Any:
    """A package with `compile_sources(card, sources)` and `open_device(device, card)`."""
    return import_module(f"{__package__}.{name}")


def gpu_target(card: str | None, *, emulated: bool, device: int) -> GpuTarget:
    if card is None and emulated:
        raise InputError("the emulator needs a card to stand in for, as in emu:gfx942")
    if card is not None:
        return GpuTarget(find_card(card), emulated)
    missing = []
    for vendor in ("amd", "nvidia"):
        try:
            return GpuTarget(find_card(_platform(vendor).open_device(device, None).card), emulated=False)
        except TargetError as error:
            missing.append(str(error))
    raise TargetError(f"no GPU can be used: {'; '.join(missing)}")


class GpuTarget(Target):
    def __init__(self, card: Card, emulated: bool) -> None:
        self.card = card
        self.name = f"{'emu' if emulated else 'gpu'}:{card.name}"
        self._platform = _platform("emulator" if emulated else card.platform)

    def passes(self, options: Options) -> list[Pass]:
        from anyshape import passes
        from anyshape.targets.gpu.passes.absorb_casts import absorb_casts
        from anyshape.targets.gpu.passes.decode_weights import decode_weights
        from anyshape.targets.gpu.passes.defer_rows import defer_rows
        from anyshape.targets.gpu.passes.fold_norms import fold_norms
        from anyshape.targets.gpu.passes.fuse_gates import fuse_gates
        from anyshape.targets.gpu.passes.fuse_rotations import fuse_rotations
        from anyshape.targets.gpu.passes.inline_masks import inline_masks
        from anyshape.targets.gpu.passes.merge_groups import merge_groups
        from anyshape.targets.gpu.passes.pack_weights import pack_weights
        from anyshape.targets.gpu.passes.persist_loops import persist_loops
        from anyshape.targets.gpu.passes.short_sums import depthwise, tiny_products
        from anyshape.targets.gpu.passes.store_diagonals import store_diagonals
        from anyshape.targets.gpu.passes.widen_channels import widen_channels

        in_bytes = partial(passes.byte_products, types=self.card.matrix_bytes, machine=self.card.name)
        persist = partial(persist_loops, card=self.card, precision=options.precision, wide=options.wide)
        widen = partial(widen_channels, card=self.card, precision=options.precision)
        merge = partial(merge_groups, card=self.card, precision=options.precision)
        contiguous = partial(passes.lower_contiguous, even_rows=self.card.wgmma)
        steps: list[passes.Step] = [
            passes.simplify,
            passes.everywhere(in_bytes, "byte_products"),
            passes.widen_weights,
            passes.flip_signs,
            passes.everywhere(persist, "persist_loops"),
            depthwise,
            passes.fuse_attention,
            passes.skip_padding_pass(options.skip_padding),
            tiny_products,
            passes.bound_keys,
            inline_masks,
            store_diagonals,
            passes.layout,
            passes.fold_scales,
            passes.everywhere(merge, "merge_groups") if self.card.matrix else None,
            passes.everywhere(widen, "widen_channels") if self.card.matrix else None,
            fuse_gates,
            passes.fuse_horizontal,
            fuse_rotations,
            passes.fuse_gemm_pointwise,
            passes.fuse_reduce,
            passes.fuse_pointwise,
            passes.precision_pass(options.precision, options.keep_io_types, options.wide),
            absorb_casts,
            passes.watch_overflow if options.precision == "fp16" else None,
            passes.join_in_place,
            passes.scan_in_place,
            pack_weights,
            passes.everywhere(contiguous, "lower_contiguous"),
            passes.everywhere(partial(passes.separate_transposes, after_products=False), "separate_transposes"),
            passes.reduce_dims,
            defer_rows,
            decode_weights,
            fold_norms if self.card.wgmma else None,
            Pass("share_weights", passes.share_weights),
            passes.plan_memory,
        ]
        return passes.pipeline(steps)

    def build(self, program: Program, options: Options) -> Build:
        from anyshape.targets.building import build_program
        from anyshape.targets.codegen.group import Group
        from anyshape.targets.gpu.kernels.families import Request, variants
        from anyshape.targets.gpu.replay import replay_notes
        from anyshape.targets.plan.writer import Site
        from anyshape.targets.pruning import spare_kernels

        def generate(groups: dict[str, Group]) -> dict[str, Sequence[Kernel]]:
            return {name: variants(Request(name, group, self.card, options)) for name, group in groups.items()}

        def finish(drafts: Sequence[Kernel], sites: Mapping[Instruction, Site]) -> dict[Kernel, Kernel]:
            if not options.all_variants:
                spare = spare_kernels(program.main, sites, self.card.units, self.card.cost_error)
                drafts = [x for x in drafts if x not in spare]
            compile_sources: Compiler = self._platform.compile_sources
            binaries = compile_sources(self.card, [x.source for x in drafts])
            return {x: replace(x, binary=binary) for x, binary in zip(drafts, binaries, strict=True)}

        build = build_program(self.name, program, options, ALIGNMENT, generate, finish)
        return replace(build, notes=tuple(dict.fromkeys(replay_notes(build))))

    def load(self, build: Build, *, threads: int | None, device: int) -> Executable:
        from anyshape.targets.gpu.runtime.executable import GpuExecutable

        try:
            opened: Device = self._platform.open_device(device, self.card)
        except TargetError as error:
            return _Absent(
                build, self.card, f"this model is compiled for {self.name}, which is not here to run it: {error}"
            )
        if opened.card != self.card.name:
            return _Absent(
                build, self.card, f"this model is compiled for {self.name}, but device {device} is {opened.card}"
            )
        with opened.entered():
            return GpuExecutable(build, opened)


class _Absent(Executable):
    """A model for a card that this machine lacks. It can be inspected and saved."""

    def __init__(self, build: Build, card: Card, reason: str) -> None:
        self.costs, self.units, self.absence = CostTable(build.kernels), card.units, reason

    def run(self, inputs: Sequence[Any], out: Sequence[Any] | None, stream: Any) -> list[Any]:
        raise TargetError(self.absence)
