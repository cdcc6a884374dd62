"""The functions by which folds take in their items."""

import functools
import math
from collections.abc import Sequence

from regraft.indexing.scalars import Combiner, Reduction, Scalar, apply, cast, number

STEP_OF = {"add": "add", "mul": "multiply", "min": "minimum", "max": "maximum"}
"""The function that combines two values of a reduction."""


@functools.cache
def reducing(reduction: Reduction, dtype: str, may_reorder: bool) -> Combiner:
    def step(total: Scalar, item: Scalar) -> list[Scalar]:
        return [apply(STEP_OF[reduction], total, item)]

    return Combiner.of(reduction, [dtype, dtype], step, may_reorder)


@functools.cache
def extreme_with_position(reduction: Reduction, dtype: str, position_type: str) -> Combiner:
    """The "max" or "min" of (value, position) pairs, and of equals the first. A NaN beats all."""

    def step(value: Scalar, position: Scalar, rival: Scalar, place: Scalar) -> list[Scalar]:
        beats = apply("less", *((value, rival) if reduction == "max" else (rival, value)))
        ties = apply("equal", value, rival)
        wins_a_tie = apply("less", place, position)
        wins: Scalar = _either(beats, _both(ties, wins_a_tie))
        if "float" in dtype:
            is_number = apply("invert", apply("isnan", value))
            wins = _either(wins, _both(apply("isnan", rival), _either(is_number, wins_a_tie)))
        return [apply("where", wins, rival, value), apply("where", wins, place, position)]

    return Combiner.of(f"arg{reduction}", [dtype, position_type] * 2, step, may_reorder=True)


@functools.cache
def latest_extreme(reduction: Reduction, dtype: str) -> Combiner:
    """The same for a scan, with the last of equals. It is associative, but does not commute."""

    def step(value: Scalar, position: Scalar, rival: Scalar, place: Scalar) -> list[Scalar]:
        wins: Scalar = apply(
            "less_equal", *((value, rival) if reduction == "max" else (rival, value))
        )
        wins = _either(wins, apply("isnan", rival)) if "float" in dtype else wins
        return [apply("where", wins, rival, value), apply("where", wins, place, position)]

    return Combiner.of(f"arg{reduction}", [dtype, "int64"] * 2, step, may_reorder=True)


@functools.cache
def first_or_greater(dtype: str) -> Combiner:
    """The maximum of (value, whether it counts) pairs, in which only a first NaN is kept."""

    def step(value: Scalar, has_any: Scalar, rival: Scalar, counts: Scalar) -> list[Scalar]:
        wins = _either(apply("invert", cast(has_any, "bool")), apply("less", value, rival))
        chosen = apply("where", _both(cast(counts, "bool"), wins), rival, value)
        return [chosen, _either(has_any, counts)]

    return Combiner.of("first_or_greater", [dtype, "int32"] * 2, step, may_reorder=False)


@functools.cache
def exponential_sum(dtype: str) -> Combiner:
    """Adds pairs (m, s), each of which stands for `s * exp(m)`, and keeps the greater m."""

    def step(high: Scalar, total: Scalar, rival: Scalar, addend: Scalar) -> list[Scalar]:
        # Two equal infinities are no distance apart.
        distance = apply("abs", apply("subtract", high, rival))
        distance = apply("where", apply("equal", high, rival), number(0, dtype), distance)
        rises = apply("less", high, rival)
        kept, scaled = apply("where", rises, addend, total), apply("where", rises, total, addend)
        scaled = apply("multiply", scaled, apply("exp", apply("negative", distance)))
        return [apply("maximum", high, rival), apply("add", kept, scaled)]

    return Combiner.of("add_exponentials", [dtype] * 4, step, may_reorder=True)


def no_exponentials(dtype: str) -> Sequence[Scalar]:
    """The identity of `exponential_sum`."""
    return number(-math.inf, dtype), number(0, dtype)


def _both(x: Scalar, y: Scalar) -> Scalar:
    return apply("bitwise_and", x, y)


def _either(x: Scalar, y: Scalar) -> Scalar:
    return apply("bitwise_or", x, y)
