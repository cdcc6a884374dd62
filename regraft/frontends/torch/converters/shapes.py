"""Converters that make tensors or change their shapes."""

from typing import Any

import numpy as np
import torch
from tvm import relax, tirx

from regraft import ops
from regraft.frontends import arithmetic, arrays, padding
from regraft.frontends.arrays import axis_of
from regraft.frontends.builder import Builder, Expr, Size, dims, dtype_of, is_float8, prim
from regraft.frontends.errors import blaming
from regraft.frontends.torch.registry import Node, converts, result_dtype
from regraft.indexing.integers.slices import Window


@converts("_to_copy", "alias", "clone", "detach", "lift_fresh_copy")
def copy(b: Builder, node: Node, x: Expr, *options: Any) -> Expr:
    """Only casts. A functional graph mutates nothing, so it needs no copies."""
    return _converted(b, node, x)


@converts("copy")
def overwrite(b: Builder, node: Node, x: Expr, source: Any, non_blocking: bool) -> Expr:
    return arrays.broadcast_to(b, _converted(b, node, source), dims(x))


def _converted(b: Builder, node: Node, x: Any) -> Expr:
    dtype = result_dtype(node)
    if is_float8(dtype) and arrays.is_tensor(x) and dtype_of(x) != dtype and _saturates(dtype):
        x = arithmetic.saturated(b, x, dtype)
    return arrays.cast(b, x, dtype)


def _saturates(dtype: str) -> bool:
    """Whether an overflow gives the largest value, which PyTorch's releases differ on."""
    return bool(torch.tensor(torch.inf).to(getattr(torch, dtype)).float().isfinite())


@converts("full")
def full(b: Builder, node: Node, shape: list[Size], value: Any, *options: Any) -> Expr:
    return arrays.full(b, shape, value, result_dtype(node))


@converts("full_like", "fill")
def full_like(b: Builder, node: Node, x: Expr, value: Any, *options: Any) -> Expr:
    return arrays.full(b, dims(x), value, result_dtype(node))


@converts("empty", "empty_permuted", "empty_strided")
def empty(b: Builder, node: Node, shape: list[Size], *options: Any) -> Expr:
    return arrays.full(b, shape, 0, result_dtype(node))


@converts("scalar_tensor")
def scalar(b: Builder, node: Node, value: Any, *options: Any) -> Expr:
    return arrays.cast(b, value, result_dtype(node))


@converts("arange.start_step")
def arange(b: Builder, node: Node, start: Any, stop: Any, step: Any, *options: Any) -> Expr:
    return arrays.arange(b, start, stop, step, result_dtype(node))


@converts("view.default", "_unsafe_view")
def view(b: Builder, node: Node, x: Expr, shape: list[Size]) -> Expr:
    return arrays.reshape(b, x, shape)


@converts("permute")
def permute(b: Builder, node: Node, x: Expr, axes: list[int]) -> Expr:
    return arrays.permute(b, x, axes)


@converts("unsqueeze")
def unsqueeze(b: Builder, node: Node, x: Expr, dim: int) -> Expr:
    return arrays.unsqueeze(b, x, [dim])


@converts("squeeze")
def squeeze(b: Builder, node: Node, x: Expr, dim: int | list[int] | None = None) -> Expr:
    """Removes the axes that were 1 when traced. A 1 in another would give another rank."""
    traced = node.args[0].meta["val"].shape
    axes = range(len(traced)) if dim is None or not traced else np.atleast_1d(dim).tolist()
    removed = [axis for axis in axes if arrays.is_one(traced[axis])]
    for axis in set(axes) - set(removed):
        with blaming(f"axis {axis} was traced with another length than 1"):
            b.require(tirx.NE(prim(dims(x)[axis]), prim(1)))
    return arrays.squeeze(b, x, removed)


@converts("expand")
def expand(b: Builder, node: Node, x: Expr, shape: list[Size], implicit: bool) -> Expr:
    own = [1] * (len(shape) - x.ty.ndim) + dims(x)
    pairs = zip(own, shape, strict=True)
    return arrays.broadcast_to(b, x, [n if isinstance(m, int) and m == -1 else m for n, m in pairs])


@converts("repeat")
def repeat(b: Builder, node: Node, x: Expr, repeats: list[Size]) -> Expr:
    return arrays.tile(b, x, repeats)


@converts("cat")
def cat(b: Builder, node: Node, tensors: list[Expr], dim: int) -> Expr:
    # An empty vector may stand beside tensors of any rank.
    rank = node.meta["val"].ndim
    parts = [arrays.cast(b, x, result_dtype(node)) for x in tensors if x.ty.ndim == rank]
    return arrays.concat(b, parts, dim)


@converts("split_with_sizes")
def split(b: Builder, node: Node, x: Expr, lengths: list[Size], dim: int) -> list[Expr]:
    return arrays.split(b, x, axis_of(dim, x.ty.ndim), lengths)


@converts("flip")
def flip(b: Builder, node: Node, x: Expr, axes: list[int]) -> Expr:
    for axis in axes if x.ty.ndim else []:
        x = b.emit(relax.op.flip(x, axis_of(axis, x.ty.ndim)))
    return x


@converts("roll")
def roll(b: Builder, node: Node, x: Expr, shifts: list[Size], axes: list[int]) -> Expr:
    if not axes:
        return arrays.reshape(b, roll(b, node, arrays.reshape(b, x, [-1]), shifts, [0]), dims(x))
    for shift, dim in zip(shifts, axes, strict=True):
        axis = axis_of(dim, x.ty.ndim)
        shape, size = dims(x), dims(x)[axis]
        tail = b.simplify(shift % b.most(size, 1))
        head = b.simplify(size - tail)
        parts = [arrays.narrow(b, x, axis, part) for part in (Window(head, tail), Window(0, head))]
        x = b.conform(arrays.concat(b, parts, axis), shape)
    return x


@converts("constant_pad_nd")
def pad(b: Builder, node: Node, x: Expr, widths: list[Size], value: Any) -> Expr:
    sides = _by_axis(x, widths)
    for axis, (before, after) in sides.items():
        b.require(dims(x)[axis] + b.least(before, 0) + b.least(after, 0) >= 0)
    return padding.with_value(b, x, sides, value)


@converts(*(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)))
def pad_from_itself(b: Builder, node: Node, x: Expr, widths: list[Size]) -> Expr:
    """Unlike ONNX, PyTorch crops after it has padded."""
    mode = "reflect" if "reflection" in str(node.target) else "replicate"
    added, cropped = (_by_axis(x, [part(n, 0) for n in widths]) for part in (b.most, b.least))
    for axis, sides in added.items():
        b.require(dims(x)[axis] > (b.most(*sides) if mode == "reflect" else 0))
    return padding.with_value(b, padding.from_itself(b, x, added, mode), cropped, 0)


def _by_axis(x: Expr, widths: list[Size]) -> padding.Widths:
    """PyTorch lists the two widths of the last axis first."""
    pairs = zip(widths[::2], widths[1::2], strict=True)
    return {x.ty.ndim - back: pair for back, pair in enumerate(pairs, start=1)}


@converts("unfold")
def unfold(b: Builder, node: Node, x: Expr, dim: int, size: int, step: int) -> Expr:
    if not x.ty.ndim:
        return arrays.broadcast_to(b, x, [size])
    axis = axis_of(dim, x.ty.ndim)
    starts = arrays.ramp(b, 0, b.simplify((dims(x)[axis] - size) // step + 1), step)
    windows = b.emit(ops.take(x, arrays.ramp(b, arrays.unsqueeze(b, starts, [1]), size), axis))
    return arrays.move_axis(b, windows, axis + 1, -1)


def _diagonal_key(
    b: Builder, x: Expr, offset: int, first: int, second: int
) -> tuple[list[int], tuple[Any, ...]]:
    """The order that moves the two axes last, and the key of the diagonal there."""
    pair = [axis_of(first, x.ty.ndim), axis_of(second, x.ty.ndim)]
    starts = max(-offset, 0), max(offset, 0)
    rows, columns = (dims(x)[axis] - start for axis, start in zip(pair, starts, strict=True))
    length = b.most(b.least(rows, columns), 0)
    order = [axis for axis in range(x.ty.ndim) if axis not in pair] + pair
    return order, (..., *(arrays.ramp(b, start, length) for start in starts))


@converts("diagonal")
def diagonal(b: Builder, node: Node, x: Expr, offset: int, first: int, second: int) -> Expr:
    order, key = _diagonal_key(b, x, offset, first, second)
    return ops.getitem(arrays.permute(b, x, order), key)


@converts("diagonal_scatter")
def set_diagonal(b: Builder, node: Node, x: Expr, source: Expr, *where: int) -> Expr:
    order, key = _diagonal_key(b, x, *where)
    source = b.conform(
        arrays.cast(b, source, result_dtype(node)), dims(b.emit(diagonal(b, node, x, *where)))
    )
    written = b.emit(ops.setitem(arrays.permute(b, x, order), key, source))
    return arrays.unpermute(b, written, order)
