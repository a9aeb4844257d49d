"""Which outputs and inputs are a state's pairs."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Program
from anyshape.compiler.kinds import HIDDEN
from anyshape.errors import InputError

Request: TypeAlias = str | tuple[tuple[str, str], ...]  # "auto", or pairs of an output's name and an input's


def _past_of(output: str, inputs: Sequence[str]) -> str | None:
    """`present.0.key` goes with `past.0.key` or `past_key_values.0.key`, and `present_key_0` with `past_key_0`."""
    rest = output.removeprefix("present")
    _, dot, tail = rest.partition(".")
    alike = [name for name in inputs if dot and re.fullmatch(rf"past[^.]*\.{re.escape(tail)}", name)]
    return f"past{rest}" if f"past{rest}" in inputs else alike[0] if len(alike) == 1 else None


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:12]) + ", ..." * (len(names) > 12)


def paired(program: Program, request: Request) -> dict[str, str]:
    """The name of the input for each output that is state."""
    inputs, outputs = {x.name: x for x in program.inputs if x.name not in HIDDEN}, {x.name: x for x in program.outputs}
    ports = f"The model's inputs are {_listed([*inputs])}, and its outputs {_listed([*outputs])}"
    if isinstance(request, str):
        found = {name: _past_of(name, [*inputs]) for name in outputs if name.startswith("present")}
        if not (pairs := {output: name for output, name in found.items() if name}):
            raise InputError(f"state='auto' found no output present.* with an input past*.*: name the pairs. {ports}")
    else:
        pairs = dict(request)
    uses = Counter(pairs.values())
    for output, name in pairs.items():
        if output not in outputs or name not in inputs:
            missing = f"output '{output}'" if output not in outputs else f"input '{name}'"
            raise InputError(f"state maps outputs to inputs, but the model has no {missing}. {ports}")
        if uses[name] > 1:
            raise InputError(f"state gives input '{name}' more than one output")
        y, x = outputs[output], inputs[name]
        fixed = [(a, b) for a, b in zip(x.dims, y.dims) if isinstance(a, int)]
        if (x.dtype, len(x.dims)) != (y.dtype, len(y.dims)) or any(sym.provably_different(a, b) for a, b in fixed):
            raise InputError(f"state cannot pair output {y} with input {x}, which could not take it in the next step")
    return pairs
