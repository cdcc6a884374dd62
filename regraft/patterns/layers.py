"""Activations and norms, as one operator or as exporters and model code spell them out."""

import math
from typing import Any

from regraft.graph.value import Value
from regraft.matcher import (
    Match,
    Pattern,
    any_association,
    capture,
    is_const,
    is_op,
    one_of,
    op,
    require,
    wildcard,
)

_X, _WEIGHT, _BIAS, _EPSILON = map(capture, ("x", "weight", "bias", "epsilon"))

# Model code writes sqrt(2 / pi) with as few as four digits.
_TOLERANCE = 1e-4
_WIDENED = ("float16", "bfloat16", "float32")


def scalar() -> Pattern:
    """A constant of one element."""
    return is_const().where(lambda value: math.prod(value.shape) == 1, "being one number")


def number(value: Value) -> float:
    assert value.array is not None
    return float(value.array.item())


def _about(value: float) -> Pattern:
    return is_const(value, rtol=_TOLERANCE)


def _elementwise(x: Pattern, spelled: Pattern) -> Pattern:
    """`spelled` in any association, unless one of its constants broadcasts `x`."""

    def check(match: Match) -> None:
        require(match.root.known_shape == match[x].known_shape, "is larger than its operand")

    return any_association(spelled).deriving(check)


def _one_term(x: Pattern) -> Pattern:
    """`x` as one term, which `any_association` leaves whole even if it is a sum or a product."""
    return x & wildcard()


def silu(x: Pattern = _X) -> Pattern:
    """`x * sigmoid(x)`"""
    x = _one_term(x)
    return is_op("nn.silu")(x) | _elementwise(x, x * op.sigmoid(x) | x / (1 + op.exp(-x)))


def gelu(x: Pattern = _X) -> Pattern:
    """`x / 2 * (1 + erf(x / sqrt(2)))`"""
    x = _one_term(x)
    scaled = x / _about(math.sqrt(2)) | x * _about(math.sqrt(0.5))
    return is_op("nn.gelu")(x) | _gated(x, op.erf(scaled))


def gelu_tanh(x: Pattern = _X) -> Pattern:
    """`x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))`"""
    x, outer, inner = _one_term(x), _about(math.sqrt(2 / math.pi)), _about(0.044715)
    expanded = outer * (x + (inner * x * x * x | inner * x**3))
    factored = outer * x * (1 + (inner * x * x | inner * _squared(x)))
    return is_op("nn.gelu_tanh")(x) | _gated(x, op.tanh(expanded | factored))


def _gated(x: Pattern, curve: Pattern) -> Pattern:
    gate = 1 + curve
    return _elementwise(x, 0.5 * x * gate | x / 2 * gate | x * (gate / 2) | x * gate / 2)


def _squared(x: Pattern) -> Pattern:
    return x * x | is_op("square")(x) | x**2


def _row_mean(x: Pattern) -> Pattern:
    return is_op("mean")(x, axis=-1, keepdims=True)


def _normalised(x: Pattern, variance: Pattern, weight: Pattern | None) -> Pattern:
    """`x / sqrt(variance)`, times the weight."""
    deviation = is_op("sqrt")(variance)
    inverse = is_op("rsqrt")(variance) | 1 / deviation | variance**-0.5
    if weight is None:
        return x * inverse | x / deviation
    return any_association(x * inverse * _one_term(weight)) | x / deviation * weight


def _norm(spelled: Pattern, x: Pattern, added: Pattern, epsilon: Any, *rows: Pattern) -> Pattern:
    """`spelled`, if it has the type of `x` and each of `rows` is as long as a row of that."""

    def parts(match: Match) -> dict[str, float]:
        root, operand = match.root, match[x]
        require((root.shape, root.dtype) == (operand.shape, operand.dtype), "changes its type")
        for each in map(match.__getitem__, rows):
            require(each.shape == root.shape[-1:], f"`{each.name}` is not one row")
        return {"epsilon": number(match[added])}

    return spelled.deriving(parts, epsilon=epsilon)


def rms_norm(x: Pattern = _X, weight: Pattern | None = _WEIGHT, epsilon: Any = _EPSILON) -> Pattern:
    """`x / sqrt(mean(x * x) + epsilon) * weight` over the last axis. `weight` can be None.

    A half-precision `x` may be widened for the mean, and narrowed again before the weight.
    """
    x, added = _one_term(x), scalar()
    wide = op.astype(x & wildcard().has_dtype(one_of(*_WIDENED)), dtype="float32")
    narrowed = op.astype(_normalised(wide, _row_mean(_squared(wide)) + added, None)).ignoring()
    direct = _normalised(x, _row_mean(_squared(x)) + added, weight)
    if weight is None:
        return _norm(narrowed | direct, x, added, epsilon)
    fused = is_op("nn.rms_norm")(x, weight, axes=-1, epsilon=epsilon)
    return fused | _norm(narrowed * weight | direct, x, added, epsilon, weight)


def layer_norm(
    x: Pattern = _X, weight: Pattern = _WEIGHT, bias: Pattern = _BIAS, epsilon: Any = _EPSILON
) -> Pattern:
    """`(x - mean(x)) / sqrt(variance(x) + epsilon) * weight + bias` over the last axis."""

    def centred() -> Pattern:
        """Model code may compute this once, or anew for each use."""
        return x - _row_mean(x)

    added = scalar()
    variance = _row_mean(_squared(centred())) | op.variance(x, axis=-1, keepdims=True)
    spelled = _normalised(centred(), variance + added, weight) + bias
    fused = is_op("nn.layer_norm")(x, weight, bias, axes=-1, epsilon=epsilon)
    return fused | _norm(spelled, x, added, epsilon, weight, bias)
