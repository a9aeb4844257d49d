"""Reading AMD code objects with LLVM's tools, which lie in ROCm or on PATH."""

import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass

import networkx as nx

MATRIX = ("v_mfma", "v_wmma")


@dataclass
class CodeObject:
    metadata: dict[str, int]
    argument_sizes: list[int]
    listing: str  # empty unless it was disassembled

    @property
    def instructions(self):
        return set(re.findall(r"^\t(\w+)", self.listing, re.MULTILINE))

    def main_loop(self):
        """The instructions of the usual iteration of the loop that has the matrix instructions.

        That is the way round it that does the most products, loads and LDS accesses, and the least else.
        """
        lines = re.findall(r"^\t(.*?)\s*// ([0-9A-F]+): \w+(?:.*\+0x(\w+)>)?", self.listing, re.MULTILINE)
        offsets = {int(address, 16) - int(lines[0][1], 16): at for at, (_, address, _) in enumerate(lines)}
        texts, flow = [text for text, _, _ in lines], nx.DiGraph()
        for at, (text, _, target) in enumerate(lines):
            if text.startswith(("s_branch", "s_cbranch")):
                flow.add_edge(at, offsets[int(target, 16)])
            if not text.startswith(("s_branch", "s_endpgm")) and at + 1 < len(lines):
                flow.add_edge(at, at + 1)
        loops = (x for x in nx.strongly_connected_components(flow) if len(x) > 1)
        loop = flow.subgraph(max(loops, key=lambda x: sum(texts[at].startswith(MATRIX) for at in x))).copy()
        start = min(at for at in loop if texts[at].startswith("s_barrier"))
        loop.add_edges_from((at, "again") for at in list(loop.predecessors(start)))
        loop.remove_edges_from(list(loop.in_edges(start)))
        for at, after in loop.edges:
            loop[at][after]["weight"] = -1000 if texts[at].startswith((*MATRIX, "global_load", "ds_")) else 1
        return [texts[at] for at in nx.bellman_ford_path(loop, start, "again")[:-1]]

    def faults(self, card):
        """What would make the kernel slow on the card, or keep it from starting."""
        limits = {"vgpr_spill_count": 0, "sgpr_spill_count": 0, "private_segment_fixed_size": 0}
        limits["group_segment_fixed_size"] = card.shared
        found = [f"{key} is {self.metadata[key]}" for key, most in limits.items() if self.metadata[key] > most]
        found += ["its waves have another width"] * (self.metadata["wavefront_size"] != card.wave)
        return found + ["an argument is not one word"] * (set(self.argument_sizes) != {8})


def _run(tool, *arguments, given=None):
    root = os.environ.get("ROCM_PATH", "/opt/rocm")
    path = shutil.which(tool, path=os.pathsep.join([f"{root}/bin", f"{root}/llvm/bin", os.environ["PATH"]]))
    assert path, f"{tool} is needed"
    return subprocess.run([path, *arguments], input=given, capture_output=True, text=True, check=True).stdout


def estimated_cycles(card, loop):
    """llvm-mca's, for one wave alone whose memory is never late."""
    text = "\n".join(x for x in loop if not x.startswith(("s_branch", "s_cbranch", "s_wait", "s_barrier")))
    report = _run("llvm-mca", "-mtriple=amdgcn-amd-amdhsa", f"-mcpu={card}", "-iterations=20", given=text)
    return int(re.search(r"Total Cycles:\s+(\d+)", report)[1]) // 20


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
            listings.get(name, ""),
        )
        for name, note in zip(names, notes)
    }
