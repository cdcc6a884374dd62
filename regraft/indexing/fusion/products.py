"""Matrix products and convolutions: nests whose work is one sum of products."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from regraft.indexing.access import Access, Coordinate, Load, Tensor, extents, is_stored
from regraft.indexing.analysis.dependence import colliding_loops
from regraft.indexing.integers.algebra import (
    Atom,
    Index,
    Loop,
    atoms,
    is_fixed,
    loops_in,
    product,
    stride_of,
)
from regraft.indexing.nests import estimate, likely_length
from regraft.indexing.operations import Operation, Scatter
from regraft.indexing.ordering import Ordering
from regraft.indexing.scalars import Apply, Reduce, Scalar, accesses_in, folds_in, map_accesses

_ACCUMULATORS = ("float32", "float64", "int32")
_FEWEST_PACKED_COLUMNS = 8
# Most groups have fewer rows than this many times their mean.
_SPREAD = 2
_FEWEST_SHARED_COLUMNS, _MOST_REREAD = 256, 2**17

Weights: TypeAlias = Container[Tensor]
"""Constants that may be laid out anew, so that any way of reading them is fast."""


@dataclass(frozen=True)
class Product:
    """A nest whose body is an elementwise function of `sum(left * right)`.

    Only `left` changes along the `rows`, and only `right` along the `column` loop. So a tile of
    results reads each of their elements once, and uses it many times.
    """

    nest: Operation
    total: Reduce
    left: Scalar
    right: Scalar
    column: Loop
    selector: Coordinate | None = None
    """An index by which each row picks its matrix. In `right`, the loop `group` stands for it."""

    @property
    def group(self) -> Loop:
        assert self.selector is not None
        return _group_for(self.selector)

    def as_written(self, access: Access) -> Access:
        """One of the reads of `right`, as the nest has it."""
        if self.selector is None or self.group not in access.free_loops:
            return access
        picked = access.at_iteration({self.group: self.selector})
        return replace(picked, guards=(self.selector, *access.guards))

    @property
    def matrices(self) -> int:
        """About how many of those that the selector picks from are used."""
        if self.selector is None:
            return 1
        rows, groups = likely_length(self.row_count), likely_length(self.selector.size)
        return max(round(groups * (1 - (1 - 1 / groups) ** rows)), 1)

    @property
    def rows_per_matrix(self) -> Index:
        if self.selector is None or not isinstance(self.row_count, int):
            return self.row_count
        return max(round(_SPREAD * self.row_count / self.matrices - 1), 1)

    @cached_property
    def rows(self) -> tuple[Loop, ...]:
        return tuple(loop for loop in self.nest.loops if loop not in self.right.free_loops)

    @cached_property
    def panels(self) -> tuple[Loop, ...]:
        """The other loops along which only `right` changes."""
        others = (loop for loop in self.nest.loops if loop not in (*self.rows, self.column))
        return tuple(loop for loop in others if loop not in self.left.free_loops)

    @cached_property
    def batches(self) -> tuple[Loop, ...]:
        shared = self.left.free_loops & self.right.free_loops
        return tuple(loop for loop in self.nest.loops if loop in shared)

    def multiplies_by(self, weights: Weights) -> bool:
        """Whether `right` is made of weights that are worth packing."""
        reads = [access for access in accesses_in(self.right) if is_stored(access.tensor)]
        is_wide = estimate(self.column.extent) >= _FEWEST_PACKED_COLUMNS
        return is_wide and all(x.tensor in weights and not x.guards for x in reads)

    @property
    def quantised(self) -> tuple[Scalar, Scalar] | None:
        """The levels and the scale, if `right` is integers cast to floats, times a read."""
        match self.right:
            case Apply("multiply", (Apply("astype", (integers,)) as levels, Access() as scale)):
                is_widened = "int" in integers.dtype and "float" in levels.dtype
                return (levels, scale) if is_widened and not scale.guards else None
        return None

    @property
    def row_count(self) -> Index:
        return product(extents(self.rows))

    @property
    def depth(self) -> Index:
        return product(extents(self.total.loops))


def products_in(operation: Operation) -> Iterator[Product]:
    """Each way to see `operation` as a product."""
    if isinstance(operation, Ordering) or len(reductions := folds_in(operation.body)) != 1:
        return
    [total] = reductions
    if not isinstance(total, Reduce) or total.reduction != "add":
        return
    term = total.body
    if total.dtype not in _ACCUMULATORS:
        return
    if not isinstance(term, Apply) or term.function != "multiply":
        return
    if not total.free_loops.issuperset(operation.loops):
        return
    for left, right in (term.operands, term.operands[::-1]):
        selector = _selector_of(right, operation)
        right = right if selector is None else _for_a_group(right, selector)
        for loop in reversed(operation.loops):
            if loop in right.free_loops - left.free_loops and loop.extent != 1:
                each = Product(operation, total, left, right, loop, selector)
                if not isinstance(operation, Scatter) or _can_end_in(operation, each):
                    yield each


def _can_end_in(scatter: Scatter, each: Product) -> bool:
    """Whether a tile's rows can be written in vectors, with each element's updates in order."""
    target, colliding = scatter.target, colliding_loops(scatter)
    is_window = each.column not in loops_in(
        *(x for x in atoms(*target.indices) if x != each.column)
    )
    if not is_window or stride_of(target.offset, each.column) != 1:
        return False
    # Threads can share out only the columns of rows that may collide, and each reads all the rows.
    is_wide = estimate(product(extents([*each.panels, each.column]))) >= _FEWEST_SHARED_COLUMNS
    is_cached = estimate(each.row_count * each.depth) <= _MOST_REREAD
    is_in_order = each.selector is None and set(colliding) <= set(each.rows)
    return not colliding or (is_in_order and is_wide and is_cached)


def _group_for(selector: Coordinate) -> Loop:
    return Loop.named("group", selector.size)


def _for_a_group(right: Scalar, selector: Coordinate) -> Scalar:
    def grouped(atom: Atom) -> Index | None:
        return _group_for(selector) if atom == selector else None

    return map_accesses(right, lambda access: access.substituted(grouped))


def _selector_of(right: Scalar, nest: Operation) -> Coordinate | None:
    """A loaded index through which alone `right` depends on some loops of the nest."""
    found = atoms(*(index for access in accesses_in(right) for index in access.indices))
    for each in (x for x in found if isinstance(x, Coordinate) and is_fixed(x.size)):
        loops, is_loaded = loops_in(each), any(isinstance(x, Load) for x in atoms(each))
        is_per_row = is_loaded and loops and loops <= set(nest.loops)
        if is_per_row and loops.isdisjoint(_for_a_group(right, each).free_loops):
            return each
    return None
