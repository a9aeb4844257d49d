"""Saving a model that is compiled for each kind of input. docs/file-format.md specifies what this adds to a file.

Each variant is one of the file's programs. The ONNX model is kept for further kinds, less the weights that the
programs hold already.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from anyshape.api import options, saving
from anyshape.api.container import Reader
from anyshape.api.model import Model, build_of
from anyshape.api.origin import Origin, Piece
from anyshape.api.specialise import Family, SpecialisingModel, Variant
from anyshape.api.stored import SourcedBuild, Steps, StoredProgram, viewed
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.kinds import Declared, Kind, Packing
from anyshape.compiler.symbolic import Dim, Symbol

if TYPE_CHECKING:
    from anyshape.api.recipe import Recipe

KEY = "kinds"  # of the extra blob that describes the rest

_SPARE_BYTES, _SPARE_SHARE = 1 << 20, 0.1  # what a file may grow by, for kinds that are unlikely to come
_LEFT_OUT = "its file lacks the ONNX model: before saving it, run it once with such inputs"


def write(family: Family, variants: Sequence[Variant], file: BinaryIO) -> None:
    variants = sorted(variants, key=lambda variant: not family.declares(variant.kind))
    builds, recipe, origin = [build_of(variant.model) for variant in variants], family.recipe(), family.origin
    layout: dict[str, list[Any]] = {}
    blobs: dict[str, bytes] = {}
    if not (loss := origin.fault):
        contents = origin.contents()
        layout, rests = _without_weights(contents, [x.source for x in builds if isinstance(x, SourcedBuild)])
        total, size = sum(map(len, contents.values())), sum(len(piece) for pieces in rests.values() for piece in pieces)
        if family.expects_more or len(variants) > 1 or size <= max(_SPARE_BYTES, _SPARE_SHARE * total):
            blobs = {f"onnx:{location}": b"".join(pieces) for location, pieces in rests.items()}
        else:
            layout, loss = {}, _LEFT_OUT
        origin.release()
    elif family.expects_more:
        saving.log.warning("the saved model will serve only the kinds of input that it has met, since %s", loss)
    entry = {
        "target": recipe.target.name,
        "options": options.encode(recipe.options),
        "seed": recipe.seed,
        "inputs": list(map(_port_json, family.inputs)),
        "outputs": list(map(_port_json, family.outputs)),
        "expects_more": family.expects_more,
        "variants": [_variant_json(variant) for variant in variants],
        "onnx": layout,
        "loss": loss,
    }
    saving.write_all(builds, file, {KEY: json.dumps(entry).encode(), **blobs})


def _without_weights(
    contents: Mapping[str, memoryview], programs: Sequence[StoredProgram]
) -> tuple[dict[str, list[Any]], dict[str, list[memoryview]]]:
    """Each of the model's files as pieces, which are lengths of its other bytes and the programs' tensors."""
    from anyshape.frontend.contents import reopened, weight_spans

    pending: dict[int, list[tuple[str, int]]] = defaultdict(list)  # where weights start, by their lengths
    for location, start, length in weight_spans(reopened(contents)):
        pending[length].append((location, start))
    found: dict[tuple[str, int], tuple[int, list[int]]] = {}
    for place, array, steps in _tensors(programs):
        if not any(pending.values()):
            break
        tensor = viewed(array, steps)
        for location, start in list(pending.get(tensor.nbytes, ())):
            if _holds(contents[location][start : start + tensor.nbytes], tensor, array.dtype):
                found[location, start] = tensor.nbytes, place
                pending[tensor.nbytes].remove((location, start))
    layout, rests = defaultdict[str, list[Any]](list), defaultdict[str, list[memoryview]](list)
    for location, data in contents.items():
        end = 0
        for start, (length, place) in sorted((key[1], value) for key, value in found.items() if key[0] == location):
            if start >= end:  # tensors may overlap in a data file
                layout[location] += [start - end, place]
                rests[location].append(data[end:start])
                end = start + length
        layout[location].append(len(data) - end)
        rests[location].append(data[end:])
    return layout, rests


def _tensors(programs: Sequence[StoredProgram]) -> Iterator[tuple[list[int], Array, Steps]]:
    for number, program in enumerate(programs):
        for at, (array, steps) in enumerate(program.tensors):
            yield [number, at], array, steps


def _holds(data: memoryview, tensor: Array, stored: np.dtype[Any]) -> bool:
    """Whether bytes are those of a tensor, as far as the type in which that is stored can tell."""

    def bits(x: Array) -> Array:
        return x.astype(stored, copy=False).view(f"u{stored.itemsize}")

    if len(data) != tensor.nbytes:
        return False
    ours = np.frombuffer(data, np.uint8).view(tensor.dtype).reshape(tensor.shape)
    with np.errstate(over="ignore"):
        return np.array_equal(bits(ours.flat[:64]), bits(tensor.flat[:64])) and np.array_equal(bits(ours), bits(tensor))


def read_family(
    reader: Reader, threads: int | None, device: int
) -> tuple[Family, list[tuple[Kind, tuple[Packing, ...]]]]:
    """The family, and the kind and the outputs of each of the file's programs."""
    blobs, programs = saving.extras(reader), saving.programs(reader)
    with reader.decoding():
        entry = json.loads(bytes(blobs[KEY]))
        target, given, seed = str(entry["target"]), dict(entry["options"]), entry["seed"]
    options.check_known(given, reader.what)

    @cache
    def recipe() -> Recipe:
        from anyshape.api.recipe import Recipe  # not before it is needed, since it brings in the passes

        return Recipe.with_options(saving.target_here(target, device), chosen, threads, device).seeded(seed)

    def pieces(rest: memoryview, layout: Sequence[Any]) -> Iterator[Piece]:
        for part in layout:
            if isinstance(part, int):
                yield rest[:part]
                rest = rest[part:]
            else:
                yield programs[part[0]].stored.tensors[part[1]]

    with reader.decoding():
        chosen = options.decode(given)
        files = {name: list(pieces(blobs[f"onnx:{name}"], layout)) for name, layout in entry["onnx"].items()}
        inputs, outputs = (tuple(map(_port, entry[side])) for side in ("inputs", "outputs"))
        family = Family(inputs, outputs, Origin(files, str(entry["loss"])), bool(entry["expects_more"]), recipe, target)
        kinds = [
            (_kind(x), tuple(map(_packing, x["outputs"]))) for x, _ in zip(entry["variants"], programs, strict=True)
        ]
    return family, kinds


def read(reader: Reader, threads: int | None, device: int) -> Model:
    family, kinds = read_family(reader, threads, device)
    models = [Model(*saved.read(device), threads=threads, device=device) for saved in saving.programs(reader)]
    return SpecialisingModel(family, [Variant(*kind, model) for kind, model in zip(kinds, models)])


# Kinds as JSON


def _port_json(port: Declared) -> dict[str, Any]:
    def dim_json(dim: Dim) -> object:
        return [dim.name, dim.lo, None if dim.hi == np.inf else dim.hi] if isinstance(dim, Symbol) else dim

    flags = {name: value for name, value in vars(port).items() if name not in ("dtype", "dims")}
    return {**flags, "type": DType.of(port.dtype).name, "dims": list(map(dim_json, port.dims))}


def _port(entry: Mapping[str, Any]) -> Declared:
    dims = tuple(
        d if isinstance(d, int) else Symbol(d[0], d[1], np.inf if d[2] is None else d[2]) for d in entry["dims"]
    )
    flags = {name: bool(entry[name]) for name in ("ranked", "stored", "optional", "sequence")}
    return Declared(entry["name"], DType[entry["type"]].numpy, dims, ranks=_tuple(entry["ranks"]), **flags)


def _variant_json(variant: Variant) -> dict[str, Any]:
    kind = variant.kind
    values = {name: [DType.of(x.dtype).name, x.shape, x.tobytes().hex()] for name, x in kind.values.items()}
    outputs = [vars(packing) for packing in variant.outputs]
    return {"inputs": list(map(_port_json, kind.inputs)), "values": values, "choices": kind.choices, "outputs": outputs}


def _kind(entry: Mapping[str, Any]) -> Kind:
    values = {
        name: np.frombuffer(bytes.fromhex(digits), np.uint8).view(DType[dtype].numpy).reshape(dims)
        for name, (dtype, dims, digits) in entry["values"].items()
    }
    return Kind(tuple(map(_port, entry["inputs"])), values, dict(entry["choices"]))


def _packing(entry: Mapping[str, Any]) -> Packing:
    return Packing(entry["optional"], entry["length"], _tuple(entry["ragged"]))


def _tuple(numbers: Sequence[int] | None) -> tuple[int, ...] | None:
    return None if numbers is None else tuple(numbers)
