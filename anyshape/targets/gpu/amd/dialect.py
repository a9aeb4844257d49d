"""HIP's C interface, as the native launcher calls it."""

from __future__ import annotations

from anyshape.compiler.dtype import DType
from anyshape.targets.codegen.emitter import ValueLike
from anyshape.targets.codegen.ir import Pointer, Value
from anyshape.targets.gpu.abi import GEOMETRY_WORDS, GRID_X, GRID_Y, SHARED, THREADS
from anyshape.targets.gpu.runtime.launcher import MOST_ARGUMENTS, STREAM, Calls, Dialect, LaunchWords

OUT_OF_MEMORY = 2  # hipErrorOutOfMemory
COPY_DEFAULT = 4  # hipMemcpyDefault: the addresses tell the direction


def _arguments(emit: Calls, launch: LaunchWords) -> Pointer:
    pointers = emit.allocate("arguments", DType.i64, MOST_ARGUMENTS)
    emit.point_at_arguments(launch, GEOMETRY_WORDS, pointers)
    return pointers


class _Hip(Dialect):
    copy_kind = (COPY_DEFAULT,)

    def __init__(self) -> None:
        self.functions = {
            "current": "hipGetDevice",
            "make_current": "hipSetDevice",
            "record_event": "hipEventRecord",
            "wait_event": "hipStreamWaitEvent",
            "copy": "hipMemcpyAsync",
            "synchronize": "hipStreamSynchronize",
            "launch_graph": "hipGraphLaunch",
            "launch": "hipModuleLaunchKernel",
            "update": "hipGraphExecKernelNodeSetParams",
        }

    def start(self, emit: Calls, launch: LaunchWords) -> None:
        x, y, threads, shared = (
            emit.cast(emit.load(launch.words, at), DType.i32) for at in (GRID_X, GRID_Y, THREADS, SHARED)
        )
        one = emit.value(1, DType.i32)
        geometry = (x, y, one, threads, one, one, shared)
        emit.runtime("launch", launch.function, *geometry, emit.word(STREAM), _arguments(emit, launch), 0)

    def update(self, emit: Calls, launch: LaunchWords, executable: Value, node: Value) -> None:
        x, y, threads, shared = (emit.load(launch.words, at) for at in (GRID_X, GRID_Y, THREADS, SHARED))
        # hipKernelNodeParams, word by word. A dim3 is three 32-bit numbers and, here, four bytes of padding.
        block, grid = emit("or", threads, 1 << 32), emit("or", x, emit("shl", y, 32))
        arguments = emit.address(_arguments(emit, launch))
        words: list[ValueLike] = [block, 1, 0, launch.function, grid, 1, arguments, shared]
        parameters = emit.allocate("parameters", DType.i64, len(words))
        for at, word in enumerate(words):
            emit.store(parameters, at, word)
        emit.runtime("update", executable, node, parameters)


HIP = _Hip()
