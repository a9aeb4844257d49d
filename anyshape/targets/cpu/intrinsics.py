"""The few operations that the kernel IR lacks, as LLVM text for a unit's prelude."""

from __future__ import annotations

from anyshape.compiler.dtype import DType
from anyshape.targets.codegen.llvm_text import element_type
from anyshape.targets.codegen.native import Machine

# Fetch the line at an address into the second-level cache. The address need not be valid.
PREFETCH = """define internal void @prefetch(i64 %at) alwaysinline {
  %p = inttoptr i64 %at to ptr
  call void @llvm.prefetch.p0(ptr %p, i32 0, i32 2, i32 1)
  ret void
}"""

_MULTIPLY_ADD = {4: ("sse2", "sse2.pmadd.wd"), 8: ("avx2", "avx2.pmadd.wd"), 16: ("avx512bw", "avx512.pmaddw.d.512")}


def _shuffle(kind: str, a: str, b: str, order: list[int]) -> str:
    return f"shufflevector {kind} {a}, {kind} {b}, <{len(order)} x i32> <{', '.join(f'i32 {i}' for i in order)}>"


def _function(head: str, lines: list[str]) -> str:
    return "\n  ".join([f"define internal {head} alwaysinline {{", *lines]) + "\n}"


def multiply_pairs(machine: Machine, lanes: int, signed: bool) -> str:
    """In each lane, the dot product of the two i16 in `a` with the two bytes in `b`. It is exact."""
    sums, shorts, wide = f"<{lanes} x i32>", f"<{2 * lanes} x i16>", f"<{2 * lanes} x i32>"
    lines = [
        f"%bytes = bitcast <{lanes} x i16> %b to <{2 * lanes} x i8>",
        f"%y = {'sext' if signed else 'zext'} <{2 * lanes} x i8> %bytes to {shorts}",
        f"%one = insertelement {sums} poison, i32 %a, i64 0",
        f"%all = {_shuffle(sums, '%one', 'poison', [0] * lanes)}",
        f"%x = bitcast {sums} %all to {shorts}",
    ]
    feature, name = _MULTIPLY_ADD[lanes]
    if machine.is_x86 and feature in {"sse2", *machine.features}:
        lines.append(f"%r = call {sums} @llvm.x86.{name}({shorts} %x, {shorts} %y)")
    else:
        lines += [f"%{v}.wide = sext {shorts} %{v} to {wide}" for v in "xy"]
        lines.append(f"%p = mul {wide} %x.wide, %y.wide")
        lines += [f"%p{i} = {_shuffle(wide, '%p', 'poison', list(range(i, 2 * lanes, 2)))}" for i in range(2)]
        lines.append(f"%r = add {sums} %p0, %p1")
    return _function(f"{sums} @multiply_pairs(i32 %a, <{lanes} x i16> %b)", [*lines, f"ret {sums} %r"])


def transpose(lanes: int, dtype: DType) -> str:
    """Turn a dense square of `lanes` vectors, into rows `stride` elements apart.

    Each round swaps the off-diagonal blocks of one size.
    """
    element = element_type(dtype)
    kind, size = f"<{lanes} x {element}>", lanes
    lines = ["%to = inttoptr i64 %at to ptr"]
    for i in range(lanes):
        lines += [f"%from{i} = getelementptr {kind}, ptr %block, i64 {i}", f"%r{size}.{i} = load {kind}, ptr %from{i}"]
    while size := size // 2:
        for i in range(lanes):
            order = [(j & ~size | i & size) + lanes * bool(j & size) for j in range(lanes)]
            lines.append(
                f"%r{size}.{i} = {_shuffle(kind, f'%r{2 * size}.{i & ~size}', f'%r{2 * size}.{i | size}', order)}"
            )
    for i in range(lanes):
        lines += [f"%step{i} = mul i64 %stride, {i}", f"%to{i} = getelementptr {element}, ptr %to, i64 %step{i}"]
        lines.append(f"store {kind} %r1.{i}, ptr %to{i}, align {dtype.size}")
    return _function("void @transpose(ptr %block, i64 %at, i64 %stride)", [*lines, "ret void"])
