"""The CPU's products with compressed weights, on each kind of machine and on both sides of their tiles and blocks."""

import numpy as np
import pytest
from targets.cpu.test_kernels import b, check, kernel_names, m, noise, traced

from anyshape import ops
from anyshape.compiler.dtype import DType
from anyshape.ops.storage import STORAGE, pack
from anyshape.targets.codegen.native import Machine, host
from anyshape.targets.cpu.target import CpuTarget


def product(storage, n, k, block, rounds_rows=False, dtype=DType.f32):
    op, bits = ops.Dequantize(storage, k, block, dtype, rounds_rows), STORAGE[storage].bits
    codes = noise([n, k], DType.u8) & (0xBF if storage.startswith("float8") else 0xFF)
    arrays = pack(codes, bits), noise([n, op.blocks]), noise([n, op.blocks], DType.u8) >> 8 - bits
    return traced(lambda x, *xs: x @ x.tracer(op, *xs).transpose([1, 0]), [b, m, k], *arrays, dtype=dtype)


def without(monkeypatch, word):
    machine = Machine(host().triple, frozenset(x for x in host().features if word not in x))
    monkeypatch.setattr(CpuTarget.__init__, "__defaults__", (machine,))


@pytest.mark.parametrize(
    ("case", "lacking"),
    [
        (("int4", 150, 1000, 64), "-"),
        (("uint2", 70, 410, 16), "avx512"),
        (("float8e4m3fn", 17, 50, 64, False, DType.f16), "avx"),
    ],
)
def test_codes_are_decoded_in_registers_or_in_panels(case, lacking, monkeypatch):
    without(monkeypatch, lacking)
    model = check(product(*case), (1, 1), (1, 0), (2, 3), (1, 11), (1, 13), (2, 80))
    assert "_decoding" in kernel_names(model)


@pytest.mark.parametrize("lacking", ["-", "vnni", "avx512"])
@pytest.mark.parametrize("case", [("uint4", 150, 1000, 32), ("uint8", 20, 70, 16)])
def test_rows_that_bytes_hold_exactly_lose_nothing_by_rounding(case, lacking, monkeypatch):
    def as_codes(inputs):
        inputs[0][...] = np.clip(np.rint(60 * inputs[0]), -127, 127)
        inputs[0][..., ::16] = -127

    without(monkeypatch, lacking)
    check(product(*case, rounds_rows=True), (1, 1), (2, 2), (1, 5), (1, 200), adjust=as_codes)
