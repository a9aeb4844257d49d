"""Compiling, loading and running models, and the adapters to other interfaces."""
