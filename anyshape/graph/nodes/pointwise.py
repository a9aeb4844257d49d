"""The pointwise modes, one row each, and the descriptor that names one."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from inspect import Parameter
from typing import Any

from anyshape.compiler.dtype import DType
from anyshape.errors import InputError
from anyshape.frontend.operators.activation import gelu
from anyshape.graph.enums import DataType, NanPropagation, member
from anyshape.graph.nodes.operation import Context, Operation, Value, common_dims


@dataclass(frozen=True)
class Row:
    """`formula` takes the operands and then the options. `operands` are the method's names for its tensors."""

    method: str
    operands: str
    formula: Callable[..., Value]
    options: tuple[str, ...] = ()


def _scalar(name: str) -> Callable[..., Value]:
    return lambda x, *others: x.apply(name, *others)


def _is_nan(x: Value) -> Value:
    return ~x.apply("eq", x)


def _extreme(name: str) -> Callable[..., Value]:
    def formula(a: Value, b: Value, nans: NanPropagation) -> Value:
        y = a.apply(name, b)
        return y if nans is NanPropagation.PROPAGATE_NAN else _is_nan(a).where(b, _is_nan(b).where(a, y))

    return formula


def _relu(x: Value, slope: float | None, low: float | None, high: float | None, nans: NanPropagation) -> Value:
    low = low or 0
    if nans is NanPropagation.NOT_PROPAGATE_NAN:
        x = _is_nan(x).where(low, x)
    y = (x < low).where((x - low) * slope + low, x) if slope else x.apply("max", low) if low else x.apply("relu")
    return y if high is None else y.apply("min", high)


def _relu_backward(dy: Value, x: Value, slope: float | None, low: float | None, high: float | None) -> Value:
    dx = (x <= (low or 0)).where(dy * slope if slope else 0, dy)
    return dx if high is None else (x >= high).where(0, dx)


def _softplus(x: Value, beta: float) -> Value:
    z = x * beta
    return (z.apply("relu") + (-z.apply("abs")).apply("exp").apply("log1p")) / beta  # exp cannot overflow in this form


def _sigmoid_slope(x: Value) -> Value:
    return x.apply("sigmoid") * (-x).apply("sigmoid")


def _gelu_backward(dy: Value, x: Value) -> Value:
    density = (x * x * -0.5).apply("exp") * (1 / math.sqrt(math.tau))
    return dy * (((x * math.sqrt(0.5)).apply("erf") + 1) * 0.5 + x * density)


def _gelu_tanh_backward(dy: Value, x: Value) -> Value:
    gain = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u)
    z = (x + x * x * x * 0.044715) * gain
    return dy * (z.apply("sigmoid") + _sigmoid_slope(z) * x * (x * x * (3 * 0.044715) + 1) * gain)


def _swish_backward(dy: Value, x: Value, beta: float) -> Value:
    return dy * ((x * beta).apply("sigmoid") + x * beta * _sigmoid_slope(x * beta))


def _index(x: Value, axis: int) -> Value:
    return x.tracer.iota(x.dims[x.axis(axis)], x.axis(axis), x.rank).broadcast(x.dims)


_CLIPS, _NANS = ("negative_slope", "lower_clip", "upper_clip"), ("nan_propagation",)
_UNARY = ("abs", "ceil", "cos", "erf", "exp", "floor", "log", "neg", "sin", "sqrt", "tan")
_BACKWARD, _COMPARED = "loss input", "input comparison"

MODES = {
    **{name.upper(): Row(name, "a b", _scalar(name)) for name in ("add", "sub", "mul", "div")},
    "ADD_SQUARE": Row("add_square", "a b", lambda a, b: a + b * b),
    "MAX": Row("max", "input0 input1", _extreme("max"), _NANS),
    "MIN": Row("min", "input0 input1", _extreme("min"), _NANS),
    "MOD": Row("mod", "input0 input1", _scalar("rem")),
    "POW": Row("pow", "input0 input1", _scalar("pow")),
    **{name.upper(): Row(name, "input", _scalar(name)) for name in _UNARY},
    "IDENTITY": Row("identity", "input", lambda x: x),
    "RECIPROCAL": Row("reciprocal", "input", lambda x: 1 / x),
    "RSQRT": Row("rsqrt", "input", lambda x: 1 / x.apply("sqrt")),
    "CMP_EQ": Row("cmp_eq", _COMPARED, _scalar("eq")),
    "CMP_NEQ": Row("cmp_neq", _COMPARED, lambda a, b: ~a.apply("eq", b)),
    "CMP_GT": Row("cmp_gt", _COMPARED, lambda a, b: a > b),
    "CMP_GE": Row("cmp_ge", _COMPARED, lambda a, b: a >= b),
    "CMP_LT": Row("cmp_lt", _COMPARED, lambda a, b: a < b),
    "CMP_LE": Row("cmp_le", _COMPARED, lambda a, b: a <= b),
    "LOGICAL_AND": Row("logical_and", "a b", lambda a, b: a.cast(DType.bool) & b.cast(DType.bool)),
    "LOGICAL_OR": Row("logical_or", "a b", lambda a, b: a.cast(DType.bool) | b.cast(DType.bool)),
    "LOGICAL_NOT": Row("logical_not", "input", lambda x: ~x.cast(DType.bool)),
    "GEN_INDEX": Row("gen_index", "input", _index, ("axis",)),
    "BINARY_SELECT": Row("binary_select", "input0 input1 mask", lambda a, b, mask: mask.cast(DType.bool).where(a, b)),
    "RELU_FWD": Row("relu", "input", _relu, _CLIPS + _NANS),
    "TANH_FWD": Row("tanh", "input", _scalar("tanh")),
    "SIGMOID_FWD": Row("sigmoid", "input", _scalar("sigmoid")),
    "ELU_FWD": Row("elu", "input", lambda x, alpha: (x < 0).where(x.apply("expm1") * alpha, x), ("elu_alpha",)),
    "GELU_FWD": Row("gelu", "input", gelu),
    "GELU_APPROX_TANH_FWD": Row("gelu_approx_tanh", "input", lambda x: gelu(x, approximate=True)),
    "SOFTPLUS_FWD": Row("softplus", "input", _softplus, ("softplus_beta",)),
    "SWISH_FWD": Row("swish", "input", lambda x, beta: x * (x * beta).apply("sigmoid"), ("swish_beta",)),
    "RELU_BWD": Row("relu_backward", _BACKWARD, _relu_backward, _CLIPS),
    "TANH_BWD": Row("tanh_backward", _BACKWARD, lambda dy, x: dy * _sigmoid_slope(x * 2) * 4),
    "SIGMOID_BWD": Row("sigmoid_backward", _BACKWARD, lambda dy, x: dy * _sigmoid_slope(x)),
    "ELU_BWD": Row(
        "elu_backward", _BACKWARD, lambda dy, x, alpha: (x > 0).where(dy, dy * x.apply("exp") * alpha), ("elu_alpha",)
    ),
    "GELU_BWD": Row("gelu_backward", _BACKWARD, _gelu_backward),
    "GELU_APPROX_TANH_BWD": Row("gelu_approx_tanh_backward", _BACKWARD, _gelu_tanh_backward),
    "SOFTPLUS_BWD": Row(
        "softplus_backward", _BACKWARD, lambda dy, x, beta: dy * (x * beta).apply("sigmoid"), ("softplus_beta",)
    ),
    "SWISH_BWD": Row("swish_backward", _BACKWARD, _swish_backward, ("swish_beta",)),
}
_SYNONYMS = [
    Row("bias", "input bias", _scalar("add")),
    Row("scale", "input scale", _scalar("mul")),
    Row("leaky_relu", "input", lambda x, slope: (x < 0).where(x * (slope or 0), x), _CLIPS[:1]),
    Row("leaky_relu_backward", _BACKWARD, lambda dy, x, slope: _relu_backward(dy, x, slope, None, None), _CLIPS[:1]),
]

PointwiseMode = Enum("PointwiseMode", list(MODES), module=__name__)  # type: ignore[misc]

_ANYWHERE, _BY_NAME = Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY
_OPTIONS = {
    option.name: option
    for option in [
        Parameter("axis", _ANYWHERE, annotation=int),
        *(Parameter(name, _ANYWHERE, default=None, annotation=float | None) for name in _CLIPS),
        *(
            Parameter(name, _BY_NAME, default=1.0, annotation=float)
            for name in ("elu_alpha", "softplus_beta", "swish_beta", "alpha1", "alpha2")
        ),
        Parameter("nan_propagation", _BY_NAME, default=NanPropagation.PROPAGATE_NAN, annotation=NanPropagation),
    ]
}


def _operation(row: Row) -> Operation:
    names = row.operands.split()
    alphas = ["alpha1", "alpha2"][: len(names)]

    def lower(node: Context, **arguments: Any) -> Value:
        operands: list[Value] = [arguments[name] for name in names]
        dims, dtype = common_dims(*(x.dims for x in operands)), node.compute.arithmetic
        if dtype == DType.bool:  # which cuDNN's users ask of a comparison, and which must not apply to its operands
            types = {x.dtype for x in operands[:2]}
            dtype = types.pop().arithmetic if len(types) == 1 else DType.f64
        operands = [node.fitted(x, dims, name) for name, x in zip(names, operands)]
        for at, alpha in enumerate(alphas):
            x = operands[at].cast(dtype)
            operands[at] = x if arguments[alpha] == 1 else x * node.scalar(arguments[alpha], alpha, dtype)
        for name in set(row.options) & set(_CLIPS):
            node.scalar(arguments[name] or 0, name, dtype)  # an integer type must hold it exactly
        low, high = arguments.get("lower_clip") or 0, arguments.get("upper_clip")
        node.check(high is None or low <= high, f"its lower clip, {low}, is above its upper clip, {high}")
        node.check(arguments.get("softplus_beta") != 0, "softplus_beta may not be 0")
        return row.formula(*operands, *(arguments[name] for name in row.options))

    lower.__doc__ = f"The pointwise `{row.method}`. Operands broadcast, and alpha1 and alpha2 scale the first two."
    tensors = [Parameter(name, _ANYWHERE, annotation=Value) for name in names]
    options = [_OPTIONS[name] for name in (*row.options, *alphas)]
    return Operation(row.method, (*tensors, *options), lower, lambda arguments: [True])


METHODS = {row.method: _operation(row) for row in (*MODES.values(), *_SYNONYMS)}


def _accessors(name: str) -> tuple[Callable[..., Any], Callable[..., PointwiseAttributes]]:
    def assign(self: PointwiseAttributes, value: Any) -> PointwiseAttributes:
        setattr(self, name, value)
        return self

    return lambda self: getattr(self, name), assign


@dataclass
class PointwiseAttributes:
    """The descriptor that `Graph.pointwise` takes. A mode ignores the fields that it has no use for."""

    mode: PointwiseMode | str | None = None
    compute_data_type: DataType = DataType.NOT_SET
    nan_propagation: NanPropagation = NanPropagation.PROPAGATE_NAN
    relu_lower_clip: float | None = None
    relu_upper_clip: float | None = None
    relu_lower_clip_slope: float | None = None
    elu_alpha: float = 1.0
    softplus_beta: float = 1.0
    swish_beta: float = 1.0
    axis: int | None = None
    name: str = ""

    get_mode, set_mode = _accessors("mode")
    get_compute_data_type, set_compute_data_type = _accessors("compute_data_type")
    get_nan_propagation, set_nan_propagation = _accessors("nan_propagation")
    get_relu_lower_clip, set_relu_lower_clip = _accessors("relu_lower_clip")
    get_relu_upper_clip, set_relu_upper_clip = _accessors("relu_upper_clip")
    get_relu_lower_clip_slope, set_relu_lower_clip_slope = _accessors("relu_lower_clip_slope")
    get_elu_alpha, set_elu_alpha = _accessors("elu_alpha")
    get_softplus_beta, set_softplus_beta = _accessors("softplus_beta")
    get_swish_beta, set_swish_beta = _accessors("swish_beta")
    get_axis, set_axis = _accessors("axis")
    get_name, set_name = _accessors("name")


def call_of(attributes: PointwiseAttributes, operands: int) -> tuple[str, dict[str, Any]]:
    """The method that does what a descriptor says, and its keyword arguments."""
    mode = member(PointwiseMode, attributes.mode, "the descriptor's mode")
    row = MODES[mode.name]
    if operands != (wanted := len(row.operands.split())):
        raise InputError(f"the mode {mode.name} takes {wanted} tensors, but {operands} were given")
    fields = dict(zip(_CLIPS, ("relu_lower_clip_slope", "relu_lower_clip", "relu_upper_clip")))
    names = (*row.options, "compute_data_type", "name")
    return row.method, {name: getattr(attributes, fields.get(name, name)) for name in names}
