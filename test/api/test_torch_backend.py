"""The torch.compile backend. PyTorch is too large for the lock file, so .ci/run installs it."""

import contextlib
import copy
from importlib import metadata

import pytest

import anyshape

with contextlib.suppress(ImportError):  # the mark reports it
    import torch

pytestmark = pytest.mark.needs("torch")


@pytest.fixture
def compiles(monkeypatch):
    """The models that the backend makes."""
    from anyshape.api import torch_backend

    models = []
    monkeypatch.setattr(
        torch_backend, "compile", lambda *a, **k: models.append(anyshape.compile(*a, **k)) or models[-1]
    )
    torch.compiler.reset()
    with torch.no_grad():
        yield models


def compiled(function, **options):
    installed = metadata.entry_points(group="torch_dynamo_backends", name="anyshape")
    from anyshape.api.torch_backend import backend

    return torch.compile(function, backend="anyshape" if installed else backend, dynamic=True, **options)


def test_one_compile_serves_every_shape(compiles):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.linear = torch.nn.BatchNorm1d(24), torch.nn.Linear(24, 16)
            self.norm.running_mean.normal_()

        def forward(self, x):
            batch, seq, _ = x.shape
            y = self.linear(self.norm(x.reshape(batch * seq, 24))).reshape(batch, 1, seq, 16)
            return torch.nn.functional.scaled_dot_product_attention(y, y, y) / seq, batch * seq

    fast = compiled(block := Block().eval())
    for shape in [(3, 5, 24), (2, 77, 24), (9, 4, 24)]:
        x = torch.randn(shape)
        torch.testing.assert_close(fast(x), block(x), rtol=1e-4, atol=1e-5)
    assert len(compiles) == 1 and len(compiles[0].inputs) == 1


def test_other_weights_give_other_results(compiles):
    first, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()), torch.randn(5, 8)
    second = copy.deepcopy(first)
    for module in (first, second, second):
        torch.testing.assert_close(compiled(lambda m, x: m(x))(module, x), module(x))
        second[0].weight.mul_(2)
    assert len(compiles) == 3


@pytest.mark.parametrize("inference", [False, True])
def test_no_write_leaves_a_weight_stale(compiles, inference):
    with torch.inference_mode(inference), torch.no_grad():
        linear, x = torch.nn.Linear(8, 8), torch.randn(5, 8)
        first, graphs = copy.deepcopy(linear.state_dict()), [linear, lambda x: -linear(x)]
        fast = list(map(compiled, graphs))
        for write, count in [
            (lambda: None, 2),
            (lambda: linear.weight.data[3, 4].add_(1), 4),
            (linear.weight.data_ptr, 4),  # which might have been a write
            (lambda: linear.load_state_dict(first), 4),
        ]:
            write()
            torch.testing.assert_close([f(x) for f in fast], [f(x) for f in graphs])
            assert [len(model.inputs) for model in compiles] == [1] * count


def test_a_weight_that_others_can_write_stays_an_input(compiles, caplog):
    linear, x = torch.nn.Linear(8, 8), torch.randn(5, 8)
    fast, view = compiled(linear), linear.weight.detach().numpy()
    linear.bias.share_memory_()
    for _ in range(2):
        torch.testing.assert_close(fast(x), linear(x))
        view[0] += 1
    assert [len(model.inputs) for model in compiles] == [3] and "2 weights share their memory" in caplog.text


def test_a_weight_that_is_not_written_is_read_once(monkeypatch):
    from anyshape.api import torch_weights

    weight = torch.randn(4, 6).bfloat16().T
    before = torch_weights.fingerprint(weight)
    assert before == torch_weights.fingerprint(weight.contiguous()) != torch_weights.fingerprint(weight.flip(0))
    monkeypatch.setattr(torch_weights, "hashlib", None)
    weight @ weight.T
    assert torch_weights.fingerprint(weight) == before


def test_a_mode_is_accepted(compiles):
    x = torch.randn(3, 4)
    torch.testing.assert_close(compiled(lambda x: x.relu() + 1, mode="reduce-overhead")(x), x.relu() + 1)
    assert len(compiles) == 1


def test_options_bf16_and_strided_inputs(compiles):
    x = torch.randn(6, 9).bfloat16().T
    torch.testing.assert_close(compiled(lambda x: x.relu() * 2, options={"target": "ref"})(x), x.relu() * 2)
    assert compiles[0].target == "ref"


def test_a_write_to_an_input_is_refused(compiles):
    with pytest.raises(anyshape.Error, match="writes to its inputs"):
        compiled(lambda x: x.add_(1) * 2)(torch.ones(3, 4))
