"""The CPU target: kernels with explicit vectors for the host's instruction set, compiled by LLVM."""
