"""Differential testing on random ONNX graphs. `python -m anyshape.verify.fuzz --help` tells how to run it."""
