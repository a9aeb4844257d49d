import numpy as np
import onnx
import onnxruntime
import pytest
from models import check_tagger, tagger, tagger_inputs

import anyshape


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    onnx.save(tagger(), path := str(tmp_path_factory.mktemp("session") / "tagger.onnx"))
    return path


def test_code_for_onnxruntime_works_with_one_name_changed(path):
    def program(library):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = library.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        ports = [(x.name, x.type, x.shape) for x in (*session.get_inputs(), *session.get_outputs())]
        return ports, session.run(None, tagger_inputs()) + session.run(["odds", "scores"], tagger_inputs(1, 9))

    (our_ports, ours), (their_ports, theirs) = program(anyshape), program(onnxruntime)
    assert our_ports == their_ports
    for x, y in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4)


def test_passing_over_a_provider_is_not_silent(path, caplog):
    session = anyshape.InferenceSession(path, providers=[("CoreMLExecutionProvider", {}), "CPUExecutionProvider"])
    assert session.model.target == "cpu" and "in place of CoreMLExecutionProvider" in caplog.text
    with pytest.raises(anyshape.Error, match=r"none of the providers works here. CoreML"):
        anyshape.InferenceSession(path, providers=["CoreMLExecutionProvider"])


def test_it_takes_compile_options_and_saved_models(path, tmp_path):
    session = anyshape.InferenceSession(path, target="ref", dims={"batch": 2})
    assert session.get_outputs()[0].shape == [2, "seq", 40]
    session.model.save(tmp_path / "m.anyshape")
    check_tagger(anyshape.InferenceSession(tmp_path / "m.anyshape").run([], tagger_inputs()), tagger_inputs())
    with pytest.raises(anyshape.Error, match="compiled already"):
        anyshape.InferenceSession(tmp_path / "m.anyshape", precision="fp16")
    with pytest.raises(anyshape.Error, match="unknown output 'logits'"):
        session.run(["logits"], tagger_inputs())
