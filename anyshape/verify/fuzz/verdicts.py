"""What the fuzzer says of one graph."""

from __future__ import annotations

from dataclasses import dataclass

PASSED, FAILED = "passed", "FAILED"


@dataclass(frozen=True)
class Verdict:
    """`outcome` is PASSED, FAILED, or the reason that the graph proves less or nothing."""

    outcome: str
    detail: str = ""
    shapes: int = 0
