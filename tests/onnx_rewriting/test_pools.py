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
