"""Time attention on an NVIDIA GPU beside PyTorch's cuDNN back end.

    python bench/gpu_attention.py [HEAD ...] [--variants]

fp16, 16 heads and 16,384 tokens in all. Each head size is compiled once with a causal mask and once without, for any
batch and length. Causal counts half the work. Every result is checked against fp32 first.
"""

import argparse
import os
import statistics
import sys
import time
from multiprocessing import get_context

import onnx

import anyshape
from anyshape.api.model import executable_of
from anyshape.api.recipe import Recipe
from anyshape.verify.variants import with_all_variants

HEADS, TOKENS, LENGTHS, TRAIN = 16, 16384, (512, 4096), 10


def compiled(head: int, causal: bool, variants: bool) -> anyshape.Model:
    dims = f"float16[batch, {HEADS}, seq, {head}]"
    graph = onnx.parser.parse_model(f"""<ir_version: 11, opset_import: ["": 23]>
        attention ({dims} q, {dims} k, {dims} v) => ({dims} y)
        {{ y = Attention<is_causal = {int(causal)}>(q, k, v) }}""")
    if variants:
        return with_all_variants(Recipe.of("gpu")).compile(anyshape.parse_onnx(graph))
    return anyshape.compile(graph, "gpu")


def fill_cache(*arguments) -> None:
    compiled(*arguments)


def milliseconds(call) -> float:
    """Of one call in a train, by the device's clock."""
    import torch

    times = []
    for _ in range(7):
        time.sleep(0.02)  # the card's power limit would otherwise slow whichever side runs later
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        call()
        start.record()
        for _ in range(TRAIN):
            call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / TRAIN)
    return statistics.median(times[2:])


def case(model: anyshape.Model, head: int, causal: bool, length: int, variants: bool) -> float:
    import torch
    from gpu_peer import replayed
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention as attend

    inputs = [torch.randn(TOKENS // length, HEADS, length, head, device="cuda").half() for _ in range(3)]
    wanted, out = attend(*(x.float() for x in inputs), is_causal=causal), [torch.empty_like(inputs[0])]
    work, stream = 4e-9 * TOKENS * HEADS * length * head / (1 + causal), torch.cuda.current_stream()

    def our_rate() -> float:
        out[0].fill_(torch.nan)
        error = (model.run(inputs, out=out)[0] - wanted).norm() / wanted.norm()
        return work / milliseconds(lambda: model.run(inputs, out=out, stream=stream)) if error < 2e-3 else float("nan")

    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        peer = work / milliseconds(replayed(lambda: attend(*inputs, is_causal=causal)))
    ours = our_rate()
    print(f"| {head} | {length} | {'causal' * causal} | {ours:.0f} | {peer:.0f} | {ours / peer:.2f} |", flush=True)
    costs = executable_of(model).costs
    for kernel in model.launches[-1].kernels if variants else ():
        if kernel.variant.startswith("attention_wgmma"):
            costs.pin([kernel])
            print(f"  {kernel.variant.partition('/')[2]} {our_rate():.0f}", end="", flush=True)
    costs.pin([])
    print(end="\n" * variants)
    return ours / peer


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("heads", nargs="*", type=int, default=[40, 64, 80, 128, 256])
    parser.add_argument("--variants", action="store_true", help="time each of the warp-specialised variants too")
    args = parser.parse_args()
    jobs = [(head, causal, args.variants) for head in args.heads for causal in (False, True)]
    with get_context("spawn").Pool(min(len(jobs), os.cpu_count())) as pool:
        pool.starmap(fill_cache, jobs)
    print("| Head | Keys | Mask | anyshape, TFLOP/s | cuDNN | Ratio |\n|---|---|---|---|---|---|")
    ratios = []
    for head, causal, variants in jobs:
        model = compiled(head, causal, variants)
        ratios += [case(model, head, causal, length, variants) for length in LENGTHS]
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")
    return int(any(x != x for x in ratios))


if __name__ == "__main__":
    sys.exit(main())
