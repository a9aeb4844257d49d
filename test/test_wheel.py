import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_a_wheel_holds_the_whole_package_and_runs_the_demo_from_another_folder(tmp_path):
    builders = pytest.importorskip("hatchling.builders.wheel")
    (wheel,) = builders.WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")

    def files(root):
        return {x.relative_to(root) for x in (root / "anyshape").rglob("*.*") if "__pycache__" not in x.parts}

    assert files(site) == files(ROOT)
    script = f"import sys, anyshape.driver as d; assert d.__file__.startswith({str(site)!r}); sys.exit(d.main())"
    command = [sys.executable, "-c", script, "verify", "demo", "--cpu", "--shapes", "2"]
    output = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, text=True)
    assert "cpu matches ref at 2 shapes" in output
