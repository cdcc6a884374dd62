"""Moving the making of an index tensor into the description that reads it."""

from dataclasses import replace

import numpy as np

from regraft.describing import indices
from regraft.describing.indexed import arrays_of, indexed, scatter
from regraft.describing.uniform import FILLED
from regraft.describing.views import ANY_VIEW
from regraft.graph.value import Value
from regraft.indexing.access import Access, Coordinate, Load, Outside, checked
from regraft.indexing.analysis.dependence import colliding_loops, index_loops
from regraft.indexing.analysis.tables import is_countable, offsets_touched
from regraft.indexing.integers.algebra import Atom, Index, atom_count, atoms, stride_of
from regraft.indexing.integers.nonlinear import Quotient, Remainder
from regraft.indexing.operations import Operation, Scatter
from regraft.matcher import Pattern, is_const, is_op, require, rule
from regraft.rewrites.rules.common import call


def _indexed_by(producer: Pattern) -> Pattern:
    index = producer.has_dtype(indices.is_index_dtype).named("index")
    return indexed("operation", ..., index, ...)


def _absorbed(
    operation: Operation, index: Value, step: indices.Step, obstacle: str | None = None
) -> Value | None:
    """`operation` with each load from `index` replaced by what `step` says it is."""
    if index not in operation.index_tensors:
        return None

    def element(atom: Atom) -> Index | None:
        return step(atom) if isinstance(atom, Load) and atom.tensor is index else None

    absorbed = operation.substituted(element)
    if absorbed == operation:
        require(obstacle is None, f"`{index.name}` {obstacle}")
        return None
    is_small = _arithmetic_in(absorbed) <= indices.MOST_ATOMS
    require(is_small, f"`{index.name}` takes too much arithmetic to repeat")
    return call(absorbed)


def _arithmetic_in(operation: Operation) -> int:
    """The size of its largest index. An offset holds several, so it counts for half."""
    offsets = (atom_count(access.offset) // 2 for access in operation.accesses)
    return max(*offsets, *map(atom_count, operation.guards), 0)


@rule(_indexed_by(indices.WRAP))
def absorb_wrap(operation: Operation, index: Value) -> Value | None:
    """x[where(i < 0, i + n, i)] -> x[i]

    TVM's ONNX importer and `regraft.ops` wrap each index. A negative index counts from the end
    only once, so where n is the length of the axis, an `i` below -n becomes out of range.
    Where -n is that length, so does every negative `i`, as in an embedding.
    """

    def wrapping(atom: Atom) -> Index | None:
        if not isinstance(atom, Coordinate) or not isinstance(load := atom.index, Load):
            return None
        parts = indices.unwrapped(load) if load.tensor is index else None
        if parts is None or parts[1] not in (atom.size, -atom.size):
            return None
        return checked(parts[0], atom.size, parts[1] == atom.size, atom.outside)

    if (wrapped := operation.substituted(wrapping)) != operation:
        return call(wrapped)
    obstacle = "adds a length that is not known, or tests another tensor than it wraps"
    return _absorbed(operation, index, indices.element_of_wrap, obstacle)


@rule(indexed("operation"))
def wrap_once(operation: Operation) -> Value | None:
    """x[view(where(i < 0, i + n, i))] -> the same, with a negative index out of range

    Where the wrap cannot be absorbed, an `i` below -n would otherwise count from the end twice.
    """

    def from_start(atom: Atom) -> Index | None:
        if not (isinstance(atom, Coordinate) and atom.wraps and isinstance(atom.index, Load)):
            return None
        is_wrapped = indices.wrapped_by(atom.index) in (atom.size, -atom.size)
        return replace(atom, wraps=False) if is_wrapped else None

    once = operation.substituted(from_start)
    return None if once == operation else call(once)


@rule(_indexed_by(ANY_VIEW))
def absorb_index_view(operation: Operation, index: Value) -> Value | None:
    """x[view(i)] -> x[i], read through the view

    This makes one form of row and column layouts, of coordinates unstacked by `take`, and of
    indices that are expanded or tiled across a row.
    """
    return _absorbed(operation, index, indices.element_of_view)


@rule(_indexed_by(is_op("astype").ignoring("dtype")))
def absorb_index_cast(operation: Operation, index: Value) -> Value | None:
    """x[astype(i, "int64")] -> x[i]"""
    is_integer = indices.is_index_dtype(index.operands[0].dtype)
    obstacle = "is cast from a wider type" if is_integer else None
    return _absorbed(operation, index, indices.element_of_cast, obstacle)


@rule(_indexed_by(is_op("concat", "stack").ignoring("axis")))
def absorb_index_stack(operation: Operation, index: Value) -> Value | None:
    """gather_nd(x, stack([i, j], -1)) -> x[i, j]"""
    return _absorbed(operation, index, indices.element_of_stack, "joins points, not coordinates")


@rule(_indexed_by(is_op("arange", "shape_to_tensor").ignoring() | is_const() | FILLED))
def absorb_index_range(operation: Operation, index: Value) -> Value | None:
    """x[arange(a, b, s)] -> x[a:b:s]

    A constant that rises in even steps counts too, and so does a size. Such a coordinate becomes
    a window, or a batch axis if another index runs along it.
    """
    return _absorbed(operation, index, indices.element_of_range)


@rule(_indexed_by(is_op(*indices.ARITHMETIC)))
def absorb_index_arithmetic(operation: Operation, index: Value) -> Value | None:
    """x[i * w + j] -> the same, computed where it is used"""
    obstacle = "may overflow its dtype, or divides by a number that is not known to be positive"
    return _absorbed(operation, index, indices.element_of_arithmetic, obstacle)


@rule(indexed("operation"))
def join_flat_index(operation: Operation) -> Value | None:
    """x[slot // b, slot % b] -> x.reshape(-1, ...)[slot]

    With floor division, slot // b lies in [-n, n) just when slot lies in [-n*b, n*b).
    """
    joined = operation.map_accesses(_joined)
    return None if joined == operation else call(joined)


def _joined(access: Access) -> Access:
    for block in access.guards:
        if not isinstance(block.index, Quotient) or block.outside is not Outside.FAULT:
            continue
        slot, length = block.index.parts
        within = Remainder(slot, length)
        step = stride_of(access.offset, within)
        rest = access.offset - step * (block * length + within)
        if step != 0 and block not in atoms(rest):
            flat = checked(slot, block.size * length, block.wraps)
            guards = [flat if guard == block else guard for guard in access.guards]
            kept = tuple(guard for guard in guards if isinstance(guard, Coordinate))
            return Access(access.tensor, rest + step * flat, kept)
    return access


@rule(scatter("write"))
def prove_distinct(write: Scatter) -> Value | None:
    """x[constant indices] = v -> the same, marked as free of duplicates"""
    loaded = {atom.tensor for atom in atoms(*write.target.indices) if isinstance(atom, Load)}
    if (arrays := arrays_of(loaded)) is None:
        return None
    colliding = colliding_loops(write)
    loops = [loop for loop in write.loops if loop in (*colliding, *index_loops(write))]
    if not colliding or not is_countable(write.target.indices, loops):
        return None
    offsets = offsets_touched(write.target, loops, arrays)
    return call(replace(write, distinct=True)) if len(np.unique(offsets)) == len(offsets) else None


RULES = (
    absorb_wrap,
    absorb_index_view,
    absorb_index_cast,
    absorb_index_stack,
    absorb_index_range,
    absorb_index_arithmetic,
    join_flat_index,
    prove_distinct,
)
