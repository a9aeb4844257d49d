"""The half of a graph that describes it: its properties, its tensors, and a method for each kind of node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Any, Self

from anyshape.errors import InputError
from anyshape.graph import checking
from anyshape.graph.enums import DataType, data_type_of
from anyshape.graph.nodes import (
    attention,
    columns,
    contraction,
    ctc,
    dropouts,
    local_response,
    normalization,
    recurrent,
    reductions,
    resampling,
)
from anyshape.graph.nodes.operation import Node, Operation, checked
from anyshape.graph.nodes.pointwise import METHODS, PointwiseAttributes, call_of
from anyshape.graph.tensor import Tensor

_COMMON = (
    Parameter("compute_data_type", Parameter.KEYWORD_ONLY, default=DataType.NOT_SET),
    Parameter("name", Parameter.KEYWORD_ONLY, default=""),
)


def _method(operation: Operation) -> Callable[..., Any]:
    parameters = [x.replace(annotation=Parameter.empty) for x in operation.parameters]
    signature = Signature([Parameter("self", Parameter.POSITIONAL_ONLY), *parameters, *_COMMON])

    def method(self: Description, /, *arguments: Any, **named: Any) -> Any:
        try:
            bound = signature.bind(self, *arguments, **named)
        except TypeError as error:
            raise InputError(f"{operation.name}: {error}") from None
        bound.apply_defaults()
        results = self._add_node(operation, bound.arguments)
        return results[0] if len(results) == 1 else results

    method.__name__, method.__qualname__ = operation.name, f"Graph.{operation.name}"
    method.__doc__, method.__dict__["__signature__"] = operation.lower.__doc__, signature
    return method


def _or_float(data_type: Any) -> DataType:
    return chosen if (chosen := data_type_of(data_type)).value else DataType.FLOAT


class Description:
    def __init__(self) -> None:
        self._name, self._overridable = "", False
        self._io = self._intermediate = self._compute = DataType.FLOAT
        self._tensors: list[Tensor] = []
        self._nodes: list[Node] = []

    def _changed(self) -> None:
        """Forget all that was inferred or built."""
        raise NotImplementedError

    def _set(self, attribute: str, value: object) -> Self:
        if getattr(self, attribute) != value:
            setattr(self, attribute, value)
            self._changed()
        return self

    def get_name(self) -> str:
        return self._name

    def set_name(self, name: str) -> Self:
        return self._set("_name", checking.text(name, "a graph's name"))

    def get_io_data_type(self) -> DataType:
        return self._io

    def set_io_data_type(self, data_type: Any) -> Self:
        return self._set("_io", _or_float(data_type))

    def get_intermediate_data_type(self) -> DataType:
        return self._intermediate

    def set_intermediate_data_type(self, data_type: Any) -> Self:
        return self._set("_intermediate", _or_float(data_type))

    def get_compute_data_type(self) -> DataType:
        return self._compute

    def set_compute_data_type(self, data_type: Any) -> Self:
        return self._set("_compute", _or_float(data_type))

    def is_override_shape_enabled(self) -> bool:
        return self._overridable

    def set_override_shape_enabled(self, enabled: bool) -> Self:
        return self._set("_overridable", checking.flag(enabled, "is_override_shape_enabled"))

    # Tensors

    def tensor(
        self,
        dim: Sequence[int] = (),
        stride: Sequence[int] | None = None,
        data_type: Any = DataType.NOT_SET,
        is_virtual: bool = False,
        is_pass_by_value: bool = False,
        ragged_offset: Tensor | None = None,
        *,
        name: str = "",
        uid: int | None = None,
    ) -> Tensor:
        """A new tensor. Strides count elements, and are packed and row-major unless given."""
        tensor = Tensor(self, len(self._tensors))
        tensor.set_name(name).set_dim(dim).set_stride(() if stride is None else stride).set_data_type(data_type)
        tensor.set_is_virtual(is_virtual).set_is_pass_by_value(is_pass_by_value).set_ragged_offset(ragged_offset)
        self._tensors.append(tensor if uid is None else tensor.set_uid(uid))
        return tensor

    def _own(self, tensor: object, what: str) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise InputError(f"{what} must be a tensor of the graph, not {type(tensor).__name__}")
        if tensor._graph is not self:
            raise InputError(f"{what}, {tensor}, belongs to another graph")
        return tensor

    def get_tensors_by_uid(self) -> dict[int, Tensor]:
        """The tensors that have a uid. `build_operation_graph` gives one to each that lacks it."""
        found: dict[int, Tensor] = {}
        for tensor in self._tensors:
            if (uid := tensor.get_uid()) is not None and found.setdefault(uid, tensor) is not tensor:
                raise InputError(f"{found[uid]} and {tensor} both have the uid {uid}, but uids must be unique")
        return found

    def get_tensors_by_name(self) -> dict[str, Tensor]:
        """The tensors that have a name."""
        found: dict[str, Tensor] = {}
        for tensor in self._tensors:
            if (name := tensor.get_name()) and found.setdefault(name, tensor) is not tensor:
                raise InputError(f"two tensors have the name '{name}'")
        return found

    def check_tensor_uids_set(self) -> None:
        """Raise unless uids are unique, and every tensor that a variant pack may name has one."""
        self.get_tensors_by_uid()
        packed = [x for x in self._tensors if not (x.get_is_virtual() or x.get_has_compile_time_constant())]
        if missing := [str(x) for x in packed if not x.has_uid()]:
            raise InputError(f"no uid is set on {', '.join(missing)}")

    # Nodes

    def _add_node(self, operation: Operation, given: dict[str, Any]) -> list[Tensor | None]:
        arguments = {
            x.name: checked(x.annotation, given[x.name], f"{operation.name}'s {x.name}", self._own)
            for x in operation.parameters
        }
        name, compute = checking.text(given["name"], "a node's name"), data_type_of(given["compute_data_type"])
        results = [
            self.tensor(data_type=operation.types.get(at), is_virtual=True) if present else None
            for at, present in enumerate(operation.results(arguments))
        ]
        written = [x if isinstance(x := arguments[key], Tensor) else None for key in operation.written]
        self._nodes.append(Node(operation, name, compute, arguments, (*results, *written)))
        self._changed()
        return results

    def pointwise(self, *operands: Tensor | PointwiseAttributes, alpha1: float = 1.0, alpha2: float = 1.0) -> Tensor:
        """`pointwise(x, attributes)`, with up to three tensors. `alpha1` and `alpha2` scale the first two."""
        if not (operands and isinstance(attributes := operands[-1], PointwiseAttributes)):
            raise InputError("pointwise takes its tensors and then a PointwiseAttributes")
        method, named = call_of(attributes, len(operands) - 1)
        named |= {"alpha1": alpha1, "alpha2": alpha2} if len(operands) > 2 else {"alpha1": alpha1}
        result: Tensor = getattr(self, method)(*operands[:-1], **named)
        return result

    matmul = _method(contraction.matmul)
    conv_fprop = _method(contraction.conv_fprop)
    conv_dgrad = _method(contraction.conv_dgrad)
    conv_wgrad = _method(contraction.conv_wgrad)
    im2col = _method(columns.im2col)
    im2col_backward = _method(columns.im2col_backward)
    reduction = _method(reductions.reduction)
    pooling = _method(reductions.pooling)
    pooling_backward = _method(reductions.pooling_backward)
    softmax = _method(reductions.softmax)
    softmax_backward = _method(reductions.softmax_backward)
    batchnorm = _method(normalization.batchnorm)
    batchnorm_inference = _method(normalization.batchnorm_inference)
    batchnorm_inference_variance_ext = _method(normalization.batchnorm_inference_variance_ext)
    batchnorm_backward = _method(normalization.batchnorm_backward)
    layernorm = _method(normalization.layernorm)
    layernorm_backward = _method(normalization.layernorm_backward)
    rmsnorm = _method(normalization.rmsnorm)
    rmsnorm_backward = _method(normalization.rmsnorm_backward)
    instancenorm = _method(normalization.instancenorm)
    instancenorm_backward = _method(normalization.instancenorm_backward)
    groupnorm = _method(normalization.groupnorm)
    groupnorm_backward = _method(normalization.groupnorm_backward)
    lrn = _method(local_response.lrn)
    lrn_backward = _method(local_response.lrn_backward)
    divisive_normalization = _method(local_response.divisive_normalization)
    divisive_normalization_backward = _method(local_response.divisive_normalization_backward)
    resample = _method(resampling.resample)
    resample_backward = _method(resampling.resample_backward)
    affine_grid = _method(resampling.affine_grid)
    affine_grid_backward = _method(resampling.affine_grid_backward)
    grid_sample = _method(resampling.grid_sample)
    grid_sample_backward = _method(resampling.grid_sample_backward)
    rnn = _method(recurrent.rnn)
    rnn_backward = _method(recurrent.rnn_backward)
    ctc_loss = _method(ctc.ctc_loss)
    dropout = _method(dropouts.dropout)
    dropout_backward = _method(dropouts.dropout_backward)
    sdpa = _method(attention.sdpa)
    sdpa_backward = _method(attention.sdpa_backward)

    if TYPE_CHECKING:

        def __getattr__(self, pointwise_method: str) -> Callable[..., Tensor]: ...


for _name, _operation in METHODS.items():
    setattr(Description, _name, _method(_operation))
