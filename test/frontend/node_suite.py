"""The node tests of the onnx package, run through anyshape.backend.

    python test/frontend/node_suite.py TARGET [--match REGEX] [--part I/N] [--verbose]

It prints the counts, and exits 1 if the failures are not just those in known_failures.txt.
"""

import argparse
import re
import sys
import time
import traceback
import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

import anyshape.backend

PLAIN_TYPES = {
    getattr(TensorProto, name)
    for name in "BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 FLOAT16 BFLOAT16 FLOAT DOUBLE".split()  # noqa: SIM905
}
NOT_PLAIN_OPS = re.compile(
    r"Random|Bernoulli|Multinomial|String|Regex|^Sequence|(To|From)Sequence|Optional|Image|TfIdf"
)


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def is_plain(case):
    """Default domain, tensors of the usual numeric types, and no random, string, sequence, optional or training op."""
    graph = case.model.graph
    return (
        all(x.type.tensor_type.elem_type in PLAIN_TYPES for x in (*graph.input, *graph.output))
        and not any(node.domain or NOT_PLAIN_OPS.search(node.op_type) for node in all_nodes(graph))
        and "training" not in case.name
    )


@cache
def cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return {case.name: case for case in sorted(load_model_tests(kind="node"), key=lambda case: case.name)}


@cache
def known_failures(target):
    """The plain cases that do not pass on a target, each with its outcome."""
    known, result = {}, None
    for line in Path(__file__).with_name("known_failures.txt").read_text().splitlines():
        if line.startswith(" "):
            name, *kinds = line.split()
            if not kinds or target.partition(":")[0] in kinds:
                known[name] = result
        elif line and not line.startswith("#"):
            result = line.partition(":")[0]
    return known


def as_array(x):
    """A tensor as an array, a sequence as a list of them, and an empty optional as None."""
    if x is None or isinstance(x, list):
        return x and list(map(as_array, x))
    return onnx.numpy_helper.to_array(x) if isinstance(x, TensorProto) else np.asarray(x)


def compare(got, want, rtol, atol):
    """As onnx's own runner does, except that integers must be exact."""
    if want is None or isinstance(want, list):
        assert type(got) is type(want) and len(got or ()) == len(want or ()), f"{got} is not {want}"
        for pair in zip(got or (), want or ()):
            compare(*pair, rtol, atol)
        return
    assert (got.dtype, got.shape) == (want.dtype, want.shape), f"{got.dtype}{got.shape} is not {want.dtype}{want.shape}"
    if want.dtype.kind in "biu":
        np.testing.assert_array_equal(got, want)
    else:
        rtol = max(rtol, 2**-6) if want.dtype.name == "bfloat16" else rtol
        np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol=rtol, atol=atol)


def outcome(case, target):
    """ "passed", "refused", "wrong" or "crashed", and what happened."""
    try:
        prepared = anyshape.backend.prepare(case.model, target=target)
        results = [(prepared.run(list(map(as_array, inputs))), outputs) for inputs, outputs in case.data_sets]
    except anyshape.Error as error:
        broken = type(error).__name__ == "TargetError"
        return "crashed" if broken else "refused", str(error)
    except Exception:
        return "crashed", traceback.format_exc(limit=-4)
    try:
        for got, wanted in results:
            for y, want in zip(got, wanted, strict=True):
                compare(y, as_array(want), case.rtol, case.atol)
    except AssertionError as error:
        return "wrong", " ".join(str(error).split())[:400]
    return "passed", ""


def surprises(outcomes, target):
    """The plain cases whose outcome is not the listed one."""
    known = known_failures(target)
    return [
        f"{name}: {result}, but listed as {listed}. {detail}"
        for name, (result, detail) in outcomes.items()
        if result != (listed := known.get(name, "passed"))
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target")
    parser.add_argument("--match", default="", help="only the cases whose names match")
    parser.add_argument("--part", default="1/1", help="only every Nth case, from the Ith")
    parser.add_argument("--verbose", action="store_true", help="print each case's name before it runs")
    options = parser.parse_args()
    first, step = map(int, options.part.split("/"))
    plain = [case for name, case in cases().items() if is_plain(case) and re.search(options.match, name)]
    counts, unexpected, start = Counter(), 0, time.perf_counter()
    for case in plain[first - 1 :: step]:
        if options.verbose:
            print(case.name, flush=True)
        found = outcome(case, options.target)
        counts[found[0]] += 1
        for surprise in surprises({case.name: found}, options.target):
            print(surprise, flush=True)
            unexpected += 1
    listed = ", ".join(f"{counts[result]} {result}" for result in ("passed", "refused", "wrong", "crashed"))
    print(f"{options.target}: of {counts.total()} plain cases, {listed}, in {time.perf_counter() - start:.0f} s")
    return 1 if unexpected else 0


if __name__ == "__main__":
    sys.exit(main())
