"""Corners of the CPU back end that show only in whole programs."""

import numpy as np
from tvm.relax import op as R

from tests.support import assert_same, floats, ints, module, run


def test_many_indices_into_an_axis_of_length_one():
    """The offset does not move with the indices, but each of them still has to be checked."""
    inputs = {"x": floats(1), "i": ints(0, -1, 0), "v": floats(3)}
    mod = module(lambda x, i, v: R.index_put(x, (i,), v), **inputs)
    assert_same(run(mod, *inputs.values()), inputs["v"][-1:])


def test_a_producer_without_a_root_block_feeds_a_kernel():
    x, i = np.arange(6, dtype="float32"), ints(5, 0)
    mod = module(lambda x, i: R.take(R.cumsum(x, 0), i, 0), x=x, i=i)
    assert_same(run(mod, x, i), x.cumsum()[i])
