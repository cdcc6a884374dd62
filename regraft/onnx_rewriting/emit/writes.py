"""Writes a scatter as ONNX: as one of its three scatters, or as copies of the parts."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from regraft.describing.indexed import as_value
from regraft.describing.writes import writes_behind
from regraft.graph.value import INPUT
from regraft.indexing.access import Coordinate, extents, loops_over
from regraft.indexing.analysis.dependence import colliding_loops
from regraft.indexing.integers.algebra import Index, Loop, loops_in, stride_of, substitute
from regraft.indexing.nests import estimate
from regraft.indexing.operations import Scatter
from regraft.indexing.tensors.layouts import Layout, as_run, used
from regraft.onnx_rewriting.emit import reads, splices, terms
from regraft.onnx_rewriting.emit.context import Context, Way
from regraft.onnx_rewriting.emit.splices import Write
from regraft.onnx_rewriting.emit.terms import Term, Unwritable, reshape, term

_TENSOR_SCATTER_SINCE = 24
# Slice and Concat need no indices, every runtime has them, and those of successive writes merge.
# So along one axis, a scatter has to be clearly cheaper.
_SLICES_FACTOR, _SLICES_SLACK = 1.75, 3000


def write_scatter(c: Context, scatter: Scatter) -> Term:
    if len(scatter.accesses) > 2:
        raise Unwritable("it computes as well as moves")
    base = _starting_value(c, scatter)
    if scatter.iterations == 0:
        return base

    def values(loops: Sequence[Loop]) -> Term:
        return terms.expand(reads.read(c, scatter.source, loops), extents(loops))

    def finished(way: Way) -> Term | None:
        written = way()
        return written and reshape(written, scatter.shape)

    is_distinct, loops = not colliding_loops(scatter), _in_source_order(scatter)
    writes = [
        Write(reshape(base, layout.shape), layout, loops, values, scatter.reduction, is_distinct)
        for layout in reads.layouts_of(scatter.target)
    ]
    if c.opset >= _TENSOR_SCATTER_SINCE and _writes_a_cache(c, scatter):
        for write in writes:
            if write.layout.shape == scatter.shape and (written := _tensor_scatter(c, write)):
                return written
    best = c.cheapest(partial(finished, way) for write in writes for way in _ways(c, write))
    with contextlib.suppress(Unwritable):
        copies = c.cheapest(partial(finished, partial(splices.as_slices, x)) for x in writes)
        factor = _SLICES_FACTOR if len(writes[0].layout.indexed) == 1 else 1
        if c.cost(copies) <= factor * c.cost(best) + _SLICES_SLACK:
            return copies
    return best


def _starting_value(c: Context, scatter: Scatter) -> Term:
    if scatter.base is None:
        return terms.expand(terms.constant(0, scatter.dtype), scatter.shape)
    base = c.operand(as_value(scatter.base))
    return base if scatter.copies_base else terms.expand(reshape(base, ()), scatter.shape)


def _in_source_order(scatter: Scatter) -> list[Loop]:
    """The loops as the values lie in memory, unless that would change which write comes last."""
    offset, colliding = scatter.source.offset, colliding_loops(scatter)
    loops = sorted(scatter.loops, key=lambda loop: -abs(estimate(stride_of(offset, loop))))
    keeps_order = tuple(loop for loop in loops if loop in colliding) == colliding
    return loops if keeps_order else list(scatter.loops)


def _writes_a_cache(c: Context, scatter: Scatter) -> bool:
    """Whether it assigns at a place that moves between calls, or to rows of an input."""
    if scatter.reduction != "update" or not scatter.copies_base:
        return False
    if scatter.index_tensors:
        return True
    chain = [scatter, *(write for _, write in writes_behind(as_value(scatter.base)))]
    first = as_value(chain[-1].base)
    if first is None or first.op != INPUT or not c.operand(first)["value"].is_graph_input():
        return False
    layout = reads.layouts_of(scatter.target)[0]
    return layout.span[1] < len(layout)


def _ways(c: Context, write: Write, may_split: bool = True) -> Iterator[Way]:
    if write.covers_base:
        yield partial(splices.overwritten, write)
        return
    if may_split:
        yield partial(_part_by_part, c, write)
    yield from (partial(way, c, write) for way in (_scatter_nd, _scatter_elements))
    yield partial(splices.as_selection, c, write)


def _reduction(write: Write) -> dict[str, str]:
    """The `reduction` attribute, if one is needed. TensorRT refuses even the default."""
    return {} if write.reduction == "update" else {"reduction": write.reduction}


def _scatter_nd(c: Context, write: Write) -> Term:
    c.require("ScatterND")
    if not write.is_distinct and (write.reduction != "update" or not c.permissions.may_race):
        raise Unwritable("ONNX Runtime's ScatterND races on indices that may repeat")
    if write.reduction != "update" and not c.permissions.may_reduce:
        raise Unwritable("TensorRT has no ScatterND with a reduction")
    layout, (_, count) = write.layout, write.layout.span
    row = layout.loops(count)
    points = [loop for loop in write.loops if loop not in row]
    shape = extents(points) or (1,)
    rows = reshape(reads.coordinates(c, layout[:count], points), [*shape, count])
    values = reshape(write.values(points + row), [*shape, *layout.shape[count:]])
    inputs = [write.base, rows, values]
    return term("ScatterND", inputs, layout.shape, values.dtype, **_reduction(write))


def _scatter_elements(c: Context, write: Write) -> Term | None:
    layout = write.layout
    if (axis := layout.element_axis if layout.indexed else 0) is None:
        return None
    indices, held = reads.element_indices(c, layout, axis, write.loops)
    inputs = [write.base, indices, reshape(write.values(held), indices.shape)]
    dtype = write.base.dtype
    return term("ScatterElements", inputs, layout.shape, dtype, axis=axis, **_reduction(write))


def _tensor_scatter(c: Context, write: Write) -> Term | None:
    """A TensorScatter, if each sequence of the batch writes consecutive positions on one axis."""
    layout = write.layout
    if not (axis := layout.element_axis):
        return None
    position, batch = layout[axis][1], layout.loops(0, 1)
    window, held, shape = reads.along_axis(layout, axis, write.loops)
    index = position.index if isinstance(position, Coordinate) else position
    start = index - sum(window)
    if len(window) > 1 or not loops_in(start) <= set(batch):
        return None
    wraps = isinstance(position, Coordinate) and position.wraps
    # A window that starts below zero may run on into the start of the axis.
    is_circular = wraps and shape[axis] != 1
    if is_circular:
        start_of = splices.first_positions(c, position, batch, window)
    else:
        start_of = reads.index_tensor(c, position if wraps else start, batch)
    starts = reshape(terms.expand(start_of, extents(batch)), layout.shape[:1])
    values = reshape(write.values(held), shape)
    mode = {"mode": "circular"} if is_circular else {}
    inputs = [write.base, values, starts]
    return term("TensorScatter", inputs, layout.shape, values.dtype, axis=axis, **mode)


def _part_by_part(c: Context, write: Write) -> Term | None:
    """Cuts out the part along one axis, writes into that, and puts it back."""
    layout = write.layout
    separate = [axis for axis in layout.indexed if layout.is_separate(axis)]
    if not separate:
        return None
    axis = next((axis for axis in separate if as_run(layout[axis][1])), separate[0])
    position = layout[axis][1]
    points, run = used(write.loops, position), as_run(position)
    if len(points) > 1 or not (run or write.is_distinct or write.reduction == "update"):
        return None
    inner = write.into(reads.part_along(c, write.base, axis, layout[axis], points), axis, *points)
    new = c.cheapest(_ways(c, inner))
    ways: list[Way] = [partial(splices.spliced, write.base, new, axis, run)] if run else []
    if inner.layout.indexed:
        ways += _ways(c, _putting_back(write, new, axis, points), may_split=False)
    return c.cheapest(ways) if ways else None


def _putting_back(write: Write, part: Term, axis: int, points: Sequence[Loop]) -> Write:
    """The assignment of `part` to its positions on `axis`."""
    counters = loops_over(part.shape)
    loops = [loop for loop in counters if loop.extent != 1]
    positions: list[Index] = [loop if loop in loops else 0 for loop in counters]
    moved: Callable[..., Index | None] = dict.fromkeys(points, positions[axis]).get
    positions[axis] = substitute(write.layout[axis][1], moved)
    layout = Layout(zip(write.layout.shape, positions, strict=True))
    values = partial(terms.aligned, part, loops)
    is_distinct = write.is_distinct or as_run(positions[axis]) is not None
    return Write(write.base, layout, loops, values, "update", is_distinct)
