"""The built-in verify programs.

Every compile for the emulator runs g++, so it gets one program in six in CI and fewer elsewhere, unless `--target`
names it.
"""

import os

import pytest

from anyshape.verify.programs import PROGRAMS

EMULATED = list(PROGRAMS)[:: 6 if os.environ.get("CI") == "true" else 18]


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        named = metafunc.config.getoption("target")
        cases = [(name, where) for where in named or ["cpu"] for name in PROGRAMS]
        cases += [] if named else [(name, "emu:gfx942") for name in EMULATED]
        marks = {True: [pytest.mark.needs("g++")], False: []}
        metafunc.parametrize("name, where", [pytest.param(*case, marks=marks["emu" in case[1]]) for case in cases])


def test_matches_the_reference(name, where):
    sample = PROGRAMS[name]
    report = sample.verify(where, shapes=7, effort=10**6)
    assert report.passed, report
    if sample.launches and where != "ref":
        assert len(report.model.launches) == sample.launches


def test_there_are_enough():
    assert len(PROGRAMS) >= 150
