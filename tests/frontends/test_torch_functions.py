"""PyTorch's functions that Relax has no operator for, against eager over their whole range."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import regraft
from tests.frontends.programs import check, exported, tensors
from tests.frontends.samples import slow
from tests.support import assert_same, floats, ints, run

NAN, INF = np.nan, np.inf
BUILDS = [("float32", True), ("float64", True), slow("float32", False)]


def corners(dtype):
    info = np.finfo(dtype)
    tiny, root = info.smallest_subnormal, np.sqrt(info.max)
    sizes = np.array([0, tiny, info.tiny, 1 / root, 1, 5, 12, root, info.max / 2, INF, NAN], dtype)
    return np.concatenate([sizes, -sizes])


def ours_and_eager(function, *arrays, dense=True):
    got = run(regraft.from_torch(exported(function, *arrays)), *arrays, dense=dense)
    return got, [each.numpy() for each in function(*tensors(arrays))]


def assert_within(ulps, got, expected):
    info = np.finfo(expected.dtype)
    tolerances = ulps * info.eps, ulps * info.smallest_subnormal
    np.testing.assert_allclose(got, expected, *tolerances, strict=True)


@pytest.mark.parametrize(("dtype", "dense"), BUILDS)
def test_functions_of_one_float(dtype, dense):
    def function(x):
        return x.exp2(), x.erfc(), torch.special.erfcx(x.clamp(min=-5)), x.angle(), x.signbit()

    whole = np.arange(-1100, 1100, dtype=dtype)
    x = np.concatenate([whole, corners(dtype), np.linspace(-28, 28, 5001, dtype=dtype)])
    got, expected = ours_and_eager(function, x, dense=dense)
    for ulps, ours, eager in zip((4, 12, 12), got, expected, strict=False):
        assert_within(ulps, ours, eager)
    is_exact = np.isin(x, whole) & (expected[0] > 0)
    assert_same(got[0][is_exact], expected[0][is_exact])
    assert_same(got[3:], expected[3:])
    assert set(got[1][x == 0]) == {1}


@pytest.mark.parametrize(("dtype", "dense"), BUILDS)
def test_functions_of_two_floats(dtype, dense):
    def function(x, y):
        return x.hypot(y), x.fmax(y), x.fmin(y), x.copysign(y), x.copysign(-0.0)

    x = corners(dtype)
    got, expected = ours_and_eager(function, x[:, None], x, dense=dense)
    assert_within(1, got[0], expected[0])
    assert_same(got[1:], expected[1:])
    assert_same(list(map(np.signbit, got[3:])), list(map(np.signbit, expected[3:])))


def test_they_take_other_types_and_shapes():
    def function(x, i):
        of_halves = x.half().signbit(), x.half().copysign(i), x.bfloat16().fmax(i).float()
        of_integers = i.exp2(), i.erfc(), i.signbit(), i.fmin(-i), (i > 0).fmax(i < 0)
        of_shapes = x[0].copysign(x[1]), x[:0].copysign(x[0]), x[0].signbit(), x.hypot(x[0])
        defined = torch.special.log_ndtr(9 * x), x.logaddexp2(-x), torch.logspace(0, 3, 4, 2)
        return *of_halves, *of_integers, *of_shapes, *defined

    check(function, (np.array([-0.0, -2.5, 3, 1], "float32"), ints(0, 3, -2, 1)))


def test_distances_by_every_norm():
    def function(x, y):
        exact = torch.cdist(x, y, 2, "donot_use_mm_for_euclid_dist")
        return exact, *(torch.cdist(x, y, p) for p in (0, 0.5, 1, 3, INF))

    x, y = floats(2, 1, 4, 5).round(), floats(3, 6, 5).round()
    odd = x.copy()
    odd[0, 0, 0, 0], odd[0, 0, 1, 4], odd[1, 0, 2, 2] = NAN, NAN, INF
    check(function, (x, y), (odd, y))


def test_the_sum_of_a_batch_of_products():
    def function(bias, x, y):
        return torch.addbmm(bias, x, y, beta=2, alpha=-1), torch.addbmm(bias / 0, x, y, beta=0)

    check(function, (floats(5), floats(3, 2, 4), floats(3, 4, 5)))


@pytest.mark.parametrize(
    "function",
    [lambda x: torch.addbmm(x[0], x, x), lambda x: x + torch.logspace(0, 3, 2, dtype=torch.uint8)],
    ids=["addbmm", "logspace"],
)
def test_types_in_which_eager_would_differ_are_refused(function):
    with pytest.raises(regraft.ModelError, match=r"(float16|uint8) is not supported"):
        regraft.from_torch(exported(function, floats(2, 2, 2).astype("float16")))


def test_the_mean_of_an_image_without_pixels_is_nan():
    def function(x):
        return functional.adaptive_avg_pool2d(x, 1), functional.adaptive_avg_pool1d(x[0], 1)

    check(function, (floats(2, 3, 4, 5),), (floats(2, 3, 4, 0),), dynamic=True)


@pytest.mark.parametrize("dynamic", [False, slow(True)])
def test_adaptive_maximum_pooling(dynamic):
    def function(x):
        return (
            *functional.adaptive_max_pool2d(x, (3, 4), return_indices=True),
            *functional.adaptive_max_pool2d(x, (4, 1), return_indices=True),
            *functional.adaptive_max_pool1d(x[0], 9, return_indices=True),
            *functional.adaptive_max_pool3d(x, (1, 4, 7), return_indices=True),
        )

    x = floats(2, 3, 8, 7).round()
    x[0, 0, 2, 1:4], x[1, 1] = NAN, -INF
    check(function, (x,), *[(floats(2, 2, 3, 13),)] * dynamic, dynamic=dynamic)
