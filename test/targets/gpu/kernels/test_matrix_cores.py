"""The matrix-core templates, on the emulator: every tile, every layout of the operands, and their use of LDS."""

import itertools
import os
from unittest import mock

import numpy as np
import pytest
from models import normal, onnx_model
from targets.gpu.raw_kernels import run_kernel

import anyshape
from anyshape.api.model import build_of, executable_of
from anyshape.api.recipe import Recipe
from anyshape.targets.gpu.cards import CARDS, find_card
from anyshape.targets.gpu.codegen import source
from anyshape.targets.gpu.kernels.gemm import gemm_matrix

pytestmark = pytest.mark.needs("g++")

PRODUCTS = onnx_model("""
(float[b, m, k] a, float[b, k, m] at, float[b, k, n] w, float[b, n, k] wt) => (float[] straight, float[] transposed) {
    w2 = Transpose<perm = [0, 2, 1]>(wt)
    straight = MatMul(a, w2)
    a2 = Transpose<perm = [0, 2, 1]>(at)
    transposed = MatMul(a2, w)
}""")


def kernel_names(model):
    return {kernel.name for site in model.launches for kernel in site.kernels}


def compile_with_one_tile(card, precision, tile, **dims):
    """Any other kernel of the products is left out."""
    tilings = gemm_matrix._tilings
    with mock.patch.object(gemm_matrix, "_tilings", lambda *x: [t for t in tilings(*x) if str(t) == str(tile)]):
        model = Recipe.of(f"emu:{card}", precision).compile(anyshape.parse_onnx(PRODUCTS, dims=dims))
    executable_of(model).costs.pin(x for x in build_of(model).kernels if x.variant.startswith("gemm_matrix"))
    return model


def products_are_exact(model, b, m, n, k):
    """Accumulators of small integers are exact in every type, in any order."""
    a, w = (np.random.default_rng(0).integers(-2, 3, dims).astype(np.float32) for dims in ((b, m, k), (b, k, n)))
    return all(np.array_equal(y, a @ w) for y in model.run([a, a.swapaxes(1, 2), w, w.swapaxes(1, 2)]))


@pytest.mark.parametrize(
    ("card", "precision", "tile"),
    [
        *((card, "fp16", tile) for card in ("gfx942", "gfx1100", "gfx1201") for tile in (32, 64, 128)),
        *(("gfx942", None, tile) for tile in (32, 64, 128)),
        *((card, "bf16", 64) for card in ("gfx908", "gfx90a", "gfx950", "gfx1100", "gfx1201")),
    ],
)
def test_each_tile_multiplies_in_each_layout(card, precision, tile):
    model = compile_with_one_tile(card, precision, tile)
    assert sum(name.endswith(f"_{CARDS[card].matrix}_{tile}") for name in kernel_names(model)) == 2
    for sizes in [(1, 1, 1, 1), (2, tile + 3, 2 * tile - 5, 77), (1, tile, tile, 272), (1, 5, 9, 0)]:
        assert products_are_exact(model, *sizes), sizes


@pytest.mark.parametrize(
    ("card", "tile"),
    [("gfx942", "256x128"), ("gfx1201", "64_split")]
    + [("gfx942", "64_split"), ("gfx1100", "128"), ("gfx1201", "128x64")] * (os.environ.get("CI") == "true"),
)
def test_the_tiles_for_aligned_rows_in_bands_and_in_shares_of_k(card, tile):
    model = compile_with_one_tile(card, "fp16", tile, k=328)
    assert any(name.endswith(f"_{tile}") for name in kernel_names(model))
    for sizes in [(3, 5, 9, 328), (1, 1100, 130, 328)]:
        assert products_are_exact(model, *sizes), sizes


@pytest.mark.parametrize(
    ("card", "right", "wrong"),
    [
        ("gfx942", "row(int) { return Shape::lane() % 16; }", "row(int) { return Shape::lane() / 4; }"),
        ("gfx1100", "row / 16 * 16 + row % 2 * 8 + row % 16 / 2", "row"),
        ("gfx1201", "2 * r + Shape::lane() / 16", "r + 2 * (Shape::lane() / 16)"),
    ],
)
def test_a_wrong_layout_does_not_cancel_out(monkeypatch, card, right, wrong):
    header = source.header
    assert right in header(f"amd/atom_{CARDS[card].matrix}")
    monkeypatch.setattr(source, "header", lambda name: header(name).replace(right, wrong))
    assert not products_are_exact(compile_with_one_tile(card, "fp16", 32), 1, 32, 32, 32)


def test_a_card_with_no_matrix_cores_gets_fma_kernels():
    model = anyshape.compile(PRODUCTS, "emu:gfx1030", precision="fp16")
    assert any("_fma" in name for name in kernel_names(model))
    assert products_are_exact(model, 2, 70, 45, 77)


@pytest.mark.parametrize(
    ("name", "matrix"),
    [("gfx941", "mfma"), ("gfx1031", None), ("gfx1154", "wmma"), ("gfx1202", "wmma12"), ("sm_110", "mma")],
)
def test_an_unknown_card_gets_its_familys_kernels(name, matrix):
    with pytest.warns(UserWarning, match=f"{name} is not a known card"):
        card = find_card(name)
    assert (card.name, card.matrix, card.wgmma, card.dependent_launch) == (name, matrix, False, name == "sm_110")


def test_an_unknown_card_gets_fma_kernels_and_a_warning():
    with pytest.warns(UserWarning, match="gfx906 is not a known card"):
        model = anyshape.compile(PRODUCTS, "emu:gfx906")
    assert any("_fma" in name for name in kernel_names(model))
    assert products_are_exact(model, 2, 70, 45, 77)


@pytest.mark.parametrize(
    ("card", "precision", "d", "e", "tolerance"),
    [
        ("gfx942", None, 20, 72, 1e-5),
        ("gfx942", "fp16", 64, 64, 3e-3),
        ("gfx90a", "bf16", 80, 24, 3e-2),
        ("gfx1100", "fp16", 40, 64, 3e-3),
        ("gfx1100", "bf16", 128, 128, 3e-2),
        ("gfx1201", "fp16", 64, 36, 3e-3),
    ],
)
def test_attention_with_a_mask_in_each_layout(card, precision, d, e, tolerance):
    graph = onnx_model(
        f"""(float[2, m, {d}] q, float[2, n, {d}] k, float[2, {d}, n] kt, float[2, n, {e}] v, float[2, {e}, n] vt,
             float[m, n] mask) => (float[] y0, float[] y1) {{
            k0 = Transpose<perm = [0, 2, 1]>(k)
            v1 = Transpose<perm = [0, 2, 1]>(vt)
            s0 = MatMul(q, k0)    t0 = Add(s0, mask)    p0 = Softmax(t0)    y0 = MatMul(p0, v)
            s1 = MatMul(q, kt)    t1 = Add(s1, mask)    p1 = Softmax(t1)    y1 = MatMul(p1, v1)
        }}"""
    )
    model = anyshape.compile(graph, f"emu:{card}", precision=precision)
    kernels = [x for x in build_of(model).kernels if x.variant.startswith("attention_matrix")]
    variants = {x.variant for x in kernels}
    assert len(kernels) == 2 * len(variants) > 0
    for variant, (m, n) in itertools.product(variants, [(1, 1), (17, 64), (70, 150)]):
        executable_of(model).costs.pin(x for x in kernels if x.variant == variant)
        q, k, v = normal(2, m, d) / d**0.5, normal(2, n, d, seed=1), normal(2, n, e, seed=2)
        mask = np.where(np.arange(n) >= 2 * np.arange(m)[:, None] % n, 0, -np.inf).astype(np.float32)
        weights = np.exp(q.astype(np.float64) @ k.swapaxes(1, 2) + mask)
        for y in model.run([q, k, k.swapaxes(1, 2), v, v.swapaxes(1, 2), mask]):
            np.testing.assert_allclose(y, weights / weights.sum(-1, keepdims=True) @ v, atol=tolerance)


@pytest.mark.parametrize("card", ["gfx942", "gfx1100"])
def test_causal_attention_whose_scores_keep_rising(card):
    """Whole tiles lie inside every query's range, and the running max both lags and is raised."""
    text = "(float16[1, 1, n, 32] q, float16[1, 1, n, 32] k) => (float16[] y) { y = Attention<is_causal = 1>(q, k, k) }"
    (graph := onnx_model(text)).opset_import[0].version = 23
    model, n = anyshape.compile(graph, f"emu:{card}"), 200
    q, k = np.ones((1, 1, n, 32), "f2"), (normal(1, 1, n, 32) / 4 + np.arange(n)[:, None] / 64).astype("f2")
    weights = np.tril(np.exp(q.astype(np.float64) @ k.swapaxes(2, 3) / 32**0.5))
    kernels = [x for x in build_of(model).kernels if x.variant.startswith("attention_matrix")]
    assert len(kernels) == 2
    for kernel in kernels:
        executable_of(model).costs.pin([kernel])
        np.testing.assert_allclose(model.run([q, k])[0], weights / weights.sum(-1, keepdims=True) @ k, atol=6e-3)


# LDS serves a 16-byte access eight lanes at a time, and a 4-byte access 32 at a time. CDNA's reads group their lanes
# as Composable Kernel's "Understanding AMD GPU LDS and Bank Conflicts" lists them.
CDNA_READS = [[*range(at, at + 4), *range(at ^ 20, (at ^ 20) + 4)] for at in (0, 4, 8, 12, 32, 36, 40, 44)]
ACCESSES = """(int* reads, u32* straight, u32* transposed) {
  typedef %s T;
  constexpr int SLABS = %d, RUN = Atom<T>::RUN;
  SHARED Tile<64, SLABS> tile;
  int count = 0;
  for (int step = 0; step < Atom<T>::STEPS; ++step)
    Atom<T>::right([&](int row, int chunk) -> const Chunk& {
      const Chunk& at = tile.reader(16, SLABS - 1)(row, chunk);
      reads[count++ * WAVE + thread_id()] = &at - tile.chunks;
      return at;
    }, step);

  // Each word is written with the number of its store instruction and its lane.
  const auto trace = [&](auto carrier, u32* out, int stores) {
    for (int i = 0; i < carrier.LOADS; ++i)
      for (int j = 0; j < RUN; ++j)
        for (auto& chunk : carrier.held[i]) {
          const u32 number = (i * stores + j %% stores) * WAVE + thread_id();
          reinterpret_cast<T*>(&chunk)[j] = bit_cast<Vec<T, 4 / sizeof(T)>>(number)[0];
        }
    barrier();
    carrier.template put<Atom<T>>(tile);
    barrier();
    for (int at = 0; at < 64 * SLABS * 16; ++at) out[at] = tile.chunks[at / 4][at %% 4] & 0xffff;
  };
  trace(Carrier<T, 64, SLABS, WAVE, false, Atom<T>>(), straight, 1);
  trace(Carrier<T, 64, SLABS, WAVE, true, Atom<T>>(), transposed, RUN);
}"""


@pytest.mark.parametrize("slabs", [1, 2])
@pytest.mark.parametrize(
    ("card", "dtype"), [("gfx942", "f16"), ("gfx942", "f32"), ("gfx1100", "f16"), ("gfx1201", "f16")]
)
def test_no_group_of_lanes_meets_a_bank_twice(card, dtype, slabs):
    wave, headers = CARDS[card].wave, ["kernels/tiles", f"amd/atom_{CARDS[card].matrix}"]
    reads, straight, transposed = np.full((4, wave), -1, np.int32), *np.zeros((2, 64 * slabs * 16), np.int32)
    run_kernel(card, ACCESSES % (dtype, slabs), reads, straight, transposed, threads=wave, headers=headers)

    def meets_each_bank_once(addresses, banks):
        return (np.sort(addresses.reshape(-1, banks) % banks) == np.arange(banks)).all()

    reads = reads[reads[:, 0] >= 0]
    assert len(reads) > 0
    assert meets_each_bank_once(reads[:, CDNA_READS] if wave == 64 else reads, 8)
    for writers, banks in ((straight[::4], 8), (transposed, 32)):
        assert sorted(writers) == list(range(len(writers)))
        assert meets_each_bank_once(np.argsort(writers), banks)
