"""Running either generator over a range of seeds."""

from __future__ import annotations

import logging
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from anyshape.verify.fuzz.graphs import random_model
from anyshape.verify.fuzz.judging import SHAPES, judge
from anyshape.verify.fuzz.nodes.judging import judge_sample
from anyshape.verify.fuzz.nodes.peers import Onnxruntime
from anyshape.verify.fuzz.nodes.samples import random_sample
from anyshape.verify.fuzz.verdicts import FAILED, Verdict


def be_quiet() -> None:
    """Many nodes are compiled for each value of an input, and each would say so."""
    logging.getLogger("anyshape").setLevel(logging.ERROR)


@dataclass(frozen=True)
class Campaign:
    """The command's options, but for the seeds. `nodes` picks the second generator, and may name its ops."""

    target: str
    precision: str | None = None
    against: str = "ref"
    shapes: int = SHAPES
    seconds: float = float("inf")
    save: Path | None = None
    verbose: bool = False
    nodes: Sequence[str] | None = None

    def run(self, seeds: range) -> list[Verdict]:
        """Judge seeds until the time is up, printing each failure as it is found."""
        start, verdicts = time.monotonic(), []
        with Onnxruntime() as peer:
            for seed in seeds:
                if time.monotonic() - start > self.seconds:
                    break
                if self.verbose:
                    print(f"seed {seed}", flush=True)
                verdicts.append(verdict := self._judge(seed, peer))
                if verdict.outcome == FAILED or (self.verbose and verdict.detail):
                    print(f"seed {seed} {verdict.outcome}\n{verdict.detail}\n", flush=True)
                if verdict.outcome == FAILED and self.save:
                    self._save(seed, self.save)
        return verdicts

    def _judge(self, seed: int, peer: Onnxruntime) -> Verdict:
        if self.nodes is None:
            return judge(seed, self.target, self.precision, self.against, self.shapes)
        sample = random_sample(seed, self.nodes)
        try:
            return judge_sample(sample, self.target, peer)
        except Exception:
            return Verdict(FAILED, f"{sample}\n{traceback.format_exc(limit=-3).strip()}")

    def _save(self, seed: int, folder: Path) -> None:
        if self.nodes is not None:
            return random_sample(seed, self.nodes).save(folder / str(seed))
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{seed}.onnx").write_bytes(random_model(seed).SerializeToString())
