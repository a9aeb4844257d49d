"""Variant packs, strides, overrides and ragged tensors, with buffers on the host and on the device."""

import numpy as np
import pytest
from graph import cases

import anyshape
from anyshape.api.model import executable_of
from anyshape.compiler.dtype import DType
from anyshape.graph import Graph
from anyshape.targets.codegen import native
from anyshape.targets.gpu.runtime.array import DeviceArray
from anyshape.targets.gpu.runtime.dlpack import kind_word
from anyshape.targets.gpu.runtime.memory import Pool

normal = np.random.default_rng(2).standard_normal


def product(target, **options):
    g = Graph(target=target, **options)
    a, b = g.tensor([1, 64, 32], name="a", uid=1), g.tensor([1, 32, 48], name="b", uid=2)
    g.relu(g.matmul(a, b), upper_clip=2.0).set_output(True).set_uid(3).set_name("y")
    g.build()
    return g


@pytest.fixture(scope="module")
def flexible(target):
    return product(target, is_override_shape_enabled=True)


class Foreign:
    """A host tensor that offers only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__, self.array = array.__dlpack__, array.__dlpack_device__, array

    def __array__(self, **options):
        return self.array


def native_copy(g, array):
    """A DLPack copy in the memory that the graph's kernels use."""
    if not (gpu := g._plans.repacker.gpu):
        return Foreign(array.copy())
    lease = Pool(gpu).lease(array.nbytes, 0)
    gpu.copy(lease.memory.address, array.ctypes.data, array.nbytes, 0)
    gpu.synchronize(0)
    kind = kind_word(DType.of(array.dtype), array.ndim)
    return DeviceArray(lease, lease.memory.address, kind, np.int64(array.shape).tobytes())


def pointer(x):
    return x.array.ctypes.data if isinstance(x, Foreign) else x._address


KINDS = {
    "numpy": (lambda g, x: x.copy(), lambda x: x),
    "dlpack": (native_copy, lambda x: x),
    "pointer": (native_copy, pointer),
}


def strided(flat, dims, strides):
    return np.lib.stride_tricks.as_strided(flat, dims, [stride * flat.itemsize for stride in strides])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("dims", "strides"),
    [
        ([(1, 37, 32), (1, 32, 48), (1, 37, 48)], [(37 * 32, 32, 1), (1536, 48, 1), (37 * 48, 48, 1)]),
        ([(1, 1, 5), (1, 5, 7), (1, 1, 7)], [(2048, 32, 1), (1536, 48, 1), (3072, 48, 1)]),
        ([(1, 9, 4), (1, 4, 6), (1, 9, 6)], [(0, 1, 11), (0, 0, 3), (1, 2, 20)]),
    ],
    ids=["packed", "corner", "transposed"],
)
def test_overrides_need_no_compile_and_leave_the_gaps_alone(flexible, kind, dims, strides, monkeypatch):
    (place, entry), flats = KINDS[kind], list(normal((3, 2000), np.float32))
    buffers = [place(flexible, flat) for flat in flats]
    native_copy(flexible, flats[0]).__dlpack__()  # the process's DLPack glue is made once, and is no part of a graph
    monkeypatch.setattr(native, "compile_unit", None)
    monkeypatch.setattr(type(flexible._plans.compiled.target), "build", None)
    pack = dict(zip([1, 2, 3], map(entry, buffers)))
    flexible.execute(pack, override_uids=[1, 2, 3], override_shapes=dims, override_strides=strides)
    x, w, y = map(strided, flats, dims, strides)
    y[...] = (x @ w).clip(0, 2)
    np.testing.assert_allclose(list(map(np.asarray, buffers)), flats, atol=1e-5)


def test_every_plan_launches_its_own_variant_and_serves_overrides(target):
    g = Graph(target=target, is_override_shape_enabled=True)
    x = g.tensor([8, 20000])
    y = g.softmax(x).set_output(True)
    g.build()
    names = [g.get_plan_name_at_index(index) for index in range(g.get_execution_plan_count())]
    assert len(set(names)) == len(names) and (len(names) > 2 or target == "ref")
    launched = set()
    for index, name in enumerate(names):
        g.build_plan_at_index(index)
        assert g.get_plan_name() == name
        for dims in [(2, 20000), (3, 8), (3, 5)]:
            given, got = normal(dims, np.float32), np.empty(dims, np.float32)
            g.execute_plan_at_index({x: given, y: got}, None, index, override_uids=[x, y], override_shapes=[dims] * 2)
            np.testing.assert_allclose(got, cases.softmax(given, 1), rtol=1e-4)
            timings = executable_of(g._plans.built[index]).profile([given])
            launched |= {(name, g.launches[t.site].kernels[t.kernel].name) for t in timings}
    assert launched >= {(name, name) for name in names[1:]}
    seconds = g.autotune({x: given, y: got}, override_uids=[x, y], override_shapes=[dims] * 2)
    assert list(seconds) == list(range(len(names))) and g.get_plan_name() == names[min(seconds, key=seconds.get)]
    assert g.get_autotune_workspace_size() == max(map(g.get_workspace_size_plan_at_index, seconds))


@pytest.mark.parametrize("kind", ["numpy", "pointer"])
def test_declared_strides_may_leave_gaps_and_repeat(target, kind):
    g = Graph(target=target)
    a, b = g.tensor([3, 4], [2, 9]), g.tensor([3, 4], [0, 1])
    total, difference = (y.set_output(True).set_stride([10, 2]) for y in (g.add(a, b), g.sub(a, b)))
    g.build()
    (place, entry), (x, w, y) = KINDS[kind], normal((3, 40), np.float32)
    buffers = [place(g, flat) for flat in (x, w, y)]
    second = buffers[2][1:] if kind == "numpy" else entry(buffers[2]) + 4  # the two outputs interleave
    g.execute(dict(zip([a, b, total], map(entry, buffers))) | {difference: second})
    strided(y, (3, 4), (10, 2))[...] = strided(x, (3, 4), (2, 9)) + w[:4]
    strided(y[1:], (3, 4), (10, 2))[...] = strided(x, (3, 4), (2, 9)) - w[:4]
    np.testing.assert_array_equal(np.asarray(buffers[2]), y)


@pytest.mark.parametrize("kind", ["numpy", "dlpack"])
def test_attention_honours_ragged_offsets(target, kind):
    g, place = Graph(target=target), KINDS[kind][0]
    rows, columns = (g.tensor([4, 1, 1, 1], data_type="int32") for _ in "qk")
    q = g.tensor([3, 2, 5, 4], [40, 4, 8, 1], ragged_offset=rows, name="q")
    k, v = (g.tensor([3, 1, 6, 4], ragged_offset=columns).set_ragged_offset_multiplier(4) for _ in "kv")
    o, _ = g.sdpa(q, k, v, attn_scale=0.6, use_causal_mask_bottom_right=True)
    o.set_output(True).set_stride([40, 4, 8, 1]).set_ragged_offset(rows)
    g.build()
    starts, key_starts = np.int32([1, 3, 3, 8]), np.int32([0, 4, 5, 11])
    (queries, expected), (keys, values) = normal((2, 9, 2, 4), np.float32), normal((2, 11, 1, 4), np.float32)
    arrays = {q: queries, k: keys, v: values, o: expected, rows: starts * 8, columns: key_starts}
    g.execute(pack := {tensor: place(g, x) for tensor, x in arrays.items()})
    for own, seen in zip(map(slice, starts, starts[1:]), map(slice, key_starts, key_starts[1:])):
        operands = [x.swapaxes(0, 1)[None] for x in (queries[own], keys[seen], values[seen])]
        mask = cases.visible(cases.ATTENTIONS["from_end"][2], len(queries[own]), len(keys[seen]))
        expected[own] = cases.attend(*operands, seen=mask)[0].swapaxes(0, 1)
    np.testing.assert_allclose(np.asarray(pack[o]), expected, atol=1e-5)
    for offsets, message in [
        ([0, 8, 0, 8], "that rise"),
        ([0, 48, 48, 48], "at most 5"),
        ([0, 40, 80, 80], "too small"),
    ]:
        with pytest.raises(anyshape.Error, match=message):
            g.execute(pack | {rows: np.int32(offsets)})


def test_a_saved_plan_serves_overrides_of_a_ragged_batch():
    g = Graph(target="cpu", is_override_shape_enabled=True)
    offsets = g.tensor([5], data_type="int64", uid=1)
    x = g.tensor([4, 2, 9, 4], [72, 4, 8, 1], ragged_offset=offsets, uid=2)
    g.sdpa(x, x, x, attn_scale=0.6)[0].set_output(True).set_uid(3)
    g.build()
    tokens, y = normal((5, 2, 4), np.float32), np.empty((2, 2, 3, 4), np.float32)
    pack = {1: np.int64([0, 24, 40]), 2: tokens, 3: y}
    copy = Graph.from_compiled_plan_binary(g.to_compiled_plan_binary())
    copy.execute(pack, override_uids=[1, 2, 3], override_shapes=[[3], y.shape, y.shape])
    first, second = (cases.attend(*[part.swapaxes(0, 1)[None]] * 3)[0] for part in (tokens[:3], tokens[3:]))
    np.testing.assert_allclose(y, [first, np.pad(second, [(0, 0), (0, 1), (0, 0)])], atol=1e-5)


def f32(*dims):
    return np.ones(dims, np.float32)


def overriding(uids, shapes, strides=None):
    return {"override_uids": uids, "override_shapes": shapes, "override_strides": strides}


BAD_CALLS = {
    "'a' is too small: it has 2016 elements, and needs 2048": ({1: f32(63, 32)}, {}),
    "'y' is too small": ({}, overriding([3], [(1, 64, 48)], [(1, 49, 1)])),
    "'b' must be float32, but is float64": ({2: np.ones((32, 48))}, {}),
    "'b' must be float32, but is int32": ({2: Foreign(np.ones((32, 48), np.int32))}, {}),
    "'b' must be float32, but is >f4": ({2: np.ones((32, 48), ">f4")}, {}),
    "'b' must be contiguous": ({2: f32(1, 48, 32).swapaxes(1, 2)}, {}),
    "read-only": ({3: np.broadcast_to(f32(3072), 3072)}, {}),
    "not the address": ({1: 0}, {}),
    "not list": ({1: [1.0] * 2048}, {}),
    "has the uid 9": ({9: f32(1)}, {}),
    "is virtual": ({4: f32(1)}, {}),
    "not within its dims": ({}, overriding([1], [(1, 65, 32)])),
    "must be at least 1": ({}, overriding([1], [(1, 0, 32)])),
    "have 2, 1 and 0 items": ({}, overriding([1, 3], [(1, 4, 32)])),
    "'a' twice": ({}, overriding([1, 1], [(1, 4, 32)] * 2)),
    "may not overlap": ({}, overriding([3], [(1, 64, 48)], [(1, 1, 1)])),
    r"must have shape \[1, 4, 48\]": ({}, overriding([1], [(1, 4, 32)])),
    "matmul_0": ({}, overriding([1], [(1, 64, 16)])),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_writes_nothing(flexible, message):
    (entries, overrides), y = BAD_CALLS[message], np.full((1, 64, 48), -7, np.float32)
    with pytest.raises(anyshape.Error, match=message):
        flexible.execute({1: f32(64, 32), 2: f32(32, 48), 3: y} | entries, **overrides)
    assert (y == -7).all()


def test_what_a_fixed_graph_checks():
    g, pack = product("cpu"), {1: f32(2049)[1:], 2: f32(32, 48), 3: f32(64, 48)}
    with pytest.raises(anyshape.Error, match="is_override_shape_enabled=True"):
        g.execute(pack, **overriding([1], [(1, 4, 32)]))
    with pytest.raises(anyshape.Error, match="lacks tensor 'b'"):
        g.execute({1: pack[1], 3: pack[3]})
    g.execute(pack)
    assert (pack[3] == 2).all()
    g.get_tensors_by_name()["a"].set_alignment(16)
    g.build()
    with pytest.raises(anyshape.Error, match="not aligned to 16 bytes"):
        g.execute(pack)
