"""Rank sentences by their similarity to the first, with all-MiniLM-L6-v2. One compile serves every batch and length.

pip install huggingface_hub tokenizers
python examples/similarity.py "How do I bake bread?" "A recipe for a sourdough loaf" "The train is late"
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import anyshape

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def embed(model: anyshape.Model, tokenizer: Tokenizer, sentences: list[str]) -> np.ndarray:
    """A unit vector for each sentence: the mean over its tokens."""
    encoded = tokenizer.encode_batch(sentences)
    ids, mask = np.array([x.ids for x in encoded]), np.array([x.attention_mask for x in encoded])
    (hidden,) = model.run({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
    summed = (hidden * mask[..., None]).sum(1)
    return summed / np.linalg.norm(summed, axis=1, keepdims=True)


def main(query: str, *candidates: str) -> None:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    model = anyshape.compile(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    scores = embed(model, tokenizer, list(candidates)) @ embed(model, tokenizer, [query])[0]
    for score, sentence in sorted(zip(scores, candidates), reverse=True):
        print(f"{score:.3f}  {sentence}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 2 else sys.exit(__doc__)
