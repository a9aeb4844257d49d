"""Run every NVIDIA kernel variant of some built-in verify programs at odd sizes, whatever it would cost.

    compute-sanitizer --tool memcheck --report-api-errors no python bench/gpu_variants.py [PROGRAM ...]
    compute-sanitizer --tool racecheck python bench/gpu_variants.py [PROGRAM ...]

With no names it takes a program of each kernel family. It exits 1 if a result differs from the reference's.
API errors are left out because cuda-bindings probes the driver with calls that may fail.
"""

import dataclasses
import sys

import anyshape
from anyshape.compiler import symbolic as sym
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.gpu.codegen import costs
from anyshape.targets.gpu.kernels import variants
from anyshape.targets.gpu.kernels.attention import attention_mma
from anyshape.targets.gpu.kernels.gemm import gemm_wgmma, wgmma_tiles
from anyshape.targets.gpu.kernels.loops import split_rows
from anyshape.targets.plan import abi
from anyshape.verify.harness import Harness, chosen_kernels
from anyshape.verify.programs import PROGRAMS

FAMILIES = """
    linear_gelu_k1096_n40_f16 linear_gelu_k128_n192_f16 conv_c64_o64_taps3_f16 dot_of_unknown_sizes_f16
    dot_of_unknown_sizes_f32 attention_with_padding_head64_f16 causal_attention_head80_f16 attention_head13_f16
    attention_head32_f32 conv_c32_o32_taps3_groups32_f16 softmax_axis2_f16 softmax_axis1_f32 pointwise_chain_f16
    residual_layer_norm_width768_f16 cumulative_sum_f32 scatter_elements_add_f32 top_k_largest1_f32
    dot_of_normed_rows_rms_k1160_to_fp16 gated_mlp_f16 grouped_attention_with_cache_head64_f16 scatter_rows_none_f16
    add_transposed_f32 resize_linear_f16 max_pool_f16 conv_c5_o7_taps3_f16
""".split()  # noqa: SIM905
SIZES = {"batch": [1, 3, 1, 2, 1], "side": [1, 7, 9, 4, 13], "length": [1, 63, 65, 128, 257]}
FORCED = 1000


def make_forcible(discount: int) -> dict[str, object]:
    """From now on compile every variant, and divide the cost of each site's Nth where there are `FORCED + N` units.

    The dict fills with the work of each group that has a shortlist.
    """
    works, drafts_of, seen = {}, variants.variants, []

    def keep_all(candidates):
        return lambda work, *card: seen.append(work) or [x for x in candidates if x.suits(work, *card)]

    def forcible(name, *rest):
        drafts, fixed = [], {UNITS: costs.TYPICAL_UNITS}
        for at, draft in enumerate(drafts_of(name, *rest), FORCED):
            cost, workspace = (sym.substitute(x, fixed) for x in (draft.cost, draft.workspace))
            first, *later = (tuple(sym.substitute(x, fixed) for x in own) for own in (draft.geometry, *draft.later))
            cost = sym.minimum(cost, cost // discount + (1 << 40) * sym.maximum(UNITS - at, at - UNITS))
            drafts.append(
                dataclasses.replace(draft, cost=cost, geometry=first, later=tuple(later), workspace=workspace)
            )
        works.update({name: seen.pop()} if seen else {})
        return drafts

    gemm_wgmma.shortlist, attention_mma.shortlist = keep_all(wgmma_tiles.TILES), keep_all(attention_mma.BLOCKS)
    variants.variants = forcible
    return works


def check(name: str) -> bool:
    program, precision = anyshape.parse_onnx(PROGRAMS[name].onnx()), PROGRAMS[name].precision
    model, harness = anyshape.compile(program, "gpu:sm_90", precision=precision), Harness.of(program, precision)
    executable, kinds, ran, right = model._executable, harness.space._kinds, set(), True
    for column in range(5):
        sizes, seen = harness.space.near({x: SIZES[kind][column] for x, kind in kinds.items()}), set()
        expected = harness.reference.run(inputs := harness.feeds.at(sizes, 0))
        for number in range(max(len(launch.kernels) for launch in model.launches)):
            executable.units = FORCED + number
            if (kernels := frozenset(chosen_kernels(model, sizes))) not in seen:
                executable.runner._blank[abi.UNITS], executable.runner.frames = executable.units, {}
                seen.add(kernels)
                ran |= kernels
                for difference in harness.differences(model.run(inputs), expected, model.outputs):
                    if difference.fault:
                        print(name, sizes, *(kernel.name for kernel in kernels), difference)
                        right = False
    ran |= {launch.kernels[0] for launch in model.launches if len(launch.kernels) == 1}
    print(f"{name}: {len(ran)} of {len(model._build.kernels)} kernels ran", flush=True)
    return right


if __name__ == "__main__":
    make_forcible(1 << 32)
    split_rows._LONG_ALONG = split_rows._LONG_ACROSS = 2  # these sizes are small
    sys.exit(not all([check(name) for name in sys.argv[1:] or FAMILIES]))  # noqa: C419
