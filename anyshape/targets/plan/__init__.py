"""The host plan: guards, sizes, offsets, variant choice and launches, compiled to one native function."""
