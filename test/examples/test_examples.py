"""The examples run as written. MiniLM is the published model; the image and text models are small stand-ins."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import check_tagger, onnx_model, tagger, tagger_inputs

import anyshape

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name, *packages):
    for package in packages:
        pytest.importorskip(package)
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.mark.needs("hub")
def test_similarity_puts_the_paraphrase_first(capsys):
    main = example("similarity", "tokenizers")["main"]
    main("How do I bake bread?", "The train is late", "A recipe for a sourdough loaf")
    (high, first), (low, _) = (line.split("  ") for line in capsys.readouterr().out.splitlines())
    assert "sourdough" in first and float(high) > 0.4 > 0.2 > float(low)


@pytest.mark.needs("hub")
def test_classify_takes_each_image_at_its_own_size(tmp_path, capsys):
    image = pytest.importorskip("PIL.Image")
    graph = "(float[1, 3, 224, 224] x) => (float[1, 3] y) { means = GlobalAveragePool(x) y = Flatten(means) }"
    onnx.save(onnx_model(graph), model := tmp_path / "strongest_colour.onnx")
    image.new("RGB", (30, 17), "red").save(red := tmp_path / "red.png")
    image.new("RGB", (224, 896), "lime").save(green := tmp_path / "green.png")
    example("classify")["main"](model, red, green)
    first, second = capsys.readouterr().out.splitlines()
    assert "(30×17): tench" in first and "(112×448): goldfish" in second  # ImageNet's classes 0 and 1


def test_generate_feeds_the_cache_back():
    """The stand-in's next token is the sum of all the tokens so far, which it can know only from its cache."""
    proto = onnx_model(
        """(int64[1, seq] input_ids, int64[1, total] attention_mask, int64[1, seq] position_ids,
            float[1, 1, past, 1] past_ids) => (float[1, 1, 100] logits, float[1, 1, ?, 1] present_ids) {
            ids = Cast<to = 1>(input_ids)
            column = Unsqueeze(ids, outer)
            present_ids = Concat<axis = 2>(past_ids, column)
            sum = ReduceSum<keepdims = 0>(present_ids, two)
            gap = Sub(sum, vocabulary)
            distance = Abs(gap)
            logits = Mul(distance, steep)
        }""",
        outer=np.int64([1, 3]),
        two=np.int64([2]),
        steep=np.float32(-100),
        vocabulary=np.arange(100, dtype=np.float32),
    )
    generate = example("generate", "tokenizers", "huggingface_hub")["generate"]
    model = anyshape.compile(proto, "cpu", state="auto")
    assert list(generate(model, [1, 2], 48, np.random.default_rng(0))) == [3, 6, 12, 24]


def test_generate_samples_by_the_softmax():
    script, rng = example("generate", "tokenizers", "huggingface_hub"), np.random.default_rng(0)
    logits = np.full(100, -50.0)
    logits[[7, 9]] = script["TEMPERATURE"] * np.log([3, 1])
    counts = np.bincount([script["sample"](logits, rng) for _ in range(2000)])
    assert counts[7] + counts[9] == 2000 and 1400 < counts[7] < 1600


def test_cluster_runs_batches_of_any_shape_on_workers(tmp_path):
    pytest.importorskip("distributed")
    onnx.save(tagger(), tmp_path / "model.onnx")
    batches = {f"b{n}": tagger_inputs(n, 3 * n) for n in (1, 2, 5)}
    for name, inputs in batches.items():
        np.savez(tmp_path / name, **inputs)
    arguments = ["model.onnx", "results", *(f"{name}.npz" for name in batches)]
    subprocess.run([sys.executable, EXAMPLES / "cluster.py", *arguments], cwd=tmp_path, check=True, timeout=300)
    for name, inputs in batches.items():
        with np.load(tmp_path / "results" / f"{name}.outputs.npz") as outputs:
            check_tagger([outputs["scores"], outputs["odds"]], inputs)


def test_the_pass_leaves_one_exponential(capsys):
    example("write_a_pass")["main"]()
    text = capsys.readouterr().out
    assert text.count("pointwise[exp]") == 1 and text.count("the same at") == 4
