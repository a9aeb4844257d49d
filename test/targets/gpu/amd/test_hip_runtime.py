"""The AMD runtime, as far as it can be tried with no card."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from anyshape.targets.gpu.amd import device, dialect
from anyshape.targets.gpu.emulator.compiler import runtime_library

HERE = Path(__file__).parent


@pytest.fixture
def stand_in(tmp_path):
    """A ROCm whose runtime is the stand-in."""
    text = (HERE / "stand_in_hip.cpp").read_text()
    wrapped = sorted({*re.findall(r"(?:LOGGED\(|ON_STREAM\(|^int )(hip\w+)", text, re.MULTILINE)})
    restored = "".join(f"\n#undef {name}" for name in wrapped)
    (tmp_path / "lib").mkdir()
    library = runtime_library(f"{restored}\n{text}", [f"-D{name}=inner_{name}" for name in wrapped])
    (tmp_path / "lib" / "libamdhip64.so").write_bytes(library)
    return tmp_path


def python(script, **environment):
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.needs("g++", "hiprtc")
def test_a_runtime_that_another_library_has_loaded_is_the_only_one(stand_in):
    """PyTorch's wheel brings its own, with a hipRTC beside it, while ROCM_PATH names another."""
    (stand_in / "lib" / "libhiprtc.so").touch()
    script = f"""if True:
        import ctypes
        ctypes.CDLL("{stand_in}/lib/libamdhip64.so")
        from anyshape.targets.gpu.amd import libraries, open_device
        print(open_device(1, None).card, libraries.library_path("hiprtc"), *libraries._loaded_runtimes())"""
    assert python(script).split() == ["gfx1100", f"{stand_in}/lib/libhiprtc.so", f"{stand_in}/lib/libamdhip64.so"]


@pytest.mark.needs("hiprtc")
@pytest.mark.skipif(os.path.exists("/dev/kfd"), reason="there is a device")
@pytest.mark.parametrize("has_driver", [False, True])
def test_the_real_runtime_gets_as_far_as_no_device(has_driver):
    """With a driver's device file, it must load, whatever libstdc++ the system has."""
    script = f"""if True:
        import os.path
        exists = os.path.exists
        os.path.exists = lambda path: {has_driver} if path == "/dev/kfd" else exists(path)
        import anyshape
        from anyshape.targets.gpu import amd
        try:
            amd.open_device(0, None)
        except anyshape.Error as error:
            print(error)"""
    assert python(script).startswith("for AMD, no device is present" + "\n" * has_driver)


@pytest.mark.needs("g++", "hiprtc")
def test_hip_python_against_the_stand_in(stand_in):
    """The bindings load their library once, so the cases need a process of their own."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", HERE / "stand_in_cases.py"]
    done = subprocess.run(command, env=os.environ | {"ROCM_PATH": str(stand_in)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.needs("hiprtc")
def test_rocm_has_every_function_that_is_called():
    names = {*dialect.HIP.functions.values(), *re.findall(r'_call\("(\w+)"', Path(device.__file__).read_text())}
    assert len(names) > 20
    script = "import sys; from rocm.bindings import hip; print([x for x in sys.argv[1:] if not hip.has_symbol(x)])"
    assert subprocess.check_output([sys.executable, "-c", script, *names], text=True) == "[]\n"
