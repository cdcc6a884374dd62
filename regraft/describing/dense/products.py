"""Matrix products, and the operators that slide a window: convolutions and pooling."""

from collections.abc import Sequence

from regraft.describing.dense.elements import FLOATS, Describer, element, expect, shape_of, widened
from regraft.describing.dense.layout import if_inside
from regraft.graph.attributes import normalised
from regraft.graph.value import Value
from regraft.indexing.access import broadcast_positions, extents
from regraft.indexing.analysis.composition import broadcasts_to
from regraft.indexing.integers.algebra import Index, Loop, product
from regraft.indexing.integers.nonlinear import divide, exact_quotient, maximum, minimum
from regraft.indexing.integers.proofs import at_most
from regraft.indexing.reference import identity
from regraft.indexing.scalars import Scalar, apply, cast, integer, number, reduced

_RANKS = (1, 2, 3)
CONVOLUTIONS = tuple(f"nn.conv{rank}d" for rank in _RANKS)
PRODUCTS = ("matmul", *CONVOLUTIONS)


def _term(call: Value, left: Scalar, right: Scalar) -> Scalar:
    """The product of two elements, in the type in which `call` sums them."""
    expect(call.dtype != "bool" and (call.dtype in FLOATS) == (left.dtype in FLOATS))
    dtype = widened(number(0, call.dtype)).dtype
    return apply("multiply", cast(left, dtype), cast(right, dtype))


def _matmul(call: Value, loops: Sequence[Loop]) -> Scalar:
    x, y = call.operands
    left, right = shape_of(x), shape_of(y)
    column = loops[len(loops) - (len(right) > 1) :]
    outer = loops[: len(loops) - len(column)]
    batch, row = (outer[:-1], outer[-1:]) if len(left) > 1 else (outer, ())
    expect(left[-1] == right[-1 - len(column)])
    expect(all(broadcasts_to(shape[:-2], extents(batch)) for shape in (left, right)))

    def term(k: Sequence[Loop]) -> Scalar:
        a = element(x, [*broadcast_positions(batch, left[:-2]), *row, *k])
        return _term(call, a, element(y, [*broadcast_positions(batch, right[:-2]), *k, *column]))

    return cast(reduced("add", left[-1:], term), call.dtype)


def is_channels_first(call: Value) -> bool:
    layout = call.attrs.get("data_layout") or call.attrs["layout"]
    names = "DHW"[5 - len(layout) :]
    is_usual = call.attrs.get("kernel_layout", f"OI{names}") == f"OI{names}"
    return bool(is_usual and layout == normalised(call, "out_layout") == f"NC{names}")


def _window(call: Value, places: Sequence[Index], offsets: Sequence[Index]) -> list[Index]:
    """Where the element at `offsets` of the window at `places` lies in the input."""
    parts = (normalised(call, name) for name in ("strides", "dilation", "padding"))
    rows = zip(places, offsets, *parts, strict=False)
    return [place * step + offset * gap - pad for place, offset, step, gap, pad in rows]


def _convolution(call: Value, loops: Sequence[Loop]) -> Scalar:
    (x, weights), (image, channel, *places) = call.operands, loops
    expect(is_channels_first(call))
    count, depth, *kernel = shape_of(weights)
    per_group = exact_quotient(count, call.attrs["groups"])
    expect(per_group is not None and depth * call.attrs["groups"] == shape_of(x)[1])
    group = divide(channel, per_group or 1)[0]

    def term(k: Sequence[Loop]) -> Scalar:
        pixel = if_inside(x, [image, group * depth + k[0], *_window(call, places, k[1:])])
        return _term(call, pixel, element(weights, [channel, *k]))

    return cast(reduced("add", [depth, *kernel], term), call.dtype)


def _max_pool(call: Value, loops: Sequence[Loop]) -> Scalar:
    expect(is_channels_first(call) and call.dtype != "bool")
    lowest = number(identity("max", call.dtype), call.dtype)

    def term(k: Sequence[Loop]) -> Scalar:
        positions = [*loops[:2], *_window(call, loops[2:], k)]
        return widened(if_inside(call.operands[0], positions, lowest))

    return cast(reduced("max", normalised(call, "pool_size"), term), call.dtype)


def _average_pool(call: Value, loops: Sequence[Loop]) -> Scalar:
    expect(is_channels_first(call) and call.dtype in FLOATS)
    expect(set(normalised(call, "dilation")) == {1})
    [x], kernel, padding = call.operands, normalised(call, "pool_size"), normalised(call, "padding")
    counted = padding if call.attrs["count_include_pad"] else [0] * len(padding)
    starts = _window(call, loops[2:], [0] * len(kernel))
    axes = zip(starts, kernel, shape_of(x)[2:], counted, counted[len(kernel) :], strict=False)
    count = product(
        minimum(start + length, size + after) - maximum(start, -before)
        for start, length, size, before, after in axes
    )

    def term(k: Sequence[Loop]) -> Scalar:
        return widened(if_inside(x, [*loops[:2], *_window(call, loops[2:], k)]))

    return _mean(reduced("add", kernel, term), count, call.dtype)


def _adaptive_pool(call: Value, loops: Sequence[Loop]) -> Scalar:
    expect(is_channels_first(call) and call.dtype in FLOATS)
    [x], places = call.operands, loops[2:]
    axes = [_adaptive_window(at, n) for at, n in zip(places, shape_of(x)[2:], strict=True)]

    def term(k: Sequence[Loop]) -> Scalar:
        pairs = list(zip(axes, k, strict=True))
        inside = (start + minimum(step, length - 1) for (start, length, _), step in pairs)
        value = widened(element(x, [*loops[:2], *inside]))
        for (_, length, longest), step in pairs:
            if length != longest:
                is_in_window = apply("less", integer(step), integer(length))
                value = apply("where", is_in_window, value, number(0, value.dtype))
        return value

    total = reduced("add", [longest for *_, longest in axes], term)
    return _mean(total, product(length for _, length, _ in axes), call.dtype)


def _adaptive_window(place: Loop, size: Index) -> tuple[Index, Index, Index]:
    """Where the window at `place` starts, its length, and a length that no window exceeds."""
    count = place.extent
    if (length := exact_quotient(size, count)) is not None:
        return place * length, length, length
    expect(isinstance(count, int) and at_most(1, size))
    start, end = (divide(at, count)[0] for at in (place * size, (place + 1) * size + count - 1))
    return start, end - start, divide(size + 2 * count - 2, count)[0]


def _mean(total: Scalar, count: Index, dtype: str) -> Scalar:
    return cast(apply("divide", total, cast(integer(count), total.dtype)), dtype)


DESCRIBERS: dict[str, Describer] = {
    "matmul": _matmul,
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    **{f"nn.max_pool{rank}d": _max_pool for rank in _RANKS},
    **{f"nn.avg_pool{rank}d": _average_pool for rank in _RANKS},
    **{f"nn.adaptive_avg_pool{rank}d": _adaptive_pool for rank in _RANKS},
}
