"""The second generator: single ONNX nodes, drawn from the ops' schemas, and judged by onnxruntime.

It uses nothing of the front end, so that it finds the importer's faults, which the first generator's reference shares.
"""
