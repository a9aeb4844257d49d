"""Drawers of the ops that make, move, cut and pick elements."""

from __future__ import annotations

import math

import numpy as np
from onnx import numpy_helper

from anyshape.compiler.dtype import DType
from anyshape.verify.fuzz.nodes.draw import Draw, draws

_FAR = 2**31 - 1


@draws("Reshape")
def reshape(d: Draw) -> None:
    d.data(*(dims := d.dims(2)))
    cut = d.integer(1, len(dims) - 1)
    target = [*dims[:cut], *[1] * d.chance(0.3), math.prod(dims[cut:])]
    if not d.flag("allowzero") and d.chance():
        target[0] = 0
    if d.chance():
        target[d.integer(0, len(target) - 1)] = -1
    d.value(target)


@draws("Flatten Shape")
def flatten(d: Draw) -> None:
    d.data(*(dims := d.dims(lo=d.pick([0, 1, 1]))))
    d.set(axis=d.pick([d.axis(len(dims)), len(dims)]), start=d.integer(-5, 5), end=d.pick([None, d.integer(-5, 5)]))


@draws("Squeeze Unsqueeze")
def squeeze(d: Draw) -> None:
    dims = d.dims()
    axes = d.axes(len(dims))
    ones = {axis % len(dims) for axis in axes}
    d.data(*(1 if at in ones else dim for at, dim in enumerate(dims) if d.op == "Squeeze" or at not in ones))
    d.setting("axes", None if d.op == "Squeeze" and d.chance(0.25) else axes, fixed=True)


@draws("Transpose")
def transpose(d: Draw) -> None:
    d.data(*(dims := d.dims()))
    d.set(perm=d.shuffled(range(len(dims))) if d.chance(0.8) else None)


@draws("Expand")
def expand(d: Draw) -> None:
    dims = d.dims()
    d.data(*d.broadcasting(dims))
    d.value(d.broadcasting(dims))


@draws("Tile")
def tile(d: Draw) -> None:
    d.data(*(dims := d.dims()))
    d.value([d.size(0, 3) for _ in dims])


@draws("Concat")
def concat(d: Draw) -> None:
    dims = d.dims()
    d.set(axis=(axis := d.axis(len(dims))))
    for _ in range(d.integer(1, 4)):
        dims[axis] = d.size(0)
        d.data(*dims)


@draws("Split")
def split(d: Draw) -> None:
    dims, count, stated = d.dims(), d.integer(1, 3), d.chance()
    axis = d.axis(len(dims))
    parts = [d.size(0) if d.opset >= 13 else d.integer(1, 4) for _ in range(count)] if stated else [d.size(3)] * count
    dims[axis] = sum(parts) - (not stated and d.opset >= 18 and count > 1 and d.chance())
    d.data(*dims)
    d.setting("split", parts if stated else None)
    d.set(axis=axis, num_outputs=None if stated else count)
    d.outputs = [True] * count


@draws("Slice DynamicSlice")
def strided_slice(d: Draw) -> None:
    d.data(*(dims := d.dims(lo=d.pick([0, 1, 1, 1]))))
    axes, varies = d.axes(len(dims)), "starts" not in d.schema.attributes
    for name in ("starts", "ends"):
        bounds = [d.size(-7, 7) if varies else d.integer(-7, 7) for _ in axes]
        d.setting(name, [d.pick([x, x, x, _FAR, -_FAR]) for x in bounds])
    d.setting("axes", axes if d.chance(0.8) else None, fixed=True)
    d.value([d.pick([1, 1, 2, 3, -1, -2]) for _ in axes])


@draws("Pad")
def pad(d: Draw) -> None:
    mode = d.choose("mode", "constant", "reflect", "edge", *["wrap"] * (d.opset >= 19))
    d.data(*(dims := d.dims(lo=4)))
    axes = d.axes(len(dims)) if d.opset >= 18 and d.chance() else None
    draw = d.size if d.opset >= 11 else d.integer
    d.setting("pads", [draw(-1, 1 if mode == "reflect" else 3) for _ in range(2 * len(axes or dims))])
    d.data(finite=True)
    d.value(axes, axes is not None, fixed=True)


@draws("CenterCropPad")
def centre(d: Draw) -> None:
    d.data(*(dims := d.dims()))
    d.set(axes=(axes := d.axes(len(dims)) if d.chance() else None))
    d.value([d.size() for _ in axes or dims])


@draws("Crop ImageScaler")
def withdrawn(d: Draw) -> None:
    channels = d.integer(1, 3)
    d.data(d.size(), channels, d.size(5, 8), d.size(5, 8))
    d.set(border=[d.integer(0, 2) for _ in range(4)], bias=[d.pick([0.5, -2.0]) for _ in range(channels)])
    d.set(scale=0.5 if d.op == "ImageScaler" else d.pick([None, [d.integer(1, 3), d.integer(1, 3)]]))


@draws("DepthToSpace SpaceToDepth")
def blocks(d: Draw) -> None:
    d.set(blocksize=(block := d.integer(1, 3)))
    d.choose("mode", "DCR", "CRD")
    depth, side = (block * block, 1) if d.op == "DepthToSpace" else (1, block)
    d.data(d.size(1, 2), depth * d.size(1, 3), side * d.size(1, 3), side * d.size(1, 3))


@draws("Trilu")
@draws("Trilu", "com.microsoft")
def trilu(d: Draw) -> None:
    d.data(*d.dims(2, lo=d.pick([0, 1, 1])))
    d.value(d.size(-7, 7))


@draws("Gather")
def gather(d: Draw) -> None:
    d.data(*(dims := d.dims()))
    d.set(axis=(axis := d.axis(len(dims))))
    d.data(*d.dims(0, 2, lo=d.pick([0, 1, 1])), within=(-dims[axis] * (d.opset >= 11), dims[axis] - 1))


def _reduction(d: Draw) -> str:
    return d.choose("reduction", "none", "add", "mul", *["max", "min"] * (d.opset >= 18))


@draws("GatherElements ScatterElements Scatter")
def elements(d: Draw) -> None:
    """Writes meet only under a reduction, since otherwise their order is undefined."""
    d.data(*(dims := d.dims()))
    d.set(axis=(axis := d.axis(len(dims))))
    some = [min(dim, d.size()) for dim in dims]
    if _reduction(d) == "none" and d.op != "GatherElements":
        d.value((np.indices(some)[axis] + d.integer(0, 5)) % dims[axis] - dims[axis] * (d.opset >= 11 and d.chance()))
    else:
        d.data(*some, within=(-dims[axis], dims[axis] - 1))
    d.data(*some)


@draws("GatherND ScatterND")
@draws("GatherND", "com.microsoft")
def tuples(d: Draw) -> None:
    d.data(*(dims := d.dims(2)))
    batch = d.choose("batch_dims", 0, 1)
    end = d.integer(batch + 1, len(dims))
    indexed, repeats = dims[batch:end], _reduction(d) != "none" or d.op == "GatherND"
    count = d.size() if repeats else min(d.size(), math.prod(indexed))
    places = np.stack(np.unravel_index((np.arange(count) + d.integer(0, 9)) % math.prod(indexed), indexed), -1)
    d.value(np.broadcast_to(places - np.array(indexed) * d.chance(0.3), (*dims[:batch], *places.shape)))
    d.data(count, *dims[end:])


@draws("TensorScatter")
def tensor_scatter(d: Draw) -> None:
    d.data(*(dims := d.dims(3, lo=3)))
    d.set(axis=(axis := d.integer(1, len(dims) - 2) - len(dims) * d.chance()))
    room, dims[axis] = dims[axis], d.size(1, 3)
    d.data(*dims)
    d.data(dims[0], within=(0, room - dims[axis] if d.choose("mode", "linear", "circular") == "linear" else 9))


@draws("Compress")
def compress(d: Draw) -> None:
    d.data(*(dims := d.dims()))
    d.set(axis=(axis := d.axis(len(dims)) if d.chance(0.7) else None))
    d.data(min(d.size(), math.prod(dims) if axis is None else dims[axis]))


@draws("OneHot")
def one_hot(d: Draw) -> None:
    d.type_of(d.schema.inputs[0], DType.i64, DType.f32, DType.i32)
    lowest, dims = -7 * (d.opset >= 11), d.dims(1, 3)
    d.value(np.arange(math.prod(dims)).reshape(dims) * 5 % (8 - lowest) + lowest)
    d.type_of(d.schema.inputs[1], DType.i64, DType.f32, DType.i32)
    d.value(d.size())
    d.data(2, finite=True)
    d.set(axis=d.axis(len(dims) + 1))


@draws("ReverseSequence")
def reverse_sequence(d: Draw) -> None:
    d.data(*(dims := d.dims(2)))
    batch = d.integer(0, 1)
    d.set(batch_axis=batch, time_axis=1 - batch)
    d.data(dims[batch], within=(0, dims[1 - batch]))


@draws("Range")
def arange(d: Draw) -> None:
    unit = 0.5 if d.dtype.is_float else 1
    d.value(d.size(-4, 4) * unit)
    d.value(d.size(-9, 9) * unit)
    d.value(d.pick([1, 2, 3, -1, -2]) * unit)
    d.set(stash_type=None)


@draws("Constant")
def constant(d: Draw) -> None:
    forms = {"value_int": 3, "value_ints": [1, -2], "value_float": 0.5, "value_floats": [1.5, 2.0]}
    forms["value"] = numpy_helper.from_array(np.arange(4).astype(d.type_of(d.schema.outputs[0]).numpy))
    chosen = d.pick([name for name in forms if name in d.schema.attributes])
    d.set(**{name: value if name == chosen else None for name, value in forms.items()})


@draws("ConstantOfShape")
def constant_of_shape(d: Draw) -> None:
    d.value(d.dims(0, lo=0))
    d.set(value=d.pick([None, numpy_helper.from_array(np.ones(1, d.type_of(d.schema.outputs[0]).numpy))]))


@draws("EyeLike")
def eye_like(d: Draw) -> None:
    d.data(*d.dims(2, 2))
    d.set(k=d.integer(-3, 3), dtype=d.pick([None, d.code()]))


@draws("BlackmanWindow HammingWindow HannWindow")
def window(d: Draw) -> None:
    d.value(d.size(2, 12))
    d.set(output_datatype=d.pick([None, d.code(DType.f32, DType.f64)]))
