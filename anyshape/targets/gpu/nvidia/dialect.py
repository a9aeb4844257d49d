"""How the native launcher calls the CUDA driver. The offsets are those of the structs in cuda.h."""

from __future__ import annotations

from anyshape.compiler.dtype import DType
from anyshape.targets.codegen.emitter import ValueLike
from anyshape.targets.codegen.ir import Pointer, Value
from anyshape.targets.gpu import abi
from anyshape.targets.gpu.nvidia import tensor_map
from anyshape.targets.gpu.nvidia.spreading import Spreading
from anyshape.targets.gpu.runtime import launcher
from anyshape.targets.gpu.runtime.launcher import Calls, Dialect, LaunchWords

_MOST_MAPS, _MAP_WORDS = 4, 16
_CLUSTER_DIMENSION, _PROGRAMMATIC_SERIALIZATION = 4, 6  # launch attributes, of nine words each
_PROMOTE_128 = 2


def _pair(emit: Calls, low: ValueLike, high: ValueLike) -> Value:
    """Two 32-bit fields as a word."""
    return emit("or", low, emit("shl", high, 32))


class CudaDialect(Dialect):
    """With `overlap`, a kernel may start while the one before it runs, and waits for it by itself."""

    def __init__(self, overlap: Spreading | None) -> None:
        self.overlap = overlap
        self.functions = {
            "current": "cuCtxGetCurrent",
            "make_current": "cuCtxSetCurrent",
            "record_event": "cuEventRecord",
            "wait_event": "cuStreamWaitEvent",
            "copy": "cuMemcpyAsync",
            "synchronize": "cuStreamSynchronize",
            "launch_graph": "cuGraphLaunch",
            "launch": "cuLaunchKernelEx",
            "update": "cuGraphExecKernelNodeSetParams_v2",
            "tiled": "cuTensorMapEncodeTiled",
            "im2col": "cuTensorMapEncodeIm2col",
        }

    def start(self, emit: Calls, launch: LaunchWords) -> None:
        cluster = emit.load(launch.words, abi.CLUSTER)
        attributes = _struct(
            emit, _PROGRAMMATIC_SERIALIZATION, 1, *[0] * 7, _CLUSTER_DIMENSION, _pair(emit, cluster, 1), 1, *[0] * 6
        )
        count = emit("where", emit("lt", 1, cluster), 2, int(self.overlap is not None))
        config = _struct(
            emit, *self._geometry(emit, launch), emit.word(launcher.STREAM), emit.address(attributes), count
        )
        emit.runtime("launch", config, launch.function, _arguments(emit, launch), 0)

    def update(self, emit: Calls, launch: LaunchWords, executable: Value, node: Value) -> None:
        arguments = emit.address(_arguments(emit, launch))
        emit.runtime(
            "update",
            executable,
            node,
            _struct(emit, launch.function, *self._geometry(emit, launch), arguments, 0, 0, 0),
        )

    def _geometry(self, emit: Calls, launch: LaunchWords) -> list[Value]:
        """The grid, the block and the shared memory, which a launch and a graph node lay out alike."""
        words = (abi.GRID_X, abi.GRID_Y, abi.THREADS, abi.SHARED, abi.CLUSTER)
        x, y, threads, shared, cluster = (emit.load(launch.words, at) for at in words)
        if self.overlap:
            shared = self.overlap.shared_bytes(emit, emit("mul", x, y), cluster, shared)
        return [_pair(emit, x, y), _pair(emit, 1, threads), _pair(emit, 1, 1), shared]


def _struct(emit: Calls, *words: ValueLike) -> Pointer:
    memory = emit.allocate("struct", DType.i64, len(words))
    for at, word in enumerate(words):
        emit.store(memory, at, word)
    return memory


def _arguments(emit: Calls, launch: LaunchWords) -> Pointer:
    """The addresses of the kernel's arguments, with its tensor maps encoded."""
    pointers = emit.allocate("arguments", DType.i64, launcher.MOST_ARGUMENTS)
    encoded = emit.allocate("maps", DType.i64, _MOST_MAPS * _MAP_WORDS)
    narrow = emit.allocate("narrow", DType.i32, tensor_map.WORDS)
    maps = emit.define("maps", emit.load(launch.words, abi.MAPS))
    first = abi.GEOMETRY_WORDS + maps * tensor_map.WORDS
    with emit.loop(maps) as number:
        start = abi.GEOMETRY_WORDS + number * tensor_map.WORDS
        with emit.loop(tensor_map.WORDS) as at:
            emit.store(narrow, at, emit.load(launch.words, start + at))
        buffer = emit.load(
            launch.words, first + emit.define("input", emit.load(launch.words, start + tensor_map.INPUT))
        )
        emit.store(pointers, number, target := emit.address(encoded, number * _MAP_WORDS))
        tensor = (
            target,
            emit.load(narrow, tensor_map.TYPE),
            emit.load(narrow, tensor_map.RANK),
            emit("add", buffer, emit.load(launch.words, start + tensor_map.OFFSET)),
            emit.address(launch.words, start + tensor_map.DIMS),
            emit.address(launch.words, start + tensor_map.STRIDES),
        )
        plain, promotion = (emit.value(mode, DType.i32) for mode in (0, _PROMOTE_128))
        modes = plain, emit.load(narrow, tensor_map.SWIZZLE), promotion, plain
        steps = emit.address(narrow, tensor_map.STEPS)
        with emit.when(emit("eq", emit.load(narrow, tensor_map.IM2COL), 0)):
            emit.runtime("tiled", *tensor, emit.address(narrow, tensor_map.BOX), steps, *modes)
        with emit.otherwise():
            corners = [emit.address(narrow, at) for at in (tensor_map.LOWER, tensor_map.UPPER)]
            box = [emit.load(narrow, tensor_map.BOX + at) for at in range(2)]
            emit.runtime("im2col", *tensor, *corners, *box, steps, *modes)
    emit.point_at_arguments(launch, first, pointers, maps)
    return pointers
