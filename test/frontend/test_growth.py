"""No expression, text or count of kernels grows faster than the graph, and folded sizes keep their type's meaning."""

import numpy as np
import pytest
from frontend.onnx_cases import Case, parse, run, sizes

import anyshape
from anyshape.compiler import symbolic as sym
from anyshape.compiler.printer import Printer

NUMBERS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] back = {-1}, int64[1] many = {50},
              int64[1] end = {9223372036854775807}, int64[6] pads = {0, 0, 1, 0, 0, 0}>"""
LAYERS = {  # each makes v# of v@
    "wavenet": "s@ = Slice(v@, two, end, two) c@ = Conv(v@, w) t@ = Tanh(c@) v# = Add(s@, t@)",
    "difference": "s@ = Slice(v@, one, end, two) t@ = Slice(v@, zero, back, two) v# = Max(s@, t@)",
    "tail": "c@ = Conv(v@, w) h@ = Shape<start = 2>(c@) k@ = Neg(h@) s@ = Slice(v@, k@, end, two) v# = Min(s@, c@)",
    "fraction": "h@ = Shape<start = 2>(v@) k@ = Div(h@, many) s@ = Slice(v@, k@, back, two) v# = Pad(s@, pads)",
    "reversal": "s@ = Slice(v@, back, zero, two, back) v# = Tanh(s@)",
}


def chain(kind, depth):
    layers = " ".join(LAYERS[kind].replace("@", str(at)).replace("#", str(at + 1)) for at in range(depth))
    return f"(float[1,2,n] v0, float[2,2,3] w) => (z) {NUMBERS} {{{layers} z = Identity(v{depth})}}"


def text_and_constants(program):
    printer = Printer()
    return printer.program(program), printer.constants


@pytest.mark.parametrize("kind", LAYERS)
def test_the_text_of_a_chain_grows_in_step_with_it_and_reads_back(kind):
    short, long = (anyshape.parse_onnx(parse(chain(kind, depth))) for depth in (8, 16))
    assert len(str(long)) < 2.6 * len(str(short))
    assert len(str(long.outputs[0])) < 3 * len(str(short.outputs[0]))
    assert anyshape.Program.parse(*text_and_constants(long)).outputs == long.outputs


def test_layers_that_shorten_an_axis_share_their_kernels(target):
    model = Case(chain("wavenet", 9), sizes("n", 19, 60)).check(target)
    assert len({launch.kernels for launch in model.launches}) <= 4


def test_a_deep_chain_has_a_plain_output_size_and_overflows_no_stack():
    model = Case(chain("difference", 200), sizes("n", 201, 3)).check("cpu")
    assert str(model.outputs[0]) == "z: float32[1, 2, max(0, n - 200)]"


def test_the_parts_of_a_split_share_their_kernels(target):
    parts = ", ".join(f"z{at}" for at in range(40))
    model = Case(f"(float[n,3] x) => ({parts}) {{{parts} = Split<num_outputs = 40>(x)}}", sizes("n", 80, 199)).check(
        target
    )
    assert len({launch.kernels for launch in model.launches}) <= 2


def test_a_concat_of_many_symbols_is_joined_in_rounds_that_share_their_kernels():
    inputs, names = (", ".join(form.format(at) for at in range(51)) for form in ("float[b,n{0}] x{0}", "x{0}"))
    runs = [{"b": 2} | {f"n{at}": (at + shift) % 3 for at in range(51)} for shift in (0, 1)]
    model = Case(f"({inputs}) => (z) {{z = Concat<axis = 1>({names})}}", runs).check("cpu")
    assert len({launch.kernels for launch in model.launches}) <= 3


@pytest.mark.parametrize("op", ["Sum", "Max"])
def test_many_operands_with_a_symbol_each_are_broadcast_once(op):
    def graph(count):
        inputs, names = (", ".join(form.format(at) for at in range(count)) for form in ("float[n{0}] x{0}", "x{0}"))
        return f"({inputs}) => (z) {{z = {op}({names})}}"

    short, long = (anyshape.parse_onnx(parse(graph(count))) for count in (30, 60))
    assert len(str(long)) < 2.2 * len(str(short)) and len({x.dims for x in long.main.instructions}) == 1
    runs = [{f"n{at}": size if at % 7 == 3 else 1 for at in range(60)} for size in (1, 19)]
    model = Case(graph(60), runs).check("cpu" if op == "Sum" else "ref")
    assert len({launch.kernels for launch in model.launches}) <= 2


def test_a_chain_of_choices_between_sizes_stays_small():
    layer = "k{0} = Constant<value_ints = [{0}]>() c{0} = Equal(s, k{0})"
    layer += " u{0} = Add(v{0}, v{0}) v{1} = Where(c{0}, u{0}, v{0})"
    layers = " ".join(layer.format(at, at + 1) for at in range(24))
    graph = f"(float[n] x) => (z) {{s = Shape(x) v0 = Identity(s) {layers} z = Identity(v24)}}"
    Case(graph, sizes("n", 3, 30)).check("ref")
    assert len(str(anyshape.parse_onnx(parse(graph)))) < 100_000


def test_an_axis_that_is_cut_and_joined_again_keeps_its_size():
    graph = f"""(float[1,1,n] x) => (z) {NUMBERS} {{
        a = Slice(x, two, end, two) b = Slice(x, zero, two, two) z = Concat<axis = 2>(a, b)}}"""
    assert Case(graph, sizes("n", 0, 1, 5)).check("ref").outputs[0].dims[2] == sym.Symbol("n")


def test_a_broken_guard_is_told_in_words():
    graph = (
        f"(float[1,1,n] x, float[1,1,4] y) => (z) {NUMBERS} {{s = Slice(x, one, back, two) z = Concat<axis = 0>(s, y)}}"
    )
    with pytest.raises(anyshape.Error, match=r"axis 2 of f32\[1, 1, 4\]: 4 must equal 7 \(with n = 9\)"):
        run(graph, n=9)


@pytest.mark.parametrize(
    "steps",
    [
        "a = Cast<to = 6>(s) b = Mul(a, k) z = Div(b, d)",
        "a = Cast<to = 6>(s) b = Mul(a, k) z = Cast<to = 7>(b)",
        "a = Cast<to = 6>(s) b = Mul(a, k) z = Max(b, d)",
        "c = Cast<to = 7>(k) a = Mul(s, c) b = Cast<to = 6>(a) z = Less(b, d)",
        "c = Cast<to = 7>(k) a = Mul(s, c) b = Mul(a, c) e = Mul(b, c) z = Div(e, c)",
        "a = Cast<to = 2>(s) b = Cast<to = 7>(a) z = ConstantOfShape(b)",
        "a = Cast<to = 1>(s) b = Mul(a, f) c = Add(b, a) z = Cast<to = 7>(c)",
        "a = Cast<to = 1>(s) b = Mul(a, f) z = Cast<to = 7>(b)",
        "a = Cast<to = 1>(s) t = Cast<to = 1>(d) b = Div(a, t) c = Add(b, f) e = Ceil(c) z = Cast<to = 7>(e)",
    ],
)
def test_arithmetic_on_sizes_wraps_and_rounds_as_its_type_does(steps):
    numbers = "<int32[1] k = {1000000007}, int32[1] d = {7}, float[1] f = {16000001}>"
    Case(f"(float[n] x) => (z) {numbers} {{s = Shape(x) {steps}}}", sizes("n", 1, 3, 301)).check("cpu")


def test_ordinary_int32_sizes_still_fold_and_a_guard_catches_the_rest():
    graph = """(float[n,m,k] x) => (z) <int32[1] c = {1024}> {
        s = Shape<end = 1>(x) a = Cast<to = 6>(s) b = Mul(a, c) t = Cast<to = 7>(b) z = ConstantOfShape(t)}"""
    model = anyshape.compile(parse(graph), "ref")
    assert str(model.outputs[0]) == "z: float32[1024*n]"
    with pytest.raises(anyshape.Error, match="arithmetic on sizes in int32"):
        model.run([np.empty((1 << 21, 0, 0), np.float32)])
