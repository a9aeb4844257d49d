"""Rank sentences by their similarity to the first, with all-MiniLM-L6-v2. One compile serves every batch and length.

pip install huggingface_hub "tokenizers>=1"
python examples/similarity.py "How do I bake bread?" "A recipe for a sourdough loaf" "The train is late"
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import anyshape

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
PAD = 0


def embed(model: anyshape.Model, sentences: list[list[int]]) -> np.ndarray:
    """A unit vector for each sentence: the mean over its tokens."""
    longest = max(map(len, sentences))
    ids = np.array([tokens + [PAD] * (longest - len(tokens)) for tokens in sentences])
    mask = (ids != PAD).astype(np.int64)
    (hidden,) = model.run({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
    summed = (hidden * mask[..., None]).sum(1)
    return summed / np.linalg.norm(summed, axis=1, keepdims=True)


def main(query: str, *candidates: str) -> None:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.padding = None  # its file pads everything to 128, which this model has no need of
    tokens = [encoding.ids for encoding in tokenizer.compile().encode_batch([query, *candidates])]
    model = anyshape.compile(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    scores = embed(model, tokens[1:]) @ embed(model, tokens[:1])[0]
    for score, sentence in sorted(zip(scores, candidates), reverse=True):
        print(f"{score:.3f}  {sentence}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 2 else sys.exit(__doc__)
