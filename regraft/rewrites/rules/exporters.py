"""Long ways round that exporters, and `regraft.ops`, take for an operator that they lack."""

from regraft.graph.value import Value
from regraft.matcher import Pattern, capture, one_of, op, rule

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


RULES = (drop_nan_repair,)
