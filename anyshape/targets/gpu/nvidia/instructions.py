"""The text of wgmma instructions, which lists every accumulator register and so cannot be a template."""

from __future__ import annotations

from anyshape.compiler.dtype import DType

_KINDS = {DType.f16: "f16", DType.bf16: "bf16", DType.f32: "tf32", DType.i8: "s8", DType.u8: "u8"}
_KINDS |= {DType.e4m3: "e4m3", DType.e5m2: "e5m2"}

# Products of fp8 are summed with 13 bits of fraction, cut towards zero, so the error grows with the count of terms. At
# this many it is 0.05% of the sum for terms of random signs, and 1.5% for terms of one sign.
LONGEST_FP8_SUM = 1024


def width(dtype: DType, columns: int) -> int:
    """The least N of an instruction that covers so many columns. Past 32, those for integers go in steps of 16."""
    step = 16 if dtype.is_integer and columns > 32 else 8
    return -(-columns // step) * step


def _method(name: str, types: tuple[DType, DType], columns: int, declared: str, a: list[str], modifiers: str) -> str:
    dtype, count = types[0], columns // 2
    assert columns == width(dtype, columns) <= 256
    total, register, scales = ("s32", "r", "") if dtype.is_integer else ("f32", "f", ", 1, 1")
    numbers = [f"%{i}" for i in range(count + len(a) + 2)]
    left = numbers[count] if len(a) == 1 else f"{{{', '.join(numbers[count:-2])}}}"
    sums = ", ".join(f'"+{register}"(d[{i // 4}][{i % 4}])' for i in range(count))
    return (
        f"static DEVICE void {name}({dtype.accumulator} (&d)[{columns // 8}][4], {declared} a, u64 b, int accumulate) "
        f'{{ asm volatile("{{ .reg .pred p; setp.ne.b32 p, {numbers[-1]}, 0; '
        f"wgmma.mma_async.sync.aligned.m64n{columns}k{32 // dtype.size}.{total}.{_KINDS[dtype]}.{_KINDS[types[1]]} "
        f'{{{", ".join(numbers[:count])}}}, {left}, {numbers[-2]}, p{scales}{modifiers}; }}" '
        f': {sums} : {", ".join(a)}, "l"(b), "r"(accumulate)); }}'
    )


def from_shared(name: str, dtype: DType, columns: int, b: DType | None = None) -> str:
    """The product of 64 rows by `columns`, over 32 bytes of K. Both operands are descriptors, with K innermost.

    `b` is the type of B, where that may differ from A's.
    """
    return _method(name, (dtype, b or dtype), columns, "u64", ['"l"(a)'], ", 0, 0" * dtype.is_half)


def from_registers(name: str, dtype: DType, columns: int) -> str:
    """The same for 16-bit floats, with A in registers and B's columns innermost."""
    return _method(name, (dtype, dtype), columns, "const Vec<u32, 4>&", [f'"r"(a[{i}])' for i in range(4)], ", 1")
