"""Transposed convolutions, as a convolution or as a product and a scatter."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import regraft
from tests.frontends.programs import check
from tests.frontends.samples import slow
from tests.support import floats


def _checked(x, weights, options, dynamic):
    """Compares with eager, also with a NaN in the image. Returns the rules that fired."""
    convolve = getattr(functional, f"conv_transpose{len(x) - 2}d")
    x, weights = floats(*x).astype(weights.dtype), torch.tensor(weights)
    spoilt = x.copy()
    spoilt.flat[3] = np.nan
    with torch.backends.mkldnn.flags(enabled=False):
        mod = check(lambda x: convolve(x, weights, **options), (x,), (spoilt,), dynamic=dynamic)
    return regraft.explain(mod).rules_fired


@pytest.mark.parametrize(
    ("x", "weights", "options", "dynamic"),
    [
        ((2, 4, 5, 6), (4, 3, 3, 2), {"stride": 2, "padding": 1, "output_padding": (1, 0)}, False),
        ((2, 4, 7), (4, 2, 3), {"stride": 3, "dilation": 2, "groups": 2}, True),
        slow((1, 2, 3, 4, 5), (2, 2, 2, 1, 3), {"padding": (0, 1, 2), "dilation": 2}, False),
    ],
)
def test_each_pixel_reaches_only_its_own_taps(x, weights, options, dynamic):
    assert _checked(x, floats(*weights), options, dynamic)["scatter_transposed"] == 1


@pytest.mark.parametrize(
    ("x", "weights", "options", "dynamic"),
    [
        (
            (2, 3, 5, 6),
            (3, 4, 4, 3),
            {"stride": (2, 3), "padding": (1, 0), "output_padding": 1},
            False,
        ),
        ((2, 4, 7), (4, 2, 6), {"stride": 2, "padding": 3}, True),
        slow((1, 2, 3, 4, 5), (2, 2, 2, 1, 3), {"padding": (0, 1, 2)}, False),
    ],
)
def test_taps_that_fill_whole_strides_are_a_convolution(x, weights, options, dynamic):
    assert _checked(x, floats(*weights), options, dynamic)["convolve_by_phase"] == 1


def test_weights_in_float64_keep_their_type():
    weights = floats(2, 2, 4).astype("float64")
    assert _checked((1, 2, 5), weights, {"stride": 2}, False)["convolve_by_phase"] == 1


def test_an_infinite_weight_does_not_meet_any_padding():
    weights = floats(2, 2, 4)
    weights[0, 0, 0] = np.inf
    assert _checked((1, 2, 5), weights, {"stride": 2}, False)["scatter_transposed"] == 1
