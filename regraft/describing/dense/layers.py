"""Activations with parameters, spreads, and the norms over channels."""

import math
from collections.abc import Sequence

from regraft.describing.dense.elements import (
    FLOATS,
    Describer,
    broadcast,
    element,
    expect,
    shape_of,
    widened,
)
from regraft.describing.dense.elementwise import reciprocal, with_number
from regraft.graph.attributes import normalised
from regraft.graph.value import Value
from regraft.indexing.access import broadcast_positions, extents
from regraft.indexing.analysis.composition import broadcasts_to
from regraft.indexing.integers.algebra import Index, Loop, product
from regraft.indexing.integers.nonlinear import divide, exact_quotient
from regraft.indexing.scalars import Scalar, apply, cast, integer, number, reduced

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _own(call: Value, loops: Sequence[Loop], position: int = 0) -> Scalar:
    expect(call.dtype in FLOATS and call.operands[position].dtype == call.dtype)
    return widened(broadcast(call.operands[position], loops))


def _of_channel(weights: Value, channel: Loop) -> Scalar:
    expect(broadcasts_to(shape := shape_of(weights), extents([channel])))
    return widened(element(weights, broadcast_positions([channel], shape)))


def _is_positive(x: Scalar) -> Scalar:
    return apply("less", number(0, x.dtype), x)


def _prelu(call: Value, loops: Sequence[Loop]) -> Scalar:
    x, slope = _own(call, loops), _of_channel(call.operands[1], loops[normalised(call, "axis")])
    scaled = apply("multiply", x, cast(slope, x.dtype))
    return cast(apply("where", _is_positive(x), x, scaled), call.dtype)


def _selu(call: Value, loops: Sequence[Loop]) -> Scalar:
    x = _own(call, loops)
    below = with_number("multiply", apply("expm1", x), _SELU_ALPHA)
    value = with_number("multiply", apply("where", _is_positive(x), x, below), _SELU_SCALE)
    return cast(value, call.dtype)


def _log_add_exp(x: Scalar, y: Scalar) -> Scalar:
    """Equal operands are a case of their own, since they may be infinite."""
    distance = apply("abs", apply("subtract", x, y))
    more = apply("log1p", apply("exp", apply("negative", distance)))
    more = apply("where", apply("equal", x, y), number(math.log(2), x.dtype), more)
    return apply("add", apply("maximum", x, y), more)


def _of_logarithms(call: Value, loops: Sequence[Loop]) -> Scalar:
    return cast(_log_add_exp(_own(call, loops), _own(call, loops, 1)), call.dtype)


def _softplus(call: Value, loops: Sequence[Loop]) -> Scalar:
    x, beta = _own(call, loops), call.attrs["beta"]
    scaled = with_number("multiply", x, beta)
    soft = with_number("divide", _log_add_exp(scaled, number(0, x.dtype)), beta)
    is_linear = apply("less", number(call.attrs["threshold"], x.dtype), scaled)
    return cast(apply("where", is_linear, x, soft), call.dtype)


def _moments(x: Value, starts: Sequence[Index], sizes: dict[int, Index]) -> tuple[Scalar, Scalar]:
    """The mean and the variance of the box at `starts` that has `sizes` along some axes."""
    expect(x.dtype in FLOATS)

    def member(loops: Sequence[Loop]) -> Scalar:
        steps = dict(zip(sizes, loops, strict=True))
        return widened(element(x, [at + steps.get(axis, 0) for axis, at in enumerate(starts)]))

    def average(total: Scalar) -> Scalar:
        return apply("divide", total, cast(integer(product(sizes.values())), total.dtype))

    def squared_deviation(loops: Sequence[Loop]) -> Scalar:
        deviation = apply("subtract", member(loops), mean)
        return apply("multiply", deviation, deviation)

    mean = average(reduced("add", [*sizes.values()], member))
    return mean, average(reduced("add", [*sizes.values()], squared_deviation))


def _spread(call: Value, loops: Sequence[Loop]) -> Scalar:
    x, axes, counters = call.operands[0], normalised(call, "axis"), iter(loops)
    expect(axes is not None)
    is_kept = [call.attrs["keepdims"] or axis not in axes for axis in range(len(shape_of(x)))]
    places = [next(counters) if kept else 0 for kept in is_kept]
    starts = [0 if axis in axes else at for axis, at in enumerate(places)]
    _, variance = _moments(x, starts, {axis: x.shape[axis] for axis in axes})
    return cast(apply("sqrt", variance) if call.op == "std" else variance, call.dtype)


def _channel_norm(call: Value, loops: Sequence[Loop]) -> Scalar:
    """An instance norm is a group norm with one channel in each group."""
    (x, gain, bias), axes = call.operands, normalised(call, "axes")
    axis = normalised(call, "channel_axis")
    channel, shape = loops[axis], shape_of(x)
    members = exact_quotient(channel.extent, call.attrs.get("num_groups", channel.extent))
    expect(members is not None and axis not in axes)
    assert members is not None
    starts: list[Index] = [0 if at in axes else loop for at, loop in enumerate(loops)]
    starts[axis] = divide(channel, members)[0] * members
    sizes = {at: members if at == axis else shape[at] for at in sorted([axis, *axes])}
    mean, variance = _moments(x, starts, sizes)
    scale = reciprocal(apply("sqrt", with_number("add", variance, call.attrs["epsilon"])))
    value = apply("multiply", apply("subtract", _own(call, loops), mean), scale)
    for step, weights, flag in (("multiply", gain, "scale"), ("add", bias, "center")):
        if call.attrs[flag]:
            value = apply(step, value, cast(_of_channel(weights, channel), value.dtype))
    return cast(value, call.dtype)


DESCRIBERS: dict[str, Describer] = {
    "nn.prelu": _prelu,
    "nn.selu": _selu,
    "nn.softplus": _softplus,
    "log_add_exp": _of_logarithms,
    **dict.fromkeys(("variance", "std"), _spread),
    **dict.fromkeys(("nn.group_norm", "nn.instance_norm"), _channel_norm),
}
