"""What each attribute means, so that different spellings of one meaning compare equal."""

import functools
import re
from dataclasses import dataclass
from typing import Any

from regraft.graph.operators import DESCRIBED
from regraft.graph.sizes import static
from regraft.graph.value import Value
from regraft.indexing.integers.algebra import Index
from regraft.indexing.integers.nonlinear import BEYOND_ANY_SIZE, exact_quotient
from regraft.indexing.integers.proofs import at_most


@dataclass(frozen=True)
class Meaning:
    """How to read an attribute of one particular call. This base class reads it literally."""

    is_set = False
    is_known = True

    def whole(self, written: Any) -> Any:
        """The normal form of an attribute's whole value."""
        return written

    def element(self, written: Any, at: int = 0) -> Any:
        """The normal form of the element at one place of an array attribute."""
        return written


@dataclass(frozen=True)
class Unknown(Meaning):
    """An attribute that no pattern matches, as one that is known only when the model runs."""

    is_known = False


@dataclass(frozen=True)
class Axis(Meaning):
    """One axis, which may count from the end."""

    rank: int | None

    def whole(self, written: Any) -> Any:
        if written is None and self.rank == 1:
            return 0  # None stands for the flattened tensor.
        is_wrapped = isinstance(written, tuple) and len(written) == 1
        return self.element(written[0] if is_wrapped else written)

    def element(self, written: Any, at: int = 0) -> Any:
        if isinstance(written, int) and self.rank is not None and -self.rank <= written < 0:
            return written + self.rank
        return written


@dataclass(frozen=True)
class Axes(Axis):
    """Axes whose order matters. None stands for `unstated`."""

    unstated: tuple[int, ...] | None = None

    def whole(self, written: Any) -> Any:
        if written is None:
            return self.unstated
        return tuple(map(self.element, _as_tuple(written)))


@dataclass(frozen=True)
class AxisSet(Axes):
    """Axes in no order."""

    is_set = True

    def whole(self, written: Any) -> Any:
        axes = super().whole(written)
        return None if axes is None else tuple(sorted(set(axes)))


@dataclass(frozen=True)
class PerAxis(Meaning):
    """A list of `count` numbers, such as strides or paddings.

    A single number stands for all of them, and one side for both: (1, 2) pads by (1, 2, 1, 2).
    """

    count: int
    unstated: int | tuple[int, ...] | None = None
    sides: int = 1

    def whole(self, written: Any) -> Any:
        numbers = _as_tuple(self.unstated if written is None else written)
        if numbers == (None,):
            return None
        repeats = {self.count // self.sides: self.sides, 1: self.count}
        return numbers * repeats.get(len(numbers), 1)


@dataclass(frozen=True)
class Numbers(Meaning):
    """An array in order, where one number alone is an array of one."""

    def whole(self, written: Any) -> Any:
        return None if written is None else _as_tuple(written)


@dataclass(frozen=True)
class SliceBounds(Meaning):
    """Where a slice starts or stops: counted from the front, and clamped to its axis."""

    axes: tuple[tuple[Index | None, Any], ...]
    """The length of each axis that is sliced, and the step along it."""

    def whole(self, written: Any) -> Any:
        return tuple(self.element(bound, at) for at, bound in enumerate(_as_tuple(written)))

    def element(self, written: Any, at: int = 0) -> Any:
        size, step = self.axes[at] if at < len(self.axes) else (None, None)
        if size is None or not isinstance(written, int) or not isinstance(step, int) or not step:
            return written
        if not isinstance(size, int):
            is_end = step > 0 and written >= BEYOND_ANY_SIZE and at_most(0, size)
            return size if is_end else written
        position = slice(written, None, step).indices(size)[0]
        return position if position >= 0 else -size - 1  # Backwards, -1 would be the last.


@dataclass(frozen=True)
class SliceBound(SliceBounds):
    """Where a slice starts or stops, for an operator that slices only one axis."""

    def whole(self, written: Any) -> Any:
        return self.element(written)


@dataclass(frozen=True)
class Cuts(Meaning):
    """Where an axis of length `size` is split. A number of equal parts stands for their cuts."""

    size: Index | None

    def whole(self, written: Any) -> Any:
        if self.size is None or not isinstance(written, int) or written < 1:
            return written
        part = exact_quotient(self.size, written)
        return written if part is None else tuple(part * at for at in range(1, written))


@dataclass(frozen=True)
class Tiling(Meaning):
    """How often each axis repeats. Leading axes that are left out repeat once."""

    axis_count: int

    def whole(self, written: Any) -> Any:
        repeats = _as_tuple(written)
        return (1,) * (self.axis_count - len(repeats)) + repeats


@dataclass(frozen=True)
class Inherited(Meaning):
    """An attribute that is taken from elsewhere when it is not stated."""

    unstated: Any

    def whole(self, written: Any) -> Any:
        return self.unstated if written in (None, "", "void") else written


def _as_tuple(written: Any) -> tuple[Any, ...]:
    return written if isinstance(written, tuple) else (written,)


_REDUCTIONS = ("max", "mean", "median", "min", "prod", "std", "sum", "variance")
_SPATIAL_RANK = re.compile(r"(\d)d")
_PER_SPATIAL_AXIS = ("strides", "dilation", "pool_size", "output_size", "output_padding")
_ARRAYS = ("pad_width", "inplace_indices", "variances")


@functools.singledispatch
def meaning_of(value: Value, name: str) -> Meaning:
    """How to read the attribute `name` of the call `value`. `onnx.meanings` extends this."""
    op = value.op
    if name not in value.attrs:
        return Unknown()
    if op in DESCRIBED:  # Only saves time.
        return Meaning()
    if name in ("axis", "axes") or name.endswith("_axis"):
        return _meaning_of_axes(value, name)
    if spatial := _SPATIAL_RANK.search(op):
        rank = int(spatial[1])
        if name in _PER_SPATIAL_AXIS:
            return PerAxis(rank)
        if name in ("padding", "roi"):
            return PerAxis(2 * rank, unstated=0, sides=2)
    if (op, name) == ("strided_slice", "strides"):
        return PerAxis(len(_as_tuple(value.attrs["axes"])), unstated=1)
    if op == "strided_slice" and name in ("begin", "end"):
        sliced = zip(normalised(value, "axes"), normalised(value, "strides"), strict=False)
        return SliceBounds(tuple((_length(value, axis), step) for axis, step in sliced))
    if op == "slice_scatter" and name in ("start", "end"):
        return SliceBound(((_length(value, value.attrs["axis"]), value.attrs["step"]),))
    if name == "indices_or_sections":
        return Cuts(_length(value, value.attrs["axis"]))
    if name == "pooled_size":
        return PerAxis(2)
    if op == "tile":
        return Tiling(value.rank or 0)
    if name in _ARRAYS:
        return Numbers()
    if name == "out_layout":
        return Inherited(value.attrs.get("data_layout") or value.attrs.get("layout"))
    if op == "arange":
        return Inherited("int64" if all("int" in x.dtype for x in value.operands) else "float32")
    if name in ("dtype", "out_dtype") and value.inputs:
        return Inherited(value.operands[-1 if op == "full" else 0].dtype or None)
    return Meaning()


def _length(call: Value, axis: Any) -> Index | None:
    """The length of an axis of the first operand, if it is known."""
    shape = call.operands[0].known_shape
    return shape[axis] if shape is not None and isinstance(axis, int) else None


def _meaning_of_axes(value: Value, name: str) -> Meaning:
    op = value.op
    # These name an axis of their result; so does concat, whose operand is a tuple.
    by_result = op in ("expand_dims", "stack", "one_hot", "concat")
    tensor = value if by_result else value.operands[1 if op == "grad.take_backward" else 0]
    rank = tensor.rank
    every = None if rank is None else tuple(range(rank))
    if op == "permute_dims":
        return Axes(rank, every and every[::-1])
    if op == "strided_slice":
        return Axes(rank)
    if op == "squeeze":
        return AxisSet(rank, unit_axes(tensor))
    if op in _REDUCTIONS or op == "expand_dims" or name == "axes":
        return AxisSet(rank, every)
    return Axis(rank)


def unit_axes(tensor: Value) -> tuple[int, ...] | None:
    """The axes of length one, which a squeeze drops by default. None unless the shape is static."""
    sizes = static(tensor.known_shape)
    return sizes and tuple(axis for axis, size in enumerate(sizes) if size == 1)


def normalised(value: Value, name: str) -> Any:
    """An attribute of a call, in its normal form."""
    return meaning_of(value, name).whole(value.attrs[name])
