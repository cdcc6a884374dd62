"""Rewrites the operators for which TVM's kernels lose a NaN or an infinity.

A repair leaves alone what it has repaired, so several passes may run it on one function.
"""

import math
from collections.abc import Callable
from functools import partial

from tvm import relax, tirx
from tvm.sym import Analyzer

from regraft.graph.build import apply, build
from regraft.graph.value import Value
from regraft.matcher import Pattern, capture, op, wildcard
from regraft.matcher.search import matches_at
from regraft.tvm_helpers.expressions import put_together

# What a reduction or a window may hold, in rising order of precedence.
_ONLY_INFINITY, _NUMBER, _NAN = range(3)


def with_nans_kept(call: Value) -> Value | None:
    """A replacement for an extreme, a clamp or a comparison, if it needs one."""
    if call.op == "clip":
        return _clipped(call, call.operands[0])
    return _of_floats(call, _ARITHMETIC)


def with_nans_kept_in_layers(call: Value) -> Value | None:
    """The same for `relu`, pooling and casts. Libraries look for these, so they come last."""
    return _of_floats(call, _LAYERS)


def with_position_searched(call: Value) -> Value | None:
    """Replaces `argmax` or `argmin` by a search for the first extreme or NaN.

    TVM skips a NaN, and answers -1 if all elements are their type's last value. Bools have neither.
    """
    if call.op not in ("argmax", "argmin"):
        return None
    x = call.operands[0]
    if x.dtype == "bool" or (x.op == "astype" and x.operands[0].dtype == "bool"):
        return None
    reduce = build.max if call.op == "argmax" else build.min
    is_found = build.equal(x, reduce(x, axis=call.attrs["axis"], keepdims=True))
    is_found = build.logical_or(is_found, is_nan(x)) if "float" in x.dtype else is_found
    return build.argmax(build.astype(is_found, "int32"), **call.attrs)


def _of_floats(call: Value, repairs: dict[str, Callable[..., Value | None]]) -> Value | None:
    repair = repairs.get(call.op)
    return repair(call, *call.operands) if repair and "float" in call.operands[0].dtype else None


def with_operands(call: Value, *operands: Value) -> Value:
    """A new call with the operator and the attributes of `call`."""
    return apply(lambda *leaves: put_together(call.op, call.expr, [], leaves), *operands)


def is_nan(x: Value) -> Value:
    return build.isnan(build.astype(x, "float32") if x.dtype == "bfloat16" else x)


def _is_repaired(call: Value, repair: Pattern) -> bool:
    """Whether the only use of `call` is in `repair`, which captures it and its operand."""
    found = matches_at(repair, call.only_user) if call.only_user else ()
    return any(each["call"] is call and each["x"] is call.operands[0] for each in found)


_x, _call = capture("x"), capture("call")
_IS_NAN = op.isnan(_x | op.astype(_x, dtype="float32"))
_NAN_PUT_BACK = op.where(_IS_NAN, _x, _call)
_KINDS = op.where(_IS_NAN, _NAN, op.where(op.equal(_x, wildcard()), _ONLY_INFINITY, _NUMBER))
_INFINITY_PUT_BACK = op.where(op.equal(op.max(_KINDS).ignoring(), _NUMBER), _call, wildcard())


def _elementwise(call: Value, x: Value) -> Value | None:
    if _is_repaired(call, _NAN_PUT_BACK):
        return None
    return build.where(is_nan(x), x, with_operands(call, *call.operands))


def _clipped(clip: Value, x: Value) -> Value | None:
    """Where the bounds cross, NumPy gives the upper one, and TVM the lower."""
    low, high = (each.leaf for each in clip.operands[1:])
    if not Analyzer().can_prove(low <= high):
        least = tirx.min(low, high.astype(low.ty))
        clipped = apply(lambda leaf: relax.op.clip(leaf, least, high), x)
        return build.where(is_nan(x), x, clipped) if "float" in x.dtype else clipped
    return _elementwise(clip, x) if "float" in x.dtype else None


def _chosen(beats: Callable[[Value, Value], Value], call: Value, x: Value, y: Value) -> Value:
    """A maximum or minimum as a choice. A comparison with a NaN is false, and so keeps `x`."""
    takes_y = beats(y, x)
    if y.array is None or (y.array != y.array).any():
        takes_y = build.logical_or(takes_y, is_nan(y))
    return build.where(takes_y, y, x)


def _differ(call: Value, x: Value, y: Value) -> Value:
    return build.logical_not(build.equal(x, y))


def _truth(cast: Value, x: Value) -> Value | None:
    return _differ(cast, x, build.const(0, x.dtype)) if cast.dtype == "bool" else None


def _narrowed(cast: Value, x: Value) -> Value | None:
    """TVM rounds the low bits of a NaN like a number's, which can carry into its exponent."""
    if cast.dtype != "bfloat16" or x.dtype not in ("float16", "float32", "float64"):
        return None
    return with_operands(cast, build.where(is_nan(x), build.const(math.nan, x.dtype), x))


def _kinds(x: Value, infinity: Value, dtype: str) -> Value:
    lowest, number, nan = (build.const(kind, dtype) for kind in (_ONLY_INFINITY, _NUMBER, _NAN))
    return build.where(is_nan(x), nan, build.where(build.equal(x, infinity), lowest, number))


def _by_kind(kind: Value, extreme: Value, infinity: Value) -> Value:
    def holds(which: int) -> Value:
        return build.equal(kind, build.const(which, kind.dtype))

    no_number = build.where(holds(_NAN), build.const(math.nan, extreme.dtype), infinity)
    return build.where(holds(_NUMBER), extreme, no_number)


def _reduced(call: Value, x: Value) -> Value | None:
    """TVM starts from the most extreme finite number, and skips a NaN.

    A second reduction finds whether there is a NaN, a number, or only the infinity.
    """
    if _is_repaired(call, _INFINITY_PUT_BACK):
        return None
    infinity = build.const(-math.inf if call.op == "max" else math.inf, x.dtype)
    kind = build.max(_kinds(x, infinity, "int32"), **call.attrs)
    return _by_kind(kind, with_operands(call, x), infinity)


def _pooled(pool: Value, x: Value) -> Value:
    """A second pooling finds whether a window holds a NaN, a number, or only minus infinity."""
    infinity = build.const(-math.inf, x.dtype)
    kind = with_operands(pool, _kinds(x, infinity, x.dtype))
    return _by_kind(kind, with_operands(pool, x), infinity)


_ARITHMETIC: dict[str, Callable[..., Value | None]] = {
    "maximum": partial(_chosen, build.greater),
    "minimum": partial(_chosen, build.less),
    "max": _reduced,
    "min": _reduced,
    "not_equal": _differ,
    "astype": _truth,
}
_LAYERS: dict[str, Callable[..., Value | None]] = {
    "nn.relu": _elementwise,
    "astype": _narrowed,
    **{f"nn.max_pool{rank}d": _pooled for rank in (1, 2, 3)},
}
