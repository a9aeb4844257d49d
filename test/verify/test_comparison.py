import numpy as np
import pytest
from models import normal, tagger

import anyshape
from anyshape.compiler.dtype import DType
from anyshape.verify.comparison import Tolerance, compare

X = normal(40, 50)


def fault(got, expected, dtype=None, **limits):
    return compare("y", np.asarray(got), np.asarray(expected), Tolerance(**limits), dtype).fault


def changed(x, where, value):
    x = x.copy()
    x[where] = value
    return x


@pytest.mark.parametrize(
    ("got", "expected", "complaint"),
    [
        (X.T, X, "its shape is [50, 40], not [40, 50]"),
        (X.astype(np.float64), X, "its type is float64, not float32"),
        (changed(X, np.s_[3, 48:], 9), X, "2 of 2000 elements are beyond"),
        (changed(X, np.s_[3:5, 48:], 9), X, "within [3:5, 48:50] of [40, 50]"),
        (changed(X, (7, 1), np.nan), X, "at [7, 1] got nan"),
        (X, changed(X, (7, 1), np.nan), "NaN or infinity"),
        (changed(X, 0, np.inf), changed(X, 0, -np.inf), "got inf, expected -inf"),
        (X * np.float32(1.0005), X, "its RMS error is 0.0005"),
        (X * np.float32(2e-5), X * np.float32(1e-5), "beyond"),
        (changed(changed(X, 0, -3e38), (1, 1), 5), changed(X, 0, -3e38), "at [1, 1] got 5"),
        (np.int64([2**60 + 1]), np.int64([2**60]), f"got {2**60 + 1}, expected {2**60}"),
        (np.uint8([2]).view(bool), np.array([True]), "1 of 1 elements differ"),
        (np.float32(1), np.float32(2), "at [] got 1, expected 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mismatch_says_where_and_by_how_much(got, expected, complaint):
    assert complaint in fault(got, expected)


def test_rounding_and_equal_special_values_pass():
    special = changed(changed(X, 0, np.nan), 1, -np.inf)
    assert not fault(special * np.float32(1 + 1e-6), special)
    assert not fault(X[:0], X[:0])
    assert not fault(np.float16([np.inf, 1]), np.float32([1e6, 1.0001]), np.dtype(np.float16))


def test_limits_follow_the_coarsest_type_unless_they_are_given():
    program = anyshape.parse_onnx(tagger())
    assert [Tolerance().within(program, p).arithmetic for p in (None, "tf32", "bf16")] == [
        DType.f32,
        DType.f16,
        DType.bf16,
    ]
    rounded = X.astype(np.float16).astype(np.float32)
    assert fault(rounded, X) and not fault(rounded, X, arithmetic=DType.f16)
    assert not fault(rounded, X, rms=1e-3) and fault(rounded, X, rms=1e-3, atol=0, rtol=1e-5)
    assert fault(np.int8([3]), np.int8([4])) and not fault(np.int8([3]), np.int8([4]), atol=1)
