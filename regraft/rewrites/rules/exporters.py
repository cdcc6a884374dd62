"""Recovers operators that exporters, and `regraft.ops`, have had to write as several others."""

from regraft.describing.selections import negated_operand
from regraft.describing.uniform import only_number
from regraft.graph.value import Value
from regraft.matcher import Pattern, build, capture, one_of, op, rule
from regraft.matcher.search import matches_at

_base, _rows, _values = map(capture, ("base", "rows", "values"))


def _only_nans(x: Pattern) -> Pattern:
    return op.where(op.isnan(x), x, 0)  # type: ignore[no-any-return]


_nans = op.scatter_nd(_only_nans(_base), _rows, _only_nans(_values), reduction="add")
_extreme = op.scatter_nd(_base, _rows, _values, reduction=one_of("min", "max"))


@rule(op.where(op.isnan(_nans), _nans, _extreme.named("extreme")))
def drop_nan_repair(extreme: Value) -> Value:
    """where(a NaN was written, nan, scatter_nd(x, i, v, "max")) -> scatter_nd(x, i, v, "max")

    `regraft.ops` puts back the NaNs that stock TVM loses. Once lifted, the scatter keeps them.
    """
    return extreme


_a, _d = capture("a"), capture("d")
_quotient = op.divide(_a, _d)
_is_too_high = op.logical_and(capture("signs"), capture("remainder"))


@rule(
    op.subtract(_quotient, op.astype(_is_too_high).ignoring("dtype"))
    | op.where(_is_too_high, op.subtract(_quotient, 1), _quotient)
)
def recover_floor_divide(
    root: Value, a: Value, d: Value, signs: Value, remainder: Value
) -> Value | None:
    """trunc(a / d) - (a < 0 and a % d != 0) -> a // d, for a positive constant d

    ONNX has no integer division that rounds down, so both PyTorch exporters write this.
    """
    divisor = only_number(d)
    if not a.dtype.startswith("int") or divisor is None or divisor <= 0 or root.shape != a.shape:
        return None
    is_negative = _tests(signs, op.less(capture("a"), 0), op.greater_equal(capture("a"), 0))
    rest = (op.floor_mod | op.mod)(capture("a"), divisor)
    is_inexact = _tests(
        remainder, op.not_equal(rest, 0) | op.astype(rest, dtype="bool"), op.equal(rest, 0)
    )
    return build.floor_divide(a, d) if is_negative is a and is_inexact is a else None


def _tests(value: Value, test: Pattern, opposite: Pattern) -> Value | None:
    """The capture `a`, if `value` is `test` behind any number of negations."""
    while step := negated_operand(value):
        value = step[0]
        test, opposite = (opposite, test) if step[1] else (test, opposite)
    return next((match["a"] for match in matches_at(test, value)), None)


RULES = (drop_nan_repair, recover_floor_divide)
