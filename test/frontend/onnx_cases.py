"""Small models written in ONNX's text syntax, with generated inputs, and their comparison with onnxruntime."""

from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import anyshape


def parse(graph, opset=21, functions=""):
    """A model from `(inputs) => (outputs) {nodes}`. An input named `w...` becomes a seeded initialiser."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model = onnx.parser.parse_model(f"{header} g {graph} {functions}")
    for x in [x for x in model.graph.input if x.name.startswith("w")]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(generated(x, {}), x.name))
        model.graph.input.remove(x)
    return model


def generated(port, sizes):
    """Normal floats, or small integers and bools. The same name and dims give the same values."""
    stated = port.type.tensor_type
    dims = [sizes[dim.dim_param] if dim.dim_param else dim.dim_value for dim in stated.shape.dim]
    dtype, rng = onnx.helper.tensor_dtype_to_np_dtype(stated.elem_type), np.random.default_rng(list(port.name.encode()))
    if dtype.kind == "f":
        return np.asarray(rng.standard_normal(dims), dtype)
    if dtype.itemsize == 1 and dtype.kind != "b":
        return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, dims), dtype)
    return np.asarray(rng.integers(0, 2 if dtype.kind == "b" else 3, dims), dtype)


def feeds(model, given):
    """`given` holds the symbols' sizes, and the values of the inputs that are not to be generated."""
    return {
        x.name: np.asarray(given[x.name], onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type))
        if x.name in given
        else generated(x, given)
        for x in model.graph.input
    }


def peer(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def assert_same(outputs, wanted, tolerance=1e-4):
    assert [(y.dtype, y.shape) for y in outputs] == [(y.dtype, y.shape) for y in map(np.asarray, wanted)]
    for y, want in zip(outputs, wanted):
        if y.dtype.kind == "f":
            np.testing.assert_allclose(y, want, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(y, want)


def run(graph, target="ref", opset=21, **given):
    model = parse(graph, opset)
    return anyshape.compile(model, target).run(feeds(model, given))


@dataclass
class Case:
    """A graph, and the sizes and values at which one compile of it must agree with onnxruntime."""

    graph: str
    runs: list = field(default_factory=lambda: [{}])
    opset: int = 21

    def check(self, target):
        model = parse(self.graph, self.opset)
        compiled, session = anyshape.compile(model, target), peer(model)
        for given in self.runs:
            inputs = feeds(model, given)
            assert_same(compiled.run(inputs), session.run(None, inputs))
        return compiled


def sizes(names, *rows):
    """`sizes("n m", (1, 2), (3, 4))` is two runs."""
    return [dict(zip(names.split(), row if isinstance(row, tuple) else (row,), strict=True)) for row in rows]
