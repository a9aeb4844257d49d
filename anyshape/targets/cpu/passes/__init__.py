"""The CPU's own passes."""
