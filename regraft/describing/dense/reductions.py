"""Sums, means, extremes and scans along axes, and the layers that are made of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from regraft.describing.dense.elements import FLOATS, Describer, element, expect, shape_of, widened
from regraft.describing.dense.elementwise import reciprocal, with_number
from regraft.graph.attributes import normalised
from regraft.graph.value import Value
from regraft.indexing.access import Access, Outside, checked, unflatten
from regraft.indexing.combiners import (
    exponential_sum,
    extreme_with_position,
    no_exponentials,
    reducing,
)
from regraft.indexing.integers.algebra import Index, Loop, product
from regraft.indexing.integers.proofs import at_most
from regraft.indexing.reference import identity
from regraft.indexing.scalars import (
    Reduction,
    Scalar,
    apply,
    cast,
    folded,
    integer,
    is_inside,
    number,
    reduced,
)

_REDUCTIONS: dict[str, Reduction] = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
# A row this long has left the cache by the time that a second pass comes for it.
_LONG_ROW = 2**20


@dataclass(frozen=True)
class _Slice:
    """The elements of `x` along `axes`, at `positions` on its other axes."""

    x: Value
    axes: Sequence[int]
    positions: Sequence[Index]

    @property
    def sizes(self) -> list[Index]:
        return [shape_of(self.x)[axis] for axis in self.axes]

    @property
    def own(self) -> Scalar:
        """The element at `positions` on every axis."""
        return widened(element(self.x, self.positions))

    def at(self, places: Sequence[Index]) -> Scalar:
        """The element at `places` along the slice's own axes."""
        along = dict(zip(self.axes, places, strict=True))
        positions = [along.get(axis, at) for axis, at in enumerate(self.positions)]
        return widened(element(self.x, positions))

    def reduced(self, how: Reduction, term: Callable[[Scalar], Scalar] = lambda x: x) -> Scalar:
        return reduced(how, self.sizes, lambda loops: term(self.at(loops)))

    def mean(self, term: Callable[[Scalar], Scalar] = lambda x: x) -> Scalar:
        expect(self.x.dtype in FLOATS)
        total = self.reduced("add", term)
        return apply("divide", total, cast(integer(product(self.sizes)), total.dtype))

    def parameter(self, x: Value) -> Scalar:
        """The element of a tensor that has one for each place in the slice."""
        expect(list(shape_of(x)) == self.sizes)
        return cast(element(x, [self.positions[axis] for axis in self.axes]), self.own.dtype)


def _along(call: Value, loops: Sequence[Loop]) -> Scalar:
    x, axes, counters = call.operands[0], normalised(call, "axis"), iter(loops)
    expect(axes is not None and x.dtype != "bool")
    is_kept = [call.attrs["keepdims"] or axis not in axes for axis in range(len(shape_of(x)))]
    part = _Slice(x, axes, [next(counters) if kept else 0 for kept in is_kept])
    value = part.mean() if call.op == "mean" else part.reduced(_REDUCTIONS[call.op])
    return cast(value, call.dtype)


def _position(call: Value, loops: Sequence[Loop]) -> Scalar:
    """Where the first extreme is, or the first NaN. With no axis, it is a flat position."""
    x, axis, counters = call.operands[0], normalised(call, "axis"), iter(loops)
    shape, how = shape_of(x), _REDUCTIONS[call.op.removeprefix("arg")]
    axes = range(len(shape)) if axis is None else [axis]
    expect(x.dtype != "bool")
    is_kept = [call.attrs["keepdims"] or at not in axes for at in range(len(shape))]
    part = _Slice(x, axes, [next(counters) if kept else 0 for kept in is_kept])
    count, dtype = product(part.sizes), part.own.dtype
    narrow = "int32" if at_most(count, 2**31 - 1) else "int64"
    nothing = number(identity(how, dtype), dtype), number(identity("min", narrow), narrow)

    def items(loop: Loop) -> list[Scalar]:
        return [part.at(unflatten(loop, tuple(part.sizes))), cast(integer(loop), narrow)]

    _, position = folded(extreme_with_position(how, dtype, narrow), nothing, count, items)
    return cast(position, call.dtype)


def _running(call: Value, loops: Sequence[Loop]) -> Scalar:
    """A cumulative sum or product: a fold that ends at the element's own position."""
    x, axis = call.operands[0], normalised(call, "axis")
    how: Reduction = "add" if call.op == "cumsum" else "mul"
    expect(call.dtype != "bool" and shape_of(x))
    axis, dtype = axis or 0, widened(number(0, call.dtype)).dtype
    # Of the two zeros, -0.0 is the one that changes no sum.
    nothing = number(1 if how == "mul" else 0 if call.attrs["exclusive"] else -0.0, dtype)

    def items(loop: Loop) -> list[Scalar]:
        place = checked(loop - call.attrs["exclusive"], loop.extent, False, Outside.SKIP)
        item = Access.at(x, [*loops[:axis], place, *loops[axis + 1 :]], call.shape)
        value = widened(cast(item, call.dtype))
        return [apply("where", is_inside(item.guards), value, nothing) if item.guards else value]

    end = loops[axis] + 1
    [total] = folded(reducing(how, dtype, True), [nothing], loops[axis].extent, items, [0, end])
    return cast(total, call.dtype)


def _softmax(call: Value, loops: Sequence[Loop]) -> Scalar:
    expect(call.dtype in FLOATS and loops)
    row = _Slice(call.operands[0], [normalised(call, "axis")], loops)
    highest, total = (_in_one_pass if at_most(_LONG_ROW, *row.sizes) else _in_two_passes)(row)
    shifted = apply("subtract", row.own, highest)
    if call.op == "nn.log_softmax":
        return cast(apply("subtract", shifted, apply("log", total)), call.dtype)
    return cast(apply("multiply", apply("exp", shifted), reciprocal(total)), call.dtype)


def _in_two_passes(row: _Slice) -> Sequence[Scalar]:
    """The greatest element, and the sum of the exponentials once that is subtracted."""
    highest = row.reduced("max")
    return highest, row.reduced("add", lambda x: apply("exp", apply("subtract", x, highest)))


def _in_one_pass(row: _Slice) -> Sequence[Scalar]:
    """The same, with more steps and half the reads. An infinity makes the sum NaN, as above."""
    dtype = row.own.dtype

    def items(loop: Loop) -> list[Scalar]:
        is_infinite = with_number("equal", x := row.at([loop]), math.inf)
        return [x, apply("where", is_infinite, number(math.nan, dtype), number(1, dtype))]

    return folded(exponential_sum(dtype), no_exponentials(dtype), row.sizes[0], items)


def _norm(call: Value, loops: Sequence[Loop]) -> Scalar:
    x, gain, *bias = call.operands
    row = _Slice(x, normalised(call, "axes"), loops)
    expect([axis % len(loops) for axis in call.attrs["axes"]] == list(row.axes))
    expect(call.attrs.get("center", True) and call.attrs.get("scale", True))
    mean = row.mean() if call.op == "nn.layer_norm" else None

    def centred(x: Scalar) -> Scalar:
        return x if mean is None else apply("subtract", x, mean)

    variance = row.mean(lambda x: apply("multiply", centred(x), centred(x)))
    scale = reciprocal(apply("sqrt", with_number("add", variance, call.attrs["epsilon"])))
    value = apply("multiply", apply("multiply", centred(row.own), scale), row.parameter(gain))
    return cast(apply("add", value, row.parameter(*bias)) if bias else value, call.dtype)


DESCRIBERS: dict[str, Describer] = {
    **dict.fromkeys((*_REDUCTIONS, "mean"), _along),
    **dict.fromkeys(("argmax", "argmin"), _position),
    **dict.fromkeys(("cumsum", "cumprod"), _running),
    **dict.fromkeys(("nn.softmax", "nn.log_softmax"), _softmax),
    **dict.fromkeys(("nn.layer_norm", "nn.rms_norm"), _norm),
}
