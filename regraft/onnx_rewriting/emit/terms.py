"""ONNX expressions that belong to no graph yet. A builder leaves out what would do nothing."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from regraft.graph.onnx.types import element_type
from regraft.graph.sizes import static
from regraft.indexing.access import extents
from regraft.indexing.integers.algebra import Index, Loop, Shape, product
from regraft.indexing.reference import Array
from regraft.indexing.tensors.describe import broadcast_shapes
from regraft.indexing.tensors.layouts import transposition

EXISTING, CONSTANT, SIZES = "existing", "constant", "sizes"
"""The leaves: a value of the graph, an array, and a tensor of symbolic sizes."""

MOST_STORED = 256
"""A larger tensor that follows from constants is left for the runtime to fold."""

_FOLDS = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Mod": np.mod}
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


class Unwritable(Exception):
    """There is no ONNX for this, under the given constraints. The arguments say why."""

    def __str__(self) -> str:
        return ", and ".join(self.args)


@dataclass(frozen=True)
class Term:
    """An operator on other terms. Sizes in `shape` and `attrs` become inputs in `lowering`."""

    op: str
    inputs: tuple["Term", ...]
    shape: Shape
    dtype: str
    attrs: tuple[tuple[str, Any], ...]
    is_constant: bool
    digest: int
    """Computed from the inputs' own, so that hashing a long chain does not recurse."""

    def __hash__(self) -> int:
        return self.digest

    def __getitem__(self, name: str) -> Any:
        return dict(self.attrs)[name]

    @property
    def array(self) -> Array | None:
        if self.op != CONSTANT:
            return None
        return np.frombuffer(self["data"], self.dtype).reshape(static(self.shape) or ())


def term(op: str, inputs: Sequence[Term], shape: Sequence[Index], dtype: str, **attrs: Any) -> Term:
    is_known = op == CONSTANT or attrs.get("is_constant", False)
    is_folded = bool(inputs) and all(x.is_constant for x in inputs) and static(shape) is not None
    fields = op, tuple(inputs), tuple(shape), dtype, tuple(attrs.items())
    return Term(*fields, is_known or is_folded, hash(fields))


def subterms(*roots: Term) -> Iterator[Term]:
    """Each term once, after its inputs."""
    seen: set[Term] = set()
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        current, is_expanded = pending.pop()
        if is_expanded:
            yield current
        elif current not in seen:
            seen.add(current)
            pending += [(current, True), *((x, False) for x in reversed(current.inputs))]


def existing(value: ir.Value, shape: Shape, dtype: str, is_constant: bool) -> Term:
    return term(EXISTING, [], shape, dtype, value=value, is_constant=is_constant)


def constant(data: Any, dtype: str = "int64") -> Term:
    array = np.asarray(data, dtype)
    return term(CONSTANT, [], array.shape, dtype, data=array.tobytes())


def sizes(elements: Sequence[Index]) -> Term:
    """A vector of int64."""
    if static(elements) is not None:
        return constant(elements)
    return term(SIZES, [], [len(elements)], "int64", elements=tuple(elements))


def number(size: Index) -> Term:
    return reshape(sizes([size]), ())


def ramp(length: Index, step: Index = 1) -> Term:
    """`step * arange(length)`."""
    if isinstance(length, int) and isinstance(step, int) and length <= MOST_STORED:
        return constant(step * np.arange(length))
    if not isinstance(step, int) or step == 0:  # Range refuses a step of zero.
        return elementwise("Mul", ramp(length), number(step))
    return term("Range", [number(0), number(length * step), number(step)], [length], "int64")


def _is_small(shape: Sequence[Index]) -> bool:
    return (numbers := static(shape)) is not None and math.prod(numbers) <= MOST_STORED


def _fill_of(x: Term) -> Term | None:
    return x.inputs[0] if x.op == "Expand" and product(x.inputs[0].shape) == 1 else None


def reshape(x: Term, shape: Sequence[Index]) -> Term:
    shape = tuple(shape)
    if x.shape == shape:
        return x
    if x.op == "Reshape":
        return reshape(x.inputs[0], shape)
    if x.array is not None and (numbers := static(shape)) is not None:
        return constant(x.array.reshape(numbers), x.dtype)
    if fill := _fill_of(x):
        return expand(reshape(fill, ()), shape)
    earlier = _reshaped_before_expanding(x, shape) or _with_reshaped_indices(x, shape)
    return earlier or term("Reshape", [x], shape, x.dtype)


def _reshaped_before_expanding(x: Term, shape: Shape) -> Term | None:
    """Moves a reshape before an Expand, if it only adds or removes axes of length one."""
    if x.op != "Expand" or [n for n in x.shape if n != 1] != [n for n in shape if n != 1]:
        return None
    small = (*[1] * (len(x.shape) - len(x.inputs[0].shape)), *x.inputs[0].shape)
    own = iter(size for size, full in zip(small, x.shape, strict=True) if full != 1)
    return expand(reshape(x.inputs[0], [1 if n == 1 else next(own) for n in shape]), shape)


def _with_reshaped_indices(x: Term, shape: Shape) -> Term | None:
    """Moves a reshape from a gather's result to its indices, which are smaller."""
    if x.op not in ("Gather", "GatherND"):
        return None
    data, indices = x.inputs
    is_nd = x.op == "GatherND"
    first = dict(x.attrs).get("batch_dims", 0) if is_nd else x["axis"]
    depth = indices.shape[-1] if is_nd else 1
    before, after = data.shape[:first], data.shape[first + depth :]
    points = shape[len(before) : len(shape) - len(after)]
    if (*before, *points, *after) != shape or product([*before, *after]) == 0:
        return None
    indices = reshape(indices, (*before, *points, depth) if is_nd else points)
    return term(x.op, [data, indices], shape, x.dtype, **dict(x.attrs))


def expand(x: Term, shape: Sequence[Index]) -> Term:
    if product(x.shape) == product(shape):
        return reshape(x, shape)
    if x.array is not None and _is_small(shape):
        return constant(np.broadcast_to(x.array, static(shape) or ()), x.dtype)
    return term("Expand", [x], shape, x.dtype)


def cast(x: Term, dtype: str) -> Term:
    if x.dtype == dtype:
        return x
    return term("Cast", [x], x.shape, dtype, to=element_type(dtype))


def aligned(x: Term, held: Sequence[Loop], wanted: Sequence[Loop]) -> Term:
    """`x`, whose elements run over the loops `held`, with one axis for each loop `wanted`.

    An axis has length one where `x` does not depend on the loop.
    """
    held, order = transposition(held, wanted)
    if order != sorted(order):
        permuted = [held[axis].extent for axis in order]
        x = term("Transpose", [reshape(x, extents(held))], permuted, x.dtype, perm=tuple(order))
    return reshape(x, [loop.extent if loop in held else 1 for loop in wanted])


def with_size(shape: Sequence[Index], axis: int, *new: Index) -> Shape:
    return (*shape[:axis], *new, *shape[axis + 1 :])


def sliced(x: Term, axis: int, start: Index, length: Index, step: int = 1) -> Term:
    """The positions `start + step * arange(length)`, which all lie on the axis."""
    shape = with_size(x.shape, axis, length)
    if step < 0:
        forwards = sliced(x, axis, start + (length - 1) * step, length, -step)
        return term("Flip", [forwards], shape, x.dtype, axis=axis)
    if (start, length, step) == (0, x.shape[axis], 1):
        return x
    if fill := _fill_of(x):
        return expand(reshape(fill, ()), shape)
    if x.op == "Slice" and x["axis"] == axis:
        return sliced(x.inputs[0], axis, x["start"] + start * x["step"], length, step * x["step"])
    if x.op == "Concat" and x["axis"] == axis and step == 1 and length != 0:
        bounds = static([start, length, *(part.shape[axis] for part in x.inputs)])
        if bounds is not None:
            return concat(list(_overlaps(x.inputs, axis, *bounds)), axis)
    return term("Slice", [x], shape, x.dtype, axis=axis, start=start, step=step)


def _overlaps(
    parts: Sequence[Term], axis: int, start: int, length: int, *lengths: int
) -> Iterator[Term]:
    for part, size in zip(parts, lengths, strict=True):
        low, high = max(start, 0), min(start + length, size)
        if low < high:
            yield sliced(part, axis, low, high - low)
        start -= size


def concat(parts: Sequence[Term], axis: int) -> Term:
    nested = (x.inputs if x.op == "Concat" and x["axis"] == axis else [x] for x in parts)
    parts = [x for inner in nested for x in inner if x.shape[axis] != 0] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    shape = with_size(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    arrays = [array for part in parts if (array := part.array) is not None]
    if len(arrays) == len(parts) and _is_small(shape):
        return constant(np.concatenate(arrays, axis), parts[0].dtype)
    return term("Concat", parts, shape, parts[0].dtype, axis=axis)


def gather(x: Term, indices: Term, axis: int) -> Term:
    shape = with_size(x.shape, axis, *indices.shape)
    return term("Gather", [x, indices], shape, x.dtype, axis=axis)


def elementwise(op: str, *operands: Term, **attrs: Any) -> Term:
    try:
        shape = broadcast_shapes([x.shape for x in operands])
    except ValueError as error:
        raise Unwritable(str(error)) from None
    dtype = "bool" if op in (*_COMPARISONS, "IsNaN", "IsInf") else operands[-1].dtype
    arrays = [array for x in operands if (array := x.array) is not None]
    if op in _FOLDS and dtype == "int64" and len(arrays) == 2 and not attrs and _is_small(shape):
        return constant(_FOLDS[op](*arrays))
    return term(op, operands, shape, dtype, **attrs)
