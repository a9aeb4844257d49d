"""anyshape as an execution provider of stock onnxruntime."""

from __future__ import annotations

import threading
from functools import cache
from typing import Any

from anyshape.errors import TargetError
from anyshape.provider import options, sessions
from anyshape.provider.callbacks import Plugin

__all__ = ["get_ep_name", "get_library_path", "register"]

_lock = threading.RLock()
_plugin = cache(Plugin)


def get_ep_name() -> str:
    """The name to give in a session's `providers`."""
    return options.NAME


def get_library_path() -> str:
    """The library for `onnxruntime.register_execution_provider_library`. It works in this process only."""
    with _lock:
        return _plugin().path


def register(*, everywhere: bool = False, **compile_options: Any) -> None:
    """Make the provider known to onnxruntime. The arguments of the last call hold for the sessions made after it.

    everywhere: every session tries anyshape first, whichever providers it names.
    compile_options: keywords for `anyshape.compile`. A session's provider options override them.
    """
    try:
        import onnxruntime
    except ImportError as error:
        raise TargetError(f"the provider needs onnxruntime: pip install onnxruntime ({error})") from None
    with _lock:
        options.defaults = options.checked(compile_options)
        if all(device.ep_name != options.NAME for device in onnxruntime.get_ep_devices()):
            onnxruntime.register_execution_provider_library(options.NAME, get_library_path())
        sessions.intercept(onnxruntime.InferenceSession)
        sessions.record_initializers(onnxruntime.SessionOptions)
        sessions.everywhere = everywhere
