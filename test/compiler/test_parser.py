import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import anyshape
from anyshape import Program
from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Op
from anyshape.compiler.parser import _attribute_types
from anyshape.compiler.printer import Printer
from anyshape.compiler.shape import Shape
from anyshape.compiler.symbolic import Symbol
from anyshape.compiler.tokens import _TOKEN

TEXT = """\
symbol batch in 1:64
symbol found in -inf:inf
declare "input:1"[other]
main(x: f32[batch, seq, 4], "input:1": i64[seq]) {
  guard other == seq for "node 'add'"
  guard seq // 2 <= min(32, batch)
  %0 = constant[@c0](): f32[4, 5] from "weight"
  %1 = reshape[[batch*seq, 4]](x): f32[batch*seq, 4]
  %2 = fused[dot, (a: f32[batch*seq, 4], b: f32[4, 5]) {
    %0 = dot(a, b): f32[batch*seq, 5]
    %1 = pointwise[relu](%0): f32[batch*seq, 5]
    %2 = cast[f16](%1): f16[batch*seq, 5]
    return %1, %2
  }, slots=[0, none]](%1, %0): f32[batch*seq, 5], f16[batch*seq, 5] from "a", "b"
  %3 = result[1](%2): f16[batch*seq, 5]
  %4 = slice[[0, 1], [1, 2], [batch*seq, 2]](%2): f32[batch*seq, 2]{5, 2; 1}
  %5 = top_k[1, largest=false](%4): i64[batch*seq, 1]
  %6 = constant[-3](): i64[1]
  %7 = bind[[found]](%6): i64[1]
  %8 = sizes[[-found + 1]](): i64[]
  return %3 as half, %5 as "best one", %8 as four
}
"""
CONSTANTS = {"c0": np.ones((4, 5), np.float32)}


def test_text_prints_as_it_was_read():
    assert str(Program.parse(TEXT, CONSTANTS)) == TEXT


def test_the_stored_form_holds_the_same_program():
    printer = Printer(stored=True)
    stored = printer.program(Program.parse(TEXT, CONSTANTS))
    assert len(stored) < len(TEXT)
    assert str(Program.parse(stored, printer.constants)) == TEXT


def test_shapes_output_names_and_line_breaks_are_optional():
    program = Program.parse("# a comment\nmain(x: f32[n % 2 + 1, n]) { %sum = pointwise[add](x, x); return %sum }")
    assert str(program.outputs[0]) == "output0: float32[(n % 2) + 1, n]"
    (y,) = anyshape.compile(program, "ref").run([np.ones((2, 3), np.float32)])
    assert y.tolist() == [[2] * 3] * 2


@given(st.text(), st.text(), st.text() | st.sampled_from(["min", "for", "return", "none", "f32", "inf", "as", "from"]))
def test_any_text_is_a_name(node, name, symbol):
    build = Builder()
    build.nodes = (node,)
    x = build.parameter(name, Shape.dense(DType.f32, [Symbol(symbol, 1, 9)]))
    text = str(Program(build.finish([x, build.constant(1)]), (x.dims,), (symbol, name)))
    program = Program.parse(text)
    assert (program.inputs[0].name, program.inputs[0].dims, program.output_names) == (name, x.dims, (symbol, name))
    assert program.main.instructions[0].nodes == (node,)


@given(st.sampled_from(DType), hnp.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=4), st.randoms())
def test_small_constants_keep_their_values(dtype, shape, rng):
    raw = np.frombuffer(rng.randbytes(128), np.uint8)
    value = (raw > 127 if dtype == DType.bool else raw.view(dtype.numpy))[: int(np.prod(shape))].reshape(shape)
    build = Builder()
    read = Program.parse(str(Program(build.finish([build.constant(value)]), (), ("y",)))).main.outputs[0].op.value
    assert (read.dtype, read.shape) == (value.dtype, value.shape)
    with np.errstate(invalid="ignore"):
        assert read[value == value].tobytes() == value[value == value].tobytes()
        assert np.array_equal(read != read, value != value)


@pytest.mark.parametrize("kind", Op.registry.values())
def test_every_op_has_attribute_types_that_resolve(kind):
    assert list(_attribute_types(kind)) == [field.name for field in dataclasses.fields(kind)]


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("%0 = frobnicate(x)", "line 2 .*expected an op, but found 'frobnicate'"),
        ("%0 = pointwise[neg](y)", "y is not defined"),
        ("%0 = pointwise[neg](x): f32[n]", r"gives f32\[n, 2\], not f32\[n\]"),
        ("%0 = pointwise[add](x)", "add takes 2 operands"),
        ("%0 = dot(x)", "dot does not take"),
        ("%0 = view(x)", "view does not take"),
        ("%0 = transpose(x)", "lacks an attribute"),
        ("%0 = transpose[[1, 0], 3](x)", "attributes of transpose are: order"),
        ("%0 = result[1](x)", "no result 1"),
        ("%0 = constant[@w]()", "@w was not given"),
        ("%0 = constant[1]()", "needs its shape"),
        ("%0 = constant[1, 2](): f32[3]", "2 values do not fill"),
        ("%0 = constant[300](): u8[]", "not the values of"),
        ("%0 = iota[m]()", "m is neither a dim of an input nor bound"),
        ("%0 = iota[-1]()", "negative size"),
        ("%0 = iota[1]()\n%0 = iota[2]()", "%0 is defined twice"),
        (f"%0 = iota[{'(' * 5000}1]()", "nests more than"),
        (f"%0 = iota[{'*'.join(f'(a{i} + 1)' for i in range(40))}]()", "more than 4096 terms"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_text_is_explained(body, complaint):
    with pytest.raises(anyshape.Error, match=complaint):
        Program.parse(f"main(x: f32[n, 2]) {{\n{body}\nreturn %0\n}}")


WORDS = _TOKEN.findall(TEXT)
edits = st.tuples(
    st.integers(0, len(WORDS) - 1),
    st.sampled_from(["", "-1", "0", "9" * 30, "1e999", '"\\', "é", "\0"]) | st.sampled_from([*WORDS, *Op.registry]),
)


@settings(max_examples=max(400, settings.default.max_examples))
@given(st.lists(edits, min_size=1, max_size=3), st.booleans())
def test_damaged_text_parses_or_raises_our_error(changes, stored):
    text = Printer(stored=stored).program(Program.parse(TEXT, CONSTANTS))
    words = _TOKEN.findall(text)
    for position, word in changes:
        words[position % len(words)] = word
    try:
        program = Program.parse(" ".join(words), CONSTANTS)
    except anyshape.Error:
        return
    assert str(Program.parse(str(program), CONSTANTS)) == str(program)
