"""Laying out constant weights, once, in the order in which a kernel will read them.

Weights keep their type. Those that are read through an index, or in two ways, stay as they are.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from regraft.indexing.access import Access, Tensor, extents, flatten
from regraft.indexing.fusion.lanes import is_regular
from regraft.indexing.fusion.products import Product, products_in
from regraft.indexing.integers.algebra import (
    Index,
    Loop,
    linear_form,
    outermost_first,
    product,
    stride_of,
)
from regraft.indexing.integers.nonlinear import divide
from regraft.indexing.nests import canonical, estimate, reordered
from regraft.indexing.operations import Gather, Operation
from regraft.indexing.reference import Array
from regraft.indexing.scalars import accesses_in, map_folds
from regraft.kernels.backend import NewConstant
from regraft.kernels.cpu.machine import Machine
from regraft.kernels.cpu.packing.relayout import Relayout
from regraft.kernels.cpu.schedules.tiling import Tile


@dataclass(frozen=True)
class Packer:
    weights: Mapping[Tensor, Array]
    constant: NewConstant
    machine: Machine

    def packed(self, nest: Operation) -> Operation:
        if (each := self._product_in(nest)) is not None:
            each = self._product_in(_in_order_of_left(each)) or each
            nest, new = each.nest, self._in_panels(each)
        elif isinstance(nest, Gather) and nest.loops and not any(products_in(nest)):
            new = self._along_rows(nest)
        else:
            return nest
        return canonical(nest.map_accesses(lambda x: new.get(x, x))) if new else nest

    def _product_in(self, nest: Operation) -> Product | None:
        """`nest` as a product whose right operand is made of weights."""
        for each in products_in(nest):
            movable = {x.tensor for x in accesses_in(each.right) if self._can_move(x, nest)}
            if each.multiplies_by(movable):
                return each
        return None

    def _can_move(self, access: Access, nest: Operation) -> bool:
        if access.tensor not in self.weights or access.guards:
            return False
        strides, start = linear_form(access.offset)
        numbers = [start, *strides.values(), *extents(access.free_loops)]
        if not all(isinstance(x, int) for x in numbers) or set(strides) != access.free_loops:
            return False
        is_alone = [x.tensor for x in nest.reads].count(access.tensor) == 1
        count = estimate(product(extents(access.free_loops)))
        is_small = count <= self.weights[access.tensor].size
        return is_alone and is_small and access.tensor not in nest.index_tensors

    def _in_panels(self, each: Product) -> dict[Access, Access]:
        """As [..., columns / width, depth, width], with zeros in the last panel's spare columns."""
        column, depth = each.column, each.total.loops
        width = Tile.of(self.machine, each.total.dtype, each.row_count, column.extent).columns
        panel, lane = divide(column, width)
        around = [*([] if each.selector is None else [each.group]), *each.nest.loops]

        def moved(access: Access) -> Access:
            outer = [x for x in around if x != column and x in access.free_loops]
            inner = [x for x in depth if x in access.free_loops]
            panels = self._packed(access, [*outer, *inner, column], len(outer), width)
            positions: list[Index] = [*outer, panel, *inner, lane]
            return each.as_written(Access.at(panels, positions))

        reads = (x for x in accesses_in(each.right) if x.tensor in self.weights)
        return {
            each.as_written(x): moved(x)
            for x in reads
            if column in x.free_loops and x.free_loops & {*depth}
        }

    def _along_rows(self, nest: Operation) -> dict[Access, Access]:
        """With the row's loop last, where all else is read along it, as in a depthwise layer."""
        row = nest.loops[-1]
        across = [x for x in nest.reads if not is_regular(x, row, self.machine.lanes)]
        if not all(self._can_move(access, nest) for access in across):
            return {}

        def moved(access: Access) -> Access:
            loops = [*outermost_first(access.free_loops - {row}), row]
            panel = self._packed(access, loops, 0, estimate(row.extent))
            return Access(panel, flatten(loops, extents(loops)))

        return {access: moved(access) for access in across}

    def _packed(self, access: Access, loops: Sequence[Loop], outer: int, width: int) -> Tensor:
        """What `access` reads, with an axis for each of `loops` and the last cut into panels."""
        strides, start = linear_form(access.offset)
        shape, steps = [estimate(x.extent) for x in loops], [estimate(strides[x]) for x in loops]
        layout = Relayout(estimate(start), shape, steps, outer, width)
        return self.constant(layout.applied(self.weights[access.tensor], access.dtype))


def _in_order_of_left(each: Product) -> Operation:
    """The product, summed in the order in which its left operand lies in memory."""
    offsets = [access.offset for access in accesses_in(each.left)]

    def span(loop: Loop) -> int:
        return max(abs(estimate(stride_of(offset, loop))) for offset in offsets)

    order = sorted(each.total.loops, key=span, reverse=True)
    body = map_folds(each.nest.body, lambda _: reordered(each.total, order))
    return canonical(replace(each.nest, body=body))
