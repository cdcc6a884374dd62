"""Converters for indexed reads and writes, all of which go through `regraft.ops`."""

from typing import Any

from tvm import relax

from regraft import ops
from regraft.frontends import arrays, checks
from regraft.frontends.arrays import along, at_least_1d, axis_of
from regraft.frontends.builder import (
    Builder,
    Expr,
    Size,
    dims,
    dtype_of,
    equal,
    same,
)
from regraft.frontends.torch.combining import combine_at, fitted, put_at
from regraft.frontends.torch.registry import Node, converts
from regraft.indexing.integers.slices import Window


def _selecting(b: Builder, x: Expr, dim: int, index: Size) -> tuple[Any, ...]:
    checks.require_position_among_empty(b, x, axis := axis_of(dim, x.ty.ndim), index)
    return along(axis, index if isinstance(index, int) else arrays.cast(b, index, "int64"))


@converts("select")
def select(b: Builder, node: Node, x: Expr, dim: int, index: Size) -> Expr:
    return ops.getitem(x, _selecting(b, x, dim, index))


@converts("select_scatter")
def select_scatter(b: Builder, node: Node, x: Expr, source: Expr, dim: int, index: Size) -> Expr:
    return put_at(b, x, _selecting(b, x, dim, index), source)


@converts("slice.Tensor")
def slice_(b: Builder, node: Node, x: Expr, dim: int, *bounds: Size) -> Expr:
    axis = axis_of(dim, x.ty.ndim)
    return arrays.narrow(b, x, axis, arrays.window(b, dims(x)[axis], *bounds))


@converts("slice_scatter")
def slice_scatter(b: Builder, node: Node, x: Expr, source: Expr, dim: int, *bounds: Size) -> Expr:
    axis = axis_of(dim, x.ty.ndim)
    start, length, step = arrays.window(b, dims(x)[axis], *bounds)
    if arrays.is_one(step) and same(length, dims(x)[axis]):
        return arrays.broadcast_to(b, arrays.cast(b, source, dtype_of(x)), dims(x))
    b.require(equal(length, dims(source)[axis]))
    picked = Window(start, dims(source)[axis], step)
    return put_at(b, x, along(axis, arrays.as_index(b, picked)), source)


def _is_mask(index: Expr | None) -> bool:
    return index is not None and dtype_of(index) in ("bool", "uint8")


def _key(b: Builder, indices: list[Expr | None]) -> tuple[Any, ...]:
    """The NumPy key of a list of indices, with each mask replaced by its coordinates."""
    items: list[Expr | None] = []
    for index in indices:
        items += arrays.nonzero(b, index) if _is_mask(index) else [index]
    tensors = iter(arrays.agree(b, [item for item in items if item is not None]))
    return tuple(slice(None) if item is None else next(tensors) for item in items)


@converts("index.Tensor", "_unsafe_index.Tensor")
def index(b: Builder, node: Node, x: Expr, indices: list[Expr | None]) -> Expr:
    return ops.getitem(x, _key(b, indices))


@converts("index_put", "_unsafe_index_put")
def index_put(
    b: Builder, node: Node, x: Expr, indices: list[Expr | None], values: Expr, accumulate: bool
) -> Expr:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and _is_mask(given[0][1]):
        return _put_under_mask(b, x, *given[0], arrays.cast(b, values, dtype_of(x)), accumulate)
    key = _key(b, indices)
    return combine_at(b, x, key, values, "sum") if accumulate else put_at(b, x, key, values)


@converts("index_fill")
def index_fill(b: Builder, node: Node, x: Expr, dim: int, indices: Expr, value: Any) -> Expr:
    key = along(axis_of(dim, x.ty.ndim), at_least_1d(b, indices))
    return arrays.reshape(b, put_at(b, at_least_1d(b, x), key, value), dims(x))


@converts("put")
def put(b: Builder, node: Node, x: Expr, indices: Expr, values: Expr, accumulate: bool) -> Expr:
    flat, positions, values = (arrays.reshape(b, each, [-1]) for each in (x, indices, values))
    return arrays.reshape(b, index_put(b, node, flat, [positions], values, accumulate), dims(x))


def _put_under_mask(b: Builder, x: Expr, axis: int, mask: Expr, values: Expr, add: bool) -> Expr:
    """Writes under a mask without listing its positions, so that no shape depends on the data."""
    covered = dims(x)[axis : axis + mask.ty.ndim]
    mask = b.conform(arrays.cast(b, mask, "bool"), covered)
    before, after = dims(x)[:axis], dims(x)[axis + mask.ty.ndim :]
    count = dims(values)[-len(after) - 1] if values.ty.ndim > len(after) else 1
    values = fitted(b, values, [*before, count, *after], dtype_of(x))
    if not arrays.is_one(count):
        checks.require_values_for(b, mask, count, may_broadcast=True)
    written = b.emit(ops.setitem(x, along(axis, mask), values))
    if not add:
        return written
    chosen = arrays.unsqueeze(b, mask, range(mask.ty.ndim, x.ty.ndim - axis))
    plus = relax.op.logical_or if dtype_of(x) == "bool" else relax.op.add
    return relax.op.where(chosen, plus(x, written), x)


@converts("embedding")
def embedding(b: Builder, node: Node, table: Expr, indices: Expr, *options: Any) -> Expr:
    return ops.take(table, checks.from_start(b, indices, dims(table)[0]), 0)


@converts("take")
def take(b: Builder, node: Node, x: Expr, indices: Expr) -> Expr:
    return ops.take(arrays.reshape(b, x, [-1]), indices, 0)


@converts("index_select")
def index_select(b: Builder, node: Node, x: Expr, dim: int, indices: Expr) -> Expr:
    axis, rows = axis_of(dim, x.ty.ndim), at_least_1d(b, x)
    indices = checks.from_start(b, at_least_1d(b, indices), dims(rows)[axis])
    picked = b.emit(ops.take(rows, indices, axis))
    return picked if x.ty.ndim else arrays.reshape(b, picked, [])


@converts("gather")
def gather(b: Builder, node: Node, x: Expr, dim: int, indices: Expr, sparse_grad: bool) -> Expr:
    if arrays.is_empty(dims(indices)):
        return arrays.full(b, dims(indices), 0, dtype_of(x))
    x = at_least_1d(b, x)
    picked = ops.gather_elements(
        x, checks.from_start(b, at_least_1d(b, indices), dims(x)[dim]), dim
    )
    return arrays.reshape(b, b.emit(picked), dims(indices))


@converts("masked_scatter")
def masked_scatter(b: Builder, node: Node, x: Expr, mask: Expr, source: Expr) -> Expr:
    shape = arrays.broadcast_shape(b, dims(x), dims(mask))
    x, mask = (arrays.broadcast_to(b, each, shape) for each in (x, mask))
    return ops.masked_scatter(x, mask, source)


@converts("masked_select")
def masked_select(b: Builder, node: Node, x: Expr, mask: Expr) -> Expr:
    shape = arrays.broadcast_shape(b, dims(x), dims(mask), [1])
    x, mask = (arrays.broadcast_to(b, each, shape) for each in (x, mask))
    return ops.getitem(x, tuple(arrays.nonzero(b, mask)))


@converts("nonzero")
def nonzero(b: Builder, node: Node, x: Expr) -> Expr:
    rows = arrays.stack(b, arrays.nonzero(b, x), 1)
    return arrays.narrow(b, rows, 1, Window(0, x.ty.ndim))


@converts("nonzero_static")
def nonzero_static(b: Builder, node: Node, x: Expr, size: Size, fill: int) -> Expr:
    rows = arrays.pad(b, b.emit(nonzero(b, node, x)), 0, 0, size, fill)
    return arrays.narrow(b, rows, 0, Window(0, size))
