"""With `ceil_mode`, a pool has the size that runtimes give it, whatever onnx infers."""

import itertools

import numpy as np
import onnx
import pytest

import regraft
from regraft.matcher import build, capture, op
from tests.onnx_rewriting.support import model, rewritten, runner
from tests.support import floats

POOL = "MaxPool <kernel_shape = [1], strides = [2], ceil_mode = 1>"


@regraft.rule(op.onnx.ReduceMean(capture("x"), axes=2))
def sum_and_divide(x):
    return build.onnx.Div(build.onnx.ReduceSum(x, axes=2), x.shape[2])


@pytest.mark.parametrize("is_stated", [False, True])
def test_the_built_in_rules_see_the_true_size(is_stated):
    before = model(
        f"""(float[1, 2, 4] x, float[1, 1, 2] v) => (float[a, b, c] y) {{
            pooled = {POOL} (x)
            turned = Transpose <perm = [2, 0, 1]> (pooled)
            written = ScatterND (turned, last, v)
            y = Transpose <perm = [1, 2, 0]> (written)
        }}""",
        last=[[-1]],
    )
    if is_stated:
        before.graph.value_info.extend(onnx.shape_inference.infer_shapes(before).graph.value_info)
    rewritten(before, (floats(1, 2, 4), floats(1, 1, 2, seed=1)), avoid=["ScatterND"])


@pytest.mark.parametrize(
    "body",
    [
        f"{{ pooled = {POOL} (x)  y = ReduceMean (pooled, axes) }}",
        f"""{{ pooled = mine.Pool (x)  y = ReduceMean (pooled, axes) }}
        <domain: "mine", opset_import: ["": 18]> Pool (a) => (b) {{ b = {POOL} (a) }}""",
        f"""{{ y = mine.Mean (x) }}
        <domain: "mine", opset_import: ["": 18]> Mean (a) => (b) {{
            pooled = {POOL} (a)
            last = Constant <value = int64[1] {{2}}> ()
            b = ReduceMean (pooled, last)
        }}""",
    ],
)
def test_a_rule_sees_the_true_size(body):
    before, x = model(f"(float[1, 2, 4] x) => (float[1, 2, 1] y) {body}", axes=[2]), floats(1, 2, 4)
    after = regraft.rewrite_onnx(before, rules=sum_and_divide)
    assert after != before
    np.testing.assert_allclose(runner(after)(x), runner(before)(x), 1e-6)


@pytest.mark.parametrize("opset", [18, 22])
@pytest.mark.parametrize("length", [1, 4, 5, 6])
def test_every_window_gives_the_size_that_the_runtime_does(opset, length):
    proto = model(f"(float[1, 1, {length}] x) => () {{ }}", opset)
    paddings = [{"pads": pads} for pads in itertools.product(range(3), repeat=2)]
    paddings += [{"auto_pad": "VALID"}]
    for size, stride, dilation, padding in itertools.product(*[(1, 2, 3)] * 2, (1, 2), paddings):
        pads = padding.get("pads", (0, 0))
        if max(pads) < size and (size - 1) * dilation < length + sum(pads):
            name = f"y{len(proto.graph.node)}"
            attrs = {"kernel_shape": [size], "strides": [stride], "dilations": [dilation]}
            pool = onnx.helper.make_node("MaxPool", ["x"], [name], ceil_mode=1, **attrs, **padding)
            proto.graph.node.append(pool)
            proto.graph.output.append(onnx.helper.make_tensor_value_info(name, 1, None))
    seen = [match.root.shape for match in regraft.find(op.onnx.MaxPool, proto)]
    assert seen == [y.shape for y in runner(proto)(floats(1, 1, length))]


def function(name, text):
    return f'<domain: "mine", opset_import: ["": 18, "mine": 1]> {name} {text}\n'


def pool_function(attributes, parameters=""):
    return function("Pool", f"{parameters} (a) => (b) {{ b = MaxPool <{attributes}> (a) }}")


OPEN_MODE = "kernel_shape = [1], strides = [2], ceil_mode: int = @up"
CALLS = {
    "no attributes": ("mine.Pool", function("Pool", f"(a) => (b) {{ b = {POOL} (a) }}")),
    "the mode": ("mine.Pool <up = 1>", pool_function(OPEN_MODE, "<up>")),
    "a default": ("mine.Pool", pool_function(OPEN_MODE, "<up: int = 1>")),
    "the strides": (
        "mine.Pool <by = [2]>",
        pool_function("kernel_shape = [1], strides: ints = @by, ceil_mode = 1", "<by>"),
    ),
    "handed on": (
        "mine.Outer <mode = 1>",
        function("Outer", "<mode> (a) => (b) { b = mine.Pool <up: int = @mode> (a) }")
        + pool_function(OPEN_MODE, "<up>"),
    ),
}


def with_stated_sizes(proto):
    """As an exporter leaves it, with all that onnx infers."""
    return onnx.shape_inference.infer_shapes(proto)


@pytest.mark.parametrize("stated", ["nothing", "one value", "everything"])
@pytest.mark.parametrize("case", CALLS)
def test_a_rule_sees_the_true_size_after_a_call(case, stated):
    call, functions = CALLS[case]
    info = "<float[1, 2, 3] pooled>" if stated == "one value" else ""
    before = model(
        f"""(float[1, 2, 4] x) => (float[1, 2, 1] y) {info} {{
            pooled = {call} (x)  same = Neg (pooled)  y = ReduceMean (same, axes)
        }} {functions}""",
        axes=[2],
    )
    before, x = with_stated_sizes(before) if stated == "everything" else before, floats(1, 2, 4)
    after = regraft.rewrite_onnx(before, rules=sum_and_divide)
    assert after != before
    np.testing.assert_allclose(runner(after)(x), runner(before)(x), 1e-6)


@pytest.mark.parametrize("is_stated", [False, True])
@pytest.mark.parametrize("case", CALLS)
def test_the_built_in_rules_see_the_true_size_after_a_call(case, is_stated):
    call, functions = CALLS[case]
    before = model(
        f"""(float[1, 2, 4] x, float[1, 1, 2] v) => (float[a, b, c] y) {{
            pooled = {call} (x)
            turned = Transpose <perm = [2, 0, 1]> (pooled)
            written = ScatterND (turned, last, v)
            y = Transpose <perm = [1, 2, 0]> (written)
        }} {functions}""",
        last=[[-1]],
    )
    if is_stated:
        before.graph.value_info.extend(with_stated_sizes(before).graph.value_info)
    rewritten(before, (floats(1, 2, 4), floats(1, 1, 2, seed=1)), avoid=["ScatterND"])


def test_each_call_has_the_size_that_its_own_attributes_give():
    attributes = "kernel_shape: ints = @size, strides = [2], ceil_mode: int = @up"
    proto = model(
        f"""(float[1, 2, 6] x) => (float[1, 2, 4] p, float[1, 2, 3] q, float[1, 2, 2] r) {{
            p = mine.Pool <size = [1], up = 1> (x)
            q = mine.Pool <size = [3], up = 1> (x)
            r = mine.Pool <size = [3]> (x)
        }} {pool_function(attributes, "<size, up>")}"""
    )
    seen = [match.root.shape for match in regraft.find(op.onnx("mine").Pool, proto)]
    assert seen == [y.shape for y in runner(proto)(floats(1, 2, 6))]


MEAN = "last = Constant <value = int64[1] {2}> ()  b = ReduceMean (pooled, last)"
LOOP = f"""once = Constant <value = int64 {{1}}> ()
    first = Constant <value = int64 {{0}}> ()
    kept, copies, means = Loop (once, , p) <body = step (int64 at, bool go, float[1, 2, 3] pooled)
        => (bool again, float[1, 2, 3] same, float[1, 2, 3] copy, float[1, 2, 1] b) {{
        again = Identity (go)  same = Identity (pooled)  copy = Neg (pooled)  {MEAN}
    }}>"""
MISSTATED = {
    "in the pool's function": "{ y = mine.Mean (x) }"
    + function("Mean", f"(a) => (b) <float[1, 2, 3] pooled> {{ pooled = {POOL} (a)  {MEAN} }}"),
    "in a later function": f"{{ p = {POOL} (x)  y = mine.Mean (p) }}"
    + function("Mean", f"(a) => (b) <float[1, 2, 3] pooled> {{ pooled = Neg (a)  {MEAN} }}"),
    "for the input of a loop": f"{{ p = {POOL} (x)  {LOOP}  y = Gather (means, first) }}",
    "in a function's loop": "{ y = mine.Mean (x) }"
    + function("Mean", f"(a) => (m) {{ p = {POOL} (a)  {LOOP}  m = Gather (means, first) }}"),
    "in a loop, for its function's result": f"{{ pooled = mine.Pool (x)  {MEAN}  y = Neg (b) }}"
    + function("Pool", f"(a) => (m) {{ p = {POOL} (a)  {LOOP}  m = Gather (copies, first) }}"),
    "for a sequence": f"""<seq(float[1, 2, 3]) all> {{
        p = {POOL} (x)
        all = SequenceConstruct (p)
        first = Constant <value = int64 {{0}}> ()
        pooled = SequenceAt (all, first)
        {MEAN}  y = Identity (b)
    }}""",
    "among unsorted nodes": f"""<float[1, 2, 3] pooled> {{
        pooled = Neg (p)  p = {POOL} (x)  {MEAN}  y = Identity (b)
    }}""",
}


@pytest.mark.parametrize("where", MISSTATED)
def test_a_wrong_size_is_not_believed_wherever_it_is_stated(where):
    before, x = (
        model(f"(float[1, 2, 4] x) => (float[1, 2, 1] y) {MISSTATED[where]}"),
        floats(1, 2, 4),
    )
    after = regraft.rewrite_onnx(before, rules=sum_and_divide)
    np.testing.assert_allclose(runner(after)(x), runner(before)(x), 1e-6)


def test_a_rank_that_follows_from_a_wrong_size_is_not_believed():
    text = f"(float[3, 2, 2] x) => (float[] y) {{ p = {POOL} (x)  s = Squeeze (p)  y = Neg (s) }}"
    proto = with_stated_sizes(model(text))
    (match,) = regraft.find(op.onnx.Neg, proto)
    assert match.root.shape == runner(proto)(floats(3, 2, 2))[0].shape


def test_a_function_that_calls_itself_is_refused():
    body = f"(a) => (b) {{ p = {POOL} (a)  b = mine.Pool (p) }}"
    proto = model(
        f"(float[1, 2, 4] x) => (float[] y) {{ y = mine.Pool (x) }} {function('Pool', body)}"
    )
    with pytest.raises(ValueError, match="a function calls itself"):
        regraft.rewrite_onnx(proto, rules=sum_and_divide)


def test_the_stated_sizes_that_no_pool_affects_are_still_believed():
    call, functions = CALLS["the mode"]
    proto = model(
        f"""(float[1, 2, 4] x) => (float[1, 2, 3] y, float[7] other) {{
            y = {call} (x)  other = mine.Unheard (x)
        }} {functions}"""
    )
    (match,) = regraft.find(op.onnx("mine").Unheard, proto)
    assert match.root.shape == (7,)
