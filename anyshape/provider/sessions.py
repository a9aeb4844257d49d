"""Standing by as each onnxruntime session is made, to put anyshape first and to see what the C API does not show."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from anyshape.compiler.dtype import Array
from anyshape.errors import ModelError
from anyshape.frontend.loading import load_model
from anyshape.provider.options import NAME

everywhere = False  # as the last `register` said

_log = logging.getLogger("anyshape")
_CPU_ALONE = ["CPUExecutionProvider"]
_being_made: ContextVar[Any] = ContextVar("the session being made", default=None)
_added: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()  # the OrtValues of each SessionOptions


@functools.cache
def intercept(session_class: Any) -> None:
    """Wrap the method through which both InferenceSession's constructor and its `set_providers` go, and its runs.

    The class itself changes, so this reaches subclasses and every name under which it was already imported.
    """
    create = session_class._create_inference_session

    @functools.wraps(create)
    def create_session(session: Any, providers: Any, provider_options: Any, *rest: Any, **named: Any) -> None:
        is_retry = providers is getattr(session, "_fallback_providers", object())  # after a provider has failed
        if everywhere and not is_retry and providers is not _CPU_ALONE and _has_room(session._sess_options, providers):
            providers, provider_options = _with_ours_first(providers, provider_options)
        token = _being_made.set(session)
        try:
            create(session, providers, provider_options, *rest, **named)
        finally:
            _being_made.reset(token)

    session_class._create_inference_session = create_session
    for name in ("run", "run_with_iobinding", "run_with_ort_values"):
        setattr(session_class, name, _interruptible(getattr(session_class, name)))


def _interruptible(run: Callable[..., Any]) -> Callable[..., Any]:
    """Ctrl-C makes a run fail in onnxruntime. The application must get the signal's exception, which is pending."""

    @functools.wraps(run)
    def interruptible(*arguments: Any, **named: Any) -> Any:
        try:
            return run(*arguments, **named)
        except Exception:
            time.sleep(0)  # Python raises what is pending after a call, but not while it unwinds
            raise

    return interruptible


@functools.cache
def record_initializers(options_class: Any) -> None:
    """Wrap `add_initializer`. onnxruntime puts such a weight in place of the file's only after we have compiled."""
    add = options_class.add_initializer

    @functools.wraps(add)
    def add_initializer(options: Any, name: str, value: Any) -> None:
        add(options, name, value)
        _added.setdefault(options, {})[name] = value

    options_class.add_initializer = add_initializer


def added_initializer(name: str) -> Array | None:
    """The weight that the options of the session being made hold under this name."""
    options = getattr(_being_made.get(), "_sess_options", None)
    value = _added.get(options, {}).get(name) if options else None
    return None if value is None else value.numpy()


def _has_room(options: Any, providers: Any) -> bool:
    """Whether a session can take our provider and still do what the application made it for."""
    if options and options.optimized_model_filepath:
        _log.warning("onnxruntime cannot save compiled nodes, so anyshape stays out of a session that saves its model")
    elif options and options.has_providers() and not providers:  # any list of providers would replace those
        _log.info("a session whose options hold its providers is left with just those")
    else:
        return True
    return False


def _with_ours_first(providers: Any, provider_options: Any) -> tuple[Any, Any]:
    """Options come either beside the names or paired with them. What is malformed is for onnxruntime to refuse."""
    entries = list(providers or ())
    names = [entry[0] if isinstance(entry, tuple) else entry for entry in entries]
    beside = None if providers is None or provider_options is None else list(provider_options)
    if NAME not in names:
        return [NAME, *entries], None if beside is None else [{}, *beside]
    at = names.index(NAME)
    return [entries.pop(at), *entries], beside and [*beside[at : at + 1], *beside[:at], *beside[at + 1 :]]


def plain_session(source: str | bytes, threads: int | None) -> Any:
    """A session without anyshape, even if that is wanted everywhere.

    It takes any shapes. Those that a file declares for its inner values may be stale, and onnxruntime lets that pass.
    """
    import onnxruntime

    model = load_model(source).proto
    for port in (*model.graph.input, *model.graph.output):
        for dim in port.type.tensor_type.shape.dim:
            dim.Clear()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or 0, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options, _CPU_ALONE)


def thread_count() -> int | None:
    """The `intra_op_num_threads` of the session being made, if it sets any."""
    count: int = getattr(getattr(_being_made.get(), "_sess_options", None), "intra_op_num_threads", 0)
    return count if count > 0 else None


def local_functions() -> set[tuple[str, str]]:
    """The domain and name of each function that the model of the session being made defines."""
    if (session := _being_made.get()) is None:
        return set()
    try:
        file = load_model(session._model_path or session._model_bytes, weights_in_place=True)
    except ModelError:  # it is in onnxruntime's own format, which has no functions
        return set()
    return {(function.domain, function.name) for function in file.proto.functions}
