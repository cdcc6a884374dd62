import numpy as np
from tvm import relax, tirx
from tvm.relax import op as R

from tests.rewrites.checks import declines, fires, stays, written
from tests.support import const, emit, floats, ints

n = tirx.Var("n", "int64")
CACHE = floats(2, 5, 3)


def rows(x, i, v):
    return R.scatter_nd(x, R.expand_dims(i, 1), v)


def test_two_permutes_are_one():
    fires(
        "merge_permutes",
        lambda x: R.permute_dims(R.permute_dims(x, [1, 2, 0]), [0, -1, 1]),
        lambda x: x.transpose(1, 0, 2),
        leaves=["permute_dims"],
        x=CACHE,
    )


def test_permutes_of_unknown_rank_stay():
    x = relax.TensorType(dtype="float32")
    assert stays("merge_permutes", lambda x: R.permute_dims(R.permute_dims(x)), x=x)


def test_transposes_around_a_write_cancel():
    fires(
        "hoist_view",
        lambda x, i, v: R.permute_dims(rows(R.permute_dims(x, [1, 0, 2]), i, v), [1, 0, 2]),
        lambda x, i, v: written(x, np.s_[:, i], v.transpose(1, 0, 2)),
        types={"x": (2, n, 3)},
        x=CACHE,
        i=ints(4, -5, 4),
        v=floats(3, 2, 3),
    )


def test_reshapes_around_two_writes_cancel():
    def body(x, i, j, v):
        return R.reshape(rows(rows(R.reshape(x, (10, 3)), i, v), j, v), (2, 5, 3))

    fires(
        "cancel_views",
        body,
        lambda x, i, j, v: written(written(x.reshape(10, 3), i, v), j, v).reshape(2, 5, 3),
        leaves=["call_tir", "call_tir"],
        x=CACHE,
        i=ints(9, 0),
        j=ints(0, 3),
        v=floats(2, 3),
    )


def test_flips_around_a_write_cancel():
    fires(
        "cancel_views",
        lambda x, i, v: R.flip(rows(R.flip(x, 0), i, v), 0),
        lambda x, i, v: written(x[::-1], i, v)[::-1],
        x=floats(5, 3),
        i=ints(1),
        v=floats(1, 3),
    )


def test_views_that_do_not_undo_each_other_stay():
    declines(
        "cancel_views",
        lambda x, i, v: R.reshape(R.permute_dims(rows(x, i, v)), (5, 3)),
        lambda x, i, v: written(x, i, v).T.reshape(5, 3),
        x=floats(5, 3),
        i=ints(1),
        v=floats(1, 3),
    )


def test_a_prefix_is_no_reshape():
    def body(x, i, v):
        return R.strided_slice(R.reshape(rows(x, i, v), (15,)), [0], [0], [9])

    declines(
        "cancel_views",
        body,
        lambda x, i, v: written(x, i, v).reshape(-1)[:9],
        x=floats(5, 3),
        i=ints(1),
        v=floats(1, 3),
    )


def test_a_lone_transpose_stays_before_the_write():
    declines(
        "hoist_view",
        lambda x, i, v: R.reshape(rows(R.permute_dims(x), i, v), (15,)),
        lambda x, i, v: written(x.T, i, v).reshape(15),
        x=floats(3, 5),
        i=ints(1),
        v=floats(1, 3),
    )


def test_a_broadcast_base_is_not_written_through():
    declines(
        "hoist_view",
        lambda x, i, v: R.permute_dims(rows(R.broadcast_to(x, (5, 3)), i, v)),
        lambda x, i, v: written(np.broadcast_to(x, (5, 3)), i, v).T,
        x=floats(3),
        i=ints(1),
        v=floats(1, 3),
    )


def test_a_view_that_gives_the_values_is_not_the_base():
    def body(v, i):
        ones = emit(R.ones((5, 3), "float32"))
        return R.permute_dims(rows(ones, i, R.permute_dims(v)))

    declines(
        "hoist_view",
        body,
        lambda v, i: written(np.ones((5, 3), "float32"), i, v.T).T,
        v=floats(3, 2),
        i=ints(1, 4),
    )


def test_a_view_across_the_rows_stays():
    def body(x, i, v):
        return R.permute_dims(rows(R.reshape(R.permute_dims(x), (2, 3)), i, v))

    journal = fires(
        "hoist_view",
        body,
        lambda x, i, v: written(x.T.reshape(2, 3), i, v).T,
        leaves=None,
        x=floats(2, 3),
        i=ints(1),
        v=floats(1, 3),
    )
    assert any("division" in each.reason for each in journal.refusals)


def test_a_view_that_fills_the_result_is_not_hoisted():
    def body(s, i, v):
        return R.permute_dims(rows(R.broadcast_to(R.reshape(s, (1, 1)), (5, 3)), i, v))

    declines(
        "hoist_view",
        body,
        lambda s, i, v: written(np.full((5, 3), s), i, v).T,
        s=floats(1),
        i=ints(1),
        v=floats(1, 3),
    )


def test_a_view_that_a_write_without_a_base_reads_is_not_hoisted():
    def body(x):
        rolled = R.take(R.permute_dims(x), const([1, 2, 0]), 0)
        return R.permute_dims(rolled)

    declines("hoist_view", body, lambda x: x[:, [1, 2, 0]], x=floats(2, 3))
