"""Operators that fill, count, join or pad."""

import itertools
from collections.abc import Callable, Sequence

from regraft.describing.dense.elements import (
    INTEGERS,
    Describer,
    broadcast,
    element,
    expect,
    literal,
    shape_of,
)
from regraft.graph.attributes import normalised
from regraft.graph.sizes import is_integer
from regraft.graph.value import Value
from regraft.indexing.access import Access, Outside, checked, coordinates_among
from regraft.indexing.integers.algebra import Index, Loop
from regraft.indexing.integers.nonlinear import divide, maximum, minimum
from regraft.indexing.integers.proofs import at_most
from regraft.indexing.scalars import Scalar, apply, cast, integer, is_inside, number
from regraft.tvm_helpers.expressions import TUPLE

# Each element of a join asks every part whether it lies there.
MOST_PARTS = 16


def if_inside(x: Value, positions: Sequence[Index], otherwise: Scalar | None = None) -> Scalar:
    """`x[positions]`, or where they lie outside, `otherwise` or zero."""
    pairs = zip(positions, shape_of(x), strict=True)
    at = [checked(position, size, False, Outside.SKIP) for position, size in pairs]
    read, guards = element(x, at), coordinates_among(at)
    return apply("where", is_inside(guards), read, otherwise) if guards and otherwise else read


def _filled(value: int) -> Describer:
    return lambda call, loops: number(value, call.dtype)


def _full(call: Value, loops: Sequence[Loop]) -> Scalar:
    return cast(broadcast(call.operands[1], loops), call.dtype)


def _arange(call: Value, loops: Sequence[Loop]) -> Scalar:
    start, _, step = call.operands
    expect(is_integer(start.leaf) and is_integer(step.leaf) and call.dtype != "bool")
    index = call.scope.index(start.leaf) + call.scope.index(step.leaf) * loops[0]
    return cast(integer(index), call.dtype)


def _joined(call: Value, loops: Sequence[Loop]) -> Scalar:
    axis, parts = normalised(call, "axis"), call.operands[0]
    expect(axis is not None and parts.op == TUPLE and len(parts.inputs) <= MOST_PARTS)
    is_stack, positions = call.op == "stack", list[Index](loops)
    rest = [*call.shape[:axis], *call.shape[axis + 1 :]]
    lengths = [1 if is_stack else shape_of(x)[axis] for x in parts.operands]
    starts = itertools.accumulate(lengths, initial=0)
    value: Scalar | None = None
    for x, length, start in reversed(list(zip(parts.operands, lengths, starts, strict=False))):
        shape = (*rest[:axis], length, *rest[axis:])
        expect(shape_of(x) == (tuple(rest) if is_stack else shape))
        positions[axis] = checked(loops[axis] - start, length, False, Outside.SKIP)
        read = Access.at(x, positions, shape)
        value = apply("where", is_inside(read.guards), read, value) if value else read
    assert value is not None
    return value


def _padded(call: Value, loops: Sequence[Loop]) -> Scalar:
    x, widths, mode = call.operands[0], call.attrs["pad_width"], call.attrs["pad_mode"]
    positions = [loop - before for loop, before in zip(loops, widths[::2], strict=True)]
    if mode == "constant":
        fill = number(call.attrs["pad_value"], call.dtype)
        otherwise = None if fill == number(0, call.dtype) else fill  # Only saves time.
        return if_inside(x, positions, otherwise)
    for axis, size in enumerate(shape_of(x)):
        if sides := [n for n in widths[2 * axis : 2 * axis + 2] if n]:
            expect(mode in _FOLDS and min(sides) > 0 and at_most(max(sides) + 1, size))
            positions[axis] = _FOLDS[mode](positions[axis], size - 1)
    return element(x, positions)


def _reflected(position: Index, last: Index) -> Index:
    distance = maximum(position, -position)
    return minimum(distance, 2 * last - distance)


# Where a position beyond an axis is read, given the axis's last position.
_FOLDS: dict[str, Callable[[Index, Index], Index]] = {
    "replicate": lambda position, last: minimum(maximum(position, 0), last),
    "reflect": _reflected,
    "circular": lambda position, last: divide(position, last + 1)[1],
}


def _one_hot(call: Value, loops: Sequence[Loop]) -> Scalar:
    (indices, on, off), axis = call.operands, call.attrs["axis"] % len(loops)
    expect(indices.dtype in INTEGERS)
    index = cast(element(indices, [*loops[:axis], *loops[axis + 1 :]]), "int64")
    is_hot = apply("equal", index, integer(loops[axis]))
    return apply("where", is_hot, literal(on, call.dtype), literal(off, call.dtype))


def _eye(call: Value, loops: Sequence[Loop]) -> Scalar:
    diagonal = literal(call.operands[-1], "int64")
    return cast(apply("equal", integer(loops[1] - loops[0]), diagonal), call.dtype)


def _triangle(call: Value, loops: Sequence[Loop]) -> Scalar:
    x, diagonal = call.operands
    above, limit = integer(loops[-1] - loops[-2]), literal(diagonal, "int64")
    is_kept = apply("less_equal", *((above, limit) if call.op == "tril" else (limit, above)))
    return apply("where", is_kept, broadcast(x, loops), number(0, call.dtype))


DESCRIBERS: dict[str, Describer] = {
    **dict.fromkeys(("zeros", "zeros_like"), _filled(0)),
    **dict.fromkeys(("ones", "ones_like"), _filled(1)),
    **dict.fromkeys(("full", "full_like"), _full),
    **dict.fromkeys(("concat", "stack"), _joined),
    **dict.fromkeys(("tril", "triu"), _triangle),
    **dict.fromkeys(("eye", "eye_like"), _eye),
    "one_hot": _one_hot,
    "arange": _arange,
    "nn.pad": _padded,
}
