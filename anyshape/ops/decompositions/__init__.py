"""Ops that are spelled in primitives, as functions of traced tensors. Both front ends build on them."""
