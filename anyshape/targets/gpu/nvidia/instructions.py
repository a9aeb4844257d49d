"""The text of wgmma instructions, which lists every accumulator register and so cannot be a template."""

from __future__ import annotations

from anyshape.compiler.dtype import DType


def _method(name: str, dtype: DType, columns: int, declared: str, a: list[str], modifiers: str) -> str:
    count, kind = columns // 2, "tf32" if dtype == DType.f32 else dtype.name
    numbers = [f"%{i}" for i in range(count + len(a) + 2)]
    left = numbers[count] if len(a) == 1 else f"{{{', '.join(numbers[count:-2])}}}"
    sums = ", ".join(f'"+f"(d[{i // 4}][{i % 4}])' for i in range(count))
    return (
        f"static DEVICE void {name}(float (&d)[{columns // 8}][4], {declared} a, u64 b, int accumulate) {{ "
        f'asm volatile("{{ .reg .pred p; setp.ne.b32 p, {numbers[-1]}, 0; '
        f"wgmma.mma_async.sync.aligned.m64n{columns}k{32 // dtype.size}.f32.{kind}.{kind} "
        f'{{{", ".join(numbers[:count])}}}, {left}, {numbers[-2]}, p, 1, 1{modifiers}; }}" '
        f': {sums} : {", ".join(a)}, "l"(b), "r"(accumulate)); }}'
    )


def from_shared(name: str, dtype: DType, columns: int) -> str:
    """The product of 64 rows by `columns`, over 32 bytes of K. Both operands are descriptors, with K innermost."""
    return _method(name, dtype, columns, "u64", ['"l"(a)'], ", 0, 0" * dtype.is_half)


def from_registers(name: str, dtype: DType, columns: int) -> str:
    """The same for 16-bit floats, with A in registers and B's columns innermost."""
    return _method(name, dtype, columns, "const Vec<u32, 4>&", [f'"r"(a[{i}])' for i in range(4)], ", 1")
