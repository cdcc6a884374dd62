"""Array operations that both importers need, on tensors whose sizes may be symbolic.

Relax gives up on a shape when it cannot prove that two sizes agree. These check the agreement
when the function runs instead, so every tensor keeps a shape. None emits an operator that would
do nothing.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from regraft import ops
from regraft.frontends import bits
from regraft.frontends.builder import (
    Builder,
    Expr,
    Size,
    constant,
    dims,
    dtype_of,
    equal,
    is_float8,
    prim,
    same,
    shape_expr,
)
from regraft.frontends.errors import ModelError
from regraft.indexing.integers import slices
from regraft.indexing.integers.slices import Window

# How some exporters write a slice that has no end.
_INT32_MAX = 2**31 - 1


def is_tensor(x: object) -> bool:
    return isinstance(getattr(x, "ty", None), relax.TensorType)


def is_one(size: Size) -> bool:
    return isinstance(size, int) and size == 1


def is_empty(shape: Sequence[Size]) -> bool:
    return any(isinstance(size, int) and size == 0 for size in shape)


def number_in(x: Expr | None) -> Any:
    """The Python number in `x`, if that is a constant of rank zero."""
    return x.value.numpy().item() if isinstance(x, tvm.ir.GenericConst) and not dims(x) else None


def axis_of(axis: int, rank: int) -> int:
    if not -max(rank, 1) <= axis < max(rank, 1):
        raise ModelError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % max(rank, 1)


def cast(b: Builder, x: Any, dtype: str) -> Expr:
    """A tensor of the given type, from a tensor, a number or a symbolic size."""
    if tvm.ir.is_prim_expr(x):
        x = b.simplify(x)
    if isinstance(x, int | float):
        return constant(x, dtype)
    if not is_tensor(x):
        vector = from_sizes(b, [x.astype("int64")])
        # TVM fails to fuse a symbol with tensors whose sizes are sums of other symbols.
        # An integer may be an index, which regraft's rules have to see through.
        x = reshape(b, vector if "int" in dtype else b.recast(vector, [1]), [])
    if dtype_of(x) == dtype:
        return x
    if is_float8(dtype_of(x)):
        return cast(b, bits.from_float8(b, x), dtype)
    if is_float8(dtype):
        return bits.to_float8(b, cast(b, x, "float32"), dtype)
    return b.emit(relax.op.astype(x, dtype))


def from_sizes(b: Builder, sizes: Sequence[Size]) -> Expr:
    """A vector of sizes, with each symbol as an `arange`, which is how regraft's rules know it."""
    parts = [
        constant([size], "int64")
        if isinstance(size, int)
        else b.conform(b.emit(relax.op.arange(size, size + 1, prim(1), "int64")), [1])
        for size in sizes
    ]
    return concat(b, parts, 0)


def full(b: Builder, shape: Sequence[Size], value: Any, dtype: str) -> Expr:
    fill = cast(b, value, dtype)
    if not shape or not isinstance(fill, tvm.ir.GenericConst):
        return broadcast_to(b, fill, shape)
    if not any(fill.value.numpy().tobytes()):
        return b.emit(relax.op.zeros(shape_expr(shape), dtype))
    if is_float8(dtype):
        return broadcast_to(b, fill, shape)
    return b.emit(relax.op.full(shape_expr(shape), fill, dtype))


def call_behind(b: Builder, x: Expr, name: str) -> relax.Call | None:
    """The call that gives `x`, if it is one of this Relax operator."""
    call = b.bb.lookup_binding(x) if isinstance(x, relax.Var) else None
    return (
        call
        if isinstance(call, relax.Call) and getattr(call.op, "name", "") == f"relax.{name}"
        else None
    )


def ramp(b: Builder, start: Any, length: Size, step: Any = 1, dtype: str = "int64") -> Expr:
    """`start + step * arange(length)`, where `start` and `step` may also be tensors."""
    # TVM gives a falling `arange` the wrong length.
    if all(isinstance(n, int) for n in (start, step, length)) and step > 0:
        return cast(b, b.emit(relax.op.arange(start, start + length * step, step, "int64")), dtype)
    counted = b.emit(relax.op.arange(prim(0), prim(length), prim(1), "int64"))
    result = cast(b, b.conform(counted, [length]), dtype)
    if not is_one(step):
        result = b.emit(relax.op.multiply(result, cast(b, step, dtype)))
    if isinstance(start, int) and start == 0:
        return result
    return b.emit(relax.op.add(cast(b, start, dtype), result))


def arange(b: Builder, start: Any, stop: Any, step: Any, dtype: str) -> Expr:
    """`arange` over numbers, symbolic sizes or tensors that need not be whole."""
    bounds = [int(n) if isinstance(n, float) and n.is_integer() else n for n in (start, stop, step)]
    if not any(isinstance(n, float) or is_tensor(n) for n in bounds):
        return cast(b, ramp(b, bounds[0], range_length(b, *bounds), bounds[2]), dtype)
    length: Size
    if all(isinstance(n, int | float) for n in bounds):
        length = max(math.ceil((stop - start) / step), 0)
    else:
        first, last, stride = (cast(b, n, "float64") for n in bounds)
        steps = relax.op.ceil(relax.op.divide(relax.op.subtract(last, first), stride))
        (length,) = b.read_sizes(b.emit(relax.op.maximum(steps, constant(0, "float64"))))
    return cast(b, ramp(b, start, length, step, "float64"), dtype)


def reshape(b: Builder, x: Expr, shape: Sequence[Size]) -> Expr:
    """Reshapes, and checks the number of elements. One size may be -1, to be inferred."""
    old, new = dims(x), [b.simplify(size) for size in shape]
    for axis, size in enumerate(new):
        if isinstance(size, int) and size == -1:
            new[axis] = _quotient(b, old, new[:axis] + new[axis + 1 :])
    if len(old) == len(new) and all(map(same, old, new)):
        return x
    if not b.always_equal(math.prod(new), math.prod(old)):  # Relax would read past the end of `x`.
        b.require(equal(math.prod(new), math.prod(old)))
    if is_empty(new):
        return full(b, new, 0, dtype_of(x))
    return b.emit(relax.op.reshape(x, shape_expr(new)))


def _quotient(b: Builder, dividend: Sequence[Size], divisor: Sequence[Size]) -> Size:
    """Divides one product of sizes by another. TVM would not cancel symbols, which may be zero."""
    above, below = _factors(dividend), []
    for factor in _factors(divisor):
        match = next((i for i, other in enumerate(above) if same(factor, other)), None)
        if match is None or isinstance(factor, int):
            below.append(factor)
        else:
            del above[match]
    return b.simplify(math.prod(above) // b.most(math.prod(below), 1))


def _factors(sizes: Sequence[Any]) -> list[Size]:
    factors: list[Size] = []
    for size in sizes:
        if isinstance(size, tirx.Mul):
            factors += _factors([size.a, size.b])
        else:
            factors.append(int(size) if isinstance(size, tirx.IntImm) else size)
    return factors


def at_least_1d(b: Builder, x: Expr) -> Expr:
    return x if x.ty.ndim else reshape(b, x, [1])


def unsqueeze(b: Builder, x: Expr, axes: Sequence[int]) -> Expr:
    rank = x.ty.ndim + len(axes)
    axes = sorted(axis_of(axis, rank) for axis in axes)
    return b.emit(relax.op.expand_dims(x, axes)) if axes else x


def squeeze(b: Builder, x: Expr, axes: Sequence[int]) -> Expr:
    axes = sorted(axis_of(axis, x.ty.ndim) for axis in axes)
    x = b.conform(x, [1 if axis in axes else size for axis, size in enumerate(dims(x))])
    return b.emit(relax.op.squeeze(x, axes)) if axes else x


def permute(b: Builder, x: Expr, axes: Sequence[int]) -> Expr:
    axes = [axis_of(axis, len(axes)) for axis in axes]
    return x if axes == sorted(axes) else b.emit(relax.op.permute_dims(x, axes))


def unpermute(b: Builder, x: Expr, axes: Sequence[int]) -> Expr:
    return permute(b, x, [axes.index(axis) for axis in range(len(axes))])


def move_axis(b: Builder, x: Expr, source: int, destination: int) -> Expr:
    axes = list(range(x.ty.ndim))
    moved = axes.pop(axis_of(source, x.ty.ndim))
    axes.insert(axis_of(destination, x.ty.ndim), moved)
    return permute(b, x, axes)


def wrapped(b: Builder, indices: Expr, size: Expr) -> Expr:
    """The indices as int64, with `size` added to the negative ones."""
    indices = cast(b, indices, "int64")
    return b.emit(relax.op.where(indices < constant(0, "int64"), indices + size, indices))


def stretches(b: Builder, size: Size) -> bool:
    """Whether an axis of this size broadcasts: it is 1, or at most 1 like that of `x[:1]`."""
    return size == 1 if isinstance(size, int) else b.proves(size <= 1)


def broadcast_shape(b: Builder, *shapes: Sequence[Size]) -> list[Size]:
    """The shape that these broadcast to. Symbols that may exceed 1 are taken to be equal."""
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        others = [size for size in sizes if not stretches(b, size)]
        others = others or [size for size in sizes if not is_one(size)] or [1]
        result.append(next((size for size in others if isinstance(size, int)), others[0]))
    return result[::-1]


def fit(b: Builder, x: Expr, shape: Sequence[Size]) -> Expr:
    """`x`, with its sizes restated so that Relax can prove that it broadcasts to `shape`."""
    own = dims(x)
    aligned = [1] * (len(own) - len(shape)) + list(shape)[max(len(shape) - len(own), 0) :]
    pairs = zip(own, aligned, strict=True)
    return b.conform(x, [1 if stretches(b, n) and not same(n, m) else m for n, m in pairs])


def agree(b: Builder, tensors: Sequence[Expr]) -> list[Expr]:
    """The tensors, with their sizes restated so that Relax can prove that they broadcast."""
    shape = broadcast_shape(b, *map(dims, tensors))
    return [fit(b, x, shape) for x in tensors]


def broadcast_to(b: Builder, x: Expr, shape: Sequence[Size]) -> Expr:
    x = fit(b, x, shape)
    if x.ty.ndim == len(shape) and all(map(same, dims(x), shape)):
        return x
    return b.emit(relax.op.broadcast_to(x, shape_expr(shape)))


def tile(b: Builder, x: Expr, repeats: Sequence[Size]) -> Expr:
    shape = [1] * (len(repeats) - x.ty.ndim) + dims(x)
    pairs = list(zip(repeats, shape, strict=True))
    tiled = [b.simplify(count * size) for count, size in pairs]
    if all(is_one(count) or is_one(size) for count, size in pairs):
        return broadcast_to(b, x, tiled)
    if all(isinstance(count, int) and count > 0 for count in repeats):
        return b.emit(relax.op.tile(x, list(repeats)))
    spaced = reshape(b, x, [n for size in shape for n in (1, size)])
    return reshape(b, broadcast_to(b, spaced, [n for pair in pairs for n in pair]), tiled)


def concat(b: Builder, tensors: Sequence[Expr], axis: int) -> Expr:
    tensors = [x for x in tensors if not is_empty([dims(x)[axis]])] or tensors[:1]
    axis = axis_of(axis, tensors[0].ty.ndim)
    if len(tensors) == 1:
        return tensors[0]
    shape = [
        next((size for size in sizes if isinstance(size, int)), sizes[0])
        for sizes in zip(*map(dims, tensors), strict=True)
    ]
    parts = [b.conform(x, replaced(shape, axis, dims(x)[axis])) for x in tensors]
    return b.emit(relax.op.concat(parts, axis))


def replaced(items: Sequence[Any], position: int, item: Any) -> list[Any]:
    return [*items[:position], item, *items[position + 1 :]]


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The NumPy key that applies an index to one axis."""
    return (*[slice(None)] * axis, index)


def window(b: Builder, size: Size, start: Size | None, stop: Size | None, step: Size = 1) -> Window:
    """The positions that Python's `[start:stop:step]` picks from an axis."""
    begin, end = (2**63 - 1 if isinstance(x, int) and x == _INT32_MAX else x for x in (start, stop))
    first, length, _ = slices.window(slice(begin, end, step), size, _integers(b))
    # Going backwards, an empty window may start at -1.
    return Window(b.shortened(first) if b.proves(step > 0) else first, b.shortened(length), step)


def range_length(b: Builder, start: Size, stop: Size, step: Size) -> Size:
    return slices.range_length(start, stop, step, _integers(b))


def _integers(b: Builder) -> slices.Integers:
    """Arithmetic on TVM's integers, simplified by what the builder can prove."""
    return slices.Integers(
        lambda n, *arms: b.choose(n < 0, *arms),
        b.least,
        b.most,
        lambda n, m: b.simplify(n // m),
        same,
    )


def as_index(b: Builder, picked: Window) -> slice | Expr:
    """A window as an item of a key, which is a slice unless that would be clamped again."""
    start, length, step = picked
    if not all(isinstance(part, int) for part in picked):
        return ramp(b, start, length, step)
    stop = start + length * step
    return slice(start, stop if stop >= 0 else None, step) if length else slice(0, 0)


def narrow(b: Builder, x: Expr, axis: int, picked: Window) -> Expr:
    start, length, step = picked
    shape = replaced(dims(x), axis, length)
    if is_one(step) and same(length, dims(x)[axis]):
        return x
    if is_empty(shape):
        return full(b, shape, 0, dtype_of(x))
    if isinstance(step, int) and step > 0:
        bounds = [prim(start)], [prim(b.simplify(start + length * step - (step - 1)))]
        part = relax.op.strided_slice(x, [axis], *bounds, [step], assume_inbound=True)
    else:
        part = ops.getitem(x, along(axis, as_index(b, picked)))
    return b.conform(b.emit(part), shape)


def split(b: Builder, x: Expr, axis: int, lengths: Sequence[Size]) -> list[Expr]:
    b.require(equal(sum(lengths), dims(x)[axis]))
    for length in lengths:
        b.require(length >= 0)
    starts = itertools.accumulate(lengths, initial=0)
    return [narrow(b, x, axis, Window(*part)) for part in zip(starts, lengths, strict=False)]


def pad(b: Builder, x: Expr, axis: int, before: Size, after: Size, value: Any) -> Expr:
    """Add `value` at the ends of an axis. A negative width crops."""
    shape, dtype = dims(x), dtype_of(x)
    widths = (b.shortened(b.most(width, 0)) for width in (before, after))
    first, last = (full(b, replaced(shape, axis, width), value, dtype) for width in widths)
    padded = concat(b, [first, x, last], axis)
    if b.proves(before >= 0) and b.proves(after >= 0):
        return padded
    length = b.simplify(before + shape[axis] + after)
    b.require(length >= 0)
    return narrow(b, padded, axis, Window(b.shortened(b.most(-before, 0)), b.shortened(length)))


def read_total(b: Builder, counts: Expr, name: str) -> Size:
    """The sum of a vector of counts, as a symbol."""
    return b.read_sizes(b.emit(relax.op.sum(counts)), name)[0]


def read_bound(b: Builder, indices: Expr, name: str) -> Size:
    """The least length of an axis that a vector of indices fits, as a symbol."""
    ends = [cast(b, indices, "int64") + constant(1, "int64"), constant([0], "int64")]
    return b.read_sizes(b.emit(relax.op.max(concat(b, list(map(b.emit, ends)), 0))), name)[0]


def nonzero(b: Builder, x: Expr) -> list[Expr]:
    """The coordinates of the elements that are not zero, one tensor for each axis.

    Relax's own `nonzero` calls back into Python, which a saved library cannot do.
    """
    return list(b.once(("nonzero", x), lambda: _coordinates(b, x)))


def _coordinates(b: Builder, x: Expr) -> list[Expr]:
    shape = dims(x) or [1]
    if is_empty(shape):
        return [full(b, [0], 0, "int64")] * len(shape)
    mask = reshape(b, cast(b, x, "bool"), [-1])
    ones = cast(b, mask, "int64")
    count = read_total(b, ones, "count")
    flat = narrow(b, b.emit(relax.op.argsort(ones, 0, True, "int64")), 0, Window(0, count))
    coordinates = []
    for size in reversed(shape[1:]):
        length = cast(b, size, "int64")
        coordinates.append(b.emit(relax.op.floor_mod(flat, length)))
        flat = b.emit(relax.op.floor_divide(flat, length))
    return [flat, *reversed(coordinates)]


def stack(b: Builder, tensors: Sequence[Expr], axis: int) -> Expr:
    return concat(b, [unsqueeze(b, x, [axis]) for x in tensors], axis)
