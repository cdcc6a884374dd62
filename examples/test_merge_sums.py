from tvm.relax import op as R

from examples.merge_sums import merge_sums
from regraft.testing import assert_keeps_values, assert_no_match, assert_rewrites, module

COUNTS = (("n", 3, 4, 5), "int32")


def test_two_sums_become_one():
    before = module(lambda x: R.sum(R.sum(x, 1), -1), x=COUNTS)
    assert_rewrites(merge_sums, before, module(lambda x: R.sum(x, [1, 3]), x=COUNTS))
    assert_keeps_values(merge_sums, before)


def test_floats_are_left():
    before = module(lambda x: R.sum(R.sum(x, 1), 0), x=(2, 3))
    assert_no_match(merge_sums, before, because="rounds differently")


def test_a_sum_that_keeps_its_axes_is_left():
    before = module(lambda x: R.sum(R.sum(x, 1, keepdims=True), 0), x=COUNTS)
    assert_no_match(merge_sums, before, because="keepdims is True")
