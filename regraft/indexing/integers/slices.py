"""Python's rules for `start:stop:step`, on the algebra's integers or on a caller's own."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from regraft.indexing.integers import nonlinear as arithmetic


class Window(NamedTuple):
    """The positions `start + step * arange(length)`, all of them within their axis."""

    start: Any
    length: Any
    step: Any = 1


class Integers(NamedTuple):
    """What slicing needs of an integer, besides adding and subtracting."""

    if_negative: Callable[[Any, Any, Any], Any] = arithmetic.if_negative
    minimum: Callable[[Any, Any], Any] = arithmetic.minimum
    maximum: Callable[[Any, Any], Any] = arithmetic.maximum
    floor_divide: Callable[[Any, Any], Any] = lambda a, b: arithmetic.divide(a, b)[0]
    are_equal: Callable[[Any, Any], bool] = operator.eq


_ALGEBRA = Integers()


def window(part: slice, size: Any, on: Integers = _ALGEBRA) -> Window:
    """The positions that a slice picks from an axis of length `size`."""
    step = 1 if part.step is None else part.step
    if on is _ALGEBRA and (not isinstance(step, int) or step == 0):
        raise ValueError(f"a slice's step must be a constant other than zero, not {step}")
    low, high = on.if_negative(step, -1, 0), on.if_negative(step, size - 1, size)

    def clamped(bound: Any) -> Any:
        if isinstance(bound, int) and abs(bound) >= arithmetic.BEYOND_ANY_SIZE:
            return high if bound > 0 else low
        return on.if_negative(bound, on.maximum(bound + size, low), on.minimum(bound, high))

    start = on.if_negative(step, high, low) if part.start is None else clamped(part.start)
    stop = on.if_negative(step, low, high) if part.stop is None else clamped(part.stop)
    # An axis's own length is not negative, even where no proof shows it.
    return Window(start, range_length(start, stop, step, on, not_negative=size), step)


def range_length(start: Any, stop: Any, step: Any, on: Integers, not_negative: Any = 0) -> Any:
    """`len(range(start, stop, step))`."""
    stride, span = (
        on.if_negative(step, -step, step),
        on.if_negative(step, start - stop, stop - start),
    )
    span = span if on.are_equal(span, not_negative) else on.maximum(span, 0)
    return on.floor_divide(span + stride - 1, stride)
