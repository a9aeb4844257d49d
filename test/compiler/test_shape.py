"""Symbolic strides and index arithmetic against NumPy's views."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Shape, flatten, reindex, unflatten
from anyshape.compiler.symbolic import Symbol
from anyshape.ops import Broadcast, Reshape, Slice, Transpose, Window

a, b = Symbol("a"), Symbol("b")
factors = st.lists(st.sampled_from([a, b, a + 1, 1, 2, 3, 4]), max_size=4)
sizes = st.fixed_dictionaries({a: st.integers(0, 3), b: st.integers(0, 3)})


@st.composite
def grouped(draw, parts):
    """Dims that are products of runs of `parts`, in any order."""
    dims = []
    for part in draw(st.just(parts) | st.permutations(parts)):
        dims.append(dims.pop() * part if dims and draw(st.booleans()) else part)
    return tuple(dims)


@st.composite
def view_of(draw, dims):
    """A view that is valid at every size."""
    kind = draw(st.sampled_from(["reshape", "reshape", "transpose", "broadcast", "slice", "window"]))
    if kind == "reshape" or not dims:
        split = [part for dim in dims for part in ([dim // 2, 2] if sym.divides(2, dim) else [dim])]
        return Reshape(draw(grouped([*split, 1][:6] if len(split) < 6 else list(dims))))
    if kind == "transpose":
        return Transpose(tuple(draw(st.permutations(range(len(dims))))))
    if kind == "broadcast":
        return Broadcast(tuple(draw(st.sampled_from([2, b])) if dim == 1 else dim for dim in dims))
    axis = draw(st.integers(0, len(dims) - 1))
    n = dims[axis]
    if kind == "window":
        return Window(axis, n // 2, 2, 2)
    return Slice.along(dims, axis, *draw(st.sampled_from([(n // 2, n - n // 2, 1), (n - 1, n, -1), (0, n // 2, 2)])))


def at(values, xs):
    return tuple(sym.evaluate(x, values) for x in xs)


def indices(dims):
    return tuple(Symbol(f"i{axis}", extent=dim) for axis, dim in enumerate(dims))


def some_positions(shape):
    return [tuple(map(int, np.unravel_index(p, shape))) for p in range(0, math.prod(shape), 1 + math.prod(shape) // 16)]


@settings(max_examples=max(200, settings.default.max_examples))
@given(factors.flatmap(grouped), sizes, st.data())
def test_strides_and_source_indices_of_view_chains_pick_what_numpy_picks(dims, values, data):
    shape, array = Shape.dense(DType.i64, dims), np.arange(math.prod(at(values, dims))).reshape(at(values, dims))
    for _ in range(3):
        op, source, before = data.draw(view_of(shape.dims)), shape, array
        shape, array = op.shape(source), op.mapped(sym.Expr, lambda x: sym.evaluate(x, values)).evaluate(before)
        assert array.shape == at(values, shape.dims)
        index = indices(shape.dims)
        source_index, address = op.source_index(index, source.dims), shape.address(index)
        copied = isinstance(op, Reshape) and source.reshaped(op.dims) is None
        for position in some_positions(array.shape):
            here = values | dict(zip(index, position))
            assert before[at(here, source_index)] == array[position]
            assert copied or sym.evaluate(address, here) == array[position]
        if copied:
            array = np.arange(array.size).reshape(array.shape)


@given(factors.flatmap(lambda parts: st.tuples(grouped(parts), grouped(parts))), sizes)
def test_reindexing_keeps_the_row_major_position(pair, values):
    dims, new_dims = pair
    index = indices(dims)
    flat = flatten(index, dims)
    moved, round_trip = reindex(index, dims, new_dims), unflatten(flat, dims)
    for position in some_positions(at(values, dims)):
        here = values | dict(zip(index, position))
        expected = np.ravel_multi_index(position, at(values, dims)) if dims else 0
        assert sym.evaluate(flat, here) == expected
        assert at(here, round_trip) == position
        assert at(here, moved) == np.unravel_index(expected, at(values, new_dims))


def test_splitting_heads_and_merging_them_again_needs_no_copy():
    x = Shape.dense(DType.f32, (a, b, 768))
    heads = x.reshaped((a, b, 12, 64)).permuted((0, 2, 1, 3))
    assert str(heads) == "f32[a, 12, b, 64]{768*b, 64, 768, 1}"
    assert heads.reshaped((a * 12, b, 64)) is None
    assert heads.permuted((0, 2, 1, 3)).reshaped((a * b, 768)).is_dense
