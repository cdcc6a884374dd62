"""Indexed reads and writes, however they were exported. `Indexing` says what the parts mean."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

from regraft.graph.attributes import Axis, normalised
from regraft.graph.value import INPUT, MATCH_CAST
from regraft.indexing.integers.algebra import Index, Loop, Shape, product
from regraft.matcher import Match, Pattern, Value, build, capture, is_op, require
from regraft.matcher.engine.attributes import Reading
from regraft.ops.reading import index_tensor
from regraft.ops.shaping import reshaped
from regraft.patterns.keys import Indexing, indexing

_CACHE, _POSITIONS, _VALUES, _AXIS = map(capture, ("cache", "positions", "values", "axis"))
_DATA, _KEY, _INDICES = map(capture, ("data", "key", "indices"))


def cache_write(
    cache: Pattern = _CACHE,
    positions: Pattern = _POSITIONS,
    values: Pattern = _VALUES,
    axis: Any = _AXIS,
) -> Pattern:
    """`cache[:, :, positions] = values`: whole rows, assigned along one `axis`.

    Positions on neighbouring axes, such as a page and a slot, become one on the merged axis.
    An append, `concat([past, values], axis)` onto an input of symbolic length, is a write too.
    Its `cache` is `past` with room for the values.
    """

    def parts(match: Match) -> dict[str, Any]:
        write = _assignment(match)
        if not write.indexed_axes:
            return _appended_to_buffer(write)
        axes = write.indexed_axes
        first, end = axes[0], axes[-1] + 1
        require(end - first == len(axes), "has positions on axes that are not neighbours")
        _require_whole_rows(write)
        shape = write.data.shape
        merged = (*shape[:first], product(shape[first:end]), *shape[end:])
        return {
            "cache": reshaped(write.data, merged),
            "positions": _flat_positions(write.key[first:end], shape[first:end]),
            "values": write.values,
            "axis": Reading(first, Axis(len(merged))),
        }

    wanted = {"cache": cache, "positions": positions, "values": values, "axis": axis}
    appends = is_op("concat").ignoring("axis").deriving(_appended, **wanted)
    return is_op("scatter").deriving(parts, **wanted) | appends


def _appended(match: Match) -> dict[str, Any]:
    joined, axis = match.root, normalised(match.root, "axis")
    parts = joined.operands[0].operands
    require(len(parts) == 2 and axis is not None, "does not join two tensors along an axis")
    past, values = parts
    require(values.op != "zeros", "only makes room")
    source = past
    while source.op in (MATCH_CAST, "reshape"):
        source = source.operands[0]
    require(source.op == INPUT, "does not start with an input")
    require(not isinstance(past.shape[axis], int), "starts with an input of a fixed length")
    return {
        "cache": build.concat([past, build.zeros(values.shape, values.dtype)], axis),
        "positions": _counted(past.shape[axis], values.shape[axis]),
        "values": values,
        "axis": Reading(axis, Axis(len(joined.shape))),
    }


def _appended_to_buffer(write: Indexing) -> dict[str, Any]:
    """What an append has become once its input is donated: a slice at a symbolic position."""
    cut = [axis for axis in range(len(write.key)) if not write.is_whole(axis)]
    part = write.key[cut[0]] if len(cut) == 1 else slice(0, 0)
    assert isinstance(part, slice) and write.values is not None
    is_append = not isinstance(part.start, int) and part.step in (1, None)
    require(is_append, "writes a slice, and not at positions")
    return {
        "cache": write.data,
        "positions": _counted(part.start, write.values.shape[cut[0]]),
        "values": write.values,
        "axis": Reading(cut[0], Axis(len(write.key))),
    }


def _counted(first: Index, count: Index) -> Value:
    return index_tensor(first + (loop := Loop(0, count)), [loop])


def _flat_positions(coordinates: Sequence[Any], sizes: Shape) -> Value:
    """Row-major positions, or -1 where a coordinate is outside its axis."""
    flat: Value = coordinates[0]
    if len(coordinates) == 1:
        return flat
    tests = []
    for axis, (position, size) in enumerate(zip(coordinates, sizes, strict=True)):
        tests += [build.greater_equal(position, 0), build.less(position, size)]
        flat = build.add(build.multiply(flat, size), position) if axis else flat
    return build.where(functools.reduce(build.logical_and, tests), flat, -1)


def slice_assignment(data: Pattern = _DATA, key: Any = _KEY, values: Pattern = _VALUES) -> Pattern:
    """`data[key] = values`, where `key` is a slice for each axis."""

    def parts(match: Match) -> dict[str, Any]:
        write = _assignment(match)
        require(not write.indexed_axes, "writes at positions that are not a slice")
        return {"data": write.data, "key": write.key, "values": write.values}

    return is_op("scatter").deriving(parts, data=data, key=key, values=values)


def point_gather(
    data: Pattern = _DATA,
    indices: Pattern = _INDICES,
    layout: Literal["rows", "columns"] = "rows",
) -> Pattern:
    """`data[i, j]`: a coordinate on each leading axis, in whichever layout the model has them.

    `indices` holds them in the `layout` that you ask for, one point in each row or column.
    """
    if layout not in ("rows", "columns"):
        raise ValueError(f"layout must be 'rows' or 'columns', not {layout!r}")

    def parts(match: Match) -> dict[str, Any]:
        read = indexing(match.root)
        count = len(read.indexed_axes)
        is_leading = count > 0 and read.indexed_axes == list(range(count))
        require(is_leading, "has no coordinates on its leading axes")
        _require_whole_rows(read)
        stacked = build.stack(read.key[:count], axis=1 if layout == "rows" else 0)
        return {"data": read.data, "indices": stacked}

    return is_op("gather").deriving(parts, data=data, indices=indices)


def _assignment(match: Match) -> Indexing:
    write = indexing(match.root)
    require(write.reduction == "update", f"reduces by {write.reduction}, and does not assign")
    return write


def _require_whole_rows(move: Indexing) -> None:
    for axis in range(len(move.key)):
        require(axis in move.indexed_axes or move.is_whole(axis), f"takes a part of axis {axis}")
