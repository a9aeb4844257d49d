"""Inputs for a program: generated so as to be valid, filled with one value, or read from files."""

from __future__ import annotations

import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from anyshape.api.model import ordered
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Port, Program
from anyshape.compiler.kinds import HIDDEN, RUN
from anyshape.compiler.symbolic import Symbol
from anyshape.errors import InputError
from anyshape.targets import signature
from anyshape.verify.ranges import Interval, input_ranges


@dataclass(frozen=True)
class Feeds:
    """Makes a program's inputs at any sizes. Those in `arrays` or `fills` are taken from there."""

    program: Program
    arrays: Mapping[str, Array] = field(default_factory=dict)
    fills: Mapping[str, int] = field(default_factory=dict)
    seed: int = 0
    mask: str | None = None  # an input that is a padding mask, whatever its name

    def __post_init__(self) -> None:
        names = [port.name for port in self.program.inputs]
        ordered("input", names, dict.fromkeys([*names, *self.arrays, *self.fills]))  # refuses unknown names

    @property
    def sizes(self) -> dict[Symbol, int]:
        """The sizes that the given arrays settle."""
        ports = [port for port in self.program.inputs if port.name in self.arrays]
        return signature.bind(ports, [np.shape(self.arrays[port.name]) for port in ports])

    def at(self, sizes: Mapping[Symbol, int], attempt: int = 0) -> list[Array]:
        """The inputs, in order. They depend only on the seed, the sizes and the number of the attempt."""
        ranges, inputs = input_ranges(self.program.main, sizes), []
        for position, (port, x) in enumerate(zip(self.program.inputs, self.program.main.parameters)):
            shape = tuple(sym.evaluate(dim, sizes) for dim in port.dims)
            rng = np.random.default_rng([self.seed, attempt, position, *shape])
            if port.name in self.arrays:
                inputs.append(signature.host_array(port, self.arrays[port.name]))
                continue
            try:
                if port.name in self.fills:
                    values = np.full(shape, self.fills[port.name])
                elif port.name in HIDDEN:
                    values = np.array(attempt if port.name == RUN else self.seed % 2**64, np.uint64)
                elif ("mask" in port.name.lower() or port.name == self.mask) and shape:
                    values = _padding_mask(rng, shape)
                else:
                    values = _random(rng, x.dtype, shape, ranges.get(x), timid=attempt > 0)
                inputs.append(np.asarray(values).astype(port.dtype, copy=False))
            except (MemoryError, ValueError):
                raise InputError(f"input '{port.name}' does not fit in memory at the shape {list(shape)}") from None
        return inputs


def _padding_mask(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Ones and then zeros along the last axis. The first row is full, and none is empty."""
    lengths = rng.integers(1, max(shape[-1], 1), (*shape[:-1], 1), endpoint=True)
    lengths.reshape(-1)[:1] = shape[-1]
    return np.arange(shape[-1]) < lengths


def _random(
    rng: np.random.Generator, dtype: DType, shape: tuple[int, ...], safe: Interval | None, timid: bool
) -> Array:
    """`timid` keeps integers small, for a model that has refused a bolder attempt."""
    if dtype == DType.bool:
        return rng.random(shape) < 0.5
    if dtype.is_float and safe is None:
        return rng.standard_normal(shape, np.float64 if dtype == DType.f64 else np.float32)
    lo, hi = safe or (-9 * (dtype.is_signed and not timid), 9)
    hi = min(hi, lo + 1 if timid else lo + 8 if hi > 1 << 40 else hi)
    if dtype.is_float:
        return rng.uniform(lo, max(lo, hi), shape)
    lo = int(np.clip(lo, dtype.lowest, min(dtype.highest, 1 << 62)))
    return rng.integers(lo, int(max(lo, min(hi, dtype.highest))), shape, endpoint=True)


def read_inputs(ports: Iterable[Port], sources: Iterable[str]) -> dict[str, Array]:
    """Arrays by input name. A source is `NAME=FILE.npy`, an .npz file or an ONNX test-data folder."""
    names, arrays = [port.name for port in ports], dict[str, Array]()
    for source in sources:
        name, equals, path = ("", "", source) if Path(source).exists() else source.rpartition("=")
        try:
            if Path(path).is_dir():
                arrays |= _read_test_data(Path(path), names)
            elif not isinstance(loaded := np.load(path, allow_pickle=False), np.ndarray):
                with loaded:
                    arrays |= loaded
            elif equals or len(names) == 1:
                arrays[name if equals else names[0]] = loaded
            else:
                raise InputError(f"say which input '{path}' is, as NAME={path}. The inputs are: {', '.join(names)}")
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"cannot read inputs from '{path}': {getattr(error, 'strerror', '') or error}") from None
    return {name: with_bf16(x) for name, x in arrays.items()}


def with_bf16(x: Array) -> Array:
    """NumPy's files know bf16 only as two raw bytes."""
    return x.view(DType.bf16.numpy) if x.dtype == "V2" else x


def _read_test_data(folder: Path, names: list[str]) -> dict[str, Array]:
    import onnx

    arrays = {}
    for position, name in enumerate(names):
        if (path := folder / f"input_{position}.pb").exists():
            try:
                tensor = onnx.load_tensor(path)
                arrays[tensor.name if tensor.name in names else name] = onnx.numpy_helper.to_array(tensor)
            except Exception as error:  # protobuf and onnx each have error types of their own
                raise InputError(f"'{path}' is not an ONNX tensor: {error}") from None
    if not arrays:
        raise InputError(f"the folder '{folder}' holds no input_0.pb")
    return arrays
