"""Finding ROCm's libraries. A process must have one HIP runtime, since each rejects another's streams and memory."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path
from typing import Any

from anyshape.errors import TargetError

OLDEST = (6, 3)  # of ROCm: before it, hipRTC cannot do without its built-in header


def _loaded_runtimes() -> list[Path]:
    with open("/proc/self/maps", "rb") as maps:
        paths = (Path(os.fsdecode(line.split(maxsplit=5)[-1].strip())) for line in maps if b"libamdhip64" in line)
        return [path for path in dict.fromkeys(paths) if path.name.startswith("libamdhip64") and path.exists()]


def library_path(name: str) -> str:
    """Where "amdhip64" or "hiprtc" is: with a runtime that is loaded already, or else where hip-python looks."""
    try:
        from rocm.bindings.util.paths import get_library_path
    except ImportError:
        raise TargetError("for AMD, hip-python is missing (install anyshape's 'amd' extra)") from None
    usual, loaded = os.fsdecode(get_library_path(name)), _loaded_runtimes()
    if not loaded or Path(os.fsdecode(get_library_path("amdhip64"))).resolve() in loaded:
        return usual
    return str(loaded[0] if name == "amdhip64" else min(loaded[0].parent.glob(f"lib{name}.so*"), default=usual))


def load_runtime() -> tuple[Any, ctypes.CDLL]:
    """hip-python's bindings, and the library that they call, whose state the native launcher must share."""
    path = library_path("amdhip64")
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        raise TargetError(f"for AMD, {_why_not_loaded(Path(path), str(error))}") from None
    from rocm.bindings import hip
    from rocm.bindings.util import paths

    usual, paths.get_library_path = paths.get_library_path, lambda *_: os.fsencode(path)
    try:  # the bindings ask for their library once, at their first call, and have no other way to be told
        hip.has_symbol("hipInit")
    finally:
        paths.get_library_path = usual
    return hip, library


def _why_not_loaded(path: Path, error: str) -> str:
    own = path.with_name("libstdc++.so.6")
    if not ("libstdc++" in error and own.exists()):
        return f"ROCm's runtime does not load: install it, or set ROCM_PATH ({error})"
    if not os.path.exists("/dev/kfd") and not os.path.exists("/dev/dxg"):
        return "no device is present (there is no /dev/kfd)"
    return f"this ROCm needs a newer libstdc++ than is loaded: import anyshape first, or set LD_PRELOAD={own}"
