"""A kernel's machine code as text, through the disassembler that suits its target."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from anyshape.errors import TargetError
from anyshape.targets.base import Kernel


def assembly(target: str, kernel: Kernel) -> str:
    if target.startswith("gpu:sm_"):
        tools, flags, homes = ["nvdisasm"], ["-c"], [os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin"]
    else:
        rocm = os.environ.get("ROCM_PATH", "/opt/rocm")
        tools = ["llvm-objdump", *["objdump"] * (not target.startswith("gpu"))]
        flags, homes = ["-d", "--no-show-raw-insn"], [f"{rocm}/bin", f"{rocm}/llvm/bin"]
        if target.startswith("gpu"):  # an AMD code object holds several kernels
            flags.append(f"--disassemble-symbols={kernel.name}")
    search = os.pathsep.join([*homes, os.environ.get("PATH", os.defpath)])
    if not (tool := next(filter(None, (shutil.which(name, path=search) for name in tools)), None)):
        raise TargetError(f"the assembly of {target} needs {' or '.join(tools)} on PATH")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel").write_bytes(kernel.binary)
        done = subprocess.run([tool, *flags, "kernel"], cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise TargetError(f"{tool} cannot read the code of {kernel.name}: {done.stderr.strip()}")
    return done.stdout
