"""The shared memory by which the launcher keeps a small grid's blocks apart."""

import ctypes

import pytest

from anyshape.compiler.dtype import DType
from anyshape.targets.codegen import native
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.ir import Value
from anyshape.targets.gpu.nvidia.spreading import Spreading

H100 = Spreading(132, 228 << 10)


@pytest.fixture(scope="module")
def shared_bytes():
    emit, words = Emitter(), [Value(DType.i64, hint=name) for name in ("blocks", "cluster", "used")]
    emit.leave(result := H100.shared_bytes(emit, *words))
    library = native.Library(native.compile_unit([emit.function("shared_bytes", words, result)]).binary)
    yield ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(library.address("shared_bytes"))


@pytest.mark.parametrize(
    ("blocks", "cluster", "share"),
    [(1, 1, 1), (132, 2, 1), (133, 1, 2), (96, 4, 1), (128, 4, 2), (396, 1, 3), (528, 1, 4)],
)
def test_a_unit_has_room_for_its_share_and_no_more(shared_bytes, blocks, cluster, share):
    asked = shared_bytes(blocks, cluster, 4096)
    assert asked <= H100.most_bytes
    assert H100.unit_bytes // (-(-asked // 128) * 128 + 1024) == share


@pytest.mark.parametrize(("blocks", "used"), [(96, 0), (96, 200_000), (529, 4096), (1 << 40, 4096)])
def test_other_launches_get_what_they_use(shared_bytes, blocks, used):
    assert shared_bytes(blocks, 1, used) == used
