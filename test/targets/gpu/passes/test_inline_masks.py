import numpy as np
from passes.rewriting import assert_keeps, assert_rewrites

import anyshape
from anyshape.api.model import build_of
from anyshape.ops import Fused
from anyshape.targets.gpu.passes.inline_masks import inline_masks

ATTEND = """%y = attention[(score: f32[], extra0: f32[]) {
  %0 = pointwise[add](score, extra0)
  return %0
}](q, k, k, %mask)"""


def test_a_causal_mask_with_padding_becomes_part_of_the_score():
    assert_rewrites(
        inline_masks,
        before=f"""
        main(q: f32[m, 8], k: f32[n, 8], bias: f32[1, n]) {{
          %0 = iota[m]()
          %1 = reshape[[m, 1]](%0)
          %rows = broadcast[[m, n]](%1)
          %2 = iota[n]()
          %3 = reshape[[1, n]](%2)
          %keys = broadcast[[m, n]](%3)
          %seen = pointwise[le](%keys, %rows)
          %4 = pointwise[neg](bias)
          %biases = broadcast[[m, n]](%4)
          %5 = constant[-10000.0](): f32[1, 1]
          %low = broadcast[[m, n]](%5)
          %mask = pointwise[where](%seen, %biases, %low)
          {ATTEND}
          return %y
        }}""",
        after="""
        main(q: f32[m, 8], k: f32[n, 8], bias: f32[1, n]) {
          %0 = iota[m]()
          %1 = reshape[[m, 1]](%0)
          %rows = broadcast[[m, n]](%1)
          %2 = iota[n]()
          %3 = reshape[[1, n]](%2)
          %keys = broadcast[[m, n]](%3)
          %4 = pointwise[neg](bias)
          %biases = broadcast[[m, n]](%4)
          %y = attention[(score: f32[], extra0: i64[], extra1: i64[], extra2: f32[]) {
            %0 = pointwise[le](extra0, extra1)
            %1 = constant[-10000.0](): f32[]
            %2 = pointwise[where](%0, extra2, %1)
            %3 = pointwise[add](score, %2)
            return %3
          }](q, k, k, %keys, %rows, %biases)
          return %y
        }""",
    )


def test_a_mask_that_needs_a_stored_matrix_is_still_made_once():
    assert_keeps(
        inline_masks,
        f"""
        main(q: f32[m, 8], k: f32[n, 8], bias: f32[m, n]) {{
          %mask = pointwise[neg](bias)
          {ATTEND}
          return %y
        }}""",
    )


def test_a_bias_that_the_batch_shares_is_stored_once_and_with_its_keys_adjacent():
    program = anyshape.Program.parse(
        f"""
        main(q: f32[b, 4, n, 8], k: f32[b, 4, n, 8], table: f32[n, n, 1, 4], live: bool[b, 1, 1, n]) {{
          %0 = pointwise[tanh](table)
          %1 = transpose[[2, 3, 0, 1]](%0)
          %bias = broadcast[[b, 4, n, n]](%1)
          %live = broadcast[[b, 4, n, n]](live)
          %2 = constant[-10000.0](): f32[1, 1, 1, 1]
          %low = broadcast[[b, 4, n, n]](%2)
          %mask = pointwise[where](%live, %bias, %low)
          {ATTEND}
          return %y
        }}"""
    )
    model, rng = anyshape.compile(program, "emu:gfx942"), np.random.default_rng(0)
    stored, attention = (x for x in build_of(model).program.main.instructions if isinstance(x.op, Fused))
    assert str(stored.shape) == "f32[1, 4, n, n]"
    assert not attention.op.body.instructions[0].op.unmasked
    inputs = [rng.standard_normal(dims, "f") for dims in [(2, 4, 9, 8), (2, 4, 9, 8), (9, 9, 1, 4)]]
    inputs.append(np.arange(18).reshape(2, 1, 1, 9) < 14)
    np.testing.assert_allclose(model.run(inputs)[0], anyshape.compile(program, "ref").run(inputs)[0], atol=1e-5)
