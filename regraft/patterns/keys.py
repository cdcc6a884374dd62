"""A gather or a scatter as users' rules see it: `data[key]`, or `data[key] = values`.

This is the only public view of a description, and all that it needs of one is in this file.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from regraft.describing.indexed import Indexed, tensor_of
from regraft.describing.views import trace
from regraft.graph.value import Value
from regraft.indexing.access import Access, extents, flatten, unflatten
from regraft.indexing.integers.algebra import Index, Loop, Shape, product
from regraft.indexing.nests import split_divided_loops
from regraft.indexing.operations import Operation, Scatter
from regraft.indexing.tensors.axes import axes_of
from regraft.indexing.tensors.layouts import Layout, Run, place_of_indices
from regraft.matcher import require
from regraft.ops.emit import starting_value
from regraft.ops.reading import index_vector, read
from regraft.ops.shaping import broadcast, reshaped


@dataclass(frozen=True)
class Indexing:
    """A read or a write in NumPy's terms, up to a reshape of the result to the root's shape."""

    data: Value
    """What is read, or what a write starts from. Its axes are merged or split to fit the key."""
    key: tuple[slice | Value, ...]
    """For each axis, a slice or int64 positions. All positions are vectors of one length.

    None counts from the end. One that is outside its axis reads zero and writes nothing.
    """
    values: Value | None = None
    """What is written, in the shape of `data[key]`. None for a read."""
    reduction: str | None = None
    """How a write combines: "update", where the last wins, or "add", "mul", "min" or "max"."""

    @property
    def indexed_axes(self) -> list[int]:
        return [axis for axis, part in enumerate(self.key) if isinstance(part, Value)]

    def is_whole(self, axis: int) -> bool:
        return self.key[axis] == slice(0, self.data.shape[axis], 1)


def indexing(value: Value) -> Indexing:
    """What a `gather` or a `scatter` does. If no key can say that, the rule declines."""
    if not isinstance(value, Indexed):
        raise TypeError(f"{value} is not a gather or a scatter")
    operation = split_divided_loops(value.operation, _indexed_positions)
    indexed, *sources = operation.accesses
    require(len(sources) == isinstance(operation, Scatter), "it computes what it moves")
    axes = Layout(axes_of(indexed))
    is_keyed = all((guard.size, guard) in axes for guard in indexed.guards)
    require(is_keyed and not any(each.guards for each in sources), "it checks more than its key")

    runs = {at: run for at in range(len(axes)) if (run := axes.run(at))}
    points = [each for each in operation.loops if all(each != x.loop for x in runs.values())]
    require(len(runs) < len(axes) or not points, "it repeats a slice")
    key = tuple(
        _as_slice(runs[at]) if at in runs else index_vector(position, points)
        for at, (_, position) in enumerate(axes)
    )
    groups = _result_axes(len(axes), runs, points)
    order, sizes = [loop for group in groups for loop in group], axes.shape
    if not isinstance(operation, Scatter):
        require(tuple(order) == operation.loops, "its result is in another order than its key's")
        return Indexing(reshaped(tensor_of(indexed), sizes), key)
    values = _values(sources[0], order, tuple(product(extents(group)) for group in groups))
    return Indexing(reshaped(starting_value(operation), sizes), key, values, operation.reduction)


def _indexed_positions(operation: Operation) -> Sequence[Index]:
    return unflatten(operation.accesses[0].offset, operation.accesses[0].tensor.shape)


def _as_slice(run: Run) -> slice:
    return slice(run.start, None if run.stop == -1 else run.stop, run.step)


def _result_axes(rank: int, runs: dict[int, Run], points: list[Loop]) -> list[list[Loop]]:
    """The loops along each axis of `data[key]`."""
    groups = [[run.loop] if run.loop else [] for run in runs.values()]
    if indexed := [axis for axis in range(rank) if axis not in runs]:
        groups.insert(place_of_indices(indexed), points)
    return groups


def _values(source: Access, order: Sequence[Loop], shape: Shape) -> Value:
    """The values that a scatter writes, without the views on them that cancel out."""
    in_order = flatten(order, extents(order))
    tensors = [
        tensor_of(each)
        for each in trace(source)
        if each.offset == in_order and product(each.tensor.shape) == product(shape)
    ]
    if not tensors:
        return reshaped(broadcast(read(source, order), extents(order)), shape)
    return reshaped(next((each for each in tensors if each.shape == shape), tensors[-1]), shape)
