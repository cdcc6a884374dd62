"""Transposed convolutions, as a product and a scatter."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import regraft
from tests.frontends.programs import check
from tests.frontends.samples import slow
from tests.support import floats


@pytest.mark.parametrize(
    ("x", "weights", "options", "dynamic"),
    [
        ((2, 4, 5, 6), (4, 3, 3, 2), {"stride": 2, "padding": 1, "output_padding": (1, 0)}, False),
        ((2, 4, 7), (4, 2, 3), {"stride": 3, "dilation": 2, "groups": 2}, True),
        slow((1, 2, 3, 4, 5), (2, 2, 2, 1, 3), {"padding": (0, 1, 2)}, False),
    ],
)
def test_each_pixel_reaches_only_its_own_taps(x, weights, options, dynamic):
    convolve = getattr(functional, f"conv_transpose{len(x) - 2}d")
    x, weights = floats(*x), torch.tensor(floats(*weights))
    spoilt = x.copy()
    spoilt.flat[3] = np.nan
    with torch.backends.mkldnn.flags(enabled=False):
        mod = check(lambda x: convolve(x, weights, **options), (x,), (spoilt,), dynamic=dynamic)
    assert regraft.explain(mod).rules_fired["scatter_transposed"] == 1
