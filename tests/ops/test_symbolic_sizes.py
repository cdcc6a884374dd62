import numpy as np
from tvm import tirx

import regraft
from regraft import ops
from regraft.matcher import op
from tests.support import assert_same, floats, module, run_stock


def test_one_count_of_points_that_is_spelled_in_two_ways():
    b, n = tirx.Var("b", "int64"), tirx.Var("n", "int64")
    types = {"x": (5,), "sizes": (b, n), "i": ((b * n,), "int64"), "v": (n * b,)}
    mod = module(lambda x, sizes, i, v: ops.setitem(x, i, v), **types)
    got = run_stock(mod, floats(5), floats(2, 2), np.array([3, 0, -1, 1]), floats(4))
    assert_same(got, np.insert(floats(4)[[1, 3, 0, 2]], 2, floats(5)[2]))


def test_a_mask_that_may_be_empty_is_not_given_to_cumsum_as_it_is():
    n = tirx.Var("n", "int64")
    mod = module(ops.masked_scatter, x=(n,), mask=((n,), "bool"), source=(3,))
    [match] = regraft.find(op.cumsum.ignoring(), mod)
    assert str(match.root.shape[0]) == "n + 1"
    assert_same(run_stock(mod, floats(0), floats(0) > 0, floats(3)), floats(0))
