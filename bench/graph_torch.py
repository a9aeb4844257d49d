"""Time the Graph API's CTC loss and an LSTM's backward pass beside PyTorch's, in fp32.

    python bench/graph_torch.py TARGET [THREADS]

TARGET is cpu or gpu. Both sides get the same tensors, where the target has them, and their results are compared first.
A time is the median of calls that each wait for their result. PyTorch's is that of its fastest setting without TF32:
its own kernels, or cuDNN's or oneDNN's. With one CPU thread it is CPU time, which a busy machine disturbs less.
The exit status is 1 if any result differs.
"""

import itertools
import statistics
import sys
import time

import torch
from torch.nn import functional as F

from anyshape.graph import Graph

CTC = [(200, 32, 29, 40), (500, 16, 1024, 100)]  # time, batch, classes, label length
LSTM = [(100, 32, 256), (50, 64, 1024)]  # time, batch, and the size of both the input and the state
TOLERANCE = 5e-3  # a log-probability in the thousands is coarse in fp32
TURNS, CALLS, SECONDS = 3, 3, 0.1  # a turn has at least so many calls, and lasts at least so long


def executing(g, given, outputs, device):
    results = [torch.empty(y.get_dim(), device=device) for y in outputs]
    pack = {x: value.detach() for x, value in given.items()} | dict(zip(outputs, results))

    def run():
        g.execute(pack)
        return results

    return run


def built(describe, values, device, **options):
    g = Graph(target="gpu" if device == "cuda" else "cpu", threads=torch.get_num_threads(), **options)
    inputs = [g.tensor(x.shape, data_type=x.dtype) for x in values]
    outputs = [y.set_output(True) for y in describe(g, *inputs) if y]
    g.build()
    return executing(g, dict(zip(inputs, values)), outputs, device)


def ctc(device, steps, batch, classes, length):
    """The costs and the gradients, from activations. cuDNN takes its labels on the host, end to end."""
    x = torch.randn(steps, batch, classes, device=device, requires_grad=True)
    labels = torch.randint(1, classes, (batch, length), dtype=torch.int32)
    frames, lengths = (torch.full([batch], size, dtype=torch.int32) for size in (steps, length))
    ours = built(Graph.ctc_loss, [x, *(t.to(device) for t in (labels, frames, lengths))], device)

    def peer(labels):
        def run():
            costs = F.ctc_loss(x.log_softmax(2), labels, frames, lengths, reduction="none")
            return [costs, *torch.autograd.grad(costs.sum(), x)]

        return run

    libraries = {"cuDNN": peer(labels.flatten())} if device == "cuda" else {}
    return ours, {"native": peer(labels.long().to(device))} | libraries


def lstm(device, steps, batch, size):
    """The gradients of the input and the weights, from what a forward pass has saved."""
    module = torch.nn.LSTM(size, size, device=device)
    x, dy = torch.randn(2, steps, batch, size, device=device)
    operands = [x.requires_grad_(), *module.parameters()]

    def forward(g, x, *weights):
        return g.rnn(x, weights, "lstm", generate_reserve=True)[-1:]

    def backward(g, dy, reserve, x, *weights):
        dx, _, _, *dweights = g.rnn_backward(dy, x, weights, "lstm", reserve=reserve)
        return [dx, *dweights]

    def peer(uses_library):
        torch.backends.cudnn.enabled = torch.backends.mkldnn.enabled = uses_library
        y, _ = module(x)
        return lambda: torch.autograd.grad(y, operands, dy, retain_graph=True)

    (reserve,) = built(forward, operands, device)()
    ours = built(backward, [dy, reserve, *operands], device)
    return ours, {"native": peer(False), "cuDNN" if device == "cuda" else "oneDNN": peer(True)}


def difference(ours, theirs):
    """The largest in any result, as a share of that result's largest element."""
    return max(((a - b).abs().max() / b.abs().max()).nan_to_num(1).item() for a, b in zip(ours, theirs, strict=True))


def milliseconds(runs, wait, clock):
    """The median of each. They take turns, so that a drift in the machine's speed is shared."""
    times = {name: [] for name in runs}
    for _, (name, run) in itertools.product(range(TURNS), runs.items()):
        turn = []
        while len(turn) < CALLS or sum(turn) < SECONDS:
            start = clock()
            run()
            wait()
            turn.append(clock() - start)
        times[name] += turn
    return {name: 1000 * statistics.median(seconds) for name, seconds in times.items()}


def main(target, threads=None):
    device = {"cpu": "cpu", "gpu": "cuda"}[target]
    wait = getattr(torch, device).synchronize
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    torch.set_num_threads(int(threads or torch.get_num_threads()))
    clock = time.process_time if (device, torch.get_num_threads()) == ("cpu", 1) else time.perf_counter
    where = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} threads"
    print(f"{where}, PyTorch {torch.__version__}: milliseconds")
    errors = []
    for case, sizes in [*((ctc, row) for row in CTC), *((lstm, row) for row in LSTM)]:
        ours, peers = case(device, *sizes)
        errors.append(max(difference(ours(), peer()) for peer in peers.values()))
        times = milliseconds({"anyshape": ours, **peers}, wait, clock)
        own = times.pop("anyshape")
        listed = ", ".join(f"{name} {x:.2f}" for name, x in times.items())
        ratio = min(times.values()) / own
        print(
            f"{case.__name__:5}{sizes!s:22} anyshape {own:.2f}, {listed}: {ratio:.2f}×, within {errors[-1]:.0e}",
            flush=True,
        )
    return int(max(errors) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
