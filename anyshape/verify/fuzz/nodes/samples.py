"""A seed's node as a model, with the inputs of its runs."""

from __future__ import annotations

import copy
import importlib
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from anyshape.compiler.dtype import Array, DType
from anyshape.errors import InputError
from anyshape.verify.fuzz.nodes.draw import DRAWERS, Draw, Input
from anyshape.verify.fuzz.nodes.schemas import versions

_RUNS = 3
_FAMILIES = ("elementwise", "layout", "layers", "quantized", "microsoft")


@dataclass(frozen=True)
class Sample:
    op: str
    model: onnx.ModelProto
    draws: Sequence[Draw]
    feeds: Sequence[dict[str, Array]]

    def in_fp32(self) -> tuple[onnx.ModelProto, list[dict[str, Array]]]:
        """The same with every float input in fp32, for the types that onnxruntime has no kernel for."""
        model = copy.deepcopy(self.model)
        feeds = [{name: _in_fp32(x) for name, x in feed.items()} for feed in self.feeds]
        for port in model.graph.input:
            port.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(feeds[0][port.name].dtype)
        for stored in model.graph.initializer:
            stored.CopyFrom(numpy_helper.from_array(_in_fp32(numpy_helper.to_array(stored)), stored.name))
        return model, feeds

    def save(self, folder: Path) -> None:
        """In the layout of ONNX's own tests, which `anyshape verify --input` reads."""
        for number, feed in enumerate(self.feeds):
            (inputs := folder / f"test_data_set_{number}").mkdir(parents=True, exist_ok=True)
            for at, (name, x) in enumerate(feed.items()):
                onnx.save_tensor(numpy_helper.from_array(x, name), inputs / f"input_{at}.pb")
        onnx.save(self.model, folder / "model.onnx")

    def __str__(self) -> str:
        draw = self.draws[0]
        inputs = ", ".join(f"{x.value.dtype.name}{list(x.value.shape)}" if x else "-" for x in draw.inputs)
        return f"{self.op} at opset {draw.opset}, {draw.attributes}, of ({inputs})"


def _in_fp32(x: Array) -> Array:
    return x.astype(np.float32) if DType.of(x.dtype).is_float else x


@cache
def drawn_ops() -> list[str]:
    """The ops that have a drawer, each as often as it should come up: those with more to draw come more often."""
    for family in _FAMILIES:
        importlib.import_module(f"{__package__}.{family}")
    latest = {op: known[-1][1] for op in sorted(DRAWERS) if (known := versions(op))}
    return [op for op, x in latest.items() for _ in range(1 + min((len(x.attributes) + len(x.inputs)) // 3, 4))]


def random_sample(seed: int, only: Sequence[str] = ()) -> Sample:
    """Consecutive seeds go through all the ops, or `only` those named."""
    if unknown := set(only) - set(ops := drawn_ops()):
        raise InputError(f"the fuzzer draws no op named {min(unknown)}")
    op = (only or ops)[seed % len(only or ops)]
    draws = [Draw(op, seed, run) for run in range(_RUNS)]
    for draw in draws:
        DRAWERS[op](draw)
        draw.finish()
    graph = _Graph(random.Random(seed))
    names = [graph.input(f"x{at}", runs) for at, runs in enumerate(zip(*(draw.inputs for draw in draws), strict=True))]
    return Sample(op, graph.model(draws[0], names), draws, graph.feeds)


def _trimmed(names: list[str]) -> list[str]:
    return _trimmed(names[:-1]) if names and not names[-1] else names


class _Graph:
    def __init__(self, chooser: random.Random) -> None:
        self._chooser, self._graph = chooser, onnx.GraphProto(name="main")
        self.feeds: list[dict[str, Array]] = [{} for _ in range(_RUNS)]

    def input(self, name: str, runs: Sequence[Input | None]) -> str:
        """An initialiser, an input of the graph, or the Shape of one."""
        if (first := runs[0]) is None:
            return ""
        values = [x.value for x in runs if x]
        are_sizes = first.settings and all(x.dtype == np.int64 and x.ndim == 1 and 0 < x.size <= 6 for x in values)
        if first.constant and all((x.shape, x.tobytes()) == (values[0].shape, values[0].tobytes()) for x in values):
            self._graph.initializer.append(numpy_helper.from_array(values[0], name))
        elif (
            are_sizes and self._chooser.random() < 0.5 and all(x.min() >= 0 and np.prod(x + 1.0) < 1e5 for x in values)
        ):
            self._declare(f"{name}_sized", [np.zeros(x, np.uint8) for x in values])
            self._graph.node.append(helper.make_node("Shape", [f"{name}_sized"], [name]))
        else:
            self._declare(name, values)
        return name

    def _declare(self, name: str, values: Sequence[Array]) -> None:
        """Dims that go alike through the runs mostly share a symbol."""
        dims: list[int | str | None] = []
        for sizes in zip(*(x.shape for x in values)):
            symbol = "n" + "_".join(map(str, sizes)) if self._chooser.random() < 0.8 else None
            dims.append(sizes[0] if len(set(sizes)) == 1 else symbol)
        self._graph.input.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(values[0].dtype), dims)
        )
        for feed, value in zip(self.feeds, values):
            feed[name] = value

    def model(self, draw: Draw, inputs: list[str]) -> onnx.ModelProto:
        outputs, domain = [f"y{at}" * wanted for at, wanted in enumerate(draw.outputs)], draw.schema.domain
        node = helper.make_node(draw.op, _trimmed(inputs), _trimmed(outputs), draw.op, domain=domain, **draw.attributes)
        self._graph.node.append(node)
        self._graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs if name)
        opsets = [helper.make_opsetid(*x) for x in ({"": 21} | {domain: draw.opset}).items()]
        return helper.make_model(self._graph, opset_imports=opsets, ir_version=10)
