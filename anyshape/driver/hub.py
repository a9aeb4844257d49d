"""Models named as hf://owner/repo/file.onnx."""

from __future__ import annotations

from pathlib import Path, PurePosixPath

from anyshape.errors import InputError, ModelError


def download(address: str) -> Path:
    """The model's file in the Hugging Face cache, with any external data beside it."""
    parts = address.removeprefix("hf://").split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise InputError(f"cannot read '{address}': write it like hf://owner/repo/onnx/model.onnx")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise InputError("hf:// needs huggingface_hub, which the 'hub' extra installs") from None
    import onnx

    def fetch(name: str) -> Path:
        try:
            return Path(hf_hub_download("/".join(parts[:2]), name))
        except Exception as error:  # those of the hub, of its HTTP client and of the file system
            raise ModelError(f"cannot download '{name}' for {address}: {error}") from None

    path = fetch(parts[2])
    try:
        tensors = onnx.load(path, load_external_data=False).graph.initializer
    except Exception:  # the importer says better what is wrong with the file
        return path
    for location in {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}:
        if not (relative := PurePosixPath(location)).is_absolute() and ".." not in relative.parts:
            fetch(str(PurePosixPath(parts[2]).parent / relative))
    return path
