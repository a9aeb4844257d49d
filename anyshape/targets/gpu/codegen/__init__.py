"""Turning kernel IR, hooks and templates into HIP source."""
