import numpy as np
import pytest
from tvm import relax, tirx
from tvm.relax import op as R

from regraft import ops
from tests.rewrites.checks import declines, fires, written
from tests.support import emit, floats, ints

X, V = floats(6, 4), floats(2, 4)


def get(x, key):
    return emit(ops.getitem(x, key))


def put(x, key, v, reduction="update"):
    return emit(ops.setitem(x, key, v, reduction))


def test_writing_back_what_was_read():
    fires(
        "drop_idle_write",
        lambda x, i: R.negative(put(x, i, get(x, i))),
        lambda x, i: -x,
        leaves=["negative"],
        options={"bounds": "drop"},
        x=X,
        i=ints(1, 1, -2),
    )


def test_writing_nothing():
    fires(
        "drop_idle_write",
        lambda x, i, v: R.negative(R.scatter_nd(x, i, v)),
        lambda x, i, v: -x,
        leaves=["negative"],
        x=X,
        i=np.zeros((0, 1), "int64"),
        v=floats(0, 4),
    )


@pytest.mark.parametrize(
    ("body", "meaning"),
    [
        (lambda x, y, i: put(x, i, get(x, i), "add"), lambda x, y, i: written(x, i, 2 * x[i])),
        (lambda x, y, i: put(x, i, get(y, i)), lambda x, y, i: written(x, i, y[i])),
        (
            lambda x, y, i: put(x, np.s_[1:], get(x, np.s_[:-1])),
            lambda x, y, i: written(x, np.s_[1:], x[:-1]),
        ),
    ],
    ids=["adds", "other tensor", "other place"],
)
def test_writes_that_are_not_idle(body, meaning):
    declines("drop_idle_write", body, meaning, x=X, y=floats(6, 4, seed=1), i=ints(1, 3))


def test_a_dropped_read_gives_zero_which_is_then_written():
    def body(x, i):
        copies = R.take(R.broadcast_to(x, (2, 6, 4)), i, 0)
        return put(x, np.s_[1:3], get(emit(copies), np.s_[0, 1:3]))

    declines(
        "drop_idle_write",
        body,
        lambda x, i: written(x, np.s_[1:3], 0),
        options={"bounds": "drop"},
        x=X,
        i=ints(7),
    )


def test_nested_slice_scatter():
    def body(x, v):
        part = R.slice_scatter(R.strided_slice(x, [0], [-5], [-1], [2]), v, 1, 3, 1, axis=1)
        return R.slice_scatter(x, part, -5, -1, 2, axis=0)

    fires(
        "write_through_view", body, lambda x, v: written(x, np.s_[1:5:2, 1:3], v), x=X, v=V[:, :2]
    )


def test_a_layer_that_is_written_twice_and_read():
    def body(x, i, j, v):
        layer = put(put(get(x, 1), np.s_[:, i], v), np.s_[:, j], v)
        return relax.Tuple([put(x, 1, layer), R.negative(layer)])

    def meaning(x, i, j, v):
        layer = written(written(x[1], np.s_[:, i], v), np.s_[:, j], v)
        return [written(x, 1, layer), -layer]

    fires(
        "write_through_view",
        body,
        meaning,
        leaves=["call_tir", "call_tir", "strided_slice", "reshape", "negative"],
        x=floats(3, 2, 5),
        i=ints(4),
        j=ints(-5),
        v=floats(2, 1),
    )


def through_layer(x, layer, i, v):
    part = put(get(x, layer), np.s_[..., i], v)
    return put(x, layer, part), part


def test_a_layer_chosen_at_run_time():
    fires(
        "write_through_view",
        lambda *inputs: through_layer(*inputs)[0],
        lambda x, layer, i, v: written(x, (layer, i), v),
        x=X,
        layer=np.array(-2),
        i=ints(3, 0),
        v=floats(2),
    )


def test_a_layer_that_may_be_dropped_keeps_its_own_value():
    declines(
        "write_through_view",
        lambda *inputs: relax.Tuple(through_layer(*inputs)),
        lambda x, layer, i, v: [x, written(np.zeros(4, "float32"), i, v)],
        because="other readers",
        options={"bounds": "drop"},
        x=X,
        layer=np.array(9),
        i=ints(3, 0),
        v=floats(2),
    )


def test_rows_that_may_repeat_are_not_written_through():
    declines(
        "write_through_view",
        lambda x, i, v: put(x, i, put(get(x, i), (0, 1), v)),
        lambda x, i, v: x,
        because="overlap",
        x=X,
        i=ints(2, 2),
        v=floats(),
    )


def test_a_part_that_is_put_back_elsewhere():
    declines(
        "write_through_view",
        lambda x, i, v: put(x, 2, put(get(x, 1), i, v)),
        lambda x, i, v: written(x, 2, written(x[1], i, v)),
        x=X,
        i=ints(3),
        v=floats(1),
    )


def test_a_part_that_is_put_back_only_in_part():
    declines(
        "write_through_view",
        lambda x, i, v: put(x, np.s_[1, :2], get(put(get(x, 1), i, v), np.s_[:2])),
        lambda x, i, v: x,
        because="only a part",
        x=X,
        i=ints(3),
        v=floats(1),
    )


def test_a_part_that_is_added_back():
    declines(
        "write_through_view",
        lambda x, i, v: put(x, 1, put(get(x, 1), i, v), "add"),
        lambda x, i, v: written(x, 1, x[1] + written(x[1], i, v)),
        x=X,
        i=ints(3),
        v=floats(1),
    )


@pytest.mark.parametrize(
    ("first", "last"),
    [(lambda i: i, lambda i: i), (lambda i: np.s_[2:4], lambda i: np.s_[1:5])],
    ids=["same rows", "wider window"],
)
def test_an_overwritten_write_goes(first, last):
    def program(put):
        return lambda x, i, a, b: put(put(put(x, first(i), a), 0, a), last(i), b)

    fires(
        "drop_overwritten_write",
        program(put),
        program(written),
        leaves=["call_tir", "call_tir"],
        options={"bounds": "drop"},
        x=X,
        i=ints(3, 3, 1),
        a=floats(4),
        b=floats(4, seed=1),
    )


@pytest.mark.parametrize(
    ("body", "meaning"),
    [
        (
            lambda x, i, j, v: put(put(x, i, v), j, v),
            lambda x, i, j, v: written(written(x, i, v), j, v),
        ),
        (
            lambda x, i, j, v: put(put(x, np.s_[1:3], v), np.s_[2:4], v),
            lambda x, i, j, v: written(written(x, np.s_[1:3], v), np.s_[2:4], v),
        ),
        (
            lambda x, i, j, v: put(put(x, i, v), i, v, "add"),
            lambda x, i, j, v: written(x, i, 2 * v),
        ),
        (
            lambda x, i, j, v: relax.Tuple([y := put(x, i, v), put(y, i, 1.0)]),
            lambda x, i, j, v: [written(x, i, v), written(x, i, 1)],
        ),
        (
            lambda x, i, j, v: put(y := put(x, 0, 2.0), np.s_[::-1], y),
            lambda x, i, j, v: written(x, 0, 2)[::-1],
        ),
    ],
    ids=["other rows", "overlap", "reduction", "returned", "read by the next"],
)
def test_a_write_that_still_shows_stays(body, meaning):
    declines("drop_overwritten_write", body, meaning, x=X, i=ints(3, 1), j=ints(3, 0), v=V)


def test_a_base_that_is_wholly_overwritten_is_not_computed():
    fires(
        "drop_overwritten_base",
        lambda x, v: put(emit(R.exp(x)), np.s_[:], v),
        lambda x, v: written(x, np.s_[:], v),
        x=X,
        v=floats(4),
    )


@pytest.mark.parametrize(
    ("body", "meaning"),
    [
        (lambda x, v: put(x, np.s_[:], v), lambda x, v: written(x, np.s_[:], v)),
        (lambda x, v: put(emit(-x), np.s_[:], v, "add"), lambda x, v: v - x),
        (lambda x, v: put(emit(-x), np.s_[1:], v), lambda x, v: written(-x, np.s_[1:], v)),
    ],
    ids=["parameter", "reduction", "part"],
)
def test_a_base_that_still_matters_stays(body, meaning):
    declines("drop_overwritten_base", body, meaning, x=X, v=floats(4))


def test_windows_of_a_symbolic_length_are_not_listed():
    declines(
        "drop_overwritten_write",
        lambda x: put(put(x, np.s_[:, :2], 1.0), np.s_[:, 1:], 2.0),
        lambda x: written(written(x, np.s_[:, :2], 1), np.s_[:, 1:], 2),
        types={"x": (tirx.Var("n", "int64"), 4)},
        x=X,
    )
