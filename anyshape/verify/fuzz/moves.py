"""The steps by which a random graph grows. Each takes a value and makes more, or raises `Unsuitable`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.ops.views import replaced
from anyshape.verify.fuzz.pool import Pool
from anyshape.verify.sketch import Sketch, Term

Made: TypeAlias = Term | Sequence[Term]
Make: TypeAlias = Callable[[Pool, Sketch, Term], Made]

_FAR = (1 << 63) - 1


class Unsuitable(Exception):
    """The move does not apply to this value."""


@dataclass(frozen=True)
class Move:
    """`exact` says that it rounds nothing. `floats` and `rank` are the least that it asks of its value."""

    make: Make
    weight: float
    exact: bool
    floats: bool
    rank: int


MOVES: list[Move] = []


def move(weight: float, *, exact: bool = False, floats: bool = False, rank: int = 0) -> Callable[[Make], None]:
    return lambda make: MOVES.append(Move(make, weight, exact, floats, rank))


def need(condition: bool) -> None:
    if not condition:
        raise Unsuitable


def _numeric(x: Term) -> Term:
    return x.cast(DType.i32) if x.dtype == DType.bool else x


def _axis(p: Pool, x: Term) -> int:
    return p.random.randrange(x.rank)


def _factor(p: Pool, dims: Sequence[Dim], dtype: DType, terms: Dim) -> Term:
    """The other operand of a product of so many terms."""
    if isinstance(terms, int) and len(static := [d for d in dims if isinstance(d, int)]) == len(dims) and p.chance(0.7):
        return p.sketch.weight(*static, dtype=dtype, terms=terms)
    return p.like(dims, dtype)


# Pointwise


@move(7, floats=True)
def function(p: Pool, g: Sketch, x: Term) -> Made:
    if p.chance(0.25):
        return g.node(p.pick(["Log", "Sqrt", "Reciprocal"]), g.Abs(x) + 0.5)
    if p.chance(0.15):
        return g.node(p.pick(["Exp", "Sin", "Cos"]), g.Clip(x, -2, 2))
    return g.node(p.pick(["Tanh", "Sigmoid", "Erf", "Gelu", "Softsign", "LeakyRelu", "HardSigmoid", "Elu"]), x)


@move(4, exact=True)
def sign_or_bound(p: Pool, g: Sketch, x: Term) -> Made:
    if x.dtype == DType.bool:
        return g.Not(x) if p.chance(0.3) else g.node(p.pick(["And", "Or", "Xor"]), x, p.partner(x))
    if p.chance(0.5) or x.dtype == DType.u8:
        return g.node(p.pick(["Max", "Min"]), x, p.partner(x, exact=p.is_exact(x)))
    return g.node(p.pick(["Neg", "Abs", "Relu"]), x)


@move(14)
def arithmetic(p: Pool, g: Sketch, x: Term) -> Made:
    x = _numeric(x)
    y = p.partner(x) if p.chance(0.8) else g.constant(p.pick([0, 1, 1, 2, 3]), x.dtype)
    if p.chance(0.15):
        return g.node("Div" if x.dtype.is_float or p.chance(0.5) else "Mod", x, g.Max(g.Abs(y), 1))
    return g.node(p.pick(["Add", "Add", "Sub", "Mul"]), *p.pick([(x, y), (y, x)]))


@move(3, exact=True)
def choose(p: Pool, g: Sketch, x: Term) -> Made:
    return g.Where(p.partner(x, DType.bool), *p.pick([(x, y := p.partner(x, exact=p.is_exact(x))), (y, x)]))


@move(3, exact=True)
def jump(p: Pool, g: Sketch, x: Term) -> Made:
    need(p.is_exact(x) and x.dtype != DType.bool)
    if x.dtype.is_float and p.chance(0.4):
        return (
            g.node(p.pick(["Floor", "Round", "Sign"]), x) if p.chance(0.6) else x.cast(p.pick([DType.i32, DType.i64]))
        )
    return g.node(p.pick(["Less", "GreaterOrEqual", "Equal"]), x, p.partner(x, exact=True))


@move(4, exact=True)
def cast(p: Pool, g: Sketch, x: Term) -> Made:
    if x.dtype.is_float:
        return x.cast(p.pick([g.dtype, DType.f32, DType.f32, DType.f64, *[DType.f16] * p.chance(0.3)]))
    if p.chance(0.3):
        return x.cast(p.pick([DType.i8, DType.u8, DType.i32, DType.i64, DType.bool]))
    return g.Mod(_numeric(x), 5).cast(g.dtype)


@move(2, rank=1)
def position(p: Pool, g: Sketch, x: Term) -> Made:
    x, axis = _numeric(x), _axis(p, x)
    count = g.Squeeze(x.size(axis))
    line = g.Range(g.constant(p.pick([0, 2]), DType.i64), count, 1) if p.chance(0.2) else g.Range(0, count, 1)
    y = line.reshape(x.size(axis), *[1] * (x.rank - 1 - axis)) if line.dims[0] == x.dims[axis] else count
    return x + g.Mod(y * p.pick([1, 3]), 4).cast(x.dtype)


# Views and copies


@move(8, exact=True, rank=2)
def transpose(p: Pool, g: Sketch, x: Term) -> Made:
    return x.transpose(*p.random.sample(range(x.rank), x.rank))


@move(8, exact=True)
def reshape(p: Pool, g: Sketch, x: Term) -> Made:
    kin = [y for y in p.values if y.dims != x.dims and y.rank and sym.product(y.dims) == sym.product(x.dims)]
    if kin and p.chance(0.3):
        return g.Reshape(x, g.Shape(p.pick(kin)), allowzero=1)
    if not x.rank or p.chance(0.15):
        return g.Unsqueeze(x, [p.random.randint(0, x.rank)])
    sizes, axis = list(map(p.size, x.dims)), _axis(p, x)
    if (factors := [k for k in (2, 3, 4, 8) if sym.divides(k, x.dims[axis])]) and p.chance(0.6):
        k = p.pick(factors)
        sizes[axis : axis + 1] = p.pick([(k, rest := x.size(axis) / k), (rest, k)])
    elif axis + 1 < x.rank:
        sizes[axis : axis + 2] = [x.size(axis) * x.size(axis + 1)]
    else:
        p.random.shuffle(sizes)
    if p.chance(0.2):
        sizes[p.random.randrange(len(sizes))] = -1
    return x.reshape(*sizes)


@move(3, exact=True)
def repeat(p: Pool, g: Sketch, x: Term) -> Made:
    if x.rank and p.chance(0.25):
        return g.Tile(x, [p.pick([1, 1, 2, 3]) for _ in x.dims])
    x = x if 1 in x.dims else g.Unsqueeze(x, [p.random.randint(0, x.rank)])
    return g.Expand(x, g.vector(*(p.size(p.dim()) if dim == 1 else 1 for dim in x.dims)))


@move(5, exact=True, rank=1)
def cut(p: Pool, g: Sketch, x: Term) -> Made:
    axes = p.some(x.rank)
    if sym.divides(2, x.dims[axes[0]]) and p.chance(0.4):
        return g.Split(x, axis=axes[0], num_outputs=2, results=2)
    if p.chance(0.15):
        return g.Gather(x, g.constant(p.pick([0, -1]), DType.i64), axis=axes[0])
    ways = [
        (1, _FAR, 1),
        (0, -1, 1),
        (0, _FAR, 2),
        (1, _FAR, 3),
        (-1, -_FAR, -1),
        (-2, 0, -2),
        (0, 4, 1),
        (-3, _FAR, 1),
    ]
    starts, ends, steps = zip(*(p.pick(ways) for _ in axes))
    return g.Slice(x, starts, g.vector(*(p.size(p.dim()) if end == 4 else end for end in ends)), axes, steps)


@move(4, exact=True, rank=1)
def concat(p: Pool, g: Sketch, x: Term) -> Made:
    axis = _axis(p, x)
    sizes = [p.pick([x.dims[axis], p.dim()]) for _ in range(p.pick([1, 1, 2]))]
    parts = [x, *(p.like(replaced(x.dims, axis, size), x.dtype, exact=p.is_exact(x)) for size in sizes)]
    return g.Concat(*p.random.sample(parts, len(parts)), axis=axis)


@move(2, exact=True, rank=1)
def pad(p: Pool, g: Sketch, x: Term) -> Made:
    if x.rank > 1 and p.chance(0.2):
        return g.Trilu(x, upper=int(p.chance(0.5)))
    mode = p.pick(["constant", "constant", "edge", "reflect"])
    amounts = [p.pick([0, 0, 0, 1, 2, *[-1] * (mode == "constant")]) for _ in range(2 * x.rank)]
    return g.Pad(x, amounts, p.pick([0, 1]), mode=mode)


@move(3, exact=True, rank=1)
def gather(p: Pool, g: Sketch, x: Term) -> Made:
    axis = _axis(p, x)
    if p.chance(0.3):
        return g.GatherElements(x, p.indices(replaced(x.dims, axis, p.dim()), x.dims[axis]), axis=axis)
    return g.Gather(x, p.indices([p.dim() for _ in range(p.pick([0, 1, 1, 2]))], x.dims[axis]), axis=axis)


# Reductions


@move(7, rank=1)
def reduce(p: Pool, g: Sketch, x: Term) -> Made:
    x = _numeric(x)
    names = ["Sum", "Max", "Min", *["Mean", "Mean", "L2"] * x.dtype.is_float]
    return g.node(f"Reduce{p.pick(names)}", x, p.some(x.rank), keepdims=int(p.chance(0.7)))


@move(5, floats=True, rank=1)
def normalise(p: Pool, g: Sketch, x: Term) -> Made:
    if p.chance(0.5):
        return g.node(p.pick(["Softmax", "LogSoftmax"]), x, axis=_axis(p, x))
    if p.chance(0.5):
        return g.LayerNormalization(x, p.like(x.dims[-1:], x.dtype), epsilon=0.1)
    return x - g.ReduceMean(x, p.some(x.rank))


@move(3, floats=True, rank=3)
def group_norm(p: Pool, g: Sketch, x: Term) -> Made:
    x = x.transpose(0, x.rank - 1, *range(1, x.rank - 1)) if p.chance(0.6) else x
    need(isinstance(x.dims[1], int) and x.dims[1] > 0)
    groups = p.pick([k for k in (1, 2, 3, 4, 8) if sym.divides(k, x.dims[1])])
    y = x.reshape(x.size(0), groups, p.size(sym.product(x.dims[1:]) // groups))
    y = g.InstanceNormalization(y, p.like([groups], x.dtype), p.like([groups], x.dtype), epsilon=0.1)
    return g.Reshape(y, g.Shape(x), allowzero=1)


@move(1.5, floats=True, rank=3)
def resize(p: Pool, g: Sketch, x: Term) -> Made:
    scales = g.constant([1, 1, *(p.pick([1, 2, 2, 3]) for _ in x.dims[2:])], DType.f32)
    return g.Resize(x, None, scales, mode=p.pick(["nearest", "linear"]))


@move(1.5, floats=True, rank=3)
def pool(p: Pool, g: Sketch, x: Term) -> Made:
    taps = [p.pick([2, 3]) for _ in x.dims[2:]]
    strides, pads = [p.pick([1, 2]) for _ in taps], [p.pick([0, 1]) for _ in taps * 2]
    return g.node(p.pick(["MaxPool", "AveragePool"]), x, kernel_shape=taps, strides=strides, pads=pads)


# Products


@move(9, rank=1)
def dot(p: Pool, g: Sketch, x: Term) -> Made:
    if x.dtype in (DType.i8, DType.u8):
        return g.MatMulInteger(x, p.like([x.dims[-1], p.dim()], p.pick([DType.i8, DType.u8])))
    x = _numeric(x)
    batch = [1 if p.chance(0.3) else dim for dim in x.dims[:-2]] if p.chance(0.4) else []
    if x.rank > 1 and p.chance(0.2):
        return _factor(p, [*batch, p.dim(), x.dims[-2]], x.dtype, x.dims[-2]) @ x
    widths = [p.pick([p.dim(), p.static(), x.dims[-2 % x.rank]]) for _ in range(p.pick([1, 1, 1, 2, 3]))]
    products = [x @ _factor(p, [*batch, x.dims[-1], width], x.dtype, x.dims[-1]) for width in widths]
    return [y + p.like(y.dims[-1:], y.dtype) if p.chance(0.4) else y for y in products]


@move(3, floats=True, rank=2)
def attention(p: Pool, g: Sketch, x: Term) -> Made:
    keys, batch = p.pick([x.dims[-2], p.dim()]), [1 if p.chance(0.15) else dim for dim in x.dims[:-2]]
    scores = g.Tanh(x) * 0.5 @ p.like([*batch, x.dims[-1], keys], x.dtype)
    for _ in range(p.pick([0, 1, 1, 2])):
        other = p.partner(scores)
        scores = p.pick([scores / 4, scores + other, g.Where(p.partner(scores, DType.bool), scores, -1e4)])
    weights = g.Softmax(scores)
    y = weights @ p.like([*batch, weights.dims[-1], p.pick([x.dims[-1], p.static()])], x.dtype)
    return [weights, y] if p.chance(0.2) else y


@move(7, floats=True, rank=3)
def conv(p: Pool, g: Sketch, x: Term) -> Made:
    channels = x.dims[1]
    need(isinstance(channels, int) and 0 < channels <= 128)
    assert isinstance(channels, int)
    groups = p.pick([1, 1, 1, channels, *(k for k in (2, 3, 4) if channels % k == 0)])
    width, taps = (
        p.pick([1, 2]) if groups == channels > 1 else p.static(),
        [p.pick([1, 1, 2, 3, 3]) for _ in x.dims[2:]],
    )
    strides, pads = [p.pick([1, 1, 2]) for _ in taps], [p.random.randint(0, k // 2) for k in taps * 2]
    terms = channels // groups * sym.product(taps)
    if p.chance(0.15):
        return g.ConvTranspose(
            x, _factor(p, [channels, width, *taps], x.dtype, terms), group=groups, strides=strides, pads=pads
        )
    w = _factor(p, [groups * width, channels // groups, *taps], x.dtype, terms)
    bias = p.like([groups * width], x.dtype) if p.chance(0.5) else None
    return g.Conv(x, w, bias, group=groups, dilations=[p.pick([1, 1, 1, 2]) for _ in taps], strides=strides, pads=pads)


# Ops that are not plain data flow


@move(1, rank=1)
def accumulate(p: Pool, g: Sketch, x: Term) -> Made:
    x, axis = _numeric(x), _axis(p, x)
    if p.chance(0.5):
        return g.CumSum(x, g.constant(axis, DType.i64), exclusive=int(p.chance(0.3)), reverse=int(p.chance(0.3)))
    dims = replaced(x.dims, axis, p.dim())
    reduction = p.pick(["add", "max"])
    return g.ScatterElements(x, p.indices(dims, x.dims[axis]), p.like(dims, x.dtype), axis=axis, reduction=reduction)


@move(1.5, exact=True, rank=1)
def rank(p: Pool, g: Sketch, x: Term) -> Made:
    need(p.is_exact(x) and x.dtype != DType.bool)
    axis = _axis(p, x)
    if p.chance(0.5):
        return g.node(p.pick(["ArgMax", "ArgMin"]), x, axis=axis, keepdims=int(p.chance(0.5)))
    return g.TopK(x, g.Min(x.size(axis), p.pick([1, 3, 99])), axis=axis, largest=int(p.chance(0.5)), results=2)


@move(0.7, exact=True, rank=1)
def compress(p: Pool, g: Sketch, x: Term) -> Made:
    axis = _axis(p, x)
    return g.Compress(x, p.like([x.dims[axis]], DType.bool), axis=axis)


@move(0.7, rank=1)
def branch(p: Pool, g: Sketch, x: Term) -> Made:
    x, axis = _numeric(x), _axis(p, x)
    other, condition = p.partner(x), x.size(axis) > 4 if p.chance(0.5) else p.like([], DType.bool)
    need(other.rank <= x.rank)
    ways = [lambda: [x], lambda: [x * other], lambda: [g.Concat(x, x, axis=axis)], lambda: [g.ReduceSum(x, [axis])]]
    return g.If(condition, then_branch=g.subgraph(p.pick(ways)), else_branch=g.subgraph(p.pick(ways)))


@move(0.7, floats=True, rank=1)
def loop(p: Pool, g: Sketch, x: Term) -> Made:
    other, grows = p.like(x.dims, x.dtype), p.chance(0.3)
    count = g.Squeeze(g.Min(x.size(_axis(p, x)), 3))

    def body(i: Term, going: Term, state: Term) -> list[Term]:
        y = g.Tanh(g.ReduceSum(state, [0]) * 0.25 + other + i.cast(x.dtype))
        return [i < 1 if p.chance(0.3) else going, g.Concat(state, y, axis=0) if grows else y, g.Neg(y)]

    graph = g.subgraph(body, (DType.i64, ()), (DType.bool, ()), (x.dtype, ("length", *x.dims[1:])))
    return g.Loop(count, g.constant(True, DType.bool), x, body=graph, results=2)
