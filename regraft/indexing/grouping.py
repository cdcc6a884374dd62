"""A reducing scatter as a gather: group its index once, and fold each group in registers.

    out[dst[e]] += f(e)    ->    offsets, order = group(dst, n)
                                 out[i] = fold(f(order[j]) for j in offsets[i]..offsets[i + 1])

A grouping is stable and the fold keeps its order, so the result is the same bit for bit.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from regraft.indexing.access import (
    Access,
    Coordinate,
    Load,
    Offsets,
    Outside,
    Tensor,
    extents,
    flatten,
    is_stored,
    loops_over,
    unflatten,
)
from regraft.indexing.analysis.composition import Inverse
from regraft.indexing.combiners import reducing
from regraft.indexing.integers.algebra import (
    Atom,
    Index,
    Loop,
    atoms,
    loops_in,
    product,
    substitute,
)
from regraft.indexing.nests import AnyOperation, canonical
from regraft.indexing.operations import Gather, Operation, Scatter
from regraft.indexing.ordering import Group
from regraft.indexing.scalars import (
    Fold,
    Scalar,
    apply,
    at_iteration,
    folded,
    integer,
    map_accesses,
    map_folds,
)


@dataclass(frozen=True)
class Grouping:
    """A scatter whose iterations each pick one row of the result, by one `key`."""

    scatter: Scatter
    key: Coordinate
    points: tuple[Loop, ...]
    """The loops that the key depends on."""
    row: Loop
    """Stands for the key."""
    order: tuple[Loop, ...]
    """`row` and the scatter's other loops, as they lie in the result."""

    @staticmethod
    def of(scatter: Scatter) -> "Grouping | None":
        if len(scatter.target.guards) != 1 or scatter.base is None:
            return None
        [key], row = scatter.target.guards, Loop.named("row", scatter.target.guards[0].size)
        points = tuple(loop for loop in scatter.loops if loop in loops_in(key))
        offset = substitute(scatter.target.offset, lambda atom: row if atom == key else None)
        loops = [row, *(loop for loop in scatter.loops if loop not in points)]
        inverse = Inverse.of(Access(scatter.target.tensor, offset), loops)
        if inverse is None or inverse.backwards or not points or not _loads_in(key):
            return None
        return Grouping(scatter, key, points, row, inverse.order)

    @property
    def point_count(self) -> Index:
        return product(extents(self.points))

    @property
    def width(self) -> Index:
        """How many elements a row has."""
        return product(loop.extent for loop in self.order if loop != self.row)

    @property
    def has_bands(self) -> bool:
        """Whether a row takes several loops, as one with a weight for each head does."""
        return len(self.order) > 2

    @property
    def group(self) -> Group:
        loops = loops_over(extents(self.points))
        keys = Access(Offsets(), self.key, (self.key,))
        renamed = dict(zip(self.points, loops, strict=True))
        return canonical(Group.of(loops, keys.at_iteration(renamed), self.key.size))

    @property
    def only_marks(self) -> bool:
        """Whether it assigns, and every point of a row assigns the same."""
        scatter = self.scatter
        return scatter.reduction == "update" and scatter.body.free_loops.isdisjoint(self.points)

    def gather(self, groups: Tensor) -> Gather:
        """The scatter's result, given that of `group`."""
        scatter, loops = self.scatter, loops_over(extents(self.order))
        renamed: dict[Loop, Index] = dict(zip(self.order, loops, strict=True))
        bounds = [Load(groups, renamed[self.row] + end) for end in (0, 1)]
        assert scatter.base is not None
        start = Access(scatter.base, flatten(loops, extents(loops)) if scatter.copies_base else 0)
        body = scatter.body

        def items(j: Loop) -> list[Scalar]:
            return [at_iteration(body, renamed | _point(groups, self.key.size, self.points, j))]

        if self.only_marks:
            is_written = apply("less", *map(integer, bounds))
            value: Scalar = apply("where", is_written, at_iteration(body, renamed), start)
        else:
            combiner = reducing(scatter.reduction, scatter.dtype, may_reorder=False)
            [value] = folded(combiner, [start], self.point_count, items, bounds)
        return canonical(Gather(scatter.shape, loops, value))


def _point(groups: Tensor, count: Index, loops: Sequence[Loop], j: Loop) -> dict[Loop, Index]:
    """The counters of the iteration that comes at place `j` in a grouping of `loops`."""
    number = Load(groups, count + 1 + j, below=product(extents(loops)))
    return dict(zip(loops, unflatten(number, extents(loops)), strict=True))


def with_keys_known(operation: AnyOperation, groups: Tensor, group: Group) -> AnyOperation:
    """`operation`, whose loops over `groups` read at the row where they read at the key."""

    def changed(fold: Fold) -> Scalar:
        begin, end = (x.offset if isinstance(x, Access) else None for x in fold.bounds)
        if (
            not isinstance(begin, Load)
            or begin.tensor != groups
            or end != Load(groups, begin.offset + 1)
        ):
            return fold
        key = at_iteration(group.body, _point(groups, group.count, group.loops, fold.loop))
        if not isinstance(key, Access) or key.guards != (key.offset,):
            return fold
        [own], row = key.guards, begin.offset

        def known(atom: Atom) -> Index | None:
            if not isinstance(atom, Coordinate) or atom.parts != own.parts:
                return None
            return row if atom == own or (own.outside is Outside.FAULT and not own.wraps) else None

        items = (map_accesses(item, lambda x: x.substituted(known)) for item in fold.items)
        return replace(fold, items=tuple(items))

    return _with_segments(operation, changed)


def _with_segments(operation: AnyOperation, change: Callable[[Fold], Scalar]) -> AnyOperation:
    body = map_folds(operation.body, lambda x: change(x) if isinstance(x, Fold) and x.bounds else x)
    return replace(operation, body=body)


def _loads_in(index: Index) -> list[Load]:
    return [atom for atom in atoms(index) if isinstance(atom, Load)]


def with_reads_in_order(
    operation: Operation, stored: Callable[[Gather], Tensor], is_fixed: Callable[[Tensor], bool]
) -> Operation:
    """`operation`, in which `src[order[j]]` has become `ordered_src[j]` for each index tensor.

    Those can then be checked and prefetched by as they lie. So it goes for other vectors that are
    `is_fixed`, which costs nothing at run time. `stored` makes a tensor of a gather.
    """

    def changed(fold: Fold) -> Scalar:
        def moved(tensor: Tensor, offset: Index) -> Tensor | None:
            is_direct = not any(isinstance(atom, Coordinate) for atom in atoms(offset))
            if loops_in(offset) != {fold.loop} or not _loads_in(offset) or not is_direct:
                return None
            loops = loops_over([fold.loop.extent])
            read = Access(tensor, offset).at_iteration({fold.loop: loops[0]})
            return stored(canonical(Gather(extents(loops), loops, read)))

        def load(atom: Atom) -> Index | None:
            new = moved(atom.tensor, atom.offset) if isinstance(atom, Load) else None
            return None if new is None else Load(new, fold.loop)

        def read(access: Access) -> Access:
            is_free = is_stored(access.tensor) and is_fixed(access.tensor) and not access.guards
            new = moved(access.tensor, access.offset) if is_free else None
            return access.substituted(load) if new is None else Access(new, fold.loop)

        return replace(fold, items=tuple(map_accesses(item, read) for item in fold.items))

    return _with_segments(operation, changed)
