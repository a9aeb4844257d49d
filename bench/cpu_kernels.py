"""Single kernels against the machine's own limits. `bench/cpu.py DIR kernels` prints them."""

import ctypes
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import anyshape
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Symbol
from anyshape.targets.codegen import ir, native
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.cpu.codegen.vectors import Registers

GEMMS = [(64, 768, 768), (67, 1001, 517), (128, 3072, 768), (333, 768, 3072), (1024, 1024, 1024)]  # M, N, K
ROWS, COLUMNS = 32768, 1024  # 128 MiB of fp32
LANES = Registers.of(native.host()).lanes()
clock = time.perf_counter


def fastest(calls: Sequence[Callable[[], object]], rounds: int = 3, turn: float = 0.15) -> list[float]:
    """Each call's least time in seconds. The calls take turns, so that a busy spell of the machine hits them all."""
    best = [np.inf] * len(calls)
    for _ in range(rounds):
        for number, call in enumerate(calls):
            time.sleep(0.01)  # for the last one's threads to stop spinning
            end = clock() + turn
            while (start := clock()) < end:
                call()
                best[number] = min(best[number], clock() - start)
    return best


def onnx_model(text: str, inputs: dict[str, list[int | str]], weights: dict[str, np.ndarray]) -> bytes:
    """A chain of ops from input `x`. `text` lists each with its further operands, as in "MatMul w, Relu"."""
    steps = [step.split() for step in text.split(",")]
    names = ["x", *(f"y{i}" for i in range(len(steps)))]
    nodes = [helper.make_node(op, [x, *rest], [y]) for (op, *rest), x, y in zip(steps, names, names[1:])]
    ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT, dims) for name, dims in inputs.items()]
    output = helper.make_tensor_value_info(names[-1], TensorProto.FLOAT, None)
    graph = helper.make_graph(
        nodes, "bench", ports, [output], [numpy_helper.from_array(x, name) for name, x in weights.items()]
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9).SerializeToString()


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).random(shape, np.float32) - 0.5


def tiny_model() -> tuple[bytes, dict[str, np.ndarray]]:
    return onnx_model("MatMul w, Add b, Relu", {"x": ["m", 8]}, {"w": noise(8, 8), "b": noise(8)}), {"x": noise(2, 8)}


def _probes() -> native.Library:
    """`fma(p, q, n)` does 12 n vector multiply-adds. `read` sums n vectors at p, and `copy` moves them to q."""
    functions = []
    for name in ("fma", "read", "copy"):
        f, count, lane = Emitter(), Symbol("n"), ir.lane(LANES)
        p, q = ir.Pointer(DType.f32), ir.Pointer(DType.f32, writable=True)
        totals = [f.variable(f.load(p, i * LANES + lane)) for i in range(12 if name == "fma" else 4)]
        with f.loop(count if name == "fma" else count // 4) as step:
            for i, total in enumerate(totals):
                at = (4 * step + i) * LANES + lane
                if name == "fma":
                    f.assign(total, f("fma", f.read(total), 0.5, 1.0))
                elif name == "read":
                    f.assign(total, f("add", f.read(total), f.load(p, at)))
                else:
                    f.store(q, at, f.load(p, at))
        for i, total in enumerate(totals):
            f.store(q, i * LANES + lane, f.read(total))
        functions.append(f.function(f"probe_{name}", [p, q, count]))
    return native.Library(native.compile_unit(functions).binary)


def kernel_table(threads: int) -> None:
    library, workers = _probes(), ThreadPoolExecutor(threads)
    x, y = noise(ROWS, COLUMNS), noise(ROWS, COLUMNS)
    share, steps = x.size // threads // LANES, 1_000_000

    def probe(name: str, count: int) -> Callable[[], object]:
        function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(library.address(f"probe_{name}"))
        starts = [4 * LANES * share * thread for thread in range(threads)]
        return lambda: list(workers.map(lambda at: function(x.ctypes.data + at, y.ctypes.data + at, count), starts))

    rows = []

    def row(
        title: str, text: str, given: np.ndarray, weights: dict, amount: int, limit: Callable, most: int, unit: str
    ) -> None:
        model = anyshape.compile(onnx_model(text, {"x": ["m", given.shape[1]]}, weights), "cpu", threads=threads)
        out = [y] if given is x else model.run([given])
        ours, peak = fastest([lambda: model.run([given], out=out), limit], rounds=8, turn=0.08)
        rows.append((title, amount / ours / 1e9, most / peak / 1e9, unit, (unit, most)))

    print("| Kernel | Rate | The machine's limit | Share |\n|---|---|---|---|")
    for m, n, k in GEMMS:
        weights, limit = {"w": noise(k, n), "b": noise(n)}, (probe("fma", steps), 24 * LANES * steps * threads)
        row(
            f"GEMM, bias and ReLU, {m}×{n}×{k}",
            "MatMul w, Add b, Relu",
            noise(m, k),
            weights,
            2 * m * n * k,
            *limit,
            "GFLOP/s",
        )
    square = {"w": x.reshape(4096, -1)}
    row("GEMV, 128 MiB", "MatMul w", noise(1, 4096), square, x.nbytes, probe("read", share), x.nbytes, "GB/s")
    for title, text in {
        "pointwise": "Mul b, Relu",
        "softmax": "Softmax",
        "layer norm": "LayerNormalization b b",
    }.items():
        row(
            f"{title}, {ROWS}×{COLUMNS}",
            text,
            x,
            {"b": noise(COLUMNS)},
            2 * x.nbytes,
            probe("copy", share),
            2 * x.nbytes,
            "GB/s",
        )
    for title, rate, _, unit, kind in rows:  # a busy neighbour only ever lowers a probe, so its best reading counts
        ceiling = max(other[2] for other in rows if other[4] == kind)
        print(f"| {title} | {rate:.1f} {unit} | {ceiling:.1f} {unit} | {rate / ceiling:.0%} |")
    print()
