"""Writes through a boolean mask that keep every shape static, and masks as coordinates."""

import numpy as np
from tvm import relax, tirx

from regraft.graph.build import build
from regraft.graph.value import Value
from regraft.indexing.integers.algebra import Index, product
from regraft.indexing.integers.proofs import at_most
from regraft.indexing.tensors import describe
from regraft.ops.emit import emit_plain
from regraft.ops.reading import index_tensor
from regraft.ops.shaping import broadcast, cast, reshaped


def set_masked(x: Value, axis: int, mask: Value, values: Value, is_exact: bool = True) -> Value:
    """`x[:, ..., mask] = values`, where the mask begins at `axis`.

    Unless their count `is_exact`, values that are left over are ignored.
    """
    end = axis + len(mask.shape)
    before, after = x.shape[:axis], x.shape[end:]
    rank = len(before) + 1 + len(after)
    shape = (1,) * (rank - len(values.shape)) + values.shape
    if any(size != 1 for size in shape[:-rank]):
        raise ValueError(
            f"values of shape {describe.format_shape(values.shape)} have too many axes"
        )
    shape = shape[-rank:]
    if shape[axis] == 1:
        values = reshaped(values, [*shape[:axis], *(1 for _ in mask.shape), *shape[axis + 1 :]])
    else:
        values = _distribute(reshaped(values, shape), axis, mask, is_exact)
    chosen = build.where(reshaped(mask, [*mask.shape, *(1 for _ in after)]), values, x)
    if chosen.known_shape not in (x.shape, None):
        raise ValueError(f"values do not broadcast to the shape {describe.format_shape(x.shape)}")
    return chosen


def _distribute(values: Value, axis: int, mask: Value, is_exact: bool = False) -> Value:
    """The k-th slice of `values` wherever `mask` is set for the k-th time; anything elsewhere.

    With too few slices an index is out of range. So it is with too many if the count `is_exact`.
    """
    flags, length = cast(reshaped(mask, [product(mask.shape)]), "int64"), values.shape[axis]
    # Counting from one leaves slot zero to the unset positions, even if there are no values.
    slots = build.multiply(_running_count(flags), flags)
    slots = reshaped(_for_exact_count(slots, flags, length) if is_exact else slots, mask.shape)
    spare = build.zeros((*values.shape[:axis], 1, *values.shape[axis + 1 :]), values.dtype)
    if isinstance(length, int) and length != 0:
        slots = build.maximum(build.subtract(slots, 1), 0)
    else:
        values = build.concat([spare, values], axis) if length != 0 else spare
    return emit_plain(describe.take(values, slots, axis).read())


def _for_exact_count(slots: Value, flags: Value, length: Index) -> Value:
    """`slots`, all past the end if a slice would be left over. A single slice is broadcast."""
    count, one = index_tensor(length, []), build.const(1, "int64")
    slots = build.where(build.greater(count, build.sum(flags)), build.add(count, one), slots)
    return slots if isinstance(length, int) else build.where(build.equal(count, one), one, slots)


def _running_count(flags: Value) -> Value:
    """`cumsum(flags)`. Stock TVM writes past an empty result, so it gets a spare element."""
    [length] = flags.shape
    if at_most(1, length):
        return build.cumsum(flags, axis=0)
    counts = build.cumsum(build.concat([flags, build.zeros((1,), flags.dtype)]), axis=0)
    return build.strided_slice(counts, [0], [0], [length], assume_inbound=True)


def fill_in_order(x: Value, mask: Value, source: Value) -> Value:
    """PyTorch's `masked_scatter`: the elements of `source`, in order, where `mask` is set."""
    if 0 in x.shape:
        return x
    values = _distribute(reshaped(source, [product(source.shape)]), 0, broadcast(mask, x.shape))
    return build.where(mask, values, x)


def coordinates(mask: relax.Expr | np.ndarray) -> list[relax.Expr]:
    """`numpy.nonzero(mask)`, where a mask of rank zero counts as one of length one."""
    if isinstance(mask, np.ndarray):
        return [relax.const(axis, "int64") for axis in np.nonzero(np.atleast_1d(mask))]
    builder = relax.BlockBuilder.current()
    if builder is None:
        raise ValueError("a mask gives a shape known only at run time, which needs a BlockBuilder")
    rank = builder.normalize(mask).ty.ndim
    mask, rank = (mask, rank) if rank else (relax.op.reshape(mask, (1,)), 1)
    count = tirx.Var("selected", "int64")
    found = builder.match_cast(relax.op.nonzero(mask), relax.TensorType((rank, count), "int64"))
    return [builder.emit(relax.op.take(found, relax.prim_value(k), 0)) for k in range(rank)]
