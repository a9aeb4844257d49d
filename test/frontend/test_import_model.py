import numpy as np
import pytest
from models import onnx_model

import anyshape
from anyshape.frontend import NeedsValues, import_model


def test_values_settle_an_axis_that_is_an_input():
    graph = onnx_model("(float[n, 3] x, int64[1] axes) => (float[] y) { y = ReduceSum<keepdims = 0>(x, axes) }")
    x, axes = np.arange(6, dtype="f").reshape(2, 3), np.int64([1])
    with pytest.raises(NeedsValues):
        import_model(graph)
    program = import_model(graph, values={"axes": axes})
    np.testing.assert_array_equal(anyshape.compile(program, "ref").run([x, axes])[0], [3, 12])
    with pytest.raises(anyshape.Error, match="no input 'axis'"):
        import_model(graph, values={"axis": axes})
