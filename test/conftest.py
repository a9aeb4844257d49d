"""What every test shares: a private kernel cache, the targets to run on, and the toolchains that a test needs.

A test that takes `target` runs on ref, cpu, emu:gfx942 and, if there is a card, gpu. `pytest --target gpu` replaces
that list. A test marked `@pytest.mark.needs("g++", "hiprtc")` is skipped where one of them is missing. With CI=true
it fails instead, unless what is missing is a card, so that CI cannot pass by skipping.
"""

import functools
import gc
import importlib.util
import os
import shutil
import sys
import tempfile

import hypothesis
import numpy as np
import pytest

import anyshape
from anyshape import targets
from anyshape.targets import cache
from anyshape.targets.cpu import workers

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
IN_CI = os.environ.get("CI") == "true"

# Neither another process nor a cached model would show the faults that a test plants, or the compiles that it counts.
workers.GROUPS_PER_WORKER, cache.MODEL_LIMIT = 1 << 30, 0

# The same examples in every run, unless a search is asked for: pytest --hypothesis-profile=search
hypothesis.settings.register_profile("repeatable", deadline=None, derandomize=True, database=None)
hypothesis.settings.register_profile("search", deadline=None, derandomize=False, max_examples=5000)
hypothesis.settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--target", action="append", help="a target for the `target` fixture; may be given many times")
    parser.addoption("--exhaustive", action="store_true", help="run the long form of the AMD and the Graph API checks")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "needs(*tools): needs 'g++', 'nvrtc', 'hiprtc', 'chromium', 'torch', the 'hub' or a 'gpu'"
    )
    if not hasattr(config, "workerinput"):  # xdist's workers inherit the variable, and so share the cache
        os.environ["ANYSHAPE_CACHE"] = folder = tempfile.mkdtemp(prefix="anyshape-test-cache-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_collection_finish():
    """A compile makes many objects, and each full collection would walk all the modules and test cases again."""
    gc.freeze()
    gc.set_threshold(50_000)


@functools.cache
def why_missing(tool):
    """The reason that a tool cannot be used here, or None if it can."""
    if tool in ("g++", "chromium"):
        return None if shutil.which(tool) else "it is not on PATH"
    if tool == "newer-hiprtc":
        return None if os.environ.get("NEWER_HIPRTC") else "set NEWER_HIPRTC to where .ci/unpack-newer-hiprtc put it"
    if tool == "torch":  # with onnxscript, which its ONNX exporter uses
        absent = [package for package in ("torch", "onnxscript") if importlib.util.find_spec(package) is None]
        return f"pip install {' '.join(absent)}" if absent else None
    if tool == "hub":
        try:
            importlib.import_module("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
        except Exception as error:
            return f"the Hugging Face hub cannot be reached: {error!r}"
        return None
    try:
        if tool == "gpu":
            targets.resolve("gpu")
        else:
            program = anyshape.Program.parse("main(x: f32[n]) { %0 = pointwise[neg](x); return %0 }")
            anyshape.compile(program, {"nvrtc": "gpu:sm_90", "hiprtc": "gpu:gfx942"}[tool])
    except anyshape.Error as error:
        return str(error)
    return None


def require(*tools):
    for tool in tools:
        if reason := why_missing(tool):
            (pytest.fail if IN_CI and tool != "gpu" else pytest.skip)(f"needs {tool}: {reason}")


def restart_generators(module):
    """So that a test's random data does not depend on which tests its worker ran before it."""
    for x in vars(module).values():
        if isinstance(generator := getattr(x, "__self__", x), np.random.Generator):
            generator.bit_generator.state = np.random.PCG64(generator.bit_generator.seed_seq).state
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


def pytest_runtest_setup(item):
    restart_generators(item.module)
    for mark in item.iter_markers("needs"):
        require(*mark.args)


def pytest_generate_tests(metafunc):
    chosen_by_test = any("target" in str(mark.args[0]).replace(",", " ").split()
                         for mark in metafunc.definition.iter_markers("parametrize"))  # fmt: skip
    if "target" in metafunc.fixturenames and not chosen_by_test:
        names = metafunc.config.getoption("target") or ["ref", "cpu", "emu:gfx942", *["gpu"] * has_card()]
        metafunc.parametrize("target", names, indirect=True)


@functools.cache
def has_card():
    return any(map(os.path.exists, ("/dev/kfd", "/dev/nvidiactl", "/dev/dxg"))) and why_missing("gpu") is None


@pytest.fixture(scope="session")
def target(request):
    """The name of a target that can run here."""
    if request.param.startswith("emu"):
        require("g++")
    return request.param


@pytest.fixture(name="require", scope="session")
def require_fixture():
    """`require("hiprtc")` does inside a test what the `needs` mark does before it."""
    return require
