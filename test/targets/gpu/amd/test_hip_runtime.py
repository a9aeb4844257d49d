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


@pytest.mark.needs("g++", "hiprtc")
def test_hip_python_against_the_stand_in(tmp_path):
    """The bindings load their library once, so the cases need a process of their own."""
    text = (HERE / "stand_in_hip.cpp").read_text()
    wrapped = ["hipSetDevice", *re.findall(r"inner_(hip\w+)", text)]
    restored = "".join(f"\n#undef {name}" for name in wrapped)
    (tmp_path / "lib").mkdir()
    library = runtime_library(f"{restored}\n{text}", [f"-D{name}=inner_{name}" for name in wrapped])
    (tmp_path / "lib" / "libamdhip64.so").write_bytes(library)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", HERE / "stand_in_cases.py"]
    done = subprocess.run(command, env=os.environ | {"ROCM_PATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.needs("hiprtc")
def test_rocm_has_every_function_that_is_called():
    names = {*dialect.HIP.functions.values(), *re.findall(r'_call\("(\w+)"', Path(device.__file__).read_text())}
    assert len(names) > 20
    script = "import sys; from rocm.bindings import hip; print([x for x in sys.argv[1:] if not hip.has_symbol(x)])"
    assert subprocess.check_output([sys.executable, "-c", script, *names], text=True) == "[]\n"
