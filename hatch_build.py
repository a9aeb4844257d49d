"""The build hook that puts the onnxruntime provider's library into the wheel.

zig, which pip installs for the build, compiles it for both architectures on any host. So the user needs no compiler,
and one wheel serves every machine.
"""

import runpy
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ProviderLibrary(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build = runpy.run_path(str(Path(self.root, "anyshape/provider/library.py")))["build"]
        for machine in ("x86_64", "aarch64"):
            library = build(machine, [sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-linux-gnu"])
            build_data["artifacts"].append(f"/anyshape/provider/{library.name}")
