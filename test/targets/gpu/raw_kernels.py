"""Running hand-written HIP on the emulator, with NumPy arrays as its device memory."""

import ctypes

from anyshape.errors import TargetError
from anyshape.targets.base import Kernel
from anyshape.targets.gpu import emulator
from anyshape.targets.gpu.cards import CARDS
from anyshape.targets.gpu.codegen.source import prelude


def run_kernel(card, text, *arrays, threads, blocks=1, headers=(), device=None):
    """`text` is the kernel's parameter list and body."""
    card = CARDS[card]
    source = prelude(card, *headers)
    source += f"\nKERNEL({threads}, 1)\nprobe{text}"
    device = device or emulator.open_device(0, card)
    (function,), unload = device.load([Kernel("probe", source, emulator.compile_sources(card, [source])[0], ())])
    words = (ctypes.c_int64 * len(arrays))(*(x.ctypes.data for x in arrays))
    pointers = (ctypes.c_int64 * len(arrays))(*(ctypes.addressof(words) + 8 * at for at in range(len(arrays))))
    launch = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 11)(device.function_address("hipModuleLaunchKernel"))
    try:
        if code := launch(function, blocks, 1, 1, threads, 1, 1, 0, 0, ctypes.addressof(pointers), 0):
            raise TargetError(device.explain(code))
    finally:
        unload()
