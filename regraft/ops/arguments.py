"""Converts the builders' arguments to graph values and keys."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from regraft.graph.build import build, stand_ins
from regraft.graph.value import Value, plain
from regraft.indexing.access import Access
from regraft.indexing.integers.algebra import Index, Loop
from regraft.indexing.integers.nonlinear import maximum, minimum
from regraft.indexing.operations import Gather
from regraft.indexing.tensors.describe import broadcast_position, format_shape
from regraft.ops import masks
from regraft.ops.emit import emit_plain


def tensors(x: relax.Expr, *others: Any) -> list[Any]:
    """`x` and `others` with each Relax tensor as a `Value`, all sharing one scope."""
    items = [x, *others]
    places = [at for at, item in enumerate(items) if is_tensor(item)]
    if 0 not in places:
        raise TypeError(f"expected a Relax tensor, not {type(x).__name__}")
    for at, value in zip(places, stand_ins([items[at] for at in places]), strict=True):
        if value.known_shape is None or not value.dtype:
            raise ValueError(
                f"an operand has the type {value.ty}; give it a shape and dtype with match_cast"
            )
        items[at] = value
    return items


def is_tensor(item: object) -> bool:
    return isinstance(item, relax.Expr) and not tvm.ir.is_prim_expr(item)


def as_values(item: Any, like: Value) -> Value:
    return item if isinstance(item, Value) else build.const(item, like.dtype)


def as_indices(item: Any) -> Value:
    if isinstance(item, Value):
        return item
    array = np.asarray(item)
    if array.size and array.dtype.kind not in "iu":
        raise IndexError(f"indices must be integers, not {array.dtype}")
    return build.const(array, "int64")


def as_key(key: Any) -> list[Any]:
    """A key as a list, with arrays in place of nested lists."""
    items = key if isinstance(key, tuple) else (key,)
    is_array = (list, tuple, range, bool, np.bool_)
    return [np.asarray(item) if isinstance(item, is_array) else item for item in items]


def key_item(item: Any, x: Value) -> Any:
    """One item of a key without masks, in the terms of `indexing.keys`."""
    if isinstance(item, slice):
        return slice(*(plain(part, x.scope) for part in (item.start, item.stop, item.step)))
    if isinstance(item, np.ndarray):
        return as_indices(item)
    if item is None or item is Ellipsis or isinstance(item, Value):
        return item
    if tvm.ir.is_prim_expr(item):
        return x.scope.index(item)
    try:
        return operator.index(item)
    except TypeError:
        raise IndexError(f"{type(item).__name__} is not a valid index") from None


def is_mask(item: Any) -> bool:
    return isinstance(item, Value | np.ndarray) and item.dtype == "bool"


def first_axes(key: Sequence[Any], rank: int) -> list[int]:
    """The axis at which each item of `key` begins."""
    widths = [
        0 if item is None or item is Ellipsis else len(item.shape) if is_mask(item) else 1
        for item in key
    ]
    if sum(widths) > rank:
        raise IndexError(
            f"too many indices: the tensor has {rank} axes, {sum(widths)} were indexed"
        )
    widths = [
        rank - sum(widths) if item is Ellipsis else n for item, n in zip(key, widths, strict=True)
    ]
    return [sum(widths[:at]) for at in range(len(key))]


def check_mask(mask: Value | np.ndarray, x: Value, axis: int) -> None:
    covered = x.shape[axis : axis + len(mask.shape)]
    pairs = zip(mask.shape, covered, strict=True)
    if any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
        raise IndexError(
            f"a mask of shape {format_shape(mask.shape)} does not match "
            f"the axes that it indexes, {format_shape(covered)}"
        )


def without_masks(x: Value, key: Sequence[Any]) -> tuple[Value, list[Any]]:
    """The same selection with each mask replaced by its coordinates, and the tensor to index.

    A mask of rank zero indexes a new axis of length one.
    """
    items: list[Any] = []
    found: list[Value] = []
    added = 0
    for item, axis in zip(key, first_axes(key, len(x.shape)), strict=True):
        if not is_mask(item):
            items.append(key_item(item, x))
            continue
        check_mask(item, x, axis + added)
        if not item.shape:
            x, added = build.expand_dims(x, axis + added), added + 1
        coordinates = stand_ins(masks.coordinates(item.expr if isinstance(item, Value) else item))
        found += coordinates if isinstance(item, Value) else []
        items += coordinates
    length = _common_length([item for item in items if isinstance(item, Value)], found)
    return x, [_stretched(item, length) if item in found else item for item in items]


def _common_length(arrays: Sequence[Value], found: Sequence[Value]) -> Index:
    """The last axis of the broadcast arrays. A mask's count may turn out to be one."""
    stated = [each.shape[-1] for each in arrays if each.shape and each not in found]
    length = next((size for size in stated if size != 1), 1)
    for count in dict.fromkeys(each.shape[0] for each in found if length == 1):
        is_not_one = minimum(maximum(count - 1, 1 - count), 1)
        length = count if length == 1 else length + (count - length) * is_not_one
    return length


def _stretched(coordinates: Value, length: Index) -> Value:
    loop = Loop(0, length)
    position = broadcast_position(loop, coordinates.shape[0])
    return emit_plain(Gather((length,), (loop,), Access.at(coordinates, [position])))
