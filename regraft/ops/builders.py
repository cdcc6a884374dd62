"""The public builders: each describes its operation, then emits it as plain Relax."""

from collections.abc import Callable, Sequence
from typing import Any, cast, get_args

import numpy as np
from tvm import relax

from regraft.graph.build import build, nested_expr
from regraft.graph.value import Value
from regraft.indexing.integers.proofs import at_most
from regraft.indexing.nests import AnyOperation
from regraft.indexing.operations import Reduction, Scatter
from regraft.indexing.reference import OUT_OF_RANGE
from regraft.indexing.tensors import describe, keys
from regraft.indexing.tensors.axes import axis_of
from regraft.indexing.tensors.describe import Layout, normal_axis
from regraft.ops import arguments, masks, shaping
from regraft.ops.arguments import as_indices, as_values, tensors
from regraft.ops.emit import emit_mean, emit_plain


def getitem(x: relax.Expr, key: Any) -> relax.Expr:
    """`x[key]`, by NumPy's rules. A mask that is a Relax tensor needs a current BlockBuilder."""
    data, *items = tensors(x, *arguments.as_key(key))
    return _read(keys.select(*arguments.without_masks(data, items)))


def setitem(
    x: relax.Expr, key: Any, value: Any, reduction: str = "update", *, skip_negative: bool = False
) -> relax.Expr:
    """`x` after `x[key] = value`, by NumPy's rules."""
    data, values, *items = tensors(x, value, *arguments.as_key(key))
    values = as_values(values, data)
    if reduction == "update" and (at := _place_of_lone_mask(items)) is not None:
        axis = arguments.first_axes(items, len(data.shape))[at]
        arguments.check_mask(items[at], data, axis)
        return nested_expr(masks.set_masked(data, axis, items[at], values))
    base, items = arguments.without_masks(data, items)
    starts = arguments.first_axes(items, len(base.shape))
    padded = [axis for item, axis in zip(items, starts, strict=True) if isinstance(item, Value)]
    if skip_negative:
        items = [_past_padding(item) if isinstance(item, Value) else item for item in items]
    written = _write(
        lambda base, reduction: keys.select(base, items).write(values, reduction),
        base,
        reduction,
        padded if skip_negative else [],
    )
    return nested_expr(shaping.reshaped(written, data.shape))


def strided_set(
    x: relax.Expr,
    value: Any,
    begin: Sequence[Any],
    end: Sequence[Any],
    strides: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
) -> relax.Expr:
    """`x` after `x[begin[0]:end[0]:strides[0], ...] = value`, on `axes` or the leading ones."""
    rank = len(tensors(x)[0].shape)
    axes = range(len(begin)) if axes is None else axes
    strides = [1] * len(begin) if strides is None else strides
    if not len(begin) == len(end) == len(strides) == len({normal_axis(a, rank) for a in axes}):
        raise ValueError("begin, end and strides need one entry for each of some distinct axes")
    key = [slice(None)] * rank
    for axis, *bounds in zip(axes, begin, end, strides, strict=True):
        key[axis] = slice(*bounds)
    return setitem(x, tuple(key), value)


def index_put(
    x: relax.Expr,
    indices: Sequence[Any],
    values: Any,
    accumulate: bool = False,
    *,
    skip_negative: bool = False,
) -> relax.Expr:
    """PyTorch's `index_put`. `None` among the indices takes a whole axis."""
    is_one = arguments.is_tensor(indices) and not isinstance(indices, relax.Tuple)
    key = tuple(
        slice(None) if each is None else each for each in ([indices] if is_one else indices)
    )
    return setitem(x, key, values, "add" if accumulate else "update", skip_negative=skip_negative)


def take(x: relax.Expr, indices: Any, axis: int | None = None) -> relax.Expr:
    """`numpy.take`."""
    data, picks = tensors(x, indices)
    return _read(describe.take(data, as_indices(picks), axis))


def gather_elements(x: relax.Expr, indices: Any, axis: int = 0) -> relax.Expr:
    """ONNX's `GatherElements`, which is `torch.gather`."""
    data, picks = tensors(x, indices)
    return _read(describe.elements(data, as_indices(picks), axis))


def scatter_elements(
    x: relax.Expr, indices: Any, updates: Any, axis: int = 0, reduction: str = "update"
) -> relax.Expr:
    """ONNX's `ScatterElements`, which is `torch.scatter`."""
    data, picks, values = tensors(x, indices, updates)
    picks, values = as_indices(picks), as_values(values, data)
    return nested_expr(
        _write(
            lambda base, how: describe.write_elements(base, picks, values, axis, how),
            data,
            reduction,
        )
    )


def gather_nd(
    x: relax.Expr, indices: Any, batch_dims: int = 0, layout: Layout = "rows"
) -> relax.Expr:
    """Read the points in `indices`.

    With the layout "rows", as in ONNX and TensorFlow, `indices[..., k]` is the coordinate on the
    k-th axis after the batch axes. With "columns", as in MXNet, `indices[k, ...]` is.
    """
    data, points = tensors(x, indices)
    return _read(describe.nd(data, as_indices(points), batch_dims, layout))


def scatter_nd(
    x: relax.Expr,
    indices: Any,
    updates: Any,
    reduction: str = "update",
    layout: Layout = "rows",
    *,
    skip_negative: bool = False,
) -> relax.Expr:
    """Write the points in `indices`, which are laid out as for `gather_nd`."""
    data, points, values = tensors(x, indices, updates)
    points, values = as_indices(points), as_values(values, data)
    count = describe.coordinate_count(data, points, 0, layout)
    points = _past_padding(points) if skip_negative else points
    written = _write(
        lambda base, how: describe.nd(base, points, layout=layout).write(values, how),
        data,
        reduction,
        range(count if skip_negative else 0),
    )
    return nested_expr(written)


def masked_scatter(x: relax.Expr, mask: relax.Expr, source: relax.Expr) -> relax.Expr:
    """PyTorch's `masked_scatter`: the elements of `source`, in order, where `mask` is set."""
    data, flags, values = tensors(x, mask, source)
    flags = flags if isinstance(flags, Value) else build.const(flags, str(np.asarray(flags).dtype))
    return nested_expr(masks.fill_in_order(data, flags, as_values(values, data)))


def _read(selection: describe.Selection) -> relax.Expr:
    return nested_expr(emit_plain(_in_range(selection.read())))


def _write(
    scatter_into: Callable[[Value, Reduction], Scatter],
    base: Value,
    reduction: str,
    padded_axes: Sequence[int] = (),
) -> Value:
    """Emits a write. Plain Relax cannot skip one, so padding goes to a slice that is cut off."""
    if reduction not in (*get_args(Reduction), "mean"):
        raise ValueError(
            f"reduction must be one of {(*get_args(Reduction), 'mean')}, not {reduction!r}"
        )
    shape = base.shape
    for axis in padded_axes:
        spare = build.zeros((*base.shape[:axis], 1, *base.shape[axis + 1 :]), base.dtype)
        base = build.concat([spare, base], axis)
    scatter = scatter_into(base, "add" if reduction == "mean" else cast(Reduction, reduction))
    written = (emit_mean if reduction == "mean" else emit_plain)(_in_range(scatter))
    for axis in reversed(padded_axes):
        written = build.strided_slice(written, [axis], [1], [shape[axis] + 1], assume_inbound=True)
    return written


def _past_padding(indices: Value) -> Value:
    """The indices into an axis with a spare slice in front, which all negative ones name."""
    if "int" not in indices.dtype:
        raise ValueError(f"indices must be integers, not {indices.dtype}")
    return build.add(build.maximum(shaping.cast(indices, "int64"), -1), 1)


def _in_range(operation: AnyOperation) -> AnyOperation:
    """Refuse an index that is known to miss its axis."""
    for access in operation.accesses:
        for guard in access.guards:
            is_constant = isinstance(guard.index, int) and isinstance(guard.size, int)
            if at_most(1, operation.iterations) if guard.size == 0 else is_constant:
                index = guard.index if is_constant else "tensor"
                axis = axis_of(guard, access)
                raise IndexError(OUT_OF_RANGE.format(index=index, axis=axis, size=guard.size))
    return operation


def _place_of_lone_mask(key: Sequence[Any]) -> int | None:
    """Where the mask is, if `key` is one run-time mask among whole axes."""
    others = [
        at
        for at, item in enumerate(key)
        if not (item is Ellipsis or (isinstance(item, slice) and _is_whole(item)))
    ]
    is_lone = len(others) == 1 and isinstance(key[others[0]], Value)
    return others[0] if is_lone and arguments.is_mask(key[others[0]]) else None


def _is_whole(part: slice) -> bool:
    return part.start is None and part.stop is None and part.step is None
