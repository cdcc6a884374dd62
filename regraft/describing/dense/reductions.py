"""Sums, means and extremes along axes, and the layers that are made of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from regraft.describing.dense.elements import FLOATS, Describer, element, expect, shape_of, widened
from regraft.describing.dense.elementwise import reciprocal, with_number
from regraft.graph.attributes import normalised
from regraft.graph.value import Value
from regraft.indexing.integers.algebra import Index, Loop, product
from regraft.indexing.scalars import Reduction, Scalar, apply, cast, integer, reduced

_REDUCTIONS: dict[str, Reduction] = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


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

    def reduced(self, how: Reduction, term: Callable[[Scalar], Scalar] = lambda x: x) -> Scalar:
        def body(loops: Sequence[Loop]) -> Scalar:
            along = dict(zip(self.axes, loops, strict=True))
            positions = [along.get(axis, at) for axis, at in enumerate(self.positions)]
            return term(widened(element(self.x, positions)))

        return reduced(how, self.sizes, body)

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


def _softmax(call: Value, loops: Sequence[Loop]) -> Scalar:
    expect(call.dtype in FLOATS and loops)
    row = _Slice(call.operands[0], [normalised(call, "axis")], loops)
    highest = row.reduced("max")

    def shifted(x: Scalar) -> Scalar:
        return apply("subtract", x, highest)

    total = row.reduced("add", lambda x: apply("exp", shifted(x)))
    if call.op == "nn.log_softmax":
        return cast(apply("subtract", shifted(row.own), apply("log", total)), call.dtype)
    return cast(apply("multiply", apply("exp", shifted(row.own)), reciprocal(total)), call.dtype)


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
    **dict.fromkeys(("nn.softmax", "nn.log_softmax"), _softmax),
    **dict.fromkeys(("nn.layer_norm", "nn.rms_norm"), _norm),
}
