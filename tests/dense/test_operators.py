"""Each dense operator against PyTorch, at sizes that leave a tail."""

import math
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tvm import relax, tirx
from tvm.relax import op as R

import regraft
from tests.dense.support import agrees, kernels_of
from tests.rewrites.checks import operators
from tests.support import assert_same, const, floats, module, run

nn = R.nn
X, IMAGE = floats(3, 5, 37), floats(2, 6, 9, 11)


def row(seed):
    return const(floats(37, seed=seed), "float32")


def weights(*shape):
    return const(floats(*shape, seed=9), "float32")


def as_torch(constant):
    return torch.tensor(constant.value.numpy()).double()


def convolution(shape, **how):
    names = {"stride": "strides"}
    w, options = weights(*shape), {names.get(key, key): value for key, value in how.items()}
    return lambda x: nn.conv2d(x, w, **options), lambda x: F.conv2d(x, as_torch(w), **how)


ON_ROWS = {
    "activations": (
        lambda x: nn.gelu(x) + nn.silu(x) * R.sigmoid(x) - nn.leakyrelu(x, 0.1) + nn.gelu_tanh(x),
        lambda x: (
            F.gelu(x)
            + F.silu(x) * x.sigmoid()
            - F.leaky_relu(x, 0.1)
            + F.gelu(x, approximate="tanh")
        ),
    ),
    "elementary functions": (
        lambda x: R.sin(x) + R.power(R.abs(x), R.cos(x) * R.cos(x)) + R.round(x),
        lambda x: x.sin() + x.abs() ** (x.cos() ** 2) + x.round(),
    ),
    "clip and triangle": (
        lambda x: R.tril(R.clip(x, -0.5, 1.0), 2),
        lambda x: x.clip(-0.5, 1).tril(2),
    ),
    "joins": (
        lambda x: R.concat([x, -x, R.stack([R.sum(x, -1)] * 2, 2)], -1),
        lambda x: torch.cat([x, -x, torch.stack([x.sum(-1)] * 2, 2)], -1),
    ),
    "sum across": (lambda x: R.sum(x, [0, 2]), lambda x: x.sum((0, 2))),
    "mean down": (lambda x: R.mean(x, 1, True), lambda x: x.mean(1, True)),
    "extremes": (lambda x: R.max(x, 0) - R.min(x), lambda x: x.amax(0) - x.min()),
    "softmax": (lambda x: nn.softmax(x) + nn.softmax(x, 1), lambda x: x.softmax(-1) + x.softmax(1)),
    "log_softmax": (nn.log_softmax, lambda x: x.log_softmax(-1)),
    "layer_norm": (
        lambda x: nn.layer_norm(x, row(1), row(2), [-1]),
        lambda x: F.layer_norm(x, [37], as_torch(row(1)), as_torch(row(2))),
    ),
    "rms_norm": (
        lambda x: nn.rms_norm(x, row(1), [-1]),
        lambda x: F.rms_norm(x, [37], as_torch(row(1)), 1e-5),
    ),
}
ON_IMAGES = {
    "convolution": convolution((20, 6, 3, 3), padding=1),
    "strided, dilated": convolution((70, 6, 3, 2), stride=(2, 1), padding=(2, 0), dilation=2),
    "grouped": convolution((18, 3, 3, 3), padding=1, groups=2),
    "depthwise": convolution((6, 1, 3, 3), padding=1, groups=6),
    "max_pool": (
        lambda x: nn.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    ),
    "avg_pool": (
        lambda x: nn.avg_pool2d(x, 3, 2, 1) + nn.avg_pool2d(x, 3, 2, 1, count_include_pad=True),
        lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False) + F.avg_pool2d(x, 3, 2, 1),
    ),
    "adaptive": (
        lambda x: nn.adaptive_avg_pool2d(x, (3, 1)),
        lambda x: F.adaptive_avg_pool2d(x, (3, 1)),
    ),
}


@pytest.mark.parametrize("name", ON_ROWS | ON_IMAGES)
def test_it_is_described_and_right(name):
    mod = agrees(*(ON_ROWS | ON_IMAGES)[name], x=X if name in ON_ROWS else IMAGE)
    assert set(operators(regraft.Lower("cpu", dense=True)(mod))) <= {"call_tir", "reshape"}


@pytest.mark.parametrize("length", [0, 1, 70])
def test_symbolic_sizes(length):
    n = tirx.Var("n", "int64")
    agrees(
        lambda x: nn.softmax(x, -1) * R.sum(x, -1, True) + R.sum(x, 0, True),
        lambda x: x.softmax(-1) * x.sum(-1, True) + x.sum(0, True),
        {"x": (3, n)},
        x=floats(3, length),
    )


def test_a_network_of_convolutions_keeps_its_channels_last():
    def body(x):
        y = nn.relu(nn.conv2d(x, weights(32, 6, 3, 3), padding=1))
        return nn.conv2d(nn.max_pool2d(y, 2, 2), weights(16, 32, 1, 1))

    shapes = [operation.shape for operation, _ in kernels_of(module(body, x=(1, 6, 40, 40)))]
    assert {(40, 40, 32), (20, 20, 32), (1, 16, 20, 20)} <= set(shapes)


def test_explain_names_what_runs_as_plain_loops():
    mod = module(lambda x: R.sin(nn.max_pool2d(x, 2, layout="NHWC")), x=IMAGE)
    report = regraft.explain(mod)
    assert report.plain_loops == {"nn.max_pool2d": 1}
    assert "plain loops" in report.summary()
    assert not regraft.explain(mod, dense=False).plain_loops
    assert "plain loops" not in regraft.explain(module(R.sin, x=IMAGE)).summary()


def test_what_is_not_described_goes_to_tvm():
    agrees(
        lambda x: R.exp(nn.max_pool2d(-x, 2, layout="NHWC")),
        lambda x: F.max_pool2d(-x.permute(0, 3, 1, 2), 2, 1).permute(0, 2, 3, 1).exp(),
        x=IMAGE,
    )


@pytest.mark.parametrize("dense", [True, False])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_cast_rounds_even_when_fused(dtype, dense):
    x = np.array([1.003, 2049, np.nan, -np.inf, -0.0, 1e-41], "float32")
    mod = module(lambda x: R.astype(R.astype(x, dtype), "float32"), x=x)
    assert_same(run(mod, x, dense=dense), x.astype(getattr(ml_dtypes, dtype, dtype)).astype("f"))


def test_a_long_sum_stays_accurate():
    x = np.full((2**20, 2), 0.1, "float32")
    mod = module(lambda x: relax.Tuple([R.sum(x), R.sum(x, 0)]), x=x)
    whole, columns = run(mod, x)
    np.testing.assert_allclose([whole / 2, *columns], 2**20 * float(x[0, 0]), rtol=5e-5)


def test_extremes_keep_nan_and_infinities():
    x = np.array([[1, np.nan, 3], [-np.inf] * 3], "float32")
    assert_same(run(module(lambda x: R.max(x, 1), x=x), x), x.max(1))


def test_a_size_that_tvm_writes_as_a_choice():
    h, w = tirx.Var("h", "int64"), tirx.Var("w", "int64")
    agrees(
        lambda x: nn.max_pool2d(x, 2, 2, 1, ceil_mode=True),
        lambda x: F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
        {"x": (2, 6, h, w)},
        x=IMAGE,
    )


def _in_numpy(name):
    other_names = {"rsqrt": lambda x: 1 / np.sqrt(x), "erf": np.vectorize(math.erf)}
    return other_names.get(name) or getattr(np, name)


_OF_FLOATS = """
    negative abs square sqrt rsqrt floor ceil trunc round exp log tanh erf sin cos tan sinh cosh
    asin acos atan asinh acosh atanh isnan isinf isfinite
"""
_OF_PAIRS = """
    add subtract multiply minimum maximum equal not_equal less less_equal greater greater_equal
"""
_OF_INTEGERS = "bitwise_and bitwise_or bitwise_xor left_shift right_shift"


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16", "uint64"])
def test_every_elementwise_operator(dtype):
    is_float = "float" in dtype
    special = [np.nan, np.inf, -np.inf, 0.5, 1.5, 2.5, -0.3] if is_float else [70, 2**15 - 1]
    x = np.array([0, 1, 2, 3, -1, -7, *special] * 3).astype(dtype)
    unary = _OF_FLOATS.split() if is_float else ["negative", "abs", "square", "bitwise_not"]
    binary = [*_OF_PAIRS.split(), *(["divide", "power"] if is_float else _OF_INTEGERS.split())]

    def results(function, x, y):
        return [function(name)(x) for name in unary] + [function(name)(x, y) for name in binary]

    y = np.roll(x, 5)
    mod = module(lambda x, y: relax.Tuple(results(partial(getattr, R), x, y)), x=x, y=y)
    assert set(operators(regraft.Lower("cpu", dense=True)(mod))) == {"call_tir"}
    with np.errstate(all="ignore"):
        expected = results(_in_numpy, x, y)
    for name, got, right in zip(unary + binary, run(mod, x, y), expected, strict=True):
        np.testing.assert_allclose(got, right, rtol=1e-6 * is_float, err_msg=name)


@pytest.mark.parametrize("given", ["bool", "uint8", "int64", "bfloat16", "float32", "float64"])
def test_every_cast(given):
    special = [np.nan, np.inf, -0.0, 1e-30] if "float" in given else []
    x = np.array([0, 1, 2, 100, 3.75, *special] * 4).astype(given)
    dtypes = ["bool", "int8", "uint16", "int32", "float16", "bfloat16", "float32", "float64"]
    results = run(module(lambda x: [R.astype(x, dtype) for dtype in dtypes], x=x), x)
    for dtype, got in zip(dtypes, results, strict=True):
        is_defined = np.isfinite(x) | ("int" not in dtype)
        assert_same(got[is_defined].astype("f8"), x[is_defined].astype(dtype).astype("f8"))
