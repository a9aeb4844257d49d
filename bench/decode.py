"""Time decoding with state, one token a step, beside the peer.

    python bench/decode.py gpu [--net llama_1b] [--past 1024] [--batch 1 16] [--no-peer]
    python bench/decode.py cpu smollm2_dynamo.onnx [--past 2048] [--batch 1] [--threads N]

gpu: a decoder of wide/nets.py in fp16, with data on the device. The peer is that of wide/wide.py, which is compiled
     for one length. "advancing" is the median step as the cache grows from --past, and "repeated" stays there.
cpu: a decoder of zoo.py in fp32, in turns with onnxruntime. "floor" is the time that the weights and the cache take
     at the rate at which the same threads sum a large array.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.insert(0, str(Path(__file__).parent / "wide"))

import numpy as np
import wide
import zoo

import anyshape
from anyshape.api.model import build_of
from anyshape.api.recipe import Recipe
from anyshape.compiler.pipeline import run_passes
from anyshape.targets.plan.abi import stored_constants

STEPS, PEER_SECONDS = 64, 600
STARTED = time.perf_counter()


def milliseconds(call, *arguments, **keywords):
    start = time.perf_counter()
    call(*arguments, **keywords)
    return (time.perf_counter() - start) * 1e3


def doing(what):
    print(f"[{time.perf_counter() - STARTED:5.1f} s] {what}", file=sys.stderr, flush=True)


def exported(net, folder):
    """The network's ONNX file, and the input for each output but the first.

    PyTorch's exporter serialises the weights three times over, which takes minutes for a billion. So the matrices are
    traced as inputs, and are then written once, as external data.
    """
    import onnx
    from nets import Call

    module, count = net.module.requires_grad_(False), len(net.axes)
    matrices = [x for x in module.parameters() if x.dim() > 1]
    bare = net._replace(
        module=Call(None, lambda _, *inputs: module(*inputs[:count])),
        make=lambda *size: (*net.make(*size), *matrices),
        axes=net.axes + [{}] * len(matrices),
    )
    model = onnx.load(path := wide.export(bare, Path(folder) / "model.onnx"))
    graph = model.graph
    with open(path.with_name("weights"), "wb") as file:
        for port, x in zip(graph.input[count:], matrices, strict=True):
            tensor = graph.initializer.add(name=port.name, dims=x.shape, data_type=port.type.tensor_type.elem_type)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": "weights", "offset": file.tell(), "length": x.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            x.numpy().tofile(file)
    del graph.input[count:]
    onnx.save(model, path)
    return path, {y.name: x.name for y, x in zip(graph.output[1:], graph.input[3:], strict=True)}


def compiled(path, pairs, target="gpu"):
    """As `anyshape.compile` would give it, less what saving needs, which reads and writes all the weights again."""
    recipe, program = Recipe.of(target, "fp16", keep_io_types=False).with_state(pairs), anyshape.parse_onnx(path)
    doing("running the passes")
    program = run_passes(program, recipe.passes)
    doing("compiling the kernels")
    return recipe.build(program)


def gpu_case(model, net, inputs):
    """A line of figures, and the profile of a step. A run with no stream waits for the card."""
    import torch

    want = wide.leading(net.module.cuda()(*wide.on_gpu(inputs, torch.float32)))
    ids, mask, positions = wide.on_gpu(inputs[:3], torch.half)
    (batch, total), state = mask.shape, model.new_state()
    for name, x in zip(state, inputs[3:], strict=True):
        state[name] = x.half().numpy()
    steps = [[ids, mask.new_ones(batch, total + step), positions + step] for step in range(STEPS)]
    out = [torch.from_dlpack(y).clone() for y in model.run(steps[0], state=state)]
    error = wide.distance(out[0], want)

    def from_past(steps):
        state.truncate(total - 1)
        return [milliseconds(model.run, step, out=out, state=state) for step in steps]

    advancing = statistics.median(from_past(steps))
    repeated = statistics.median(from_past(steps[:1])[0] for _ in range(STEPS))
    kernels = wide.profile(lambda: from_past(steps[:1]))
    return f"advancing {advancing:.3f} ms, repeated {repeated:.3f} ms, error {error:.1e}", kernels


def on_gpu(args):
    doing("importing PyTorch")
    import torch

    doing(f"building {args.net}")
    with torch.device("cuda"):  # where drawing a billion weights takes no time
        net, _ = wide.build("nets", args.net)
    net.module.cpu()
    doing("exporting it")
    with tempfile.TemporaryDirectory() as folder:
        model = compiled(*exported(net, folder))
    cases = {}
    for batch in args.batch:
        doing(f"timing batch {batch}")
        inputs = cases[batch, 1, args.past] = net.make(batch, 1, args.past)
        figures, kernels = gpu_case(model, net, inputs)
        print(f"{args.net} batch {batch} past {args.past}: {figures}", flush=True)
        for name, launches, microseconds in kernels:
            print(f"  {microseconds:6} us {launches:4} x {name}", flush=True)
    if not args.no_peer:
        doing(f"compiling with PyTorch, for up to {PEER_SECONDS} s; --no-peer leaves that out")
        limits = argparse.Namespace(deadline=time.time() + PEER_SECONDS, names=[args.net])
        for row in wide.peer_rows(net, cases, limits, contextlib.nullcontext):
            print(f"PyTorch batch {row['size'][0]}: {row['peer']:.3f} ms, the best of {', '.join(row['modes'])}")


def bytes_per_millisecond(threads):
    parts = [np.ones((1 << 27) // threads, np.int64) for _ in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        return 8 * (1 << 27) / min(milliseconds(lambda: list(pool.map(np.sum, parts))) for _ in range(5))


def on_cpu(args):
    import onnxruntime

    doing(f"loading {args.model.name} on both sides")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = args.threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(str(args.model), options, providers=["CPUExecutionProvider"])
    model = anyshape.compile(args.model, "cpu", threads=args.threads, state="auto")
    constants = [x.value for x in stored_constants(build_of(model).program.main)]
    weights = sum(x.nbytes for x in constants if x.ndim > 2)  # the packed ones: a step reads one row of the embedding
    for batch in args.batch:
        feeds, state = zoo.feeds(args.model.stem, (batch, 1, args.past)), model.new_state()
        for name in state:
            state[name] = feeds[name]
        given, ours, theirs = {port.name: feeds[port.name] for port in model.inputs}, [], []
        error = np.abs(model.run(given, state=state)[0] - session.run(None, feeds)[0]).max()
        for _ in range(STEPS // 4):
            state.truncate(args.past)
            ours.append(milliseconds(model.run, given, state=state))
            theirs.append(milliseconds(session.run, None, feeds))
        floor = (weights + sum(feeds[name].nbytes for name in state)) / bytes_per_millisecond(args.threads)
        print(
            f"{args.model.stem} batch {batch} past {args.past}: {statistics.median(ours):.1f} ms, onnxruntime",
            f"{statistics.median(theirs):.1f} ms, floor {floor:.1f} ms, largest difference {error:.1e}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    devices = parser.add_subparsers(required=True)
    gpu, cpu = devices.add_parser("gpu"), devices.add_parser("cpu")
    gpu.add_argument("--net", default="llama_1b")
    gpu.add_argument("--no-peer", action="store_true")
    cpu.add_argument("model", type=Path)
    cpu.add_argument("--threads", type=int, default=2)
    for device, run, past, batch in ((gpu, on_gpu, 1024, [1, 16]), (cpu, on_cpu, 2048, [1])):
        device.add_argument("--past", type=int, default=past)
        device.add_argument("--batch", type=int, nargs="+", default=batch)
        device.set_defaults(run=run)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
