import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from anyshape.provider.library import path_for

ROOT = Path(__file__).parents[1]

PROVIDER = """
import numpy, onnxruntime, anyshape.provider
from anyshape.driver.demo import encoder
anyshape.provider.register(everywhere=True, target="ref")
session = onnxruntime.InferenceSession(encoder().SerializeToString())
session.run(None, {x.name: numpy.ones((1, 3), "int64") for x in session.get_inputs()})
print(anyshape.provider.get_library_path(), session.get_providers()[0])
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    builders = pytest.importorskip("hatchling.builders.wheel")
    folder = tmp_path_factory.mktemp("wheel")
    (wheel,) = builders.WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def output_of(site, *arguments):
    """What Python prints with the wheel on its path, in another folder and with no compiler to be found."""
    environment = os.environ | {"PYTHONPATH": str(site), "PATH": ""}
    return subprocess.check_output([sys.executable, "-c", *arguments], cwd=site.parent, env=environment, text=True)


def test_a_wheel_holds_the_whole_package_and_runs_the_demo(site):
    def files(root):
        return {x.relative_to(root) for x in (root / "anyshape").rglob("*.*") if "__pycache__" not in x.parts}

    libraries = {path_for(machine).relative_to(ROOT) for machine in ("x86_64", "aarch64")}
    assert files(site) == {x for x in files(ROOT) if x.suffix != ".so"} | libraries
    script = f"import sys, anyshape.driver as d; assert d.__file__.startswith({str(site)!r}); sys.exit(d.main())"
    assert "cpu matches ref at 2 shapes" in output_of(site, script, "verify", "demo", "--cpu", "--shapes", "2")


def test_its_provider_needs_no_compiler(site):
    library, first = output_of(site, PROVIDER).split()
    assert Path(library).is_relative_to(site) and first == "AnyshapeExecutionProvider"
