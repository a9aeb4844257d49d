"""`torch.compile(model, backend="anyshape")`, for inference. Each graph that Dynamo captures is exported to ONNX."""

from __future__ import annotations

import logging
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from anyshape.api.compilation import compile
from anyshape.api.model import Model
from anyshape.api.torch_weights import fingerprint
from anyshape.compiler.dtype import DType
from anyshape.errors import ModelError

MAX_VARIANTS = 64

log = logging.getLogger("anyshape")


def backend(
    graph: Any, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` are keywords of `anyshape.compile`. The target is by default where the tensors are."""
    if mode:
        log.info("mode=%r is a setting of Inductor's, and changes nothing in anyshape", mode)
    return _CapturedGraph(graph, examples, dict(options or {})).run


class _CapturedGraph:
    """Dynamo passes a graph its weights and sizes as arguments, beside the true inputs.

    A size is read off the input that has it. Weights and other numbers become constants, so there is a model for each
    set of them: Dynamo uses one graph for every instance of a class, and weights may be changed in place. A
    weight whose changes cannot be seen stays an input.
    """

    def __init__(self, graph: Any, examples: Sequence[Any], options: dict[str, Any]) -> None:
        self._graph, self._options = graph, options
        self._models: OrderedDict[tuple[object, ...], Model] = OrderedDict()
        nodes = graph.graph.find_nodes(op="placeholder")
        traced = [node.meta["example_value"] for node in nodes]
        # A Python float, such as a norm's epsilon, arrives in a tensor, from which the graph takes it with item().
        self._floats = {at for at, node in enumerate(nodes) if {user.target for user in node.users} == {"item"}}
        self._inputs = [at for at, x in enumerate(examples) if _is_input(x) and at not in self._floats]
        self._dynamic = [
            {axis: size for axis, size in enumerate(traced[at].shape) if _is_symbolic(size)} for at in self._inputs
        ]
        places = {str(size): (i, axis) for i, axes in enumerate(self._dynamic) for axis, size in axes.items()}
        self._sizes = {at: places[str(x)] for at, x in enumerate(traced) if _is_symbolic(x) and str(x) in places}
        self._constants = [at for at in range(len(traced)) if at not in self._inputs and at not in self._sizes]
        (returned,) = graph.graph.output_node().args
        self._results = [node.meta.get("example_value") if hasattr(node, "meta") else node for node in returned]

    def run(self, *given: Any) -> list[Any]:
        arguments: list[Any] = [np.array(x.item())[()] if at in self._floats else x for at, x in enumerate(given)]
        constants = (arguments[at] for at in self._constants)
        key = tuple(fingerprint(x) if torch.is_tensor(x) else repr(x) for x in constants)
        live = [at for at, known in zip(self._constants, key) if known is None]
        if key not in self._models:
            self._models[key] = self._compile(arguments, live)
            if len(self._models) > MAX_VARIANTS:
                self._models.popitem(last=False)
        self._models.move_to_end(key)
        outputs = self._models[key].run([_from_torch(arguments[at]) for at in (*self._inputs, *live)])
        return [
            _to_torch(y).to(like.device, like.dtype) if torch.is_tensor(like) else _to_torch(y).item()
            for y, like in zip(outputs, self._results, strict=True)
        ]

    def _compile(self, arguments: Sequence[Any], live: Sequence[int]) -> Model:
        if torch.is_grad_enabled() and any(torch.is_tensor(x) and x.requires_grad for x in arguments):
            log.warning("anyshape is for inference, so the results carry no gradient; use torch.no_grad()")
        if self._models:
            log.info("compiling a graph again, for other weights or numbers")
        if live:
            log.warning(
                "%d weights share their memory with NumPy, a file or another process, so they stay inputs, which is "
                "slower; `weight.data = weight.data.clone()` lets one become a constant",
                len(live),
            )
        places = [*self._inputs, *live]

        def forward(*inputs: Any) -> list[Any]:
            given = dict(zip(places, inputs)) | {at: inputs[i].shape[axis] for at, (i, axis) in self._sizes.items()}
            results = self._graph(*(given.get(at, x) for at, x in enumerate(copies)))
            return [y if torch.is_tensor(y) else torch.full((), y) for y in results]

        # The exporter lends what it is given to NumPy, after which no write to it could be seen.
        copies = [x.detach().clone() if torch.is_tensor(x) else x for x in arguments]
        module, inputs = torch.nn.Module().eval(), tuple(copies[at] for at in places)
        module.forward = forward
        for at in self._constants:
            if torch.is_tensor(copies[at]) and at not in live:
                module.register_buffer(f"weight{at}", copies[at])
        dynamic = (tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in [*self._dynamic, *[{}] * len(live)]),)
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            program = torch.export.export(module, inputs, dynamic_shapes=dynamic).run_decompositions({})
            if program.graph_signature.user_inputs_to_mutate or program.graph_signature.buffers_to_mutate:
                raise ModelError("the graph writes to its inputs or buffers, which anyshape never does")
            torch.onnx.export(program, (), path := Path(folder, "graph.onnx"), dynamo=True, verbose=False)
            device = next((x.device for x in (*inputs, *self._results) if torch.is_tensor(x)), torch.device("cpu"))
            where: dict[str, Any] = {"target": "gpu" if device.type == "cuda" else "cpu", "device": device.index or 0}
            return compile(path, **where | self._options)


def _is_input(x: Any) -> bool:
    is_weight = isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type")
    return torch.is_tensor(x) and not is_weight


def _is_symbolic(x: Any) -> bool:
    return isinstance(x, torch.SymInt) and not x.node.expr.is_number


def _from_torch(x: Any) -> Any:
    """NumPy takes no bf16 through DLPack, so on the host it crosses as its bits."""
    if x.is_cpu and x.dtype == torch.bfloat16:
        return x.detach().view(torch.int16).numpy().view(DType.bf16.numpy)
    return x.detach()


def _to_torch(y: Any) -> Any:
    if isinstance(y, np.ndarray) and y.dtype.name == "bfloat16":
        return torch.from_numpy(y.view(np.int16)).view(torch.bfloat16)
    return torch.from_dlpack(y)
