"""The GPU's own passes."""
