"""What the compiled targets share: the kernel IR, and the lowering of fused groups to it."""
