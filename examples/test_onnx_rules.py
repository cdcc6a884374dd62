"""Each rule fires in every opset that has its result, and ONNX Runtime gives the same values."""

import math

import numpy as np
import onnx
import pytest

import regraft
from examples import onnx_rules as rules
from regraft.matcher import build
from regraft.testing import (
    assert_keeps_values,
    assert_no_match,
    assert_rewrites,
    assert_sound,
    onnx_model,
)

o = build.onnx
random = np.random.default_rng(0)


def weights(*shape):
    return random.uniform(0.5, 1.5, shape).astype("float32")


def normalised_convolution(x):
    y = o.Conv(x, weights(4, 3, 3, 3), auto_pad="SAME_LOWER", strides=2)
    return o.BatchNormalization(y, *weights(4, 4), epsilon=1e-3)


def padded_convolution(x, **pad):
    y = o.Pad(x, **{"pads": [1, 0, 2, 1], "axes": [2, 3], **pad})
    return o.Conv(y, weights(3, 1, 2, 2), weights(3), pads=1, group=3)


def layer_norm(x):
    centred = o.Sub(x, o.ReduceMean(x, axes=3))
    spread = o.Sqrt(o.Add(1e-5, o.ReduceMean(o.Pow(centred, 2.0), axes=-1)))
    return o.Add(weights(8), o.Mul(o.Div(centred, spread), weights(8)))


def bias_gelu(x):
    y = o.Add(weights(8), x)
    return o.Mul(o.Mul(y, 0.5), o.Add(o.Erf(o.Div(y, math.sqrt(2))), 1))


def linear(x):
    return o.Add(weights(5), o.MatMul(o.Flatten(x), weights(192, 5)))


def halves(x):
    return o.Slice(x, [-5], [99], [-1]), o.Slice(x, [0], [3], [3])


CASES = {
    rules.batch_norm_into_conv: (normalised_convolution, 9, ["Conv"]),
    rules.pad_into_conv: (padded_convolution, 9, ["Conv"]),
    rules.min_and_max_to_clip: (lambda x: o.Max(-0.5, o.Min(x, [1])), 9, ["Clip"]),
    rules.relu_into_clip: (lambda x: o.Clip(o.Relu(x), -1, 1), 9, ["Clip"]),
    rules.hard_swish: (
        lambda x: o.Mul(x, o.Mul(o.Clip(o.Add(x, 3), 0, 6), 1 / 6)),
        14,
        ["HardSwish"],
    ),
    rules.matmul_and_add_to_gemm: (linear, 9, ["Flatten", "Gemm"]),
    rules.transpose_into_gemm: (
        lambda x: o.Gemm(o.Flatten(x), o.Transpose(weights(5, 192)), alpha=2),
        9,
        ["Flatten", "Gemm"],
    ),
    rules.merge_transposes: (
        lambda x: o.Transpose(o.Transpose(x), perm=[0, 2, 1, -1]),
        9,
        ["Transpose"],
    ),
    rules.drop_cast: (lambda x: o.Cast(o.Relu(x), to="float32"), 9, ["Relu"]),
    rules.slices_to_split: (halves, 9, ["Split"]),
    rules.mean_to_pool: (lambda x: o.ReduceMean(x, axes=(-1, 2)), 9, ["GlobalAveragePool"]),
    rules.layer_norm: (layer_norm, 17, ["LayerNormalization"]),
    rules.bias_gelu: (bias_gelu, 9, ["BiasGelu"]),
}


def model(body, opset=21):
    return onnx_model(body, opset=opset, x=("batch", 3, 8, 8))


@pytest.mark.parametrize("rule", CASES, ids=lambda rule: rule.name)
def test_a_rule_keeps_the_values(rule):
    body, first, operators = CASES[rule]
    for opset in {max(first, each) for each in (9, 11, 13, 18, 21)}:
        before = model(body, opset)
        assert_keeps_values(rule, before, rtol=1e-4, atol=1e-4)
        after = regraft.rewrite_onnx(before, rules=CASES)
        onnx.checker.check_model(after, full_check=True)
        assert [node.op_type for node in after.graph.node] == operators


def test_a_rule_gives_what_is_expected():
    clip = model(lambda x: o.Clip(x, min=0, max=6))
    assert_rewrites(rules.min_and_max_to_clip, model(lambda x: o.Min(o.Max(x, 0), 6)), clip)


@pytest.mark.parametrize(
    ("rule", "body", "reason"),
    [
        (rules.pad_into_conv, lambda x: padded_convolution(x, mode="edge"), "mode is edge"),
        (rules.pad_into_conv, lambda x: padded_convolution(x, constant_value=1), "value is 1.0"),
        (rules.pad_into_conv, lambda x: padded_convolution(x, axes=[0, 3]), "pads the batch"),
        (rules.min_and_max_to_clip, lambda x: o.Max(o.Min(x, 0), 1), "the bounds cross"),
        (rules.mean_to_pool, lambda x: o.ReduceMean(x, (2, 3), keepdims=0), "keepdims is 0"),
    ],
)
def test_a_near_miss_is_left_alone(rule, body, reason):
    assert_no_match(rule, model(body), because=reason)


def test_a_rule_waits_for_an_opset_that_has_its_result():
    before = model(layer_norm, opset=13)
    assert_no_match(rules.layer_norm, before, because="opset 13 has no LayerNormalization")
    assert len(regraft.rewrite_onnx(before, rules=rules.layer_norm, opset=17).graph.node) == 1


@pytest.mark.slow
@pytest.mark.parametrize("rule", CASES, ids=lambda rule: rule.name)
def test_no_generated_graph_breaks_a_rule(rule):
    assert_sound(rule)
