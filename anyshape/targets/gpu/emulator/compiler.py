"""Building kernels, and the emulator's runtime, with g++."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from importlib import resources
from pathlib import Path

from anyshape.errors import InputError, TargetError
from anyshape.ops.scalar import SCALARS
from anyshape.targets.cache import cached
from anyshape.targets.codegen import native
from anyshape.targets.gpu.cards import Card

_ENTRY = re.compile(r"^KERNEL\((\d+), \d+\)\s+(\w+)\((.*?)\) \{", re.MULTILINE | re.DOTALL)
_COMMON_FLAGS = ("-std=gnu++17", "-shared", "-fPIC", "-pipe", "-w", "-fno-strict-aliasing", "-fvisibility=hidden")
# Compiling a small program takes far longer than running it, so these flags are chosen for a quick build.
_KERNEL_FLAGS = ("-Og", "-fno-exceptions", "-fno-asynchronous-unwind-tables", "-nostdlib", "-s")
_SANITIZER_FLAGS = ("-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all")
_SANITIZER_LIBRARIES = ("-lubsan",)


def _text(*names: str) -> str:
    return "\n".join((resources.files(__package__) / f"{name}.hpp").read_text(encoding="utf-8") for name in names)


def _is_sanitized() -> bool:
    """Whether AddressSanitizer is loaded into this process. Kernels are then built for it."""
    return hasattr(ctypes.CDLL(None), "__asan_init")


@cache
def _identity(path: str) -> str:
    """What tells one g++ from another, without running it."""
    status = os.stat(path)
    return f"{os.path.realpath(path)} {status.st_size} {status.st_mtime_ns}"


def build_library(source: str, flags: Sequence[str], libraries: Sequence[str] = ()) -> bytes:
    """A shared library, through the cache."""
    if sys.platform != "linux" or not (compiler := shutil.which("g++")):
        raise TargetError("the emulator needs Linux, with g++ 12 or later on PATH")
    machine = native.host()
    extensions = [f"-m{name}" for name in ("avx2", "f16c", "fma") if name in machine.features]
    command = [compiler, *_COMMON_FLAGS, *extensions, *flags, "-x", "c++", "-", *libraries]

    def build() -> bytes:
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        with tempfile.TemporaryDirectory(prefix="anyshape-") as folder:
            path = Path(folder, "library.so")
            done = subprocess.run([*command, "-o", path], input=source, capture_output=True, text=True, env=environment)
            if done.returncode:
                raise TargetError(f"g++ (12 or later is needed) failed on the emulator's source:\n{done.stderr[:4000]}")
            return path.read_bytes()

    return cached(("g++", _identity(compiler), str(machine), *command, source), build)


def runtime_library(more: str = "", flags: Sequence[str] = ()) -> bytes:
    """The runtime, with any further source appended."""
    return build_library(_text("interface", "fiber", "wave_ops", "scheduler", "runtime") + more, ["-O2", *flags])


def _module(card: Card, sources: Sequence[str]) -> str:
    """One unit for all the sources, with a table of their kernels.

    The unnamed namespace makes the templates' shared arrays private, as AddressSanitizer needs to guard them.
    """
    libm = [f"OCML({scalar.libm})" for scalar in SCALARS.values() if scalar.libm]
    entries = []
    for threads, name, parameters in (found for source in sources for found in _ENTRY.findall(source)):
        count = parameters.count(",") + 1
        arguments = ", ".join(f"Argument{{words[{i}]}}" for i in range(count))
        entries.append(f'  {{"{name}", [](const u64* words) {{ {name}({arguments}); }}, {count}, {threads}}},')
    return "\n".join([
        _text("interface"), "namespace {", f"#define __{card.name}__", _text("builtins"), *libm, *sources,
        "const KernelEntry kernel_entries[] = {", *entries, "  {}};", "}",
        'extern "C" __attribute__((visibility("default"))) const ModuleEntry emulated_module = ',
        f"  {{&machine, {card.wave}, kernel_entries, __bss_start, _end}};",
    ])  # fmt: skip


def compile_sources(card: Card, sources: Sequence[str]) -> list[bytes]:
    """The sources all get the same binary, since g++ takes longer to start than to compile a small kernel."""
    if card.platform != "amd":
        raise InputError(f"the emulator stands in for AMD cards only, as in emu:gfx942, and not for {card.name}")
    if not sources:
        return []
    flags, libraries = (_SANITIZER_FLAGS, _SANITIZER_LIBRARIES) if _is_sanitized() else ((), ())
    binary = build_library(_module(card, sources), [*_KERNEL_FLAGS, *flags], [*libraries, "-lm", "-lc", "-lgcc"])
    return [binary] * len(sources)
