"""Matrix products and convolutions: nests whose work is one sum of products."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from regraft.indexing.access import Tensor, extents, is_stored
from regraft.indexing.integers.algebra import Index, Loop, product
from regraft.indexing.nests import estimate
from regraft.indexing.operations import Gather, Operation
from regraft.indexing.scalars import Apply, Reduce, Scalar, accesses_in, folds_in

_ACCUMULATORS = ("float32", "float64", "int32")
_FEWEST_PACKED_COLUMNS = 8

Weights: TypeAlias = Container[Tensor]
"""Constants that may be laid out anew, so that any way of reading them is fast."""


@dataclass(frozen=True)
class Product:
    """A gather whose body is an elementwise function of `sum(left * right)`.

    Only `left` changes along the `rows`, and only `right` along the `column` loop. So a tile of
    results reads each of their elements once, and uses it many times.
    """

    gather: Gather
    total: Reduce
    left: Scalar
    right: Scalar
    column: Loop

    @cached_property
    def rows(self) -> tuple[Loop, ...]:
        return tuple(loop for loop in self.gather.loops if loop not in self.right.free_loops)

    @cached_property
    def panels(self) -> tuple[Loop, ...]:
        """The other loops along which only `right` changes."""
        others = (loop for loop in self.gather.loops if loop not in (*self.rows, self.column))
        return tuple(loop for loop in others if loop not in self.left.free_loops)

    @cached_property
    def batches(self) -> tuple[Loop, ...]:
        shared = self.left.free_loops & self.right.free_loops
        return tuple(loop for loop in self.gather.loops if loop in shared)

    def multiplies_by(self, weights: Weights) -> bool:
        """Whether `right` is made of weights that are worth packing."""
        reads = [access for access in accesses_in(self.right) if is_stored(access.tensor)]
        is_wide = estimate(self.column.extent) >= _FEWEST_PACKED_COLUMNS
        return is_wide and all(x.tensor in weights and not x.guards for x in reads)

    @property
    def row_count(self) -> Index:
        return product(extents(self.rows))

    @property
    def depth(self) -> Index:
        return product(extents(self.total.loops))


def products_in(operation: Operation) -> Iterator[Product]:
    """Each way to see `operation` as a product."""
    if not isinstance(operation, Gather) or len(reductions := folds_in(operation.body)) != 1:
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
        for loop in reversed(operation.loops):
            if loop in right.free_loops - left.free_loops:
                yield Product(operation, total, left, right, loop)
