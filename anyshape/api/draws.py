"""The hidden inputs from which a program's random ops draw."""

from __future__ import annotations

import secrets
from numbers import Integral

import numpy as np

from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Program, parameter_name
from anyshape.compiler.kinds import RUN, SEED
from anyshape.errors import InputError


def drawn(name: str, run: int) -> Array:
    """The value of a hidden input. A seed that is left open is new for each run, so a forked child shares nothing."""
    return np.array(run if name == RUN else secrets.randbits(64), np.uint64)


def checked_seed(seed: object) -> int | None:
    if seed is not None and not (isinstance(seed, Integral) and 0 <= int(seed) < 1 << 64):
        raise InputError(f"seed must be None or an integer from 0 to 2**64 - 1, not {seed!r}")
    return None if seed is None else int(seed)


def seeded(program: Program, seed: int | None) -> Program:
    """The program with its seed as a constant. The seed then goes wherever the IR goes, as into a saved file."""
    names, main = list(map(parameter_name, program.main.parameters)), program.main
    if seed is None or SEED not in names:
        return program
    build = Builder()
    build.parameters = [x for x, name in zip(main.parameters, names) if name != SEED]
    operands = [build.constant(seed, DType.u64) if name == SEED else x for x, name in zip(main.parameters, names)]
    dims = tuple(dims for dims, name in zip(program.input_dims, names) if name != SEED)
    return Program(build.finish(build.inline(main, operands)), dims, program.output_names)
