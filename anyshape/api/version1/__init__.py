"""Reading files of format version 1, whose portable part is the IR from after the last pass.

Such a file is always compiled again. Its weights stay as they were packed and rounded, under views that give them
their meaning, and its fused groups are put back in line.
"""
