"""A seeded generator of valid ONNX graphs with symbolic dims."""

from __future__ import annotations

import random

import onnx

from anyshape.compiler.dtype import DType
from anyshape.errors import ModelError
from anyshape.verify.fuzz.moves import MOVES, Unsuitable
from anyshape.verify.fuzz.pool import Pool
from anyshape.verify.sketch import Term


def random_bounds(model: onnx.ModelProto, seed: int) -> dict[str, tuple[int, int]]:
    """Bounds for some of a model's symbols. They let more be proved, and so change the code."""
    chooser = random.Random(seed)
    names = sorted({dim.dim_param for x in model.graph.input for dim in x.type.tensor_type.shape.dim} - {""})
    return {
        name: chooser.choice([(0, 9), (1, 8), (1, 70), (2, 33), (8, 300)]) for name in names if chooser.random() < 0.3
    }


def random_model(seed: int) -> onnx.ModelProto:
    """The same model for the same seed, for as long as the moves stay as they are."""
    pool = Pool(seed)
    while not pool.values or pool.chance(0.3):
        dtype = pool.sketch.dtype if pool.chance(0.85) else pool.pick([DType.i32, DType.i64, DType.u8, DType.bool])
        pool.add(pool.sketch.input(*(pool.dim() for _ in range(pool.pick([1, 2, 2, 3, 3, 4, 4]))), dtype=dtype), True)
    leaves, steps = list(pool.values), pool.random.randint(2, 16)
    # A graph that leans on a few moves has more of their rare combinations.
    weights = [move.weight * pool.pick([0.02, 0.02, 1, 1, 4]) for move in MOVES]
    while steps:
        x = pool.recent()
        (move,) = pool.random.choices(MOVES, weights)
        if x.rank < move.rank or (move.floats and not x.dtype.is_float):
            continue
        try:
            made = move.make(pool, pool.sketch, x)
        except (Unsuitable, ModelError):  # such as a window that is larger than its axis
            continue
        made = [y for y in ([made] if isinstance(made, Term) else made) if y is not x]
        if kept := [y for y in made if pool.add(y, move.exact and pool.is_exact(x))]:
            leaves = [y for y in leaves if y is not x] + kept
            steps -= 1
    extra = [y for y in pool.values if pool.chance(0.06)]
    return pool.sketch.model([pool.sketch.Identity(y) for y in (*leaves[-5:], *extra)])
