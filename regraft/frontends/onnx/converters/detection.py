"""NonMaxSuppression and RoiAlign. How often their loops run depends on the data, so each is TIR."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import s_tir, te, tirx
from tvm.ir import Range

from regraft import ops
from regraft.frontends import arrays, checks
from regraft.frontends.arithmetic import accumulator
from regraft.frontends.builder import Builder, Expr, PrimExpr, Size, constant, dims, prim
from regraft.frontends.onnx.values import Node, converts
from regraft.kernels.code import Buffer, Code

Box = tuple[PrimExpr, ...]

# A class's row of the scratch tensor holds these, and then the boxes that are still candidates.
_COUNT, _BEST, _POOL = range(3)
# A bin that is wider than this, or infinite, counts as empty instead of taking for ever.
_MOST_SAMPLES = 2**24


def _for_each(
    b: Builder,
    name: str,
    rank: int,
    body: Callable[..., None],
    inputs: list[Expr],
    results: list[tuple[list[Size], str]],
) -> Expr:
    """A kernel that runs `body(code, place, *inputs, *results)` for each place, in any order.

    The places span `rank` axes of the first result, which is returned. The others are scratch.
    """

    def statement(reads: list[Buffer], writes: list[Buffer]) -> tirx.Stmt:
        code, place = Code(), [tirx.Var(f"at{axis}", "int64") for axis in range(rank)]
        extents = writes[0].shape[:rank]
        body(code, place, *reads, *writes)
        counters = [tirx.Var(f"i{axis}", "int64") for axis in range(rank)]
        axes = [
            tirx.IterVar(Range(prim(0), n), at, 0) for n, at in zip(extents, place, strict=True)
        ]
        block = s_tir.SBlock(
            axes, list(map(_whole, reads)), list(map(_whole, writes)), name, code.finish()
        )
        nest = s_tir.SBlockRealize(counters, True, block)
        for counter, extent in reversed(list(zip(counters, extents, strict=True))):
            nest = tirx.For(counter, prim(0), extent, tirx.ForKind.SERIAL, nest)
        return s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", nest))

    def kernel(shapes: list[list[PrimExpr]], *tensors: te.Tensor) -> Any:
        return te.extern(shapes, list(tensors), statement, name, [dtype for _, dtype in results])

    shapes = [list(map(prim, shape)) for shape, _ in results]
    made = b.bb.emit_te(kernel, shapes, *inputs, primfunc_name_hint=name)
    return b.emit(made[0]) if results[1:] else made


def _whole(buffer: Buffer) -> Any:
    return tirx.BufferRegion(buffer, [Range(prim(0), size) for size in buffer.shape])


def _store(code: Code, buffer: Buffer, at: list[Any], value: Any) -> None:
    code.add(tirx.BufferStore(buffer, prim(value), list(map(prim, at))))


@converts("NonMaxSuppression")
def suppress(b: Builder, node: Node) -> Expr:
    def option(position: int, dtype: str) -> Expr:
        given = node.tensor(position) if node.has(position) else 0
        return arrays.reshape(b, arrays.cast(b, given, dtype), [1])

    scores = arrays.cast(b, node.tensor(1), "float32")
    batches, classes, count = dims(scores)
    boxes = b.conform(arrays.cast(b, node.tensor(0), "float32"), [batches, count, 4])
    limit = node.value(2).constant if node.has(2) else np.int64(0)
    most = count if limit is None or limit >= 2**48 else b.least(count, max(int(limit.item()), 0))
    if arrays.is_empty([batches, classes, most]):
        return arrays.full(b, [0, 3], 0, "int64")
    if node.has(4):
        is_candidate = b.emit(scores > option(4, "float32"))
    else:
        is_candidate = arrays.full(b, dims(scores), True, "bool")
    kept = _for_each(
        b,
        "non_max_suppression",
        2,
        functools.partial(_keep_boxes, bool(node.attrs.get("center_point_box"))),
        [boxes, scores, is_candidate, option(2, "int64"), option(3, "float32")],
        [
            ([batches, classes, b.named(most)], "int64"),
            ([batches, classes, count + _POOL], "int64"),
        ],
    )
    batch, kind, slot = arrays.nonzero(b, b.emit(kept >= constant(0, "int64")))
    return arrays.stack(b, [batch, kind, b.emit(ops.getitem(kept, (batch, kind, slot)))], 1)


def _keep_boxes(is_centred: bool, code: Code, place: list[PrimExpr], *buffers: Buffer) -> None:
    """Keeps the best box of a class and drops those that overlap it, until none is left.

    The slots of `kept` that are not needed hold -1.
    """
    boxes, scores, is_candidate, limit, threshold, kept, scratch = buffers

    def held(at: Any) -> PrimExpr:
        return scratch[*place, prim(at)]

    def enter(box: PrimExpr) -> None:
        _store(code, scratch, [*place, held(_COUNT) + _POOL], box)
        _store(code, scratch, [*place, _COUNT], held(_COUNT) + 1)

    def corners(box: PrimExpr) -> Box:
        return _corners([boxes[place[0], box, prim(at)] for at in range(4)], is_centred)

    _store(code, scratch, [*place, _COUNT], 0)
    with code.loop("box", scores.shape[2]) as box, code.when(is_candidate[*place, box]):
        enter(box)
    with code.loop("slot", kept.shape[2]) as slot:
        _store(code, kept, [*place, slot], -1)
        with code.when(tirx.all(held(_COUNT) > 0, slot < limit[0])):
            count = code.let("count", held(_COUNT))
            _store(code, scratch, [*place, _BEST], held(_POOL))
            with code.loop("scanned", count) as at:
                box, best = held(at + _POOL), held(_BEST)
                better = tirx.Select(scores[*place, box] > scores[*place, best], box, best)
                _store(code, scratch, [*place, _BEST], better)
            best = code.let("best", held(_BEST))
            _store(code, kept, [*place, slot], best)
            _store(code, scratch, [*place, _COUNT], 0)
            with code.loop("left", count) as at:
                other = code.let("other", held(at + _POOL))
                overlaps = _overlap(code, corners(best), corners(other), threshold[0])
                with code.when(tirx.all(other != best, tirx.Not(overlaps))):
                    enter(other)


def _corners(box: list[PrimExpr], is_centred: bool) -> Box:
    """The least coordinates of a box, then the greatest."""
    pairs = list(zip(box[:2], box[2:], strict=True))
    if is_centred:
        return *(at - size / 2 for at, size in pairs), *(at + size / 2 for at, size in pairs)
    return *(tirx.min(*pair) for pair in pairs), *(tirx.max(*pair) for pair in pairs)


def _overlap(code: Code, one: Box, other: Box, threshold: PrimExpr) -> PrimExpr:
    """Whether the intersection over the union is above the threshold."""
    height, width = (
        code.let("side", tirx.min(one[at + 2], other[at + 2]) - tirx.max(one[at], other[at]))
        for at in range(2)
    )
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (one, other))
    ratio = height * width / (first + second - height * width)
    return tirx.all(height > 0, width > 0, ratio > threshold)


@converts("RoiAlign")
def roi_align(b: Builder, node: Node) -> Expr:
    """Pools each box into a grid of bins.

    TVM's converter shifts a box before it scales it, and writes nothing for an empty box.
    """
    dtype = accumulator(node.value(0).dtype)
    x = arrays.cast(b, node.tensor(0), dtype)
    (images, channels, _, _), (count,) = dims(x), node.value(2).shape
    bins = [node.attrs.get(name, 1) for name in ("output_height", "output_width")]
    shape = [count, channels, *bins]
    if arrays.is_empty(shape + dims(x)):
        return arrays.full(b, shape, 0, node.value(0).dtype)
    boxes = b.conform(arrays.cast(b, node.tensor(1), dtype), [count, 4])
    boxes = b.emit(boxes * constant(node.attrs.get("spatial_scale", 1), dtype))
    default = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    is_shifted = node.attrs.get("coordinate_transformation_mode", default) == "half_pixel"
    boxes = b.emit(boxes - constant(0.5, dtype)) if is_shifted else boxes
    # Through a read, so that an image that does not exist is reported as any bad index is.
    owners = b.emit(
        ops.take(arrays.ramp(b, 0, images), checks.from_start(b, node.tensor(2), images))
    )
    is_mean, ratio = node.attrs.get("mode", "avg") == "avg", node.attrs.get("sampling_ratio", 0)
    body = functools.partial(_pool_bin, is_mean, ratio, is_shifted)
    pooled = _for_each(b, "roi_align", len(shape), body, [x, boxes, owners], [(shape, dtype)])
    return arrays.cast(b, pooled, node.value(0).dtype)


def _pool_bin(
    is_mean: bool,
    ratio: int,
    may_be_empty: bool,
    code: Code,
    place: list[PrimExpr],
    *buffers: Buffer,
) -> None:
    """The mean of a grid of bilinear samples, or the largest of their weighted terms."""
    (x, boxes, owners, out), (box, channel, *bin_) = buffers, place
    dtype = str(out.dtype)
    zero, one, half = (tirx.const(n, dtype) for n in (0, 1, 0.5))
    starts, sizes, counts = [], [], []
    for axis in range(2):  # A box gives x before y.
        start, end = boxes[box, prim(1 - axis)], boxes[box, prim(3 - axis)]
        extent = end - start if may_be_empty else tirx.max(end - start, one)
        size = code.let("size", extent / out.shape[2 + axis].astype(dtype))
        needed = tirx.Select(tirx.all(size > zero, size < _MOST_SAMPLES), tirx.ceil(size), zero)
        starts.append(start + bin_[axis].astype(dtype) * size)
        sizes.append(size)
        counts.append(prim(ratio) if ratio > 0 else code.let("count", needed.astype("int64")))
    image = code.let("image", tirx.max(tirx.min(owners[box], x.shape[0] - 1), 0))
    _store(code, out, place, zero)
    with code.loop("row", counts[0]) as row, code.loop("column", counts[1]) as column:
        rows, columns = (
            _neighbours(
                code, start + (at.astype(dtype) + half) * size / count.astype(dtype), length
            )
            for at, start, size, count, length in zip(
                (row, column), starts, sizes, counts, x.shape[2:], strict=True
            )
        )
        terms = [u * v * x[image, channel, i, j] for i, u in rows for j, v in columns]
        if is_mean:
            _store(code, out, place, out[*place] + functools.reduce(operator.add, terms))
        else:
            largest = code.let("largest", functools.reduce(tirx.max, terms))
            with code.when(tirx.any(row + column < 1, largest > out[*place])):
                _store(code, out, place, largest)
    if is_mean:
        _store(code, out, place, out[*place] / tirx.max(counts[0] * counts[1], 1).astype(dtype))


def _neighbours(code: Code, at: PrimExpr, length: PrimExpr) -> list[tuple[PrimExpr, PrimExpr]]:
    """The two positions around a coordinate, with their weights. Far outside, these are zero."""
    dtype, at = str(at.ty.dtype), code.let("at", at)
    zero, one, end = tirx.const(0, dtype), tirx.const(1, dtype), length.astype(dtype)
    is_near = tirx.all(at >= -one, at <= end)
    at = code.let("inside", tirx.Select(is_near, tirx.min(tirx.max(at, zero), end - one), zero))
    low = code.let("low", at.astype("int64"))
    beyond = at - low.astype(dtype)
    return [
        (low, tirx.Select(is_near, one - beyond, zero)),
        (tirx.min(low + 1, length - 1), beyond),
    ]
