"""onnx's node tests, held to known_failures.txt."""

import copy
import dataclasses
import re

from frontend import node_suite


def plain_cases():
    return [case for case in node_suite.cases().values() if node_suite.is_plain(case)]


def test_the_plain_cases_fail_just_as_listed(target):
    """All of them on ref. A compiled target takes minutes for that, so it gets a sample, and cpu the listed ones."""
    known, step = node_suite.known_failures(target), {"ref": 1, "cpu": 17}.get(target, 67)
    cases = [case for k, case in enumerate(plain_cases()) if k % step == 0 or (target == "cpu" and case.name in known)]
    assert known.keys() <= {case.name for case in plain_cases()}
    assert not node_suite.surprises({case.name: node_suite.outcome(case, target) for case in cases}, target)


def test_the_other_cases_pass_or_are_refused():
    """Random ops aside, whose expected values are those of one generator."""
    others = [case for case in node_suite.cases().values() if not node_suite.is_plain(case)]
    others = [case for case in others if "bernoulli" not in case.name and "training_dropout" not in case.name]
    outcomes = {case.name: node_suite.outcome(case, "ref") for case in others}
    assert not {name: result for name, result in outcomes.items() if result[0] not in ("passed", "refused")}
    structured = {name: result[0] for name, result in outcomes.items() if re.search("seq|optional|_opt", name)}
    refused = [name for name, result in structured.items() if result != "passed"]
    assert len(structured) > 30 and refused == ["test_loop16_seq_none"]  # whose growing sequence has two ranks


def with_symbolic_dims(case):
    """The case with a symbol for every dim of its inputs, except those of integer vectors such as shapes."""
    model = copy.deepcopy(case.model)
    for x, value in zip(model.graph.input, case.data_sets[0][0]):
        if node_suite.as_array(value).ndim > 1 or node_suite.as_array(value).dtype.kind not in "iu":
            for dim in x.type.tensor_type.shape.dim:
                dim.Clear()
    return dataclasses.replace(case, model=model)


def test_the_cases_pass_with_symbolic_dims_or_ask_for_fixed_ones():
    known = node_suite.known_failures("ref")
    cases = [with_symbolic_dims(case) for case in plain_cases() if case.name not in known]
    outcomes = {case.name: node_suite.outcome(case, "ref") for case in cases}
    failures = {name: detail for name, (result, detail) in outcomes.items() if result != "passed"}
    assert not {name: detail for name, detail in failures.items() if "be fixed" not in detail}
    assert len(failures) < 100
