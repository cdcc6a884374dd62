"""Views: operators that only slice, reorder or repeat. Each is a `Gather` that reads no index."""

from collections.abc import Callable, Iterator, Sequence

from regraft.describing.indexed import GATHER, described, tensor_of
from regraft.graph.attributes import normalised
from regraft.graph.sizes import dimensions
from regraft.graph.value import Value
from regraft.indexing.access import Access, broadcast_positions, flatten, loops_over
from regraft.indexing.analysis.composition import broadcasts_to, is_in_order, through, whole
from regraft.indexing.caching import cached_on_first
from regraft.indexing.integers.algebra import Index, Loop, product, total
from regraft.indexing.integers.nonlinear import divide, if_negative
from regraft.indexing.integers.slices import window
from regraft.indexing.nests import canonical
from regraft.indexing.operations import Gather
from regraft.matcher import is_op, wildcard
from regraft.tvm_helpers.expressions import TUPLE, TUPLE_ITEM

RESHAPES = ("reshape", "flatten", "squeeze", "expand_dims", "astype", "concat", "stack")
"""A cast counts if it keeps the dtype, and a concat or stack if it has one part."""

_LONGEST_CHAIN = 16

Positions = Sequence[Index] | None


def _permuted(view: Value, x: Value, loops: Sequence[Loop]) -> Positions:
    axes = normalised(view, "axes")
    return [loops[axes.index(axis)] for axis in range(len(loops))]


def _broadcast(view: Value, x: Value, loops: Sequence[Loop]) -> Positions:
    return broadcast_positions(loops, x.shape) if broadcasts_to(x.shape, view.shape) else None


def _sliced(view: Value, x: Value, loops: Sequence[Loop]) -> Positions:
    positions: list[Index] = list(loops)
    parts = [normalised(view, name) for name in ("axes", "begin", "end", "strides")]
    for axis, begin, end, step in zip(*parts, strict=True):
        if not isinstance(step, int) or not all(isinstance(at, Index) for at in (begin, end)):
            return None
        size, length = x.shape[axis], view.shape[axis]
        cut = window(slice(begin, end, step), size)
        if isinstance(cut.length, int) and cut.length != length:
            return None
        is_promised = view.attrs["assume_inbound"] and not isinstance(cut.start, int)
        start = if_negative(begin, begin + size, begin) if is_promised else cut.start
        positions[axis] = start + step * loops[axis]
    return positions


def _flipped(view: Value, x: Value, loops: Sequence[Loop]) -> Positions:
    axis = normalised(view, "axis")
    return [loop.extent - 1 - loop if loop.position == axis else loop for loop in loops]


def _tiled(view: Value, x: Value, loops: Sequence[Loop]) -> Positions:
    tiled = zip(loops[len(loops) - len(x.shape) :], x.shape, strict=True)
    return [loop if loop.extent == size else divide(loop, size)[1] for loop, size in tiled]


def _repeated(view: Value, x: Value, loops: Sequence[Loop]) -> Positions:
    axis, count = normalised(view, "axis"), view.attrs["repeats"]
    if axis is None:
        return None
    return [divide(loop, count)[0] if loop.position == axis else loop for loop in loops]


def _split_off(view: Value, x: Value, loops: Sequence[Loop]) -> Positions:
    split = view.operands[0]
    axis = normalised(split, "axis")
    cuts = split.attrs["indices_or_sections"]
    if isinstance(cuts, tuple) and list(cuts) != sorted(map(abs, cuts)):
        return None
    earlier = split.ty.fields[: view.attrs["index"]]
    start = total(split.scope.index(dimensions(ty)[axis]) for ty in earlier)
    return [loop + start if loop.position == axis else loop for loop in loops]


_POSITIONS: dict[str, Callable[[Value, Value, Sequence[Loop]], Positions]] = {
    "permute_dims": _permuted,
    "broadcast_to": _broadcast,
    "strided_slice": _sliced,
    "flip": _flipped,
    "tile": _tiled,
    "repeat": _repeated,
    TUPLE_ITEM: _split_off,
}


def viewed(value: Value) -> Value | None:
    """The tensor that `value` may be a view of. This is the cheap half of `view_of`."""
    if value.op == GATHER and (read := described(value, Gather)):
        return tensor_of(read.source) if read.is_view else None
    if value.op not in _POSITIONS and value.op not in RESHAPES:
        return None
    x = value.operands[0]
    if value.op == TUPLE_ITEM:
        x = x.operands[0] if x.op == "split" else x
    elif x.op == TUPLE and len(x.inputs) == 1:
        x = x.operands[0]
    is_known = x.known_shape is not None and value.known_shape is not None
    return x if is_known and x.dtype == value.dtype else None


def view_of(value: Value) -> Gather | None:
    """`value` as a read of another tensor, if it is a view."""
    if (x := viewed(value)) is None:
        return None
    return described(value, Gather) if value.op == GATHER else _as_read_of(value, x)


@cached_on_first
def _as_read_of(value: Value, x: Value) -> Gather | None:
    if value.op in RESHAPES or 0 in value.shape:
        loops = loops_over([product(value.shape)])
        return Gather(value.shape, loops, Access(x, loops[0]))
    loops = loops_over(value.shape)
    positions = _POSITIONS[value.op](value, x, loops)
    if positions is None:
        return None
    return canonical(Gather(value.shape, loops, Access(x, flatten(positions, x.shape))))


def is_view(value: Value) -> bool:
    return viewed(value) is not None


def is_reshape(value: Value) -> bool:
    """Whether `value` has the elements of its operand, in the same order."""
    view = view_of(value)
    return view is not None and is_in_order(view)


def origin(value: Value) -> Value:
    """The tensor at the bottom of a chain of views."""
    for _ in range(_LONGEST_CHAIN):
        if (x := viewed(value)) is None:
            break
        value = x
    return value


def trace(access: Access, into_gathers: bool = False) -> Iterator[Access]:
    """`access`, and then the same element in each tensor further up a chain of views."""
    for _ in range(_LONGEST_CHAIN):
        yield access
        tensor = tensor_of(access)
        producer = (described(tensor, Gather) if into_gathers else None) or view_of(tensor)
        if producer is None:
            return
        access = through(access, producer)


def traced(access: Access) -> Access:
    """The element of `access` in the tensor at the bottom of a chain of views."""
    *_, last = trace(access)
    return last


def views_behind(value: Value) -> Iterator[Gather]:
    """`value` as a view of each tensor further up a chain of views, the nearest first."""
    composed = whole(value)
    for _ in range(_LONGEST_CHAIN):
        if (view := view_of(tensor_of(composed.source))) is None:
            return
        composed = canonical(Gather(value.shape, composed.loops, through(composed.source, view)))
        yield composed


VIEW = is_op(*RESHAPES, *_POSITIONS, GATHER).ignoring().where(is_view, "being a view")
"""A view as the root of a pattern."""

ANY_VIEW = wildcard().where(is_view, "being a view")
"""A view as an operand. Unlike `VIEW`, it does not count among the matched calls."""
