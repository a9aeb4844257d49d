"""The operator page says what the code does."""

from pathlib import Path

from anyshape.frontend import limits
from anyshape.frontend.listing import with_tables

PAGE = (Path(__file__).parents[2] / "docs" / "operators.md").read_text()


def test_the_operator_tables_are_current():
    assert with_tables(PAGE) == PAGE, "run: python -m anyshape.frontend.listing docs/operators.md"


def test_the_limits_are_stated():
    assert f"rank {limits.MAX_RANK};" in PAGE
    assert f"nested {limits.MAX_NESTING} deep; {limits.MAX_NODES:,} nodes" in PAGE
    assert f"{limits.MAX_SPARSE_BYTES >> 30} GiB for a sparse" in PAGE
