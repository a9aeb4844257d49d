"""Run every kernel variant of some built-in verify programs at odd sizes, whatever it would cost.

    compute-sanitizer --tool memcheck --report-api-errors no python bench/gpu_variants.py [PROGRAM ...]
    compute-sanitizer --tool racecheck python bench/gpu_variants.py [PROGRAM ...]

With no names it takes a program of each kernel family. It exits 1 if a result differs from the reference's.
API errors are left out because cuda-bindings probes the driver with calls that may fail.
"""

import sys

from anyshape.api.model import build_of
from anyshape.api.recipe import Recipe
from anyshape.verify.programs import PROGRAMS
from anyshape.verify.variants import pinnings, with_all_variants

FAMILIES = """
    linear_gelu_k1096_n40_f16 linear_gelu_k128_n192_f16 conv_c64_o64_taps3_f16 dot_of_unknown_sizes_f16
    dot_of_unknown_sizes_f32 attention_with_padding_head64_f16 causal_attention_head80_f16 attention_head13_f16
    attention_head32_f32 conv_c32_o32_taps3_groups32_f16 softmax_axis2_f16 softmax_axis1_f32 pointwise_chain_f16
    residual_layer_norm_width768_f16 cumulative_sum_f32 scatter_elements_add_f32 top_k_largest1_f32
    dot_of_normed_rows_rms_k1160_to_fp16 gated_mlp_f16 grouped_attention_with_cache_head64_f16 scatter_rows_none_f16
    add_transposed_f32 resize_linear_f16 max_pool_f16 conv_c5_o7_taps3_f16
""".split()  # noqa: SIM905
SIZES = {"batch": [1, 3, 1, 2, 1], "side": [1, 7, 9, 4, 13], "length": [1, 63, 65, 128, 257]}


def check(name: str, target: str = "gpu") -> bool:
    harness = PROGRAMS[name].harness(precision := PROGRAMS[name].precision)
    model = with_all_variants(Recipe.of(target, precision)).compile(harness.program)
    kinds, ran, right = harness.space._kinds, set(), True
    for column in range(5):
        sizes = harness.space.near({x: SIZES[kind][column] for x, kind in kinds.items()})
        expected = harness.reference.run(inputs := harness.feeds.at(sizes, 0))
        for kernels in pinnings(model, sizes):
            ran |= kernels
            for difference in harness.differences(model.run(inputs), expected, model.outputs):
                if difference.fault:
                    print(name, sizes, *(kernel.name for kernel in kernels), difference)
                    right = False
    print(f"{name}: {len(ran)} of {len(build_of(model).kernels)} kernels ran", flush=True)
    return right


if __name__ == "__main__":
    sys.exit(not all([check(name) for name in sys.argv[1:] or FAMILIES]))  # noqa: C419
