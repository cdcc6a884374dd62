"""The first place where two lists of arrays differ by more than rounding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from regraft.testing.reference.table import Array, is_float

_TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2}
_COARSEST = 5e-2


@dataclass(frozen=True)
class Difference:
    """A mismatch. `index` is None if the types differ. Values are text, since JSON has no NaN."""

    tensor: str
    index: list[int] | None
    expected: str
    actual: str
    count: int

    def __str__(self) -> str:
        place = f"{self.tensor} at {self.index}" if self.index else self.tensor
        others = f" ({self.count} elements differ)" if self.count > 1 else ""
        return f"{place} is {self.actual}, expected {self.expected}{others}"


def first_difference(
    actual: Sequence[Array], expected: Sequence[Array], tolerance: float | None
) -> Difference | None:
    """Compares two lists of outputs. Without a `tolerance`, each dtype has its own."""
    if len(actual) != len(expected):
        return Difference("the number of outputs", None, str(len(expected)), str(len(actual)), 1)
    pairs = enumerate(zip(actual, expected, strict=True))
    found = (difference(f"output {at}", x, y, *_allowed(y, tolerance)) for at, (x, y) in pairs)
    return next(filter(None, found), None)


def difference(
    tensor: str, actual: Array, expected: Array, rtol: float = 0, atol: float = 0
) -> Difference | None:
    """The first element that differs. Floats get the tolerances; without any, -0.0 is not 0.0."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        types = (f"{each.dtype} {each.shape}" for each in (expected, actual))
        return Difference(tensor, None, next(types), next(types), 1)
    if is_float(expected) and (rtol or atol):
        one, other = actual.astype(np.float64), expected.astype(np.float64)
        differs = ~np.isclose(one, other, rtol, atol, equal_nan=True)
    else:
        differs = unequal(actual, expected, exact=True)
    if not differs.any():
        return None
    index = tuple(map(int, np.unravel_index(np.argmax(differs), differs.shape)))
    values = str(expected[index]), str(actual[index])
    return Difference(tensor, list(index), *values, int(differs.sum()))


def unequal(one: Array, other: Array, exact: bool = False) -> Array:
    """Marks the elements that differ. NaN equals NaN, and -0.0 equals 0.0 unless `exact`."""
    if not is_float(one):
        return np.asarray(one != other)
    one, other = one.astype(np.float64), other.astype(np.float64)
    differs = (one != other) | (exact & (np.signbit(one) != np.signbit(other)))
    return np.asarray(differs & ~(np.isnan(one) & np.isnan(other)))


def _allowed(expected: Array, tolerance: float | None) -> tuple[float, float]:
    """The relative and the absolute error allowed.

    A sum that cancels to nearly zero keeps the error of its terms, so the absolute error scales
    with the median magnitude. That is capped at one, or a mask of huge numbers would hide errors.
    """
    if not is_float(expected):
        return 0, 0
    if tolerance is None:
        tolerance = _TOLERANCES.get(str(expected.dtype), _COARSEST)
    sizes = np.abs(expected.astype(np.float64))
    sizes = sizes[np.isfinite(sizes) & (sizes != 0)]
    return tolerance, tolerance * min(float(np.median(sizes)), 1.0) if sizes.size else 0.0


def is_all_nan(array: Array) -> bool:
    """Whether `array` is all NaN, and so would equal the result of a wrong computation too."""
    return is_float(array) and array.size > 0 and bool(np.isnan(array).all())
