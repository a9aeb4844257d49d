"""Telling whether a PyTorch weight has changed, without reading it at every call.

A tensor's version counts neither writes through `.data` nor those in inference mode. But every write must first take
a copy-on-write storage out of that state, so the state serves as a clean bit. It costs no copy while nothing shares it.
"""

from __future__ import annotations

import hashlib
from typing import Any
from weakref import WeakKeyDictionary

import torch

# For each storage, the digests of its views, which hold while it stays clean. Graphs share weights, and so share this.
_digests: WeakKeyDictionary[Any, dict[object, bytes]] = WeakKeyDictionary()


def fingerprint(x: Any) -> object:
    """What is equal for two tensors only if their contents are. None if writes to this one cannot be seen."""
    storage = x.untyped_storage()
    if not storage.resizable():  # its memory is another's, such as a file's, or has been lent to NumPy
        return None
    if storage not in _digests or not torch._C._is_cow_tensor(x):
        try:
            torch._lazy_clone(x.detach())
        except RuntimeError:  # it is in shared memory, which other processes may write
            return None
        _digests[storage] = {}
    views, view = _digests[storage], (x.dtype, x.shape, x.stride(), x.storage_offset())
    if view not in views:
        own = x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        views[view] = hashlib.sha256(own.view(-1).view(torch.uint8).numpy()).digest()
    return x.device, x.dtype, x.shape, views[view]
