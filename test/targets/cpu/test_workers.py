"""Compiling the CPU's kernels in several processes."""

import sys
import time

import pytest

import anyshape
from anyshape.api.recipe import Recipe
from anyshape.targets.cpu import workers
from anyshape.verify.programs import PROGRAMS


def kernels():
    build = Recipe.of("cpu").make(anyshape.parse_onnx(PROGRAMS["unique_i64"].onnx()))
    return [vars(kernel) for kernel in build.kernels]


@pytest.fixture
def expected(monkeypatch):
    alone = kernels()
    monkeypatch.setattr(workers, "GROUPS_PER_WORKER", 1)
    monkeypatch.setattr(workers, "usable_cores", lambda: 3)
    return alone


def idle_until(monkeypatch, condition):
    """Keep this process from the groups while the workers should have them. Gives the names of those that it makes."""

    def do_here(job, name, original=workers._Job.do_here):
        deadline = time.monotonic() + 60
        while not condition(job) and time.monotonic() < deadline:
            time.sleep(0.01)
        made_here.update({name} - job.done.keys())
        return original(job, name)

    made_here = set()
    monkeypatch.setattr(workers._Job, "do_here", do_here)
    return made_here


def test_workers_make_the_very_same_kernels(expected, monkeypatch):
    made_here = idle_until(monkeypatch, lambda job: not job.waiting)
    assert kernels() == expected
    assert len(made_here) <= 1 < len(expected)


def test_a_compile_needs_no_worker(expected, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    assert kernels() == expected


def test_the_group_that_a_worker_dies_at_is_compiled_here(expected, monkeypatch):
    dying = workers._PROGRAM.replace("; serve()", "; serve.__globals__['variants'] = None; serve()")
    assert dying != workers._PROGRAM
    monkeypatch.setattr(workers, "_PROGRAM", dying)
    idle_until(monkeypatch, lambda job: len(job.waiting) <= len(job.groups) - 3)  # until each of the three has one
    assert kernels() == expected
