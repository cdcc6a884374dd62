"""NumPy's rules for `x[key]`, on static or symbolic shapes. Masks arrive as their coordinates."""

from collections.abc import Sequence
from types import EllipsisType

from regraft.indexing.access import Access, Tensor, checked, loops_over
from regraft.indexing.integers.algebra import Expression, Index, Shape
from regraft.indexing.integers.slices import Window, window
from regraft.indexing.tensors.describe import Selection, broadcast_shapes, element

KeyItem = Index | slice | Window | Tensor | EllipsisType | None


def select(data: Tensor, key: Sequence[KeyItem]) -> Selection:
    """The elements of `data[key]`."""
    items = _one_item_per_axis(key, data.shape)
    shapes = [
        item.shape for item in items if not isinstance(item, int | Expression | Window | None)
    ]
    picked = broadcast_shapes(shapes)
    lengths = [item.length if item else 1 for item in items if isinstance(item, Window | None)]
    at = _place_of_picked_axes(key, items) if shapes else 0
    loops = loops_over([*lengths[:at], *picked, *lengths[at:]])
    point, kept = loops[at : at + len(picked)], iter(loops[:at] + loops[at + len(picked) :])

    positions: list[Index] = []
    for item in items:
        if item is None:
            next(kept)
        elif isinstance(item, Window):
            positions.append(item.start + item.step * next(kept))
        else:
            index = item if isinstance(item, int | Expression) else element(item, point)
            positions.append(checked(index, data.shape[len(positions)]))
    return Selection(loops, Access.at(data, positions))


def _one_item_per_axis(
    key: Sequence[KeyItem], shape: Shape
) -> list[Index | Window | Tensor | None]:
    """`key` with `...` written out and each slice resolved against its axis."""
    ellipses = sum(item is Ellipsis for item in key)
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    used = sum(item is not None and item is not Ellipsis for item in key)
    if used > len(shape):
        raise IndexError(f"too many indices: the tensor has {len(shape)} axes, {used} were indexed")
    sizes = iter(shape)
    items: list[Index | Window | Tensor | None] = []
    for item in key if ellipses else [*key, ...]:
        if isinstance(item, EllipsisType):
            items += [Window(0, next(sizes)) for _ in range(len(shape) - used)]
        elif item is None:
            items.append(None)
        else:
            size = next(sizes)
            items.append(window(item, size) if isinstance(item, slice) else item)
    return items


def _place_of_picked_axes(key: Sequence[KeyItem], items: Sequence[object]) -> int:
    """Arrays and integers side by side put their axes where they stand; otherwise these go first.

    Even a `...` that stands for no axis separates them, so adjacency is read from `key`.
    """
    picks = [
        at
        for at, item in enumerate(key)
        if not isinstance(item, slice | Window | EllipsisType | None)
    ]
    if picks[-1] - picks[0] >= len(picks):
        return 0
    return next(at for at, item in enumerate(items) if not isinstance(item, Window | None))
