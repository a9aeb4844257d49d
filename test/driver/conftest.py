import json
import shlex
from dataclasses import dataclass

import onnx
import pytest
from models import tagger

from anyshape.driver import ceilings, main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def anyshape(capsys, tmp_path, monkeypatch):
    """Runs a command line in a folder that holds model.onnx, and checks its exit status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ceilings, "STREAMED_BYTES", 1 << 20)
    monkeypatch.setitem(ceilings.SIDES, "cpu", 64)
    onnx.save(tagger(), "model.onnx")

    def run(line, status=0):
        outcome = Outcome(main(shlex.split(line)), *capsys.readouterr())
        assert outcome.status == status, outcome.out + outcome.err
        return outcome

    return run
