"""On a machine with an AMD card, load the libstdc++ that its ROCm brings, as conda-forge's does.

A process keeps the first libstdc++ that it loads. NumPy would load the system's, which may be too old for that ROCm,
so the package imports this before anything else.
"""

import contextlib
import ctypes
import os

if (_root := os.environ.get("ROCM_PATH")) and any(map(os.path.exists, ("/dev/kfd", "/dev/dxg"))):
    try:
        ctypes.CDLL("libstdc++.so.6", os.RTLD_NOLOAD)
    except OSError:
        with contextlib.suppress(OSError):  # AMD's own packages bring none
            ctypes.CDLL(os.path.join(_root, "lib", "libstdc++.so.6"))
