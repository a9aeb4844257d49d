"""Reading AMD code objects with LLVM's tools, which lie in ROCm or on PATH."""

import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass


@dataclass
class CodeObject:
    metadata: dict[str, int]
    argument_sizes: list[int]
    instructions: set[str] | None

    def faults(self, card):
        """What would make the kernel slow on the card, or keep it from starting."""
        limits = {"vgpr_spill_count": 0, "sgpr_spill_count": 0, "private_segment_fixed_size": 0}
        limits["group_segment_fixed_size"] = card.shared
        found = [f"{key} is {self.metadata[key]}" for key, most in limits.items() if self.metadata[key] > most]
        found += ["its waves have another width"] * (self.metadata["wavefront_size"] != card.wave)
        return found + ["an argument is not one word"] * (set(self.argument_sizes) != {8})


def _run(tool, *arguments):
    root = os.environ.get("ROCM_PATH", "/opt/rocm")
    path = shutil.which(tool, path=os.pathsep.join([f"{root}/bin", f"{root}/llvm/bin", os.environ["PATH"]]))
    assert path, f"{tool} is needed"
    return subprocess.run([path, *arguments], capture_output=True, text=True, check=True).stdout


def read(binaries, disassemble=True):
    """What the binaries say of each of their kernels, by its name."""
    if not binaries:
        return {}
    with tempfile.TemporaryDirectory() as folder:
        paths = {binary: f"{folder}/{number}.co" for number, binary in enumerate(binaries)}
        for binary, path in paths.items():
            with open(path, "wb") as file:
                file.write(binary)
        notes = re.split(r"^  - (?=\.)", _run("llvm-readelf", "--notes", *paths.values()), flags=re.MULTILINE)[1:]
        listing = _run("llvm-objdump", "--disassemble", *paths.values()) if disassemble else ""
    parts = re.split(r"^\w+ <(\w+)>:$", listing, flags=re.MULTILINE)
    listings = dict(zip(parts[1::2], parts[2::2]))
    names = [re.search(r"^    \.name:\s+(\w+)$", note, re.MULTILINE)[1] for note in notes]
    return {
        name: CodeObject(
            {key: int(value) for key, value in re.findall(r"^(?:    )?\.(\w+):\s+(\d+)$", note, re.MULTILINE)},
            [int(size) for size in re.findall(r"\.size:\s+(\d+)\s+\.value_kind:\s+(?!\s|hidden)", note)],
            set(re.findall(r"^\t(\w+)", listings[name], re.MULTILINE)) if disassemble else None,
        )
        for name, note in zip(names, notes)
    }
