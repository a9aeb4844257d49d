"""Python's side of plugin.c: the answers to onnxruntime's requests."""

from __future__ import annotations

import atexit
import ctypes
import platform
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyshape
from anyshape.errors import InputError, TargetError
from anyshape.provider import capi, library, options, sessions
from anyshape.provider.graph import Graph
from anyshape.provider.kernel import Kernel, described
from anyshape.provider.partition import claims
from anyshape.provider.subgraph import Subgraph, cause_of

_CALLBACK = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 4)
_REQUESTS = ("create", "claim", "bind", "compute", "release")
_PYTHON_API = ("Py_AddPendingCall", "PyErr_SetObject", "PyErr_SetInterrupt")

_word_at = ctypes.c_int64.from_address


class _Python(ctypes.Structure):
    """`anyshape_python` in plugin.c."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("version", ctypes.c_char_p),
        *((request, _CALLBACK) for request in _REQUESTS),
        ("escaped_type", ctypes.py_object),
        ("escaped", ctypes.py_object),
        *((function, ctypes.c_void_p) for function in _PYTHON_API),
        ("api", ctypes.c_size_t),
    )


@dataclass
class _Provider:
    """That of one session."""

    options: dict[str, Any]
    claimed: dict[frozenset[str], Subgraph] = field(default_factory=dict)  # by their outputs, until they are bound


class Plugin:
    """The loaded library. C knows each provider and kernel by an address."""

    def __init__(self) -> None:
        self.path = _library_path()
        self._objects: dict[int, Any] = {}
        native = ctypes.CDLL(self.path)
        self._copy_outputs = native.anyshape_copy_outputs
        self._copy_outputs.restype = ctypes.c_size_t
        self._copy_outputs.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_char_p)
        self._python = python = _Python.in_dll(native, "anyshape_python")
        python.name, python.version = options.NAME.encode(), anyshape.__version__.encode()
        for function in _PYTHON_API:
            setattr(python, function, ctypes.cast(ctypes.pythonapi[function], ctypes.c_void_p))
        for request in _REQUESTS:
            setattr(python, request, _CALLBACK(partial(self._answer, getattr(self, f"_{request}"))))
        atexit.register(setattr, python, "release", _CALLBACK())
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # C points into it until the process ends

    @property
    def _api(self) -> capi.Api:
        return capi.Api(self._python.api)

    def _answer(self, request: Callable[[int, int, int], None], reply: int, this: int, a: int, b: int) -> None:
        """Turn an exception into a status, since none can cross into C."""
        try:
            request(this, a, b)
            status = 0
        except (KeyboardInterrupt, SystemExit) as error:
            self._python.escaped_type, self._python.escaped = type(error), error
            return
        except BaseException as error:
            code = capi.INVALID_ARGUMENT if isinstance(error, InputError) else capi.FAIL
            status = self._api.status(code, f"anyshape: {cause_of(error)}")
        _word_at(reply).value = status

    def _create(self, provider: int, session_options: int, _: int) -> None:
        chosen = options.of_session(self._api.config_entries(session_options))
        self._objects[provider] = _Provider({"threads": sessions.thread_count()} | chosen)

    def _claim(self, provider: int, graph: int, support_info: int) -> None:
        state: _Provider = self._objects[provider]
        state.claimed = {}
        for nodes, subgraph in claims(Graph(self._api, graph), state.options):
            self._api.fuse(support_info, [node.handle for node in nodes])
            state.claimed[frozenset(port.name for port in subgraph.model.outputs)] = subgraph

    def _bind(self, provider: int, fused_node: int, plan_pointer: int) -> None:
        api = self._api
        inputs, outputs = (
            [api.text("GetValueInfoName", value) for value in api.items(function, fused_node)]
            for function in ("Node_GetInputs", "Node_GetOutputs")
        )
        kernel = Kernel(self._objects[provider].claimed.pop(frozenset(outputs)), inputs, outputs)
        self._objects[kernel.address] = kernel
        _word_at(plan_pointer).value = kernel.address

    def _compute(self, plan: int, context: int, tensors: int) -> None:
        results = self._objects[plan].run(tensors)
        if results and (status := self._copy_outputs(plan, context, described(results))):
            raise InputError(self._api.message(status))  # such as that a bound buffer is of another shape

    def _release(self, address: int, *_: int) -> None:
        self._objects.pop(address, None)


def _library_path() -> str:
    """A wheel brings the library. In a bare checkout, the system's compiler makes it."""
    if not (path := library.path_for(platform.machine())).exists():
        try:
            library.build(platform.machine(), ["cc"])
        except (OSError, subprocess.CalledProcessError) as error:
            raise TargetError(f"cannot build {path}, which installing with pip would provide: {error}") from None
    return str(path)
