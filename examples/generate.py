"""Continue a text greedily with SmolLM2-135M. The prompt and every later step, each at a new shape, share one compile.

pip install huggingface_hub "tokenizers>=1"
python examples/generate.py smollm2.onnx "The capital of France is"

The model takes input_ids, attention_mask, position_ids and then the cache, each [batch, heads, past, width]. It gives
the logits and then the new cache, in the same order.
"""

import sys
from collections.abc import Iterator

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import anyshape

LONGEST = 40


def generate(model: anyshape.Model, prompt: list[int], count: int) -> Iterator[int]:
    cache = [np.zeros((1, port.dims[1], 0, port.dims[3]), port.dtype) for port in model.inputs[3:]]
    fresh, past = prompt, 0
    for _ in range(count):
        total = past + len(fresh)
        logits, *cache = model.run([[fresh], np.ones((1, total), np.int64), np.arange(past, total)[None], *cache])
        fresh, past = [int(logits[0, -1].argmax())], total
        yield fresh[0]


def main(onnx_path: str, text: str) -> None:
    tokenizer = Tokenizer.from_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")).compile()
    tokens = tokenizer.encode(text).ids
    for token in generate(anyshape.compile(onnx_path), list(tokens), LONGEST):
        if token == tokenizer.token_to_id("<|im_end|>"):
            break
        tokens.append(token)
    print(tokenizer.decode(tokens))


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
