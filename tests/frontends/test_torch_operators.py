"""Single PyTorch operators against eager, at their corners."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.frontends.programs import check
from tests.frontends.samples import compiled, slow
from tests.support import floats, ints

NAN, INF = np.nan, np.inf
X = floats(4, 3)


@pytest.mark.parametrize("dtype", ["float32", slow("float64")])
def test_a_nan_sorts_last(dtype):
    def function(x):
        return (
            *x.topk(2),
            *x.topk(6, largest=False),
            *x.sort(stable=True),
            *x.sort(stable=True, descending=True),
        )

    x = np.array([[1, NAN, 3, 2, -7, 0.5], [INF, 1e-40, -NAN, -INF, -1, 5]], dtype)
    check(function, (x,))


def test_zeros_of_either_sign_sort_as_equal():
    x = np.array([0.0, -0.0, NAN, 0.0, -1, -0.0], "float32")
    check(lambda x: (x.half().argsort(stable=True), (x == 0).argsort(stable=True)), (x,))


def test_the_element_of_one_rank():
    def function(x, at):
        along = *x.median(1), *x.nanmedian(1, True), *x[2].kthvalue(2), *at.kthvalue(3, 0, True)
        return *along, x.median(), x.nanmedian(), at.median(), x[:0].median()

    x = np.array([[1, NAN, 3, NAN], [NAN, 2, 2, 2], [4, -INF, 0.5, 7], [5, 5, 5, 1]], "float32")
    check(function, (x, ints(9, -3, 4, 1)))


def test_activations_and_pooling_keep_a_nan():
    def function(x):
        pooled = *functional.max_pool2d(x, 2, return_indices=True), functional.max_pool1d(x, 2)
        return x.relu(), functional.leaky_relu(x), functional.relu6(x), x.sign(), *pooled

    check(
        function, (np.array([[[NAN, 1, -INF, -INF, 2, 3], [4, NAN, -INF, -INF, NAN, INF]]], "f4"),)
    )


@pytest.mark.slow
def test_positions_of_a_pooling_and_unpooling():
    def function(x):
        pooled, at = functional.max_pool2d(x, 2, return_indices=True)
        return (
            functional.max_unpool2d(pooled, at, 2, output_size=x.shape[-2:]),
            *functional.max_pool2d(x[0], (2, 3), (2, 1), 1, (2, 1), True, True),
            *functional.max_pool1d(x[0], 3, 2, 1, return_indices=True),
            *functional.max_pool3d(x, 2, 1, return_indices=True),
        )

    check(function, (floats(2, 2, 5, 6).round(),))


def test_strides_address_the_storage_behind_a_view():
    def function(x):
        return (
            x.flatten()[:2].as_strided((3,), (2,)),
            x[1].as_strided((2, 2), (3, 1)),
            x[2:, 1].as_strided((2,), (1,), 1),
            x.t()[1:].as_strided((3,), (2,)),
            x.split(2)[1].as_strided((4,), (1,), 0),
        )

    check(function, (X,))


@pytest.mark.parametrize("part", [lambda x: x[1], lambda x: x[:, 1], lambda x: x[0, 1:, :2].t()])
def test_the_diagonal_of_a_view_is_filled(part):
    def function(x):
        x = x.clone()
        part(x).fill_diagonal_(-1)
        return x

    check(function, (floats(3, 3, 3),))


def test_a_strided_write_beyond_its_view():
    def function(x):
        x = x.clone()
        x[:1].as_strided((3,), (4,)).fill_(9)
        return x

    check(function, (X,))


def test_views_as_other_types():
    def function(x):
        octets = x.view(torch.uint8)
        halves = x.bfloat16().view(torch.int16)
        return (
            x.view(torch.int32),
            octets,
            (octets + 0).view(torch.float64),
            halves,
            (x > 0).view(torch.int8),
        )

    check(function, (floats(3, 4),))


@pytest.mark.parametrize("reduce", ["sum", *map(slow, ["mean", "max", "min", "prod"])])
def test_segment_reduce(reduce):
    def function(x, lengths, offsets):
        return (
            torch.segment_reduce(x, reduce, lengths=lengths),
            torch.segment_reduce(x, reduce, offsets=offsets, initial=0.5),
        )

    check(function, (floats(5, 2), ints(2, 0, 3, 0), ints(1, 1, 2, 4)))


@pytest.mark.slow
def test_distinct_slices_and_runs():
    def function(x):
        options = {"return_inverse": True, "return_counts": True}
        return (
            *torch.unique(x, dim=0, **options),
            *torch.unique_consecutive(x, **options),
            torch.unique_consecutive(x, dim=0),
        )

    check(function, ((floats(9, 3) > 0).astype("int64"),), (np.ones((9, 3), "int64"),))


def test_a_write_under_a_mask_of_symbolic_width():
    def function(x, mask, row, rows):
        one, each = x.clone(), x.clone()
        one[mask], each[mask] = row, rows
        return one, each

    calls = [(floats(4, n), np.array([1, 0, 0, 1], bool), floats(n), floats(2, n)) for n in (3, 5)]
    check(function, *calls, dynamic=True)


def test_a_slice_of_an_axis_that_is_shorter_than_it():
    def function(x):
        written = x.clone()
        written[-2:] = 7
        return x[-2:], x[:2].exp().sum(0), x[-1:] * 2, torch.cat([x[-2:], x]), written

    check(function, *((floats(n, 3),) for n in (5, 2, 1, 0)), dynamic=True)


def test_a_traced_length_that_is_built_into_a_shape_is_checked():
    mod = check(lambda x: x[-2:].view(2, 1, -1), (X,), dynamic=True)
    with pytest.raises(RuntimeError, match=r"inputs_0_0 = 1 \(axis 0 of `inputs_0`\)"):
        compiled(mod)(floats(1, 4))


def test_truth_roots_and_floor_division_of_values_that_are_not_finite():
    x = np.array([NAN, -1, 1, INF, -INF, 1, -0.0, -7, 1], "float32")
    y = np.array([1, INF, -INF, 2, 2, 0, 0, 2, 0.1], "float32")
    check(lambda x, y: (x.bool(), x**0.5, x**-0.5, x // y, x.any(dim=())), (x, y))


def test_arithmetic_on_float_items():
    def function(x):
        a, b = x[0].item(), x[1].item()
        return x * (a / b), torch.scalar_tensor(a != b, dtype=torch.bool)

    check(function, (np.array([1, 0.1]),), (np.array([NAN, 2]),))
