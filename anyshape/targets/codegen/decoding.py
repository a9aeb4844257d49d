"""The kernel code that turns a code of a storage type into its number."""

from __future__ import annotations

from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.ops.storage import Codebook, Integer, Minifloat, Storage
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.ir import Value

_MANTISSA, _BIAS = 23, 127  # of fp32


def decode(emit: Emitter, storage: Storage, cell: Value, position: Dim, zero: Value) -> Value:
    """In fp32, the number of the code at a position in a cell, less a zero point of any type."""
    word, shift, offset = emit.cast(cell, DType.i32), storage.bits * position, emit.cast(zero, DType.f32)
    if isinstance(storage, Integer):
        number, excess = _integer(emit, storage, word, shift)
        if zero.dtype.size == 1:  # then this sum is exact, and the same for many codes
            return emit("sub", number, emit("add", excess, offset))
        return emit("sub", emit("sub", number, excess), offset)
    code = emit("and", emit("shr", word, shift), (1 << storage.bits) - 1)
    assert isinstance(storage, Minifloat | Codebook)
    number = minifloat(emit, storage, code) if isinstance(storage, Minifloat) else _looked_up(emit, storage, code)
    return emit("sub", number, offset)


def _integer(emit: Emitter, storage: Integer, word: Value, shift: Dim) -> tuple[Value, Value]:
    """A float that exceeds a code's number, and by how much.

    The code stays where it lies in its half of the word, as bits of a mantissa whose exponent makes the lowest worth 1.
    That takes only logic instructions, which a GPU does several times as fast as a conversion.
    """
    place, middle = emit.value(shift % 16, DType.i32), storage.middle * storage.signed
    field, flip = (emit("shl", emit.value(x, DType.i32), place) for x in ((1 << storage.bits) - 1, middle))
    base = emit("or", emit("shl", emit("sub", _BIAS + _MANTISSA, place), _MANTISSA), flip)
    number = emit("xor", emit("and", emit("shr", word, shift // 16 * 16), field), base)
    return emit.bitcast(number, DType.f32), emit.bitcast(base, DType.f32)


def minifloat(emit: Emitter, storage: Minifloat, code: Value) -> Value:
    """No step is subnormal in fp32, since some CPUs take a hundred cycles over those."""
    sign = 1 << storage.bits - 1
    magnitude = emit("and", code, sign - 1)
    aligned = emit("shl", magnitude, _MANTISSA - storage.mantissa)
    normal = emit.bitcast(emit("add", aligned, _BIAS - storage.bias << _MANTISSA), DType.f32)
    subnormal = emit("mul", emit.cast(magnitude, DType.f32), storage.least)
    x = emit("where", emit("lt", magnitude, 1 << storage.mantissa), subnormal, normal)
    x = emit("where", emit("lt", code, sign), x, emit("neg", x))
    for special, value in storage.special.items():
        x = emit("where", emit("eq", code, special), value, x)
    return x


def _looked_up(emit: Emitter, storage: Codebook, code: Value) -> Value:
    """A tree of choices, with a level for each bit."""
    entries = [emit.value(x, DType.f32) for x in storage.entries]
    for bit in range(storage.bits):
        clear = emit("eq", emit("and", code, 1 << bit), 0)
        entries = [emit("where", clear, even, odd) for even, odd in zip(entries[::2], entries[1::2])]
    return entries[0]
