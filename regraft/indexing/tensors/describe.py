"""The indexed operators of ONNX, PyTorch and Relax, as gathers and scatters.

Each function finds where the operator reads or writes: a `Selection`. Reading it gives a
`Gather`, and writing it a `Scatter`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from regraft.indexing.access import (
    Access,
    Load,
    Result,
    Tensor,
    broadcast_positions,
    checked,
    extents,
    flatten,
    loops_over,
)
from regraft.indexing.integers.algebra import Expression, Index, Loop, Shape, product
from regraft.indexing.integers.nonlinear import divide, maximum, minimum
from regraft.indexing.nests import canonical
from regraft.indexing.operations import Gather, Reduction, Scatter

Layout = Literal["rows", "columns"]


@dataclass(frozen=True)
class Selection:
    """Some elements of a tensor, arranged as an array with one axis for each loop."""

    loops: tuple[Loop, ...]
    access: Access

    @property
    def shape(self) -> Shape:
        return extents(self.loops)

    def read(self) -> Gather:
        return canonical(Gather(self.shape, self.loops, self.access))

    def write(self, values: Tensor, reduction: Reduction = "update") -> Scatter:
        """Write `values`, broadcast to the selection, into a copy of the tensor."""
        extra = max(len(values.shape) - len(self.loops), 0)
        shape = values.shape[extra:]
        loops = self.loops[len(self.loops) - len(shape) :]
        if any(size != 1 for size in values.shape[:extra]) or any(map(_clashes, loops, shape)):
            raise ValueError(
                f"cannot broadcast values of shape {format_shape(values.shape)} "
                f"to the selected shape {format_shape(self.shape)}"
            )
        source = Access.at(values, list(map(broadcast_position, loops, shape)), shape)
        return self.write_from(source, reduction)

    def write_from(self, source: Access, reduction: Reduction = "update") -> Scatter:
        base = self.access.tensor
        if source.tensor.dtype != base.dtype:
            raise ValueError(
                f"cannot write {source.tensor.dtype} values into a {base.dtype} tensor"
            )
        target = replace(self.access, tensor=Result(base.shape, base.dtype))
        return canonical(Scatter(base.shape, self.loops, source, target, base, reduction))


def _clashes(loop: Loop, size: Index) -> bool:
    return isinstance(size, int) and isinstance(loop.extent, int) and size not in (1, loop.extent)


def broadcast_position(loop: Loop, size: Index) -> Index:
    """Where an axis of length `size` is read when it is broadcast along `loop`."""
    if size == loop.extent:
        return loop
    # Only the run will tell whether a symbolic length is one, the loop's, or too short.
    return checked(loop * minimum(maximum(size - 1, 0), 1), size, wraps=False)


def format_shape(shape: Shape) -> str:
    return f"({', '.join(map(str, shape))}{',' if len(shape) == 1 else ''})"


def element(indices: Tensor, positions: Sequence[Index]) -> Index:
    """`indices`, broadcast, at `positions`."""
    if not indices.dtype.startswith(("int", "uint")):
        raise ValueError(f"indices must be integers, not {indices.dtype}")
    return Load(indices, flatten(broadcast_positions(positions, indices.shape), indices.shape))


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    result: list[Index] = []
    for axis in range(-max(map(len, shapes), default=0), 0):
        sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        if len(sizes) > 1:
            listed = " and ".join(map(format_shape, shapes))
            raise ValueError(f"cannot prove that the shapes {listed} broadcast together")
        result.append(sizes.pop() if sizes else 1)
    return tuple(result)


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank


_TAKE_MODES: dict[str, Callable[[Index, Index], Index]] = {
    "fast": lambda index, size: index,
    "clip": lambda index, size: maximum(minimum(index, size - 1), 0),
    "wrap": lambda index, size: divide(index, maximum(size, 1))[1],
}


def take(data: Tensor, indices: Tensor | Index, axis: int | None, mode: str = "fast") -> Selection:
    """`numpy.take`: whole slices along one axis."""
    shape = data.shape if axis is not None else (product(data.shape),)
    axis = normal_axis(axis or 0, len(shape))
    picked = () if isinstance(indices, int | Expression) else indices.shape
    loops = loops_over([*shape[:axis], *picked, *shape[axis + 1 :]])
    end = axis + len(picked)
    index = indices if isinstance(indices, int | Expression) else element(indices, loops[axis:end])
    position = checked(_TAKE_MODES[mode](index, shape[axis]), shape[axis])
    return Selection(loops, Access.at(data, [*loops[:axis], position, *loops[end:]], shape))


def elements(data: Tensor, indices: Tensor, axis: int) -> Selection:
    """`gather_elements` and `scatter_elements`: an index for each element, along one axis."""
    if len(indices.shape) != len(data.shape):
        raise ValueError(
            f"indices of shape {format_shape(indices.shape)} must have "
            f"the rank of the data, {format_shape(data.shape)}"
        )
    loops = loops_over(indices.shape)
    positions: list[Index] = list(loops)
    positions[normal_axis(axis, len(loops))] = element(indices, loops)
    return Selection(loops, Access.at(data, list(map(checked, positions, data.shape))))


def write_elements(
    data: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: Reduction
) -> Scatter:
    """`scatter_elements`. As in PyTorch, the updates may be larger than the indices."""
    selection = elements(data, indices, axis)
    if len(updates.shape) != len(indices.shape):
        return selection.write(updates, reduction)
    positions = map(checked, selection.loops, updates.shape)
    return selection.write_from(Access.at(updates, list(positions)), reduction)


def nd(data: Tensor, indices: Tensor, batch_dims: int = 0, layout: Layout = "rows") -> Selection:
    """`gather_nd` and `scatter_nd`: a coordinate for each of the leading axes.

    The coordinates of one point lie along the last axis of `indices` in the layout "rows",
    and along the first in the layout "columns".
    """
    count = coordinate_count(data, indices, batch_dims, layout)
    by_rows = layout == "rows"
    points = indices.shape[:-1] if by_rows else indices.shape[1:]
    loops = loops_over([*points, *data.shape[batch_dims + count :]])
    point, row = loops[: len(points)], loops[len(points) :]
    read = [element(indices, [*point, k] if by_rows else [k, *point]) for k in range(count)]
    positions = map(checked, [*point[:batch_dims], *read, *row], data.shape)
    return Selection(loops, Access.at(data, list(positions)))


def coordinate_count(data: Tensor, indices: Tensor, batch_dims: int, layout: Layout) -> int:
    if layout not in ("rows", "columns"):
        raise ValueError(f"layout must be 'rows' or 'columns', not {layout!r}")
    if not 0 <= batch_dims < len(indices.shape):
        raise ValueError(f"indices of rank {len(indices.shape)} cannot have {batch_dims=}")
    count = indices.shape[-1 if layout == "rows" else 0]
    if not isinstance(count, int) or batch_dims + count > len(data.shape):
        raise ValueError(
            f"{count} coordinates per point do not fit data of shape {format_shape(data.shape)}"
        )
    return count
