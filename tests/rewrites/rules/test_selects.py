import numpy as np
import pytest
from tvm import relax, tirx
from tvm.relax import op as R

import regraft
from tests.rewrites.checks import declines, fires, operators, stays, written
from tests.support import const, emit, floats, ints, module, stated

X, V = floats(2, 5), floats(2, 1)
FINITE = {"assume_finite": True}


def at(pos):
    return R.equal(R.arange(0, 5, 1), pos)


@pytest.mark.parametrize("pos", [3, -1, 5])
def test_a_mask_from_a_position(pos):
    fires(
        "write_where_equal",
        lambda x, pos, v: R.where(at(pos), v, x),
        lambda x, pos, v: np.where(np.arange(5) == pos, v, x),
        x=X,
        pos=ints(pos),
        v=V,
    )


@pytest.mark.parametrize(
    "elsewhere",
    [lambda pos: R.not_equal(pos, const([0, 1, 2, 3, 4])), lambda pos: R.logical_not(at(pos))],
    ids=["not_equal", "logical_not"],
)
def test_an_inverted_mask_with_a_position_for_each_row(elsewhere):
    fires(
        "write_where_equal",
        lambda x, pos, v: R.where(elsewhere(pos), x, v),
        lambda x, pos, v: np.where(np.arange(5) != pos, x, v),
        x=X,
        pos=ints([4], [9]),
        v=-X,
    )


@pytest.mark.parametrize(
    ("mask", "meaning"),
    [
        (lambda p: R.less(R.arange(0, 5, 1), p), lambda p: np.arange(5) < p),
        (lambda p: R.equal(R.arange(0, 10, 2), p), lambda p: np.arange(0, 10, 2) == p),
        (lambda p: R.equal(const([2, 0, 2, 1, 2]), p), lambda p: ints(2, 0, 2, 1, 2) == p),
        (
            lambda p: R.logical_or(at(p), at(R.add(p, const(1)))),
            lambda p: np.isin(np.arange(5), [2, 3]),
        ),
        (
            lambda p: R.equal(R.arange(0, 5, 1), R.take(const([0, 4, 2, 3, 1]), R.arange(0, 5, 1))),
            lambda p: np.arange(5) == [0, 4, 2, 3, 1],
        ),
        (
            lambda p: R.logical_or(at(p), R.not_equal(R.arange(-5, 0, 1), p)),
            lambda p: np.ones(5, bool),
        ),
    ],
    ids=["less", "every other", "table", "two positions", "both sides vary", "or not"],
)
def test_other_masks_stay(mask, meaning):
    declines(
        "write_where_equal",
        lambda x, pos, v: R.where(mask(pos), v, x),
        lambda x, pos, v: np.where(meaning(pos), v, x),
        x=X,
        pos=ints(2),
        v=V,
    )


def test_a_broadcast_tensor_is_no_base():
    declines(
        "write_where_equal",
        lambda x, pos, v: R.where(at(pos), v, x),
        lambda x, pos, v: np.where(np.arange(5) == pos, v, x),
        because="broadcast",
        x=floats(5),
        pos=ints(2),
        v=V,
    )


def test_simplify_cannot_say_a_skipped_write():
    mod = module(lambda x, pos, v: R.where(at(pos), v, x), x=X, pos=ints(0), v=V)
    assert operators(regraft.Simplify()(mod)) == operators(mod)


def blend(hot, one=1):
    def body(x, pos, v):
        h = emit(hot(pos))
        return x * (const(one, "float32") - h) + v * h

    return body


def one_hot(on=1.0):
    levels = [
        relax.prim_value(relax.const(each, "float32").value.numpy().item()) for each in (on, 0)
    ]
    return lambda pos: R.astype(R.one_hot(pos, *levels, depth=5), "float32")


def onnx_one_hot(pos):
    either = R.logical_or(at(pos), R.equal(R.arange(-5, 0, 1), pos))
    return R.astype(R.where(either, const(1), const(0)), "float32")


@pytest.mark.parametrize(
    ("hot", "pos"),
    [(lambda pos: R.astype(at(pos), "float32"), 3), (one_hot(), 3), (onnx_one_hot, -2)],
    ids=["comparison", "one_hot", "ONNX"],
)
def test_a_blend_of_finite_numbers(hot, pos):
    fires(
        "blend_one_hot",
        blend(hot),
        lambda x, pos, v: written(x, np.s_[:, pos], v),
        options=FINITE,
        x=X,
        pos=ints(pos),
        v=V,
    )


def test_a_blend_spreads_an_infinity():
    declines(
        "blend_one_hot",
        blend(one_hot()),
        lambda x, pos, v: written(x * np.nan, np.s_[:, pos], np.inf),
        x=X,
        pos=ints(3),
        v=np.full((2, 1), np.inf, "float32"),
    )


@pytest.mark.parametrize(
    "body",
    [
        blend(one_hot(on=2.0)),
        blend(one_hot(), one=2),
        blend(lambda pos: R.where(at(pos), const(0.5, "float32"), const(0, "float32"))),
    ],
    ids=["on is two", "two minus", "a half"],
)
def test_other_weights_are_no_blend(body):
    stays("blend_one_hot", body, x=X, pos=ints(3), v=V)


def test_values_that_may_not_broadcast_stay():
    def body(x, pos, v):
        return stated(R.where(at(pos), v, x), x.ty)

    rows = tirx.Var("rows", "int64")
    assert stays("write_where_equal", body, x=X, pos=ints(1), v=(rows, 1))
