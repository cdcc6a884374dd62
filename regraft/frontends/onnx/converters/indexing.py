"""Converters for indexed reads and writes, all of which go through `regraft.ops`."""

import math

import numpy as np
from tvm import relax

from regraft import ops
from regraft.frontends import arrays, checks, sorting
from regraft.frontends.builder import Builder, Expr, Size, constant, dims, equal
from regraft.frontends.errors import ModelError
from regraft.frontends.onnx.converters.masks import masked_write
from regraft.frontends.onnx.converters.shapes import slices
from regraft.frontends.onnx.values import Node, Value, converts


@converts("Gather")
def gather(b: Builder, node: Node) -> Expr:
    if (index := node.value(1).constant) is not None and index.ndim == 0:
        return ops.getitem(node.tensor(0), arrays.along(node.axis(0), index.item()))
    return ops.take(node.tensor(0), node.tensor(1), node.axis(0))


@converts("GatherElements")
def gather_elements(b: Builder, node: Node) -> Expr:
    return ops.gather_elements(node.tensor(0), node.tensor(1), node.axis(0))


@converts("GatherND")
def gather_nd(b: Builder, node: Node) -> Expr:
    x, indices = node.tensors()
    batch = node.attrs.get("batch_dims", 0)
    return ops.gather_nd(x, b.conform(indices, dims(x)[:batch] + dims(indices)[batch:]), batch)


@converts("Scatter", "ScatterElements")
def scatter_elements(b: Builder, node: Node) -> Expr:
    x, indices, updates = node.tensors()
    updates = b.conform(updates, dims(indices))
    return ops.scatter_elements(x, indices, updates, node.axis(0), _reduction(node))


@converts("ScatterND")
def scatter_nd(b: Builder, node: Node) -> Expr:
    if _reduction(node) == "update" and (written := masked_write(b, node)) is not None:
        return written
    x, indices, updates = node.tensors()
    *points, depth = dims(indices)
    points = dims(updates)[: len(points)]
    if (start := _start_of_rows(b, node.value(1), points, dims(x)[0])) is not None:
        indices = arrays.unsqueeze(b, arrays.ramp(b, start, points[0]), [1])
    indices = b.conform(indices, [*points, depth])
    updates = b.conform(updates, points + dims(x)[depth:])
    return ops.scatter_nd(x, indices, updates, _reduction(node))


def _start_of_rows(b: Builder, indices: Value, points: list[Size], size: Size) -> Expr | None:
    """`start`, if the indices are `arange(n)[start : start + length, None]`: a slice assignment.

    The slice has as many positions as there are updates only if nothing is clamped, so they are
    `start + arange(length)` in every run that is valid. A negative `start` counts from `n`, which
    then has to be the `size` of the axis that is written.
    """
    column = indices.source
    if column is None or column.op not in ("Reshape", "Unsqueeze") or len(points) != 1:
        return None
    rows = column.value(0).source
    if rows is None or rows.op != "Slice" or not _counts_from_zero(rows.value(0)):
        return None
    if not rows.has(1) or not arrays.is_one(indices.shape[1]):
        return None
    start, stop, step = slices(rows)[0]
    if not arrays.is_one(step) or not b.proves(equal(stop - start, points[0])):
        return None
    if not b.proves(start >= 0) and not b.proves(equal(rows.value(0).shape[0], size)):
        return None
    return arrays.reshape(b, rows.tensor(1), [])


def _counts_from_zero(value: Value) -> bool:
    if value.constant is not None:
        return np.array_equal(value.constant, np.arange(value.constant.size))
    node = value.source
    if node is None or node.op != "Range":
        return False
    return bool(node.value(0).constant == 0 and node.value(2).constant == 1)


@converts("TensorScatter")
def tensor_scatter(b: Builder, node: Node) -> Expr:
    """`cache[i, ..., start[i] : start[i] + length] = update[i]`, for each sequence `i`."""
    cache, axis = node.tensor(0), node.axis(-2)
    shape, length = dims(cache), node.value(1).shape[axis]
    if axis == 0:
        raise ModelError("the sequence axis cannot be the batch axis")
    update = b.conform(node.tensor(1), arrays.replaced(shape, axis, length))
    if not node.has(2):
        return ops.setitem(cache, arrays.along(axis, arrays.ramp(b, 0, length)), update)
    starts = arrays.unsqueeze(b, b.conform(node.tensor(2), shape[:1]), [1])
    positions = arrays.ramp(b, starts, length)
    if node.attrs.get("mode", "linear") == "circular":
        wrapped = relax.op.floor_mod(positions, arrays.cast(b, shape[axis], "int64"))
        positions = b.emit(relax.op.where(starts < constant(0, "int64"), starts, wrapped))
    positions = checks.from_start(b, positions, shape[axis])
    sequences = arrays.unsqueeze(b, arrays.ramp(b, 0, shape[0]), [1])
    update = arrays.move_axis(b, update, axis, 1)  # NumPy puts the two indexed axes first.
    return ops.setitem(cache, (sequences, *arrays.along(axis - 1, positions)), update)


@converts("ReverseSequence")
def reverse_sequence(b: Builder, node: Node) -> Expr:
    """The first `lengths[i]` steps of each sequence `i` backwards, and the rest as they are."""
    x, batch = node.tensor(0), node.attrs.get("batch_axis", 1)
    time = 1 - batch
    lengths = arrays.unsqueeze(b, b.conform(node.tensor(1), [dims(x)[batch]]), [time])
    checks.require_not_negative(b, lengths, "lengths")
    steps = arrays.unsqueeze(b, arrays.ramp(b, 0, dims(x)[time]), [batch])
    mirrored = lengths - arrays.cast(b, 1, "int64") - steps
    key = {
        time: b.emit(relax.op.where(relax.op.less(steps, lengths), mirrored, steps)),
        batch: arrays.unsqueeze(b, arrays.ramp(b, 0, dims(x)[batch]), [time]),
    }
    return ops.getitem(x, (key[0], key[1]))


@converts("NonZero")
def nonzero(b: Builder, node: Node) -> Expr:
    return arrays.stack(b, arrays.nonzero(b, node.tensor(0)), 0)


@converts("Compress")
def compress(b: Builder, node: Node) -> Expr:
    x = node.tensor(0)
    if "axis" not in node.attrs:
        x = arrays.reshape(b, x, [math.prod(dims(x))])
    (chosen,) = arrays.nonzero(b, node.tensor(1))
    return ops.take(x, chosen, node.axis(0))


@converts("Unique")
def unique(b: Builder, node: Node) -> list[Expr]:
    x = node.tensor(0) if "axis" in node.attrs else arrays.reshape(b, node.tensor(0), [-1])
    groups = sorting.distinct_in(b, sorting.keys_of_slices(b, x, node.axis(0)))
    if not node.attrs.get("sorted", 1):
        groups = sorting.in_order_of_appearance(b, groups)
    return [ops.take(x, groups.firsts, node.axis(0)), *groups]


def _reduction(node: Node) -> str:
    return str(node.attrs.get("reduction", "none")).replace("none", "update")
