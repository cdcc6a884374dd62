"""Patterns and rules on ONNX's own operators: what matches, and what is built in each opset."""

import numpy as np
import pytest

import regraft
from regraft.matcher import (
    RuleError,
    any_association,
    build,
    by_example,
    capture,
    fold,
    is_const,
    moved_axis,
    op,
    optional,
    repeated,
    rest,
    rule,
    wildcard,
)
from regraft.testing import (
    assert_keeps_values,
    assert_matches,
    assert_no_match,
    assert_rewrites,
    module,
    onnx_model,
)
from regraft.testing.onnx_runtime import run
from tests.frontends import samples
from tests.onnx_rewriting.support import model
from tests.support import floats

P, B = op.onnx, build.onnx
x, y = capture("x"), capture("y")
IMAGE = "(float[n, 4, 6, 7] x) => (float[] y)"


def one(node, opset=18, signature=IMAGE, **weights):
    return model(f"{signature} {{ {node} }}", opset, w=floats(4, 4, 3, 3), **weights)


def fires(pattern, proto):
    """Whether a rule with this pattern would be offered a match."""
    return "returned None" in regraft.why_not(rule(pattern)(lambda: None), proto)


@pytest.mark.parametrize(
    ("pattern", "node", "opset", "weights"),
    [
        (P.ReduceMean(x, axes=(2, 3)), "y = ReduceMean <axes = [-1, 2]> (x)", 13, {}),
        (P.ReduceMean(x, [2, 3]), "y = ReduceMean (x, a)", 18, {"a": [3, -2]}),
        (P.ReduceMean(x, is_const()), "y = ReduceMean <axes = [1]> (x)", 13, {}),
        (P.ReduceSum(x, axes=range(4)), "y = ReduceSum (x)", 18, {}),
        (P.ReduceSum(x), "y = ReduceSum (x, a)", 18, {"a": np.zeros(0, "int64")}),
        (P.ReduceSum(x, axes=1), "a = Neg (b)  y = ReduceSum (x, a)", 18, {"b": [3]}),
        (
            P.Unsqueeze(x, axes=4),
            "a = Constant <value_ints = [-1]> ()  y = Unsqueeze (x, a)",
            18,
            {},
        ),
        (P.Transpose(x, perm=(3, 2, 1, 0)), "y = Transpose (x)", 18, {}),
        (P.Transpose(x, perm=moved_axis(1, -1)), "y = Transpose <perm = [0, 2, 3, 1]> (x)", 9, {}),
        (
            P.Conv(x, y),
            "y = Conv <kernel_shape = [3, 3], strides = [1, 1], group = 1> (x, w)",
            9,
            {},
        ),
        (P.Conv(x, y), 'y = Conv <auto_pad = "VALID"> (x, w)', 18, {}),
        (P.Conv(x, y, pads=1), 'y = Conv <auto_pad = "SAME_UPPER"> (x, w)', 18, {}),
        (P.Conv(x, y, auto_pad="SAME_LOWER"), "y = Conv <pads = [1, 1, 1, 1]> (x, w)", 18, {}),
        (
            P.Conv(x, y, strides=2, pads=(0, 1, 1, 1)),
            'y = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (x, w)',
            18,
            {},
        ),
        (P.Softmax(x), "y = Softmax <axis = 3> (x)", 11, {}),
        (P.Softmax(x, axis=(1, 2, 3)), "y = Softmax (x)", 11, {}),
        (P.Clip(x, min=0), "y = Clip <min = 0.0> (x)", 9, {}),
        (P.Clip(x, None, y), "y = Clip (x, , a)", 18, {"a": np.float32(1)}),
        (P.Clip(x, y, None), "y = Clip (x, a)", 18, {"a": np.float32(1)}),
        (
            P.Pad(x, pads=(0, 0, 0, 1, 0, 0, 0, 2)),
            "y = Pad (x, p, , a)",
            18,
            {"p": [1, 2], "a": [-1]},
        ),
        (
            P.Slice(x, 1, 7, axes=3),
            "y = Slice <starts = [-6], ends = [99], axes = [-1]> (x)",
            9,
            {},
        ),
        (P.Split(x, split=(2, 2), axis=1), "a, y = Split <axis = 1, num_outputs = 2> (x)", 18, {}),
        (P.Cast(x, to="float16"), "y = Cast <to = 10> (x)", 9, {}),
        (P.LeakyRelu(x, alpha=0.1), "y = LeakyRelu <alpha = 0.1> (x)", 18, {}),
        (P.Reshape(x, y), "y = Reshape <allowzero = 1> (x, a)", 18, {"a": [-1, 7]}),
        (P.TopK(x, k=2)[1], "v, y = TopK <k = 2> (x)", 9, {}),
        (P.Relu(P.Dropout(x)), "d, mask = Dropout (x)  y = Relu (d)", 18, {}),
        (P.Relu(P.Dropout(x)[0]), "d, m = Dropout (x)  n = Not (m)  y = Relu (d)", 18, {}),
        (P.Relu(P.Dropout(x)[0]), "d = Dropout (x)  y = Relu (d)", 18, {}),
        (P.GridSample(x, y), "y = GridSample (x, w)", 16, {}),
        (x * P.Sigmoid(x), "s = Sigmoid (x)  y = Mul (s, x)", 18, {}),
        (P.Max(P.Neg(x), x, 0), "n = Neg (x)  y = Max (a, x, n)", 18, {"a": np.float32(0)}),
        (P.Sum(P.Neg(x), ...), "n = Neg (x)  y = Sum (x, n, x)", 18, {}),
        (
            P.Concat(rest("all", each=P.Neg), axis=-1),
            "n = Neg (x)  y = Concat <axis = 3> (n, n)",
            18,
            {},
        ),
        (P.Abs(repeated(P.Neg, x, at_least=2)), "a = Neg (x)  b = Neg (a)  y = Abs (b)", 18, {}),
        (P.Abs(optional(P.Neg, x)), "y = Abs (x)", 18, {}),
        (
            any_association(P.Add(x + y, P.Neg(x))),
            "n = Neg (x)  a = Add (n, x)  y = Add (w, a)",
            18,
            {},
        ),
        (
            P.Add(x, is_const(0, computed=True)),
            "s = Shape (x)  z = ConstantOfShape (s)  y = Add (x, z)",
            18,
            {},
        ),
        (P("com.microsoft").Gelu(x), "y = com.microsoft.Gelu (x)", 18, {}),
        (P("mine").Unheard(x, level=3), "y = mine.Unheard <level = 3> (x)", 18, {}),
        (P("mine").Unheard(x).ignoring(), "y = mine.Unheard <level = 3> (x)", 18, {}),
    ],
    ids=str,
)
def test_equal_meanings_match(pattern, node, opset, weights):
    proto = one(node, opset, **weights)
    assert fires(pattern, proto), regraft.why_not(rule(pattern)(lambda: None), proto)


@pytest.mark.parametrize(
    ("pattern", "node", "opset", "reason"),
    [
        (
            P.ReduceMean(x, axes=2),
            "y = ReduceMean <axes = [2], keepdims = 0> (x)",
            13,
            "keepdims is 0",
        ),
        (
            P.ReduceSum(x),
            "y = ReduceSum <noop_with_empty_axes = 1> (x)",
            18,
            "noop_with_empty_axes",
        ),
        (P.ReduceSum(x), "a = Shape (x)  y = ReduceSum (x, a)", 18, "axes is not known"),
        (P.Conv(x, y), "y = Conv <pads = [1, 1, 1, 1]> (x, w)", 18, "pads is (1, 1, 1, 1)"),
        (P.Conv(x, y), 'y = Conv <auto_pad = "SAME_UPPER"> (x, w)', 18, "pads is (1, 1, 1, 1)"),
        (P.Conv(x, y), "y = Conv (x, w, w)", 18, "operand count is 3"),
        (P.Conv(x, y, capture("b")), "y = Conv (x, w)", 18, "operand count is 2"),
        (P.Clip(x, y, wildcard()), "y = Clip (x, , w)", 18, "left out"),
        (P.Softmax(x, axis=1), "y = Softmax <axis = 1> (x)", 11, "axis is (1, 2, 3)"),
        (P.Resize(x, None, y), "y = Resize (x, w)", 10, "asymmetric"),
        (P.Sub(P.Neg(x), x), "n = Neg (x)  y = Sub (x, n)", 18, "wanted Neg"),
        (P.Gelu(x), "y = com.microsoft.Gelu (x)", 18, "the graph has no Gelu"),
        (P.Relu(x) * y, "y = Abs (x)", 18, "the graph has no Mul"),
        (P("mine").Unheard(x), "y = mine.Unheard <level = 3> (x)", 18, "has level"),
        (P.Relu(P.Neg(x).used_once()), "y = Neg (x)  z = Relu (y)", 18, "use count is 2"),
    ],
    ids=str,
)
def test_other_meanings_do_not_and_say_why(pattern, node, opset, reason):
    assert_no_match(rule(pattern)(lambda: None), one(node, opset), because=reason)


def test_an_automatic_padding_that_depends_on_a_size_is_no_pads():
    signature = "(float[1, 4, h, 7] x) => (float[] y)"
    proto = one('y = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (x, w)', 18, signature)
    assert not fires(P.Conv(x, y, strides=2, pads=wildcard()), proto)
    assert fires(P.Conv(x, y, strides=2, auto_pad="SAME_UPPER"), proto)


def test_the_default_of_an_input_is_no_constant():
    proto = one("y = ReduceSum (x, a)", 18, "(float[2, 3] x, int64[1] a) => (float[] y)", a=[1])
    assert not regraft.find(P.ReduceSum(x, is_const()), proto)
    assert not regraft.find(P.ReduceSum(x, axes=1), proto)


def test_captures_are_in_their_normal_spelling():
    slices = P.Slice(x, **{name: capture(name) for name in ("starts", "ends", "axes", "steps")})
    (match,) = assert_matches(slices, one("y = Slice (x, a, b, c)", a=[-2], b=[99], c=[-1]))
    assert match.captures == {
        "x": match["x"],
        "starts": (5,),
        "ends": (7,),
        "axes": (3,),
        "steps": (1,),
    }
    assert (match.root.op, match.root.name, match["x"].dtype) == ("Slice", "y", "float32")


def test_constants_that_are_computed_fold():
    proto = one("t = Transpose (w)  h = Cast <to = 10> (t)  y = Mul (x, h)")
    (match,) = assert_matches(P.Mul(wildcard(), is_const(computed=True).named("c")), proto)
    np.testing.assert_array_equal(fold(match["c"]), floats(4, 4, 3, 3).T.astype("float16"))


@pytest.mark.parametrize(
    "node",
    [
        *(f"{name}(m)" for name in ("Abs", "Flatten", "Identity", "Neg", "Sqrt", "Trilu")),
        *(f"{name}(m, m)" for name in ("Add", "CastLike", "Concat<axis = 0>", "Div", "Mul", "Sub")),
        *("Expand(m, two)", "Gather(m, back)", "Reshape(m, back)", "Unsqueeze(m, back)"),
        *("ConstantOfShape(two)", "Squeeze(m)", "Slice(m, back, two)"),
        *("Slice(m, far, farther, back, back)", "Slice(m, back, far, , back)"),
    ],
)
def test_a_folded_node_gives_what_the_runtime_does(node):
    graph = f"""(float x) => (float[] c, float[] y) <float[2, 2] m = {{1, 2, 3, 5}},
        int64[1] two = {{2}}, int64[1] back = {{-1}}, int64[1] far = {{-7}},
        int64[1] farther = {{-9}}> {{
            c = {node}
            y = Max(c, x)
        }}"""
    proto = samples.onnx_model(graph)
    (match,) = assert_matches(P.Max(is_const(computed=True).named("c"), wildcard()), proto)
    expected, _ = samples.in_onnxruntime(proto, np.zeros((), "float32"))
    np.testing.assert_array_equal(fold(match["c"]), expected, strict=True)


def test_mistakes_are_named_where_they_are_made():
    with pytest.raises(AttributeError, match="did you mean 'Relu'"):
        P.Rellu(x)
    with pytest.raises(ValueError, match="did you mean 'axes'"):
        P.ReduceSum(x, axis=1)
    with pytest.raises(ValueError, match="shape of Reshape has no default"):
        rule(P.Reshape(x))(lambda: None)
    with pytest.raises(ValueError, match="both Relax and ONNX"):
        rule(P.Relu(op.exp(x)))
    with pytest.raises(TypeError, match=r"needs an onnx\.ModelProto"):
        regraft.find(P.Relu(x), module(lambda a: a + a, a=(2,)))
    with pytest.raises(ValueError, match="this is Relax already"):
        regraft.compile(module(lambda a: a + a, a=(2,)), rules=rule(P.Relu(x))(lambda x: x))


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (lambda x: build.negative(x), r"build on it with build\.onnx"),
        (lambda x: B.Flatten(x), "replaced Relu `y`"),
        (lambda x: B.Unsqueeze(x, [-1]), "replaced Relu `y`"),
        (lambda x: B.Concat([x, x], axis=1), "replaced Relu `y`"),
        (lambda x: B.Cast(x, to="int32"), "replaced Relu `y`"),
        (lambda x: B.Softmax(x, axes=1), "did you mean 'axis'"),
        (lambda x: B.Conv(x), "Conv needs its input W"),
        (lambda x: B.Add(x, floats(5)), "this Add is not valid"),
        (lambda x: B.Relu(x), "does not end"),
    ],
)
def test_a_faulty_rule_is_an_error(replacement, message):
    with pytest.raises(RuleError, match=message):
        regraft.rewrite_onnx(one("y = Relu (x)"), rules=rule(P.Relu(x))(replacement))


def test_an_input_that_is_returned_keeps_its_identity():
    dropping = rule(P.Identity(x))(lambda x: x)
    assert_no_match(dropping, one("y = Identity (x)"), because="needs a node of its own")


A = floats(2, 4, 6)
BUILT = {
    "axes": (lambda x: B.ReduceMax(x, axes=-1, keepdims=0), A.max(-1)),
    "unit axes": (lambda x: B.Squeeze(B.Unsqueeze(x, [0, -1]), 0), A[..., None]),
    "bounds": (lambda x: B.Clip(x, max=0.5), np.minimum(A, 0.5)),
    "slice": (lambda x: B.Slice(x, starts=1, ends=-1, axes=-1, steps=1), A[..., 1:-1]),
    "pad": (
        lambda x: B.Pad(x, [1, 0], 2, [1]),
        np.pad(A, [(0, 0), (1, 0), (0, 0)], constant_values=2),
    ),
    "split": (lambda x: B.Split(x, axis=2, outputs=3)[2], A[..., 4:]),
    "uneven split": (lambda x: B.Split(B.Slice(x, 0, 5, 2), axis=2, outputs=2)[1], A[..., 3:5]),
    "top": (lambda x: B.TopK(x, k=1)[0], A.max(-1, keepdims=True)),
    "softmax": (lambda x: B.Softmax(x), np.exp(A) / np.exp(A).sum(-1, keepdims=True)),
    "gemm": (lambda x: B.Gemm(B.Flatten(x), np.eye(24)), A.reshape(2, 24)),
    "sizes": (lambda x: B.Reshape(x, [x.shape[0] * 2, -1]), A.reshape(4, 12)),
    "a size": (lambda x: B.Div(x, x.shape[0]), A / 2),
    "fill": (lambda x: B.ConstantOfShape(x.shape, value=2.0), np.full_like(A, 2)),
}


@pytest.mark.parametrize("name", BUILT)
def test_a_node_is_built_in_the_form_of_the_opset(name):
    body, expected = BUILT[name]
    for opset in (9, 11, 13, 18, 23):
        proto = onnx_model(body, opset=opset, x=("n", 4, 6))
        np.testing.assert_allclose(run(proto, {"x": A})[0], expected, 1e-5, strict=True)


@pytest.mark.parametrize(
    ("replacement", "opset", "reason"),
    [
        (lambda x: B.Gelu(x), 18, "opset 18 has no Gelu"),
        (lambda x: B.Softmax(x, axis=1), 11, "runs to the last axis"),
        (lambda x: B.Slice(x, 0, 9, 1, 2), 9, "Slice has no such steps"),
        (lambda x: B.Clip(x, B.ReduceMin(x, keepdims=0)), 9, "has to be a constant"),
        (lambda x: B.Relu(B.Cast(x, to="int32")), 13, "Relu does not take int32 in this opset"),
    ],
)
def test_a_rule_declines_what_the_opset_lacks(replacement, opset, reason):
    assert_no_match(rule(P.Abs(x))(replacement), one("y = Abs (x)", opset), because=reason)


def test_a_number_keeps_its_digits_beside_doubles():
    proto = onnx_model(lambda x: B.Pow(B.Mul(x, 0.1), 0.3), x=((3,), "float64"))
    np.testing.assert_allclose(run(proto, {"x": np.ones(3)})[0], 0.1**0.3, 1e-14)


def test_the_outputs_of_a_node_are_replaced_one_by_one():
    @rule(P.Split(x, split=(capture("cut"), wildcard()), axis=capture("axis")))
    def slices(x, cut, axis):
        return B.Slice(x, 0, cut, axis), B.Slice(x, cut, 99, axis)

    assert_keeps_values(slices, onnx_model(lambda x: B.Split(x, [1, 3], axis=1), x=("n", 4)))
    masked = one("y, m = Dropout (x)  n = Not (m)")
    assert_no_match(rule(P.Dropout(x))(lambda x: x), masked, because="`m` is used too")


def test_a_rule_fires_in_any_association():
    regroup = rule(any_association(P.Abs(x) * y * P.Neg(x)))(
        lambda x, y: B.Neg(B.Mul(B.Mul(x, y), B.Max(x, B.Neg(x))))
    )
    proto = onnx_model(lambda a, b: B.Mul(B.Mul(B.Neg(a), B.Abs(a)), b), a=(3,), b=(3,))
    assert_keeps_values(regroup, proto, rtol=1e-6)


def test_a_rule_by_example():
    before = onnx_model(lambda a: B.ReduceSum(B.Mul(a, a), axes=-1), opset=11, a=("n", "m"))
    after = onnx_model(lambda b: B.ReduceSumSquare(b, axes=1), opset=11, b=("n", "m"))
    proto = onnx_model(lambda x: B.ReduceSum(B.Mul(x, x), axes=1), x=(3, 4))
    expected = onnx_model(lambda x: B.ReduceSumSquare(x, axes=-1), x=(3, 4))
    assert_rewrites(by_example(before, after), proto, expected)
    with pytest.raises(AssertionError, match=r"\+ +v0_0 = ReduceSumSquare"):
        assert_rewrites(by_example(before, after), proto, proto)
    other = onnx_model(lambda x: B.ReduceSum(B.Mul(x, x), axes=0), x=(3, 4))
    assert_no_match(by_example(before, after), other, because="axes is (0)")


def test_an_example_has_to_use_each_input_for_its_results():
    before, after = (onnx_model(body, a=(3,), b=(3,)) for body in (lambda a, b: B.Neg(a), B.Add))
    before.graph.node.add(op_type="Abs", input=["b"], output=["idle"])
    with pytest.raises(ValueError, match="does not use 'b'"):
        by_example(before, after)
    with pytest.raises(ValueError, match="different parameters"):
        by_example(after, onnx_model(B.Add, a=(3,), b=(1,)))


def test_a_wrong_rule_fails_the_assertion():
    wrong = rule(P.ReduceMean(x, axes=1))(lambda x: B.Div(B.ReduceSum(x, axes=1), x.shape[0]))
    with pytest.raises(AssertionError, match="output 0 differs"):
        assert_keeps_values(
            wrong, onnx_model(lambda x: B.ReduceMean(x, 1), x=("n", "m")), rtol=1e-4
        )
