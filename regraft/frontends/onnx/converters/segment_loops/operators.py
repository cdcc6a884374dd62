"""The operators of a loop's body, for all of its iterations together.

One on `Rows` runs on the whole tensor that is sliced. Fusion then moves it into the segment loop.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from tvm import relax

from regraft import ops
from regraft.frontends import arrays
from regraft.frontends.builder import Builder, Expr, Size, constant, dims, dtype_of, equal, is_float
from regraft.frontends.loops import segments
from regraft.frontends.onnx.converters.segment_loops.iterations import (
    Each,
    Growing,
    Item,
    Iterations,
    Rows,
    Span,
    batches,
    expect,
    integers,
    of_kind,
)
from regraft.frontends.onnx.values import Node, Value
from regraft.indexing.scalars import Reduction

REDUCTIONS: dict[str, Reduction] = {
    "ReduceMax": "max",
    "ReduceMean": "add",
    "ReduceMin": "min",
    "ReduceProd": "mul",
    "ReduceSum": "add",
}


def _rank(item: Item) -> int:
    """The rank that one iteration sees."""
    if isinstance(item, Each | Rows):
        return int(item.x.ty.ndim) - isinstance(item, Each)
    return len(of_kind(Value, item).shape)


def _dtype(item: Item) -> str:
    return dtype_of(item.x) if isinstance(item, Each | Rows) else of_kind(Value, item).dtype


@batches("Identity")
def identity(loop: Iterations, node: Node, item: Item) -> Item:
    return item


@batches("Abs", "Add", "And", "Cast", "Div", "Equal", "Exp", "Greater", "GreaterOrEqual", "Less")
@batches("LessOrEqual", "Max", "Min", "Mul", "Neg", "Not", "Or", "Relu", "Sqrt", "Sub", "Where")
def elementwise(loop: Iterations, node: Node, *items: Item) -> Item:
    """None of these may fail, since they also run on elements that the loop does not reach."""
    b, rank = loop.b, max(map(_rank, items))
    expect(node.op != "Div" or is_float(_dtype(items[0])))
    if rows := next((x for x in items if isinstance(x, Rows)), None):
        operands = [_beside_rows(x, rows.span, rank) for x in items]
        return Rows(loop.converted(node, operands)[0].tensor(b), rows.span)
    operands = [_beside_each(b, x, rank) for x in items]
    shift = _shift_of_sum(*items) if node.op == "Add" else None
    return Each(loop.converted(node, operands)[0].tensor(b), shift)


def _beside_rows(item: Item, span: Span, rank: int) -> Value:
    """An operand that has the same rows, or one that is the same for every row."""
    if isinstance(item, Value):
        expect(_rank(item) < rank or arrays.is_one(item.shape[0]))
        return item
    rows = of_kind(Rows, item)
    expect(rows.span is span and _rank(rows) == rank)
    return Value.of(rows.x)


def _beside_each(b: Builder, item: Item, rank: int) -> Value:
    if isinstance(item, Each):
        return Value.of(arrays.unsqueeze(b, item.x, range(1, 1 + rank - _rank(item))))
    return of_kind(Value, item)


def _shift_of_sum(*items: Item) -> int | None:
    match items:
        case (Each(shift=int(shift)), Value(constant=n)) | (
            Value(constant=n),
            Each(shift=int(shift)),
        ):
            return shift + int(n.item()) if n is not None and n.size == 1 else None
    return None


@batches("CastLike")
def cast_like(loop: Iterations, node: Node, item: Item, like: Item) -> Item:
    if _dtype(item) == _dtype(like):
        return item
    example = Value.known(np.zeros(()), _dtype(like))
    if isinstance(item, Each | Rows):
        x = loop.converted(node, [Value.of(item.x), example])[0].tensor(loop.b)
        return Each(x) if isinstance(item, Each) else Rows(x, item.span)
    return loop.converted(node, [item, example])[0]


@batches("Reshape")
def reshape(loop: Iterations, node: Node, item: Item, shape: Item) -> Item:
    each, sizes = of_kind(Each, item), integers(shape)
    expect(0 not in sizes)
    new = np.broadcast_to(0, [of_kind(int, n) for n in dims(each.x)[1:]]).reshape(sizes).shape
    return replace(each, x=arrays.reshape(loop.b, each.x, [loop.count, *new]))


def _axes(node: Node, axes: Item | None) -> list[int]:
    return list(node.attrs.get("axes", [])) if axes is None else integers(axes)


@batches("Unsqueeze")
def unsqueeze(loop: Iterations, node: Node, item: Item, axes: Item | None = None) -> Item:
    given = _axes(node, axes)
    added = [arrays.axis_of(axis, _rank(item) + len(given)) for axis in given]
    if isinstance(item, Each):
        return replace(item, x=arrays.unsqueeze(loop.b, item.x, [axis + 1 for axis in added]))
    rows = of_kind(Rows, item)
    expect(0 not in added)
    return replace(rows, x=arrays.unsqueeze(loop.b, rows.x, added))


@batches("Squeeze")
def squeeze(loop: Iterations, node: Node, item: Item, axes: Item | None = None) -> Item:
    each = of_kind(Each, item)
    ones = [axis for axis, n in enumerate(dims(each.x)[1:]) if of_kind(int, n) == 1]
    removed = [arrays.axis_of(axis, _rank(each)) for axis in _axes(node, axes) or ones]
    return replace(each, x=arrays.squeeze(loop.b, each.x, [axis + 1 for axis in removed]))


@batches("Gather")
def gather(loop: Iterations, node: Node, table: Item, indices: Item) -> Item:
    x = of_kind(Value, table).tensor(loop.b)
    expect(node.axis(0) == 0)
    if isinstance(indices, Rows):
        return replace(indices, x=loop.b.emit(ops.take(x, indices.x, 0)))
    return Each(_taken(loop, x, of_kind(Each, indices).x))


def _taken(loop: Iterations, x: Expr, indices: Expr) -> Expr:
    """An iteration that does not take this arm reads the first row, whatever its index is."""
    if loop.active is not None:
        indices = loop.where(loop.active, indices, constant(0, dtype_of(indices)))
    return loop.b.emit(ops.take(x, indices, 0))


@batches("Slice")
def slice_(loop: Iterations, node: Node, whole: Item, begin: Item, end: Item, *rest: Any) -> Item:
    """`x[i + 1 : i + 2]` has the same length in all iterations. Other slices are `Rows`."""
    axes, steps = (*rest, None, None)[:2]
    expect((axes is None or integers(axes) == [0]) and (steps is None or integers(steps) == [1]))
    b, x = loop.b, of_kind(Value, whole).tensor(loop.b)
    length, *row = dims(x)
    match begin, end:
        case Each(shift=int(first)), Each(shift=int(last)) if 0 <= first < last:
            if b.proves(loop.count - 1 + last <= length):
                starts = arrays.unsqueeze(b, loop.numbers(begin), [1])
                return Each(_taken(loop, x, arrays.ramp(b, starts, last - first)))
    span = b.once((begin, end), partial(_span, loop, begin, end, length))
    expect(not b.refutes(equal(span.length, length)))
    return Rows(b.conform(x, [span.length, *row]), span)


def _span(loop: Iterations, begin: Item, end: Item, length: Size) -> Span:
    """The bounds of a Slice: a negative position counts from the end, and all are clamped."""
    b, zero, size = loop.b, constant(0, "int64"), arrays.cast(loop.b, length, "int64")

    def clamped(item: Item) -> Expr:
        at = arrays.wrapped(b, loop.numbers(item), size)
        return b.emit(relax.op.minimum(relax.op.maximum(at, zero), size))

    begins = clamped(begin)
    return Span(begins, b.emit(relax.op.maximum(begins, clamped(end))), length)


@batches(*REDUCTIONS)
def reduce(loop: Iterations, node: Node, item: Item, axes: Item | None = None) -> Item:
    """As in ONNX Runtime, the mean of no rows is zero."""
    b, rows, dtype = loop.b, of_kind(Rows, item), _dtype(item)
    every = [] if node.attrs.get("noop_with_empty_axes") else range(_rank(rows))
    expect([arrays.axis_of(axis, _rank(rows)) for axis in _axes(node, axes) or every] == [0])
    expect(dtype != "bool" and (is_float(dtype) or node.op != "ReduceMean"))
    total = _combined(b, rows, REDUCTIONS[node.op])
    if node.op == "ReduceMean":
        counts = b.emit(relax.op.maximum(_counts(b, rows.span), constant(1, "int64")))
        counts = arrays.unsqueeze(b, counts, range(1, total.ty.ndim))
        total = b.emit(relax.op.divide(total, arrays.cast(b, counts, dtype_of(total))))
    total = arrays.cast(b, total, dtype)
    return Each(arrays.unsqueeze(b, total, [1]) if node.attrs.get("keepdims", 1) else total)


def _combined(b: Builder, rows: Rows, how: Reduction) -> Expr:
    """Reduces the rows in their accumulator's type. A sum and a mean of them share the result."""
    span, describe = rows.span, partial(segments.reduce_slices, how=how)
    operands = rows.x, span.begins, span.ends, *([] if span.mask is None else [span.mask])
    emit = partial(b.emit_loops, "reduce_slices", describe, *operands)
    return b.once((rows.x, span, how), emit)


def _counts(b: Builder, span: Span) -> Expr:
    if span.mask is None:
        return b.emit(relax.op.subtract(span.ends, span.begins))
    flags = b.once(span, partial(arrays.cast, b, span.mask, "int64"))
    return _combined(b, Rows(flags, replace(span, mask=None)), "add")


@batches("Size")
def size(loop: Iterations, node: Node, item: Item) -> Item:
    expect(_rank(item) == 1)
    return Each(_counts(loop.b, of_kind(Rows, item).span))


@batches("SequenceInsert")
def insert(loop: Iterations, node: Node, sequence: Item, item: Item, at: Any = None) -> Item:
    origin = of_kind(Growing, sequence)
    expect(origin.origin is None and at is None)
    return Growing(origin, loop.each(item))


@batches("Concat")
def concat(loop: Iterations, node: Node, vector: Item, *items: Item) -> Item:
    origin = of_kind(Growing, vector)
    expect(origin.origin is None and len(items) == 1)
    return Growing(origin, loop.numbers(items[0]))
