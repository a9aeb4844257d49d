"""Compiling kernel IR to machine code with LLVM, and loading that code into this process."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache

import llvmlite
import llvmlite.binding as llvm

from anyshape.errors import TargetError
from anyshape.targets.cache import cached
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.llvm import unit_text
from anyshape.targets.forking import llvm_lock

# The extensions that kernels gain from. Code asks for no others, so it runs on every machine that has these.
_X86_FEATURES = "sse3 ssse3 sse4.1 sse4.2 popcnt avx avx2 fma f16c bmi bmi2 avxvnni"
_X86_FEATURES += " avx512f avx512vl avx512bw avx512dq avx512vnni"
AMX = frozenset({"amx-tile", "amx-int8", "amx-bf16"})
_ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 0x1023, 18
_PASSES = "always_inliner sroa simplify_cfg instruction_combine simplify_cfg"

_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Machine:
    """An instruction set: an LLVM triple and the extensions that code may use."""

    triple: str
    features: frozenset[str] = frozenset()
    amx_refusal: str = field(default="", compare=False)  # why `AMX` is not among them, if the CPU has it

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    def __str__(self) -> str:
        return "+".join([self.triple, *sorted(self.features)])


def _request_amx() -> str:
    """Why this process may not use the CPU's AMX, or nothing if it now may.

    Linux faults on a tile instruction until the process has asked. The permission covers all its threads and its forks.
    """
    if os.environ.get("ANYSHAPE_AMX") == "off":
        return "ANYSHAPE_AMX is off"
    if _libc.arch_prctl(_ARCH_REQ_XCOMP_PERM, ctypes.c_ulong(_XFEATURE_XTILEDATA)) != 0:
        return f"the system refuses it (arch_prctl: {os.strerror(ctypes.get_errno())})"
    return ""


@cache
def host() -> Machine:
    """No code is loaded without this call, so whatever it lists is ready for use."""
    machine = Machine(llvm.get_process_triple())
    if not machine.is_x86:
        return machine
    present = frozenset(name for name, has in llvm.get_host_cpu_features().items() if has)
    refusal = _request_amx() if present >= AMX else ""
    wanted = {*_X86_FEATURES.split(), *(AMX if present >= AMX and not refusal else ())}
    return Machine(machine.triple, present & wanted, refusal)


def unused_features(sources: Iterable[str]) -> frozenset[str]:
    """The extensions that the code of some units cannot need. LLVM uses AMX only where a source spells it out."""
    return frozenset() if any("llvm.x86.ldtilecfg" in source for source in sources) else AMX


@dataclass(frozen=True)
class Unit:
    source: str
    binary: bytes  # an object file


def compile_unit(
    functions: Sequence[ir.Function], *, optimize: bool = True, prelude: str = "", machine: Machine | None = None
) -> Unit:
    """Compile functions, and the LLVM text in `prelude` that they may call, for `machine` or else the host.

    Without `optimize` the code is slower but comes much sooner, which suits long straight-line host code.
    """
    chosen = machine or host()
    converts_half = "f16c" in chosen.features or chosen.is_arm
    source = unit_text(functions, prelude, converts_half=converts_half, features=chosen.features)
    key = ("llvm", llvmlite.__version__, str(llvm.llvm_version_info), str(chosen), _PASSES if optimize else "", source)
    return Unit(source, cached(key, lambda: _object_file(source, chosen, optimize)))


def _code_generator(machine: Machine, optimize: bool) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        cpu="x86-64" if machine.is_x86 else "generic",
        features=",".join(f"+{name}" for name in sorted(machine.features)),
        opt=2 * optimize,
        reloc="pic",
        codemodel="small",
        jit=True,
    )


@cache  # llvmlite never frees one
def _pass_manager() -> llvm.ModulePassManager:
    """Schedules choose vectors and unrolling, and the printer moves code out of loops, so few passes are needed."""
    passes = llvm.create_new_module_pass_manager()
    for name in _PASSES.split():
        getattr(passes, f"add_{name}_pass")()
    return passes


def _tidy(module: llvm.ModuleRef, generator: llvm.TargetMachine) -> None:
    with llvm.create_pass_builder(generator, llvm.create_pipeline_tuning_options(speed_level=2)) as builder:
        _pass_manager().run(module, builder)


def _object_file(source: str, machine: Machine, optimize: bool) -> bytes:
    with llvm_lock, llvm.create_context() as context, _code_generator(machine, optimize) as generator:
        try:
            with llvm.parse_assembly(source, context) as module:
                module.triple, module.data_layout = machine.triple, str(generator.target_data)
                module.verify()
                if optimize:
                    _tidy(module, generator)
                return bytes(generator.emit_object(module))
        except RuntimeError as error:
            raise TargetError(f"LLVM refused the generated code: {error}") from None


def unmap_llvm() -> None:
    """Take LLVM's own machine code, some 30 MB, out of this process's memory. It is paged back in if it runs again."""
    with contextlib.suppress(OSError), open("/proc/self/maps", encoding="utf-8", errors="replace") as maps:
        for span, mode, *_, path in map(str.split, maps):
            if mode == "r-xp" and path.endswith("/libllvmlite.so"):
                start, end = (int(x, 16) for x in span.split("-"))
                _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def _unload(jit: llvm.LLJIT, trackers: list[llvm.ResourceTracker]) -> None:
    """Each tracker owns a share of the JIT, which is freed only with the last."""
    with llvm_lock:
        while trackers:
            trackers.pop().close()
        jit.close()


class Library:
    """An object file loaded into this process. Its code lasts as long as this object does."""

    def __init__(self, binary: bytes) -> None:
        with llvm_lock, _code_generator(host(), False) as generator:
            # JITLink keeps code and constants together, as the small code model requires.
            self._jit = llvm.create_lljit_compiler(generator, use_jit_link=True, suppress_errors=True)
            try:
                tracker = llvm.JITLibraryBuilder().add_object_img(binary).add_current_process().link(self._jit, "unit")
            except RuntimeError as error:
                raise TargetError(f"cannot load the compiled code: {error}") from None
        self._trackers, self._addresses = [tracker], dict[str, int]()
        weakref.finalize(self, _unload, self._jit, self._trackers).atexit = False

    def address(self, name: str) -> int:
        with llvm_lock:
            if name not in self._addresses:
                try:
                    self._trackers.append(tracker := self._jit.lookup("unit", name))
                except RuntimeError as error:
                    raise TargetError(f"the compiled code has no function '{name}' that links: {error}") from None
                self._addresses[name] = int(tracker[name])
            return self._addresses[name]

    def pin(self) -> None:
        """Keep the code until the process ends, for threads that may be in it while the interpreter shuts down."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # not detach(), which would end lookups too
