"""NonMaxSuppression and RoiAlign."""

import functools

import numpy as np
from tvm import relax

from regraft import ops
from regraft.frontends import arrays, checks, sorting
from regraft.frontends.arithmetic import widened
from regraft.frontends.builder import LONGEST, Builder, Expr, Size, constant, dims, dtype_of, prim
from regraft.frontends.loops.regions import pool_regions
from regraft.frontends.onnx.values import Node, converts
from regraft.indexing.integers.slices import Window
from regraft.kernels.suppression import suppression

# A bin that is wider than this, or infinite, counts as empty instead of taking for ever.
_MOST_SAMPLES = 2**24


@converts("NonMaxSuppression")
def suppress(b: Builder, node: Node) -> Expr:
    def option(position: int, dtype: str) -> Expr:
        given = node.tensor(position) if node.has(position) else 0
        return arrays.reshape(b, arrays.cast(b, given, dtype), [1])

    scores = arrays.cast(b, node.tensor(1), "float32")
    batches, classes, count = dims(scores)
    boxes = b.conform(arrays.cast(b, node.tensor(0), "float32"), [batches, count, 4])
    known = node.value(2).constant if node.has(2) else np.int64(0)
    limit = LONGEST if known is None else min(max(int(known.item()), 0), LONGEST)
    if arrays.is_empty([batches, classes, count, limit]):
        return arrays.full(b, [0, 3], 0, "int64")
    order, counts = _candidates(b, scores, option(4, "float32") if node.has(4) else None)
    most = b.least(dims(order)[2], limit)
    inputs = boxes, order, counts, option(2, "int64"), option(3, "float32")
    kernel = functools.partial(suppression, is_centred=bool(node.attrs.get("center_point_box")))
    both = b.bb.emit_te(
        kernel, prim(b.named(most)), *inputs, primfunc_name_hint="non_max_suppression"
    )
    kept = b.emit(both[0])
    batch, kind, slot = arrays.nonzero(b, b.emit(kept >= constant(0, "int64")))
    return arrays.stack(b, [batch, kind, b.emit(ops.getitem(kept, (batch, kind, slot)))], 1)


def _candidates(b: Builder, scores: Expr, least: Expr | None) -> tuple[Expr, Expr]:
    """The boxes of each class by falling score, and how many of them score above `least`.

    Few boxes of a detector pass, so no more are put in order than the fullest class has.
    """
    *rows, count = dims(scores)
    if least is None:
        return sorting.order_of(b, scores, 2, descending=True), arrays.full(b, rows, count, "int64")
    passes = b.emit(scores > least)
    counts = b.emit(relax.op.sum(arrays.cast(b, passes, "int64"), 2))
    lasts = arrays.reshape(b, b.emit(counts - constant(1, "int64")), [-1])
    most = b.least(arrays.read_bound(b, lasts, "candidates"), count)
    keys = b.emit(relax.op.where(passes, scores, constant(-np.inf, "float32")))  # Drops each NaN.
    order = sorting.order_of(b, keys, 2, descending=True)
    return arrays.narrow(b, order, 2, Window(0, b.named(most))), counts


@converts("RoiAlign")
def roi_align(b: Builder, node: Node) -> Expr:
    """Pools each box into a grid of bins.

    TVM's converter shifts a box before it scales it, and writes nothing for an empty box.
    """
    x = widened(b, node.tensor(0))
    (images, channels, _, _), (count,) = dims(x), node.value(2).shape
    bins = tuple(node.attrs.get(name, 1) for name in ("output_height", "output_width"))
    if arrays.is_empty([count, *bins, *dims(x)]):
        return arrays.full(b, [count, channels, *bins], 0, node.value(0).dtype)
    # Through a read, so that an image that does not exist is reported as any bad index is.
    owners = ops.take(arrays.ramp(b, 0, images), checks.from_start(b, node.tensor(2), images))
    starts, extents = _regions(b, node, count, dtype_of(x))
    sizes = b.emit(extents / constant(bins, dtype_of(x)))
    counts, most = _sample_counts(b, sizes, node.attrs.get("sampling_ratio", 0))
    middles = arrays.cast(b, arrays.ramp(b, 0, most), dtype_of(x)) + constant(0.5, dtype_of(x))
    describe = functools.partial(
        pool_regions, bins=bins, is_mean=node.attrs.get("mode", "avg") == "avg"
    )
    tensors = arrays.permute(b, x, [0, 2, 3, 1]), owners, starts, sizes, counts, middles
    pooled = b.emit_loops("roi_align", describe, *map(b.emit, tensors))
    return arrays.cast(b, arrays.permute(b, pooled, [0, 3, 1, 2]), node.value(0).dtype)


def _regions(b: Builder, node: Node, count: Size, dtype: str) -> tuple[Expr, Expr]:
    """The top left corner of each box in pixels, and its height and width."""
    boxes = b.conform(arrays.cast(b, node.tensor(1), dtype), [count, 4])
    boxes = b.emit(boxes * constant(node.attrs.get("spatial_scale", 1), dtype))
    default = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    is_shifted = node.attrs.get("coordinate_transformation_mode", default) == "half_pixel"
    boxes = b.emit(boxes - constant(0.5, dtype)) if is_shifted else boxes
    # A box gives x before y.
    starts, ends = (b.emit(ops.take(boxes, constant(at, "int64"), 1)) for at in ([1, 0], [3, 2]))
    extents = b.emit(ends - starts)
    return starts, extents if is_shifted else b.emit(relax.op.maximum(extents, constant(1, dtype)))


def _sample_counts(b: Builder, sizes: Expr, ratio: int) -> tuple[Expr, Size]:
    """How many samples a bin takes along each axis, and a number that no count exceeds."""
    if ratio > 0:
        return arrays.full(b, dims(sizes), ratio, "int64"), ratio
    zero, limit = (constant(n, dtype_of(sizes)) for n in (0, _MOST_SAMPLES))
    is_usual = relax.op.logical_and(sizes > zero, sizes < limit)
    counts = arrays.cast(b, b.emit(relax.op.where(is_usual, relax.op.ceil(sizes), zero)), "int64")
    return counts, arrays.read_bound(b, arrays.reshape(b, counts, [-1]), "samples")
