"""The named layers: each spelling matches, near misses do not, and the parts mean what is said."""

import math

import numpy as np
import pytest
from tvm.relax import op as R

from regraft import patterns
from regraft.matcher import build, capture, op, rule
from regraft.testing import assert_keeps_values, assert_matches, assert_no_match, module
from tests.support import const, emit

X, ROW = ("n", 8), (8,)


def c(number, dtype="float32"):
    return const(number, dtype)


def mean(x, axis=-1):
    return R.mean(x, axis, keepdims=True)


def attend(query, key, value, scale, mask):
    axes = list(range(key.rank))
    scores = build.matmul(query, build.permute_dims(key, [*axes[:-2], axes[-1], axes[-2]]))
    scaled = build.multiply(scores, scale)
    return build.matmul(build.nn.softmax(build.add(scaled, mask) if mask else scaled), value)


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.slow)], ids=["match", "values"])
def replaces(request):
    """Asserts one match, and that `meaning`, the documented formula on its parts, computes it."""

    def check(pattern, meaning, mod):
        (match,) = assert_matches(pattern, mod, count=1)
        assert meaning(**match.captures).shape == match.root.shape
        if request.param:
            original = pattern.where(lambda root: root.binding is not None)
            once = rule(original)(lambda root, **parts: build.multiply(meaning(**parts), 1))
            assert_keeps_values(once, mod, rtol=1e-3, atol=1e-5)

    return check


def cube(x):
    return R.power(x, c(3))


ACTIVATIONS = [
    ("silu", R.nn.silu),
    ("silu", lambda x: R.sigmoid(x) * x),
    ("silu", lambda x: x / (R.exp(-x) + c(1))),
    ("gelu", R.nn.gelu),
    ("gelu", lambda x: x * (R.erf(x / c(1.41421356)) + c(1)) * c(0.5)),
    ("gelu", lambda x: x / c(2) * (c(1) + R.erf(x * c(0.7071)))),
    ("gelu_tanh", R.nn.gelu_tanh),
    ("gelu_tanh", lambda x: c(0.5) * x * (c(1) + R.tanh(c(0.7979) * (x + c(0.044715) * cube(x))))),
    (
        "gelu_tanh",
        lambda x: x * (R.tanh(x * c(0.79788) * (c(1) + x * x * c(0.044715))) + c(1)) / c(2),
    ),
]


@pytest.mark.parametrize(("name", "spelling"), ACTIVATIONS)
def test_an_activation(name, spelling, replaces):
    mod = module(spelling, x=X)
    replaces(getattr(patterns, name)(), lambda x: getattr(build.nn, name)(x), mod)
    for other in {"silu", "gelu", "gelu_tanh"} - {name}:
        assert_no_match(getattr(patterns, other)(), mod)


def test_near_misses_of_activations():
    assert_no_match(patterns.silu(), module(lambda x, y: x * R.sigmoid(y), x=X, y=X))
    wrong = module(lambda x: x * (R.erf(x / c(1.42)) + c(1)) * c(0.5), x=X)
    assert_no_match(patterns.gelu(), wrong)
    spread = module(lambda x: x / (R.exp(-x) + c(np.ones((3, 8)))), x=ROW)
    assert_no_match(patterns.silu(), spread, because="larger than its operand")


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x, w: R.nn.rms_norm(x, w, -1, 0.25),
        lambda x, w: w * (x * R.rsqrt(mean(x * x) + c(0.25))),
        lambda x, w: x * w * (c(1) / R.sqrt(c(0.25) + mean(R.square(x)))),
        lambda x, w: x / R.sqrt(mean(R.power(x, c(2))) + c([0.25])) * w,
    ],
)
def test_rms_norm(spelling, replaces):
    def fused(x, weight, epsilon):
        return build.nn.rms_norm(x, weight, -1, epsilon)

    replaces(
        patterns.rms_norm(epsilon=capture("epsilon", 0.25)), fused, module(spelling, x=X, w=ROW)
    )


def test_rms_norm_in_half_precision_and_without_a_weight():
    def body(x, w):
        wide = emit(R.astype(x, "float32"))
        return w * R.astype(wide * R.rsqrt(mean(wide * wide) + c(1e-6)), "float16")

    mod = module(body, x=(X, "float16"), w=(ROW, "float16"))
    assert assert_matches(patterns.rms_norm(epsilon=1e-6), mod, count=1)[0]["x"].name == "x"
    assert_matches(patterns.rms_norm(capture("x").has_dtype("float16"), weight=None), mod, count=1)


def test_a_part_can_itself_be_a_product():
    def body(a, b, w):
        x = emit(a * b)
        return x * R.rsqrt(mean(x * x) + c(1e-6)) * w

    gated = patterns.rms_norm(capture("a") * capture("b"))
    assert_matches(gated, module(body, a=X, b=X, w=ROW), count=1)


def test_near_misses_of_rms_norm():
    def norm(axis, w):
        return module(lambda x, w: x * R.rsqrt(mean(x * x, axis) + c(1e-6)) * w, x=(8, 8), w=w)

    assert_no_match(patterns.rms_norm(), norm(0, ROW), because="axis is (0)")
    assert_no_match(patterns.rms_norm(), norm(1, (8, 1)), because="`w` is not one row")
    assert_no_match(patterns.rms_norm(epsilon=1e-5), norm(1, ROW), because="wanted 1e-05")
    spread = module(lambda x, w: x * R.rsqrt(mean(x * x) + c(1e-6)) * w, x=(8, 1), w=ROW)
    assert_no_match(patterns.rms_norm(), spread, because="changes its type")


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x, w, b: R.nn.layer_norm(x, w, b, 1, 0.25),
        lambda x, w, b: (d := emit(x - mean(x))) / R.sqrt(mean(d * d) + c(0.25)) * w + b,
        lambda x, w, b: b + w * (x - mean(x)) * R.rsqrt(R.variance(x, -1, True) + c(0.25)),
    ],
)
def test_layer_norm(spelling, replaces):
    def fused(x, weight, bias, epsilon):
        return build.nn.layer_norm(x, weight, bias, -1, epsilon)

    replaces(patterns.layer_norm(), fused, module(spelling, x=X, w=ROW, b=ROW))


def rotated(cut, cos=ROW):
    def body(x, cos, sin):
        first, second = cut(x)
        return R.concat([-second, first], -1) * sin + cos * x

    return module(body, x=X, cos=cos, sin=ROW)


def slices(*bounds):
    return lambda x: [R.strided_slice(x, [1], [begin], [end]) for begin, end in bounds]


def test_rotary():
    for cut in (slices((0, 4), (-4, 2**63 - 1)), lambda x: list(emit(R.split(x, [4], 1)))):
        (match,) = assert_matches(patterns.rotary(), rotated(cut))
        assert [match[name].name for name in ("x", "cos", "sin")] == ["x", "cos", "sin"]
    for bounds in [((4, 8), (0, 4)), ((0, 3), (3, 8)), ((1, 5), (4, 8))]:
        assert_no_match(
            patterns.rotary(), rotated(slices(*bounds)), because="half of the last axis"
        )
    uneven = rotated(lambda x: list(emit(R.split(x, [3], 1))))
    assert_no_match(patterns.rotary(), uneven, because="half of the last axis")
    spread = rotated(slices((0, 4), (4, 8)), cos=(2, 1, 8))
    assert_no_match(patterns.rotary(), spread, because="larger than what it rotates")


def repeat_kv(at):
    def body(x):
        shape = [2, 3, x.ty.shape[2], 4]
        spread = R.broadcast_to(R.expand_dims(x, at), [*shape[:at], 2, *shape[at:]])
        return R.reshape(spread, [2, 6, *shape[2:]])

    return module(body, x=(2, 3, "n", 4))


def test_repeated_heads(replaces):
    replaces(
        patterns.repeated_heads(),
        lambda x, repeats, axis: build.repeat(x, repeats, axis),
        repeat_kv(2),
    )
    assert_matches(patterns.repeated_heads(repeats=2, axis=-3), repeat_kv(2))
    assert_matches(patterns.repeated_heads(axis=-1), module(lambda x: R.repeat(x, 2, 1), x=X))
    assert_no_match(patterns.repeated_heads(), repeat_kv(1), because="merges other axes")


def turned(k):
    return R.permute_dims(k, [0, 1, 3, 2])


def flat_product(a, b):
    a, b = emit(a), emit(b)
    flat = R.matmul(*(R.reshape(each, (6, *list(each.ty.shape)[2:])) for each in (a, b)))
    return R.reshape(flat, (2, 3, a.ty.shape[2], b.ty.shape[3]))


QKV = {"q": (2, 3, 4, 8), "k": (2, 3, "n", 8), "v": (2, 3, "n", 2), "m": (4, "n")}


@pytest.mark.parametrize(
    "spelling",
    [
        lambda q, k, v, m: R.matmul(R.nn.softmax(R.matmul(q, turned(k))), v),
        lambda q, k, v, m: R.matmul(R.nn.softmax(m + R.matmul(q, turned(k)) / c(math.sqrt(8))), v),
        lambda q, k, v, m: R.matmul(R.nn.softmax(R.matmul(q * c(0.5), turned(k) * c(3)) + m), v),
        lambda q, k, v, m: R.matmul(R.nn.softmax(R.matmul(q, R.exp(turned(k)))), v),
        lambda q, k, v, m: flat_product(R.nn.softmax(flat_product(q, turned(k)) * c(0.3) + m), v),
    ],
)
def test_attention(spelling, replaces):
    replaces(
        patterns.attention(),
        lambda mask=None, **parts: attend(mask=mask, **parts),
        module(spelling, **QKV),
    )


def test_attention_takes_patterns_for_its_parts():
    def body(q, k, v, m, axis=-1):
        return R.matmul(R.nn.softmax(R.matmul(q, turned(R.abs(k))) + m, axis), v)

    mod = module(body, **QKV)
    (match,) = assert_matches(patterns.attention(key=op.abs(capture("k")), scale=1.0), mod)
    assert (match["k"].name, match["mask"].name) == ("k", "m")
    assert_no_match(patterns.attention(mask=None), mod)
    assert_no_match(
        patterns.attention(), module(lambda *all_: body(*all_, axis=2), **QKV), "axis is 2"
    )
    shared = module(body, **QKV | {"v": ("n", 2)})
    assert_no_match(patterns.attention(), shared, because="other leading axes")


def test_attention_has_no_vector_and_no_division_by_zero():
    def body(q, k, v, over=2):
        return R.matmul(R.nn.softmax(R.matmul(q, k) / c(over)), v)

    vector = module(body, q=(4, 8), k=(8, 4), v=(4,))
    assert_no_match(patterns.attention(), vector, because="multiplies by a vector")
    by_zero = module(lambda *all_: body(*all_, over=0), q=(4, 8), k=(8, 4), v=(4, 2))
    assert_no_match(patterns.attention(), by_zero, because="by zero")


@pytest.mark.parametrize("dtype", ["int32", "float64"])
def test_an_rms_norm_in_float32_of_a_type_that_it_cannot_hold(dtype):
    def body(x, w):
        wide = R.astype(x, "float32")
        variance = R.mean(R.square(wide), -1, True) + const(1.0, "float32")
        return R.astype(wide * R.rsqrt(variance), dtype) * w

    assert_no_match(patterns.rms_norm(), module(body, x=((2, 4), dtype), w=((4,), dtype)))
