"""Pads a tensor: with one `nn.pad` if that can express the widths, and otherwise axis by axis."""

from collections.abc import Mapping
from typing import Any

from tvm import relax

from regraft import ops
from regraft.frontends import arrays
from regraft.frontends.builder import Builder, Expr, Size, dims, dtype_of, is_float, is_float8

Widths = Mapping[int, tuple[Size, Size]]
"""What to add before and after each axis. A negative width crops."""

# Relax holds the value of a `pad` as a float64.
_LARGEST_EXACT = 2**53


def with_value(b: Builder, x: Expr, widths: Widths, value: Any) -> Expr:
    fill, dtype = arrays.cast(b, value, dtype_of(x)), dtype_of(x)
    number, known = None if is_float8(dtype) else arrays.number_in(fill), _known(x, widths)
    if known and number is not None and (is_float(dtype) or abs(number) <= _LARGEST_EXACT):
        return b.emit(relax.op.nn.pad(x, known, pad_value=float(number)))
    for axis, (before, after) in widths.items():
        x = arrays.pad(b, x, axis, before, after, fill)
    return x


def from_itself(b: Builder, x: Expr, widths: Widths, mode: str) -> Expr:
    """Pads with elements of `x`. The mode is "replicate", "reflect" or "circular"."""

    def fits(axis: int) -> bool:
        """Whether the widths are less than the axis, as `nn.pad` needs."""
        return not any(widths[axis]) or b.proves(max(widths[axis]) < dims(x)[axis])

    if (known := _known(x, widths)) and all(map(fits, widths)):
        return b.emit(relax.op.nn.pad(x, known, mode))
    for axis, (before, after) in widths.items():
        x = arrays.pad(b, x, axis, b.least(before, 0), b.least(after, 0), 0)
        if not (b.proves(before <= 0) and b.proves(after <= 0)):
            x = _along(b, x, axis, b.most(before, 0), b.most(after, 0), mode)
    return x


def _known(x: Expr, widths: Widths) -> list[int] | None:
    """Two widths for each axis of `x`, if they are numbers that add to it and crop nothing."""
    flat = [n for axis in range(x.ty.ndim) for n in widths.get(axis, (0, 0))]
    are_known = all(isinstance(n, int) and n >= 0 for n in flat)
    return flat if are_known and any(flat) and not arrays.is_empty(dims(x)) else None


def _along(b: Builder, x: Expr, axis: int, before: Size, after: Size, mode: str) -> Expr:
    length = dims(x)[axis]
    at = arrays.ramp(b, -before, b.simplify(before + length + after))
    last = arrays.cast(b, length - 1, dtype_of(at))
    if mode == "replicate":
        at = relax.op.minimum(relax.op.maximum(at, arrays.cast(b, 0, "int64")), last)
    elif mode == "circular":
        at = relax.op.floor_mod(at, arrays.cast(b, length, "int64"))
    else:
        at = relax.op.floor_mod(at, arrays.cast(b, b.most(2 * length - 2, 1), "int64"))
        at = relax.op.subtract(last, relax.op.abs(relax.op.subtract(at, last)))
    return b.emit(ops.take(x, b.emit(at), axis))
