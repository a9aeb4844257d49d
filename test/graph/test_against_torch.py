"""Every node and its gradients against PyTorch in float64."""

import contextlib

import pytest
from graph import cases, image_cases, sequence_cases
from graph.checking import check

with contextlib.suppress(ImportError):  # the mark reports it
    from graph import torch_cases

pytestmark = pytest.mark.needs("torch")

CASES = cases.CASES | image_cases.CASES | sequence_cases.CASES


def pytest_generate_tests(metafunc):
    """test_nodes.py compiles the nodes of cases.py already, so only --exhaustive adds them, and fixed dims."""
    if "name" in metafunc.fixturenames:
        everything = metafunc.config.getoption("exhaustive")
        metafunc.parametrize("name", [name for name in CASES if everything or name not in cases.CASES])
        metafunc.parametrize("overridden", [True, False][: 1 + everything])


@pytest.mark.filterwarnings("ignore:.*unit-size grids")
def test_a_node_agrees_with_pytorch(name, target, overridden):
    check(CASES[name], target, torch_cases.reference(name), overridden=overridden)


def test_the_pointwise_modes_agree_with_pytorch():
    assert cases.check_modes("cpu", {name: torch_cases.mode(name) for name in cases.FORMULAS}) == 50
