"""A user's rules on Relax, on the way from ONNX to ONNX."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import regraft
from regraft.matcher import build, capture, op, rule
from regraft.testing.onnx_runtime import run
from tests.cli.conftest import cli  # noqa: F401  (a fixture)
from tests.onnx_rewriting.support import model, operators, runner
from tests.support import floats

x, y = capture("x"), capture("y")
SAMPLED = """(float[1, 2, 4, 4] x, float[1, 3, 3, 2] g) => (float[1, 2, 3, 3] y) {
    s = GridSample (x, g)
    y = Sub (s, one)
}"""
BY_ADDING = """
from regraft.matcher import *
@rule(capture("x") - capture("y"))
def by_adding(x, y): return build.add(x, build.negative(y))
@rule(op.cos(capture("x")))
def idle(x): return x
"""


def test_a_rule_does_not_fire_inside_a_node_and_says_so(cli):  # noqa: F811
    onnx.save(model(SAMPLED, one=np.float32(1)), "m.onnx")
    Path("own.py").write_text(BY_ADDING)
    facts = cli.json("explain m.onnx -t onnx --rules own.py")
    assert facts["operators_after"] == {"GridSample": 1, "Neg": 1, "Add": 1}
    reasons = {each["rule"]: each["reason"] for each in facts["near_misses"]}
    assert reasons == {
        "by_adding": "it matches only a part of the GridSample node",
        "idle": "the graph has no cos",
    }


def test_what_a_rule_built_is_not_matched_again():
    @rule(op.maximum(x, y))
    def by_minimum(x, y):
        return build.negative(build.minimum(build.negative(x), build.negative(y)))

    @rule(op.nn.relu(x))
    def by_clipping(x):
        return build.clip(x, 0, np.inf)

    text = "(float[4] a, float[4] b) => (float[4] y) { r = Relu (a)  y = Max (r, b) }"
    after = regraft.rewrite_onnx(model(text), rules=[by_minimum, by_clipping])
    assert operators(after) == {"Clip": 1, "Neg": 3, "Min": 1}
    inputs = floats(4), floats(4, seed=1)
    np.testing.assert_array_equal(runner(after)(*inputs), runner(model(text))(*inputs))


W, ROW = floats(2, 2, 3, 3), floats(4)
BUILT = {
    "Clip": lambda x: build.clip(x, -0.5, 0.5),
    "LeakyRelu": lambda x: build.nn.leakyrelu(x, 0.2),
    "PRelu": lambda x: build.nn.prelu(x, build.const(floats(2))),
    "Softplus": build.nn.softplus,
    "Gelu": build.nn.gelu_tanh,
    "Atan": build.atan,
    "Conv": lambda x: build.nn.conv2d(x, build.const(W), padding=(2, 1, 0, 1)),
    "ConvTranspose": lambda x: build.nn.conv2d_transpose(x, build.const(W), padding=1),
    "MaxPool": lambda x: build.nn.max_pool2d(x, 3, 1, 1),
    "AveragePool": lambda x: build.nn.avg_pool2d(x, 3, 1, 1),
    "GlobalAveragePool": lambda x: build.add(x, build.nn.adaptive_avg_pool2d(x, 1)),
    "LayerNormalization": lambda x: build.nn.layer_norm(x, *[build.const(ROW)] * 2, axes=-1),
    "RMSNormalization": lambda x: build.nn.rms_norm(x, build.const(ROW), axes=-1),
    "Pad": lambda x: build.nn.pad(
        build.strided_slice(x, [3], [0], [3]), [0] * 6 + [1, 0], pad_value=2
    ),
    "Trilu": lambda x: build.tril(x, 1),
    "ArgMax": lambda x: build.add(x, build.astype(build.argmax(x, 2, True), "float32")),
    "Einsum": lambda x: build.einsum([x, x], "abij,abjk->abik"),
    "Slice": lambda x: build.add(x, build.tuple_item(build.split(x, [3], 3), 1)),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=() if x in ("Clip", "Conv") else pytest.mark.slow) for x in BUILT],
)
def test_what_a_rule_builds_reaches_the_file(name):
    replace = rule(op.sin(x))(lambda x: BUILT[name](x))
    before = model("(float[1, 2, 4, 4] x) => (float[1, 2, 4, 4] y) { y = Sin (x) }", 23)
    after, image = regraft.rewrite_onnx(before, rules=replace), floats(1, 2, 4, 4)
    assert name in operators(after) and "Sin" not in operators(after)
    compiled = regraft.Model(before, rules=replace)
    np.testing.assert_allclose(run(after, {"x": image})[0], compiled(image), 1e-4, 1e-5)
