"""Graphs as people build them: their inputs' dims, their order, their functions and their faults."""

import numpy as np
import onnx
import pytest
from frontend.onnx_cases import Case, assert_same, feeds, parse, peer, sizes
from onnx import helper

import anyshape
from anyshape.errors import InputError, ModelError
from anyshape.frontend import limits

ADD = "(float[batch,seq] x, float[?,seq] k) => (y) {y = Add(x, k)}"


def dims_of(graph, **options):
    return [list(map(str, port.dims)) for port in anyshape.parse_onnx(parse(graph), **options).inputs]


def mnemonics(model):
    return [ins.op.mnemonic for ins in anyshape.parse_onnx(model).main.instructions]


def test_names_the_dims_that_have_no_name():
    assert dims_of(ADD) == [["batch", "seq"], ["k_0", "seq"]]
    assert dims_of("(float[-1,-1] x, float[x_0] k) => (x) {}") == [["x_0_", "x_1"], ["x_0"]]


def test_fixes_bounds_and_restates_dims():
    program = anyshape.parse_onnx(parse(ADD), dims={"seq": np.int64(8), "b": (1, 64)}, input_dims={"x": ["b", "seq"]})
    batch, seq = program.inputs[0].dims
    assert (batch.name, batch.lo, batch.hi, seq, type(seq)) == ("b", 1, 64, 8, int)


@pytest.mark.parametrize(
    "options, complaint",
    [
        ({"dims": {"sq": 8}}, "no symbol 'sq'; it has 'batch', 'seq', 'k_0'"),
        ({"dims": {"seq": (5, 2)}}, "0 <= lo <= hi"),
        ({"dims": {"seq": "8"}}, "needs a size or bounds"),
        ({"input_dims": {"z": [1]}}, "no input 'z'; it has 'x', 'k'"),
        ({"input_dims": {"x": [1]}}, "'x' has rank 2, but 1 dims were given"),
        ({"input_dims": {"x": "ab"}}, "needs a list"),
    ],
)
def test_explains_bad_options(options, complaint):
    with pytest.raises(InputError, match=complaint):
        anyshape.parse_onnx(parse(ADD), **options)


def test_an_input_of_unknown_rank_needs_input_dims():
    graph = "(float[] x) => (y) {y = Neg(x)}"
    with pytest.raises(ModelError, match=r"'x' has no declared rank.*input_dims"):
        dims_of(graph)
    assert dims_of(graph, input_dims={"x": [None, 3]}) == [["x_0", "3"]]


def test_takes_an_untidy_graph(target):
    tidy = parse("(float[n,3] x, float[3] w) => (y) {a = Add(x, w) b = Relu(a) y = Mul(a, b)}")
    odd = {"x": 'in "x"\n*/ %0', "a": "é/\\", "y": "}; #include <y>"}
    model = parse(
        "(float[n,3] x, float[3] w) => (float[7,7,7] y) {y = Mul(a, b) b = Relu(a) u = Unknown(x) a = Add(x, w)}"
    )
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "min(512, n) + 1"
    model.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [3]))
    for port in (*model.graph.input, *model.graph.output):
        port.name = odd.get(port.name, port.name)
    for node in model.graph.node:
        node.input[:], node.output[:] = ([odd.get(name, name) for name in side] for side in (node.input, node.output))
    x = feeds(tidy, {"n": 2})["x"]
    assert_same(anyshape.compile(model, target).run({odd["x"]: x}), peer(tidy).run(None, {"x": x}))


def test_reads_a_sparse_initialiser():
    model = parse("(float[2,2] x) => (y) {y = Add(x, s)}")
    values, indices = (
        onnx.numpy_helper.from_array(np.float32([5, 7]), "s"),
        onnx.numpy_helper.from_array(np.int64([1, 2])),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
    assert_same(anyshape.compile(model, "ref").run([np.ones((2, 2), np.float32)]), [np.float32([[1, 6], [8, 1]])])


def test_shape_arithmetic_leaves_only_views():
    model = parse(
        """(float[b,s,12] x) => (y) <int64 i = {1}, int64[1] a = {0}, int64[2] t = {-1,4}, int64[1] m = {-1}>
           {d = Shape(x) n = Gather(d, i) u = Unsqueeze(n, a) f = Shape<end = 1>(x) c = Concat<axis = 0>(f, u, t)
            r = Reshape(x, c) g = Concat<axis = 0>(m, f, m, m, m) e = Equal(g, m) o = Neg(m) h = Where(e, o, g)
            y = Expand(r, h)}"""
    )
    assert set(mnemonics(model)) == {"reshape"}
    assert str(anyshape.parse_onnx(model).outputs[0]) == "y: float32[1, b, s, 3, 4]"


@pytest.mark.parametrize("rounding", ["Floor", "Ceil", "Identity"])
@pytest.mark.parametrize(
    "op, factor, folds", [("Div", 3, True), ("Div", 2.5, True), ("Mul", 0.75, True), ("Mul", 0.7, False)]
)
def test_sizes_pass_through_floats(op, factor, folds, rounding):
    graph = f"""(float[n] x) => (y) <float k = {{{factor}}}>
        {{s = Shape(x) f = Cast<to = 1>(s) g = {op}(f, k) r = {rounding}(g) t = Cast<to = 7>(r)
          y = ConstantOfShape(t)}}"""
    Case(graph, sizes("n", *range(31))).check("ref")
    assert ("bind" not in mnemonics(parse(graph))) == folds


@pytest.mark.parametrize("rounding", ["Floor", "Ceil", "Identity"])
@pytest.mark.parametrize("sum_", ["Add(g, c)", "Add(c, g)", "Sub(g, c)", "Sub(c, g)"])
def test_a_scaled_size_takes_whole_numbers_in_floats(sum_, rounding):
    graph = f"""(float[n] x) => (y) <float k = {{3}}, float c = {{4}}, int64 more = {{9}}>
        {{s = Shape(x) f = Cast<to = 1>(s) g = Div(f, k) h = {sum_} r = {rounding}(h) t = Cast<to = 7>(r)
          u = Add(t, more) y = ConstantOfShape(u)}}"""
    Case(graph, sizes("n", *range(20))).check("ref")
    assert "bind" not in mnemonics(parse(graph))


def test_a_size_padded_to_a_multiple_divides_exactly():
    graph = """(float[n] x) => (y) <int64[1] k = {7}, int64[1] z = {0}, int64[2] t = {-1,7}>
        {s = Shape(x) m = Mod(s, k) d = Sub(k, m) e = Mod(d, k) p = Concat<axis = 0>(z, e) q = Pad(x, p)
         y = Reshape(q, t)}"""
    Case(graph, sizes("n", *range(1, 16))).check("ref")
    assert not anyshape.parse_onnx(parse(graph)).main.guards


def test_a_reshape_keeps_what_is_known_of_its_target(target):
    graph = """(float[n,6,4] x, int64[1] k) => (y) <int64[1] z = {0}, int64[1] c = {4}>
        {s = Concat<axis = 0>(z, k, c) y = Reshape(x, s)}"""
    compiled = Case(graph, sizes("n k", (2, [6]), (1, [-1]), (3, [0]))).check(target)
    assert compiled.outputs[0].dims[::2] == (compiled.inputs[0].dims[0], 4)


def test_a_value_is_read_back_once_and_its_known_neighbours_stay_known():
    model = parse(
        """(float[1,1] x, int32 k) => (y, z) <int64[1] a = {0}, int64[1] c = {5}>
           {l = Cast<to = 7>(k) u = Unsqueeze(l, a) s = Concat<axis = 0>(u, c) y = Expand(x, s)
           z = ConstantOfShape(u)}"""
    )
    y, z = anyshape.parse_onnx(model).outputs
    assert (mnemonics(model).count("bind"), y.dims) == (1, (*z.dims, 5))


def test_the_same_mask_has_one_count():
    model = parse("(bool[n] m) => (y, z) {y = NonZero(m) z = NonZero(m)}")
    assert mnemonics(model).count("bind") == 1


FUNCTIONS = """
<domain: "local", opset_import: ["": 21]>
Leak <slope: float = 0.5> (x, top) => (y, unused)
    {l = LeakyRelu<alpha: float = @slope>(x) y = Clip(l, "", top) unused = Neg(x)}
<domain: "local", opset_import: ["": 21, "local": 1]>
Twice <amount> (x) => (y) {t = local.Leak<slope: float = @amount>(x) y = local.Leak(t)}
"""


def test_inlines_functions_with_their_attributes_and_optional_inputs(target):
    model = parse(
        "(float[n] x, float t) => (y, z) {y = local.Twice<amount = 0.1>(x) z = local.Leak(x, t)}", 21, FUNCTIONS
    )
    assert_same(
        anyshape.compile(model, target).run([np.float32([-20, 4]), np.float32(3)]), np.float32([[-1, 4], [-10, 3]])
    )
    assert ("Twice:y/Leak:t/LeakyRelu:l",) in {ins.nodes for ins in anyshape.parse_onnx(model).main}


def test_a_standard_body_is_credited_to_its_node(target):
    graph = "(float[n] x) => (y) {y = Shrink<lambd = 0.3, bias = 0.1>(x)}"
    Case(graph, sizes("n", 1, 9)).check(target)
    assert {ins.nodes for ins in anyshape.parse_onnx(parse(graph)).main.instructions} == {("Shrink:y",)}


def test_one_error_lists_every_unsupported_op():
    function = '<domain: "local", opset_import: ["": 21]> F (x) => (y) {y = Hidden(x)}'
    model = parse("(float[n] x) => (y) {a = Foo(x) b = Foo(a) c = com.microsoft.Bar(b) y = local.F(c)}", 21, function)
    with pytest.raises(ModelError) as caught:
        anyshape.parse_onnx(model)
    assert str(caught.value).splitlines() == [
        "the model uses 3 unsupported ops:",
        "  Foo: node 'Foo:a' and 1 more",
        "  Hidden: node 'Hidden:y'",
        "  com.microsoft.Bar: node 'Bar:c'",
    ]


@pytest.mark.parametrize(
    "graph, opset, complaint",
    [
        ("(float[n] x) => (y) {y = Add(x, z) z = Neg(y)}", 21, "cycle through the nodes 'Add:y', 'Neg:z'"),
        ("(float[n] x) => (y) {y = Add(x, z)}", 21, r"node 'Add:y' \(Add\): 'z' is not an input"),
        ("(float[n] x) => (y) {z = Neg(x)}", 21, "'y' is not an input"),
        ("(float[n] x) => (y) {y = Neg(x) y = Abs(x)}", 21, "'y', which is already defined"),
        ("(float[2,3] x) => (y) {y = MatMul(x, x)}", 21, r"node 'MatMul:y' \(MatMul\): .*3 must equal 2"),
        ("(float[2] x, float[3] k) => (y) {y = Add(x, k)}", 21, r"node 'Add:y' .*3 must equal 2"),
        ("(float[2] x, int64[2] k) => (y) {y = Add(x, k)}", 21, r"add does not take f32\[2\], i64\[2\]"),
        ("(float[2] x) => (y) {y = MatMul(x)}", 21, r"its input 1 \(b\) is missing"),
        ("(float[2] x) => (y) {y = Softmax(x, x)}", 21, "at most 1 inputs"),
        ("(float[2] x) => (y) {y = Softmax<axis = 1.0>(x)}", 21, "'axis' must be of type int"),
        ("(float[2] x) => (y) {y = Concat(x, x)}", 21, "the attribute 'axis' is missing"),
        ("(int64[2] x) => (y) {y = LpNormalization(x)}", 21, "inf is not a value of the type i64"),
        ("(string[2] x) => (x) {}", 21, "input 'x': the element type string"),
        ("(map(int64, float[2]) x) => (x) {}", 21, "input 'x' has a map"),
        ("(float[2] x) => (y) {y = Cast<to = 17>(x)}", 21, "output 'y': the element type float8e4m3fn"),
        ("(float[2] x) => (y) {s = SequenceConstruct(x) y = Neg(s)}", 21, r"its input 0 .* is a sequence"),
        ("(float[2] x) => (y) {y = Add(x, x)}", 6, "Add as opset 6 defines it"),
        ("(float[2] x) => (y) {y = Add(x, x)}", 999, "opset 999"),
        (f"(float{[1] * 33} x) => (x) {{}}", 21, "rank 33, and the limit is 32"),
        (f"(float{[1] * 32} x) => (y) {{y = Unsqueeze<axes = [0]>(x)}}", 11, "rank 33, and the limit is 32"),
    ],
)
def test_explains_a_faulty_graph(graph, opset, complaint):
    with pytest.raises(ModelError, match=complaint):
        anyshape.parse_onnx(parse(graph, opset))


def test_refuses_functions_that_recur_or_multiply():
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    graph = "(float[n] x) => (y) {y = local.F0(x)}"
    with pytest.raises(ModelError, match=f"nest more than {limits.MAX_NESTING} deep"):
        anyshape.parse_onnx(parse(graph, 21, f"{header} F0 (x) => (y) {{y = local.F0(x)}}"))
    doubling = [f"{header} F{k} (x) => (y) {{t = local.F{k + 1}(x) y = local.F{k + 1}(t)}}" for k in range(30)]
    with pytest.raises(ModelError, match=f"the limit is {limits.MAX_NODES}"):
        anyshape.parse_onnx(parse(graph, 21, " ".join([*doubling, f"{header} F30 (x) => (y) {{y = Neg(x)}}"])))


def test_imports_a_long_chain_in_reverse_order():
    nodes = " ".join(f"x{k + 1} = {('Sin', 'Transpose')[k % 2]}(x{k})" for k in reversed(range(10_000)))
    assert len(mnemonics(parse(f"(float[n,m] x0) => (x10000) {{{nodes}}}"))) == 10_000


def test_a_huge_constant_is_not_made():
    graph = "(float x) => (y) <int64[2] s = {4000000,4000000}> {c = ConstantOfShape(s) e = Exp(c) y = Add(e, x)}"
    assert anyshape.parse_onnx(parse(graph)).outputs[0].dims == (4_000_000, 4_000_000)
