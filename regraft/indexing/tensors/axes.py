"""Flat offsets back as one position per axis, for code that has to speak of axes."""

from regraft.indexing.access import Access, Coordinate, strides, unflatten
from regraft.indexing.analysis.dependence import magnitude
from regraft.indexing.caching import shared
from regraft.indexing.integers.algebra import Index, Shape, linear_form, product, stride_of
from regraft.indexing.integers.nonlinear import divide_simply, exact_quotient
from regraft.indexing.nests import AnyOperation, estimate, split_divided_loops
from regraft.indexing.operations import Operation

Axis = tuple[Index, Index]
"""The length of an axis, and the position on it."""


def along_axes(operation: AnyOperation) -> AnyOperation:
    """`operation` with its loops split wherever they cross from one axis of a tensor to another."""
    return split_divided_loops(operation, _positions)


def _positions(operation: Operation) -> list[Index]:
    return [at for each in operation.accesses for at in unflatten(each.offset, each.tensor.shape)]


def axes_of(access: Access) -> list[Axis]:
    """A shape in which to see the tensor, and the position on each axis of it.

    It is the tensor's own shape, except that axes are merged where one index runs across several,
    and split where several indices share one. A guard on an axis of length one keeps an axis.
    """
    units: list[Axis] = [(1, guard) for guard in access.guards if guard.size == 1]
    axes = list(_axes(access.offset, access.tensor.shape))
    for unit in reversed(units):
        free = [at for at, axis in enumerate(axes) if axis == (1, 0)]
        if free:
            axes[free[-1]] = unit
        else:
            axes.insert(0, unit)
    return axes


@shared
def _axes(offset: Index, shape: Shape) -> tuple[Axis, ...]:
    return tuple(part for axis in _merged(offset, shape) for part in _split(*axis))


def _merged(offset: Index, shape: Shape) -> list[Axis]:
    if 0 in shape:
        return [(0, offset)]
    axes: list[Axis] = []
    size: Index = 1
    for axis in reversed(range(len(shape))):
        size = size * shape[axis]
        is_outermost = product(shape[:axis]) == 1
        if parts := (0, offset) if is_outermost else divide_simply(offset, size):
            offset, position = parts
            axes.insert(0, (size, position))
            size = 1
    return axes


def _split(size: Index, position: Index) -> list[Axis]:
    moving, _ = linear_form(position)
    if any(isinstance(part, Coordinate) for part in moving) or len(moving) > 1:
        for cut in sorted(_cuts(moving), key=estimate, reverse=True):
            outer = exact_quotient(size, cut)
            if cut != 1 and outer not in (None, 1) and (parts := divide_simply(position, cut)):
                assert outer is not None
                return _split(outer, parts[0]) + _split(cut, parts[1])
    return [(size, position)]


def _cuts(moving: dict[Index, Index]) -> list[Index]:
    """The strides at which an axis might begin or end."""
    steps = {part: magnitude(stride) or 1 for part, stride in moving.items()}
    ends = [step * part.size for part, step in steps.items() if isinstance(part, Coordinate)]
    return [cut for cut in [*steps.values(), *ends] if cut != 0]


def axis_of(guard: Coordinate, access: Access) -> int:
    """The axis of the tensor that an error message should blame for `guard`."""
    shape = access.tensor.shape
    step = abs(estimate(stride_of(access.offset, guard)))
    steps = [estimate(stride) for stride in strides(shape)]
    same_length = [axis for axis, size in enumerate(shape) if size == guard.size]
    span = step * estimate(guard.size)
    crossed = [axis for axis, size in enumerate(shape) if steps[axis] < span and size != 1]
    exact = [axis for axis in same_length if steps[axis] == step]
    return (exact or crossed or same_length or [0])[0]
