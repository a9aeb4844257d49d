"""Compiling with NVRTC, which needs no card."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from anyshape.errors import TargetError
from anyshape.targets import cache
from anyshape.targets.gpu.cards import Card


def _nvrtc() -> tuple[Any, str]:
    try:
        from cuda.bindings import nvrtc

        return nvrtc, "{}.{}".format(*nvrtc.nvrtcVersion()[1:])
    except (ImportError, RuntimeError) as error:
        raise TargetError(f"NVRTC is missing, so install anyshape's 'nvidia' extra ({error})") from None


def _compile(nvrtc: Any, options: list[str], source: str) -> bytes:
    program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.hip", 0, [], [])[1]
    try:
        if int(nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])[0]):
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise TargetError(f"NVRTC failed with {options[0]}:\n{log[:-1].decode(errors='replace')[:4000]}")
        binary = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, binary)
        return binary
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_sources(card: Card, sources: Sequence[str]) -> list[bytes]:
    nvrtc, version = _nvrtc()
    options = [
        f"--gpu-architecture={card.name}{'a' if card.wgmma else ''}",
        "--std=c++17",
        "-default-device",
        "--minimal",  # without the declarations of textures and of the device runtime, which take 10 ms to parse
    ]

    def one(source: str) -> bytes:
        return cache.cached(["nvrtc", version, *options, source], partial(_compile, nvrtc, options, source))

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    pool = ThreadPoolExecutor(cores)
    try:
        return list(pool.map(one, sources))
    finally:
        pool.shutdown(cancel_futures=True)
