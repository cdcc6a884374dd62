"""Emits a `Gather` or a `Scatter` as plain Relax that stock TVM computes correctly.

Of the indexed operators only `take`, `gather_nd` and `scatter_nd` are used, with int64 indices
that are not negative: the others have faults, as these do outside that range.
"""

from dataclasses import replace

from tvm import tirx

from regraft.graph.build import build
from regraft.graph.sizes import to_expr
from regraft.graph.value import Value
from regraft.indexing.access import Access, Outside, Result, extents, flatten
from regraft.indexing.integers.algebra import Index
from regraft.indexing.nests import canonical, reordered
from regraft.indexing.operations import Gather, Operation, Reduction, Scatter
from regraft.indexing.tensors.axes import along_axes, axes_of
from regraft.indexing.tensors.layouts import Layout, used
from regraft.ops.reading import coordinate_rows, index_vector, read
from regraft.ops.shaping import aligned, broadcast, cast, reshaped


def is_plain(operation: Operation) -> bool:
    """Whether plain Relax can express all that `operation` does, its bounds checks included."""
    if operation.iterations == 0 or not operation.guards:
        return True
    for access in along_axes(operation).accesses:
        axes = axes_of(access)
        for guard in access.guards:
            if guard.outside is not Outside.FAULT or (guard.size, guard) not in axes:
                return False
    return True


def emit_plain(operation: Operation) -> Value:
    if 0 in operation.shape:
        return build.zeros(operation.shape, operation.dtype)
    operation = along_axes(operation)
    if isinstance(operation, Scatter):
        return reshaped(_write(operation), operation.shape)
    values = read(operation.source, operation.loops)
    return reshaped(broadcast(values, extents(operation.loops)), operation.shape)


def emit_take(gather: Gather) -> Value:
    """`gather` as one `take` by a vector of indices, the only read that TVM differentiates."""
    gather = along_axes(gather)
    (source,) = gather.accesses
    assert isinstance(source.tensor, Value)
    layout = Layout.of(source)
    (first, end), flat = layout.span, layout.merged()
    position = flatten(layout.positions[first:end], layout.shape[first:end])
    points = used(gather.loops, position)
    indices = index_vector(position, points)
    picked = build.take(reshaped(source.tensor, flat.shape), indices, first)
    values = aligned(picked, [*layout.loops(0, first), *points, *layout.loops(end)], gather.loops)
    return reshaped(broadcast(values, extents(gather.loops)), gather.shape)


def starting_value(scatter: Scatter) -> Value:
    """What the result of `scatter` holds before anything is written."""
    if scatter.base is None:
        return build.zeros(scatter.shape, scatter.dtype)
    assert isinstance(scatter.base, Value)
    if scatter.copies_base:
        return scatter.base
    return build.broadcast_to(reshaped(scatter.base, ()), scatter.shape)


def _write(scatter: Scatter) -> Value:
    if scatter.iterations == 0:
        return starting_value(scatter)
    axes = Layout.of(scatter.target)
    sizes = axes.shape
    compound = [axis for axis, size in enumerate(sizes) if _is_compound(size)]
    count = max([0, *axes.indexed, *compound]) + 1
    row = axes.loops(count)
    points = [loop for loop in scatter.loops if loop not in row]

    values = read(scatter.source, points + row)
    values = broadcast(values, extents(points + row))
    return _scatter_nd(
        reshaped(starting_value(scatter), sizes),
        coordinate_rows(axes[:count], points),
        reshaped(values, [*(extents(points) or [1]), *sizes[count:]]),
        scatter.reduction,
    )


def _is_compound(size: Index) -> bool:
    """Whether `size` is an expression, such as `n - 1`, which stock `scatter_nd` cannot compare."""
    return not isinstance(to_expr(size), tirx.IntImm | tirx.Var)


def _with_normal_sizes(value: Value) -> Value:
    """`value` with its sizes in normal form: stock `scatter_nd` takes `b * n` not to be `n * b`."""
    if not any(map(_is_compound, value.shape)):
        return value
    is_second_time = value.op == "reshape" and value.inputs[0].known_shape == value.shape
    return build.reshape(value.inputs[0] if is_second_time else value, value.shape)


def _scatter_nd(base: Value, rows: Value, values: Value, reduction: Reduction) -> Value:
    rows, values = _with_normal_sizes(rows), _with_normal_sizes(values)
    result = build.scatter_nd(base, rows, values, reduction)
    if reduction not in ("min", "max") or "float" not in base.dtype:
        return result
    # The stock minimum and maximum lose a NaN, which a sum keeps.
    nans = build.scatter_nd(_only_nans(base), rows, _only_nans(values), "add")
    return build.where(build.isnan(nans), nans, result)


def _only_nans(value: Value) -> Value:
    return build.where(build.isnan(value), value, build.const(0, value.dtype))


def emit_mean(total: Scatter) -> Value:
    """The mean of each base element and what `total` adds to it. Integers round down."""
    if total.iterations == 0 or 0 in total.shape:
        return emit_plain(total)
    axes = axes_of(along_axes(total).target)
    sums = reshaped(emit_plain(total), [size for size, _ in axes])
    counts = emit_plain(_count(along_axes(total)))
    if "float" in total.dtype:
        wide = "float64" if total.dtype == "float64" else "float32"
        means = build.divide(cast(sums, wide), cast(counts, wide))
    else:
        means = build.floor_divide(cast(sums, "int64"), counts)
    return reshaped(cast(means, total.dtype), total.shape)


def _count(scatter: Scatter) -> Scatter:
    """One more than how often each element is written. A whole row is counted only once."""
    layout = Layout(axes_of(scatter.target))
    indexed = layout.indexed
    cut = Layout(each if axis in indexed else (1, 0) for axis, each in enumerate(layout))
    shape = cut.shape
    whole = [at for axis, at in enumerate(layout.positions) if axis not in indexed]
    one = build.const(1, "int64")
    target = Access.at(Result(shape, "int64"), cut.positions)
    count = replace(scatter, shape=shape, body=Access(one, 0), target=target, base=one)
    return canonical(reordered(count, [loop for loop in count.loops if loop not in whole]))
