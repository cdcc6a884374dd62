"""Relax's eight indexed operators by their meaning in NumPy.

`check` and `verify` hold rules and kernels against these, so they share no code with either. Each
takes the call's operands, then its attributes by name.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from regraft.testing.reference.table import Array

Key = tuple[Any, ...]

OPERATORS = (
    *("take", "gather_nd", "gather_elements", "index_tensor"),
    *("scatter_nd", "scatter_elements", "index_put", "slice_scatter"),
)

_UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


class NumpyOperators:
    def __init__(self, last_wins: bool = True) -> None:
        self._last_wins = last_wins
        self.has_assigned_twice = False
        """Whether an assignment has named an element twice, which ONNX and PyTorch leave open."""

    def take(self, x: Array, indices: Array | int, axis: int | None, mode: str) -> Array:
        x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
        picks, size = np.asarray(indices).astype(np.int64), x.shape[axis]
        if mode == "clip":
            picks = np.clip(picks, 0, size - 1)
        elif mode == "wrap":
            picks = picks % max(size, 1)
        elif mode == "nan":
            x = np.insert(x, size, np.nan, axis)
            picks = np.where((picks >= 0) & (picks < size), picks, size)
        return np.asarray(np.take(x, picks, axis))

    def gather_nd(self, x: Array, indices: Array, batch_dims: int) -> Array:
        batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
        return np.asarray(x[(*batches, *_columns(indices))])

    def gather_elements(self, x: Array, indices: Array, axis: int) -> Array:
        return np.asarray(x[_along(indices, axis)])

    def index_tensor(self, x: Array, indices: Sequence[Array]) -> Array:
        return np.asarray(x[tuple(indices)])

    def scatter_nd(self, x: Array, indices: Array, updates: Array, reduction: str) -> Array:
        return self._written(x, _columns(indices), updates, reduction)

    def scatter_elements(
        self, x: Array, indices: Array, updates: Array, axis: int, reduction: str
    ) -> Array:
        used = updates[tuple(map(slice, indices.shape))] if updates.ndim == x.ndim else updates
        return self._written(x, _along(indices, axis), used, reduction)

    def index_put(
        self, x: Array, indices: Sequence[Array], values: Array, accumulate: bool
    ) -> Array:
        return self._written(x, tuple(indices), values, "add" if accumulate else "update")

    def slice_scatter(
        self, x: Array, values: Array, start: int, end: int, step: int, axis: int
    ) -> Array:
        key = (*[slice(None)] * (axis % x.ndim), slice(start, end, step))
        if values.ndim == x.ndim and values.shape[axis] != x[key].shape[axis]:
            raise ValueError("the values are not as long as the slice")
        return self._written(x, key, values, "update")

    def _written(self, x: Array, key: Key, values: Array, reduction: str) -> Array:
        result = x.copy()
        if reduction == "update":
            result[key] = values
            is_written = np.zeros(x.shape, bool)
            is_written[key] = True
            self.has_assigned_twice |= bool(is_written.sum() < is_written[key].size)
            if not self._last_wins:
                _let_another_win(result, key, values)
        elif reduction == "mean":
            counts = self._written(np.ones(x.shape, np.int64), key, np.asarray(1), "add")
            sums = self._written(x, key, values, "add")
            result[...] = sums // counts if x.dtype.kind in "iu" else sums / counts
        else:
            with np.errstate(all="ignore"):
                _UFUNCS[reduction].at(result, key, values)
        return result


def _let_another_win(result: Array, key: Key, values: Array) -> None:
    """Where several values were assigned to one element, put one that lost."""
    places = np.asarray(np.arange(result.size).reshape(result.shape)[key])
    assigned = np.empty(places.shape, result.dtype)
    assigned[...] = values
    has_lost = assigned != result.flat[places]
    result.flat[places[has_lost]] = assigned[has_lost]


def _columns(indices: Array) -> Key:
    return tuple(np.moveaxis(indices, -1, 0))


def _along(indices: Array, axis: int) -> Key:
    key: list[Array] = list(np.indices(indices.shape, sparse=True))
    key[axis] = indices
    return tuple(key)
