"""The work of importing and of the passes is linear in the graph, and none of it recurses along the graph.

Work is counted in function calls, not timed.
"""

import cProfile

import pytest
from passes import graphs

import anyshape
from anyshape.api.recipe import Recipe
from anyshape.compiler.pipeline import run_passes
from anyshape.verify import verify


def calls(model):
    with cProfile.Profile() as profile:
        run_passes(anyshape.parse_onnx(model), Recipe.of("cpu", "fp16").passes)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("form", graphs.FORMS)
def test_work_is_linear(form):
    calls(form(120))  # so that imports and caches count for neither
    assert calls(form(1200)) < 11.5 * calls(form(120))


@pytest.mark.parametrize("form", [graphs.views, graphs.shuffles])
def test_many_reshapes_in_a_row_give_short_kernels(form, target):
    report = verify(form(52), target, dims={"n": (0, 40)}, shapes=3)
    assert report.passed, report
    assert all(len(kernel.source) < 200_000 for site in report.model.launches for kernel in site.kernels)
