"""The commands that describe anyshape itself: op and info."""

import difflib
import platform
from dataclasses import asdict
from importlib import metadata
from typing import Annotated

from typer import Argument, Option

import anyshape
from anyshape.api.recipe import Recipe
from anyshape.compiler.ir import Program
from anyshape.driver.flags import Json
from anyshape.driver.output import progress, say, say_json, table
from anyshape.errors import Error, InputError
from anyshape.targets import cache

_PROBE = "main(x: f32[n]) { %0 = pointwise[neg](x); return %0 }"
_PROBED = ("ref", "cpu", "gpu", "gpu:gfx942", "gpu:sm_90", "emu:gfx942")
_PACKAGES = ("numpy", "onnx", "llvmlite", "hip-python", "cuda-bindings", "nvidia-cuda-nvrtc", "onnxruntime")


def environment() -> dict[str, str]:
    """What a bug report should say about the machine."""
    from anyshape.api.saving import host_machine, source_digest

    found = {"anyshape": f"{anyshape.__version__} ({source_digest()[:12]})", "python": platform.python_version()}
    for package in _PACKAGES:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "not installed"
    return found | {"system": platform.platform(), "cpu": " ".join(host_machine())}


def info(
    report: Annotated[bool, Option("--report", help="Also time each family of kernels, for a bug report.")] = False,
    json: Json = False,
) -> None:
    """Say which targets work here, and what the others lack.

    Example: anyshape info
    """
    with progress("trying each target"):
        states = {name: _probed(name) for name in _PROBED}
    facts = environment() | {"cache": str(cache.folder() or "off")}
    rates = None
    if report:
        from anyshape.driver.rates import measure_rates

        rates = measure_rates("auto")
    if json:
        targets = {name: {"works": works, "detail": detail} for name, (works, detail) in states.items()}
        say_json({"environment": facts, "targets": targets} | ({"rates": asdict(rates)} if rates else {}))
        return
    rows = [(name, "yes" if works else "no", detail) for name, (works, detail) in states.items()]
    say(table(["target", "works", ""], rows) + "\n\n" + "\n".join(f"{key:19}{value}" for key, value in facts.items()))
    if rates:
        say(f"\n{rates}")


def _probed(name: str) -> tuple[bool, str]:
    """Whether a target compiles a tiny program, and runs it too unless it names a card."""
    try:
        model = Recipe.of(name).compile(Program.parse(_PROBE))  # a cached model would prove nothing
        if name.startswith("gpu:"):
            return True, "compiles"
        right = model.run([[1.0, -2.0]])[0].tolist() == [-1, 2]
    except Error as error:
        return False, " ".join(str(error).split())
    return right, f"runs{f' on {model.target}' * (model.target != name)}" if right else "gives a wrong result"


def op(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="An ONNX op, such as Conv.")] = None,
    everything: Annotated[bool, Option("--list", "-l", help="List every supported op, as with no NAME.")] = False,
    json: Json = False,
) -> None:
    """List the ONNX ops that are supported, with their limits.

    Example: anyshape op Resize
    """
    from anyshape.frontend.listing import supported_operators

    found = supported_operators()
    if name is not None and not everything:
        if not (matching := [x for x in found if name.lower() in (x.name.lower(), x.full_name.lower())]):
            close = difflib.get_close_matches(name, [x.name for x in found])
            hint = f"; did you mean {' or '.join(close)}?" * bool(close)
            raise InputError(f"the op '{name}' is not supported{hint}")
        found = matching
    if json:
        say_json([{"name": x.name, "domain": x.domain, "limits": x.limits} for x in found])
    else:
        say(table(["op", "limits"], [(x.full_name, x.limits) for x in found]))
