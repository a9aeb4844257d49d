"""The limits past which a model is refused. docs/operators.md states them."""

MAX_RANK = 32
MAX_NESTING = 32  # subgraphs and function calls within one another
MAX_NODES = 1_000_000  # counted after functions are inlined
MAX_SPARSE_BYTES = 1 << 31  # of a sparse initialiser made dense
