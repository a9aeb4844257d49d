"""Building plugin.c. The wheel's build hook runs this file by itself, so it imports nothing else of the package."""

from __future__ import annotations

import hashlib
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

_SOURCE = Path(__file__).absolute().with_name("plugin.c")
_FLAGS = ("-shared", "-fPIC", "-O2", "-s", "-ffreestanding", "-nostdlib", "-fno-stack-protector", "-fvisibility=hidden")


def path_for(machine: str) -> Path:
    """Where the library for an architecture lies. It is named for its source, so a stale one is never loaded."""
    return _SOURCE.with_name(f"plugin-{machine}-{hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:8]}.so")


def build(machine: str, compiler: Sequence[str]) -> Path:
    """Compile the library, with a command that takes gcc's flags. Several processes may do so at once."""
    with tempfile.TemporaryDirectory(dir=_SOURCE.parent, prefix="plugin-") as folder:
        made = Path(folder, "plugin.so")
        subprocess.run([*compiler, *_FLAGS, str(_SOURCE), "-o", str(made)], check=True)
        return made.replace(path_for(machine))
