import numpy as np
import pytest
from tvm.relax import op as R

from regraft import ops
from tests.rewrites.checks import declines, fires, written
from tests.support import const, emit, floats, ints

SLOTS = ints(-8, -5, -1, 0, 3, 7)


def test_nan_repair_of_the_builders_goes():
    fires(
        "drop_nan_repair",
        lambda x, i, v: ops.scatter_nd(x, i, v, "max"),
        lambda x, i, v: written(x, i[:, 0], v, np.maximum),
        x=np.float32([np.nan, 1, 2]),
        i=ints([0], [1]),
        v=np.float32([1, np.nan]),
    )


def dynamo_floor_divide(a, d=4, signs_of=None, remainder_of=None, modulus=None):
    is_negative = R.less(a if signs_of is None else signs_of, const(0))
    signs = R.logical_not(R.logical_xor(is_negative, const(True, "bool")))
    remainder = R.floor_mod(a if remainder_of is None else remainder_of, const(modulus or d))
    is_too_high = R.logical_and(signs, R.astype(remainder, "bool"))
    return R.subtract(R.divide(a, const(d)), R.astype(is_too_high, "int64"))


def meaning(a, d=4, signs_of=None, remainder_of=None, modulus=None):
    signs = (a if signs_of is None else signs_of) < 0
    remainder = (a if remainder_of is None else remainder_of) % (modulus or d)
    return np.trunc(a / d).astype("int64") - (signs & (remainder != 0))


def test_floor_divide_of_the_dynamo_exporter():
    fires(
        "recover_floor_divide",
        dynamo_floor_divide,
        lambda a: a // 4,
        leaves=["floor_divide"],
        a=SLOTS,
    )


def test_floor_divide_of_the_torchscript_exporter():
    def body(a):
        quotient = emit(R.divide(a, const(4)))
        signs = R.logical_xor(R.less(a, const(0)), const(False, "bool"))
        is_inexact = R.logical_not(R.equal(R.mod(a, const(4)), const(0)))
        return R.where(R.logical_and(signs, is_inexact), R.subtract(quotient, const(1)), quotient)

    fires("recover_floor_divide", body, lambda a: a // 4, leaves=["floor_divide"], a=SLOTS)


@pytest.mark.parametrize(
    "differs",
    [
        lambda b: {"d": -4},
        lambda b: {"signs_of": b},
        lambda b: {"remainder_of": b},
        lambda b: {"modulus": 3},
    ],
    ids=["negative divisor", "other signs", "other remainder", "other modulus"],
)
def test_other_corrections_are_no_floor_divide(differs):
    declines(
        "recover_floor_divide",
        lambda a, b: dynamo_floor_divide(a, **differs(b)),
        lambda a, b: meaning(a, **differs(b)),
        a=SLOTS,
        b=SLOTS[::-1].copy(),
    )


def test_a_float_quotient_is_not_truncated():
    def body(a):
        zero, four = const(0, "float32"), const(4, "float32")
        is_too_high = R.logical_and(R.less(a, zero), R.not_equal(R.floor_mod(a, four), zero))
        return R.subtract(R.divide(a, four), R.astype(is_too_high, "float32"))

    declines("recover_floor_divide", body, lambda a: a / 4 - (a < 0), a=floats(6))


def test_a_divisor_that_broadcasts_the_correction_is_kept():
    def body(a):
        wide = R.not_equal(R.floor_mod(a, const([[4], [4]])), const(0))
        is_too_high = R.logical_and(R.less(a, const(0)), wide)
        return R.subtract(R.divide(a, const(4)), R.astype(is_too_high, "int64"))

    declines("recover_floor_divide", body, lambda a: np.stack([a // 4] * 2), a=SLOTS)
