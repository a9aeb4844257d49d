"""Running hand-written HIP on the emulator, with NumPy arrays as its device memory."""

import ctypes

from anyshape.errors import TargetError
from anyshape.targets.base import Kernel
from anyshape.targets.gpu import emulator
from anyshape.targets.gpu.cards import CARDS
from anyshape.targets.gpu.source import header


def run_kernel(card, text, *arrays, threads, blocks=1, headers=(), driver=None):
    """`text` is the kernel's parameter list and body."""
    card = CARDS[card]
    source = "\n".join([f"#define WAVE {card.wave}", *map(header, ["types", "amd", "common", *headers])])
    source += f"\nKERNEL({threads}, 1)\nprobe{text}"
    driver = driver or emulator.open_driver(0, card)
    (function,), unload = driver.load([Kernel("probe", source, emulator.compile_sources(card, [source])[0], ())])
    words = (ctypes.c_int64 * len(arrays))(*(x.ctypes.data for x in arrays))
    pointers = (ctypes.c_int64 * len(arrays))(*(ctypes.addressof(words) + 8 * at for at in range(len(arrays))))
    launch = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 11)(driver.function_address("hipModuleLaunchKernel"))
    try:
        if code := launch(function, blocks, 1, 1, threads, 1, 1, 0, 0, ctypes.addressof(pointers), 0):
            raise TargetError(driver.explain(code))
    finally:
        unload()
