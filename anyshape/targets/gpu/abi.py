"""What generated kernels and the runtime that launches them agree on."""

ALIGNMENT = 16  # of every buffer that a kernel sees; a caller's buffer with less is staged

# A kernel's geometry is these words, and then `MAPS` descriptions of tensor maps, which come first among its arguments.
# A kernel with no maps may have the values of `Grid.arguments` there instead.
GRID_X, GRID_Y, THREADS, SHARED, CLUSTER, MAPS = range(6)
GEOMETRY_WORDS = 6
