"""Testing a pass by the IR before and after it."""

import numpy as np

from anyshape import Program
from anyshape.compiler.pipeline import run_passes
from anyshape.passes import everywhere
from anyshape.verify.comparison import Tolerance, compare
from anyshape.verify.inputs import Feeds
from anyshape.verify.references import interpreted
from anyshape.verify.sizes import SizeSpace

WEIGHTS = {"w": (8, 8), "u": (8, 8), "table": (600, 8)}  # what the texts may name


def parse(text):
    random = np.random.default_rng(0)
    return Program.parse(text, {name: random.standard_normal(dims, np.float32) for name, dims in WEIGHTS.items()})


def applied(passes, program):
    return run_passes(program, map(everywhere, passes if isinstance(passes, list) else [passes]), check=True)


def assert_same_meaning(before, after, tolerance=None):
    """Evaluate both at a few sizes, 0 and 1 among them."""
    space, feeds = SizeSpace(before), Feeds(before)
    tolerance = tolerance or Tolerance().within(after)
    wishes = [{}, *(dict.fromkeys(space.symbols, size) for size in (1, 6)), *({symbol: 0} for symbol in space.symbols)]
    for sizes in filter(lambda sizes: sizes is not None, map(space.near, wishes)):
        inputs = feeds.at(sizes)
        for got, expected in zip(interpreted(after)(inputs), interpreted(before)(inputs), strict=True):
            assert not compare("y", got, expected, tolerance, got.dtype).fault, sizes


def assert_rewrites(passes, *, before, after):
    """`passes` is one module pass or a list of them."""
    result = applied(passes, program := parse(before))
    assert str(result) == str(parse(after))
    assert_same_meaning(program, result)


def assert_keeps(passes, text):
    assert_rewrites(passes, before=text, after=text)
