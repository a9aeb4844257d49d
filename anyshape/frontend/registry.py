"""The table of the ONNX ops that the front end knows."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from anyshape.errors import ModelError
from anyshape.frontend.values import Maybe, Stack, TensorList, Value, tensor_of
from anyshape.ops.tracing import Tensor

if TYPE_CHECKING:
    from anyshape.frontend.node import Node

Results: TypeAlias = "Value | Sequence[Value | None]"
Function = TypeVar("Function", bound="Callable[..., Results]")

MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class Operator:
    """An ONNX op, as a function of a `Node` and the node's inputs.

    An input may be left out if its parameter has a default or is annotated `Tensor | None`. Only a parameter that is
    annotated `Value` may be given a sequence or an optional.
    """

    domain: str
    name: str
    function: Callable[..., Results]
    parameters: tuple[inspect.Parameter, ...]
    limits: str  # what it refuses or does in its own way, for the listing

    def __call__(self, node: Node) -> Sequence[Value | None]:
        inputs, parameters = list(node.inputs), self.parameters
        while inputs and inputs[-1] is None:
            inputs.pop()
        variadic = bool(parameters) and parameters[-1].kind == inspect.Parameter.VAR_POSITIONAL
        if len(inputs) > len(parameters) and not variadic:
            raise ModelError(f"it takes at most {len(parameters)} inputs, but has {len(inputs)}")
        inputs += [None] * (len(parameters) - variadic - len(inputs))
        for position, x in enumerate(inputs):
            parameter = parameters[min(position, len(parameters) - 1)]
            if x is None and parameter.default is not None and "None" not in str(parameter.annotation):
                raise ModelError(f"its input {position} ({parameter.name}) is missing")
            if not (x is None or isinstance(x, Tensor) or "Value" in str(parameter.annotation)):
                inputs[position] = tensor_of(x, f"its input {position} ({parameter.name})")
        results = self.function(node, *inputs)
        return [results] if isinstance(results, Tensor | TensorList | Stack | Maybe) else results


OPERATORS: dict[tuple[str, str], Operator] = {}


def operator(*names: str, domain: str = "", limits: str = "") -> Callable[[Function], Function]:
    """Register a function as the meaning of the named ops, at every opset."""

    def register(function: Function) -> Function:
        parameters = tuple(inspect.signature(function).parameters.values())[1:]
        for name in names:
            assert (domain, name) not in OPERATORS, f"{name} is registered twice"
            OPERATORS[domain, name] = Operator(domain, name, function, parameters, limits)
        return function

    return register
