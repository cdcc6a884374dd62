"""What a function returned, as arrays, and how two of them differ."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from regraft.indexing.reference import Array


def flattened(result: Any) -> list[Array]:
    """The arrays in a result, however its tuples nest."""
    if hasattr(result, "numpy"):
        return [result.numpy()]
    if isinstance(result, Sequence) and not isinstance(result, str):
        return [array for part in result for array in flattened(part)]
    return [] if result is None else [np.asarray(result)]


def is_all_nan(array: Array) -> bool:
    """Such a result equals that of nearly any other computation."""
    return _is_float(array) and array.size > 0 and bool(np.isnan(array).all())


def change(got: Array, wanted: Array, rtol: float, atol: float) -> str | None:
    """The tolerances are for floats. Without them, even the sign of a zero counts."""
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return f"is {got.dtype}{list(got.shape)}, and was {wanted.dtype}{list(wanted.shape)}"
    is_kept = _is_close(got, wanted, rtol, atol) if _is_float(got) else np.asarray(got == wanted)
    if is_kept.all():
        return None
    wrong = np.argwhere(~is_kept)
    first = tuple(wrong[0])
    return (
        f"differs in {len(wrong)} of {got.size} elements: "
        f"at {wrong[0].tolist()} it is {got[first]!s}, and was {wanted[first]!s}"
    )


def _is_float(array: Array) -> bool:
    return "float" in str(array.dtype)


def _is_close(got: Array, wanted: Array, rtol: float, atol: float) -> Array:
    new, old = got.astype("float64"), wanted.astype("float64")
    is_close = np.isclose(new, old, rtol, atol, equal_nan=True)
    if not (rtol or atol):
        is_close &= np.isnan(new) | (np.signbit(new) == np.signbit(old))
    return np.asarray(is_close)
