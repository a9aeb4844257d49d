"""Run real applications on stock onnxruntime and then with the provider, and print their times and errors.

    python bench/applications.py [NAME ...] [--threads N] [--target TARGET] [--precision PRECISION]

It exits 1 if a result differs, or if anyshape took no part in one. bench/applications.txt lists the packages.
"""

import argparse
import logging
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"  # their idle threads spin

import numpy as np
import onnxruntime
from cpu_kernels import fastest, tiny_model

import anyshape.provider

EXPORTS = Path(__file__).parents[1] / ".models"
MINILM = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The ferry leaves at seven, unless the wind turns.",
    "Good morning.",
    "A compiler that treats every size as a symbol needs to run only once, however long the sentences become.",
    "She planted tomatoes, beans and two rows of onions behind the shed.",
]

# An application is a function that starts it as its users do, and returns its work. That gives arrays and texts.
Work = Callable[[], list[Any]]


def fastembed() -> Work:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    if all(model["model"] != MINILM for model in TextEmbedding.list_supported_models()):
        TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, True, ModelSource(hf=MINILM), dim=384)
    model = TextEmbedding(MINILM, cache_dir=str(EXPORTS / "fastembed"))
    return lambda: [*model.embed(SENTENCES * 4), *model.embed(SENTENCES[:1])]


def sentence_transformers() -> Work:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MINILM, backend="onnx", model_kwargs={"file_name": "onnx/model.onnx"})
    return lambda: [model.encode(SENTENCES * 4), model.encode(SENTENCES[0])]


def rapidocr() -> Work:
    from PIL import Image, ImageDraw
    from rapidocr import RapidOCR

    page = Image.new("RGB", (900, 300), "white")
    for line, text in enumerate(SENTENCES):
        ImageDraw.Draw(page).text((20, 20 + 65 * line), text[:55], "black", font_size=28)
    engine = RapidOCR(params={"Global.log_level": "error"})

    def work() -> list[Any]:
        found = engine(np.array(page))
        return [*found.txts, np.array(found.scores), found.boxes]

    return work


def exported(name: str, task: str) -> Path:
    """A model of the hub as optimum exports it."""
    from optimum.exporters.onnx import main_export

    if not (folder := EXPORTS / name.replace("/", "--")).exists():
        main_export(name, partial := folder.with_name("partial"), task=task, do_validation=False)
        partial.rename(folder)
    return folder


def optimum_classifier() -> Work:
    from optimum.onnxruntime import ORTModelForSequenceClassification
    from transformers import AutoTokenizer

    folder = exported("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "text-classification")
    model, tokenizer = ORTModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    return lambda: [model(**tokenizer(SENTENCES, padding=True, return_tensors="pt")).logits.numpy()]


def optimum_gpt2() -> Work:
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    folder = exported("distilbert/distilgpt2", "text-generation-with-past")
    model, tokenizer = ORTModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer(SENTENCES[0], return_tensors="pt")
    return lambda: tokenizer.batch_decode(model.generate(**prompt, max_new_tokens=20, pad_token_id=0))


def optimum_t5() -> Work:
    from optimum.onnxruntime import ORTModelForSeq2SeqLM
    from transformers import AutoTokenizer

    folder = exported("google-t5/t5-small", "text2text-generation-with-past")
    model, tokenizer = ORTModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    prompts = tokenizer([f"translate English to German: {x}" for x in SENTENCES], padding=True, return_tensors="pt")
    return lambda: tokenizer.batch_decode(model.generate(**prompts, max_new_tokens=30))


def optimum_whisper() -> Work:
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    folder = exported("openai/whisper-tiny", "automatic-speech-recognition-with-past")
    model, processor = ORTModelForSpeechSeq2Seq.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    features = processor(speech(), sampling_rate=16000, return_tensors="pt")
    return lambda: processor.batch_decode(model.generate(**features, language="en", max_new_tokens=60))


def faster_whisper_vad() -> Work:
    from faster_whisper import vad

    audio = np.tile(np.pad(speech(), (0, 40000)), 4)
    vad.get_vad_model.cache_clear()
    model = vad.get_vad_model()

    def work() -> list[Any]:
        return [model(audio[: len(audio) // 512 * 512].copy())]

    return work


def piper() -> Work:
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", file) for file in (name, f"{name}.json")))
    config = SynthesisConfig(noise_scale=0, noise_w_scale=0)  # the two draw different random numbers
    return lambda: [chunk.audio_float_array for chunk in voice.synthesize(" ".join(SENTENCES), config)]


@cache
def speech() -> np.ndarray:
    """The sentences as piper says them, at 16 kHz."""
    samples = np.concatenate(piper()())
    return np.interp(np.arange(0, len(samples), 22050 / 16000), np.arange(len(samples)), samples).astype(np.float32)


APPLICATIONS = {
    start.__name__.replace("_", "-"): start
    for start in (
        *(fastembed, sentence_transformers, rapidocr, faster_whisper_vad, piper),
        *(optimum_classifier, optimum_gpt2, optimum_t5, optimum_whisper),
    )
}


class Tally(logging.Handler):
    """Counts the subgraphs that anyshape takes, and shows its warnings."""

    subgraphs = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.subgraphs += record.getMessage().startswith("anyshape takes")
        if record.levelno >= logging.WARNING:
            print(record.getMessage(), file=sys.stderr)


def distance(ours: list[Any], theirs: list[Any]) -> float:
    """The largest relative L2 error. Texts and shapes must be equal."""

    def apart(x: Any, y: Any) -> float:
        if isinstance(y, str) or x.shape != y.shape:
            return 0 if isinstance(y, str) and x == y else np.inf
        return float(np.linalg.norm(x - y) / np.linalg.norm(y))

    return np.max(list(map(apart, ours, theirs))) if len(ours) == len(theirs) > 0 else np.inf


def limit_threads(count: int) -> None:
    """Overrule the thread count of every session, for both sides."""
    construct = onnxruntime.InferenceSession.__init__

    def limited(session: Any, model: Any, sess_options: Any = None, *rest: Any, **named: Any) -> None:
        sess_options = sess_options or onnxruntime.SessionOptions()
        sess_options.intra_op_num_threads = count
        construct(session, model, sess_options, *rest, **named)

    onnxruntime.InferenceSession.__init__ = limited


def compare(name: str, options: dict[str, str], rounds: int, clock: Callable[[], float]) -> bool:
    def timed(action: Callable[[], Any]) -> tuple[Any, float]:
        start = clock()
        return action(), clock() - start

    def started() -> tuple[Work, list[Any]]:
        work = APPLICATIONS[name]()
        return work, work()

    anyshape.provider.register()
    started()  # so that neither side pays for the imports and the downloads
    (theirs, expected), their_start = timed(started)
    log = logging.getLogger("anyshape")
    log.handlers, log.propagate = [tally := Tally()], False
    log.setLevel(logging.INFO)
    anyshape.provider.register(everywhere=True, **options)
    (ours, results), our_start = timed(started)
    times: dict[Work, list[float]] = {ours: [], theirs: []}
    for _ in range(rounds):
        for work in times:
            time.sleep(0.3)  # for the other's threads to stop spinning
            times[work].append(timed(work)[1])
    our_time, their_time = map(statistics.median, times.values())
    error = distance(results, expected)
    print(
        f"| {name} | {1e3 * our_time:.1f} | {1e3 * their_time:.1f} | {their_time / our_time:.2f}× | {error:.0e} "
        f"| {tally.subgraphs} | {our_start:.1f} | {their_start:.1f} |",
        flush=True,
    )
    return bool(tally.subgraphs and error <= (5e-2 if options.get("precision") else 1e-3))


def call_cost(options: dict[str, str]) -> None:
    source, inputs = tiny_model()
    anyshape.provider.register(everywhere=True, **options)
    session, model = onnxruntime.InferenceSession(source), anyshape.compile(source, **options)
    calls = (lambda: session.run(None, inputs), lambda: model.run(inputs))
    through, direct = fastest([lambda call=call: [call() for _ in range(100)] for call in calls])
    print(
        f"\nOne call of a tiny model: {1e4 * through:.1f} µs through the provider, {1e4 * direct:.1f} µs by model.run"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="name", default=list(APPLICATIONS), help=", ".join(APPLICATIONS))
    parser.add_argument("--threads", type=int, help="for every session; with 1, the times are CPU times")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--target", default="auto")
    parser.add_argument("--precision")
    given = parser.parse_args()
    if unknown := set(given.names) - APPLICATIONS.keys():
        parser.error(f"there is no application {unknown.pop()}; there are {', '.join(APPLICATIONS)}")
    if given.threads:
        limit_threads(given.threads)
    options = {"target": given.target, "precision": given.precision}
    clock = time.process_time if given.threads == 1 else time.perf_counter
    print("| Application | anyshape, ms | onnxruntime, ms | Speed | Error | Subgraphs | Start, s | onnxruntime's, s |")
    print("|---|---|---|---|---|---|---|---|")
    failed = [name for name in given.names if not compare(name, options, given.rounds, clock)]
    call_cost(options)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
