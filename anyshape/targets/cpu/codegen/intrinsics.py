"""The few operations that the kernel IR lacks, as LLVM text for a unit's prelude."""

from __future__ import annotations

from anyshape.compiler.dtype import DType
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.llvm_text import element_type
from anyshape.targets.codegen.native import Machine

# Fetch the line at an address into the second-level cache. The address need not be valid.
PREFETCH = """define internal void @prefetch(i64 %at) alwaysinline {
  %p = inttoptr i64 %at to ptr
  call void @llvm.prefetch.p0(ptr %p, i32 0, i32 2, i32 1)
  ret void
}"""

_PMADDWD = {4: ("sse2", "sse2.pmadd.wd"), 8: ("avx2", "avx2.pmadd.wd"), 16: ("avx512bw", "avx512.pmaddw.d.512")}
_PMADDUBSW = {8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}


def _shuffle(kind: str, a: str, b: str, order: list[int]) -> str:
    return f"shufflevector {kind} {a}, {kind} {b}, <{len(order)} x i32> <{', '.join(f'i32 {i}' for i in order)}>"


def _function(head: str, lines: list[str]) -> str:
    return "\n  ".join([f"define internal {head} alwaysinline {{", *lines]) + "\n}"


def multiplies_bytes(machine: Machine) -> bool:
    """Whether one instruction sums four products of an unsigned and a signed byte, exactly."""
    return "avx512vnni" in machine.features or ("avxvnni" in machine.features and "avx512bw" not in machine.features)


def multiplies_small_bytes(machine: Machine) -> bool:
    """Whether one instruction sums two products of an unsigned byte and a signed one that is `group.is_small`."""
    return "avx2" in machine.features


def add_products(machine: Machine, lanes: int, a: DType, b: DType) -> str:
    """To each lane of a sum, add the dot product of the numbers that fill the i32 `a` with that lane's bytes in `b`.

    If `a` is a byte and the machine has no exact instruction for that, those of `b` must be small.
    """
    count = 4 // a.size
    sums, cells = f"<{lanes} x i32>", f"<{lanes} x i{8 * count}>"
    xs, ys, wide = (f"<{count * lanes} x i{bits}>" for bits in (8 * a.size, 8, 32))
    extend = {dtype: "sext" if dtype.is_signed else "zext" for dtype in (a, b)}
    lines = [
        f"%one = insertelement {sums} poison, i32 %a, i64 0",
        f"%all = {_shuffle(sums, '%one', 'poison', [0] * lanes)}",
        f"%x = bitcast {sums} %all to {xs}",
        f"%y = bitcast {cells} %b to {ys}",
    ]
    feature, pmaddwd = _PMADDWD[lanes]
    unsigned, signed = ("%x", "%y") if b.is_signed else ("%y", "%x")
    if count == 4 and multiplies_bytes(machine):
        lines.append(
            f"%r = call {sums} @llvm.x86.avx512.vpdpbusd.{32 * lanes}({sums} %sum, {xs} {unsigned}, {xs} {signed})"
        )
    elif count == 4 and multiplies_small_bytes(machine):
        shorts = f"<{2 * lanes} x i16>"
        ones = f"<{', '.join(['i16 1'] * 2 * lanes)}>"
        lines.append(f"%pairs = call {shorts} @llvm.x86.{_PMADDUBSW[lanes]}({xs} {unsigned}, {xs} {signed})")
        lines += [
            f"%p = call {sums} @llvm.x86.{pmaddwd}({shorts} %pairs, {shorts} {ones})",
            f"%r = add {sums} %sum, %p",
        ]
    elif count == 2 and machine.is_x86 and feature in {"sse2", *machine.features}:
        lines.append(f"%shorts = {extend[b]} {ys} %y to {xs}")
        lines += [f"%p = call {sums} @llvm.x86.{pmaddwd}({xs} %x, {xs} %shorts)", f"%r = add {sums} %sum, %p"]
    else:
        lines += [f"%x.wide = {extend[a]} {xs} %x to {wide}", f"%y.wide = {extend[b]} {ys} %y to {wide}"]
        lines.append(f"%p = mul {wide} %x.wide, %y.wide")
        totals = ["%sum", *(f"%sum{i}" for i in range(1, count)), "%r"]
        for i in range(count):
            lines.append(f"%p{i} = {_shuffle(wide, '%p', 'poison', list(range(i, count * lanes, count)))}")
            lines.append(f"{totals[i + 1]} = add {sums} {totals[i]}, %p{i}")
    return _function(f"{sums} @add_products({sums} %sum, i32 %a, {cells} %b)", [*lines, f"ret {sums} %r"])


def added_products(emit: Emitter, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """Call `add_products`."""
    emit.emit(ir.Call(result := ir.Value(total.dtype, b.lanes), "add_products", (total, a, b)))
    return result


def transpose(lanes: int, dtype: DType) -> str:
    """Transpose a dense square of `lanes` vectors, into rows `stride` elements apart.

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
