"""Classify images at their own sizes, with one compile of an ImageNet classifier such as microsoft/resnet-50.

pip install huggingface_hub pillow
python examples/classify.py resnet50.onnx cat.jpg panorama.png

The model takes [batch, 3, height, width] and must not have been exported with its reshapes fixed to one size.
"""

import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image

import anyshape

MEAN, SPREAD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
LONGEST_SIDE = 448


def pixels(path: str) -> np.ndarray:
    """The whole image, neither cropped nor stretched."""
    with Image.open(path) as image:
        image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        values = np.asarray(image.convert("RGB"), np.float32) / 255
    return ((values - MEAN) / SPREAD).transpose(2, 0, 1)[None]


def main(onnx_path: str, *images: str) -> None:
    labels = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_text())["id2label"]
    name = anyshape.parse_onnx(onnx_path).inputs[0].name
    model = anyshape.compile(onnx_path, input_dims={name: ["batch", 3, "height", "width"]})
    for path in images:
        (logits,) = model.run([x := pixels(path)])
        print(f"{path} ({x.shape[3]}×{x.shape[2]}): {labels[str(logits.argmax())]}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 2 else sys.exit(__doc__)
