import numpy as np
import onnxruntime
import pytest

import anyshape.provider

NAME = anyshape.provider.get_ep_name()


@pytest.fixture(autouse=True)
def registered():
    anyshape.provider.register(target="ref")
    yield
    anyshape.provider.register()  # other tests take plain onnxruntime for their reference


class Session(onnxruntime.InferenceSession):
    """A session with the provider, which can tell where its nodes went and compare itself with plain onnxruntime."""

    def __init__(self, model, **options):
        settings = onnxruntime.SessionOptions()
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        settings.intra_op_num_threads, settings.log_severity_level = 2, 4
        super().__init__(model.SerializeToString(), settings, [(NAME, options)])
        self.plain = onnxruntime.InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"])

    @property
    def ours(self):
        """The op types of each subgraph that anyshape took."""
        parts = (part for part in self.get_provider_graph_assignment_info() if part.ep_name == NAME)
        return sorted(sorted(node.op_type for node in part.get_nodes()) for part in parts)

    def check(self, **inputs):
        for ours, theirs in zip(self.run(None, inputs), self.plain.run(None, inputs), strict=True):
            if np.asarray(theirs).dtype.kind == "f":
                np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)
            else:
                np.testing.assert_array_equal(ours, theirs, strict=True)
        assert self.get_providers()[0] == NAME  # onnxruntime has not fallen back


@pytest.fixture(name="Session")
def session_class():
    return Session
