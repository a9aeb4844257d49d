"""Continue a text with SmolLM2-135M. The prompt and every later step share one compile, and the cache stays in place.

pip install huggingface_hub "tokenizers>=1"
python examples/generate.py smollm2.onnx "The capital of France is"

The model takes input_ids, attention_mask, maybe position_ids, and a cache named past*.*. It gives the logits and
present.*. Those that onnxruntime-genai builds are of this form.
"""

import sys
from collections.abc import Iterator

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import anyshape

LONGEST = 40
TEMPERATURE, TOP_K = 0.7, 40


def sample(logits: np.ndarray, rng: np.random.Generator) -> int:
    """One of the likeliest tokens. The largest of the logits plus Gumbel noise is a draw from their softmax."""
    likeliest = np.argpartition(logits, -TOP_K)[-TOP_K:]
    return int(likeliest[np.argmax(logits[likeliest] / TEMPERATURE + rng.gumbel(size=TOP_K))])


def generate(model: anyshape.Model, prompt: list[int], stop: int, rng: np.random.Generator) -> Iterator[int]:
    state, fresh = model.new_state(), prompt
    for _ in range(LONGEST):
        positions = np.arange(state.length, total := state.length + len(fresh))[None]
        inputs = {"input_ids": [fresh], "attention_mask": np.ones((1, total), np.int64), "position_ids": positions}
        (logits,) = model.run({port.name: inputs[port.name] for port in model.inputs}, state=state)
        if (token := sample(logits[0, -1], rng)) == stop:
            return
        yield token
        fresh = [token]


def main(onnx_path: str, text: str) -> None:
    tokenizer = Tokenizer.from_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")).compile()
    model, prompt = anyshape.compile(onnx_path, state="auto"), list(tokenizer.encode(text).ids)
    tokens = generate(model, prompt, tokenizer.token_to_id("<|im_end|>"), np.random.default_rng())
    print(tokenizer.decode([*prompt, *tokens]))


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
