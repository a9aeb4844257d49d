"""The targets, by name."""

from __future__ import annotations

import logging

from anyshape.errors import InputError, TargetError
from anyshape.targets.base import Target

log = logging.getLogger("anyshape")


def resolve(name: str, device: int = 0) -> Target:
    """The target that a user's name for it means here. Each is imported only when asked for."""
    match str(name).split(":"):
        case ["ref"]:
            from anyshape.targets.ref import RefTarget

            return RefTarget()
        case ["cpu"]:
            from anyshape.targets.cpu.target import CpuTarget

            return CpuTarget()
        case ["gpu" | "emu" as kind, *card] if len(card) <= 1:
            from anyshape.targets.gpu.target import gpu_target

            return gpu_target(card[0] if card else None, emulated=kind == "emu", device=device)
        case ["auto"]:
            try:
                target, reason = resolve("gpu", device), ""
            except TargetError as error:
                target, reason = resolve("cpu"), f" ({error})"
            log.info("target 'auto' chose %s%s", target.name, reason)
            return target
    raise InputError(f"unknown target '{name}': use auto, ref, cpu, gpu, gpu:CARD or emu:CARD (a CARD is like gfx942)")
