import numpy as np
import onnx
import onnxruntime
import pytest
from models import check_tagger, normal, onnx_model, tagger, tagger_inputs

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
    alone = anyshape.InferenceSession(path, providers=["AzureExecutionProvider"])
    assert alone.get_providers() == ["CPUExecutionProvider"] and "in place of AzureExecutionProvider" in caplog.text
    with pytest.raises(anyshape.Error, match=r"none of the providers works here. CoreML.*; CUDA"):
        anyshape.InferenceSession(path, None, ["CoreMLExecutionProvider", ("CUDAExecutionProvider", {"device_id": 99})])


@pytest.mark.parametrize("version", [None, 7])
def test_it_describes_the_model_and_itself_as_onnxruntime_does(version):
    proto = onnx_model("(float[n, 3] x, float[3] w) => (float[n, 3] y) { y = Mul(x, w) }", w=normal(3))
    proto.producer_name, proto.domain, proto.doc_string, proto.graph.doc_string = "me", "org.example", "model", "graph"
    onnx.helper.set_model_props(proto, {"character": "a\nä\n中"})
    if version:
        proto.model_version = version
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1

    def answers(library):
        session = library.InferenceSession(
            path_or_bytes=proto.SerializeToString(),
            sess_options=options,
            providers=["CPUExecutionProvider"],
            provider_options=[{}],
            disabled_optimizers=["GeluFusion"],
            enable_fallback=False,
            read_config_from_model=False,
        )
        meta = session.get_modelmeta()
        return (
            [getattr(meta, name) for name in dir(onnxruntime.ModelMetadata) if not name.startswith("_")],
            [(x.name, x.type, x.shape) for x in session.get_overridable_initializers()],
            [x.name for x in session.get_inputs()],
            session.get_providers(),
            session.get_provider_options(),
            session.get_session_options().intra_op_num_threads,
        )

    assert answers(anyshape) == answers(onnxruntime)


def test_it_takes_compile_options_and_saved_models(path, tmp_path):
    session = anyshape.InferenceSession(path, target="ref", dims={"batch": 2})
    assert session.get_outputs()[0].shape == [2, "seq", 40]
    session.model.save(tmp_path / "m.anyshape")
    check_tagger(anyshape.InferenceSession(tmp_path / "m.anyshape").run([], tagger_inputs()), tagger_inputs())
    with pytest.raises(anyshape.Error, match="compiled already"):
        anyshape.InferenceSession(tmp_path / "m.anyshape", precision="fp16")
    with pytest.raises(anyshape.Error, match="unknown output 'logits'"):
        session.run(["logits"], tagger_inputs())
