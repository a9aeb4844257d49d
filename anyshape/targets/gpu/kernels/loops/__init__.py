"""Pointwise and reduce groups."""
