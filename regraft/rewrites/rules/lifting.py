"""Relax's eight indexed operators, each as a gather or a scatter."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, get_args

import numpy as np

from regraft.graph.sizes import is_integer
from regraft.graph.value import Value
from regraft.indexing.access import Access, checked, loops_over
from regraft.indexing.integers.algebra import Index, product
from regraft.indexing.integers.proofs import at_most
from regraft.indexing.integers.slices import window
from regraft.indexing.operations import Reduction, Scatter
from regraft.indexing.tensors import describe, keys
from regraft.matcher import Declined, build, capture, one_of, op, require, rule
from regraft.ops.emit import emit_mean
from regraft.ops.reading import index_tensor
from regraft.ops.shaping import cast, reshaped
from regraft.rewrites.rules.common import call
from regraft.tvm_helpers.expressions import TUPLE

data, indices, updates, axis = map(capture, ("data", "indices", "updates", "axis"))
reduction = capture("reduction", one_of(*get_args(Reduction)))


@contextmanager
def _declining() -> Iterator[None]:
    """Declines the rewrite if the operands do not fit each other. TVM will report that."""
    try:
        yield
    except (ValueError, IndexError) as error:
        raise Declined(str(error)) from None


def _lifted(root: Value, describe_it: Callable[[], Any]) -> Value:
    with _declining():
        operation = describe_it()
    if root.known_shape is not None:
        stated = describe.format_shape(root.shape)
        require(root.shape == operation.shape, f"its operands do not give the shape {stated}")
    return call(operation)


def _fields(values: Value) -> list[Value]:
    if values.op == TUPLE:
        return values.operands
    return [build.tuple_item(values, at) for at in range(len(values.ty.fields))]


def _tensor_or_number(indices: Value) -> Value | Index:
    return indices.scope.index(indices.leaf) if is_integer(indices.leaf) else indices


@rule(op.take(data, indices, axis=axis, mode=capture("mode", one_of("fast", "clip", "wrap"))))
def lift_take(root: Value, data: Value, indices: Value, axis: int | None, mode: str) -> Value:
    """take(x, i, axis) -> gather"""
    return _lifted(root, lambda: describe.take(data, _tensor_or_number(indices), axis, mode).read())


@rule(op.gather_nd(data, indices, batch_dims=capture("batch_dims")))
def lift_gather_nd(root: Value, data: Value, indices: Value, batch_dims: int) -> Value:
    """gather_nd(x, rows) -> gather"""
    return _lifted(root, lambda: describe.nd(data, indices, batch_dims).read())


@rule(op.gather_elements(data, indices, axis=axis))
def lift_gather_elements(root: Value, data: Value, indices: Value, axis: int) -> Value:
    """gather_elements(x, i, axis) -> gather"""
    return _lifted(root, lambda: describe.elements(data, indices, axis).read())


@rule(op.index_tensor(data, indices))
def lift_index_tensor(root: Value, data: Value, indices: Value) -> Value:
    """index_tensor(x, (i, j)) -> gather"""
    return _lifted(root, lambda: keys.select(data, _fields(indices)).read())


@rule(op.scatter_nd(data, indices, updates, reduction=reduction))
def lift_scatter_nd(
    root: Value, data: Value, indices: Value, updates: Value, reduction: Reduction
) -> Value:
    """scatter_nd(x, rows, v) -> scatter"""
    return _lifted(root, lambda: describe.nd(data, indices).write(updates, reduction))


@rule(op.scatter_elements(data, indices, updates, axis=axis, reduction=reduction))
def lift_scatter_elements(
    root: Value, data: Value, indices: Value, updates: Value, axis: int, reduction: Reduction
) -> Value:
    """scatter_elements(x, i, v, axis) -> scatter"""
    return _lifted(root, lambda: describe.write_elements(data, indices, updates, axis, reduction))


@rule(op.index_put(data, indices, updates, accumulate=capture("adds")))
def lift_index_put(root: Value, data: Value, indices: Value, updates: Value, adds: bool) -> Value:
    """index_put(x, (i, j), v) -> scatter"""
    how: Reduction = "add" if adds else "update"
    return _lifted(root, lambda: keys.select(data, _fields(indices)).write(updates, how))


@rule(op.slice_scatter(data, updates, axis=axis).ignoring("start", "end", "step"))
def lift_slice_scatter(root: Value, data: Value, updates: Value, axis: int) -> Value:
    """slice_scatter(x, v, start, end, step) -> scatter"""
    bounds = [root.attrs[name] for name in ("start", "end", "step")]
    require(all(isinstance(bound, Index) for bound in bounds), "its bounds are not integers")
    return _lifted(root, lambda: _write_slice(data, updates, axis, slice(*bounds)))


def _write_slice(data: Value, updates: Value, axis: int, part: slice) -> Scatter:
    cut = window(part, data.shape[axis])
    if isinstance(cut.length, int) or len(updates.shape) != len(data.shape):
        return keys.select(data, [*[slice(None)] * axis, cut]).write(updates)
    # The values fill the slice, and say its length more simply than its clamped bounds do.
    loops = loops_over([*data.shape[:axis], updates.shape[axis], *data.shape[axis + 1 :]])
    positions: list[Index] = list(loops)
    positions[axis] = checked(cut.start + cut.step * loops[axis], data.shape[axis])
    return describe.Selection(loops, Access.at(data, positions)).write(updates)


@rule(op.take(data, indices, axis=axis, mode="nan"))
def take_with_nan(root: Value, data: Value, indices: Value, axis: int | None) -> Value:
    """take(x, i, mode="nan") -> where(i in range, take(x, i, mode="clip"), nan)"""
    size = product(data.shape) if axis is None else data.shape[axis]
    require("float" in data.dtype, f"{data.dtype} has no NaN")
    if size == 0:
        return build.broadcast_to(build.const(np.nan, data.dtype), root.shape)
    picks = _tensor_or_number(indices)
    picks = cast(picks, "int64") if isinstance(picks, Value) else index_tensor(picks, [])
    is_inside = build.logical_and(
        build.greater_equal(picks, index_tensor(0, [])), build.less(picks, index_tensor(size, []))
    )
    later_axes = 0 if axis is None else len(data.shape) - axis - 1
    return build.where(
        reshaped(is_inside, [*picks.shape, *[1] * later_axes]),
        build.take(_never_empty(data, axis, size), picks, axis, mode="clip"),
        build.const(np.nan, data.dtype),
    )


def _never_empty(data: Value, axis: int | None, size: Index) -> Value:
    """`data`, with a spare slice if it may have none for a clipped index to read."""
    if at_most(1, size):
        return data
    data, axis = (reshaped(data, [size]), 0) if axis is None else (data, axis)
    spare = build.zeros((*data.shape[:axis], 1, *data.shape[axis + 1 :]), data.dtype)
    return build.concat([data, spare], axis)


@rule(
    op.scatter_elements(data, indices, updates, axis=axis, reduction="mean")
    | op.scatter_nd(data, indices, updates, reduction="mean")
)
def scatter_mean(data: Value, indices: Value, updates: Value, axis: int | None) -> Value:
    """scatter(x, i, v, "mean") -> scatter(x, i, v, "add") / scatter(ones, i, 1, "add")"""
    with _declining():
        if axis is None:
            total = describe.nd(data, indices).write(updates, "add")
        else:
            total = describe.write_elements(data, indices, updates, axis, "add")
        # With no updates the mean is `data` itself, which may not be safe to share.
        return call(total) if total.iterations == 0 else emit_mean(total)


RULES = (
    *(lift_take, lift_gather_nd, lift_gather_elements, lift_index_tensor),
    *(lift_scatter_nd, lift_scatter_elements, lift_index_put, lift_slice_scatter),
)
