"""Drawers of the elementwise ops, the reductions and the scans."""

from __future__ import annotations

from anyshape.compiler.dtype import DType
from anyshape.verify.fuzz.nodes.draw import Draw, draws


@draws("Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Cos Cosh Erf Exp Expm1 Floor Identity IsInf IsNaN Log")
@draws(
    "Log1p Neg Not Reciprocal Relu Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh Size NonZero MemcpyFromHost MemcpyToHost"
)
@draws("Celu Elu HardSigmoid HardSwish LeakyRelu Mish Selu Shrink Softplus Softsign Swish ThresholdedRelu")
def unary(d: Draw) -> None:
    d.data(*d.dims(d.op == "NonZero", lo=d.pick([0, 1, 1, 1])))


@draws("Affine Scale ScaledTanh ParametricSoftplus")
def withdrawn(d: Draw) -> None:
    d.data(*d.dims())
    d.set(alpha=d.pick([0.5, 2.0]), beta=d.pick([-1.0, 0.25]), scale=d.pick([0.5, -3.0]))


@draws("Gelu GeGLU SwiGLU")
def gated(d: Draw) -> None:
    dims = d.dims()
    d.data(*dims)
    d.data(*dims)
    d.choose("approximate", "none", "tanh")


@draws("Add Sub Mul And Or Xor BitwiseAnd BitwiseOr BitwiseXor Equal Less LessOrEqual Greater GreaterOrEqual")
@draws("Where Min Max Sum Mean")
def broadcasting(d: Draw) -> None:
    dims = d.dims(0, lo=d.pick([0, 1, 1, 1]))
    is_variadic = len(d.schema.inputs) == 1
    for _ in range(d.integer(1, 4) if is_variadic else len(d.schema.inputs)):
        d.data(*(dims if is_variadic and d.opset < 8 else d.broadcasting(dims)))


@draws("Div Mod")
def division(d: Draw) -> None:
    dims = d.dims(0)
    d.data(*d.broadcasting(dims))
    divisors = (-7, -2) if d.dtype.is_signed and d.chance() else (1, 7)
    d.data(*d.broadcasting(dims), within=None if d.dtype.is_float else divisors)
    d.set(fmod=int(d.dtype.is_float or d.chance()))


@draws("Pow")
def power(d: Draw) -> None:
    dims = d.dims(0)
    d.data(*dims)
    if d.chance():
        d.value(d.pick([0, 1, 2, 3, 0.5]) if d.dtype.is_float else d.integer(0, 3))
    else:
        d.data(*d.broadcasting(dims), within=None if d.dtype.is_float else (0, 4))


@draws("BitShift")
def shift(d: Draw) -> None:
    d.data(*(dims := d.dims()))
    d.data(*d.broadcasting(dims), within=(0, 7))
    d.set(direction=d.pick(["LEFT", "RIGHT"]))


@draws("PRelu")
def prelu(d: Draw) -> None:
    d.data(*(dims := d.dims()))
    d.data(*d.broadcasting(dims))


@draws("Clip")
def clip(d: Draw) -> None:
    d.data(*d.dims(0))
    d.data(finite=True)
    d.data(finite=True)


@draws("Cast CastLike")
def cast(d: Draw) -> None:
    """A float beyond an integer type has no defined value, so those stay in range."""
    code = d.code()
    to = d.type_of(d.schema.outputs[0])
    d.data(*d.dims(0), within=(-100 * to.is_signed, 100) if d.dtype.is_float and to.is_integer else None)
    d.data(2)
    d.set(to=code, round_mode=None)


@draws("BitCast")
def bit_cast(d: Draw) -> None:
    d.data(*d.dims())
    d.set(to=d.code(*(x for x in DType if x.size == d.dtype.size and x != DType.bool and not x.is_fp8)))


@draws("Dropout")
def dropout(d: Draw) -> None:
    d.data(*d.dims())
    d.value(0.25)
    d.value(False)
    d.set(ratio=0.25)
    d.outputs[1] &= d.opset >= 12  # before that the mask is undefined outside training


@draws("ReduceSum ReduceProd ReduceMax ReduceMin ReduceMean ReduceSumSquare ReduceL1 ReduceL2 ReduceLogSumExp")
@draws("ReduceLogSum")
def reduction(d: Draw) -> None:
    dims = d.dims(lo=int(not d.dtype.is_float or d.chance(0.85)))
    within = {"ReduceProd": (-2, 2), "ReduceLogSum": (1, 9)}.get(d.op)
    d.data(*dims, within=None if d.dtype.is_float and d.chance() else within)
    d.setting("axes", d.axes(len(dims)) if d.chance(0.8) else None, fixed=True)


@draws("ArgMax ArgMin Softmax LogSoftmax Hardmax LogCumSumExp")
def along_an_axis(d: Draw) -> None:
    d.data(*(dims := d.dims(2)))
    d.set(axis=d.axis(len(dims)) if d.chance(0.8) else None)


@draws("CumSum CumProd")
def cumulative(d: Draw) -> None:
    d.data(*(dims := d.dims()))
    d.value(d.axis(len(dims)), fixed=True)


@draws("TopK")
def top_k(d: Draw) -> None:
    k, dims = d.integer(1, 3), d.dims(lo=3)
    d.data(*dims)
    d.setting("k", k if d.opset < 10 else [d.size(0, 3)])
    d.set(axis=d.axis(len(dims)), sorted=None)  # an unsorted result has no defined order


@draws("Unique")
def unique(d: Draw) -> None:
    d.data(*(dims := d.dims(1, 3)), within=None if d.dtype.is_float else (0, 2))
    d.set(axis=d.axis(len(dims)) if d.chance() else None)


@draws("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(d: Draw) -> None:
    batch, classes, rest = d.size(), d.size(3), d.dims(0, 2)
    d.data(batch, classes, *rest, finite=True)
    d.data(batch, *rest, within=(0, classes - 1))
    d.data(classes, within=(0.5, 2))
    d.choose("reduction", "mean", "sum", "none")
