"""PyTorch's indexed reductions, at the places that a key of index tensors and whole axes names.

Halves are summed in float32 and rounded once. Relax's scatters round after every step, so that a
sum of ones stalls at 256 in bfloat16.
"""

import math
from typing import Any

from tvm import relax

from regraft import ops
from regraft.frontends import arrays, sorting
from regraft.frontends.arithmetic import accumulator
from regraft.frontends.builder import Builder, Expr, Size, constant, dims, dtype_of, is_float
from regraft.indexing.reference import identity

Key = tuple[Any, ...]

REDUCTIONS: dict[str, Any] = {
    **dict.fromkeys(["add", "sum", "mean"], "add"),
    **dict.fromkeys(["multiply", "prod"], "mul"),
    **dict.fromkeys(["amax", "max"], "max"),
    **dict.fromkeys(["amin", "min"], "min"),
}
# Sorting one index costs at least as much as widening this many elements.
_SORTING_COST = 16


def put_at(b: Builder, x: Expr, key: Key, values: Any, reduction: str = "update") -> Expr:
    """`ops.setitem`, with values that broadcast as they do in PyTorch."""
    selected = dims(b.emit(ops.getitem(x, key)))
    return b.emit(ops.setitem(x, key, fitted(b, values, selected, dtype_of(x)), reduction))


def fitted(b: Builder, values: Any, shape: list[Size], dtype: str) -> Expr:
    values = arrays.cast(b, values, dtype)
    values = arrays.squeeze(b, values, range(max(values.ty.ndim - len(shape), 0)))
    return arrays.fit(b, values, shape)


def combine_at(
    b: Builder, x: Expr, key: Key, source: Expr, reduce: str, include_self: bool = True
) -> Expr:
    """`x`, with `source` reduced into `x[key]`."""
    dtype, wide, points = dtype_of(x), accumulator(dtype_of(x)), math.prod(_points(b, key))
    is_one_step = reduce != "mean" and b.proves(points <= 1)
    if wide == dtype or is_one_step or REDUCTIONS[reduce] in ("max", "min"):
        return _combined(b, x, key, source, reduce, include_self)
    is_fill = any(arrays.call_behind(b, x, name) is not None for name in ("zeros", "full"))
    if is_fill or b.proves(math.prod(dims(x)) <= _SORTING_COST * points):
        whole = _combined(b, arrays.cast(b, x, wide), key, source, reduce, include_self)
        if is_fill:  # It has no memory to keep.
            return arrays.cast(b, whole, dtype)
        return put_at(b, x, key, b.emit(ops.getitem(whole, key)))
    return put_at(b, x, key, _combined_apart(b, x, key, source, reduce, include_self))


def _combined_apart(
    b: Builder, x: Expr, key: Key, source: Expr, reduce: str, include_self: bool
) -> Expr:
    """The new `x[key]` in float32, at a cost that does not depend on the size of `x`.

    The points that share a place are reduced into the old value that the first of them read.
    """
    old = arrays.cast(b, b.emit(ops.getitem(x, key)), accumulator(dtype_of(x)))
    shape, points, axis = dims(old), _points(b, key), _axis_of_points(key)
    source = arrays.broadcast_to(b, fitted(b, source, shape, dtype_of(old)), shape)
    listed = [*shape[:axis], math.prod(points), *shape[axis + len(points) :]]
    places = arrays.reshape(b, _places(b, x, key), [listed[axis]])
    firsts = arrays.along(axis, sorting.first_equal(b, places))
    old, source = (arrays.reshape(b, each, listed) for each in (old, source))
    new = _combined(b, old, firsts, source, reduce, include_self)
    return arrays.reshape(b, b.emit(ops.getitem(new, firsts)), shape)


def _indexed_axes(key: Key) -> list[int]:
    return [axis for axis, item in enumerate(key) if not isinstance(item, slice)]


def _points(b: Builder, key: Key) -> list[Size]:
    return arrays.broadcast_shape(b, *(dims(key[axis]) for axis in _indexed_axes(key)))


def _axis_of_points(key: Key) -> int:
    """Where NumPy puts the axes of the index tensors: in their place only if they are adjacent."""
    axes = _indexed_axes(key)
    return axes[0] if axes[-1] - axes[0] < len(axes) else 0


def _places(b: Builder, x: Expr, key: Key) -> Expr:
    """A number for each point, which is the same for those that name the same place."""
    place, zero = constant(0, "int64"), constant(0, "int64")
    for axis in _indexed_axes(key):
        size = arrays.cast(b, dims(x)[axis], "int64")
        index = arrays.wrapped(b, key[axis], size)
        # An index out of range, which a GPU drops, must not be taken for a valid one.
        index = relax.op.where(index < zero, size, relax.op.minimum(index, size))
        place = b.emit(place * arrays.cast(b, dims(x)[axis] + 1, "int64") + index)
    return place


def _combined(b: Builder, x: Expr, key: Key, source: Expr, reduce: str, include_self: bool) -> Expr:
    """Reduces `source` into `x[key]` in the type of `x`, without widening."""
    dtype, reduction = dtype_of(x), REDUCTIONS[reduce]
    if dtype == "bool":
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    neutral = reduction == "min" if dtype == "bool" else identity(reduction, dtype)
    base = x if include_self else put_at(b, x, key, neutral)
    total = put_at(b, base, key, source, reduction)
    if reduce != "mean":
        return total
    one = constant(1, "int64")
    counts = put_at(b, arrays.full(b, dims(x), int(include_self), "int64"), key, one, "add")
    divisor = relax.op.astype(relax.op.maximum(counts, one), dtype)
    return b.emit((relax.op.divide if is_float(dtype) else relax.op.floor_divide)(total, divisor))
